"""Runs several runs at once on this machine, each with its share of the CPUs and GPUs."""

import collections
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence

from offline_rl._config.messages import note
from offline_rl._launch import worker
from offline_rl._launch.cancel import is_wanted
from offline_rl._launch.states import last_line
from offline_rl._runs.folder import Run
from offline_rl._training.stopping import STOP_SIGNALS, StopRequest

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


def supervise(
    runs: Sequence[Run], *, parallel: int, cpus: int, stop: StopRequest, variables: Mapping[str, str] | None = None
) -> None:
    """Return when every run has ended, or has saved its state after a stop request."""
    waiting = collections.deque(runs)
    slots = max(min(parallel, len(runs)), 1)
    working: dict[int, tuple[Run, subprocess.Popen]] = {}
    try:
        while (waiting or working) and not stop.cause:
            for slot in range(slots):
                if slot in working and working[slot][1].poll() is not None:
                    _record_end(*working.pop(slot))
                if slot not in working and waiting and is_wanted(run := waiting.popleft()):
                    working[slot] = run, _start(run, max(cpus // slots, 1), slot, variables or {})
            time.sleep(0.1)
    finally:
        for _, process in working.values():
            process.terminate()
        for run, process in working.values():
            process.wait()
            _record_end(run, process)


def _start(run: Run, threads: int, slot: int, variables: Mapping[str, str]) -> subprocess.Popen:
    environment = {**os.environ, **variables, **dict.fromkeys(_THREAD_VARIABLES, str(threads))}
    if gpus := environment.get("CUDA_VISIBLE_DEVICES"):
        environment["CUDA_VISIBLE_DEVICES"] = gpus.split(",")[slot % len(gpus.split(","))]
    note(f"{run.path.name}: started")
    with run.log_path.open("ab") as log:
        return subprocess.Popen(
            [sys.executable, "-P", "-m", worker.__name__, str(run.path.absolute()), str(threads)],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
        )


def _record_end(run: Run, process: subprocess.Popen) -> None:
    """A worker records its own end, unless it was killed outright."""
    code = process.returncode
    state = run.status().state
    # After a requeue the status still says `stopped`, so that alone does not show that this worker wrote it.
    if code != worker.BUSY and state not in ("finished", "failed") and not (state == "stopped" and code > 128):
        if -code in STOP_SIGNALS:  # Before it could handle them, and so before it had anything to save.
            run.set_status(state="stopped", reason=signal.Signals(-code).name)
        elif code < 0:
            hint = "; it may have run out of memory" if code == -signal.SIGKILL else ""
            run.set_status(state="failed", reason=f"killed by {signal.Signals(-code).name}{hint}")
        else:
            run.set_status(state="failed", reason=last_line(run.log_path))
    status = run.status()
    note(f"{run.path.name}: {status.state} at update {status.step:,}{f' ({status.reason})' if status.reason else ''}")
