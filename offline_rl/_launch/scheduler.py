"""Asking SLURM about jobs. Nothing here needs its accounting database."""

import os
import re
import shutil
import subprocess
from collections.abc import Iterable
from typing import NamedTuple

from offline_rl._core.errors import OfflineRLError, first_line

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
    environment["SLURM_BITSTR_LEN"] = "0"  # Otherwise a long list of an array's tasks is cut short.
    try:
        result = subprocess.run(words, capture_output=True, text=True, timeout=60, env=environment)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise OfflineRLError(f"{words[0]} failed: {first_line(error)}. Try again on a login node.") from None
    if result.returncode:
        raise OfflineRLError(f"{words[0]} failed: {result.stderr.strip().rstrip('.')}. Try again when SLURM answers.")
    return result.stdout


def queue(*selection: str) -> dict[str, Entry]:
    """Jobs by ID: by default this user's, with those that ended in the last few minutes."""
    return _entries(_squeue("%i|%T|%r|%j", *selection))


def arrays_by_script() -> dict[str, str]:
    """The IDs of this user's job arrays, by their batch scripts' file names."""
    rows = (line.partition("|") for line in _squeue("%F|%o").splitlines())
    return {script.rpartition("/")[2]: array for array, _, script in rows}


def _squeue(fields: str, *selection: str) -> str:
    options = selection or ["--user", str(os.getuid())]
    # Without --all, jobs in hidden partitions are left out.
    return command("squeue", "--noheader", "--all", "--array", "--states=all", f"--format={fields}", *options)


def history(job_ids: Iterable[str]) -> dict[str, Entry]:
    """What accounting remembers of jobs that have left the queue; nothing where it is off."""
    if not (wanted := set(job_ids)):
        return {}
    arrays = ",".join(sorted({job.partition("_")[0] for job in wanted}))
    try:
        entries = _entries(command("sacct", "-nPX", "--format=JobID,State,ExitCode,JobName", f"--jobs={arrays}"))
    except OfflineRLError:
        return {}
    return {job: entry for job, entry in entries.items() if job in wanted}


def _entries(output: str) -> dict[str, Entry]:
    rows = [line.split("|", 3) for line in output.splitlines() if line.count("|") >= 3]
    return {
        job: Entry(job, state.partition(" ")[0], reason, name)
        for jobs, state, reason, name in rows
        for job in _unfolded(jobs)
    }


def _unfolded(jobs: str) -> list[str]:
    """sacct folds the tasks that never started into one row, such as 7_[0,2-8:2%4]. Older ones have no --array."""
    if not (match := re.fullmatch(r"(\d+)_\[([\d,:-]+)(?:%\d+)?\]", jobs)):
        return [jobs]
    spans = re.findall(r"(\d+)(?:-(\d+))?(?::(\d+))?", match[2])
    return [
        f"{match[1]}_{task}"
        for first, last, step in spans
        for task in range(int(first), int(last or first) + 1, int(step or 1))
    ]
