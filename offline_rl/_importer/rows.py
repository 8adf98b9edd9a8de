"""A log's rows as fixed-size records in a file, so that little is in memory at once."""

import dataclasses
import functools
import hashlib
import math
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from offline_rl._core.console import progress
from offline_rl._importer.cells import Place, ValueColumn, as_cells, distinct, read_cells
from offline_rl._importer.columns import (
    FILE_COLUMN,
    FLAG_ROLES,
    LABEL_ROLES,
    MASK_ROLES,
    TIME_ROLES,
    Columns,
    Roles,
    columns_of,
)
from offline_rl._importer.formula import Formula
from offline_rl._importer.options import ImportOptions
from offline_rl._importer.readers.table import Chunk, Tables, listed, naming_file, plain_name, rows_per_chunk
from offline_rl._importer.times import TimeColumn, is_time_of_day, read_times
from offline_rl._store.source import BadData, Notes

FILE_SHIFT = 40
"""A record's `row` holds its file's number above this many bits."""
SAMPLE_ROWS = 2**16
SAMPLE_BYTES = 2**24
MOST_NAMED = 5


@dataclasses.dataclass(frozen=True)
class RowFile:
    """A record has the fields `values`, `row`, `episode` (a hash of its label), `batch`, and its times.

    The files of one batch share one numbering of their episodes and steps.
    """

    path: Path
    roles: Roles
    columns: dict[str, ValueColumn]
    formats: dict[str, tuple[str, tuple[int, ...]]]
    """The type and the shape of each column's value in a record."""
    times: dict[str, TimeColumn]
    files: tuple[str, ...]
    row_word: str

    @functools.cached_property
    def dtype(self) -> np.dtype:
        values = [(name, kind, shape) for name, (kind, shape) in self.formats.items()]
        times = [(role, "<f8", (2,)) for role in self.times]
        return np.dtype([("values", values), ("row", "<i8"), ("episode", "<i8"), ("batch", "<i4"), *times])

    def __len__(self) -> int:
        return self.path.stat().st_size // self.dtype.itemsize

    def blocks(self, span: range | None = None) -> Iterator[np.ndarray]:
        size = rows_per_chunk(self.dtype.itemsize)
        span = range(len(self)) if span is None else span
        for start in span[::size]:
            yield np.fromfile(self.path, self.dtype, min(size, span.stop - start), offset=start * self.dtype.itemsize)

    def overlapping_blocks(self) -> Iterator[np.ndarray]:
        """Each block begins with the last row of the one before, so that each pair of neighbours is in one block."""
        size = rows_per_chunk(self.dtype.itemsize)
        for start in range(0, max(len(self) - 1, 1), size):
            yield np.fromfile(self.path, self.dtype, size + 1, offset=start * self.dtype.itemsize)

    def sample(self) -> np.ndarray:
        """The first rows, from which a log's conventions are learned."""
        return np.fromfile(self.path, self.dtype, min(max(SAMPLE_BYTES // self.dtype.itemsize, 32), SAMPLE_ROWS))

    def records(self, positions: Any) -> np.ndarray:
        return np.array(np.memmap(self.path, self.dtype, mode="r")[positions])

    def rewritten(self, name: str, blocks: Iterable[np.ndarray]) -> "RowFile":
        """Other records of the same kind, in a new file beside this one."""
        with self.path.with_name(name).open("wb") as file:
            file.writelines(block.tobytes() for block in blocks)
        return dataclasses.replace(self, path=self.path.with_name(name))

    def without(self, role: str) -> "RowFile":
        return dataclasses.replace(self, roles={other: names for other, names in self.roles.items() if other != role})

    def shape(self, name: str) -> tuple[int, ...]:
        return self.formats[name][1]

    def size(self, *names: str) -> int:
        """How many values a row has in these columns."""
        return sum(math.prod(self.shape(name)) for name in names)

    def values(self, records: np.ndarray, role: str) -> list[np.ndarray]:
        return [records["values"][name] for name in self.roles.get(role, ())]

    def flag(self, records: np.ndarray, role: str, value: int = 1) -> np.ndarray:
        """Where the role's one column holds the value; nowhere if the log has none."""
        return self.values(records, role)[0].ravel() == value if role in self.roles else np.zeros(len(records), bool)

    def place(self, row: Any) -> str:
        file_number, number = divmod(int(row), 1 << FILE_SHIFT)
        place = f"{self.row_word} {number}"
        return place if len(self.files) == 1 else f"{place} of {self.files[file_number]}"


def read_rows(
    tables: Tables, columns: Columns, options: ImportOptions, path: Path, earlier: RowFile | None, notes: Notes
) -> RowFile:
    """Read each table in turn. The rows of an earlier import of the same log come first."""
    times = {role: TimeColumn(columns.roles[role][-1]) for role in TIME_ROLES if role in columns.roles}
    values = _value_columns(columns, options, earlier)
    rows = RowFile(path, columns.roles, values, {}, times, tuple(tables.names), tables.first.row_word)
    if earlier:
        rows = dataclasses.replace(rows, formats=earlier.formats, times=earlier.times, files=earlier.files + rows.files)
        shutil.copyfile(earlier.path, path)
    count = 0
    with progress("reading", tables.first.expected_rows * len(tables.names), "rows") as report:
        for chunk in _chunks(tables, rows, columns, notes):
            before = rows
            records, rows = _read_chunk(before, chunk, columns, options)
            if before.formats and before.formats != rows.formats:  # float64 has followed float32.
                widened = before.rewritten("wider", (block.astype(rows.dtype) for block in before.blocks()))
                widened.path.replace(path)
            with path.open("ab") as file:
                file.write(records.data)
            count += len(records)
            report(count)
    if not count:
        raise BadData("it has no rows")
    return rows


def _chunks(tables: Tables, rows: RowFile, columns: Columns, notes: Notes) -> Iterator[Chunk]:
    """Every table's chunks, with the file's number in each row's."""
    names = columns_of(rows.roles, *(role for role in rows.roles if role not in _flag_formulas(columns)))
    logged = [name for name in names if name != FILE_COLUMN or name in tables.first.names]
    labels = columns_of(rows.roles, *LABEL_ROLES) + [name for name in rows.columns if rows.columns[name].categorical]
    known = set(tables.first.names)
    for index, file_name in enumerate(tables.names):
        file_number = len(rows.files) - len(tables.names) + index
        with naming_file(tables.names, index):
            table = next(tables.others) if index else tables.first
            lacking = sorted(set(logged).difference(table.names))
            if lacking:
                fix = f"Give it those of {tables.names[0]}. To join files of other signals by time, pass --step."
                raise BadData(f"it has no column {lacking[0]!r}", fix)
            if not known.issuperset(table.names):
                notes.add(file_name, f"adds columns that are not read: {listed(sorted(set(table.names) - known))}")
            for numbers, cells, decimal in table.chunks(logged, labels):
                if len(logged) < len(names):
                    cells[FILE_COLUMN] = pa.repeat(file_name, len(numbers))
                if len(numbers):
                    yield Chunk(numbers.astype(np.int64) + (file_number << FILE_SHIFT), cells, decimal)


def _flag_formulas(columns: Columns) -> dict[str, Formula]:
    return {role: formula for role, formula in columns.formulas.items() if role in FLAG_ROLES}


def _value_columns(columns: Columns, options: ImportOptions, earlier: RowFile | None) -> dict[str, ValueColumn]:
    roles = columns.roles
    names = columns_of(roles, *(role for role in roles if role not in LABEL_ROLES))
    worded = {name for formula in columns.formulas.values() for name, _ in formula.words}
    may_be_text = {*roles["observation"], *roles["action"], *worded}
    categorical = {*columns.categorical, *worded, *(roles["action"] if options.action_codes else ())}
    flags = columns_of(roles, *FLAG_ROLES, *MASK_ROLES)

    everywhere = [token for token in options.missing if not token.rpartition("=")[0]]
    missing = {name: [] if name in flags else list(everywhere) for name in names}
    for token in options.missing:
        scope, _, value = token.rpartition("=")
        matches = [name for name in names if scope and plain_name(scope) == plain_name(name)]
        if scope and not matches:
            raise BadData(f"--missing names {scope!r}, which is none of the columns that are read", "Check it.")
        for name in matches:
            missing[name].append(value)
    if earlier:
        return {name: dataclasses.replace(earlier.columns[name], missing=tuple(missing[name])) for name in names}
    return {name: ValueColumn(tuple(missing[name]), name in may_be_text, name in categorical) for name in names}


def _read_chunk(rows: RowFile, chunk: Chunk, columns: Columns, options: ImportOptions) -> tuple[np.ndarray, RowFile]:
    """The chunk's records, and what is known of the log after them."""
    cells = {name: as_cells(values, name, options.encoding) for name, values in chunk.columns.items()}

    def place(index: int) -> str:
        return rows.place(chunk.rows[index])

    known = dict(rows.columns)
    observation_of = dict(zip(rows.roles.get("next_observation", ()), rows.roles["observation"], strict=False))
    values = {}
    for name in filter(cells.__contains__, known):
        shared = observation_of.get(name, name)
        values[name], known[shared] = read_cells(known[shared], name, cells[name], chunk.decimal, place)
        values[name] = _in_format(name, values[name], rows, place)
    known |= {name: known[shared] for name, shared in observation_of.items()}
    for formula in _flag_formulas(columns).values():
        flags = formula.evaluate(lambda name, _, convert: known[name].logged(values[name], convert), len(chunk.rows))
        values[formula.text] = flags.astype(np.float32)
    formats = {name: (array.dtype.str, array.shape[1:]) for name, array in values.items()}
    rows = dataclasses.replace(rows, columns=known, formats=formats)

    # An episode's last row may hold an observation alone.
    may_be_blank = all_missing([values[name] for name in rows.roles["action"]])
    _check_flags(rows, values, may_be_blank, columns, place)
    records = np.zeros(len(chunk.rows), rows.dtype)
    for name, array in values.items():
        records["values"][name] = array
    records["row"] = chunk.rows
    records["episode"] = _label_hashes(rows.roles.get("episode", ()), cells, place)
    for role in TIME_ROLES:
        if role in rows.roles:
            try:
                records[role], rows = _read_time(rows, role, cells, options, may_be_blank, place)
            except BadData:
                if role == "time" and not columns.time_is_guess:
                    raise
                rows = rows.without(role)
    return records, rows


def _in_format(name: str, values: np.ndarray, rows: RowFile, place: Place) -> np.ndarray:
    """The values as the first chunk's were: pictures and infos as they come, and all else as floats."""
    is_picture = values.dtype in (np.uint8, np.bool_) and values.ndim > 2
    is_info = name in rows.roles.get("info", ()) and name not in columns_of(
        rows.roles, "observation", "action", "reward"
    )
    if not is_picture and not is_info:
        values = values.astype(np.float32 if np.can_cast(values.dtype, np.float32) else np.float64, copy=False)
    if not rows.formats:
        return values
    kind, shape = rows.formats[name]
    if values.ndim == 1 and np.isnan(values).all():
        values = np.full((len(values), *shape), np.nan)
    if values.shape[1:] != shape:
        raise BadData(f"{name!r} changes shape near {place(0)}")
    if np.dtype(kind).kind != "f" and not np.can_cast(values.dtype, kind):
        raise BadData(f"{name!r} changes from {np.dtype(kind)} to {values.dtype} values near {place(0)}")
    return values.astype(np.promote_types(values.dtype, kind), copy=False)


def _check_flags(
    rows: RowFile, values: Mapping[str, np.ndarray], may_be_blank: np.ndarray, columns: Columns, place: Place
) -> None:
    for name in columns_of(rows.roles, *FLAG_ROLES, *MASK_ROLES):
        flags = np.ceil(values[name]) if name in rows.roles.get("continues", ()) else values[name]  # A discount.
        is_blank = np.isnan(flags) & per_row(may_be_blank, flags)
        wrong = name_cells(name, flags, (flags != 0) & (flags != 1) & ~is_blank, place)
        if wrong:
            raise BadData(f"{wrong[0]}, and a flag is 0, 1, true or false")
    for role in (*FLAG_ROLES, "reward"):
        if role in rows.roles and role not in columns.formulas:
            _single(rows.roles[role][0], values[rows.roles[role][0]], role)


def _label_hashes(names: Sequence[str], cells: Mapping[str, Any], place: Place) -> np.ndarray:
    hashes = np.zeros(1, np.int64)
    for name in names:
        labels, positions = distinct(_single(name, cells[name], "episode"))
        if "" in labels:
            row = place(int((positions == labels.index("")).argmax()))
            raise BadData(f"{row}, column {name!r} names no episode", "Fill it in, or remove the row if it is no step.")
        # The hashes outlive this process, and a later export may write 7 as 7.0.
        digests = (hashlib.blake2s(label.removesuffix(".0").encode(), digest_size=8).digest() for label in labels)
        hashes = hashes * 1_000_003 + np.frombuffer(b"".join(digests), "<i8")[positions]
    return hashes


def _read_time(
    rows: RowFile, role: str, cells: Mapping[str, Any], options: ImportOptions, may_be_blank: np.ndarray, place: Place
) -> tuple[np.ndarray, RowFile]:
    names = rows.roles[role]
    if len(names) == 2 and " and " not in rows.times[role].name and not is_time_of_day(cells[names[1]]):
        if options.time:
            raise BadData(f"{names[1]!r} is no time of day", "Give --time one column, or a date and a time of day.")
        names = names[1:]
    column = dataclasses.replace(rows.times[role], name=" and ".join(names))
    parts = [_single(name, cells[name], role) for name in names]
    times, column = read_times(column, parts, options.time_format if role == "time" else None, may_be_blank, place)
    return times, dataclasses.replace(rows, roles=rows.roles | {role: names}, times=rows.times | {role: column})


def _single(name: str, cells: Any, role: str) -> Any:
    if not isinstance(cells, np.ndarray):
        return cells
    if cells.size != len(cells):
        fix = "Name another column. If its arrays hold several series, say which axis is the time, as in --time-axis 0."
        raise BadData(f"{name!r} has {cells.size // len(cells)} values a row, and the {role} is one", fix)
    return cells.ravel()


def name_cells(name: str, values: np.ndarray, where: np.ndarray, place: Place) -> list[str]:
    """Where the first few marked cells are, and what they hold."""
    cells = []
    for row, *element in np.argwhere(where)[:MOST_NAMED].tolist():
        value = values[row, *element]
        content = "is empty or NaN" if np.isnan(value) else f"holds {value}"
        cells.append(f"{place(row)}, column {name!r}{element or ''} {content}")
    return cells


def all_missing(arrays: Sequence[np.ndarray]) -> np.ndarray:
    return np.logical_and.reduce([np.isnan(array).reshape(len(array), -1).all(axis=1) for array in arrays])


def per_row(marks: np.ndarray, like: np.ndarray) -> np.ndarray:
    """One mark for each row, shaped to broadcast over the values of `like`."""
    return marks.reshape(-1, *[1] * (like.ndim - 1))


def as_matrix(arrays: Sequence[np.ndarray], row_count: int) -> np.ndarray:
    return np.hstack([np.empty((row_count, 0)), *(array.reshape(row_count, -1) for array in arrays)])


def rows_differ(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Whether each row differs by more than rounding. A missing value differs from nothing."""
    if first.dtype.kind != "f":
        differs = first != second
    else:
        with np.errstate(invalid="ignore"):
            differs = abs(first - second) > np.minimum(1e-6 * (1 + abs(first)), 1e-4)
    return differs.any(axis=tuple(range(1, differs.ndim)))
