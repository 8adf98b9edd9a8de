"""Commands for sweeps."""

import collections
import shlex
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from offline_rl._cli.shared import Config, Json, Presets, Steps, Wandb, aligned, show
from offline_rl._core.console import amount, duration, printable, warn
from offline_rl._core.errors import OfflineRLError

if TYPE_CHECKING:
    from offline_rl._launch.grid import Point
    from offline_rl._launch.planning import Planned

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
    from offline_rl._launch import sweep
    from offline_rl._launch.profile import load_profile

    if parallel and not local:
        raise OfflineRLError("--parallel goes with --local. On SLURM, set `throttle` in the cluster profile.")
    if cluster and local:
        warn("--cluster has no effect with --local. Leave out --local to submit to SLURM.")
    flags = {"dataset": datasets and ",".join(datasets), "seed": seeds, "steps": steps, "wandb": wandb}
    points, folder = _points(words, flags, presets or [], config, out)
    profile = load_profile(cluster)
    if not local:
        sweep.check_profile(points, profile)
    where = shlex.quote(str(folder))

    if dry_run:
        planned = sweep.preview(points, folder)
        count = len(sweep.job_groups(planned, profile))
        script = sweep.job_array(folder, profile, count).script() if count and not local else ""
        text = f"{aligned([_row(entry) for entry in planned])}\n{_tally(planned, 'Would start')} in {folder}"
        show(_facts(folder, planned) | {"script": script}, f"{text}\n\n{script}".rstrip(), as_json)
    elif local:
        planned = sweep.run_locally(points, folder, parallel)
        _require_ended_well(planned, where)
        text = f"{_tally(planned, 'Ran')} in {folder}\nSee the results with `offline-rl report {where}`."
        show(_facts(folder, planned), text, as_json)
    else:
        planned, jobs = sweep.submit(points, folder, profile)
        array = f", as job array {jobs[0].partition('_')[0]}," if jobs else ""
        text = f"{_tally(planned, 'Submitted')}{array} in {folder}\nWatch them with `offline-rl status {where}`."
        show(_facts(folder, planned) | {"job_ids": jobs}, text, as_json)


def _points(
    words: list[str], flags: dict, presets: list[str], config: Path | None, out: Path | None
) -> "tuple[list[Point], Path]":
    """The runs that the command asks for, and their folder."""
    from offline_rl._launch import grid, planning, study
    from offline_rl._settings.resolve import parse_overrides

    studies = {word: path for word in words if (path := study.study_path(word))}
    names = [word for word in words if "=" not in word or word in studies]
    overrides = parse_overrides([word for word in words if word not in names], **flags)
    if not names:
        raise OfflineRLError("No algorithm is named. Write, for example, `offline-rl submit cql iql --seeds 0-4`.")
    if not studies:
        points = grid.expand(names, overrides, presets, config)
        return points, out or planning.default_folder(points)
    if len(names) > 1:
        raise OfflineRLError(
            f"A study is submitted alone, but {' and '.join(names)} are named. Add methods to its file."
        )
    if config:
        raise OfflineRLError("--config does not go with a study. Put the values under `settings` in the study's file.")
    path = studies[names[0]]
    return study.expand(study.read_study(path), overrides, presets), out or study.study_folder(path)


def _row(entry: "Planned") -> list[str]:
    return [entry.path.name, entry.state, f"extend from {entry.extends_from:,}" if entry.extends_from else ""]


def _facts(folder: Path, planned: "list[Planned]") -> dict:
    runs = [
        {
            "run": str(entry.path),
            "found": entry.state,
            "start": entry.to_start,
            "method": entry.method and entry.method.name,
            "extends_from": entry.extends_from,
        }
        for entry in planned
    ]
    return {"sweep": str(folder), "runs": runs}


def _tally(planned: "list[Planned]", verb: str) -> str:
    left = collections.Counter(entry.state for entry in planned if not entry.to_start)
    others = ", ".join(f"{count} already {state}" for state, count in left.items())
    return f"{verb} {len(planned) - left.total()} of {len(planned)} runs{f' ({others})' if others else ''}"


