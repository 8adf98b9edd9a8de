"""Reading the small CSV files in which users give reference returns and published scores."""

import csv
import io
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from offline_rl._core.console import warn
from offline_rl._core.errors import OfflineRLError, did_you_mean, first_line
from offline_rl._core.files import read_text
from offline_rl._core.yaml_files import normal_key
from offline_rl._importer.numbers import decimal_mark, looks_like_number, parse_number
from offline_rl._store.source import BadData

MAX_BYTES = 2**20
Rows = dict[int, list[str]]


def read_table(
    path: Path, required: Sequence[str], optional: Sequence[str], numeric: Sequence[str]
) -> dict[int, dict[str, Any]]:
    """Each row by its line, without its empty cells. Lines above the header, and comments, are passed over."""
    header, rows = _split(path, required)
    known = [*required, *optional]
    for name in filter(None, header):
        if name not in known:
            warn(f"The column {name!r} of {path} is not used.{did_you_mean(name, known)}")
        elif header.count(name) > 1:
            raise OfflineRLError(f"{path} has two columns named {name!r}. Keep one.")
    if not rows:
        raise OfflineRLError(f"{path} has no rows below its header. Add some, or leave the file out.")
    table: dict[int, dict[str, Any]] = {}
    for line, cells in rows.items():
        if any(cell for column, cell in enumerate(cells) if column >= len(header) or not header[column]):
            raise OfflineRLError(
                f"{path}, line {line}: a cell has no column name above it. Put quotes round text with a comma in it."
            )
        table[line] = {name: cell for name, cell in zip(header, cells, strict=False) if cell}
        if absent := [name for name in required if name not in table[line]]:
            raise OfflineRLError(f"{path}, line {line}: {absent[0]} is empty. Fill it in, or remove the line.")
    _parse_numbers(path, table, numeric)
    return table


def _split(path: Path, required: Sequence[str]) -> tuple[list[str], Rows]:
    text = read_text(path, MAX_BYTES).rstrip("\x1a")
    for separator in ",;\t|":
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
        try:
            rows = {line: [" ".join(cell.split()) for cell in cells] for line, cells in enumerate(reader, 1)}
        except csv.Error as error:
            raise OfflineRLError(f"{path} is not a table ({first_line(error)}). Save it as CSV.") from None
        for start, cells in rows.items():
            if set(required) <= set(header := list(map(normal_key, cells))):
                below = {line: row for line, row in rows.items() if line > start and any(row) and row != cells}
                return header, {line: row for line, row in below.items() if not row[0].startswith("#")}
    raise OfflineRLError(f"{path} has no header with the columns {', '.join(required)}. Save it as CSV, with one.")


def _parse_numbers(path: Path, table: dict[int, dict[str, Any]], numeric: Sequence[str]) -> None:
    cells = [(line, name, row[name]) for line, row in table.items() for name in numeric if name in row]
    try:
        mark = decimal_mark((line, cell) for line, _, cell in cells)
    except BadData as error:
        raise OfflineRLError(f"Cannot read {path}: {error}. Write numbers as 1234.5.") from None
    for line, name, cell in cells:
        table[line][name] = parse_number(cell, mark) if looks_like_number(cell) else math.nan
        if not math.isfinite(table[line][name]):
            raise OfflineRLError(f"{path}, line {line}: {name} is {cell[:40]!r}. Write one number, such as 1234.5.")
