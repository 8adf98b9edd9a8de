"""Files of records: JSON, SQLite, and lists in memory. A record is one step, or holds many."""

import collections
import contextlib
import functools
import itertools
import json
import re
import sqlite3
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from offline_rl._core.errors import first_line
from offline_rl._importer.columns import NameRoles
from offline_rl._importer.options import ImportOptions
from offline_rl._importer.readers.arrays import MAX_DEPTH, ArrayTable, Unreadable, flattened
from offline_rl._importer.readers.csv import BLANK, lines_of, open_text
from offline_rl._importer.readers.frames import ArrowTable, from_arrow, to_arrow
from offline_rl._importer.readers.grouping import SCALAR_ROLES, Grouper, Grouping, Part, length
from offline_rl._importer.readers.table import (
    Chunk,
    Table,
    listed,
    looks_like_date,
    no_such,
    require_few_columns,
    rows_per_chunk,
)
from offline_rl._store.source import BadData, Notes

MAX_JSON_CHARACTERS = 2**27
_COMMENT = ("#", "//", "```")

Records = Callable[[], Iterable[tuple[int, Any]]]
"""Reads them from the start, each with its line or its number."""


class StepsTable(Table):
    """A record for each step."""

    def __init__(self, format: str, row_word: str, records: Records) -> None:
        self.format = format
        self.row_word = row_word
        self.records = records
        # Any record may bring a new key.
        names: dict[str, None] = {}
        self._row_characters = 1
        for _, row in self._rows():
            if not names:
                self.dated = [name for name, value in row.items() if looks_like_date(value)]
            if not row.keys() <= names.keys():
                names |= dict.fromkeys(row)
                require_few_columns(len(names))
                self._row_characters = max(self._row_characters, len(str(row)))
            self.expected_rows += 1
        # A null in place of an object is no column of its own.
        parents = {name.rpartition("/")[0] for name in names}
        self.names = [name for name in names if name not in parents]

    def chunks(self, names: Sequence[str], labels: Collection[str]) -> Iterator[Chunk]:
        rows = self._rows()
        while block := list(itertools.islice(rows, rows_per_chunk(6 * self._row_characters))):
            columns = {name: from_arrow(to_arrow([row.get(name) for _, row in block]), name) for name in names}
            yield Chunk(np.array([line for line, _ in block]), columns)

    def _rows(self) -> Iterator[tuple[int, dict[str, Any]]]:
        for number, value in self.records():
            if not isinstance(value, dict):
                fix = "Write one object for each step; or name a list's values in turn with --columns."
                raise BadData(f"{self.row_word} {number} is not a JSON object", fix)
            yield number, flattened(value) if dict in map(type, value.values()) else value


def records_table(format: str, row_word: str, records: Records, options: ImportOptions) -> Table:
    return _episodes_table(format, row_word, records, options) or StepsTable(format, row_word, records)


def by_its_rows(table: ArrowTable, options: ImportOptions) -> Table:
    """The table itself, unless each of its rows holds many steps."""

    def records() -> Iterator[tuple[int, Any]]:
        return enumerate(row for batch in table.batches(8) for row in batch.to_pylist())

    return (table.has_lists and _episodes_table(table.format, "row", records, options)) or table


def _episodes_table(format: str, row_word: str, records: Records, options: ImportOptions) -> Table | None:
    roles = NameRoles(options)
    first = [record for _, record in itertools.islice(records(), 8)]
    if not any(_holds_steps(record, roles) for record in first):
        return None
    notes = Notes()
    grouper = Grouper(roles, options.time_axis, notes)
    inner = grouper.group(_as_arrays(first[0], roles))

    def parts() -> Iterator[Part]:
        offset = 0
        for _, record in records():
            number = 0
            for number, arrays in grouper.group(_as_arrays(record, roles)).parts():
                yield offset + number, arrays
            offset += number + 1

    # RLlib's lines are batches, which an episode may span.
    has_labels = any(roles.of(name) == "episode" and length(part[name]) for _, part in inner.parts() for name in part)
    words = inner.words or f"a set of arrays for each {row_word}" * (len(first) > 1 and not has_labels)
    return ArrayTable(format, Grouping(parts, words, inner.episodic), roles, notes)


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim > 0)


