"""Which job a run was last handed to."""

import re
from collections.abc import Sequence
from pathlib import Path

from offline_rl._core.files import write_json
from offline_rl._launch import scheduler
from offline_rl._runs.run import Run
from offline_rl._schema.manifest import Record

JOBS_FOLDER = "jobs"


class Ticket(Record):
    name: str
    """Unique to one submission. SLURM reuses IDs, so a job is ours only if its name matches too."""
    job_id: str | None = None
    """None for a sweep on this machine, and until sbatch has answered."""
    script: str | None = None
    """The batch script's file name. With `task`, it finds the job if the submission dies before recording the ID."""
    task: int = 0
    stalls: int = 0
    """Stretches in a row that reached the time limit without an update."""

    def save(self, run: Run) -> None:
        write_json(run.path / "job.json", self.model_dump())

    def job_log(self, run: Run) -> Path:
        return run.path.absolute().parent / JOBS_FOLDER / f"{self.job_id}_0_log.out"

    def lock_path(self, sweep: Path) -> Path:
        """Held by the process that works through a local sweep."""
        return sweep / JOBS_FOLDER / f"{self.name}.lock"


def ticket_of(run: Run) -> Ticket | None:
    try:
        ticket = Ticket.model_validate_json((run.path / "job.json").read_bytes())
    except (OSError, ValueError):
        return None
    return ticket if re.fullmatch(r"[0-9]+_[0-9]+", ticket.job_id or "0_0") else None


def tickets_of(runs: Sequence[Run]) -> list[Ticket | None]:
    """Each run's ticket, with the job's ID taken from the queue where the submission did not live to record it."""
    tickets = [ticket_of(run) for run in runs]
    if not (any(t and t.script and not t.job_id for t in tickets) and scheduler.available()):
        return tickets
    arrays = scheduler.arrays_by_script()
    return [
        t.model_copy(update={"job_id": f"{arrays[t.script]}_{t.task}"}) if t and t.script in arrays else t
        for t in tickets
    ]
