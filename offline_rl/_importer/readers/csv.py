"""CSV and its relatives, as people really save them.

Arrow parses the file in blocks of lines. A block with anything but rows of data in it, such as a blank line or a
repeated header, is taken apart into rows first.
"""

import collections
import contextlib
import fnmatch
import gzip
import io
import itertools
import re
import statistics
import zlib
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from offline_rl._core.errors import first_line
from offline_rl._importer import numbers
from offline_rl._importer.columns import is_usual_name
from offline_rl._importer.options import ImportOptions, split_names
from offline_rl._importer.readers.table import (
    Chunk,
    Table,
    looks_like_date,
    plain_name,
    require_few_columns,
    undecodable,
)
from offline_rl._store.source import BadData

MAX_LINE = 2**21
MAX_TITLE_LINES = 100
MAX_UNIT_LINES = 3
SAMPLE_LINES = 2000
SAMPLE_CHARACTERS = 2**18
BLOCK_CHARACTERS = 2**20
BLANK = " \t\n\xa0\x1a\x00\ufeff"

Row = tuple[int, list[str]]
"""The line on which a row ends, and its cells."""


@contextlib.contextmanager
def open_text(path: Path, encoding: str | None) -> Iterator[TextIO]:
    """A text file of any size, gzipped or not."""
    with path.open("rb") as file:
        opener = gzip.open if file.read(2) == b"\x1f\x8b" else open
    try:
        with opener(path, "rt", encoding=encoding or "utf-8-sig") as text:
            yield text
    except UnicodeError as error:
        raise undecodable(error, encoding) from None
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise BadData(f"it is damaged or cut short ({first_line(error)})") from None


def lines_of(text: TextIO, limit: int = MAX_LINE) -> Iterator[str]:
    while line := text.readline(limit):
        if len(line) == limit:
            raise BadData(f"it has a line over the limit of {limit // 2**20} MiB")
        yield line


def parse_rows(text: str, separator: str, skipped_lines: int = 0) -> list[Row]:
    """Each row that is not blank. The rows may differ in width."""
    if '"' not in text and separator != " ":
        lines = enumerate(text.split("\n"), skipped_lines + 1)
        rows = [(number, line.split(separator)) for number, line in lines if line.strip(BLANK + separator)]
        require_few_columns(max((len(cells) for _, cells in rows), default=0))
        return rows
    # Told to expect one column, Arrow hands over the text and the width of each wider row.
    wide: list[Any] = []
    singles = _parse(text, separator, 1, [0], wide)[0].to_pylist()
    by_width = collections.defaultdict(list)
    for row in wide:
        by_width[row.actual_columns].append(row)
    parsed: dict[int, list[str]] = {}
    for width, group in by_width.items():
        require_few_columns(width)
        columns = _parse("\n".join(row.text for row in group), separator, width, range(width))
        transposed = zip(*(column.to_pylist() for column in columns), strict=True)
        parsed |= {row.number: list(cells) for row, cells in zip(group, transposed, strict=True)}

    rows = []
    line = skipped_lines
    single_cells = iter(singles)
    for number in range(1, len(wide) + len(singles) + 1):
        cells = parsed.get(number) or [next(single_cells)]
        content = "".join(cells)
        line += 1 + content.count("\n")
        if content.strip(BLANK):
            rows.append((line, cells))
    return rows


def _parse(
    text: str, separator: str, width: int, places: Sequence[int], misfits: list | None = None, is_plain: bool = False
) -> list[Any]:
    """The columns at these places, as text. A row of another width goes to `misfits`, or raises ArrowInvalid."""

    def set_aside(row: Any) -> str:
        if misfits is None:
            return "error"
        misfits.append(row)
        return "skip"

    if separator == " ":
        text = re.sub(r"(?m)^ +| +$| +(?= )", "", text)
    elif '"' in text and ' "' in text:
        text = re.sub(f'[{separator}] +"', f'{separator}"', text)
    content = text.encode() or b"\n"
    names = [str(place) for place in range(width)]
    wanted = [names[place] for place in places]
    reading = pa.csv.ReadOptions(use_threads=False, block_size=len(content) + 1, column_names=names)
    parsing = pa.csv.ParseOptions(delimiter=separator, ignore_empty_lines=False, invalid_row_handler=set_aside)
    parsing.newlines_in_values = not is_plain and '"' in text
    converting = pa.csv.ConvertOptions(column_types=dict.fromkeys(wanted, pa.string()), include_columns=wanted)
    converting.check_utf8 = False
    table = pa.csv.read_csv(pa.py_buffer(content), reading, parsing, converting)
    return [column.chunk(0) if column.num_chunks == 1 else column.combine_chunks() for column in table.columns]


