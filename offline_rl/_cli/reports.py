"""The report command."""

import dataclasses
from pathlib import Path
from typing import Annotated, Literal

import typer

from offline_rl._cli.shared import Json, show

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
    method: Annotated[
        list[str] | None,
        typer.Option(metavar="LABEL", help="Show only these, in this order. 'LABEL as NAME' renames one. Repeatable."),
    ] = None,
    last: Annotated[int, typer.Option(metavar="K", help="Score each run by the mean of its last K evaluations.")] = 1,
    label: Annotated[str | None, typer.Option(help="The LaTeX table's label, such as tab:main.")] = None,
    against: Annotated[str | None, typer.Option(metavar="KEY", help="Plot the scores against this setting.")] = None,
    as_json: Json = False,
) -> None:
    """Write a paper's table and figures, and one self-contained page with their provenance."""
    from offline_rl.api import reports

    # With --json and CSV files alone, the only table that anyone sees is the long one.
    only_long = as_json and {path.suffix.lower() for path in out or ()} == {".csv"} and not pdf
    written = reports.report(
        *paths,
        out=out or "report.html",
        pdf=pdf,
        figures=figures,
        data=data,
        best=best,
        scale=scale,
        spread=spread,
        references=references,
        published=published or (),
        long=long or only_long,
        title=title,
        methods=method or (),
        last=last,
        label=label,
        against=against,
    )
    files = list(map(str, written.files))
    facts = {
        "files": files,
        "scores": list(map(dataclasses.asdict, written.scores)),
        "aggregates": list(map(dataclasses.asdict, written.aggregates)),
        "warnings": written.warnings,
    }
    show(facts, f"{written.text}\n\nWrote {', '.join(files)}", as_json)
