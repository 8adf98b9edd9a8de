"""Reading Arrow and Parquet files into NumPy."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.ipc
import pyarrow.parquet

from offline_rl._core.errors import first_line
from offline_rl._store.source import BadData


@contextlib.contextmanager
def _faults_named(path: Path) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        raise BadData(f"{path.parent.name}/{path.name} is damaged or cut short ({first_line(error)})") from None


@contextlib.contextmanager
def parquet_file(path: Path) -> Iterator[Any]:
    with _faults_named(path), pa.parquet.ParquetFile(path, buffer_size=2**16, pre_buffer=False) as file:
        yield file


def read_whole(path: Path) -> Any:
    if path.suffix == ".parquet":
        with parquet_file(path) as file:
            return file.read()
    with _faults_named(path), pa.OSFile(str(path)) as file:
        open_reader = pa.ipc.open_file if file.read_at(6, 0) == b"ARROW1" else pa.ipc.open_stream
        file.seek(0)
        table = open_reader(file).read_all()
        table.validate(full=True)
        return table


def leaf_paths(fields: Any) -> Iterator[tuple[str, ...]]:
    for field in fields:
        if pa.types.is_struct(field.type):
            yield from ((field.name, *path) for path in leaf_paths(field.type))
        else:
            yield (field.name,)


def leaf(table: Any, path: Sequence[str]) -> Any:
    try:
        column = table.column(path[0])
        column = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
        for name in path[1:]:
            column = column.field(name)
    except (KeyError, AttributeError):
        raise BadData(f"it has no {'/'.join(path)!r}") from None
    return column


def to_numpy(column: Any, name: str) -> np.ndarray:
    """Lists become dimensions, and a missing number becomes NaN."""
    shape = [len(column)]
    while hasattr(column, "value_lengths"):
        lengths = column.value_lengths().unique().to_pylist()
        if len(lengths) != 1 or lengths[0] is None:
            raise BadData(f"{name!r} holds lists of different lengths")
        shape.append(lengths[0])
        column = column.flatten()
    if pa.types.is_decimal(column.type) or (pa.types.is_boolean(column.type) and column.null_count):
        column = column.cast(pa.float64())
    return column.to_numpy(zero_copy_only=False).reshape(shape)
