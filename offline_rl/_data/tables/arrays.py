"""Tables that are a set of arrays: in memory, in an NPZ file, or in a Parquet file."""

import contextlib
import math
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from offline_rl._config.errors import first_line
from offline_rl._data import arrow
from offline_rl._data.episodes import BadData
from offline_rl._data.tables.table import Chunk, Table, rows_per_chunk


def sliced(arrays: Mapping[str, Any], first_row: int = 0) -> Iterator[Chunk]:
    """Chunks of anything that has a shape and a type, and can be sliced in order."""
    lengths = {name: array.shape[0] if array.shape else 0 for name, array in arrays.items()}
    if len(set(lengths.values())) > 1:
        listing = ", ".join(f"{name} {length:,}" for name, length in lengths.items())
        raise BadData(f"its arrays differ in length ({listing})", "Give each one a row for every step.")
    size = rows_per_chunk(sum(math.prod(array.shape[1:]) * array.dtype.itemsize for array in arrays.values()))
    total = max(lengths.values())
    for start in range(0, total, size):
        stop = min(start + size, total)
        yield Chunk(np.arange(start, stop) + first_row, {name: array[start:stop] for name, array in arrays.items()})


class MemoryTable(Table):
    format = "arrays"

    def __init__(self, arrays: Mapping[str, Any]) -> None:
        try:
            self.arrays = {name: np.asarray(array) for name, array in arrays.items()}
        except (ValueError, TypeError, RuntimeError) as error:
            raise BadData(f"an argument is not an array ({first_line(error)})", "Pass one row for each step.") from None
        self.names = list(arrays)

    def chunks(self, names: Sequence[str], labels: Sequence[str]) -> Iterator[Chunk]:
        return sliced({name: self.arrays[name] for name in names})


class NpzTable(Table):
    format = "NPZ"

    def __init__(self, path: Path) -> None:
        self.path = path
        with self._opened() as archive:
            self.names = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
        if not self.names:
            raise BadData("it is a zip file with no NumPy arrays", "Unzip it, or save a spreadsheet as CSV.")

    def chunks(self, names: Sequence[str], labels: Sequence[str]) -> Iterator[Chunk]:
        with self._opened() as archive, contextlib.ExitStack() as members:
            yield from sliced({n: _NpyStream(n, members.enter_context(archive.open(f"{n}.npy"))) for n in names})

    @contextlib.contextmanager
    def _opened(self) -> Iterator[zipfile.ZipFile]:
        try:
            with zipfile.ZipFile(self.path) as archive:
                yield archive
        except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError) as error:
            raise BadData(f"it is damaged or cut short ({first_line(error)})") from None


class _NpyStream:
    """An array that is read from front to back. `np.load` would hold all of it."""

    def __init__(self, name: str, stream: IO[bytes]) -> None:
        first_format = np.lib.format.read_magic(stream) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if first_format else np.lib.format.read_array_header_2_0
        self.shape, by_column, self.dtype = read_header(stream)
        if self.dtype.hasobject:
            raise BadData(f"{name!r} holds pickled objects, which are never loaded", "Save it as an array of numbers.")
        self.stream = stream
        self.whole = np.frombuffer(stream.read(), self.dtype).reshape(self.shape, order="F") if by_column else None

    def __getitem__(self, rows: slice) -> np.ndarray:
        if self.whole is not None:
            return self.whole[rows]
        shape = (rows.stop - rows.start, *self.shape[1:])
        return np.frombuffer(self.stream.read(math.prod(shape) * self.dtype.itemsize), self.dtype).reshape(shape)


class ParquetTable(Table):
    format = "Parquet"

    def __init__(self, path: Path) -> None:
        self.path = path
        with arrow.parquet_file(path) as file:
            self.paths = {"/".join(leaf): leaf for leaf in arrow.leaf_paths(file.schema_arrow)}
            self.expected_rows = file.metadata.num_rows
        self.names = list(self.paths)

    def chunks(self, names: Sequence[str], labels: Sequence[str]) -> Iterator[Chunk]:
        start, wanted = 0, list({self.paths[name][0] for name in names})
        with arrow.parquet_file(self.path) as file:
            # A group at a time: one reader over the whole file keeps what it has read.
            for group in range(file.num_row_groups):
                for batch in file.iter_batches(rows_per_chunk(8 * len(names)), [group], wanted, use_threads=False):
                    columns = {name: arrow.to_numpy(arrow.leaf(batch, self.paths[name]), name) for name in names}
                    yield Chunk(np.arange(start, start := start + len(batch)), columns)
