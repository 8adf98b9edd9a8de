"""From run folders to report files."""

from collections.abc import Sequence
from pathlib import Path

from offline_rl._core.console import warn
from offline_rl._core.errors import OfflineRLError
from offline_rl._core.files import write_all
from offline_rl._report.findings import Findings, Options
from offline_rl._report.latex import warn_of_code_points
from offline_rl._report.table_formats import TABLE_FORMATS

DOCUMENT_FORMATS = (".html", ".pdf")
DATA_FORMATS = (".csv", ".parquet")


def write_report(
    paths: Sequence[Path], outputs: Sequence[Path], figures: Path | None, data: Path | None, options: Options
) -> tuple[Findings, list[Path]]:
    """Write every file or none. Each one's suffix chooses its format."""
    for output in outputs:
        _require_suffix(output, (*DOCUMENT_FORMATS, *TABLE_FORMATS))
    if data:
        _require_suffix(data, DATA_FORMATS)
    if figures and figures.exists() and not figures.is_dir():
        raise OfflineRLError(f"--figures takes a folder, and {figures} is a file. Name another.")
    suffixes = {output.suffix.lower() for output in outputs}
    if options.title and suffixes <= {".csv"}:
        warn("--title has no effect, since only a page, a PDF, Markdown and LaTeX have a title.")

    findings = Findings(paths, options)
    for warning in findings.warnings:
        warn(warning)
    tables = {suffix: as_format(findings) for suffix, as_format in TABLE_FORMATS.items()}
    if ".tex" in suffixes:
        warn_of_code_points(tables[".tex"])
    contents = tables | _documents(findings, tables, suffixes)
    files = [(output, contents[output.suffix.lower()]) for output in outputs]
    if figures:
        files += _figures(findings, figures)
    if data:
        from offline_rl._report import tidy

        as_format = tidy.as_csv if data.suffix.lower() == ".csv" else tidy.as_parquet
        files.append((data, as_format(findings.study, findings.scales)))
    _require_separate([path for path, _ in files], options)
    write_all(dict(files))
    return findings, [path for path, _ in files]


def _require_suffix(path: Path, known: Sequence[str]) -> None:
    if path.suffix.lower() not in known:
        raise OfflineRLError(f"Cannot tell what to write to {path}. End its name with one of {', '.join(known)}.")


def _require_separate(outputs: Sequence[Path], options: Options) -> None:
    taken = {Path(path).resolve() for path in (options.references, *options.published) if path}
    for output in outputs:
        if output.resolve() in taken:
            raise OfflineRLError(f"{output} is named twice, so one file would replace the other. Rename one.")
        taken.add(output.resolve())


def _documents(findings: Findings, tables: dict[str, str], suffixes: set[str]) -> dict[str, str | bytes]:
    if suffixes.isdisjoint(DOCUMENT_FORMATS):
        return {}
    from offline_rl._report.charts import styled
    from offline_rl._report.document import document
    from offline_rl._report.page import as_html
    from offline_rl._report.pdf import as_pdf

    contents: dict[str, str | bytes] = {}
    with styled():
        blocks = document(findings)
        if ".html" in suffixes:
            downloads = {f"scores{suffix}": text for suffix, text in tables.items()}
            contents[".html"] = as_html(blocks, findings.title, downloads)
        if ".pdf" in suffixes:
            contents[".pdf"] = as_pdf(blocks, findings.title)
    return contents


def _figures(findings: Findings, folder: Path) -> list[tuple[Path, str | bytes]]:
    from offline_rl._report.charts import saved, styled
    from offline_rl._report.figures import aggregate_figures, curve_figures

    with styled():
        charts = aggregate_figures(findings) | curve_figures(findings)
        files: dict[Path, str | bytes] = {
            folder / f"{name}.{kind}": saved(chart.figure, kind)
            for name, chart in charts.items()
            for kind in ("pdf", "svg")
        }
    if not files:
        raise OfflineRLError("There are no figures to draw, since no run has been evaluated. Leave out --figures.")
    earlier = (path for stem in ("aggregates", "profiles", "curves*") for path in folder.glob(f"{stem}.pdf"))
    for path in sorted(set(earlier) - set(files)):
        warn(f"These runs give no such figure as {path}, so it is from something else. Do not take it for theirs.")
    return list(files.items())
