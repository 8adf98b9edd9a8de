"""Commands that fetch, describe, make and remove datasets."""

import dataclasses
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import offline_rl
from offline_rl._cli.shared import Json, aligned, one_or_many, show
from offline_rl._core.console import amount

if TYPE_CHECKING:
    from offline_rl.api.datasets import Dataset, DatasetInfo

app = typer.Typer()

HISTOGRAM_BINS = 10
BAR_WIDTH = 40

Id = Annotated[str, typer.Argument(metavar="ID")]
Ids = Annotated[list[str], typer.Argument(metavar="ID...", help="Such as mujoco/hopper/expert-v0.")]
Name = Annotated[str, typer.Option(metavar="ID", help="The new dataset's ID, such as lab/robot-v0.")]
Infos = Annotated[bool, typer.Option("--infos", help="Keep the numeric infos too.")]
DropInvalid = Annotated[bool, typer.Option("--drop-invalid", help="Leave out transitions with NaN or infinity.")]
Force = Annotated[bool, typer.Option("--force", help="Replace a store of that name.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Even if the store may be the only copy of its data.")]
Seed = Annotated[int | None, typer.Option(min=0, metavar="N", help="[default: 0]")]


def show_datasets(datasets: "list[Dataset]", as_json: bool) -> None:
    lines = [
        f"{dataset}: {dataset.episodes:,} episodes, {dataset.transitions:,} transitions, "
        f"mean return {amount(dataset.returns.mean)}, in {dataset.path}"
        for dataset in datasets
    ]
    show(one_or_many([dict(dataset) for dataset in datasets]), "\n".join(lines), as_json)


@app.command()
def fetch(
    dataset_ids: Ids,
    force: Annotated[bool, typer.Option("--force", help="Convert again, replacing the store.")] = False,
    from_hub: Annotated[bool, typer.Option("--from-hub", help="Download again, passing over local copies.")] = False,
    infos: Infos = False,
    drop_invalid: DropInvalid = False,
    yes: Yes = False,
    as_json: Json = False,
) -> None:
    """Convert Minari datasets into stores, downloading them if needed."""
    options = {"force": force, "from_hub": from_hub, "infos": infos, "drop_invalid": drop_invalid, "yes": yes}
    show_datasets(offline_rl.fetch(dataset_ids, **options), as_json)


@app.command("list")
def list_datasets(
    prefix: Annotated[str, typer.Argument(help="Only IDs that start so.", show_default=False)] = "",
    remote: Annotated[bool, typer.Option("--remote", help="List the hub's datasets instead.")] = False,
    as_json: Json = False,
) -> None:
    """List the datasets on this machine, or on the hub, with their sizes."""
    counts = [] if remote else ["episodes", "transitions"]
    rows = [["ID", "SIZE", *map(str.upper, counts), "WHERE"]]
    facts = []
    for dataset in offline_rl.list_datasets(prefix, remote=remote):
        facts.append({key: getattr(dataset, key) for key in ["dataset_id", "where", "bytes", *counts]})
        totals = ["" if facts[-1][key] is None else f"{facts[-1][key]:,}" for key in counts]
        rows.append([dataset.dataset_id, f"{dataset.bytes / 1e6:,.1f} MB", *totals, dataset.where])
    show(facts, aligned(rows) if facts else "No dataset matches.", as_json)


@app.command()
def info(dataset_id: Id, as_json: Json = False) -> None:
    """Show a dataset's spaces, counts, returns and faults."""
    dataset = offline_rl.info(dataset_id)
    facts = {key: dataset[key] for key in dataset if key not in ("episode_returns", "episode_lengths")}
    show(facts, _info_text(dataset), as_json)


