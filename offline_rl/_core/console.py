"""Notes, warnings and progress. All go to stderr, so that stdout holds results alone."""

import contextlib
import contextvars
import functools
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from rich.console import Console

PLAIN_LINE_SECONDS = 15
_log: contextvars.ContextVar[Path | None] = contextvars.ContextVar("log", default=None)
_warnings: contextvars.ContextVar[set[str] | None] = contextvars.ContextVar("warnings", default=None)


def printable(text: str) -> str:
    """Text from a file or a name, without control characters that a terminal would act on."""
    return "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text)


def note(text: str) -> None:
    # A closed terminal or pipe must not end a run.
    with contextlib.suppress(OSError):
        print(printable(text), file=sys.stderr, flush=True)
    if log := _log.get():
        with contextlib.suppress(OSError), log.open("a") as file:
            print(printable(text), file=file)


@contextlib.contextmanager
def copied_to(log: Path) -> Iterator[None]:
    """Append notes to a file too, unless stderr already goes there."""
    same = False
    with contextlib.suppress(OSError):
        same = os.path.samestat(os.fstat(2), log.stat())
    token = _log.set(None if same else log)
    try:
        yield
    finally:
        _log.reset(token)


def note_once(text: str) -> None:
    """One command may meet the same thing twice, as when it converts a dataset and then trains on it."""
    if (said := _warnings.get()) is not None:
        if text in said:
            return
        said.add(text)
    note(text)


def warn(text: str) -> None:
    note_once(f"warning: {text}")


def warn_once_each() -> None:
    _warnings.set(set())


def amount(value: float) -> str:
    """A return or a score for people: one decimal, or three significant digits where that would show too few."""
    return f"{value:,.1f}" if abs(value) >= 10 or not value else f"{value:#.3g}"


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"


class Report(Protocol):
    def __call__(self, done: int, /) -> None: ...


@contextlib.contextmanager
def progress(label: str, total: int, unit: str, start: int = 0) -> Iterator[Report]:
    """Yield a function that takes the amount done: a bar on a terminal, an occasional plain line elsewhere."""
    began = time.monotonic()

    def describe(done: int) -> str:
        rate = max(done - start, 0) / max(time.monotonic() - began, 1e-9)
        eta = duration(max(total - done, 0) / rate) if rate else "unknown"
        if not total:
            return f"{done:,} {unit}, {rate:,.0f}/s"
        if unit == "bytes":
            return f"{done / 1e6:.1f}/{total / 1e6:.1f} MB, {rate / 1e6:.1f} MB/s, ETA {eta}"
        return f"{done:,}/{total:,} {unit}, {rate:,.1f}/s, ETA {eta}"

    if not sys.stderr.isatty():
        yield _at_most_every(PLAIN_LINE_SECONDS, lambda done: note(f"{label}: {describe(done)}"), first_after=2)
        return

    from rich.progress import BarColumn, Progress, TextColumn

    columns = TextColumn("{task.description}", markup=False), BarColumn(), TextColumn("{task.fields[detail]}")
    with Progress(*columns, console=_console(), transient=True, auto_refresh=False, redirect_stdout=False) as bar:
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


@functools.cache
def _console() -> "Console":
    from rich.console import Console

    return Console(stderr=True)
