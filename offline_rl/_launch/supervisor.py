"""Runs several runs at once on this machine, each with its share of the CPUs and GPUs."""

import collections
import contextlib
import math
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence

from offline_rl._core.console import note
from offline_rl._core.signals import STOP_SIGNALS, StopRequest
from offline_rl._launch import worker
from offline_rl._launch.cancel import is_wanted
from offline_rl._launch.gpus import gpu_variables, visible_gpus
from offline_rl._launch.states import NO_SPACE, last_line
from offline_rl._runs.run import Run
from offline_rl._train.compatibility import (
    FEWEST_CPU_MEMBERS,
    grouped,
    is_small,
    shape_key,
    split,
    why_alone,
)

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


def supervise(
    runs: Sequence[Run], *, parallel: int, cpus: int, stop: StopRequest, variables: Mapping[str, str] | None = None
) -> None:
    """Return when every run has ended, or has saved its state after a stop request."""
    gpus = visible_gpus()
    waiting = collections.deque(_shares(runs, min(parallel, cpus), len(gpus)))
    slots = max(min(parallel, len(waiting)), 1)
    working: dict[int, tuple[list[Run], subprocess.Popen]] = {}
    try:
        while (waiting or working) and not stop.cause:
            for slot in range(slots):
                if slot in working and (process := working[slot][1]).poll() is not None:
                    for run in working.pop(slot)[0]:
                        _record_end(run, process)
                if slot not in working and waiting and (share := list(filter(is_wanted, waiting.popleft()))):
                    own = gpu_variables(gpus, share[0].settings.device, slot, slots)
                    working[slot] = share, _start(share, max(cpus // slots, 1), {**(variables or {}), **own})
            time.sleep(0.1)
    finally:
        for _, process in working.values():
            process.terminate()
        for share, process in working.values():
            process.wait()
            for run in share:
                _record_end(run, process)


def _shares(runs: Sequence[Run], parallel: int, gpus: int) -> list[list[Run]]:
    """The runs of each worker. Those that can be batched form populations, enough to keep every core busy."""
    shares = []
    for alike in grouped(runs, lambda run: shape_key(run.settings)):
        settings, dataset = alike[0].settings, alike[0].record.dataset
        on_gpu = gpus and settings.device != "cpu"
        if why_alone(settings) or not (on_gpu or is_small(settings, dataset)):
            shares += [[run] for run in alike]
        else:
            fair_part = math.ceil((min(gpus, parallel) if on_gpu else parallel) * len(alike) / len(runs))
            parts = split(alike, fair_part)
            too_few = not on_gpu and len(alike) < FEWEST_CPU_MEMBERS * len(parts)
            shares += [[run] for run in alike] if too_few else parts
    return shares


def _start(runs: Sequence[Run], threads: int, variables: Mapping[str, str]) -> subprocess.Popen:
    """Whatever the worker prints goes to the first run's log."""
    environment = {**os.environ, **variables, **dict.fromkeys(_THREAD_VARIABLES, str(threads))}
    for run in runs:
        note(f"{run.path.name}: started")
    with runs[0].log_path.open("ab") as log:
        return subprocess.Popen(
            [sys.executable, "-P", "-m", worker.__name__, *(str(run.path.absolute()) for run in runs), str(threads)],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
        )


def _record_end(run: Run, process: subprocess.Popen) -> None:
    """A worker records its own end, unless it was killed outright."""
    code, status = process.returncode, run.status()
    state, reason = status.state, status.reason
    # After a requeue the status still says `stopped`, so that alone does not show that this worker wrote it.
    stopped_itself = code > 128 or run.cancel_marker.exists()
    if code != worker.BUSY and state not in ("finished", "failed") and not (state == "stopped" and stopped_itself):
        # A stop signal kills a worker only before it can handle them, and so before it has anything to save.
        state, reason = (
            ("stopped", signal.Signals(-code).name) if -code in STOP_SIGNALS else ("failed", _cause(run, code))
        )
        with contextlib.suppress(OSError):  # On a full disk, the other runs must still be waited for.
            run.set_status(state=state, reason=reason)
    note(f"{run.path.name}: {state} at update {status.step:,}{f' ({reason})' if reason else ''}")


def _cause(run: Run, code: int) -> str:
    if code < 0:
        return f"killed by {signal.Signals(-code).name}" + (
            "; it may have run out of memory" * (code == -signal.SIGKILL)
        )
    return NO_SPACE if code == worker.DISK_FULL else last_line(run.log_path)