@app.command()
def verify(dataset_ids: Ids, as_json: Json = False) -> None:
    """Check every byte of stores against their checksums."""
    datasets = [offline_rl.verify(dataset_id) for dataset_id in dataset_ids]
    facts = [{"dataset_id": str(dataset), "fingerprint": dataset.fingerprint, "whole": True} for dataset in datasets]
    show(one_or_many(facts), "\n".join(f"{dataset} is whole: {dataset.fingerprint}" for dataset in datasets), as_json)


@app.command()
def remove(dataset_ids: Ids, yes: Yes = False, as_json: Json = False) -> None:
    """Delete stores. Minari's folder and imported files are left alone."""
    removed = offline_rl.remove(dataset_ids, yes=yes)
    text = "\n".join(f"Removed {dataset.dataset_id} ({dataset.bytes:,} bytes)" for dataset in removed)
    show(one_or_many([dataclasses.asdict(dataset) for dataset in removed]), text, as_json)


@app.command()
def collect(
    name: Name,
    env: Annotated[str | None, typer.Option(metavar="ID", help="Act at random in this Gymnasium environment.")] = None,
    run: Annotated[Path | None, typer.Option(metavar="DIR", help="Act with this run's policy.")] = None,
    replay: Annotated[Path | None, typer.Option(metavar="DIR", help="Save what this online run saw.")] = None,
    episodes: Annotated[int | None, typer.Option(min=1, metavar="N", help="[default: 100, without --steps]")] = None,
    steps: Annotated[int | None, typer.Option(min=1, metavar="N", help="Whole episodes, until so many steps.")] = None,
    policy: Annotated[str | None, typer.Option(metavar="WHICH", help="last (the default), best, or an update.")] = None,
    noise: Annotated[
        float | None,
        typer.Option(min=0, help="In half-ranges of the action; if discrete, a probability. [default: 0.1]"),
    ] = None,
    seed: Seed = None,
    force: Force = False,
    yes: Yes = False,
    as_json: Json = False,
) -> None:
    """Record a dataset from a random policy or a trained run, or save an online run's experience."""
    dataset = offline_rl.collect(
        name,
        env=env,
        run=run,
        replay=replay,
        policy=policy,
        noise=noise,
        episodes=episodes,
        steps=steps,
        seed=seed,
        force=force,
        yes=yes,
    )
    show_datasets([dataset], as_json)


@app.command()
def mix(
    dataset_ids: Annotated[list[str], typer.Argument(metavar="ID...", help="One dataset gives a subset.")],
    name: Name,
    best: Annotated[str | None, typer.Option(metavar="SHARE", help="Each one's best episodes: 10% or 0.1.")] = None,
    episodes: Annotated[int | None, typer.Option(min=1, metavar="N", help="This many from each, at random.")] = None,
    seed: Seed = None,
    force: Force = False,
    yes: Yes = False,
    as_json: Json = False,
) -> None:
    """Combine datasets, or take a subset of one."""
    dataset = offline_rl.mix(dataset_ids, name, best=best, episodes=episodes, seed=seed, force=force, yes=yes)
    show_datasets([dataset], as_json)


@app.command("export-dataset")
def export_dataset(
    dataset_id: Id,
    name: Annotated[str | None, typer.Option(metavar="ID", help="Its ID in Minari. [default: the same]")] = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="A Minari root. [default: Minari's own]")] = None,
    as_json: Json = False,
) -> None:
    """Write a store as a Minari dataset."""
    exported = offline_rl.export_dataset(dataset_id, name=name, out=out)
    facts = {"dataset_id": exported.dataset_id, "path": str(exported.path)}
    show(facts, f"Wrote {exported.dataset_id} to {exported.path}", as_json)


