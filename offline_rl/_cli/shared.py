"""Options and output that several commands share."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from offline_rl._core.console import printable

Json = Annotated[bool, typer.Option("--json", help="Print JSON alone on stdout.")]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Settings; these win over all.")]
Presets = Annotated[
    list[str] | None, typer.Option("--preset", help="Named settings, such as published, in place of auto. Repeatable.")
]
Config = Annotated[Path | None, typer.Option(help="A YAML file of settings, applied after the presets.")]
Steps = Annotated[str | None, typer.Option(metavar="N", help="Updates to train for.")]
WhichPolicy = Annotated[str, typer.Option(metavar="WHICH", help="last, best, or the update that one was kept at.")]
Wandb = Annotated[
    bool | None, typer.Option("--wandb/--no-wandb", help="Mirror the metrics to W&B.", show_default=False)
]


def show(facts: Any, text: str, as_json: bool) -> None:
    print(json.dumps(facts, indent=2) if as_json else printable(text))


def one_or_many(items: list[Any]) -> Any:
    """One argument gives an object, and several a list."""
    return items[0] if len(items) == 1 else items


def aligned(rows: list[list[str]]) -> str:
    """Plain columns, never wrapped or cut, so that they can be searched and copied."""
    rows = [[" ".join(cell.splitlines()) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
