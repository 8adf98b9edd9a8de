"""Commands for single runs."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from offline_rl._cli.shared import Config, Json, Overrides, Presets, Steps, Wandb, show

if TYPE_CHECKING:
    from offline_rl._runs.folder import Run

app = typer.Typer()

Algorithm = Annotated[
    str, typer.Argument(metavar="ALGO", help="cql, iql, bc, td3bc, rebrac, calql; online, sac or dqn.")
]
RunFolder = Annotated[Path, typer.Argument(metavar="RUN", help="A run's folder.")]
Seed = Annotated[str | None, typer.Option(metavar="N", help="The run's seed.")]
Out = Annotated[Path | None, typer.Option(metavar="DIR", help="[default: a new folder under ./runs]")]


@app.command()
def train(
    algorithm: Algorithm,
    overrides: Overrides = None,
    dataset: Annotated[str | None, typer.Option(metavar="ID", help="[default: mujoco/hopper/expert-v0]")] = None,
    env: Annotated[str | None, typer.Option(metavar="ID", help="For sac and dqn, a Gymnasium environment.")] = None,
    steps: Steps = None,
    seed: Seed = None,
    out: Out = None,
    presets: Presets = None,
    config: Config = None,
    wandb: Wandb = None,
    as_json: Json = False,
) -> None:
    """Train a policy, fetching the dataset if needed."""
    from offline_rl._config.resolve import parse_overrides, resolve
    from offline_rl._training import jobs

    values = parse_overrides(overrides or [], dataset=dataset, env=env, steps=steps, seed=seed, wandb=wandb)
    run = jobs.create_run(resolve(algorithm, values, presets=presets or [], config=config), out)
    jobs.train(run)
    _show_result(run, as_json)


@app.command()
def resume(
    path: RunFolder,
    overrides: Overrides = None,
    wandb: Wandb = None,
    as_json: Json = False,
) -> None:
    """Go on with a run from its last checkpoint."""
    from offline_rl._config.resolve import parse_overrides
    from offline_rl._runs.folder import Run
    from offline_rl._training import jobs

    run = Run.open(path)
    jobs.resume(run, parse_overrides(overrides or [], wandb=wandb))
    _show_result(run, as_json)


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
    from offline_rl._config.resolve import parse_overrides
    from offline_rl._runs.folder import Run
    from offline_rl._training import jobs
    from offline_rl._training.finetuning import create_finetuning

    values = parse_overrides(overrides or [], steps=steps, seed=seed, wandb=wandb)
    run = create_finetuning(Run.open(path), values, config, out)
    jobs.train(run)
    _show_result(run, as_json)


def _show_result(run: "Run", as_json: bool) -> None:
    status, data_return = run.status(), run.record.dataset.mean_return
    text = f"Finished {status.step:,} updates: {run.path}"
    if status.latest_return is not None:
        text += f"\nThe last policy's return is {status.latest_return:,.1f}"
        text += "." if data_return is None else f"; the data's is {data_return:,.1f}."
    facts = {"run": str(run.path), "step": status.step, "mean_return": status.latest_return}
    show(facts | {"dataset_mean_return": data_return}, text, as_json)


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

    from offline_rl._config.resolve import parse_overrides, resolve

    resolved = resolve(algorithm, parse_overrides(overrides or []), presets=presets or [], config=config)
    fields = type(resolved).model_fields
    text = "".join(f"# {fields[key].description}\n{yaml.safe_dump({key: value})}" for key, value in resolved)
    show(resolved.model_dump(), text.rstrip(), as_json)
