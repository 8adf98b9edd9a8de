"""Commands for sweeps."""

import collections
import dataclasses
import os
import shlex
from pathlib import Path
from typing import Annotated, Any

import typer

from offline_rl._cli.shared import Config, Json, Presets, Steps, Wandb, aligned, show
from offline_rl._core.console import amount, duration, printable
from offline_rl._core.errors import OfflineRLError

app = typer.Typer()

Target = Annotated[Path, typer.Argument(metavar="PATH", help="A sweep's folder or a run's.")]


@app.command()
def submit(
    words: Annotated[
        list[str],
        typer.Argument(
            metavar="ALGO...|STUDY [KEY=V1,V2]...",
            help="Algorithms, or a study (mujoco, or a YAML file); then settings.",
        ),
    ],
    datasets: Annotated[list[str] | None, typer.Option("--dataset", metavar="ID", help="Repeatable.")] = None,
    seeds: Annotated[str | None, typer.Option(metavar="LIST", help="Such as 0-4 or 1,3,10-12.")] = None,
    steps: Steps = None,
    cluster: Annotated[str | None, typer.Option(metavar="PROFILE", help="default, gpu, or a YAML file.")] = None,
    local: Annotated[bool, typer.Option("--local", help="Run on this machine, without SLURM.")] = False,
    parallel: Annotated[
        int | None, typer.Option(min=1, help="With --local, runs at once. [default: one a core, up to 8]")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the grid and the batch script only.")] = False,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="[default: under ./runs, named by the grid or the study]")
    ] = None,
    presets: Presets = None,
    config: Config = None,
    wandb: Wandb = None,
    as_json: Json = False,
) -> None:
    """Run a grid of algorithms, datasets, settings and seeds, or a study, as a SLURM array or here."""
    from offline_rl._settings.resolve import parse_overrides
    from offline_rl.api import sweeps

    names = [word for word in words if "=" not in word or os.path.lexists(word)]
    sweep = sweeps.submit(
        names,
        ",".join(datasets) if datasets else None,
        seeds=seeds,
        cluster=cluster,
        local=local,
        parallel=parallel,
        dry_run=dry_run,
        out=out,
        preset=presets or (),
        config=config,
        settings=parse_overrides([word for word in words if word not in names], steps=steps, wandb=wandb),
    )
    facts: dict[str, Any] = {"sweep": str(sweep.path), "runs": list(map(_as_json, sweep.runs))}
    left_alone = collections.Counter(run.found for run in sweep.runs if not run.start)
    tally = f"{len(sweep.runs) - left_alone.total()} of {len(sweep.runs)} runs"
    if left_alone:
        tally += f" ({', '.join(f'{count} already {state}' for state, count in left_alone.items())})"
    where = shlex.quote(str(sweep.path))
    if dry_run:
        rows = [
            [run.run.name, run.found, f"extend from {run.extends_from:,}" if run.extends_from else ""]
            for run in sweep.runs
        ]
        text = f"{aligned(rows)}\nWould start {tally} in {sweep.path}\n\n{sweep.script}"
        show(facts | {"script": sweep.script}, text.rstrip(), as_json)
    elif local:
        show(facts, f"Ran {tally} in {sweep.path}\nSee the results with `offline-rl report {where}`.", as_json)
    else:
        array = f", as job array {sweep.job_ids[0].partition('_')[0]}," if sweep.job_ids else ""
        text = f"Submitted {tally}{array} in {sweep.path}\nWatch them with `offline-rl status {where}`."
        show(facts | {"job_ids": sweep.job_ids}, text, as_json)


def _as_json(result: Any) -> dict[str, Any]:
    return dataclasses.asdict(result) | {"run": str(result.run)}


@app.command()
def status(path: Target = Path("runs"), as_json: Json = False) -> None:
    """Show each run's state, step, ETA and latest score, and why any failed."""
    from offline_rl.api import sweeps

    statuses = sweeps.status(path)
    rows = [["RUN", "STATE", "UPDATES", "ETA", "RETURN", "JOB", "REASON"]]
    for run in statuses:
        name = run.run if run.run == path else run.run.relative_to(path)
        eta = "" if run.eta_seconds is None else duration(run.eta_seconds)
        score = "" if run.latest_return is None else amount(run.latest_return)
        reasons = "; ".join(filter(None, [run.reason, run.collapse and f"collapsed: {run.collapse}"]))
        rows.append([str(name), run.state, f"{run.step:,}/{run.steps:,}", eta, score, run.job_id or "", reasons])
    counts = collections.Counter(run.state for run in statuses)
    summary = ", ".join(f"{count} {state}" for state, count in counts.items())
    show(list(map(_as_json, statuses)), f"{aligned(rows)}\n{summary}", as_json)


@app.command()
def logs(
    path: Target,
    lines: Annotated[int, typer.Option("--lines", "-n", min=1, help="Lines from the end of each log.")] = 20,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing until the runs end.")] = False,
) -> None:
    """Print the end of each run's log, and of its SLURM job's."""
    from offline_rl.api import sweeps

    previous = None
    for log in sweeps.logs(path, lines=lines, follow=follow):
        heading = [] if log.path == previous else [f"==> {log.path} <=="]
        print(printable("\n".join([*heading, *log.lines])), flush=True)
        previous = log.path
    if not previous:
        print("Nothing is logged yet.")


@app.command()
def cancel(path: Target, as_json: Json = False) -> None:
    """Stop runs, keeping their checkpoints."""
    from offline_rl.api import sweeps

    runs = sweeps.cancel(path)
    text = f"Cancelled {len(runs)} runs; `submit` or `resume` takes them up again." if runs else "Nothing is running."
    show({"cancelled": list(map(str, runs))}, text, as_json)


@app.command()
def sync(path: Target, as_json: Json = False) -> None:
    """Upload to W&B the metrics that it does not have yet."""
    from offline_rl.api import sweeps

    results = sweeps.sync(path)
    lines = []
    for result in results:
        if not result.error:
            outcome = result.skipped or f"sent {result.rows:,} new rows to {result.url}"
            lines.append(f"{result.run}: {outcome}")
    if lines or as_json:
        show(list(map(_as_json, results)), "\n".join(lines), as_json)
    failed = [result for result in results if result.error]
    if failed:
        others = f", as did {len(failed) - 1} more" if len(failed) > 1 else ""
        raise OfflineRLError(
            f"Uploading {failed[0].run} failed{others}: {failed[0].error}. Run the command again. "
            "For a slow server, raise WANDB_INIT_TIMEOUT or WANDB_FINISH_TIMEOUT, in seconds."
        )
