"""A log's cells as readings on disk: each has a tag, a time and a value, which stays text. `joining.py` makes rows."""

import contextlib
import dataclasses
import fnmatch
import itertools
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offline_rl._core.console import progress
from offline_rl._importer.cells import as_cells, distinct, identity
from offline_rl._importer.columns import FILE_COLUMN, expand, label_columns, time_columns
from offline_rl._importer.options import ImportOptions, split_names
from offline_rl._importer.readers.table import (
    CHUNK_ROWS,
    Chunk,
    Table,
    Tables,
    listed,
    naming_file,
    no_such,
    plain_name,
    require_few_columns,
)
from offline_rl._importer.times import TimeColumn, is_time_of_day, read_times
from offline_rl._store.source import BadData

MOST_LONG_COLUMNS = 16
TAG = (
    "(tag|variable|signal|sensor|point|item|metric|parameter|channel|field|measurement|var)(_?(name|id|path))?|name|key"
)
VALUE = "(var_?)?value|val|reading|value_?num|numeric_value"
_QUALITY = "(data_?|opc_?)?quality(_?code)?|status(_?code)?|validity|data_?integrity"
# A date has two times, with the day first and with the month first, until the whole log has been read.
SCHEMA = pa.schema(
    {"label": "int32", "time 0": "float64", "time 1": "float64", "tag": "int16", "quality": "int16", "value": "string"}
)


class _Sources(NamedTuple):
    """What the columns of one file are to the join."""

    times: list[str]
    labels: list[str]
    values: list[str]
    is_long: bool = False
    tag: str | None = None
    """In a long table with none, the file's name is the tag."""
    quality: str | None = None
    is_pair: bool = False


@dataclasses.dataclass
class Readings:
    """Tags, labels and qualities are numbered in the order in which they come."""

    path: Path
    offsets: list[int] = dataclasses.field(default_factory=list)
    time: TimeColumn = dataclasses.field(default_factory=lambda: TimeColumn("time"))
    label_names: list[str] | None = None
    tags: dict[str, int] = dataclasses.field(default_factory=dict)
    spellings: dict[str, str] = dataclasses.field(default_factory=dict)
    labels: dict[Any, int] = dataclasses.field(default_factory=dict)
    qualities: dict[str, int] = dataclasses.field(default_factory=lambda: {"": 0})
    decimal: str = ""
    unused: dict[str, None] = dataclasses.field(default_factory=dict)

    @classmethod
    def gather(cls, tables: Tables, options: ImportOptions, path: Path) -> "Readings":
        readings = cls(path)
        count = 0
        with progress("joining", 0, "readings") as report:
            for number, name in enumerate(tables.names):
                with naming_file(tables.names, number):
                    table = next(tables.others) if number else tables.first
                    parts = (readings._read(table, sources, name, options) for sources in _sources_of(table, options))
                    for batch in itertools.chain.from_iterable(parts):
                        readings.add(batch)
                        count += len(batch)
                        report(count)
        if not count:
            raise BadData("it has no rows")
        if readings.time.kind == "time of day":
            raise BadData("its times have no dates, so they cannot be joined", "Name the date too, in --time.")
        return readings

    def add(self, batch: Any) -> int:
        """Returns the batch's number."""
        with self.path.open("ab") as file:
            self.offsets.append(file.tell())
            file.write(batch.serialize())
        return len(self.offsets) - 1

    def batch(self, number: int) -> Any:
        """The file is mapped anew for each, so that memory stays flat."""
        with pa.memory_map(str(self.path)) as file:
            file.seek(self.offsets[number])
            return pa.ipc.read_record_batch(pa.ipc.read_message(file), SCHEMA)

    def _read(self, table: Table, sources: _Sources, file_name: str, options: ImportOptions) -> Iterator[Any]:
        if self.label_names not in (None, sources.labels):
            raise BadData("it has not the label columns of the other files", "Give each file the same ones.")
        self.label_names = sources.labels
        texts = [*sources.times, *sources.labels, *filter(None, [sources.tag, sources.quality])]
        names = [name for name in (*texts, *sources.values) if name in table.names]
        if sources.is_long:
            self.unused |= dict.fromkeys(name for name in table.names if name not in names)
        for logged in table.chunks(names, texts):
            chunk = _only_readings(logged, sources)
            count = len(chunk.rows)
            if not count:
                continue
            if not table.typed and len({self.decimal, chunk.decimal} - {""}) > 1:
                raise BadData("it has another decimal mark than the files before it", "Use one mark throughout.")
            self.decimal = chunk.decimal or self.decimal
            cells = {name: as_cells(values, name, options.encoding) for name, values in chunk.columns.items()}
            if FILE_COLUMN in sources.labels:
                cells.setdefault(FILE_COLUMN, pa.repeat(file_name, count))
            times = self._times(table, chunk, sources.times, cells, options)
            labels = self._label_numbers([cells[name] for name in sources.labels], count)
            qualities = _numbered(cells[sources.quality], self.qualities) if sources.quality else np.zeros(count, "i2")
            for name in sources.values:
                own_tag = Path(file_name).stem if sources.is_long else name
                tag = cells[sources.tag] if sources.tag else pa.array([own_tag])
                tags = np.broadcast_to(_numbered(tag, self.tags, self._first_spelling), count)
                values = _as_text(cells[name], name)
                batch = pa.record_batch([*map(from_numpy, (labels, *times.T, tags, qualities)), values], schema=SCHEMA)
                # In a wide table, an empty cell is no reading.
                yield batch if sources.is_long else batch.filter(pc.not_equal(values, ""))

    def _first_spelling(self, tag: str) -> str:
        """Letter case and spacing do not tell tags apart, save those as short as `T` and `t`."""
        return self.spellings.setdefault(identity(tag), tag) if len(tag) > 2 else tag

    def _times(self, table: Table, chunk: Chunk, names: list[str], cells: Any, options: ImportOptions) -> np.ndarray:
        parts = [cells[name] for name in names]
        if len(parts) == 2 and not is_time_of_day(parts[1]):
            parts = parts[1:]
        column = dataclasses.replace(self.time, name=names[-1])
        never_blank = np.zeros(len(chunk.rows), bool)
        times, self.time = read_times(
            column, parts, options.time_format, never_blank, lambda index: f"{table.row_word} {chunk.rows[index]}"
        )
        return times

    def _label_numbers(self, columns: list[Any], count: int) -> np.ndarray:
        if not columns:
            return np.zeros(count, np.int32)
        spellings, positions = zip(*map(distinct, columns), strict=True)
        _, firsts, rows = np.unique(np.ravel_multi_index(positions, list(map(len, spellings))), True, True)
        labels = [tuple(texts[at[row]] for texts, at in zip(spellings, positions, strict=True)) for row in firsts]
        return np.array([self.labels.setdefault(label, len(self.labels)) for label in labels], np.int32)[rows]


