"""Commands for single runs."""

import inspect
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from offline_rl._cli.shared import Config, Json, Overrides, Presets, Steps, Wandb, show
from offline_rl._core.console import amount
from offline_rl._core.errors import OfflineRLError
from offline_rl._settings import BUILT_IN

if TYPE_CHECKING:
    from offline_rl.api.training import TrainedRun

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
        str | None,
        typer.Option(metavar="ID", help="A Gymnasium environment to learn in, or with --dataset to evaluate in."),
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
    from offline_rl._settings.resolve import parse_overrides
    from offline_rl.api.training import Layers, train_grid, train_one

    if seed and seeds:
        raise OfflineRLError("--seed and --seeds are both given. Keep one.")
    values = parse_overrides(overrides or [], dataset=dataset, env=env, steps=steps, seed=seeds or seed, wandb=wandb)
    is_grid = seeds or any("," in str(value) for key, value in values.items() if not key.startswith("wandb_"))
    layers = Layers(algorithm, values, presets or [], config)
    _show_results(train_grid(layers, out) if is_grid else train_one(layers, out), out, as_json)


@app.command()
def resume(
    path: Annotated[Path, typer.Argument(metavar="RUN", help="A run's folder, or one that holds several.")],
    overrides: Overrides = None,
    wandb: Wandb = None,
    as_json: Json = False,
) -> None:
    """Go on with runs from their last checkpoints. steps=N makes them longer."""
    from offline_rl.api.training import resume

    _show_results(resume(path, **_keywords(resume, overrides, wandb=wandb)), path, as_json)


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
    """Start a new run from this one's last checkpoint, or from each of a sweep's, and learn in the environment too."""
    from offline_rl.api.training import finetune

    values = _keywords(finetune, overrides, steps=steps, seed=seed, wandb=wandb)
    _show_results(finetune(path, out=out, config=config, **values), out, as_json)


def _keywords(function: Callable[..., Any], words: list[str] | None, **flags: object) -> dict[str, Any]:
    from offline_rl._settings.resolve import parse_overrides

    values = parse_overrides(words or [], **flags)
    for key in values.keys() & inspect.signature(function).parameters.keys():
        raise OfflineRLError(f"{key} is no setting that this command can change. `--help` lists its flags.")
    return values


def _show_results(trained: "TrainedRun | list[TrainedRun]", folder: Path | None, as_json: bool) -> None:
    """Paths are relative, unless the user named the `folder` by an absolute one."""
    results = []
    lines = []
    for run in trained if isinstance(trained, list) else [trained]:
        path = run.path if folder and folder.is_absolute() else Path(os.path.relpath(run.path))
        data = run._open().data_return
        lines.append(f"{'Finished' if run.step == run.settings['steps'] else 'Has made'} {run.step:,} updates: {path}")
        if run.mean_return is not None:
            beside = f"; the data's is {data}" if data else ""
            lines.append(f"The last policy's return is {amount(run.mean_return)}{beside}.")
        if run.collapse:
            lines.append(f"It has collapsed: {run.collapse}")
        facts = {"run": str(path), "step": run.step, "mean_return": run.mean_return, "collapse": run.collapse}
        results.append(
            facts | {"dataset_mean_return": data and data.mean, "dataset_return_horizon": data and data.horizon}
        )
    show(results if isinstance(trained, list) else results[0], "\n".join(lines), as_json)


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

    resolved, _ = resolve_on_data(algorithm, parse_overrides(overrides or []), presets or [], config, listing=True)
    values = resolved.model_dump(mode="json")
    text = ""
    for key, field in type(resolved).model_fields.items():
        text += f"# {' '.join(field.description.split())}\n" if field.description else ""
        text += yaml.safe_dump({key: values[key]})
    show(values, text.rstrip(), as_json)
