"""A Python process that runs functions for this one, and ends with it.

`multiprocessing` would import the user's script again, which needs a main guard and fails in a notebook.
"""

import contextlib
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from typing import Any

from offline_rl._core.process import collect_garbage_less
from offline_rl._core.signals import STOP_SIGNALS

POLL_SECONDS = 0.1
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")


class WorkerFailed(Exception):
    """Its text is that of the worker's error, or says that the worker died."""


class Worker:
    """It has one thread. What it prints is dropped, and closing it also ends the programs that it started."""

    def __init__(self, variables: Mapping[str, str] | None = None) -> None:
        ours, theirs = socket.socketpair()
        search_path = os.pathsep.join(map(os.path.abspath, sys.path))
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno()), str(os.getpid())],
                env={**os.environ, **_ONE_THREAD, "PYTHONPATH": search_path, **(variables or {})},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._connection = Connection(ours.detach())

    def call(self, function: Callable[..., Any], *arguments: Any, check_stop: Callable[[], None] = lambda: None) -> Any:
        """If `check_stop` raises, the worker is still busy, and can only be closed."""
        try:
            self._connection.send_bytes(pickle.dumps((function, arguments)))  # `send` would share tensors' memory.
            while not self._connection.poll(POLL_SECONDS):
                check_stop()
            failure, result = self._connection.recv()
        except (EOFError, ConnectionError):
            raise WorkerFailed("its process died") from None
        if failure:
            raise WorkerFailed(failure)
        return result

    def close(self) -> None:
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(POLL_SECONDS)
    os.killpg(0, signal.SIGKILL)


def _serve(connection: Connection, parent: int) -> None:
    for number in STOP_SIGNALS:  # SLURM signals every process of a job, and the parent decides when to stop.
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_end_with, args=[parent], daemon=True).start()
    collect_garbage_less()
    while True:
        try:
            function, arguments = connection.recv()
            connection.send((None, function(*arguments)))
        except Exception as error:
            connection.send((f"{type(error).__name__}: {error}", None))


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])), int(sys.argv[2]))
