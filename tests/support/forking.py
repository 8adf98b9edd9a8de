"""The command line in a process of its own, forked from one that has only imported torch and TensorDict.

Those imports are most of a short run's time.
"""

import multiprocessing
import os
import sys
import tempfile
from pathlib import Path

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["torch", "tensordict"])


def _main(arguments, variables, outputs):
    os.environ.clear()
    os.environ.update(variables)
    for descriptor, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_WRONLY), descriptor)
    sys.argv = ["offline-rl", *arguments]
    from offline_rl._cli import main

    main()


class Forked:
    """What the tests use of `subprocess.Popen`."""

    def __init__(self, arguments):
        self._folder = tempfile.TemporaryDirectory()
        self._outputs = [Path(self._folder.name, name) for name in ("out", "err")]
        for path in self._outputs:
            path.touch()
        self._process = _CONTEXT.Process(target=_main, args=(arguments, dict(os.environ), self._outputs))
        self._process.start()
        self.pid = self._process.pid

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.wait()
        self._folder.cleanup()

    @property
    def returncode(self):
        return self._process.exitcode

    def send_signal(self, number):
        if self.returncode is None:
            os.kill(self.pid, number)

    def kill(self):
        self._process.kill()

    def wait(self, timeout=None):
        self._process.join(timeout)
        assert self.returncode is not None, "timed out"

    def communicate(self, timeout):
        self.wait(timeout)
        return [path.read_text() for path in self._outputs]
