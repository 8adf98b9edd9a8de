"""Notes, warnings and progress. All go to stderr, so that stdout holds results alone."""

import contextlib
import contextvars
import logging
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

PLAIN_LINE_SECONDS = 15
Report = Callable[[int], None]

_log_file: contextvars.ContextVar[Path | None] = contextvars.ContextVar("log_file", default=None)
_said: contextvars.ContextVar[set[str] | None] = contextvars.ContextVar("said", default=None)


class _ToStderr(logging.Handler):
    """Looks up `sys.stderr` each time, since notebooks and progress bars replace it."""

    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(OSError):  # A closed terminal or pipe must not end a run.
            print(record.getMessage(), file=sys.stderr, flush=True)


logger = logging.getLogger("offline_rl")
logger.setLevel(logger.level or logging.INFO)
logger.addHandler(_ToStderr())
logger.propagate = False


def printable(text: str) -> str:
    """Text from a file or a name, without control characters that a terminal would act on."""
    return "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text)


def note(text: str, level: int = logging.INFO) -> None:
    logger.log(level, printable(text))
    log_file = _log_file.get()
    if log_file:  # A run's log is whole, however quiet the user has made the logger.
        with contextlib.suppress(OSError), log_file.open("a") as file:
            print(printable(text), file=file)


def note_once(text: str, level: int = logging.INFO) -> None:
    """One command may meet the same thing twice, as when it converts a dataset and then trains on it."""
    said = _said.get()
    if said is None or text not in said:
        note(text, level)
    if said is not None:
        said.add(text)


def warn(text: str) -> None:
    note_once(f"warning: {text}", logging.WARNING)


def warn_once_each() -> None:
    _said.set(set())


@contextlib.contextmanager
def copied_to(log: Path) -> Iterator[None]:
    """Append notes to a file too, unless stderr already goes there."""
    is_stderr = False
    with contextlib.suppress(OSError):
        is_stderr = os.path.samestat(os.fstat(2), log.stat())
    token = _log_file.set(None if is_stderr else log)
    try:
        yield
    finally:
        _log_file.reset(token)


def amount(value: float) -> str:
    """A return or a score for people: one decimal, or three significant digits where that would show too few."""
    return f"{value:,.1f}" if abs(value) >= 10 or not value else f"{value:#.3g}"


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"


@contextlib.contextmanager
def progress(
    label: str, total: int, unit: str, start: int = 0, clock: Callable[[], float] = time.monotonic
) -> Iterator[Report]:
    """Yield a function that takes the amount done: a bar on a terminal, an occasional plain line elsewhere."""
    began = clock()

    def describe(done: int) -> str:
        rate = max(done - start, 0) / max(clock() - began, 1e-9)
        eta = duration(max(total - done, 0) / rate) if rate else "unknown"
        if not total:
            return f"{done:,} {unit}, {rate:,.0f}/s"
        if unit == "bytes":
            return f"{done / 1e6:.1f}/{total / 1e6:.1f} MB, {rate / 1e6:.1f} MB/s, ETA {eta}"
        return f"{done:,}/{total:,} {unit}, {rate:,.1f}/s, ETA {eta}"

    if not (sys.stderr.isatty() and logger.isEnabledFor(logging.INFO)):
        yield _at_most_every(PLAIN_LINE_SECONDS, lambda done: note(f"{label}: {describe(done)}"), first_after=2)
        return

    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    columns = [TextColumn("{task.description}", markup=False), BarColumn(), TextColumn("{task.fields[detail]}")]
    console = Console(stderr=True)
    with Progress(*columns, console=console, transient=True, auto_refresh=False, redirect_stdout=False) as bar:
        task = bar.add_task(printable(label), total=total or None, completed=start, detail="")
        yield _at_most_every(0.25, lambda done: bar.update(task, completed=done, detail=describe(done), refresh=True))


def _at_most_every(seconds: float, show: Callable[[int], None], first_after: float = 0) -> Report:
    due = time.monotonic() + first_after

    def report(done: int) -> None:
        nonlocal due
        if time.monotonic() >= due:
            due = time.monotonic() + seconds
            show(done)

    return report
