"""What each run is doing, by its own files, then the queue, then accounting. Also reading its logs, and stopping it."""

import dataclasses
import shutil
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated

from pydantic import Field

from offline_rl._core.console import warn
from offline_rl._core.errors import OfflineRLError
from offline_rl._core.files import write_json
from offline_rl._core.lists import grouped
from offline_rl._core.locks import is_locked
from offline_rl._launch import scheduler
from offline_rl._launch.scheduler import Job
from offline_rl._runs.discovery import find_runs
from offline_rl._runs.run import Run
from offline_rl._schema.manifest import Record

JOBS_FOLDER = "jobs"
# With less than this free, a disk counts as full: the write that failed has given its own space back.
FULL_BYTES = 2**20
NO_SPACE = "the disk or its quota is full. Free some space, then resume or submit again."


class JobRecord(Record):
    """A run's `job.json`: the job that it was last handed to."""

    format_version: int = 1
    name: str
    """SLURM reuses IDs, so a job is ours only if its name matches too."""
    job_id: Annotated[str, Field(pattern=r"^[0-9]+_[0-9]+$")] | None = None
    """None for a sweep on this machine, and until sbatch has answered."""
    cluster: str | None = None
    script: str | None = None
    """The batch script's file name. With `task`, it finds the job if the submission dies before recording the ID."""
    task: int = 0
    stalls: int = 0
    """How many times in a row the job reached its time limit without an update."""

    @classmethod
    def of(cls, run: Run) -> "JobRecord | None":
        try:
            return cls.model_validate_json((run.path / "job.json").read_bytes())
        except (OSError, ValueError):
            return None

    def save(self, run: Run, **changes: object) -> None:
        write_json(run.path / "job.json", self.model_dump() | changes)

    def local_lock(self, sweep: Path) -> Path:
        """The process that works through a local sweep holds this."""
        return sweep / JOBS_FOLDER / f"{self.name}.lock"


@dataclasses.dataclass
class RunState:
    run: Run
    record: JobRecord | None
    job: Job | None = None
    state: str = "new"
    reason: str | None = None

    @property
    def active(self) -> bool:
        return self.state in ("queued", "running")

    @property
    def sweep(self) -> Path:
        return self.run.path.absolute().parent

    @property
    def cluster(self) -> str | None:
        return self.record.cluster if self.record else None

    @property
    def job_id(self) -> str | None:
        if self.job:
            return self.job.id
        return self.record.job_id if self.record else None

    @property
    def job_log(self) -> Path:
        return self.sweep / JOBS_FOLDER / f"{self.job_id}_0_log.out"


def states_of(runs: Sequence[Run], need_queue: bool = False) -> list[RunState]:
    """With `need_queue`, a SLURM that does not answer is an error instead of a warning."""
    states = [RunState(run, JobRecord.of(run)) for run in runs]
    on_slurm = [state for state in states if state.record and (state.record.script or state.record.job_id)]
    unfinished = [state for state in on_slurm if not state.run.is_finished()] if scheduler.available() else []
    for same_cluster in grouped(unfinished, lambda state: state.cluster):
        try:
            _find_jobs(same_cluster)
        except OfflineRLError as error:
            if need_queue:
                raise
            warn(f"{error} These states come from the runs' files alone.")
    for state in states:
        state.state, state.reason = _diagnose(state)
    return states


def _find_jobs(states: Sequence[RunState]) -> None:
    jobs = scheduler.queue(states[0].cluster)
    recorded_ids = {state.job_id for state in states if state.job_id}
    jobs += scheduler.history(recorded_ids - {job.id for job in jobs}, states[0].cluster)
    by_id = {(job.id, job.name): job for job in jobs}
    by_script = {(Path(job.script).name, job.id.partition("_")[2]): job for job in jobs}
    for state in states:
        record = state.record
        if record and record.job_id:
            state.job = by_id.get((record.job_id, record.name))
        elif record and record.script:
            state.job = by_script.get((record.script, str(record.task)))