def column_like(table: Table, pattern: str, given: str | None = None) -> str | None:
    if given in table.names:
        return given
    if given:
        pattern = re.escape(plain_name(given))
    matches = [name for name in table.names if re.fullmatch(pattern, plain_name(name))]
    if given and not matches:
        raise no_such("column", given, table.names)
    return min(matches, key=lambda name: plain_name(name).endswith("id"), default=None)  # A name tells more.


def timed_pairs(table: Table) -> list[tuple[str, str]]:
    """Each signal's time and its value, if the columns are `temp time`, `temp`, `valve time`, `valve` and so on."""
    times = table.names[::2]
    values = table.names[1::2]
    is_paired = len(times) == len(values) > 1 and set(table.dated) == set(times)
    return list(zip(times, values, strict=True)) if is_paired else []


def column_of_tags(table: Table, options: ImportOptions) -> str | None:
    """The column whose first rows hold a name that the flags ask for, and that no column has."""
    given = (*split_names(options.observation), *split_names(options.action))
    wanted = [name for name in given if any(map(str.isalpha, name)) and not expand(name, table.names)]
    if not wanted or len(table.names) > MOST_LONG_COLUMNS:
        return None
    with contextlib.suppress(BadData, StopIteration):
        for name, cells in next(table.chunks(table.names, table.names)).columns.items():
            words = [] if isinstance(cells, np.ndarray) else distinct(cells[:CHUNK_ROWS])[0]
            if any(fnmatch.filter(words, pattern) for pattern in wanted):
                return name
    return None


def _only_readings(chunk: Chunk, sources: _Sources) -> Chunk:
    """A signal with fewer readings than its neighbours ends in blank rows, and WinCC logs its own state as `$RT_`."""
    times = chunk.columns[sources.times[0]]
    if sources.is_pair:
        is_kept = pc.not_equal(_as_text(times, sources.times[0]), "")
    elif sources.tag == "VarName":
        is_kept = pc.invert(pc.starts_with(_as_text(chunk.columns[sources.tag], sources.tag), "$RT_"))
    else:
        return chunk
    kept = np.flatnonzero(is_kept)
    return Chunk(chunk.rows[kept], {name: cells.take(kept) for name, cells in chunk.columns.items()}, chunk.decimal)


def _sources_of(table: Table, options: ImportOptions) -> list[_Sources]:
    if timed_pairs(table) and not options.time:
        return [_Sources([time], [], [value], is_pair=True) for time, value in timed_pairs(table)]
    times = time_columns(table, options)
    if not times:
        raise BadData(f"none of its columns ({listed(table.names)}) is clearly the time", "Name it with --time.")
    labels = label_columns(table, options)
    others = [name for name in table.names if name not in (*times, *labels, table.label)]
    given_tag = options.tag or column_of_tags(table, options)
    tag = column_like(table, TAG, given_tag)
    quality = column_like(table, _QUALITY)
    remaining = [name for name in others if name not in (tag, quality)]
    value = column_like(table, VALUE, options.value) or (remaining[0] if given_tag and len(remaining) == 1 else None)
    if given_tag and not value:
        raise BadData(f"none of its columns ({listed(table.names)}) is clearly the value", "Name it with --value.")
    if value and (tag or options.value or set(others) <= {value, quality}):
        return [_Sources(times, labels, [value], True, tag, quality)]
    return [_Sources(times, labels, others)]


def _numbered(cells: Any, numbers: dict[str, int], respell: Callable[[str], str] = str) -> np.ndarray:
    texts, positions = distinct(cells)
    known = [numbers.setdefault(respell(text), len(numbers)) for text in texts]
    require_few_columns(len(numbers))
    return np.array(known, np.int16)[positions]


def _as_text(cells: Any, name: str) -> Any:
    if not isinstance(cells, np.ndarray):
        return cells.fill_null("") if cells.null_count else cells
    if cells.size != len(cells):
        raise BadData(f"{name!r} has several values a row, and cannot be joined", "Give each a column of its own.")
    return pa.array(cells.ravel(), from_pandas=True).cast(pa.string()).fill_null("")


def from_numpy(values: np.ndarray) -> Any:
    """`pa.array` would import pandas, which can take a second."""
    content = pa.py_buffer(np.ascontiguousarray(values))
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [None, content])
