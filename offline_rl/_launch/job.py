"""What runs inside a SLURM job: train its runs, and requeue when time runs out or the job is pre-empted."""

import contextlib
import os
import shutil
import signal
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import submitit

from offline_rl._core.console import note, warn
from offline_rl._core.errors import OfflineRLError, first_line
from offline_rl._core.paths import usable_cores
from offline_rl._core.signals import stop_requests
from offline_rl._launch import scheduler
from offline_rl._launch.cancel import is_wanted
from offline_rl._launch.supervisor import supervise
from offline_rl._launch.tickets import ticket_of
from offline_rl._runs.run import Run
from offline_rl._settings.user_code import ALLOW_VARIABLE, has_consent
from offline_rl._sources.fetch import fetch
from offline_rl._store.integrity import require_whole
from offline_rl._store.store import Store

MOST_STALLS = 3


def run_job(paths: list[str], home: str, stage_to: str | None) -> None:
    """Queued jobs call this by name, so its arguments stay as they are. All else is read from the run folders."""
    # These replace submitit's handlers, which ignore SIGTERM and would save in the middle of an update.
    with stop_requests() as stop:
        os.environ["OFFLINE_RL_HOME"] = home
        if not any(os.environ.get(name) for name in ("SLURM_STEP_GPUS", "SLURM_JOB_GPUS", "SLURM_GPUS_ON_NODE")):
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
        cpus = min(
            int(os.environ.get("SLURM_CPUS_PER_TASK") or os.environ.get("SLURM_CPUS_ON_NODE") or 1), usable_cores()
        )
        runs = [Run.open(Path(path)) for path in paths]
        _record_job_id(runs)
        steps_before = [run.status().step for run in runs]
        # A staged home has none of the user's consents, so they are handed on.
        digests = [run.record.code.digest for run in runs if run.record.code and has_consent(run.record.code)]
        os.environ[ALLOW_VARIABLE] = " ".join([os.environ.get(ALLOW_VARIABLE, ""), *digests]).strip()
        with _staged(runs, stage_to) as variables:
            supervise(runs, parallel=len(runs), cpus=cpus, stop=stop, variables=variables)

        if stop.cause == signal.SIGUSR2:
            for run, before in zip(runs, steps_before, strict=True):
                _count_stall(run, stalled=run.status().step <= before)
        # Returning would tell submitit that the job is done, and SLURM that it need not run again.
        if stop.cause and any(map(is_wanted, runs)):
            _requeue_unless_cancelled()
            sys.exit(128 + stop.cause)
        if any(run.status().state == "failed" for run in runs):
            sys.exit(1)


def _record_job_id(runs: Sequence[Run]) -> None:
    """The submission does this too, unless it was killed first."""
    for run in runs:
        if (ticket := ticket_of(run)) and ticket.script and not ticket.job_id:
            ticket.model_copy(update={"job_id": submitit.JobEnvironment().job_id}).save(run)


def _count_stall(run: Run, stalled: bool) -> None:
    if not (is_wanted(run) and (ticket := ticket_of(run))):
        return
    stalls = ticket.stalls + 1 if stalled else 0
    ticket.model_copy(update={"stalls": stalls}).save(run)
    if stalls >= MOST_STALLS:
        reason = f"the time limit came {stalls} times in a row before any update. Raise `time` in the cluster profile."
        run.set_status(state="failed", reason=reason)


def _requeue_unless_cancelled() -> None:
    """Pre-emption and `scancel` send the same signal. Only a pre-empted job still shows as running."""
    job_id = submitit.JobEnvironment().job_id
    try:
        if any(entry.state == "RUNNING" for entry in scheduler.queue("--jobs", job_id).values()):
            note(f"Requeueing job {job_id}.")
            scheduler.command("scontrol", "requeue", job_id)
    except OfflineRLError as error:
        warn(f"Could not requeue: {error} Submit the sweep again to go on.")


@contextlib.contextmanager
def _staged(runs: Sequence[Run], stage_to: str | None) -> Iterator[dict[str, str]]:
    """Yield the variables that point workers at a node-local copy of their stores; none if it cannot be made."""
    with contextlib.ExitStack() as cleanup:
        variables = {}
        if stage_to:
            try:
                local = cleanup.enter_context(
                    tempfile.TemporaryDirectory("", "offline-rl-", os.path.expandvars(stage_to))
                )
                for dataset_id in {run.record.dataset.dataset_id for run in runs if run.record.dataset.episodes}:
                    shared = fetch(dataset_id).path
                    require_whole(Store.open(shutil.copytree(shared, Path(local, "stores", shared.name))))
                note(f"Staged the data in {local}")
                variables = {"OFFLINE_RL_HOME": local}
            except (OSError, OfflineRLError) as error:
                warn(f"Cannot stage the data in {stage_to} ({first_line(error)}); reading the shared store instead.")
        yield variables
