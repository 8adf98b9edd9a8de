"""JSON lines, with an object for each step. A file that is one list of such objects is read too."""

import itertools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from offline_rl._core.errors import first_line
from offline_rl._importer.readers.arrays import from_arrow, to_arrow
from offline_rl._importer.readers.csv import next_line, opened_text
from offline_rl._importer.readers.table import MAX_COLUMNS, Chunk, Table, looks_like_date, rows_per_chunk
from offline_rl._store.source import BadData

MAX_DEPTH = 8
MAX_LIST_CHARACTERS = 2**27
_BLANK = " \t\n\xa0\x1a\x00\ufeff"


def starts_as_json(path: Path) -> bool:
    with opened_text(path) as text:
        lines = [line.strip(_BLANK) for line in text.read(4096).splitlines()]
    start = "".join(line for line in lines if not line.startswith(("#", "//", "```")))
    return start.removeprefix("[").lstrip().startswith("{")


class JsonLinesTable(Table):
    format = "JSON lines"
    row_word = "line"

    def __init__(self, path: Path) -> None:
        self.path = path
        with opened_text(path) as text:
            self.is_list = text.read(4096).lstrip(_BLANK).startswith("[")
        if self.is_list:
            self.format, self.row_word = "a JSON list", "item"
        # Every line, since a flag may be written only where it is true.
        names: dict[str, None] = {}
        self._values = 1
        for _, row in self._rows():
            if not row.keys() <= names.keys():
                names |= dict.fromkeys(row)
                self._values = max(self._values, len(str(row)) // 8)
            if not self.expected_rows:
                self.dated = [name for name, value in row.items() if looks_like_date(value)]
            self.expected_rows += 1
            if len(names) > MAX_COLUMNS:
                raise BadData(f"it is over the limit of {MAX_COLUMNS:,} columns")
        # A null in place of an object is no column of its own.
        parents = {name.rpartition("/")[0] for name in names}
        self.names = [name for name in names if name not in parents]

    def chunks(self, names: Sequence[str], labels: Sequence[str]) -> Iterator[Chunk]:
        rows = self._rows()
        while block := list(itertools.islice(rows, rows_per_chunk(50 * self._values))):
            columns = {name: from_arrow(to_arrow([row.get(name) for _, row in block]), name) for name in names}
            yield Chunk(np.array([line for line, _ in block]), columns)

    def _rows(self) -> Iterator[tuple[int, dict[str, Any]]]:
        with opened_text(self.path) as text:
            if self.is_list:
                if len(whole := text.read(MAX_LIST_CHARACTERS)) == MAX_LIST_CHARACTERS:
                    limit = MAX_LIST_CHARACTERS // 2**20
                    raise BadData(f"it is one list, over the limit of {limit} MiB", "Write one object a line.")
                values: Iterator[tuple[int, Any]] = enumerate(_parsed(whole.strip(_BLANK), "it"), 1)
            else:
                lines = ((n, line.strip(_BLANK)) for n, line in enumerate(iter(lambda: next_line(text), ""), 1))
                values = (
                    (n, _parsed(line, f"line {n}"))
                    for n, line in lines
                    if line and not line.startswith(("#", "//", "```"))
                )
            for number, value in values:
                if not isinstance(value, dict):
                    raise BadData(f"{self.place(number)} is not a JSON object", "Write one object for each step.")
                yield number, _flat(value, MAX_DEPTH)


def _parsed(text: str, what: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_object)
    except (ValueError, RecursionError) as error:
        fix = "Write one whole object a line; a file that was cut short ends so."
        raise BadData(f"{what} is not valid JSON ({first_line(error)})", fix) from None


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"it sets {next(key for key in found if keys.count(key) > 1)!r} twice")
    return found


def _flat(row: dict[str, Any], depth: int) -> dict[str, Any]:
    """`{"obs": {"x": 1}}` becomes `{"obs/x": 1}`."""
    if dict not in map(type, row.values()):
        return row
    if not depth:
        raise BadData(f"its objects are over the limit of {MAX_DEPTH} levels")
    found: dict[str, Any] = {}
    for key, value in row.items():
        found |= (
            {f"{key}/{k}": v for k, v in _flat(value, depth - 1).items()} if isinstance(value, dict) else {key: value}
        )
    return found
