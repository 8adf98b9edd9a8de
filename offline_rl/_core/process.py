"""Setting up a process of our own."""

import atexit
import contextlib
import gc
import signal
import threading
from collections.abc import Iterator


def collect_garbage_less() -> None:
    """Importing torch makes a million objects that stay, and looking through them costs over a second a command."""
    gc.set_threshold(50_000, 10, 10)
    atexit.register(gc.freeze)


@contextlib.contextmanager
def unwinding_on_termination(finish: bool = False) -> Iterator[None]:
    """TERM and HUP unwind the block, and then end the process as usual. A signal that has a handler keeps it.

    With `finish`, the block runs to its end first.
    """
    received: list[int] = []

    def unwind(number: int, _frame: object) -> None:
        received.append(number)
        if len(received) == 1 and not finish:  # A repeated signal must not interrupt the clearing up.
            raise SystemExit(128 + number)

    in_main_thread = threading.current_thread() is threading.main_thread()
    taken = [n for n in (signal.SIGTERM, signal.SIGHUP) if in_main_thread and signal.getsignal(n) == signal.SIG_DFL]
    for number in taken:
        signal.signal(number, unwind)
    try:
        yield
    finally:
        for number in taken:
            signal.signal(number, signal.SIG_DFL)
        if received:
            signal.raise_signal(received[0])
