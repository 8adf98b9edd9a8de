"""From run folders to report files."""

from collections.abc import Sequence
from pathlib import Path

from offline_rl._config.errors import OfflineRLError
from offline_rl._config.files import write_atomically
from offline_rl._report.scores import Scores
from offline_rl._report.study import Choice, Study
from offline_rl._report.table_formats import TABLE_FORMATS
from offline_rl._runs.discovery import find_runs

DOCUMENT_FORMATS = (".html", ".pdf")


def write_report(paths: Sequence[Path], outputs: Sequence[Path], choice: Choice, title: str | None) -> Scores:
    """Each output's suffix chooses its format."""
    for output in outputs:
        if output.suffix.lower() not in (known := (*DOCUMENT_FORMATS, *TABLE_FORMATS)):
            raise OfflineRLError(f"Cannot tell what to write to {output}. End its name with one of {', '.join(known)}.")
    scores = Scores(Study(find_runs(paths), choice))
    title = title or (paths[0].resolve().name if len(paths) == 1 else "offline-rl report")
    tables = {suffix: as_format(scores) for suffix, as_format in TABLE_FORMATS.items()}
    contents = tables | _documents(scores, title, tables, {output.suffix.lower() for output in outputs})
    for output in outputs:
        output.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(output, contents[output.suffix.lower()])
    return scores


def _documents(scores: Scores, title: str, tables: dict[str, str], suffixes: set[str]) -> dict[str, str | bytes]:
    if suffixes.isdisjoint(DOCUMENT_FORMATS):
        return {}
    from offline_rl._report.charts import styled
    from offline_rl._report.document import document
    from offline_rl._report.page import as_html
    from offline_rl._report.pdf import as_pdf

    contents: dict[str, str | bytes] = {}
    with styled():
        blocks = document(scores, title)
        if ".html" in suffixes:
            contents[".html"] = as_html(blocks, title, {f"scores{suffix}": text for suffix, text in tables.items()})
        if ".pdf" in suffixes:
            contents[".pdf"] = as_pdf(blocks, title)
    return contents
