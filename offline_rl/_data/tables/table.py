"""What a file format has to provide."""

import abc
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

CHUNK_ROWS = 8192
CHUNK_BYTES = 2**24
MAX_COLUMNS = 20_000


class Chunk(NamedTuple):
    rows: np.ndarray
    """Where each row is in the file, for messages."""
    columns: dict[str, np.ndarray]


class Table(abc.ABC):
    names: list[str]
    format: str
    row_word = "row"
    expected_rows = 0
    typed = True
    """Whether a column's type says anything: in a CSV file, 1 and 1.0 are the same."""
    episodic = False
    """Whether the file itself holds episodes apart. Its flags then end none, and its observations keep their keys."""
    discrete: bool | None = None
    """Whether the file says that its actions are classes."""

    @abc.abstractmethod
    def chunks(self, names: Sequence[str], labels: Sequence[str]) -> Iterator[Chunk]:
        """These columns, in order of row. Those in `labels` may hold text; the others hold numbers."""


def plain_name(name: str) -> str:
    """`Next Obs[0] (m)` becomes `next_obs_0`."""
    name = re.sub(r"\s*(\([^)]*[^\d)][^)]*\)|\[[^\]]*[^\d\]][^\]]*\])\s*$", "", name) or name
    return re.sub(r"[\W_]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()).strip("_")


def rows_per_chunk(row_bytes: int) -> int:
    return min(max(CHUNK_BYTES // max(row_bytes, 1), 1), CHUNK_ROWS)
