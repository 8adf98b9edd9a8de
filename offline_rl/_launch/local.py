"""Training a sweep on this machine: in this process, or in workers that each get a share of the CPUs and GPUs."""

import collections
import contextlib
import math
import os
import secrets
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from offline_rl._core.console import note, warn
from offline_rl._core.errors import OfflineRLError
from offline_rl._core.lists import grouped
from offline_rl._core.locks import file_lock
from offline_rl._core.process import usable_cores, visible_gpus
from offline_rl._core.signals import STOP_SIGNALS, StopRequest, stop_requests
from offline_rl._launch import worker
from offline_rl._launch.grid import RunSpec
from offline_rl._launch.plan import PlannedRun
from offline_rl._launch.prepare import prepared, require_importable
from offline_rl._launch.status import NO_SPACE, JobRecord, is_wanted, last_line
from offline_rl._runs.run import Run
from offline_rl._settings import populations
from offline_rl._settings.engines import engine_for
from offline_rl._train.requirements import require_device

GPU_SHARE_VARIABLE = "OFFLINE_RL_GPU_SHARE"
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


def default_parallel() -> int:
    return min(usable_cores(), 8)


def train_here(specs: Sequence[RunSpec], folder: Path, callback: Callable | None = None) -> list[Run]:
    """Train every run in this process, in populations where that is faster."""
    from offline_rl._train.trainer import train

    for spec in specs:
        require_device(spec.settings)
    with prepared(specs, folder) as (plan, runs):
        for planned in plan:
            if planned.active:
                raise OfflineRLError(f"{planned.path} is already {planned.state}. Wait for it, or cancel it first.")
            if not planned.to_start:
                note(f"{planned.path} is already finished.")
    train(*runs, callback=callback)
    return [Run.open(planned.path) for planned in plan]


def train_in_workers(specs: Sequence[RunSpec], folder: Path, parallel: int) -> list[PlannedRun]:
    require_importable(specs)
    for spec in specs:
        require_device(spec.settings)
    record = JobRecord(name=f"offline-rl-{secrets.token_hex(4)}")
    with contextlib.ExitStack() as held:
        with prepared(specs, folder) as (plan, runs):
            held.callback(record.local_lock(folder).unlink, missing_ok=True)
            held.enter_context(file_lock(record.local_lock(folder)))
            for run in runs:
                record.save(run)
        if runs:
            warn_of_threads(specs, usable_cores() // min(parallel, len(runs)), "Lower --parallel.")
        with stop_requests() as stop:
            supervise(runs, parallel=parallel, cpus=usable_cores(), stop=stop, variables={})
            stop.check()
    return plan


def warn_of_threads(specs: Sequence[RunSpec], share: int, fix: str) -> None:
    wanted = max(spec.settings.threads or 1 for spec in specs)
    if wanted > max(share, 1):
        warn(f"threads={wanted} is cut to {max(share, 1)}, which is each run's share of the CPUs. {fix}")


def supervise(runs: Sequence[Run], parallel: int, cpus: int, stop: StopRequest, variables: Mapping[str, str]) -> None:
    """Return when every run has ended, or has saved its state after a stop request."""
    gpus = visible_gpus()
    waiting = collections.deque(_worker_groups(runs, min(parallel, cpus), len(gpus)))
    slots = max(min(parallel, len(waiting)), 1)
    working: dict[int, tuple[list[Run], subprocess.Popen]] = {}
    try:
        while (waiting or working) and not stop.cause:
            for slot, (group, process) in list(working.items()):
                if process.poll() is not None:
                    del working[slot]
                    _record_ends(group, process.returncode)
            free_slots = [slot for slot in range(slots) if slot not in working]
            for slot in free_slots[: len(waiting)]:
                group = list(filter(is_wanted, waiting.popleft()))
                if group:
                    its_gpu = gpu_variables(gpus, group[0].settings.device, slot, slots)
                    working[slot] = (group, _start_worker(group, max(cpus // slots, 1), {**variables, **its_gpu}))
            time.sleep(0.1)
    finally:
        for _, process in working.values():
            process.terminate()
        for group, process in working.values():
            _record_ends(group, process.wait())


def _worker_groups(runs: Sequence[Run], parallel: int, gpu_count: int) -> list[list[Run]]:
    """The runs of each worker. Those that can be batched form populations, enough to keep every core or GPU busy."""
    groups = []
    for alike in grouped(runs, lambda run: populations.shape_key(run.settings)):
        settings = alike[0].settings
        on_gpu = gpu_count > 0 and settings.device != "cpu"
        processors = min(gpu_count, parallel) if on_gpu else parallel
        parts = populations.split(alike, math.ceil(processors * len(alike) / len(runs)))
        has_enough = len(alike) >= populations.FEWEST_CPU_MEMBERS * len(parts)
        dataset = alike[0].record.dataset
        is_eager = engine_for(settings, dataset) == "eager"
        is_faster = on_gpu or (has_enough and is_eager and populations.is_small(settings, dataset))
        can_batch = not populations.why_alone(settings, alike[0].is_online)
        groups += parts if is_faster and can_batch else [[run] for run in alike]
    return groups


def gpu_variables(gpus: Sequence[str], device: str, slot: int, slots: int) -> dict[str, str]:
    """The environment of the worker in one of `slots` places. A run that names its GPU, like cuda:1, is not moved."""
    if not gpus or device not in ("auto", "cuda"):
        return {GPU_SHARE_VARIABLE: str(slots)}
    index = slot % len(gpus)
    sharing_slots = range(index, slots, len(gpus))
    return {"CUDA_VISIBLE_DEVICES": gpus[index], GPU_SHARE_VARIABLE: str(len(sharing_slots))}


def _start_worker(runs: Sequence[Run], threads: int, variables: Mapping[str, str]) -> subprocess.Popen:
    """Whatever the worker prints goes to the first run's log."""
    environment = {**os.environ, **variables, **dict.fromkeys(_THREAD_VARIABLES, str(threads))}
    command = [sys.executable, "-P", "-m", worker.__name__, *(str(run.path.absolute()) for run in runs), str(threads)]
    for run in runs:
        note(f"{run.path.name}: started")
    with runs[0].log_path.open("ab") as log:
        return subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log)


def _record_ends(runs: Sequence[Run], exit_code: int) -> None:
    """A worker records its runs' ends itself, unless it was killed outright."""
    for run in runs:
        status = run.status()
        # After a requeue the status still says `stopped`, so that alone does not show that this worker wrote it.
        stopped_itself = status.state == "stopped" and (exit_code > 128 or run.cancel_marker.exists())
        if exit_code != worker.BUSY and status.state not in ("finished", "failed") and not stopped_itself:
            ending = _ending(exit_code, runs[0].log_path)
            status = status.model_copy(update=ending)
            with contextlib.suppress(OSError):  # On a full disk, the other runs must still be waited for.
                run.set_status(**ending)
        reason = f" ({status.reason})" if status.reason else ""
        note(f"{run.path.name}: {status.state} at update {status.step:,}{reason}")


def _ending(exit_code: int, log: Path) -> dict[str, str]:
    if exit_code >= 0:
        return {"state": "failed", "reason": NO_SPACE if exit_code == worker.DISK_FULL else last_line(log)}
    cause = signal.Signals(-exit_code)
    if cause in STOP_SIGNALS:  # These kill a worker only before it can handle them, when it has nothing to save.
        return {"state": "stopped", "reason": cause.name}
    hint = "; it may have run out of memory" if cause == signal.SIGKILL else ""
    return {"state": "failed", "reason": f"killed by {cause.name}{hint}"}
