"""What a file format has to provide."""

import abc
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

CHUNK_ROWS = 8192
CHUNK_BYTES = 2**24
MAX_COLUMNS = 20_000
FILE_SHIFT = 40
"""A row's number holds its file's number above this many bits."""


class Chunk(NamedTuple):
    rows: np.ndarray
    """Where each row is in the file, for messages."""
    columns: dict[str, Any]
    """NumPy arrays, or Arrow arrays of text."""


class Table(abc.ABC):
    names: list[str]
    format: str
    row_word = "row"
    expected_rows = 0
    file_count = 1
    typed = True
    """Whether a column's type says anything: in a CSV file, 1 and 1.0 are the same."""
    decimal = "."
    """The decimal mark of the chunk that was yielded last."""
    episodic = False
    """Whether the file itself holds episodes apart. Its flags then end none, and its observations keep their keys."""
    discrete: bool | None = None
    """Whether the file says that its actions are classes."""
    roles: Mapping[str, Sequence[str]] = {}
    """The columns of the roles that the format settles. An empty list says that it has none."""
    dated: Sequence[str] = ()
    """The columns whose first row holds a date, whatever their names."""
    resized: Collection[str] = ()
    notes: tuple[str, ...] = ()

    @abc.abstractmethod
    def chunks(self, names: Sequence[str], labels: Sequence[str]) -> Iterator[Chunk]:
        """These columns, in order of row. Text in `labels` stays text, even where it reads as numbers."""

    def place(self, row: int) -> str:
        return f"{self.row_word} {row}"


def plain_name(name: str) -> str:
    """`Next Obs[0] (m)` becomes `next_obs_0`."""
    name = re.sub(r"\s*(\([^)]*[^\d)][^)]*\)|\[[^\]]*[^\d\]][^\]]*\])\s*$", "", name) or name
    return re.sub(r"[\W_]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()).strip("_")


def looks_like_date(cell: object) -> bool:
    return isinstance(cell, str) and re.match(r"\s*(\d{4}[-/]\d\d?[-/]\d|\d\d?[./-]\d\d?[./-]\d\d)", cell) is not None


def by_number(name: str) -> list[str | int]:
    """Sorts obs_2 before obs_10, so that the order of a file's columns does not matter."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", plain_name(name)))]


def listed(names: Sequence[str], most: int = 16) -> str:
    return ", ".join(names) if len(names) <= most else f"{', '.join(names[: most - 2])} ... {names[-1]} ({len(names)})"


def rows_per_chunk(row_bytes: int) -> int:
    return min(max(CHUNK_BYTES // max(row_bytes, 1), 1), CHUNK_ROWS)
