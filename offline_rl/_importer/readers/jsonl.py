"""JSON lines, with an object for each step. A file that is one list of such objects is read too."""

import collections
import itertools
import json
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from offline_rl._core.errors import first_line
from offline_rl._importer.readers.arrays import flattened, from_arrow, to_arrow
from offline_rl._importer.readers.csv import BLANK, lines_of, open_text
from offline_rl._importer.readers.table import Chunk, Table, looks_like_date, require_few_columns, rows_per_chunk
from offline_rl._store.source import BadData

MAX_LIST_CHARACTERS = 2**27
_COMMENT = ("#", "//", "```")


def starts_as_json(text: str) -> bool:
    lines = [line.strip(BLANK) for line in text.splitlines()]
    start = "".join(line for line in lines if not line.startswith(_COMMENT))
    return start.removeprefix("[").lstrip().startswith("{")


class JsonLinesTable(Table):
    obeys = ("encoding",)

    def __init__(self, path: Path, encoding: str | None) -> None:
        self.path = path
        self.encoding = encoding
        with open_text(path, encoding) as text:
            self.is_list = text.read(4096).lstrip(BLANK).startswith("[")
        self.format = "a JSON list" if self.is_list else "JSON lines"
        self.row_word = "item" if self.is_list else "line"
        # Any line may bring a new key.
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
        with open_text(self.path, self.encoding) as text:
            for number, value in _list_items(text) if self.is_list else _line_values(text):
                if not isinstance(value, dict):
                    raise BadData(f"{self.row_word} {number} is not a JSON object", "Write one object for each step.")
                yield number, flattened(value) if dict in map(type, value.values()) else value


def _list_items(text: TextIO) -> Iterator[tuple[int, Any]]:
    whole = text.read(MAX_LIST_CHARACTERS)
    if len(whole) == MAX_LIST_CHARACTERS:
        limit = MAX_LIST_CHARACTERS // 2**20
        raise BadData(f"it is one list, over the limit of {limit} MiB", "Write one object a line.")
    return enumerate(_parse(whole.strip(BLANK), "it"), 1)


def _line_values(text: TextIO) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(lines_of(text), 1):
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
