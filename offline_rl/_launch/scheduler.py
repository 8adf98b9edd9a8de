"""Asking SLURM about jobs. Nothing here needs its accounting database."""

import os
import shutil
import subprocess
from collections.abc import Iterable
from typing import NamedTuple

from offline_rl._config.errors import OfflineRLError, first_line

ENDED = (
    "BOOT_FAIL",
    "CANCELLED",
    "COMPLETED",
    "DEADLINE",
    "FAILED",
    "NODE_FAIL",
    "OUT_OF_MEMORY",
    "PREEMPTED",
    "TIMEOUT",
)


class Entry(NamedTuple):
    id: str
    state: str
    reason: str
    name: str

    @property
    def active(self) -> bool:
        return self.state not in ENDED


def available() -> bool:
    return all(map(shutil.which, ("sbatch", "srun", "squeue")))


def command(*words: str) -> str:
    # A user's SQUEUE_* and SCANCEL_* variables would filter or reshape the answer.
    environment = {key: value for key, value in os.environ.items() if not key.startswith(("SQUEUE_", "SCANCEL_"))}
    try:
        result = subprocess.run(words, capture_output=True, text=True, timeout=60, env=environment)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise OfflineRLError(f"{words[0]} failed: {first_line(error)}. Try again on a login node.") from None
    if result.returncode:
        raise OfflineRLError(f"{words[0]} failed: {result.stderr.strip().rstrip('.')}. Try again when SLURM answers.")
    return result.stdout


def queue(*selection: str) -> dict[str, Entry]:
    """Jobs by ID: by default this user's, with those that ended in the last few minutes."""
    options = selection or ["--user", str(os.getuid())]
    return _entries(command("squeue", "--noheader", "--array", "--states=all", "--format=%i|%T|%r|%j", *options))


def history(job_ids: Iterable[str]) -> dict[str, Entry]:
    """What accounting remembers of jobs that have left the queue; nothing where it is off."""
    if not (ids := ",".join(sorted(job_ids))):
        return {}
    try:
        return _entries(command("sacct", "-nPX", "--format=JobID,State,ExitCode,JobName", f"--jobs={ids}"))
    except OfflineRLError:
        return {}


def _entries(output: str) -> dict[str, Entry]:
    rows = [line.split("|", 3) for line in output.splitlines() if line.count("|") >= 3]
    return {job: Entry(job, state.partition(" ")[0], reason, name) for job, state, reason, name in rows}
