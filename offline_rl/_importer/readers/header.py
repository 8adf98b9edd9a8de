"""Finding the line of column names among titles, units and data."""

import fnmatch
import re
import statistics
from collections.abc import Sequence

from offline_rl._importer import numbers
from offline_rl._importer.mapping import is_usual_name
from offline_rl._importer.readers.table import plain_name

MAX_TITLE_LINES = 100
MAX_UNIT_LINES = 3

Record = tuple[int, list[str]]
"""A row's line number and its cells."""


def trimmed(row: list[str]) -> list[str]:
    end = len(row)
    while end and not row[end - 1].strip():
        end -= 1
    return row[:end]


def is_value(cell: str) -> bool:
    """Whether a cell holds a number, a list or a date."""
    return numbers.looks_like_number(cell) or numbers.looks_like_vector(cell) or bool(re.match(r"\s*\d+[-/.:]\d", cell))


def find_header(records: Sequence[Record], wanted: Sequence[str]) -> tuple[int, Record] | None:
    """Of the lines of words before the numbers begin, the one with most of the `wanted` or the usual names.

    Returns how many of those it has too.
    """
    if len(records) < 2:
        return None
    width = statistics.median_high(len(trimmed(row)) for _, row in records)
    candidates: list[tuple[int, Record]] = []
    for line, row in records[:MAX_TITLE_LINES]:
        cells = trimmed(row)
        if len(cells) < 2 or len(cells) * 2 <= width:
            continue
        if not any(map(is_value, cells)):
            names = [row[0].lstrip("# "), *row[1:]]
            candidates.append((sum(_is_known(name, wanted) for name in names), (line, names)))
        elif candidates and (any(known for known, _ in candidates) or len(cells) >= width):
            break
    return max(candidates, key=lambda c: (c[0], len(set(trimmed(c[1][1])))), default=None)


def _is_known(name: str, wanted: Sequence[str]) -> bool:
    spellings = name.strip().lower(), plain_name(name)
    return is_usual_name(name) or any(fnmatch.fnmatchcase(s, w.strip().lower()) for s in spellings for w in wanted)


def unit_lines(rows: Sequence[Record]) -> list[Record]:
    """The first rows under the header, if they hold words where the others hold numbers, and no number at all."""
    count = next((n for n, (_, row) in enumerate(rows[: MAX_UNIT_LINES + 1]) if any(map(is_value, row))), 0)
    later = [row for _, row in rows[count : count + 20]]
    numeric = [place for place, cells in enumerate(zip(*later, strict=False)) if any(map(is_value, cells))]

    def names_units(row: list[str]) -> bool:
        cells = [row[place] for place in numeric if place < len(row)]
        # A dash stands for no unit. In a row of data, the label or the time would still be there.
        return not all(numbers.is_number_or_flag(cell, ".") for cell in cells) or not any(
            map(str.isalnum, "".join(row))
        )

    return list(rows[:count]) if all(names_units(row) for _, row in rows[:count]) else []
