"""The import command."""

import functools
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from offline_rl._cli.datasets import DropInvalid, Infos, show_stores
from offline_rl._cli.shared import Json

app = typer.Typer()

Name = Annotated[str, typer.Option(metavar="ID", help="The new dataset's ID, such as lab/robot-v0.")]
Force = Annotated[bool, typer.Option("--force", help="Replace a store of that name.")]


def _option(metavar: str | None, what: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=what)


_column = functools.partial(_option, "COLUMNS")
Layout = Literal["standard", "arrival", "autoreset", "goal-flags", "one-step"]


@app.command("import")
def import_(
    paths: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="FILE...",
            help="CSV, JSON lines, Excel, Parquet, NPZ, HDF5; folders or wildcards; a Minari or LeRobot folder.",
        ),
    ] = None,
    name: Annotated[str | None, typer.Option(metavar="ID", help="The new dataset's ID, such as lab/robot-v0.")] = None,
    observation: Annotated[str | None, _column("Names or wildcards, joined by commas.")] = None,
    action: Annotated[str | None, _column("Names or wildcards, joined by commas.")] = None,
    next_observation: Annotated[str | None, _column("`none` uses the following row.")] = None,
    reward: Annotated[str | None, _column("A column, a formula such as '-abs(next(room) - 21)', or none.")] = None,
    terminated: Annotated[str | None, _column("True where the task itself ended.")] = None,
    truncated: Annotated[str | None, _column("True where the episode was cut off.")] = None,
    episode: Annotated[str | None, _column("The episode's label.")] = None,
    time: Annotated[str | None, _column("Orders the rows, and shows gaps.")] = None,
    action_mask: Annotated[str | None, _column("1 for each action that was legal.")] = None,
    next_action_mask: Annotated[str | None, _column("The same, after the step.")] = None,
    propensity: Annotated[str | None, _column("The logging policy's probability of its action, or a formula.")] = None,
    categorical: Annotated[str | None, _option("COLUMNS", "Columns whose numbers are categories.")] = None,
    missing: Annotated[
        list[str] | None, _option("TOKENS", "Words or numbers that mark a missing value; COLUMN=TOKEN for one column.")
    ] = None,
    fill_forward: Annotated[int | None, _option("N", "A missing observation keeps its last value for N rows.")] = None,
    action_type: Annotated[Literal["continuous", "discrete"] | None, _option(None, "For every action column.")] = None,
    action_bounds: Annotated[str | None, _option("LOW,HIGH", "Or `data`, the default without --env.")] = None,
    action_codes: Annotated[
        str | None, _option("CODES", "Every choice of a discrete action, in its mask's order.")
    ] = None,
    row_layout: Annotated[
        Layout | None, _option(None, "What a row holds. In `arrival`, what led to its observation.")
    ] = None,
    ends: Annotated[Literal["terminal", "truncated"] | None, _option(None, "What each episode's end is.")] = None,
    time_limit: Annotated[int | None, _option("N", "Episodes this long were cut off.")] = None,
    cut: Annotated[str | None, _option("LENGTH", "Cut into N steps, or by hour, day, week, month or year.")] = None,
    max_gap: Annotated[str | None, _option("TIME", "The longest step, such as 2h, or none.")] = None,
    split_at_jumps: Annotated[
        bool, _option(None, "Take a jump in the observation for a reset.", "--split-at-jumps")
    ] = False,
    time_format: Annotated[str | None, _option("FORMAT", "How dates are written, such as '%d/%m/%Y %H:%M'.")] = None,
    decimal: Annotated[Literal[".", ","] | None, _option(None, "A CSV's decimal mark.")] = None,
    sheet: Annotated[str | None, _option("NAME", "A spreadsheet's sheet.")] = None,
    image_size: Annotated[str | None, _option("HxW", "Scale a LeRobot dataset's cameras, as to 96x128.")] = None,
    env: Annotated[str | None, typer.Option(metavar="ID", help="A Gymnasium environment to evaluate in.")] = None,
    d4rl: Annotated[str | None, typer.Option(metavar="NAME", help="Which official D4RL file it is, or none.")] = None,
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="An earlier import's import.yaml; flags win.")
    ] = None,
    append: Annotated[bool, typer.Option("--append", help="Add to the store, with its own choices.")] = False,
    infos: Infos = False,
    drop_invalid: DropInvalid = False,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Make a store from a log. Columns are found by their usual names, or named by the flags."""
    choices = {
        key: value
        for key, value in locals().items()
        if key not in ("paths", "name", "force", "as_json") and value is not False and value != []
    }
    from offline_rl._importer.importing import import_log

    show_stores([import_log(name, paths, choices, force)], as_json)
