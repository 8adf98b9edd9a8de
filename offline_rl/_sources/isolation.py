"""Writing HDF5 in a child process. After one failed write the library cannot close its file, and crashes."""

import errno
import multiprocessing
import os
import re
import signal
import sys
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import NoReturn

from offline_rl._core.console import Report
from offline_rl._core.errors import OfflineRLError


def write_in_child(write: Callable[[Report], None], report: Report) -> None:
    """Call `write` in a forked process, passing on its progress. A failed write comes back as one OSError."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_write, args=(write, receiver, sender))
    child.start()
    try:
        sender.close()
        while isinstance(message := receiver.recv(), int):
            report(message)
    except EOFError:
        child.join()
        message = OSError(errno.EIO, f"the process that writes it ended with status {child.exitcode}")
    finally:
        child.kill()
        child.join()
        receiver.close()
    if message is not None:
        raise message


def _write(write: Callable[[Report], None], receiver: Connection, sender: Connection) -> None:
    def fail(error: BaseException) -> NoReturn:
        try:
            sender.send(_portable(error))
        finally:
            os._exit(1)

    receiver.close()  # So that the next report fails, and ends this process, once the parent is dead.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)  # The parent gets these too, and ends us.
    # h5py flushes in its destructors, whose errors Python would print and then ignore.
    sys.excepthook = lambda _kind, error, _trace: fail(error)
    sys.unraisablehook = lambda raised: fail(raised.exc_value or RuntimeError(raised.err_msg))
    try:
        write(lambda done: sender.send(done))
        sender.send(None)
    except BaseException as error:
        fail(error)


def _portable(error: BaseException) -> BaseException:
    if isinstance(error, OfflineRLError):
        return OfflineRLError(str(error))
    if isinstance(error, MemoryError):
        return MemoryError()
    text = "".join(traceback.format_exception(error))
    if found := re.search(r"errno = (\d+)", text):  # HDF5 has the number only in its text.
        return OSError(int(found[1]), os.strerror(int(found[1])))
    return error if isinstance(error, OSError) else RuntimeError(text)
