"""Submitting sweeps, and watching, stopping and uploading their runs. Only `submit` imports torch."""

import collections
import dataclasses
import shlex
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from offline_rl._core.console import note, warn
from offline_rl._core.errors import OfflineRLError
from offline_rl._launch import grid, plan, study
from offline_rl._launch.status import cancel as cancel_runs
from offline_rl._launch.status import read_logs, states_of
from offline_rl._runs.collapse import collapse_of
from offline_rl._runs.discovery import find_runs
from offline_rl._runs.run import Run
from offline_rl._runs.wandb_logger import sync as sync_runs
from offline_rl.api._arguments import PathLike, as_list, as_paths, merged_settings, optional_path, require_counts

__all__ = ["RunLog", "RunStatus", "Sweep", "SweepRun", "SyncResult", "cancel", "logs", "status", "submit", "sync"]


@dataclasses.dataclass(frozen=True)
class SweepRun:
    """One run of a sweep, as `submit` found it."""

    run: Path
    found: str
    """Its state before the submission."""
    start: bool
    """Whether the submission starts it."""
    method: str | None
    extends_from: int | None


@dataclasses.dataclass(frozen=True)
class Sweep:
    """What `submit` did. It stands for its folder wherever a function takes a path."""

    path: Path
    runs: tuple[SweepRun, ...] = dataclasses.field(repr=False)
    job_ids: tuple[str, ...] = ()
    script: str = dataclasses.field(default="", repr=False)
    """The batch script of a dry run."""

    def __fspath__(self) -> str:
        return str(self.path)


@dataclasses.dataclass(frozen=True)
class RunStatus:
    """What a run is doing."""

    run: Path
    state: str
    """`new`, `queued`, `running`, `stopped`, `cancelled`, `failed` or `finished`."""
    step: int
    steps: int
    eta_seconds: float | None
    latest_return: float | None
    job_id: str | None
    reason: str | None
    """Why it waits, stopped or failed."""
    collapse: str | None
    """The signs that its return or its Q has collapsed, if there are any."""


@dataclasses.dataclass(frozen=True)
class RunLog:
    """Lines from the log of a run or of its SLURM job."""

    path: Path
    lines: tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class SyncResult:
    """What `sync` did with one run. `skipped` and `error` say why nothing was sent."""

    run: Path
    rows: int
    url: str | None
    skipped: str | None
    error: str | None


def submit(
    algorithm: PathLike | type | Iterable[str | type],
    dataset: Any = None,
    *,
    seeds: int | str | Iterable[int] | None = None,
    cluster: PathLike | None = None,
    local: bool = False,
    parallel: int | None = None,
    dry_run: bool = False,
    out: PathLike | None = None,
    preset: str | Iterable[str] = (),
    config: PathLike | None = None,
    settings: Mapping[str, Any] | None = None,
    **more_settings: Any,
) -> Sweep:
    """Run a grid or a study as a SLURM array. Runs that are finished or under way are left alone.

    `algorithm` is one algorithm, a list of them, or a study. Settings are keywords, or go in `settings`; a list of
    values, or of datasets, adds an axis to the grid. `cluster` is "default", "gpu" or a profile's file. With `local`,
    the runs train on this machine, `parallel` at a time, and the call returns when they end. `dry_run` writes nothing.
    """
    from offline_rl._launch import finetuning, prepare, slurm
    from offline_rl._launch import local as this_machine
    from offline_rl._launch.profile import load_profile

    require_counts(parallel=parallel)
    if parallel and not local:
        raise OfflineRLError("--parallel goes with --local. On SLURM, set `throttle` in the cluster profile.")
    if cluster and local:
        warn("--cluster has no effect with --local. Leave out --local to submit to SLURM.")
    profile = load_profile(cluster)
    overrides = merged_settings(settings, more_settings, dataset=dataset, seed=seeds)
    specs, folder = _expand(as_list(algorithm), overrides, as_list(preset), optional_path(config), optional_path(out))

    def start(specs: list[grid.RunSpec], folder: Path) -> tuple[list[plan.PlannedRun], Sweep]:
        if dry_run:
            planned = prepare.preview(specs, folder)
            if local or not any(run.to_start for run in planned):
                return planned, _sweep(folder, planned)
            slurm.check_submission(specs, folder, profile)
            return planned, _sweep(folder, planned, script=slurm.JobArray(planned, folder, profile).script())
        if local:
            planned = this_machine.train_in_workers(specs, folder, parallel or this_machine.default_parallel())
            _require_no_failure(planned, folder)
            return planned, _sweep(folder, planned)
        planned, job_ids = slurm.submit(specs, folder, profile)
        return planned, _sweep(folder, planned, job_ids=tuple(job_ids))

    planned, offline = start(specs, folder)
    ready, waiting = finetuning.finetuning_specs(planned)
    if waiting:
        then = "They follow in the same command." if local else "Submit the study again when those have finished."
        note(f"{waiting} fine-tuning runs wait for their offline runs. {then}")
    if not ready:
        return offline
    _, online = start(ready, folder / finetuning.FOLDER)
    return Sweep(folder, offline.runs + online.runs, offline.job_ids + online.job_ids, offline.script + online.script)


