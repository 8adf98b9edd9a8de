"""Commands that make datasets, or hand them on."""

import math
from pathlib import Path
from typing import Annotated

import typer

from offline_rl._cli.datasets import show_stores
from offline_rl._cli.shared import Json, show
from offline_rl._core.console import warn
from offline_rl._core.errors import OfflineRLError

app = typer.Typer()

Name = Annotated[str, typer.Option(metavar="ID", help="The new dataset's ID, such as lab/robot-v0.")]
Force = Annotated[bool, typer.Option("--force", help="Replace a store of that name.")]
Seed = Annotated[int | None, typer.Option(min=0, metavar="N", help="[default: 0]")]


@app.command()
def collect(
    name: Name,
    env: Annotated[str | None, typer.Option(metavar="ID", help="Act at random in this Gymnasium environment.")] = None,
    run: Annotated[Path | None, typer.Option(metavar="DIR", help="Act with this run's policy.")] = None,
    replay: Annotated[Path | None, typer.Option(metavar="DIR", help="Save what this online run saw.")] = None,
    episodes: Annotated[int | None, typer.Option(min=1, metavar="N", help="[default: 100, without --steps]")] = None,
    steps: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Whole episodes, until this many steps.")
    ] = None,
    policy: Annotated[
        str | None,
        typer.Option(metavar="WHICH", help="last, best, or the update that one was kept at. [default: last]"),
    ] = None,
    noise: Annotated[
        float | None,
        typer.Option(min=0, help="In half-ranges of the action; if discrete, a probability. [default: 0.1]"),
    ] = None,
    seed: Seed = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Record a dataset from a random policy or a trained run, or save an online run's experience."""
    from offline_rl._envs.make import registered_spec
    from offline_rl._inference.collect import Recording, Replay, policy_recording, random_recording
    from offline_rl._runs.run import Run
    from offline_rl._store.staging import create

    if sum(map(bool, (env, run, replay))) != 1:
        raise OfflineRLError("Pass one of --env for a random policy, --run for a trained one, and --replay.")
    for flag, value in (("--policy", policy), ("--noise", noise)):
        if value is not None and not run:
            mode = "--env acts at random" if env else "--replay saves actions that were already taken"
            raise OfflineRLError(f"{flag} applies to a trained policy, and {mode}. Leave it out, or use --run.")
    if noise is not None and not math.isfinite(noise):
        raise OfflineRLError(f"--noise {noise} is not an amount. Give a finite one, such as 0.1.")
    if replay and seed is not None:
        warn("--seed has no effect with --replay, which saves the run's episodes in their order.")
    amount = episodes or (None if steps else 100), steps, seed or 0

    def source(_scratch: Path) -> Recording | Replay:
        if replay:
            return Replay(Run.open(replay), episodes, steps)
        if run:
            return policy_recording(Run.open(run), policy or "last", 0.1 if noise is None else noise, *amount)
        return random_recording(registered_spec(str(env)), *amount)

    show_stores([create(name, source, f"record {name}", force=force)], as_json)


@app.command()
def mix(
    dataset_ids: Annotated[list[str], typer.Argument(metavar="ID...", help="One dataset gives a subset.")],
    name: Name,
    best: Annotated[str | None, typer.Option(metavar="SHARE", help="Each one's best episodes: 10% or 0.1.")] = None,
    episodes: Annotated[int | None, typer.Option(min=1, metavar="N", help="This many from each, at random.")] = None,
    seed: Seed = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Combine datasets, or take a subset of one."""
    from offline_rl._sources.fetch import fetch
    from offline_rl._sources.mix import MixSource
    from offline_rl._store.staging import create

    share = None if best is None else _share(best)
    if seed is not None and not episodes:
        warn("--seed has no effect without --episodes, since nothing is drawn at random.")
    source = MixSource([fetch(dataset_id) for dataset_id in dataset_ids], episodes, share, seed or 0)
    show_stores([create(name, lambda _: source, f"make {name}", force=force)], as_json)


def _share(text: str) -> float:
    try:
        share = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        share = math.nan
    if not 0 < share <= 1:
        raise OfflineRLError(f"{text!r} is not a share of the episodes. Write it as 10% or 0.1.")
    return share


@app.command("export-dataset")
def export_dataset(
    dataset_id: Annotated[str, typer.Argument(metavar="ID")],
    name: Annotated[str | None, typer.Option(metavar="ID", help="Its ID in Minari. [default: the same]")] = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="A Minari root. [default: Minari's own]")] = None,
    as_json: Json = False,
) -> None:
    """Write a store as a Minari dataset."""
    from offline_rl._core.paths import minari_home
    from offline_rl._sources.minari_writer import export
    from offline_rl._sources.upkeep import open_local

    minari_id, path = export(open_local(dataset_id), name, out or minari_home())
    show({"dataset_id": minari_id, "path": str(path)}, f"Wrote {minari_id} to {path}", as_json)
