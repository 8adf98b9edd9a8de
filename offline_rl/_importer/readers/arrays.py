"""Tables that are a set of arrays: in memory, in an NPZ file, in a Parquet file or in a DataFrame."""

import contextlib
import itertools
import math
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa

from offline_rl._core.errors import first_line
from offline_rl._importer.cells import as_numpy, text_of
from offline_rl._importer.readers.table import Chunk, Table, rows_per_chunk
from offline_rl._sources import arrow
from offline_rl._store.source import BadData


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
            raise BadData("it is a zip file with no NumPy arrays", "Unzip it first.")
        if {"observations", "actions", "terminals"} <= set(self.names) and not any("rew" in n for n in self.names):
            self.format = "OGBench's NPZ, whose `terminals` mark where a trajectory was cut off"
            self.roles = {"reward": [], "terminated": [], "end": ["terminals"]}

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


class ImitationTable(NpzTable):
    """The trajectories of the `imitation` library, end to end, each with one more observation than actions."""

    KEYS = frozenset({"obs", "acts", "indices", "terminal"})

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.format = "imitation's NPZ"
        self.roles = {} if "rews" in self.names else {"reward": []}
        self.stored: list[str] = [name for name in ("obs", "acts", "rews") if name in self.names]
        self.names = [*self.stored, "next_obs", "terminal", "episode"]

    def chunks(self, names: Sequence[str], labels: Sequence[str]) -> Iterator[Chunk]:
        with self._opened() as archive, contextlib.ExitStack() as members:
            streams = {
                name: _NpyStream(name, members.enter_context(archive.open(f"{name}.npy")))
                for name in (*self.stored, "indices", "terminal")
            }
            starts, terminal = (streams[name][0 : streams[name].shape[0]] for name in ("indices", "terminal"))
            edges = np.array([0, *starts, streams["acts"].shape[0]], dtype=np.int64)
            steps, count = edges[-1], len(edges) - 1
            lengths = [len(terminal), *(streams[name].shape[0] for name in self.stored)]
            if lengths != [count, steps + count, steps, steps][: len(lengths)] or (np.diff(edges) < 0).any():
                raise BadData(f"its arrays do not fit the {count:,} trajectories that `indices` marks")
            for number, (start, stop) in enumerate(itertools.pairwise(edges.tolist())):
                seen = streams["obs"][start + number : stop + number + 1]
                columns = {name: streams[name][start:stop] for name in self.stored[1:]}
                columns |= {"obs": seen[:-1], "next_obs": seen[1:], "episode": np.full(stop - start, number)}
                columns["terminal"] = (np.arange(start, stop) == stop - 1) & bool(terminal[number])
                yield from sliced({name: columns[name] for name in names}, start)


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
            self.dated = _dated(file.schema_arrow)
        self.names = list(self.paths)

    def chunks(self, names: Sequence[str], labels: Sequence[str]) -> Iterator[Chunk]:
        start, wanted = 0, list({self.paths[name][0] for name in names})
        with arrow.parquet_file(self.path) as file:
            # A group at a time: one reader over the whole file keeps what it has read.
            for group in range(file.num_row_groups):
                for batch in file.iter_batches(rows_per_chunk(8 * len(names)), [group], wanted, use_threads=False):
                    columns = {name: from_arrow(arrow.leaf(batch, self.paths[name]), name) for name in names}
                    yield Chunk(np.arange(start, start := start + len(batch)), columns)


class FrameTable(Table):
    """A pandas or Polars DataFrame, or an Arrow table."""

    format = "a DataFrame"

    def __init__(self, frame: Any) -> None:
        if hasattr(frame, "reset_index"):
            # An index is a column to pandas' users, and a column of mixed cells is one that Arrow refuses.
            keeps_index = any(frame.index.names) or frame.index.dtype.kind == "M"
            names = [name or "time" for name in frame.index.names]
            frame = frame.reset_index(names=names) if keeps_index and not set(names) & set(frame.columns) else frame
            if not frame.columns.is_unique:
                raise BadData(
                    f"it has two columns named {frame.columns[frame.columns.duplicated()][0]!r}", "Rename one."
                )
            frame = {str(name): to_arrow(frame[name]) for name in frame.columns}
        try:
            self.table = pa.table(frame)
        except (pa.ArrowException, TypeError, ValueError) as error:
            fix = "Pass a DataFrame, an Arrow table, a mapping of columns, or paths."
            raise BadData(f"it is not a table ({first_line(error)})", fix) from None
        self.paths = {"/".join(leaf): leaf for leaf in arrow.leaf_paths(self.table.schema)}
        self.names, self.expected_rows = list(self.paths), len(self.table)
        self.dated = _dated(self.table.schema)

    def chunks(self, names: Sequence[str], labels: Sequence[str]) -> Iterator[Chunk]:
        size = rows_per_chunk(8 * len(names))
        for start in range(0, len(self.table), size):
            part = self.table.slice(start, size)
            columns = {name: from_arrow(arrow.leaf(part, self.paths[name]), name) for name in names}
            yield Chunk(np.arange(start, start + len(part)), columns)


def _dated(schema: Any) -> list[str]:
    return [field.name for field in schema if pa.types.is_timestamp(field.type) or pa.types.is_date(field.type)]


def to_arrow(values: Any) -> Any:
    """Python values as one Arrow array: as text, if they are of several kinds."""
    try:
        return pa.array(values, from_pandas=True)
    except (pa.ArrowException, TypeError, ValueError, OverflowError):
        pass
    try:  # Arrow takes no array of several dimensions as a cell.
        return pa.array(
            [value.tolist() if isinstance(value, np.ndarray) else value for value in values], from_pandas=True
        )
    except (pa.ArrowException, TypeError, ValueError, OverflowError):
        return pa.array([text_of(value) for value in values], pa.string())


def from_arrow(column: Any, name: str) -> Any:
    """Text stays an Arrow array. A missing list becomes a row of NaN."""
    column = column.storage if isinstance(column, pa.ExtensionArray) else column
    column = column.dictionary_decode() if pa.types.is_dictionary(column.type) else column
    if column.null_count == len(column) and not pa.types.is_temporal(column.type) and not _is_text(column):
        return np.full(len(column), np.nan)
    if pa.types.is_floating(column.type) or pa.types.is_integer(column.type):
        return as_numpy(column)
    if pa.types.is_boolean(column.type) and not column.null_count:
        return as_numpy(column.cast(pa.uint8())).astype(bool)
    if _is_text(column) or pa.types.is_time(column.type):
        return column.cast(pa.string())
    if not (column.null_count and hasattr(column, "value_lengths")):
        return arrow.to_numpy(column, name)
    known = arrow.to_numpy(column.drop_null(), name)
    if known.dtype.kind not in "biuf":
        return known
    values = np.full((len(column), *known.shape[1:]), np.nan)
    values[column.is_valid().to_numpy(zero_copy_only=False)] = known
    return values


def _is_text(column: Any) -> bool:
    return column.type in (pa.string(), pa.large_string(), pa.string_view())