class CsvTable(Table):
    row_word = "line"
    typed = False
    obeys = ("decimal", "encoding", "columns")

    def __init__(self, path: Path, options: ImportOptions, trusts_decimal: bool) -> None:
        """`trusts_decimal` says that `--decimal` was given for this very file, and not for another of the log."""
        self.path = path
        self.options = options
        self.trusts_decimal = trusts_decimal
        sample = self._sample()
        find_header = _place_given_header if options.columns else _find_header
        self.separator, (header_line, self.header) = find_header(sample, options)
        self.format = f"CSV, separated by {self.separator!r}"
        if header_line:
            self.format += f", with its header on line {header_line}"

        if self.separator == "," and not options.decimal and '"' not in "".join(sample[header_line:]):
            del sample[header_line + MAX_TITLE_LINES :]  # No cell has a comma, so more rows would show no other mark.
        below = parse_rows("".join(sample[header_line:]), self.separator, header_line)
        units = _unit_rows(below)
        self.notes = tuple(f"{self.row_word} {line} holds units or labels, and is skipped" for line, _ in units)
        self._skipped_lines = units[-1][0] if units else header_line
        # Files that were joined end to end repeat their header.
        self._header_rows = [self.header, *(cells for _, cells in units)]
        header_lines = sample[max(header_line - 1, 0) : self._skipped_lines]
        self._header_texts = [line.strip() for line in header_lines if line.strip()]
        # InfluxDB puts lines such as `#datatype,string,long` above each table.
        self._annotations = re.findall(r"(?m)^#[a-z]+(?=,)", "".join(sample[: max(header_line - 1, 0)]))
        self._header_texts += self._annotations
        if _has_row_numbers(self.header, below[:50]):
            self.header = ["", *self.header]
        self.names = [name.strip(BLANK + "\u200b") or f"(column {n})" for n, name in enumerate(self.header, 1)]
        self._first_rows = self._data_rows(below[len(units) :], strict=False)
        first_cells = self._first_rows[0][1] if self._first_rows else []
        self.dated = [name for name, cell in zip(self.names, first_cells, strict=False) if looks_like_date(cell)]

    def chunks(self, names: Sequence[str], labels: Collection[str]) -> Iterator[Chunk]:
        for name in names:
            if self.names.count(name) > 1:
                raise BadData(f"it has two columns named {name!r}", "Rename one.")
        places = [self.names.index(name) for name in names]
        decimal = self._decimal_mark([place for place in places if self.names[place] not in labels])
        chunks = self._chunks(names, places, decimal)
        # Arrow parses the next block while the caller works on this one.
        with ThreadPoolExecutor(1) as worker:
            upcoming = worker.submit(next, chunks, None)
            while chunk := upcoming.result():
                upcoming = worker.submit(next, chunks, None)
                yield chunk

    def _chunks(self, names: Sequence[str], places: Sequence[int], decimal: str) -> Iterator[Chunk]:
        line = self._skipped_lines
        for block in self._blocks():
            line_count = block.count("\n") + (not block.endswith("\n"))
            lines = np.arange(line_count) + line + 1
            columns = self._parse_plain_block(block, line_count, places)
            if columns is None:
                rows = self._data_rows(parse_rows(block, self.separator, line), strict=True)
                lines = np.array([number for number, _ in rows])
                columns = [pa.array([cells[place] for _, cells in rows], pa.string()) for place in places]
            yield Chunk(lines, dict(zip(names, columns, strict=True)), decimal)
            line += line_count

    def _decimal_mark(self, places: Sequence[int]) -> str:
        cells = [(line, row[place]) for line, row in self._first_rows for place in places]
        decimal = self.options.decimal
        if not decimal:
            return numbers.decimal_mark(cells)
        if self.trusts_decimal and decimal != self.separator:
            return decimal
        # In a file that never shows the mark, the other one may well be its own: 1.131 would be read as 1131.
        other = numbers.OTHER_MARK[decimal]
        amounts = [(line, cell) for line, cell in cells if numbers.looks_like_number(cell)]
        doubts = [f"{cell!r} on line {line}" for line, cell in amounts if other in cell]
        if doubts and not any(decimal in cell for _, cell in amounts):
            fix = f"If it marks decimals, import or append this file on its own, with `--decimal {other}`."
            raise BadData(f"it is read with `--decimal {decimal}`, yet has no such mark, and has {doubts[0]}", fix)
        return decimal

    def _sample(self) -> list[str]:
        with open_text(self.path, self.options.encoding) as text:
            start = text.read(SAMPLE_CHARACTERS)
            rest = itertools.islice(lines_of(text), max(4 - start.count("\n"), 1))
            return io.StringIO(start + "".join(rest)).readlines()[:SAMPLE_LINES]

    def _blocks(self) -> Iterator[str]:
        """The text below the header, cut between rows."""
        with open_text(self.path, self.options.encoding) as text:
            for _ in range(self._skipped_lines):
                text.readline()
            while start := text.read(BLOCK_CHARACTERS):
                rest = ""
                quotes = start.count('"') if '"' in start else 0
                for line in lines_of(text):
                    rest += line
                    quotes += line.count('"')
                    # A quote that stays open for this long is a stray one, inside a cell.
                    if quotes % 2 == 0 or len(rest) > MAX_LINE:
                        break
                yield start + rest

    def _parse_plain_block(self, block: str, line_count: int, places: Sequence[int]) -> list[Any] | None:
        """The block's columns, or None unless each of its lines is one whole row of data."""
        if any(header in block for header in self._header_texts):
            return None
        try:
            columns = _parse(block, self.separator, len(self.header), places, is_plain=True)
        except pa.ArrowInvalid:
            return None
        if len(columns[0]) != line_count:
            return None
        blank = np.ones(line_count, bool)
        for column in columns:
            blank &= np.from_dlpack(pc.binary_length(pc.utf8_trim(column, BLANK))) == 0
            if not blank.any():
                return columns
        return None

    def _data_rows(self, rows: Sequence[Row], strict: bool) -> list[Row]:
        """The rows without comments and repeated headers, each as wide as the header."""
        width = len(self.header)
        named_width = len(_trimmed(self.header))
        data = []
        for line, cells in rows:
            is_comment = len(cells) != width and cells[0].lstrip().startswith(("#", "```"))
            if is_comment or cells in self._header_rows or cells[0] in self._annotations:
                continue
            inner_lines = "".join(cells).split("\n")[1:]
            if strict and inner_lines and inner_lines[0].count(self.separator) == width - 1:
                start = line - len(inner_lines)
                raise BadData(f"a quote opens on line {start}, and takes in the row below", "Close or remove it.")
            if len(cells) >= named_width and len(_trimmed(cells)) <= width:
                data.append((line, cells + [""] * (width - len(cells))))
            elif strict:
                fix = "Mend or remove that line; a file that was cut short ends so."
                raise BadData(f"{self.row_word} {line} has {len(cells)} values for {width} columns", fix)
        return data


