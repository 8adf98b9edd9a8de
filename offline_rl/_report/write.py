"""From results to files. Each file's suffix chooses its format, and all of them are written or none."""

import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path

from offline_rl._core.console import warn
from offline_rl._core.errors import OfflineRLError
from offline_rl._core.files import write_all
from offline_rl._report import ablation, figures, sections
from offline_rl._report.render import data, html, latex, markdown, pdf
from offline_rl._report.tables import Tables, protocol

Files = list[tuple[Path, str | bytes]]


@dataclasses.dataclass(frozen=True)
class Outputs:
    reports: Sequence[Path]
    figures: Path | None
    data: Path | None
    long: bool
    title: str | None
    label: str | None
    against: str | None

    def __post_init__(self) -> None:
        for path in self.reports:
            _require_suffix(path, [".html", ".pdf", ".csv", ".md", ".tex"])
        if self.data:
            _require_suffix(self.data, [".csv", ".parquet"])
        if self.figures and self.figures.exists() and not self.figures.is_dir():
            raise OfflineRLError(f"--figures takes a folder, and {self.figures} is a file. Name another.")
        if self.title and self.suffixes <= {".csv"}:
            warn("--title has no effect, since only a page, a PDF, Markdown and LaTeX have a title.")
        if self.label is not None and not re.fullmatch(r"[A-Za-z0-9:._/-]+", self.label):
            raise OfflineRLError(f"{self.label!r} is no LaTeX label. Use letters, digits and :._/-, as in tab:main.")
        if self.label and not self.suffixes & {".tex", ".html"}:
            warn("--label has no effect, since only LaTeX has labels.")
        if self.against and not (self.has_document or self.figures):
            raise OfflineRLError("--against draws a figure. Add --figures DIR, or write a page or a PDF.")

    @property
    def suffixes(self) -> set[str]:
        return {path.suffix.lower() for path in self.reports}

    @property
    def has_document(self) -> bool:
        return bool(self.suffixes & {".html", ".pdf"})


def _require_suffix(path: Path, known: Sequence[str]) -> None:
    if path.suffix.lower() not in known:
        raise OfflineRLError(f"Cannot tell what to write to {path}. End its name with one of {', '.join(known)}.")


def write_report(tables: Tables, outputs: Outputs, default_title: str, inputs: Sequence[Path]) -> list[Path]:
    """`inputs` are the user's own files, which no output may replace."""
    with figures.house_style():
        contents = _contents(tables, outputs, outputs.title or default_title)
        files: Files = [(path, contents[path.suffix.lower()]) for path in outputs.reports]
        if outputs.figures:
            files += _figure_files(tables, outputs.figures, outputs.against)
    if outputs.data:
        files.append((outputs.data, data.tidy_file(tables.results, outputs.data.suffix.lower())))
    taken = {path.resolve() for path in inputs}
    for path, _ in files:
        if path.resolve() in taken:
            raise OfflineRLError(f"{path} is named twice, so one file would replace the other. Rename one.")
        taken.add(path.resolve())
    write_all(dict(files))
    return [path for path, _ in files]


def _contents(tables: Tables, outputs: Outputs, title: str) -> dict[str, str | bytes]:
    """By suffix. The page offers the three formats of tables as downloads, so those are always made."""
    blocks = sections.document(tables, title, outputs.against) if outputs.has_document else []
    warnings = list(tables.results.warnings())
    protocols = list(map(protocol, tables.results.tasks))
    shown = tables.alone(outputs.long)
    with_long = shown if outputs.long else [*shown, tables.long]
    comments = [*(f"Warning: {text}" for text in warnings), *protocols]
    texts = {
        ".csv": data.scores_csv(tables),
        ".md": markdown.as_markdown(with_long, outputs.title, warnings, protocols),
        ".tex": latex.as_latex(shown, outputs.title, comments, outputs.label),
    }
    code_point = latex.CODE_POINT.search(texts[".tex"])
    if code_point and ".tex" in outputs.suffixes:
        character = chr(int(code_point[1], 16))
        warn(f"pdflatex has no {character!r}, so the LaTeX table has {code_point[0]} for it, and so for others.")
    contents: dict[str, str | bytes] = dict(texts)
    if ".html" in outputs.suffixes:
        contents[".html"] = html.as_html(blocks, title, {f"scores{suffix}": text for suffix, text in texts.items()})
    if ".pdf" in outputs.suffixes:
        contents[".pdf"] = pdf.as_pdf(blocks, title)
    return contents


def _figure_files(tables: Tables, folder: Path, against: str | None) -> Files:
    charts = figures.aggregate_charts(tables.results, tables.aggregates)
    charts |= figures.learning_curves(tables.results, tables.normalised)
    if not charts:
        raise OfflineRLError("There are no figures to draw, since no run has been evaluated. Leave out --figures.")
    if against:
        charts |= ablation.ablation_charts(tables.results, against, tables.normalised)
    for pattern in ("against*.pdf", "aggregates.pdf", "profiles.pdf", "curves*.pdf", "online*.pdf"):
        for path in folder.glob(pattern):
            if path.stem not in charts:
                warn(f"These runs give no such figure as {path}, so it is from something else.")
    return [
        (folder / f"{name}.{kind}", figures.image_bytes(chart.figure, kind))
        for name, chart in charts.items()
        for kind in ("pdf", "svg")
    ]
