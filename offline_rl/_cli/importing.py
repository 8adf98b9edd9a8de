"""The import command."""

import dataclasses
import inspect
from pathlib import Path
from typing import Annotated, Any

import typer

import offline_rl
from offline_rl._cli.datasets import Force, Yes, show_datasets
from offline_rl._cli.shared import Json
from offline_rl._importer.options import ImportOptions, flag

app = typer.Typer()

_FLAG_TYPES: dict[Any, Any] = {False: bool, (): list[str] | None, None: str | None}
"""By an option's default: a switch, a flag that may be repeated, or one that takes text."""
_FILES = "CSV, JSON lines, Excel, Parquet, NPZ, HDF5; folders or wildcards; a Minari or LeRobot folder."


def import_(
    paths: Annotated[list[Path] | None, typer.Argument(metavar="FILE...", help=_FILES)] = None,
    name: Annotated[str | None, typer.Option(metavar="ID", help="The new dataset's ID, such as lab/robot-v0.")] = None,
    config: Annotated[Path | None, typer.Option(metavar="FILE", help="An earlier import.yaml; flags win.")] = None,
    append: Annotated[bool, typer.Option("--append", help="Add to the store, with its own choices.")] = False,
    force: Force = False,
    yes: Yes = False,
    as_json: Json = False,
    **flags: Any,
) -> None:
    """Make a store from a log. Columns are found by their usual names, or named by the flags."""
    choices = {key: value for key, value in flags.items() if value not in (False, [])}
    dataset = offline_rl.import_log(name, paths or None, config=config, append=append, force=force, yes=yes, **choices)
    show_datasets([dataset], as_json)


def _signature_with_flags() -> inspect.Signature:
    """Typer reads a command's flags from its signature. In place of `**flags`, this one has each import option."""
    *parameters, _ = inspect.signature(import_).parameters.values()
    for field in dataclasses.fields(ImportOptions):
        kind: Any = _FLAG_TYPES[field.default]
        option = typer.Option(flag(field.name), metavar=field.metadata["metavar"], help=field.metadata["help"])
        annotation = Annotated[kind, option]
        default = False if kind is bool else None
        parameters.append(
            inspect.Parameter(field.name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)
        )
    return inspect.Signature(parameters)


import_.__signature__ = _signature_with_flags()  # type: ignore[attr-defined]
app.command("import")(import_)