def _trimmed(cells: list[str]) -> list[str]:
    end = len(cells)
    while end and not cells[end - 1].strip():
        end -= 1
    return cells[:end]


def _is_value(cell: str) -> bool:
    """Whether a cell holds a number, a list or a date."""
    return numbers.looks_like_number(cell) or numbers.looks_like_vector(cell) or bool(re.match(r"\s*\d+[-/.:]\d", cell))


def _find_header(sample: Sequence[str], options: ImportOptions) -> tuple[str, Row]:
    """The separator that gives the widest header, and that header."""
    text = "".join(sample[: 4 * MAX_TITLE_LINES])
    given = [
        getattr(options, role) for role in ("observation", "action", "reward", "episode", "time", "terminated", "tag")
    ]
    wanted = [fnmatch.translate(name.strip().lower()) for names in given for name in split_names(names)]
    is_wanted = re.compile("|".join(wanted) or "(?!)")
    # Spaces split any title or date, so they count only when nothing else does.
    for separators in (",;\t|", " "):
        headers = [(mark, _header_among(parse_rows(text, mark), is_wanted)) for mark in separators if mark in text]
        candidates = [(mark, header) for mark, header in headers if header]
        if candidates:
            return max(candidates, key=lambda candidate: len(candidate[1][1]))
    raise BadData(
        f"no line of column names followed by rows of numbers is in its first {MAX_TITLE_LINES} lines",
        "If it has no header, name each column in turn, as in `--columns time,action,obs`.",
    )


