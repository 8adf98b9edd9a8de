"""Asking SLURM about jobs. Nothing here needs its accounting database."""

import os
import re
import shutil
import subprocess
from collections.abc import Collection
from typing import NamedTuple

from offline_rl._core.errors import OfflineRLError, first_line

_ENDED = re.compile("BOOT_FAIL|CANCELLED|COMPLETED|DEADLINE|FAILED|NODE_FAIL|OUT_OF_MEMORY|PREEMPTED|TIMEOUT")
# These variables of a user's would filter, reshape or redirect an answer.
_IGNORED_VARIABLES = ("SQUEUE_", "SCANCEL_", "SLURM_CLUSTERS")


class Job(NamedTuple):
    id: str
    name: str
    state: str
    reason: str = ""
    script: str = ""

    @property
    def active(self) -> bool:
        return not _ENDED.fullmatch(self.state)


def available() -> bool:
    return all(map(shutil.which, ("sbatch", "srun", "squeue")))


def command(program: str, *arguments: str, cluster: str | None = None) -> str:
    environment = {key: value for key, value in os.environ.items() if not key.startswith(_IGNORED_VARIABLES)}
    environment["SLURM_BITSTR_LEN"] = "0"  # Otherwise a long list of an array's tasks is cut short.
    words = [program, f"--clusters={cluster}", *arguments] if cluster else [program, *arguments]
    try:
        result = subprocess.run(words, capture_output=True, timeout=60, env=environment)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise OfflineRLError(f"{program} failed: {first_line(error)}. Try again on a login node.") from None
    if result.returncode:
        message = os.fsdecode(result.stderr).strip().rstrip(".")
        raise OfflineRLError(f"{program} failed: {message}. Try again when SLURM answers.")
    return os.fsdecode(result.stdout)


def queue(cluster: str | None = None, job_id: str | None = None) -> list[Job]:
    """One job, or all of this user's, including those that ended in the last few minutes."""
    selection = f"--jobs={job_id}" if job_id else f"--user={os.getuid()}"
    # Without --all, jobs in hidden partitions are left out.
    options = ["--noheader", "--all", "--array", "--states=all", "--format=%i\t%j\t%T\t%r\t%o"]
    rows = [line.split("\t") for line in command("squeue", *options, selection, cluster=cluster).splitlines()]
    return [Job(*row) for row in rows if len(row) == len(Job._fields)]


def history(job_ids: Collection[str], cluster: str | None = None) -> list[Job]:
    """What accounting remembers of jobs that have left the queue; nothing where it is off."""
    if not job_ids:
        return []
    arrays = ",".join(sorted({job_id.partition("_")[0] for job_id in job_ids}))
    try:
        output = command("sacct", "-nPX", "--format=JobID,State,JobName", f"--jobs={arrays}", cluster=cluster)
    except OfflineRLError:
        return []
    rows = re.findall(r"^(.+?)\|([A-Z_]+).*?\|(.*)$", output, re.MULTILINE)
    return [Job(job_id, name, state) for ids, state, name in rows for job_id in _unfolded(ids) if job_id in job_ids]


def _unfolded(ids: str) -> list[str]:
    """sacct folds the tasks that never started into one row, such as 7_[0,2-8:2%4]. Older ones have no --array."""
    match = re.fullmatch(r"(\d+)_\[([\d,:-]+)(?:%\d+)?\]", ids)
    if not match:
        return [ids]
    tasks: list[int] = []
    for first, last, step in re.findall(r"(\d+)(?:-(\d+))?(?::(\d+))?", match[2]):
        tasks += range(int(first), int(last or first) + 1, int(step or 1))
    return [f"{match[1]}_{task}" for task in tasks]
