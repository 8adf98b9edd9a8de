"""Commands for single runs."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from offline_rl._cli.shared import Config, Json, Overrides, Presets, Steps, Wandb, one_or_many, show
from offline_rl._core.console import amount
from offline_rl._core.errors import OfflineRLError
from offline_rl._settings.registry import BUILT_IN

if TYPE_CHECKING:
    from offline_rl._runs.run import Run

app = typer.Typer()

Algorithm = Annotated[
    str, typer.Argument(metavar="ALGO", help=f"{', '.join(BUILT_IN)}; or your own, as FILE.py:Class.")
]
RunFolder = Annotated[Path, typer.Argument(metavar="RUN", help="A run's folder.")]
Seed = Annotated[str | None, typer.Option(metavar="N", help="The run's seed.")]
Out = Annotated[Path | None, typer.Option(metavar="DIR", help="[default: a new folder under ./runs]")]


@app.command()
def train(
    algorithm: Algorithm,
    overrides: Overrides = None,
    dataset: Annotated[str | None, typer.Option(metavar="ID", help="[default: mujoco/hopper/expert-v0]")] = None,
    env: Annotated[
        str | None, typer.Option(metavar="ID", help="For an online algorithm, a Gymnasium environment.")
    ] = None,
    steps: Steps = None,
    seed: Seed = None,
    seeds: Annotated[str | None, typer.Option(metavar="LIST", help="Train several together, such as 0-7.")] = None,
    out: Out = None,
    presets: Presets = None,
    config: Config = None,
    wandb: Wandb = None,
    as_json: Json = False,
) -> None:
    """Train a policy, fetching the dataset if needed. With --seeds or KEY=V1,V2, train several together."""
    from offline_rl._auto.preset import resolve_on_data
    from offline_rl._settings.resolve import parse_overrides
    from offline_rl._train import jobs

    if seed and seeds:
        raise OfflineRLError("--seed and --seeds are both given. Keep one.")
    values = parse_overrides(overrides or [], dataset=dataset, env=env, steps=steps, seed=seeds or seed, wandb=wandb)
    if not seeds and not any("," in str(value) for key, value in values.items() if not key.startswith("wandb_")):
        resolved, automatic = resolve_on_data(algorithm, values, presets or [], config)
        jobs.train(run := jobs.create_run(resolved, out, automatic))
        _show_results([run], as_json)
        return
    from offline_rl._launch import grid, planning, sweep

    points = grid.expand([algorithm], values, presets or [], config)
    _show_results(sweep.train_here(points, out or planning.default_folder(points)), as_json, always_a_list=True)


@app.command()
def resume(
    path: Annotated[Path, typer.Argument(metavar="RUN", help="A run's folder, or one that holds several.")],
    overrides: Overrides = None,
    wandb: Wandb = None,
    as_json: Json = False,
) -> None:
    """Go on with runs from their last checkpoints. steps=N makes them longer."""
    from offline_rl._runs.discovery import find_runs
    from offline_rl._runs.run import Run, is_run
    from offline_rl._settings.resolve import parse_overrides
    from offline_rl._train import jobs

    runs = [Run.open(path)] if is_run(path) or not path.is_dir() else find_runs([path])
    jobs.resume(runs, parse_overrides(overrides or [], wandb=wandb))
    _show_results(runs, as_json, always_a_list=not is_run(path))


@app.command()
def finetune(
    path: RunFolder,
    overrides: Overrides = None,
    steps: Steps = None,
    seed: Seed = None,
    out: Out = None,
    config: Config = None,
    wandb: Wandb = None,
    as_json: Json = False,
) -> None:
    """Start a new run from this one's last checkpoint, learning in the environment as well as from the dataset."""
    from offline_rl._runs.run import Run
    from offline_rl._settings.resolve import parse_overrides
    from offline_rl._train import jobs
    from offline_rl._train.finetuning import create_finetuning

    values = parse_overrides(overrides or [], steps=steps, seed=seed, wandb=wandb)
    run = create_finetuning(Run.open(path), values, config, out)
    jobs.train(run)
    _show_results([run], as_json)


def _show_results(runs: "list[Run]", as_json: bool, always_a_list: bool = False) -> None:
    from offline_rl._runs.collapse import collapse_of

    results, lines = [], []
    for run in runs:
        status, data = run.status(), run.data_return
        lines.append(f"{'Finished' if run.is_finished() else 'Has made'} {status.step:,} updates: {run.path}")
        if status.latest_return is not None:
            beside = f"; the data's is {data}" if data else ""
            lines.append(f"The last policy's return is {amount(status.latest_return)}{beside}.")
        if collapse := collapse_of(run):
            lines.append(f"It has collapsed: {collapse}")
        facts = {"run": str(run.path), "step": status.step, "mean_return": status.latest_return, "collapse": collapse}
        results.append(
            facts | {"dataset_mean_return": data and data.mean, "dataset_return_horizon": data and data.horizon}
        )
    show(results if always_a_list else one_or_many(results), "\n".join(lines), as_json)


@app.command()
def settings(
    algorithm: Algorithm,
    overrides: Overrides = None,
    presets: Presets = None,
    config: Config = None,
    as_json: Json = False,
) -> None:
    """Print every setting with its meaning, as a file for --config."""
    import yaml

    from offline_rl._auto.preset import resolve_on_data
    from offline_rl._settings.resolve import parse_overrides

    resolved, _ = resolve_on_data(algorithm, parse_overrides(overrides or []), presets or [], config)
    fields = type(resolved).model_fields
    values = resolved.model_dump(mode="json")
    meanings = {key: " ".join((fields[key].description or "").split()) for key in values}
    text = "".join(f"# {meanings[key]}\n" * bool(meanings[key]) + yaml.safe_dump({key: values[key]}) for key in values)
    show(values, text.rstrip(), as_json)