def _place_given_header(sample: Sequence[str], options: ImportOptions) -> tuple[str, Row]:
    """The separator that gives rows as wide as `--columns`, and those names, on the line above the first such row."""
    text = "".join(sample[: 4 * MAX_TITLE_LINES])
    widths: list[int] = []
    for mark in filter(text.__contains__, "\t;|, "):
        rows = parse_rows(text, mark)
        widths.append(statistics.median_high([len(_trimmed(cells)) for _, cells in rows] or [0]))
        if widths[-1] == len(options.columns):
            full_rows = (row for row in rows if len(row[1]) >= widths[-1] and not row[1][0].startswith("#"))
            line, cells = next(full_rows, rows[0])
            # For want of names, pandas writes 0, 1, 2 as a header.
            numbering = cells[cells[0] == "" :]
            is_header = len(numbering) > 2 and numbering == list(map(str, range(len(numbering))))
            return mark, (line - (not is_header), list(options.columns))
    width = next((width for width in widths if width > 1), 1)
    raise BadData(f"--columns has {len(options.columns)} names, and its rows have {width} values", "Name each one.")


def _header_among(rows: Sequence[Row], is_wanted: re.Pattern[str]) -> Row | None:
    """Of the lines of words before the numbers begin, the one with most of the wanted or the usual names."""
    if len(rows) < 2:
        return None
    width = statistics.median_high(len(_trimmed(cells)) for _, cells in rows[: 2 * MAX_TITLE_LINES])
    best = None
    best_score = (0, 0)
    for line, row in rows[:MAX_TITLE_LINES]:
        cells = _trimmed(row)
        if len(cells) < 2 or len(cells) * 2 <= width:
            continue
        if not any(map(_is_value, cells)):
            names = [row[0].lstrip("# "), *row[1:]]
            spellings = [(name.strip().lower(), plain_name(name)) for name in names if not is_usual_name(name)]
            unknown = sum(not any(map(is_wanted.match, pair)) for pair in spellings)
            score = (len(names) - unknown, len(set(cells)))
            if score > best_score:
                best = (line, names)
                best_score = score
        elif best and (best_score[0] or len(cells) >= width):
            break
    return best


def _unit_rows(rows: Sequence[Row]) -> Sequence[Row]:
    """The first rows under the header, if they hold words where the others hold numbers, and no number at all."""
    has_values = [any(map(_is_value, cells)) for _, cells in rows[: MAX_UNIT_LINES + 1]]
    count = has_values.index(True) if any(has_values) else 0
    columns_below = zip(*(cells for _, cells in rows[count : count + 20]), strict=False)
    is_numeric = [any(map(_is_value, column)) for column in columns_below]
    for _, cells in rows[:count]:
        has_words = not all(numbers.can_parse(cell, ".") for cell in itertools.compress(cells, is_numeric))
        # A dash stands for no unit. In a row of data, the label or the time would still be there.
        if not has_words and any(map(str.isalnum, "".join(cells))):
            return []
    return rows[:count]


def _has_row_numbers(header: list[str], rows: Sequence[Row]) -> bool:
    """R numbers its rows in a first column that the header leaves out."""
    if len(rows) < 3 or any(len(_trimmed(cells)) != len(header) + 1 or not cells[0].isdecimal() for _, cells in rows):
        return False
    return bool((np.diff([int(cells[0]) for _, cells in rows]) == 1).all())
