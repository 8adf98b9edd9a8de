"""What a node runs: train the job's runs, and requeue when time runs out or the job is pre-empted.

The pickles of queued jobs name `run_job`, so its module, name and arguments must stay as they are.
"""

import contextlib
import os
import shutil
import signal
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import submitit

from offline_rl._core.console import note, warn
from offline_rl._core.errors import OfflineRLError, first_line
from offline_rl._core.paths import phases_folder
from offline_rl._core.process import usable_cores
from offline_rl._core.signals import stop_requests
from offline_rl._launch import scheduler
from offline_rl._launch.local import supervise
from offline_rl._launch.status import JobRecord, is_wanted
from offline_rl._runs.run import Run
from offline_rl._settings.user_code import ALLOW_VARIABLE, has_consent
from offline_rl._sources.fetch import fetch
from offline_rl._store.integrity import require_whole
from offline_rl._store.store import Store

MOST_STALLS = 3


def run_job(paths: list[str], home: str, stage_to: str | None) -> None:
    # This replaces submitit's signal handlers, which ignore SIGTERM and would save in the middle of an update.
    with stop_requests() as stop:
        os.environ["OFFLINE_RL_HOME"] = home
        if not any(os.environ.get(name) for name in ("SLURM_STEP_GPUS", "SLURM_JOB_GPUS", "SLURM_GPUS_ON_NODE")):
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
        cpus = int(os.environ.get("SLURM_CPUS_PER_TASK") or os.environ.get("SLURM_CPUS_ON_NODE") or 1)
        job_id = submitit.JobEnvironment().job_id
        runs = [Run.open(Path(path)) for path in paths]
        progress_before = {run: _progress(run) for run in runs}
        for run in runs:
            record = JobRecord.of(run)
            if record and record.script and not record.job_id:  # The submission was killed before it could.
                record.save(run, job_id=job_id)

        with contextlib.ExitStack() as cleanup:
            variables = _stage(runs, stage_to, cleanup) if stage_to else {}
            supervise(runs, parallel=len(runs), cpus=min(cpus, usable_cores()), stop=stop, variables=variables)

        if stop.cause == signal.SIGUSR2:  # The time limit is near.
            for run in filter(is_wanted, runs):
                _count_stall(run, stalled=_progress(run) <= progress_before[run])
        if stop.cause and any(map(is_wanted, runs)):
            _requeue_unless_cancelled(job_id)
            # Returning would tell submitit that the job is done, and SLURM that it need not run again.
            sys.exit(128 + stop.cause)
        if any(run.status().state == "failed" for run in runs):
            sys.exit(1)


def _progress(run: Run) -> tuple[int, int]:
    """Until its first update, a run advances in its phases."""
    return run.status().step, len({(row["phase"], row["step"]) for row in run.phases.read()})


def _stage(runs: Sequence[Run], stage_to: str, cleanup: contextlib.ExitStack) -> dict[str, str]:
    """Copy the stores to the node's own disk. Returns the variables that point workers at the copy."""
    try:
        local = cleanup.enter_context(tempfile.TemporaryDirectory("", "offline-rl-", os.path.expandvars(stage_to)))
        phases_folder().mkdir(exist_ok=True)
        Path(local, phases_folder().name).symlink_to(phases_folder())  # They must outlive the job.
        for dataset_id in {run.record.dataset.dataset_id for run in runs if run.record.dataset.episodes}:
            shared = fetch(dataset_id).path
            copy = shutil.copytree(shared, Path(local, "stores", shared.name))
            require_whole(Store.open(copy))
    except (OSError, OfflineRLError) as error:
        warn(f"Cannot stage the data in {stage_to} ({first_line(error)}); reading the shared store instead.")
        return {}
    note(f"Staged the data in {local}")
    # The staged home has none of the user's consents to run code, so they are handed on.
    digests = [run.record.code.digest for run in runs if run.record.code and has_consent(run.record.code)]
    return {"OFFLINE_RL_HOME": local, ALLOW_VARIABLE: " ".join(digests)}


def _count_stall(run: Run, stalled: bool) -> None:
    record = JobRecord.of(run)
    if not record:
        return
    stalls = record.stalls + 1 if stalled else 0
    record.save(run, stalls=stalls)
    if stalls >= MOST_STALLS:
        reason = f"the time limit came {stalls} times in a row before any update. Raise `time` in the cluster profile."
        run.set_status(state="failed", reason=reason)


def _requeue_unless_cancelled(job_id: str) -> None:
    """Pre-emption and `scancel` send the same signal. Only a pre-empted job still shows as running."""
    try:
        if any(job.state == "RUNNING" for job in scheduler.queue(job_id=job_id)):
            note(f"Requeueing job {job_id}.")
            scheduler.command("scontrol", "requeue", job_id)
    except OfflineRLError as error:
        warn(f"Could not requeue: {error} Submit the sweep again to go on.")