def _holds_steps(record: Any, roles: NameRoles, depth: int = MAX_DEPTH) -> bool:
    if not depth:
        return False
    if not isinstance(record, Mapping):
        is_objects = _is_list(record) and len(record) and isinstance(record[0], Mapping)
        has_action = is_objects and any(roles.within(name) == "action" for name in flattened(record[0]))
        return bool(has_action or (_is_list(record) and len(record) and _holds_steps(record[0], roles, depth - 1)))
    values = collections.defaultdict(list)
    for name, value in flattened(record).items():
        values[roles.within(name)].append(value)
    if not values["action"]:
        return any(_holds_steps(value, roles, depth - 1) for value in flattened(record).values())
    steps = len(values["action"][0]) if _is_list(values["action"][0]) else 0
    observed = [value for value in values["observation"] if not isinstance(value, str)]
    if steps < 2 or not all(_is_list(value) and len(value) - steps in (0, 1) for value in observed):
        return False
    if any(_is_list(value) and len(value) == steps for role in SCALAR_ROLES for value in values[role]):
        return True
    is_matrix = bool(observed) and all(_is_list(value[0]) or isinstance(value[0], Mapping) for value in observed)
    return is_matrix and not (values["reward"] or values["time"])


def _as_arrays(value: Any, roles: NameRoles, name: str = "", depth: int = MAX_DEPTH) -> dict[str, Any]:
    """Objects become groups. A list of steps becomes columns, and a list of episodes becomes numbered groups."""
    if not depth:
        raise BadData(f"its objects are over the limit of {MAX_DEPTH} levels")
    first = value[0] if _is_list(value) and len(value) else None
    if _holds_steps(first, roles):
        value = dict(enumerate(value))
    elif isinstance(first, Mapping) and all(isinstance(item, Mapping) for item in value):
        keys = dict.fromkeys(key for item in value for key in item)
        value = {key: [item.get(key) for item in value] for key in keys}
    elif isinstance(value, Mapping):
        value = _by_episode(value, roles)
    if isinstance(value, Mapping):
        members = (_as_arrays(item, roles, f"{name}/{key}".lstrip("/"), depth - 1) for key, item in value.items())
        return {path: array for member in members for path, array in member.items()}
    if isinstance(value, np.ndarray) or not _is_list(value):
        return {} if value is None else {name: np.asarray(value)}
    try:
        return {name: np.asarray(from_arrow(to_arrow(value), name))}
    except BadData as fault:
        return {name: Unreadable(fault)}


def _by_episode(columns: Mapping[Any, Any], roles: NameRoles) -> Mapping[Any, Any]:
    """Columns that hold a list for each episode, of differing lengths, become a group for each episode."""
    lists = {key: value for key, value in columns.items() if _is_list(value) and len(value)}
    actions: Any = next((lists[key] for key in lists if roles.of(str(key)) == "action"), [])
    if not all(map(_is_list, actions)) or len(set(map(len, actions))) < 2:
        return columns
    keys = [key for key in lists if len(lists[key]) == len(actions)]
    return {number: {key: lists[key][number] for key in keys} for number in range(len(actions))}


