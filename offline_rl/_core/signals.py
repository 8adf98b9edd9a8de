"""Signals that ask a command to stop: a run saves its state first, and other work clears up after itself."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR2)


class Stopped(BaseException):
    """The run stopped on request, with its state saved."""

    def __init__(self, cause: signal.Signals) -> None:
        super().__init__(cause.name)
        self.cause = cause


class StopRequest:
    """A flag that a signal sets, so that a run can stop between two updates."""

    def __init__(self, markers: Sequence[Path] = ()) -> None:
        """The appearance of any of the `markers` files counts as SIGTERM, but is no `cause`."""
        self.cause: signal.Signals | None = None
        self.markers = list(markers)
        self._next_look = 0.0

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

    numbers = list(STOP_SIGNALS)
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # Under nohup.
        numbers.remove(signal.SIGHUP)
    with _handled(numbers, handle):
        yield request


@contextlib.contextmanager
def unwinding_on_termination(finish: bool = False) -> Iterator[None]:
    """TERM and HUP unwind the block, or with `finish` wait for its end, and then end the process as usual."""
    received: list[int] = []

    def unwind(number: int, _frame: object) -> None:
        received.append(number)
        if len(received) == 1 and not finish:  # A repeated signal must not interrupt the clearing up.
            raise SystemExit(128 + number)

    unhandled = [number for number in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(number) == signal.SIG_DFL]
    try:
        with _handled(unhandled, unwind):
            yield
    finally:
        if received:
            signal.raise_signal(received[0])


@contextlib.contextmanager
def _handled(numbers: Iterable[int], handler: Callable[[int, object], None]) -> Iterator[None]:
    with contextlib.ExitStack() as restore:
        if threading.current_thread() is threading.main_thread():  # No other thread may set a handler.
            for number in numbers:
                restore.callback(signal.signal, number, signal.signal(number, handler))
        yield