def _expand(
    algorithms: list[Any], overrides: dict[str, Any], presets: list[str], config: Path | None, out: Path | None
) -> tuple[list[grid.RunSpec], Path]:
    study_file = next(filter(None, map(study.study_path, algorithms)), None)
    if not study_file:
        specs = grid.expand(algorithms, overrides, presets, config)
        return specs, out or plan.default_folder(specs)
    if len(algorithms) > 1:
        raise OfflineRLError(f"A study is submitted alone, but more is named beside {study_file}. Add methods to it.")
    if config:
        raise OfflineRLError("--config does not go with a study. Put the values under `settings` in the study's file.")
    return study.expand(study.read_study(study_file), overrides, presets), out or study.default_folder(study_file)


def _sweep(folder: Path, planned: list[plan.PlannedRun], **outcome: Any) -> Sweep:
    runs = []
    for run in planned:
        method = run.spec.method.name if run.spec.method else None
        runs.append(SweepRun(run.path, run.state, run.to_start, method, run.extends_from))
    return Sweep(folder, tuple(runs), **outcome)


def _require_no_failure(planned: list[plan.PlannedRun], folder: Path) -> None:
    # The runs' own word is not enough: on a full disk, one that failed still says that it is running.
    started = [Run.open(run.path) for run in planned if run.to_start]
    counts = collections.Counter(state.state for state in states_of(started))
    failed = counts["failed"] + counts["new"]
    stopped = counts["stopped"] + counts["cancelled"]
    if failed:
        command = shlex.join(["offline-rl", "status", str(folder)])
        raise OfflineRLError(f"{failed} of {len(planned)} runs failed. `{command}` gives the reasons.")
    if stopped:
        warn(f"{stopped} of {len(planned)} runs were stopped before their end. Submit again to go on.")


def status(path: PathLike | Iterable[PathLike] = "runs") -> list[RunStatus]:
    """The state of each run at or below `path`."""
    statuses = []
    for state in states_of(find_runs(as_paths(path))):
        run = state.run
        saved = run.status()
        eta_seconds = None
        if state.state == "running" and saved.updates_per_second:
            expected_end = saved.updated + (run.settings.steps - saved.step) / saved.updates_per_second
            eta_seconds = max(expected_end - time.time(), 0)
        progress = (saved.step, run.settings.steps, eta_seconds, saved.latest_return)
        statuses.append(RunStatus(run.path, state.state, *progress, state.job_id, state.reason, collapse_of(run)))
    return statuses


def logs(path: PathLike | Iterable[PathLike], *, lines: int = 20, follow: bool = False) -> Iterable[RunLog]:
    """A list with the last lines of each run's log, and of its SLURM job's.

    With `follow`, the result is an iterator, which goes on with whatever is added until the runs end.
    """
    require_counts(lines=lines)
    parts = (RunLog(log, tuple(text)) for log, text in read_logs(find_runs(as_paths(path)), lines, follow))
    return parts if follow else list(parts)


def cancel(path: PathLike | Iterable[PathLike]) -> list[Path]:
    """Stop the runs that are queued or running, and return their folders. They keep their checkpoints."""
    return [run.path for run in cancel_runs(find_runs(as_paths(path)))]


def sync(path: PathLike | Iterable[PathLike]) -> list[SyncResult]:
    """Upload to W&B the metrics that it does not have yet. A run that fails has an `error`, and the others go on."""
    results = sync_runs(find_runs(as_paths(path)))
    return [SyncResult(Path(result.pop("run")), **result) for result in results]