def _require_ended_well(planned: "list[Planned]", where: str) -> None:
    from offline_rl._launch.states import states_of
    from offline_rl._runs.run import Run

    # The runs' own word is not enough: on a full disk, one that failed still says that it is running.
    ends = collections.Counter(end.state for end in states_of([Run.open(p.path) for p in planned if p.to_start]))
    if failed := ends["failed"] + ends["new"]:
        raise OfflineRLError(f"{failed} of {len(planned)} runs failed. `offline-rl status {where}` gives the reasons.")
    if stopped := ends["stopped"] + ends["cancelled"]:
        warn(f"{stopped} of {len(planned)} runs were stopped before their end. Submit again to go on.")


@app.command()
def status(path: Target = Path("runs"), as_json: Json = False) -> None:
    """Show each run's state, step, ETA and latest score, and why any failed."""
    from offline_rl._launch.states import states_of
    from offline_rl._runs.discovery import find_runs

    facts = [state.facts() for state in states_of(find_runs([path]))]
    rows = [["RUN", "STATE", "UPDATES", "ETA", "RETURN", "JOB", "REASON"]]
    for fact in facts:
        run, eta, score = Path(fact["run"]), fact["eta_seconds"], fact["latest_return"]
        rows.append([
            str(run if run == path else run.relative_to(path)),
            fact["state"],
            f"{fact['step']:,}/{fact['steps']:,}",
            "" if eta is None else duration(eta),
            "" if score is None else amount(score),
            fact["job_id"] or "",
            "; ".join(filter(None, [fact["reason"], fact["collapse"] and f"collapsed: {fact['collapse']}"])),
        ])  # fmt: skip
    counts = collections.Counter(fact["state"] for fact in facts)
    show(facts, f"{aligned(rows)}\n{', '.join(f'{count} {state}' for state, count in counts.items())}", as_json)


@app.command()
def logs(
    path: Target,
    lines: Annotated[int, typer.Option("--lines", "-n", min=1, help="Lines from the end of each log.")] = 20,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing until the runs end.")] = False,
) -> None:
    """Print the end of each run's log, and of its SLURM job's."""
    from offline_rl._launch.states import states_of, tail
    from offline_rl._launch.tickets import tickets_of
    from offline_rl._runs.discovery import find_runs

    runs = find_runs([path])
    job_logs = [t.job_log(run) for run, t in zip(runs, tickets_of(runs), strict=True) if t and t.job_id]
    files = list(dict.fromkeys([*job_logs, *(run.log_path for run in runs)]))
    read = {file: file.stat().st_size for file in files if file.exists()}
    sections = [f"==> {file} <==\n" + "\n".join(tail(file, lines)) for file in read]
    print(printable("\n\n".join(sections)) or "Nothing is logged yet.", flush=True)
    while follow:
        time.sleep(2)
        # The queue is asked only when no run is training here and now, to spare SLURM's controller.
        follow = any(run.is_training() for run in runs) or any(state.active for state in states_of(runs))
        for file in filter(Path.exists, files):
            with file.open("rb") as log:
                log.seek(read.get(file, 0))
                for line in log.read().decode(errors="replace").splitlines():
                    print(printable(f"{file.parent.name}: {line}"), flush=True)
                read[file] = log.tell()


@app.command()
def cancel(path: Target, as_json: Json = False) -> None:
    """Stop runs, keeping their checkpoints."""
    from offline_rl._launch.cancel import cancel
    from offline_rl._runs.discovery import find_runs

    runs = cancel(find_runs([path]))
    text = f"Cancelled {len(runs)} runs; `submit` or `resume` takes them up again." if runs else "Nothing is running."
    show({"cancelled": [str(run.path) for run in runs]}, text, as_json)


@app.command()
def sync(path: Target, as_json: Json = False) -> None:
    """Upload to W&B the metrics that it does not have yet."""
    from offline_rl._runs.discovery import find_runs
    from offline_rl._runs.wandb_sync import sync

    results = sync(find_runs([path]))
    failed = [result for result in results if result["error"]]
    done = [result for result in results if not result["error"]]
    lines = [f"{r['run']}: " + (r["skipped"] or f"sent {r['rows']:,} new rows to {r['url']}") for r in done]
    if lines or as_json:
        show(results, "\n".join(lines), as_json)
    if failed:
        others = f", as did {len(failed) - 1} more" if failed[1:] else ""
        raise OfflineRLError(
            f"Uploading {failed[0]['run']} failed{others}: {failed[0]['error']}. Run the command again. "
            "For a slow server, raise WANDB_INIT_TIMEOUT or WANDB_FINISH_TIMEOUT, in seconds."
        )
