"""The report command."""

import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from offline_rl._cli.shared import Json, aligned, show
from offline_rl._core.console import warn

if TYPE_CHECKING:
    from offline_rl._report.blocks import Table

app = typer.Typer()


@app.command()
def report(
    paths: Annotated[list[Path], typer.Argument(metavar="PATH...", help="Runs, sweeps, or folders that hold them.")],
    out: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help=".html, .pdf, .csv, .md or .tex. Repeatable. [default: report.html]"),
    ] = None,
    pdf: Annotated[bool, typer.Option("--pdf", help="Also write a PDF beside the first file.")] = False,
    figures: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Also write each figure there, as PDF and SVG.")
    ] = None,
    data: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Also write every run's settings, scores and curves: .csv or .parquet."),
    ] = None,
    best: Annotated[bool, typer.Option("--best", help="Score each run's best checkpoint, not its last.")] = False,
    scale: Annotated[
        Literal["auto", "return", "normalized"],
        typer.Option(help="What the table shows; auto is normalised scores if every dataset has references."),
    ] = "auto",
    spread: Annotated[
        Literal["std", "interval"], typer.Option(help="Beside each mean: the standard deviation, or a 95% interval.")
    ] = "std",
    references: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A CSV of dataset,low,high: the returns that score 0 and 100.")
    ] = None,
    published: Annotated[
        list[str] | None,
        typer.Option(metavar="FILE", help="corl, or a CSV of dataset,method,score to show beside ours. Repeatable."),
    ] = None,
    long: Annotated[
        bool, typer.Option("--long", help="One row for each dataset and method, here and in .md and .tex.")
    ] = False,
    title: Annotated[str | None, typer.Option(help="[default: the folder's name]")] = None,
    as_json: Json = False,
) -> None:
    """Write a paper's table and figures, and one self-contained page with their provenance."""
    from offline_rl._report.findings import Options
    from offline_rl._report.write import write_report

    outputs = out or [Path("report.html")]
    if pdf and outputs[0].suffix:
        outputs = [*outputs, outputs[0].with_suffix(".pdf")]
    options = Options("best" if best else "final", scale, spread, references, published or (), long, title)
    findings, written = write_report(paths, list(dict.fromkeys(outputs)), figures, data, options)
    suffixes = {output.suffix.lower() for output in outputs}
    if not suffixes & {".html", ".pdf"} and (long or (as_json and suffixes == {".csv"})):
        shaping = {"--scale": scale != "auto" and not figures, "--spread": spread != "std", "--published": published}
        for flag in filter(shaping.get, shaping):
            warn(f"{flag} shapes the table with methods across, and these outputs have only the long one.")
    files = list(map(str, written))
    text = "\n\n".join([*map(_as_text, findings.tables), f"Wrote {', '.join(files)}"])
    facts = {"files": files, "scores": findings.scores.records(), "aggregates": findings.aggregates.records()}
    show(facts, text, as_json)


def _as_text(table: "Table") -> str:
    rows = [[f"{cell} *" if getattr(cell, "bold", False) else str(cell) for cell in row] for row in table.rows]
    caption = table.caption.replace("Bold marks", "* marks").replace("(italic, ", "(")
    return f"{aligned([list(table.header), *rows])}\n\n{textwrap.fill(caption, 100, break_on_hyphens=False)}"
