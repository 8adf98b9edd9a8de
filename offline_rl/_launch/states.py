"""What each run is doing: from its own files first, then from the queue, then from accounting."""

import dataclasses
import shutil
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from offline_rl._core.console import warn
from offline_rl._core.errors import OfflineRLError
from offline_rl._core.files import is_locked
from offline_rl._launch import scheduler
from offline_rl._launch.scheduler import Entry
from offline_rl._launch.tickets import Ticket, ticket_of, tickets_of
from offline_rl._runs.collapse import collapse_of
from offline_rl._runs.run import Run, Status

# With less than this free, a disk counts as full: the write that failed has given its own space back.
FULL_BYTES = 2**20
NO_SPACE = "the disk or its quota is full. Free some space, then resume or submit again."


@dataclasses.dataclass(frozen=True)
class RunState:
    run: Run
    state: str
    reason: str | None
    status: Status
    ticket: Ticket | None
    job: Entry | None

    @property
    def active(self) -> bool:
        return self.state in ("queued", "running")

    def facts(self) -> dict[str, Any]:
        status, steps, eta = self.status, self.run.settings.steps, None
        if self.state == "running" and status.updates_per_second:
            eta = max((steps - status.step) / status.updates_per_second - (time.time() - status.updated), 0)
        return {
            "run": str(self.run.path),
            "state": self.state,
            "step": status.step,
            "steps": steps,
            "eta_seconds": eta,
            "latest_return": status.latest_return,
            "job_id": self.ticket and self.ticket.job_id,
            "reason": self.reason,
            "collapse": collapse_of(self.run),
        }


def states_of(runs: Sequence[Run], need_queue: bool = False) -> list[RunState]:
    """With `need_queue`, a SLURM that does not answer is an error instead of a warning."""
    tickets = [ticket_of(run) for run in runs]
    jobs: dict[str, Entry] = {}
    try:
        tickets = tickets_of(runs)
        wanted = {t.job_id for t, run in zip(tickets, runs, strict=True) if t and t.job_id and not run.is_finished()}
        if wanted and scheduler.available():
            jobs = scheduler.queue()
            jobs |= scheduler.history(wanted - jobs.keys())
    except OfflineRLError as error:
        if need_queue:
            raise
        warn(f"{error} These states come from the runs' files alone.")
    states = []
    for run, ticket in zip(runs, tickets, strict=True):
        job = jobs.get(ticket.job_id or "") if ticket else None
        job = job if job and ticket and job.name == ticket.name else None
        # The lock is looked at first: a run that ends in between has written its status by then.
        training, status = run.is_training(), run.status()
        state, reason = (
            ("running", None) if training and status.state == "running" else _state(run, status, ticket, job)
        )
        states.append(RunState(run, state, reason, status, ticket, job))
    return states


def _state(run: Run, status: Status, ticket: Ticket | None, job: Entry | None) -> tuple[str, str | None]:
    if status.state in ("finished", "failed"):
        return status.state, status.reason
    if run.is_training():
        return "running", "starting or stopping"
    if run.cancel_marker.exists() or (job and job.state == "CANCELLED"):
        return "cancelled", None
    if job and job.state == "RUNNING":
        return "running", None if status.state == "running" else "starting or stopping"
    if job and job.active:
        return "queued", job.state.capitalize() if job.reason == "None" else job.reason
    if ticket and not ticket.job_id and is_locked(ticket.lock_path(run.path.absolute().parent)):
        return "queued", "waiting for its turn on this machine"
    if status.state == "stopped":
        return "stopped", f"by {status.reason}" + (f"; the job ended as {job.state}" if job else "")
    if status.state == "running" and shutil.disk_usage(run.path).free < FULL_BYTES:
        return "failed", NO_SPACE
    if ticket and ticket.job_id:
        ending = f"ended as {job.state}" if job else "is not in this machine's queue"
        return "failed", f"job {ticket.job_id} {ending}. {last_line(ticket.job_log(run))}".strip()
    if status.state != "running":
        return "new", None
    return "failed", "its process was killed, or had no disk space left to say why it ended"


def last_line(log: Path) -> str:
    return "".join(tail(log, 1))[:300]


def tail(log: Path, count: int) -> list[str]:
    try:
        with log.open("rb") as file:
            file.seek(max(log.stat().st_size - 2000 * count, 0))
            return [line for line in file.read().decode(errors="replace").splitlines() if line.strip()][-count:]
    except OSError:
        return []
