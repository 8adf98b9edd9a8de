"""Tables that are a set of arrays: in memory, in an NPZ file, in a Parquet file or in a DataFrame."""

import contextlib
import itertools
import math
import zipfile
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa

from offline_rl._core.errors import first_line
from offline_rl._importer.cells import as_numpy, text_of
from offline_rl._importer.readers.table import Chunk, Table, rows_per_chunk
from offline_rl._sources import arrow
from offline_rl._store.source import BadData

MAX_DEPTH = 8
_TEXT_TYPES = (pa.string(), pa.large_string(), pa.string_view())
_NOT_FOR_ARROW = (pa.ArrowException, TypeError, ValueError, OverflowError)


def chunks_of(groups: Iterable[Mapping[str, Any]]) -> Iterator[Chunk]:
    """Chunks of one group of columns after another. A column has a shape and a type, and is sliced in order."""
    first_row = 0
    for arrays in groups:
        lengths = {name: array.shape[0] if array.shape else 0 for name, array in arrays.items()}
        if len(set(lengths.values())) > 1:
            listing = ", ".join(f"{name} {length:,}" for name, length in lengths.items())
            raise BadData(f"its arrays differ in length ({listing})", "Give each one a row for every step.")
        size = rows_per_chunk(sum(math.prod(array.shape[1:]) * array.dtype.itemsize for array in arrays.values()))
        total = max(lengths.values())
        for start in range(0, total, size):
            stop = min(start + size, total)
            yield Chunk(np.arange(start, stop) + first_row, {name: array[start:stop] for name, array in arrays.items()})
        first_row += total


def flattened(nested: Mapping[Any, Any], depth: int = MAX_DEPTH) -> dict[str, Any]:
    """`{"obs": {"x": 1}}` becomes `{"obs/x": 1}`."""
    if depth < 0:
        raise BadData(f"its objects are over the limit of {MAX_DEPTH} levels")
    flat: dict[str, Any] = {}
    for key, value in nested.items():
        if isinstance(value, Mapping):
            flat |= {f"{key}/{inner}": part for inner, part in flattened(value, depth - 1).items()}
        else:
            flat[str(key)] = value
    return flat


class MemoryTable(Table):
    format = "arrays"

    def __init__(self, arrays: Mapping[str, Any]) -> None:
        try:
            self.arrays = {name: np.asarray(array) for name, array in flattened(arrays).items() if array is not None}
        except (ValueError, TypeError, RuntimeError) as error:
            raise BadData(f"an argument is not an array ({first_line(error)})", "Pass one row for each step.") from None
        self.names = list(self.arrays)

    def chunks(self, names: Sequence[str], labels: Collection[str]) -> Iterator[Chunk]:
        return chunks_of([{name: self.arrays[name] for name in names}])


def open_npz(path: Path) -> Table:
    with _open_zip(path) as archive:
        names = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
    if not names:
        raise BadData("it is a zip file with no NumPy arrays", "Unzip it first.")
    if {"obs", "acts", "indices", "terminal"} <= set(names):
        return ImitationTable(path, names)
    return NpzTable(path, names)


@contextlib.contextmanager
def _open_zip(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError) as error:
        raise BadData(f"it is damaged or cut short ({first_line(error)})") from None


@contextlib.contextmanager
def _open_arrays(path: Path, names: Sequence[str]) -> Iterator[dict[str, "_NpyStream"]]:
    with _open_zip(path) as archive, contextlib.ExitStack() as members:
        yield {name: _NpyStream(name, members.enter_context(archive.open(f"{name}.npy"))) for name in names}


class _NpyStream:
    """An array that is read from front to back. `np.load` would hold all of it."""

    def __init__(self, name: str, stream: IO[bytes]) -> None:
        is_first_format = np.lib.format.read_magic(stream) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if is_first_format else np.lib.format.read_array_header_2_0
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


class NpzTable(Table):
    format = "NPZ"

    def __init__(self, path: Path, names: list[str]) -> None:
        self.path = path
        self.names = names
        if {"observations", "actions", "terminals"} <= set(names) and not any("rew" in name for name in names):
            self.format = "OGBench's NPZ, whose `terminals` mark where a trajectory was cut off"
            self.roles = {"reward": [], "terminated": [], "end": ["terminals"]}

    def chunks(self, names: Sequence[str], labels: Collection[str]) -> Iterator[Chunk]:
        with _open_arrays(self.path, names) as arrays:
            yield from chunks_of([arrays])


class ImitationTable(Table):
    """The trajectories of the `imitation` library, end to end, each with one more observation than actions."""

    format = "imitation's NPZ"

    def __init__(self, path: Path, names: list[str]) -> None:
        self.path = path
        self.roles = {} if "rews" in names else {"reward": []}
        self.step_arrays = [name for name in ("acts", "rews") if name in names]
        self.names = ["obs", *self.step_arrays, "next_obs", "terminal", "episode"]

    def chunks(self, names: Sequence[str], labels: Collection[str]) -> Iterator[Chunk]:
        return chunks_of({name: episode[name] for name in names} for episode in self._episodes())

    def _episodes(self) -> Iterator[dict[str, np.ndarray]]:
        with _open_arrays(self.path, ["obs", *self.step_arrays, "indices", "terminal"]) as arrays:
            lengths = {name: array.shape[0] for name, array in arrays.items()}
            steps = lengths["acts"]
            edges = [0, *map(int, arrays["indices"][0 : lengths["indices"]]), steps]
            count = len(edges) - 1
            expected = {"obs": steps + count, "rews": steps, "terminal": count}
            if any(lengths.get(name, length) != length for name, length in expected.items()) or edges != sorted(edges):
                raise BadData(f"its arrays do not fit the {count:,} trajectories that `indices` marks")
            terminal = arrays["terminal"][0:count]
            for number, (start, stop) in enumerate(itertools.pairwise(edges)):
                observations = arrays["obs"][start + number : stop + number + 1]
                yield {name: arrays[name][start:stop] for name in self.step_arrays} | {
                    "obs": observations[:-1],
                    "next_obs": observations[1:],
                    "episode": np.full(stop - start, number),
                    "terminal": (np.arange(start, stop) == stop - 1) & bool(terminal[number]),
                }


