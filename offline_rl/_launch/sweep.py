"""A sweep is a folder of runs. Submitting it starts those that are neither finished nor under way."""

import contextlib
import dataclasses
import itertools
import secrets
from collections.abc import Iterator, Sequence
from pathlib import Path

from filelock import FileLock

from offline_rl._config.errors import OfflineRLError
from offline_rl._config.manifest import Manifest
from offline_rl._config.messages import warn
from offline_rl._config.paths import usable_cores
from offline_rl._config.settings import Settings
from offline_rl._data.environment import why_no_environment
from offline_rl._launch import scheduler
from offline_rl._launch.array import JobArray
from offline_rl._launch.grid import Point, identity
from offline_rl._launch.profile import Profile
from offline_rl._launch.states import states_of
from offline_rl._launch.supervisor import supervise
from offline_rl._launch.tickets import JOBS_FOLDER, Ticket
from offline_rl._runs.folder import Run, is_run, is_unused
from offline_rl._runs.wandb_mirror import end_service, has_key
from offline_rl._training.jobs import store_of
from offline_rl._training.requirements import manifest_of, require_trainable, warn_of_faults
from offline_rl._training.stopping import stop_requests


@dataclasses.dataclass(frozen=True)
class Planned:
    path: Path
    settings: Settings
    state: str

    @property
    def to_start(self) -> bool:
        return self.state not in ("finished", "queued", "running")


def plan(points: Sequence[Point], folder: Path) -> list[Planned]:
    """Match each point to the run that already has its settings, or to a new folder. Writes nothing."""
    if is_run(folder) or (folder.exists() and not folder.is_dir()):
        raise OfflineRLError(f"{folder} is a single run or a file, not a sweep's folder. Choose another --out.")
    existing = [Run.open(path) for path in sorted(folder.glob("*")) if is_run(path)]
    found = {identity(state.run.settings): state for state in states_of(existing, need_queue=True)}
    planned: dict[Path, Planned] = {}
    for name, settings in points:
        settings = settings.model_copy(update={"wandb_group": settings.wandb_group or folder.resolve().name})
        if state := found.get(identity(settings)):
            planned[state.run.path] = Planned(state.run.path, settings, state.state)
        else:
            paths = (folder / (f"{name}-{number}" if number > 1 else name) for number in itertools.count(1))
            path = next(path for path in paths if path not in planned and is_unused(path))
            planned[path] = Planned(path, settings, "new")
    return list(planned.values())


def job_array(folder: Path, profile: Profile, runs: int) -> JobArray:
    return JobArray(folder, profile, _unique_name(), size=-(-runs // profile.runs_per_job))


def submit(points: Sequence[Point], folder: Path, profile: Profile) -> tuple[list[Planned], list[str]]:
    """Returns the plan as it stood, and the IDs of the new jobs."""
    if not scheduler.available():
        raise OfflineRLError(
            "There is no sbatch on this machine. Submit from a login node, or add --local to run here."
        )
    if not (profile.gpus or profile.directives) and any(p.settings.device.startswith("cuda") for p in points):
        raise OfflineRLError(
            "device=cuda, but the cluster profile asks for no GPU. Add `--cluster gpu`, or set `gpus`."
        )
    job_array(folder, profile, 1)  # Refuses an unusable path before anything is written.
    with _prepared(points, folder) as (planned, runs):
        if not runs:
            return planned, []
        array, size = job_array(folder, profile, len(runs)), profile.runs_per_job
        groups = [runs[start : start + size] for start in range(0, len(runs), size)]
        # A Ctrl-C between sbatch and the tickets would leave jobs that no run knows of.
        with stop_requests():
            job_ids = array.submit_runs([[run.path for run in group] for group in groups])
            for group, job_id in zip(groups, job_ids, strict=True):
                for run in group:
                    Ticket(name=array.job_name, job_id=job_id).save(run)
    return planned, job_ids


def run_locally(points: Sequence[Point], folder: Path, parallel: int | None) -> list[Planned]:
    ticket = Ticket(name=_unique_name())
    with contextlib.ExitStack() as held:
        with _prepared(points, folder) as (planned, runs):
            held.callback(ticket.lock_path(folder).unlink, missing_ok=True)
            held.enter_context(FileLock(ticket.lock_path(folder)))
            for run in runs:
                ticket.save(run)
        with stop_requests() as stop:
            supervise(runs, parallel=parallel or min(usable_cores(), 8), cpus=usable_cores(), stop=stop)
            stop.check()
    return planned


@contextlib.contextmanager
def _prepared(points: Sequence[Point], folder: Path) -> Iterator[tuple[list[Planned], list[Run]]]:
    """Fetch the data and make the run folders, and keep other submissions out until the block ends."""
    datasets = _checked_datasets([point.settings for point in points])
    plan([], folder)
    (folder / JOBS_FOLDER).mkdir(parents=True, exist_ok=True)
    with FileLock(folder / JOBS_FOLDER / ".lock"):
        planned = plan(points, folder)
        yield planned, [_ready(entry, datasets[entry.settings.source]) for entry in planned if entry.to_start]


def _checked_datasets(grid: Sequence[Settings]) -> dict[str, Manifest]:
    """Nodes may have no network, and nobody watches their logs: fetch here, and warn here."""
    datasets = {source: manifest_of(settings) for source, settings in {s.source: s for s in grid}.items()}
    for settings in grid:
        require_trainable(settings, datasets[settings.source])
    for dataset in datasets.values():
        warn_of_faults(dataset)
    for dataset_id in dict.fromkeys(settings.source for settings in grid if settings.eval_episodes):
        if reason := why_no_environment(datasets[dataset_id]):
            warn(f"{reason} Its runs will not be evaluated.")
    if any(settings.wandb for settings in grid):
        if not has_key():
            warn("W&B has no API key here, so the runs log offline. Upload them later with `offline-rl sync`.")
        end_service()
    return datasets


def _ready(entry: Planned, dataset: Manifest) -> Run:
    if not is_run(entry.path):
        return Run.create(entry.path, entry.settings, dataset)
    run = Run.open(entry.path)
    store_of(run)
    with run.locked():
        run.save_settings(entry.settings)
        run.set_status(state="new", reason=None)
        run.cancel_marker.unlink(missing_ok=True)
    return run


def _unique_name() -> str:
    return f"offline-rl-{secrets.token_hex(3)}"
