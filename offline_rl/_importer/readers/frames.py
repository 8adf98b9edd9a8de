"""Tables that Arrow holds: Parquet and Arrow files, and DataFrames."""

import abc
import contextlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from offline_rl._core.errors import first_line
from offline_rl._importer.cells import as_numpy, text_of
from offline_rl._importer.readers.table import Chunk, Table, rows_per_chunk
from offline_rl._sources import arrow
from offline_rl._store.source import BadData

_TEXT_TYPES = (pa.string(), pa.large_string(), pa.string_view())
_NOT_FOR_ARROW = (pa.ArrowException, TypeError, ValueError, OverflowError)


class ArrowTable(Table):
    def __init__(self, schema: Any, row_count: int) -> None:
        self.paths = {"/".join(path): path for path in arrow.leaf_paths(schema)}
        self.names = list(self.paths)
        self.expected_rows = row_count
        self.dated = [
            field.name for field in schema if pa.types.is_timestamp(field.type) or pa.types.is_date(field.type)
        ]
        self.has_lists = any(pa.types.is_nested(field.type) for field in schema)

    @abc.abstractmethod
    def batches(self, size: int, columns: list[str] | None = None) -> Iterable[Any]: ...

    def chunks(self, names: Sequence[str], labels: Collection[str]) -> Iterator[Chunk]:
        start = 0
        for batch in self.batches(rows_per_chunk(8 * len(names)), list({self.paths[name][0] for name in names})):
            columns = {name: from_arrow(arrow.leaf(batch, self.paths[name]), name) for name in names}
            yield Chunk(np.arange(start, start + len(batch)), columns)
            start += len(batch)


class ParquetTable(ArrowTable):
    format = "Parquet"

    def __init__(self, path: Path) -> None:
        self.path = path
        with arrow.parquet_file(path) as file:
            super().__init__(file.schema_arrow, file.metadata.num_rows)

    def batches(self, size: int, columns: list[str] | None = None) -> Iterator[Any]:
        with arrow.parquet_file(self.path) as file:
            for group in range(file.num_row_groups):  # One reader over the whole file would keep what it has read.
                yield from file.iter_batches(size, [group], columns, use_threads=False)


class FrameTable(ArrowTable):
    """A pandas or Polars DataFrame, or an Arrow table."""

    def __init__(self, frame: Any, format: str = "a DataFrame") -> None:
        self.format = format
        columns = _pandas_columns(frame) if hasattr(frame, "reset_index") else frame
        try:
            self.table = pa.table(columns)
        except _NOT_FOR_ARROW as error:
            fix = "Pass a DataFrame, an Arrow table, a mapping of columns, or paths."
            raise BadData(f"it is not a table ({first_line(error)})", fix) from None
        super().__init__(self.table.schema, len(self.table))

    def batches(self, size: int, columns: list[str] | None = None) -> Iterator[Any]:
        return (self.table.slice(start, size) for start in range(0, len(self.table), size))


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
