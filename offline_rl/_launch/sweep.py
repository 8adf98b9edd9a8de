"""A sweep is a folder of runs. Submitting it starts those that are neither finished nor under way."""

import collections
import contextlib
import secrets
from collections.abc import Iterator, Sequence
from pathlib import Path

from offline_rl._auto.advice import warn_of_recipe
from offline_rl._core.console import note, warn
from offline_rl._core.errors import OfflineRLError
from offline_rl._core.files import file_lock
from offline_rl._core.paths import usable_cores
from offline_rl._core.signals import stop_requests
from offline_rl._launch import preflight, scheduler
from offline_rl._launch.array import JobArray
from offline_rl._launch.grid import Point
from offline_rl._launch.planning import Planned, outdated, plan, runs_in
from offline_rl._launch.profile import Profile
from offline_rl._launch.supervisor import supervise
from offline_rl._launch.tickets import JOBS_FOLDER, Ticket
from offline_rl._runs.methods import forget_method, read_method, write_method
from offline_rl._runs.run import Run
from offline_rl._schema.manifest import Manifest
from offline_rl._settings.registry import entry_of
from offline_rl._settings.user_code import record_consent
from offline_rl._train import jobs
from offline_rl._train.compatibility import shape_key, split, why_alone
from offline_rl._train.requirements import require_device

MOST_DEFAULT_PARALLEL = 8


def preview(points: Sequence[Point], folder: Path) -> list[Planned]:
    """The plan, with the checks that need no fetching. Writes nothing."""
    existing = runs_in(folder)
    planned = plan(points, folder, existing)
    sources = {point.settings.source for point in points}
    preflight.require_same_data(existing, preflight.stored_datasets(existing, sources))
    preflight.tell_of_changes(planned, existing, folder)
    return planned


def job_array(folder: Path, profile: Profile, jobs: int) -> JobArray:
    return JobArray(folder, profile, _unique_name(), size=jobs)


def job_groups(planned: Sequence[Planned], profile: Profile) -> list[list[Path]]:
    """The runs of each job. A GPU does several runs nearly as fast as one, so runs that can be batched share it."""
    starting, size = [entry for entry in planned if entry.to_start], profile.runs_per_job
    together: dict[str, list[Path]] = collections.defaultdict(list)
    for entry in starting if profile.gpus else ():
        settings = entry.settings
        if settings.device != "cpu" and entry_of(settings).algorithm.batchable and not why_alone(settings):
            together[shape_key(settings)].append(entry.path)
    # A population smaller than a job's usual share would leave room in it.
    together = {key: paths for key, paths in together.items() if len(paths) >= size}
    groups = [part for paths in together.values() for part in split(paths)]
    alone = [entry.path for entry in starting if not any(entry.path in paths for paths in together.values())]
    return groups + [alone[start : start + size] for start in range(0, len(alone), size)]


