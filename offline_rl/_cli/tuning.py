"""The command that searches for settings."""

import dataclasses
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from offline_rl._cli.shared import Config, Json, Steps, Wandb, aligned, show
from offline_rl._core.console import amount

if TYPE_CHECKING:
    from offline_rl.api.tuning import TuneResult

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
    trials: Annotated[int, typer.Option(min=1, max=10_000, metavar="N", help="Raise it later to go on.")] = 12,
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
    """Search over algorithms and settings, starting from the preset auto, and name the run to use. Repeat to resume."""
    from offline_rl._settings.resolve import parse_overrides
    from offline_rl.api import tuning

    result = tuning.tune(
        [word for word in words if "=" not in word],
        dataset,
        trials=trials,
        seed=seed,
        episodes=episodes,
        offline=offline,
        cluster=cluster,
        parallel=parallel,
        out=out,
        config=config,
        settings=parse_overrides([word for word in words if "=" in word], steps=steps, wandb=wandb),
    )
    show(dataclasses.asdict(result, dict_factory=_as_json), _as_text(result), as_json)


def _as_json(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    """The keys of a verdict are there only if the runs were judged from the data."""
    optional = ("verdict", "reason", "logger_return", "beats_logger")
    present = {name: value for name, value in fields if value is not None or name not in optional}
    return {name: str(value) if isinstance(value, Path) else value for name, value in present.items()}


def _score(score: float | None, verdict: str | None = None) -> str:
    text = "diverged" if score is None else amount(score)
    return f"{text} ({verdict})" if verdict else text


def _as_text(result: "TuneResult") -> str:
    rows = [["", "pessimistic return" if result.judged_by == "model" else "mean return", "each seed"]]
    for candidate in result.confirmation:
        seeds = ", ".join(_score(run.score, run.verdict) for run in candidate.runs)
        rows.append([candidate.name, _score(candidate.score), seeds])
    winners = {f"trial {trial.trial}": f"The best is {result.best}: {trial.settings}" for trial in result.trials}
    trial_name = result.best.partition(",")[0]
    advice = "The most promising run" if result.beats_logger is False else "The run to use"
    again = shlex.join(["offline-rl", "train", result.algorithm, "--config", str(result.config)])
    lines = [
        f"Spent {len(result.trials)} trials, of which {result.stopped_early} stopped early, {result.runs} runs in all, "
        f"and {result.environment_episodes:,} environment episodes.",
        "On fresh seeds, and on episodes that took no part in the search:",
        aligned(rows),
        winners.get(trial_name, f"No trial beat the baseline {result.best}."),
        result.verdict,
        f"{advice}: {result.run} (the best of its seeds, so expect their mean)",
        f"To train it again: {again}",
    ]
    return "\n".join(filter(None, lines))
