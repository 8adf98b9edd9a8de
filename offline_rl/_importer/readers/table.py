"""What the reader of a file format provides, and helpers for column names."""

import abc
import contextlib
import functools
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from offline_rl._core.errors import did_you_mean
from offline_rl._core.lists import abbreviated
from offline_rl._importer.options import ImportOptions, RowLayout
from offline_rl._store.source import BadData

CHUNK_ROWS = 8192
CHUNK_BYTES = 2**24
MAX_COLUMNS = 20_000


class Chunk(NamedTuple):
    rows: np.ndarray
    """Where each row is in the file, for messages."""
    columns: dict[str, Any]
    """NumPy arrays, or Arrow arrays of text."""
    decimal: str = "."
    """Empty if nothing has shown which mark the file uses."""


class Table(abc.ABC):
    """One file, or one table in memory, with a row for each step."""

    names: list[str]
    format: str
    row_word = "row"
    expected_rows = 0
    typed = True
    """Whether a column's type says anything: in a CSV file, 1 and 1.0 are the same."""
    episodic = False
    """Whether the file itself holds episodes apart. Its flags then end none, and its observations keep their keys."""
    label: str | None = None
    """The column that numbers the file's own groups of rows. It is always a part of the episode's label."""
    inferred: Mapping[str, str] = {}
    """The columns of next values, each with the array that it comes from, which has one more row than the actions."""
    row_layout: RowLayout | None = None
    is_joined: bool = False
    """Whether its rows were joined from readings, so that an empty cell is one that no reading covers."""
    scales_actions: bool = False
    """Whether its writer keeps continuous actions scaled to lie between -1 and 1."""
    discrete: bool | None = None
    """Whether the file says that its actions are classes."""
    roles: Mapping[str, Sequence[str]] = {}
    """The columns of the roles that the format settles. An empty list says that it has none."""
    dated: Sequence[str] = ()
    """The columns whose first row holds a date, whatever their names."""
    resized: Collection[str] = ()
    obeys: Collection[str] = ()
    """Which of the options that are particular to a format apply to it."""
    notes: tuple[str, ...] = ()
    faults: tuple[str, ...] = ()

    @abc.abstractmethod
    def chunks(self, names: Sequence[str], labels: Collection[str]) -> Iterator[Chunk]:
        """The named columns, in order of row. Those in `labels` hold no amounts, so they show no decimal mark."""


class Reading(NamedTuple):
    """What a reader is given, besides its file."""

    options: ImportOptions
    scratch: Path
    stack: contextlib.ExitStack
    """It is closed once the table has been read."""


class Tables(NamedTuple):
    """A log's tables. Only the first is open at the start, and it stands for the format."""

    names: Sequence[str]
    first: Table
    others: Iterator[Table]


@contextlib.contextmanager
def naming_file(names: Sequence[str], number: int) -> Iterator[None]:
    """Say which of several files a fault is in."""
    try:
        yield
    except BadData as fault:
        raise fault if len(names) == 1 else BadData(f"in {names[number]}, {fault}", fault.fix) from None


def rows_per_chunk(row_bytes: int) -> int:
    return min(max(CHUNK_BYTES // max(row_bytes, 1), 1), CHUNK_ROWS)


def require_few_columns(count: int) -> None:
    if count > MAX_COLUMNS:
        raise BadData(f"it is over the limit of {MAX_COLUMNS:,} columns")


@functools.lru_cache(2**12)
def plain_name(name: str) -> str:
    """`Next Obs[0] (m)` becomes `next_obs_0`."""
    without_unit = re.sub(r"\s*(\([^)]*[^\d)][^)]*\)|\[[^\]]*[^\d\]][^\]]*\])\s*$", "", name) or name
    snake_case = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", without_unit).lower()
    return re.sub(r"[\W_]+", "_", snake_case).strip("_")


def by_number(name: str) -> list[str | int]:
    """A sort key that puts obs_2 before obs_10."""
    parts = re.split(r"([0-9]+)", plain_name(name))
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def looks_like_date(cell: object) -> bool:
    return isinstance(cell, str) and re.match(r"\s*(\d{4}[-/]\d\d?[-/]\d|\d\d?[./-]\d\d?[./-]\d\d)", cell) is not None


def listed(names: Iterable[str]) -> str:
    return abbreviated(names, 16)


def no_such(kind: str, wanted: str, names: Sequence[str]) -> BadData:
    return BadData(f"it has no {kind} {wanted!r}", f"{did_you_mean(wanted, names)} It has {listed(names)}.".strip())


def undecodable(error: UnicodeError, encoding: str | None) -> BadData:
    near = ""
    if isinstance(error, UnicodeDecodeError):
        near = f" (at {error.object[max(error.start - 10, 0) : error.end + 10]!r})"
    fix = "Name its encoding, as in `--encoding cp1252` for Windows or `--encoding utf-16`, or save it as UTF-8."
    return BadData(f"it is not {encoding or 'UTF-8'} text{near}", fix)


def needs_extra(what: str, extra: str) -> BadData:
    return BadData(f"it is {what}", f"Install the reader with `pip install 'offline-rl[{extra}]'`.")