def sqlite_table(path: Path, options: ImportOptions, stack: contextlib.ExitStack) -> Table:
    """Only tables are read: a view would run the file's own SQL."""
    database = stack.enter_context(contextlib.closing(sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro", uri=True)))
    database.row_factory = sqlite3.Row

    def query(sql: str) -> Iterator[tuple[int, dict[str, Any]]]:
        try:
            yield from enumerate(map(dict, database.execute(sql)), 1)
        except sqlite3.Error as error:
            raise BadData(f"it is an SQLite database that cannot be read ({first_line(error)})") from None

    listing = query("SELECT name FROM sqlite_master WHERE type = 'table' AND rootpage AND name NOT LIKE 'sqlite_%'")
    names = [row["name"] for _, row in listing]
    if {"messages", "topics"} <= set(names):
        raise BadData("it is a ROS 2 bag", "Export its topics as CSV files, and join those with --step.")
    matches = [name for name in names if name.lower() == (options.sheet or name).lower()]
    if options.sheet and not matches:
        raise no_such("table", options.sheet, names)
    if len(matches) != 1:
        raise BadData(f"it is an SQLite database with the tables {listed(names) or '(none)'}", "Name one with --sheet.")
    quoted = matches[0].replace('"', '""')
    rows = functools.partial(query, f'SELECT * FROM "{quoted}" NOT INDEXED')  # An index would change the order.
    table = StepsTable(f"the table {matches[0]!r} of an SQLite database", "row", rows)
    table.obeys = ("sheet",)
    return table


def starts_as_json(text: str) -> bool:
    lines = [line.strip(BLANK) for line in text.splitlines()]
    start = "".join(line for line in lines if not line.startswith(_COMMENT))
    return start.lstrip("[ ").startswith("{") or re.match(r"\[ *\[", start) is not None


def json_table(path: Path, options: ImportOptions) -> Table:
    with open_text(path, options.encoding) as text:
        start = text.read(4096).lstrip(BLANK)
    is_document = re.match(r"\[|.*[{\[,]\s*\n", start) is not None  # A line of its own would end with a brace.

    def records() -> Iterator[tuple[int, Any]]:
        with open_text(path, options.encoding) as text:
            items = _document_items(text) if is_document else _line_values(text)
            first = list(itertools.islice(items, 2))
            if len(first) == 1:
                first = list(enumerate(_frame_rows(first[0][1]), first[0][0]))
            for number, item in itertools.chain(first, items):
                yield number, _with_names(item, options.columns) if options.columns else item

    table = records_table("JSON", "item" if is_document else "line", records, options)
    table.obeys = (*table.obeys, "encoding", "columns")
    return table


def _frame_rows(record: Any) -> Iterable[Any]:
    """The rows of a table that pandas saved as one object; or else the record itself."""
    if not isinstance(record, dict):
        return [record]
    if record.keys() - {"index"} == {"columns", "data"}:
        return (_with_names(row, record["columns"]) for row in record["data"])
    members = list(record.values())
    if len(members) < 2 or not all(isinstance(item, dict) and item.keys() == members[0].keys() for item in members):
        return [record]
    if all(map(str.isdecimal, record)):
        return [record[key] for key in sorted(record, key=int)]
    if all(map(str.isdecimal, members[0])):
        return ({name: column[key] for name, column in record.items()} for key in members[0])
    return [record]


def _with_names(row: Any, names: Sequence[str]) -> dict[str, Any]:
    if not isinstance(row, list) or len(row) != len(names):
        raise BadData(f"not every step is a list of {len(names)} values, one for each name", "Check --columns.")
    return dict(zip(map(str, names), row, strict=True))


def _document_items(text: TextIO) -> Iterator[tuple[int, Any]]:
    content = text.read(MAX_JSON_CHARACTERS)
    if len(content) == MAX_JSON_CHARACTERS:
        limit = MAX_JSON_CHARACTERS // 2**20
        raise BadData(f"it is one JSON value, over the limit of {limit} MiB", "Write one object a line.")
    document = _parse(content.strip(BLANK), "it")
    return enumerate(document if isinstance(document, list) else [document], 1)


def _line_values(text: TextIO) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(lines_of(text, MAX_JSON_CHARACTERS), 1):
        content = line.strip(BLANK)
        if content and not content.startswith(_COMMENT):
            yield number, _parse(content, f"line {number}")


def _parse(text: str, place: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_without_repeated_keys)
    except (ValueError, RecursionError) as error:
        fix = "Write one whole object a line; a file that was cut short ends so."
        raise BadData(f"{place} is not valid JSON ({first_line(error)})", fix) from None


def _without_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    if len(values) < len(pairs):
        repeated, _ = collections.Counter(key for key, _ in pairs).most_common(1)[0]
        raise ValueError(f"it sets {repeated!r} twice")
    return values
