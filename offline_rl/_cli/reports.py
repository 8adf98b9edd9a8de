"""The report command."""

from pathlib import Path
from typing import Annotated

import typer

from offline_rl._cli.shared import Json, aligned, show

app = typer.Typer()


@app.command()
def report(
    paths: Annotated[list[Path], typer.Argument(metavar="PATH...", help="Runs, sweeps, or folders that hold them.")],
    out: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help=".html, .pdf, .csv, .md or .tex. Repeatable. [default: report.html]"),
    ] = None,
    pdf: Annotated[bool, typer.Option("--pdf", help="Also write a PDF beside the first file.")] = False,
    best: Annotated[bool, typer.Option("--best", help="Score each run's best checkpoint, not its last.")] = False,
    title: Annotated[str | None, typer.Option(help="[default: the folder's name]")] = None,
    as_json: Json = False,
) -> None:
    """Write one self-contained page of scores, curves and provenance."""
    from offline_rl._report.write import write_report

    outputs = out or [Path("report.html")]
    if pdf and outputs[0].suffix:
        outputs = list(dict.fromkeys([*outputs, outputs[0].with_suffix(".pdf")]))
    scores = write_report(paths, outputs, "best" if best else "final", title)
    table, files = scores.table(), list(map(str, outputs))
    text = f"{aligned([list(row) for row in (table.header, *table.rows)])}\nWrote {', '.join(files)}"
    show({"files": files, "scores": scores.records()}, text, as_json)
