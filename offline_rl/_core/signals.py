"""Signals that ask a run to stop. A handler only sets a flag, so that the state is saved between updates."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR2)


class Stopped(BaseException):
    """The run stopped on request, with its state saved."""

    def __init__(self, cause: signal.Signals) -> None:
        super().__init__(cause.name)
        self.cause = cause


class StopRequest:
    def __init__(self, markers: Sequence[Path] = ()) -> None:
        """The appearance of any of the `markers` files counts as SIGTERM, but is no `cause`."""
        self.cause: signal.Signals | None = None
        self.markers, self._next_look = list(markers), 0.0

    def check(self) -> None:
        if self.cause:
            raise Stopped(self.cause)
        if self.markers and time.monotonic() >= self._next_look:
            if any(marker.exists() for marker in self.markers):
                raise Stopped(signal.SIGTERM)
            self._next_look = time.monotonic() + 1


@contextlib.contextmanager
def stop_requests(markers: Sequence[Path] = ()) -> Iterator[StopRequest]:
    request = StopRequest(markers)

    def handle(number: int, _frame: object) -> None:
        if number == request.cause == signal.SIGINT:
            raise KeyboardInterrupt  # A second Ctrl-C does not wait.
        request.cause = request.cause or signal.Signals(number)

    numbers = list(STOP_SIGNALS) if threading.current_thread() is threading.main_thread() else []
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN and numbers:  # Under nohup.
        numbers.remove(signal.SIGHUP)
    before = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield request
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