class _ArrowTable(Table):
    def __init__(self, schema: Any, row_count: int) -> None:
        self.paths = {"/".join(path): path for path in arrow.leaf_paths(schema)}
        self.names = list(self.paths)
        self.expected_rows = row_count
        self.dated = [
            field.name for field in schema if pa.types.is_timestamp(field.type) or pa.types.is_date(field.type)
        ]

    def _chunks(self, batches: Iterable[Any], names: Sequence[str]) -> Iterator[Chunk]:
        start = 0
        for batch in batches:
            columns = {name: from_arrow(arrow.leaf(batch, self.paths[name]), name) for name in names}
            yield Chunk(np.arange(start, start + len(batch)), columns)
            start += len(batch)


class ParquetTable(_ArrowTable):
    format = "Parquet"

    def __init__(self, path: Path) -> None:
        self.path = path
        with arrow.parquet_file(path) as file:
            super().__init__(file.schema_arrow, file.metadata.num_rows)

    def chunks(self, names: Sequence[str], labels: Collection[str]) -> Iterator[Chunk]:
        wanted = list({self.paths[name][0] for name in names})
        size = rows_per_chunk(8 * len(names))
        with arrow.parquet_file(self.path) as file:
            # A group at a time: one reader over the whole file keeps what it has read.
            groups = (
                file.iter_batches(size, [group], wanted, use_threads=False) for group in range(file.num_row_groups)
            )
            yield from self._chunks(itertools.chain.from_iterable(groups), names)


class FrameTable(_ArrowTable):
    """A pandas or Polars DataFrame, or an Arrow table."""

    format = "a DataFrame"

    def __init__(self, frame: Any) -> None:
        columns = _pandas_columns(frame) if hasattr(frame, "reset_index") else frame
        try:
            self.table = pa.table(columns)
        except _NOT_FOR_ARROW as error:
            fix = "Pass a DataFrame, an Arrow table, a mapping of columns, or paths."
            raise BadData(f"it is not a table ({first_line(error)})", fix) from None
        super().__init__(self.table.schema, len(self.table))

    def chunks(self, names: Sequence[str], labels: Collection[str]) -> Iterator[Chunk]:
        size = rows_per_chunk(8 * len(names))
        return self._chunks((self.table.slice(start, size) for start in range(0, len(self.table), size)), names)


def _pandas_columns(frame: Any) -> dict[str, Any]:
    """An index is a column to pandas' users, and a column of mixed cells is one that Arrow refuses."""
    index_names = [name or "time" for name in frame.index.names]
    has_meaningful_index = any(frame.index.names) or frame.index.dtype.kind == "M"
    if has_meaningful_index and not set(index_names) & set(frame.columns):
        frame = frame.reset_index(names=index_names)
    if not frame.columns.is_unique:
        raise BadData(f"it has two columns named {frame.columns[frame.columns.duplicated()][0]!r}", "Rename one.")
    return {str(name): to_arrow(frame[name]) for name in frame.columns}


def to_arrow(values: Any) -> Any:
    """Python values as one Arrow array: as text, if they are of several kinds."""
    with contextlib.suppress(*_NOT_FOR_ARROW):
        return pa.array(values, from_pandas=True)
    with contextlib.suppress(*_NOT_FOR_ARROW):  # Arrow takes no array of several dimensions as a cell.
        return pa.array([cell.tolist() if isinstance(cell, np.ndarray) else cell for cell in values], from_pandas=True)
    return pa.array([text_of(cell) for cell in values], pa.string())


def from_arrow(column: Any, name: str) -> Any:
    """Text stays an Arrow array, and all else becomes NumPy. A missing list becomes a row of NaN."""
    if isinstance(column, pa.ExtensionArray):
        column = column.storage
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if column.type in _TEXT_TYPES or pa.types.is_time(column.type):
        return column.cast(pa.string())
    if column.null_count == len(column) and not pa.types.is_temporal(column.type):
        return np.full(len(column), np.nan)
    if pa.types.is_floating(column.type) or pa.types.is_integer(column.type):
        return as_numpy(column)
    if pa.types.is_boolean(column.type) and not column.null_count:
        return as_numpy(column.cast(pa.uint8())).astype(bool)
    if not (column.null_count and hasattr(column, "value_lengths")):
        return arrow.to_numpy(column, name)
    known = arrow.to_numpy(column.drop_null(), name)
    if known.dtype.kind not in "biuf":
        return known
    values = np.full((len(column), *known.shape[1:]), np.nan)
    values[column.is_valid().to_numpy(zero_copy_only=False)] = known
    return values
