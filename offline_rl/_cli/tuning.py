"""The command that searches for settings."""

import shlex
from pathlib import Path
from typing import Annotated, Any

import typer

from offline_rl._cli.shared import Config, Json, Steps, Wandb, aligned, show
from offline_rl._core.errors import OfflineRLError

app = typer.Typer()


@app.command()
def tune(
    words: Annotated[
        list[str],
        typer.Argument(
            metavar="ALGO... [KEY=VALUE]...",
            help="Algorithms; then settings to fix, or to search as KEY=V1,V2 or KEY=LOW..HIGH.",
        ),
    ],
    dataset: Annotated[str | None, typer.Option(metavar="ID", help="[default: mujoco/hopper/expert-v0]")] = None,
    trials: Annotated[int, typer.Option(min=1, max=10_000, metavar="N", help="Raise it later to go on.")] = 16,
    steps: Steps = None,
    seed: Annotated[int, typer.Option(min=0, max=2**32 - 1, metavar="N", help="Of the search and its runs.")] = 0,
    episodes: Annotated[
        int | None, typer.Option(min=1, max=100_000, metavar="N", help="For each confirming run. [default: 20]")
    ] = None,
    offline: Annotated[bool, typer.Option("--offline", help="Judge runs from the dataset alone.")] = False,
    cluster: Annotated[
        str | None, typer.Option(metavar="PROFILE", help="Train on SLURM: default, gpu, or a YAML file.")
    ] = None,
    parallel: Annotated[
        int | None, typer.Option(min=1, help="Processes on this machine. [default: one a core, up to 8]")
    ] = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="[default: under ./runs]")] = None,
    config: Config = None,
    wandb: Wandb = None,
    as_json: Json = False,
) -> None:
    """Search over algorithms and settings, starting from --preset auto, and name the run to use. Repeat to resume."""
    from offline_rl._core.paths import usable_cores
    from offline_rl._launch import scheduler
    from offline_rl._launch.profile import load_profile
    from offline_rl._launch.sweep import MOST_DEFAULT_PARALLEL
    from offline_rl._settings.resolve import parse_overrides
    from offline_rl._tune import tuning
    from offline_rl._tune.running import Runner

    if not (names := [word for word in words if "=" not in word]):
        raise OfflineRLError("No algorithm is named. Write, for example, `offline-rl tune cql iql --dataset ID`.")
    if cluster and parallel:
        raise OfflineRLError("--parallel is for this machine. On SLURM, set `throttle` in the cluster profile.")
    if cluster and not scheduler.available():
        raise OfflineRLError("There is no sbatch on this machine. Tune from a login node, or leave out --cluster.")
    values = parse_overrides([word for word in words if "=" in word], dataset=dataset, steps=steps, wandb=wandb)
    runner = Runner(load_profile(cluster) if cluster else None, parallel or min(usable_cores(), MOST_DEFAULT_PARALLEL))
    found = tuning.tune(names, values, config, tuning.Options(trials, seed, episodes, offline, out), runner)
    show(found, _as_text(found), as_json)


def _as_text(found: dict[str, Any]) -> str:
    from offline_rl._tune.search import score_text

    by_model = found["judged_by"] == "model"
    rows = [["", "pessimistic return" if by_model else "mean return", "each seed"]]
    for one in found["confirmation"]:
        seeds = [score_text(run["score"]) + (f" ({run['verdict']})" if "verdict" in run else "") for run in one["runs"]]
        rows.append([one["name"], score_text(one["score"]), ", ".join(seeds)])
    settings = {f"trial {trial['trial']}": trial["settings"] for trial in found["trials"]}
    lines = [
        f"Spent {len(settings)} trials, of which {found['stopped_early']} stopped early, {found['runs']} runs in all, "
        f"and {found['environment_episodes']:,} environment episodes.",
        "On fresh seeds, and on episodes that took no part in the search:",
        aligned(rows),
        f"The best is {found['best']}: {settings[found['best']]}"
        if found["best"] in settings
        else f"No trial beat the baseline {found['best']}.",
    ]
    if "verdict" in found:
        lines.append(found["verdict"])
    again = shlex.join(["offline-rl", "train", found["algorithm"], "--config", found["config"]])
    use = "The run to use" if found.get("beats_logger", True) else "The most promising run"
    lines += [f"{use}: {found['run']} (the best of its seeds, so expect their mean)", f"To train it again: {again}"]
    return "\n".join(lines)