def _diagnose(state: RunState) -> tuple[str, str | None]:
    run = state.run
    job = state.job
    # The lock is looked at first: a run that ends in between has written its status by then.
    is_training = run.is_training()
    status = run.status()
    between_updates = None if status.state == "running" else "starting or stopping"
    if status.state in ("finished", "failed"):
        return status.state, status.reason
    if is_training:
        return "running", between_updates
    if run.cancel_marker.exists() or (job and job.state == "CANCELLED"):
        return "cancelled", None
    if job and job.state == "RUNNING":
        return "running", between_updates
    if job and job.active:
        return "queued", job.state.capitalize() if job.reason == "None" else job.reason
    if state.record and not state.job_id and is_locked(state.record.local_lock(state.sweep)):
        return "queued", "waiting for its turn on this machine"
    if status.state == "stopped":
        return "stopped", f"by {status.reason}; the job ended as {job.state}" if job else f"by {status.reason}"
    if status.state == "running" and shutil.disk_usage(run.path).free < FULL_BYTES:
        return "failed", NO_SPACE
    if state.job_id:
        ending = f"ended as {job.state}" if job else "is not in this machine's queue"
        return "failed", f"job {state.job_id} {ending}. {last_line(state.job_log)}".strip()
    if status.state == "running":
        return "failed", "its process was killed, or had no disk space left to say why it ended"
    return "new", None


def is_wanted(run: Run) -> bool:
    return run.status().state not in ("finished", "failed") and not run.cancel_marker.exists()


def cancel(runs: Sequence[Run]) -> list[Run]:
    """Stop the runs that are queued or running, and return them. Each saves a checkpoint to go on from."""
    active = [state for state in states_of(runs, need_queue=True) if state.active]
    for state in active:
        state.run.cancel_marker.touch()  # A trainer looks for this file every second, on whichever machine it is.
    in_jobs = [state for state in active if state.job and state.job.active]
    # A job goes on if it also holds a run that is still wanted.
    neighbours = states_of(list(filter(is_wanted, find_runs({state.sweep for state in in_jobs}))), need_queue=True)
    needed = {(state.cluster, state.job_id) for state in neighbours}
    idle = [state for state in in_jobs if (state.cluster, state.job_id) not in needed]
    for same_cluster in grouped(idle, lambda state: state.cluster):
        job_ids = sorted({str(state.job_id) for state in same_cluster})
        scheduler.command("scancel", *job_ids, cluster=same_cluster[0].cluster)
    return [state.run for state in active]


def read_logs(runs: Sequence[Run], line_count: int, follow: bool) -> Iterator[tuple[Path, list[str]]]:
    """The end of each job's and run's log. With `follow`, then whatever is added, until the runs end."""
    job_logs = [state.job_log for state in states_of(runs) if state.job_id]
    logs = list(dict.fromkeys([*job_logs, *(run.log_path for run in runs)]))
    sizes = {log: log.stat().st_size for log in logs if log.exists()}
    for log in sizes:
        yield log, _tail(log, line_count)
    while follow:
        time.sleep(2)
        # The queue is asked only when no run is training, to spare SLURM's controller.
        follow = any(run.is_training() for run in runs) or any(state.active for state in states_of(runs))
        for log in filter(Path.exists, logs):
            added = _read_from(log, sizes.get(log, 0))
            sizes[log] = sizes.get(log, 0) + len(added)
            if added:
                yield log, _lines(added)


def last_line(log: Path) -> str:
    return "".join(_tail(log, 1))[:300]


def _tail(log: Path, line_count: int) -> list[str]:
    try:
        return _lines(_read_from(log, max(log.stat().st_size - 2000 * line_count, 0)))[-line_count:]
    except OSError:
        return []


def _read_from(log: Path, offset: int) -> bytes:
    with log.open("rb") as file:
        file.seek(offset)
        return file.read()


def _lines(content: bytes) -> list[str]:
    """A log holds whatever programs printed, and a read can start within a character."""
    return [line for line in content.decode(errors="backslashreplace").splitlines() if line.strip()]
