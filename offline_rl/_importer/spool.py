"""A log's rows as fixed-size records in a scratch file, so that little is in memory at once."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from offline_rl._core.console import progress
from offline_rl._importer.cells import CellReader, Place, as_code, cells_of, distinct
from offline_rl._importer.mapping import FLAG_ROLES, Columns
from offline_rl._importer.options import Options
from offline_rl._importer.readers.table import Table, plain_name, rows_per_chunk
from offline_rl._importer.tally import Tally, named_cells
from offline_rl._importer.times import TimeReader, is_time_of_day
from offline_rl._store.source import BadData

TIME_ROLES = ("time", "clock")
MASK_ROLES = ("action_mask", "next_action_mask")
_LABEL_ROLES = ("episode", *TIME_ROLES)
_MOST_TALLIED_ACTIONS = 256


class Spool:
    """A record has a field for each column of values; `row`; `episode`, a hash of its label; and its times."""

    def __init__(self, table: Table, columns: Columns, options: Options, path: Path) -> None:
        self.table, self.columns, self.roles, self.path = table, columns, columns.roles, path
        names = dict.fromkeys(n for role, names in self.roles.items() if role not in _LABEL_ROLES for n in names)
        self.fields = {name: f"c{index}" for index, name in enumerate(names)}
        self.dtype = np.dtype([])
        self.rows = 0
        self.times = {
            role: TimeReader(" and ".join(self.roles[role]), options.time_format if role == "time" else None)
            for role in TIME_ROLES
            if role in self.roles
        }
        self.tallies: dict[str, Tally] = {}
        self.readers = self._readers(options)
        self._named_time = options.time is not None
        self._actions = set(self.roles["action"])
        self._flags = {name for role in (*FLAG_ROLES, *MASK_ROLES) for name in self.roles.get(role, ())}
        self._measured = {*self.roles["observation"], *self._actions, *self.roles.get("reward", ())}
        self._infos = set(self.roles.get("info", ())) - self._measured
        self._fill()

    def blocks(self) -> Iterator[np.ndarray]:
        with self.path.open("rb") as file:
            while len(block := np.fromfile(file, self.dtype, rows_per_chunk(self.dtype.itemsize))):
                yield block

    def values(self, records: np.ndarray, role: str) -> list[np.ndarray]:
        return [records[self.fields[name]] for name in self.roles.get(role, ())]

    def flag(self, records: np.ndarray, role: str, value: int = 1) -> np.ndarray:
        """Where the role's one column holds the value; nowhere if the log has none."""
        return self.values(records, role)[0].ravel() == value if role in self.roles else np.zeros(len(records), bool)

    def lacks_action(self, records: np.ndarray) -> np.ndarray:
        return _all_missing(self.values(records, "action"))

    def place(self, row: Any) -> str:
        return self.table.place(int(row))

    def sort(self, bucket: Callable[[np.ndarray], np.ndarray], keys: Callable[[np.ndarray], list[np.ndarray]]) -> None:
        """A stable sort in two passes: into numbered buckets that each fit in memory, then within each by `keys`."""
        counts = np.zeros(0, np.int64)
        for block in self.blocks():
            found = np.bincount(bucket(block), minlength=len(counts))
            counts = found + np.pad(counts, (0, len(found) - len(counts)))
        ordered, places = self.path.with_suffix(".ordered"), (counts.cumsum() - counts) * self.dtype.itemsize
        with ordered.open("w+b") as file:
            for block in self.blocks():
                numbers = bucket(block)
                order = numbers.argsort(kind="stable")
                present, starts = np.unique(numbers[order], return_index=True)
                for number, part in zip(present, np.split(block[order], starts[1:]), strict=True):
                    file.seek(places[number])
                    places[number] += file.write(part.tobytes())
            for count, end in zip(counts, places, strict=True):
                file.seek(start := end - count * self.dtype.itemsize)
                records = np.frombuffer(file.read(end - start), self.dtype)
                file.seek(start)
                file.write(records[np.lexsort(keys(records)[::-1])].tobytes())
        ordered.replace(self.path)

    def _readers(self, options: Options) -> dict[str, CellReader]:
        worded = {name for formula in self.columns.formulas.values() for name in formula.text_columns}
        may_be_text = {*self.roles["observation"], *self.roles["action"], *worded}
        declared = {*self.columns.categorical, *worded, *(self.roles["action"] if options.action_codes else ())}
        own: dict[str, list[str]] = {name: [] for name in self.fields}
        everywhere = []
        for token in options.missing:
            column, is_scoped, value = token.rpartition("=")
            matches = [name for name in own if column == name or plain_name(column) == plain_name(name)]
            if is_scoped and column and not matches:
                raise BadData(f"--missing names {column!r}, which is none of the columns that are read", "Check it.")
            for name in matches if column else ():
                own[name].append(value)
            everywhere += [] if column else [token]
        flags = {name for role in (*FLAG_ROLES, *MASK_ROLES) for name in self.roles.get(role, ())}
        readers = {
            name: CellReader([*(() if name in flags else everywhere), *tokens], name in may_be_text, name in declared)
            for name, tokens in own.items()
        }
        following = zip(self.roles.get("next_observation", ()), self.roles["observation"], strict=False)
        return readers | {later: readers[now] for later, now in following}

    def _fill(self) -> None:
        labels = [name for role in _LABEL_ROLES for name in self.roles.get(role, ())]
        names = list(dict.fromkeys([*self.fields, *labels]))
        text = [*labels, *(name for name, reader in self.readers.items() if reader.categorical)]
        with self.path.open("wb") as file, progress("reading", self.table.expected_rows, "rows") as report:
            for rows, columns in self.table.chunks(names, text):
                if len(rows):
                    file.write(self._records(rows, {name: cells_of(columns[name], name) for name in names}).data)
                    self.rows += len(rows)
                    report(self.rows)
        if not self.rows:
            raise BadData("it has no rows")

    def _records(self, rows: np.ndarray, cells: dict[str, Any]) -> np.ndarray:
        def place(at: int) -> str:
            return self.place(rows[at])

        values = {name: self._values(name, cells[name], place) for name in self.fields}
        # An episode's last row may hold an observation alone.
        may_be_blank = _all_missing([values[name] for name in self._actions])
        for name in self._flags:
            blank = np.isnan(values[name]) & may_be_blank.reshape(-1, *[1] * (values[name].ndim - 1))
            if (wrong := (values[name] != 0) & (values[name] != 1) & ~blank).any():
                raise BadData(f"{named_cells(name, values[name], wrong, place)[0]}, and a flag is 0, 1, true or false")
        parts = {self.fields[name]: array for name, array in values.items()}
        parts |= {"row": rows.astype(np.int64), "episode": self._labels(cells, len(rows), place)}
        for role in list(self.times):
            parts[role] = self._times(role, cells, may_be_blank, place)
        if not self.rows:
            self.dtype = np.dtype([(field, array.dtype, array.shape[1:]) for field, array in parts.items()])
            self._require_single_values()
        records = np.empty(len(rows), self.dtype)
        for field, array in parts.items():
            records[field] = array
        return records

    def _values(self, name: str, cells: Any, place: Place) -> np.ndarray:
        reader = self.readers[name]
        values = reader.read(name, cells, self.table.decimal, place)
        is_picture = values.dtype in (np.uint8, np.bool_) and values.ndim > 2
        if not is_picture and name not in self._infos:
            is_narrow = np.can_cast(values.dtype, np.float32) and self.table.file_count == 1
            values = values.astype(np.float32 if is_narrow else np.float64, copy=False)
        if self.rows:
            known = self.dtype[self.fields[name]]
            if values.ndim == 1 and np.isnan(values).all():
                values = np.full((len(values), *known.shape), np.nan)
            if values.shape[1:] != known.shape:
                raise BadData(f"{name!r} changes shape near {place(0)}")
            if known.base.kind != "f" and not np.can_cast(values.dtype, known.base):
                raise BadData(f"{name!r} changes from {known.base} to {values.dtype} values near {place(0)}")
        if name in self._measured and not is_picture and not reader.is_text and values.size:
            if name not in self.tallies:
                size = math.prod(values.shape[1:])
                self.tallies[name] = Tally(size, counts_values=name in self._actions and size <= _MOST_TALLIED_ACTIONS)
            self.tallies[name].add(name, values, place)
        return values

    def _require_single_values(self) -> None:
        for role in (*FLAG_ROLES, "reward"):
            for name in () if role in self.columns.formulas else self.roles.get(role, ()):
                if (size := math.prod(self.dtype[self.fields[name]].shape)) != 1:
                    raise BadData(f"{name!r} has {size} values a row, and the {role} is one")

    def _labels(self, cells: dict[str, Any], count: int, place: Place) -> np.ndarray:
        hashes = np.zeros(count, np.int64)
        for name in self.roles.get("episode", ()):
            labels, positions = distinct(_single(name, cells[name], "episode"))
            if (blank := np.array([label in ("", None) or label != label for label in labels])[positions]).any():
                raise BadData(
                    f"{place(int(blank.argmax()))}, column {name!r} names no episode",
                    "Fill it in, or remove the row if it is no step.",
                )
            found = [hash(str(as_code(label) if isinstance(label, float) else label)) for label in labels]
            hashes = hashes * 1_000_003 + np.array(found)[positions]
        return hashes

    def _times(self, role: str, cells: dict[str, Any], may_be_blank: np.ndarray, place: Place) -> np.ndarray:
        names = self.roles[role]
        if len(names) == 2 and not self.rows and not is_time_of_day(cells[names[1]]):
            if self._named_time:
                raise BadData(f"{names[1]!r} is no time of day", "Give --time one column, or a date and a time of day.")
            self.times[role].name = names[1]
            del names[0]
        try:
            return self.times[role].read([_single(name, cells[name], role) for name in names], may_be_blank, place)
        except BadData:
            if role == "time" and not self.columns.time_is_guess:
                raise
            self.forget(role)
            return np.zeros((len(may_be_blank), 2))

    def forget(self, role: str) -> None:
        """Stop using a column that turned out to be no time."""
        del self.times[role], self.roles[role]


def end_to_end(blocks: Sequence[np.ndarray]) -> np.ndarray:
    """Blocks of records as one. NumPy copies plain bytes several times as fast as it copies field by field."""
    return np.concatenate([block.view(np.uint8) for block in blocks]).view(blocks[0].dtype)


def _single(name: str, cells: Any, role: str) -> Any:
    if not isinstance(cells, np.ndarray):
        return cells
    if cells.size != len(cells):
        raise BadData(f"{name!r} has {cells.size // len(cells)} values a row, and the {role} is one")
    return cells.ravel()


def _all_missing(arrays: Sequence[np.ndarray]) -> np.ndarray:
    return functools.reduce(np.logical_and, (np.isnan(a).reshape(len(a), -1).all(axis=1) for a in arrays))