def check_profile(points: Sequence[Point], profile: Profile) -> None:
    if not (profile.gpus or profile.directives) and any(p.settings.device.startswith("cuda") for p in points):
        raise OfflineRLError(
            "device=cuda, but the cluster profile asks for no GPU. Add `--cluster gpu`, or set `gpus`."
        )
    if profile.gpus and all(point.settings.device == "cpu" for point in points):
        warn("device=cpu, so the GPUs that the cluster profile asks for stay idle.")
    if "cpus-per-task" not in profile.directives:
        slots = min(profile.runs_per_job, len(points))
        _warn_of_threads(points, profile.cpus // slots, "Raise `cpus` in the cluster profile.")


def submit(points: Sequence[Point], folder: Path, profile: Profile) -> tuple[list[Planned], list[str]]:
    """Returns the plan as it stood, and the IDs of the new jobs."""
    if not scheduler.available():
        raise OfflineRLError(
            "There is no sbatch on this machine. Submit from a login node, or add --local to run here."
        )
    job_array(folder, profile, 1)  # Refuses an unusable path before anything is written.
    with _prepared(points, folder) as (planned, runs):
        if not runs:
            return planned, []
        by_path = {run.path: run for run in runs}
        groups = [[by_path[path] for path in paths] for paths in job_groups(planned, profile)]
        array = job_array(folder, profile, len(groups))
        # Everything is written before sbatch is called, so the jobs run and are found even if this process is killed.
        tickets = [Ticket(name=array.job_name, script=array.script_path.name, task=n) for n in range(len(groups))]
        for group, ticket in zip(groups, tickets, strict=True):
            for run in group:
                ticket.save(run)
        with stop_requests():
            job_ids = array.submit_runs([[run.path for run in group] for group in groups])
            for group, ticket, job_id in zip(groups, tickets, job_ids, strict=True):
                for run in group:
                    ticket.model_copy(update={"job_id": job_id}).save(run)
    return planned, job_ids


def run_locally(points: Sequence[Point], folder: Path, parallel: int | None) -> list[Planned]:
    for settings in {point.settings.device: point.settings for point in points}.values():
        require_device(settings)
    ticket, parallel = Ticket(name=_unique_name()), parallel or min(usable_cores(), MOST_DEFAULT_PARALLEL)
    with contextlib.ExitStack() as held:
        with _prepared(points, folder) as (planned, runs):
            held.callback(ticket.lock_path(folder).unlink, missing_ok=True)
            held.enter_context(file_lock(ticket.lock_path(folder)))
            for run in runs:
                ticket.save(run)
        if runs:
            _warn_of_threads(points, usable_cores() // min(parallel, len(runs)), "Lower --parallel.")
        with stop_requests() as stop:
            supervise(runs, parallel=parallel, cpus=usable_cores(), stop=stop)
            stop.check()
    return planned


def train_here(points: Sequence[Point], folder: Path) -> list[Run]:
    """Train every run in this process, in populations where that is faster."""
    for settings in {point.settings.device: point.settings for point in points}.values():
        require_device(settings)
    with _prepared(points, folder) as (planned, runs):
        for entry in (entry for entry in planned if not entry.to_start):
            note(f"{entry.path} is already {entry.state}.")
    jobs.train(*runs)
    return [Run.open(entry.path) for entry in planned]


def _warn_of_threads(points: Sequence[Point], share: int, fix: str) -> None:
    if (wanted := max(point.settings.threads or 1 for point in points)) > max(share, 1):
        warn(f"threads={wanted} is cut to {max(share, 1)}, which is each run's share of the CPUs. {fix}")


@contextlib.contextmanager
def _prepared(points: Sequence[Point], folder: Path) -> Iterator[tuple[list[Planned], list[Run]]]:
    """Fetch the data and make the run folders, and keep other submissions out until the block ends."""
    runs_in(folder)  # Refuses what is no sweep's folder before anything is fetched or written.
    datasets = preflight.checked_datasets([point.settings for point in points])
    with file_lock(folder / JOBS_FOLDER / ".lock"):
        existing = runs_in(folder)
        preflight.require_same_data(existing, {p.settings.source: one for p, one in zip(points, datasets, strict=True)})
        planned = plan(points, folder, existing)
        preflight.tell_of_changes(planned, existing, folder)
        for run in outdated(planned, existing):
            forget_method(run)
        runs = [_ready(entry, dataset) for entry, dataset in zip(planned, datasets, strict=True)]
        yield planned, [run for run, entry in zip(runs, planned, strict=True) if entry.to_start]


def _ready(entry: Planned, dataset: Manifest) -> Run:
    # Opened afresh, so that the plan keeps the settings that it found.
    if entry.run:
        run = Run.open(entry.path)
    else:
        warn_of_recipe(entry.settings, dataset, entry.automatic)
        run = Run.create(entry.path, entry.settings, dataset, automatic=entry.automatic)
    if entry.method and entry.method != read_method(run):
        write_method(run, entry.method)
    if entry.run and entry.to_start:
        if code := entry_of(entry.settings).code:
            record_consent(code)
        with run.locked():
            if entry.falls_short:
                run.extend(entry.settings.steps)
            run.change_operation(entry.settings)
            run.set_status(state="new", reason=None)
            run.cancel_marker.unlink(missing_ok=True)
    return run


def _unique_name() -> str:
    return f"offline-rl-{secrets.token_hex(4)}"