def _info_text(dataset: "DatasetInfo") -> str:
    from offline_rl._schema.codec import explained
    from offline_rl._schema.spaces import describe

    ends = f"{dataset.terminated_episodes:,} terminate" if dataset.terminated_episodes else "nothing terminates"
    reward_sum = f"{dataset.reward_sum:,.4f}" if abs(dataset.reward_sum) >= 0.1 else amount(dataset.reward_sum)
    source = dataset.source
    rows = [
        ["observations", describe(dataset.observations, bounds=True)],
        ["actions", describe(dataset.actions, bounds=True)],
        ["environment", str(dataset.environment or "none")],
        ["episodes", f"{dataset.episodes:,} ({ends}, {dataset.truncated_episodes:,} are truncated)"],
        ["steps", f"{dataset.steps:,}, giving {dataset.transitions:,} transitions"],
        ["reward sum", reward_sum if dataset.has_rewards else "none: it has no rewards, and serves only for cloning"],
        ["fingerprint", dataset.fingerprint],
        ["source", f"{source.get('kind')} {source.get('file') or source.get('revision', '')}"],
    ]
    for part in source.get("parts", []):
        size = f"{part['transitions']:,} rows, mean return {amount(part['mean_return'])}"
        rows.append(["", f"{part['dataset_id']}: {size}, fingerprint {part['fingerprint']}"])
    if dataset.reference:
        scale = f"0 is {amount(dataset.reference.low)} and 100 is {amount(dataset.reference.high)}"
        rows.append(["reference", f"{scale}, from {dataset.reference.name}"])
    if dataset.remembers:
        rows.insert(1, ["remembers", ", ".join(dataset.remembers)])
    for name, facts in dataset.measures.items():
        mean = "no value" if facts["mean"] is None else f"mean {facts['mean']:.4g} a step"
        rows.append(["measure", f"{name}: {facts['formula']}; {mean}".removeprefix(f"{facts['formula']}: ")])
    infos = [path for path in dataset.infos if path[0] != "measure" or path[-1] not in dataset.measures]
    if infos:
        rows.append(["infos", ", ".join(map("/".join, infos))])
    if dataset.has_propensities:
        rows.append(["propensities", "logged"])
    sections = [
        f"{dataset}\n{aligned([['', *row] for row in rows])}",
        _bullets("Columns", explained(dataset.coding) if dataset.coding else ()),
        _histogram("Returns", dataset.episode_returns) if dataset.has_rewards else "",
        _histogram("Lengths", dataset.episode_lengths),
        f"Variety: {dataset.variety['verdict']}" if dataset.variety else "",
        _advice_on_the_past(dataset.helpful_past),
        _bullets("Faults", dataset.faults) or "No faults found.",
        _bullets("Notes from conversion", dataset.notes),
    ]
    return "\n\n".join(filter(None, sections))


def _advice_on_the_past(lags: tuple[str, ...]) -> str:
    if not lags:
        return ""
    return (
        "The past would help: earlier steps explain much of what the observation and the action do not, as with a "
        f"delay. Import it again with `{', '.join(lags)}` added to --observation."
    )


def _bullets(title: str, lines: tuple[str, ...]) -> str:
    return "\n".join([title, *(f"  - {line}" for line in lines)]) if lines else ""


def _histogram(title: str, numbers: list[float] | list[int]) -> str:
    import numpy as np

    values = np.array(numbers)
    if np.isclose(values.min(), values.max(), rtol=1e-9, atol=0):
        return f"{title}: all {values.min():,.6g}"
    bins = min(HISTOGRAM_BINS, np.ptp(values)) if values.dtype.kind == "i" else HISTOGRAM_BINS
    counts, edges = np.histogram(values, bins)
    widths = np.ceil(BAR_WIDTH * counts / counts.max()).astype(int).tolist()
    block = "\u2588" if (sys.stdout.encoding or "").lower().startswith("utf") else "#"
    rows = [
        ["", f"{low:,.5g} to {high:,.5g}", f"{block * width} {count:,}".strip()]
        for low, high, width, count in zip(edges, edges[1:], widths, counts, strict=False)
    ]
    return f"{title}: mean {values.mean():,.6g}, std {values.std():,.4g}\n{aligned(rows)}"
