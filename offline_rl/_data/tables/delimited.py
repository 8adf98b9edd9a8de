"""CSV and its relatives, as people really save them."""

import contextlib
import csv
import gzip
import io
import itertools
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from offline_rl._config.errors import first_line
from offline_rl._config.files import encoding_of
from offline_rl._data.episodes import BadData
from offline_rl._data.tables import numbers
from offline_rl._data.tables.table import MAX_COLUMNS, Chunk, Table, plain_name, rows_per_chunk

SEPARATORS = (",", ";", "\t", "|", " ")
MAX_LINE = 2**21
SAMPLE_CHARACTERS = 2**18
MAX_TITLE_LINES = 100

Record = tuple[int, list[str]]


class DelimitedTable(Table):
    row_word = "line"
    typed = False

    def __init__(self, path: Path, decimal: str | None) -> None:
        self.path, self.decimal = path, decimal
        sample = self._sample()
        layouts = [(_header(self._records(sample, separator, lenient=True)), separator) for separator in SEPARATORS]
        found = [(header, separator) for header, separator in layouts if header]
        if not found:
            raise BadData(
                f"no line of column names followed by rows of numbers is in its first {MAX_TITLE_LINES} lines",
                "It should be CSV with a header line, Parquet, NPZ or HDF5.",
            )
        # Spaces split any title or date, so they count only when nothing else does.
        (self.header_line, header), self.separator = max(found, key=lambda f: (f[1] != " ", len(f[0][1])))
        if len(header) > MAX_COLUMNS:
            raise BadData(f"it is over the limit of {MAX_COLUMNS:,} columns")
        self.header = header
        self.names = [name.strip(" \xa0\u200b\ufeff") or f"(column {n})" for n, name in enumerate(header, 1)]
        self.format = f"CSV, separated by {self.separator!r}, with its header on line {self.header_line}"
        self._first_rows = list(itertools.islice(self._rows(sample, lenient=True), 2000))

    def chunks(self, names: Sequence[str], labels: Sequence[str]) -> Iterator[Chunk]:
        for name in names:
            if self.names.count(name) > 1:
                raise BadData(f"it has two columns named {name!r}", "Rename one.")
        places = {name: self.names.index(name) for name in names}
        numeric = [place for name, place in places.items() if name not in labels]
        decimal = self.decimal or numbers.decimal_mark((n, row[i]) for n, row in self._first_rows for i in numeric)
        rows, size = self._rows(self._lines()), rows_per_chunk(100 * len(self.names))
        while block := list(itertools.islice(rows, size)):
            lines, cells = [line for line, _ in block], list(zip(*(row for _, row in block), strict=True))
            columns = {
                name: np.char.strip(cells[place]) if name in labels else _numbers(name, cells[place], lines, decimal)
                for name, place in places.items()
            }
            yield Chunk(np.array(lines), columns)

    def _lines(self) -> Iterator[str]:
        try:
            with self.path.open("rb") as raw, contextlib.ExitStack() as stack:
                stream = stack.enter_context(gzip.GzipFile(fileobj=raw)) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
                text = io.TextIOWrapper(stream, _encoding(stream.peek(2**16)), errors="replace")
                while line := text.readline(MAX_LINE):
                    if len(line) == MAX_LINE:
                        raise BadData(f"it has a line over the limit of {MAX_LINE // 2**20} MiB")
                    yield line
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise BadData(f"it is damaged or cut short ({first_line(error)})") from None

    def _sample(self) -> list[str]:
        sample, size = [], 0
        for line in self._lines():
            sample.append(line)
            size += len(line)
            if size > SAMPLE_CHARACTERS and len(sample) > 3:
                break
        return sample

    def _records(self, lines: Iterable[str], separator: str, lenient: bool) -> Iterator[Record]:
        """Each row that is not blank, with the line that it ends on."""
        if separator == " ":
            lines = (line.strip() + "\n" for line in lines)
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
        try:
            for row in reader:
                first = row[0] if row else ""
                if first[:1].isdigit() or "".join(row).strip(" \t\xa0\x1a\x00"):
                    yield reader.line_num, row
        except csv.Error as error:
            if not lenient:
                raise BadData(f"line {reader.line_num} cannot be read ({error})", "Check its quotes.") from None

    def _rows(self, lines: Iterable[str], lenient: bool = False) -> Iterator[Record]:
        width, needed = len(self.header), len(_trimmed(self.header))
        for line, row in self._records(lines, self.separator, lenient):
            # Files that were joined end to end repeat their header.
            if (
                line <= self.header_line
                or row == self.header
                or (len(row) != width and row[0].startswith(("#", "```")))
            ):
                continue
            if len(row) != width:
                if len(row) < needed or len(_trimmed(row)) > width:
                    if lenient:
                        continue
                    raise BadData(
                        f"line {line} has {len(row)} values for {width} columns",
                        "Mend or remove that line; a file that was cut short ends so.",
                    )
                row = [*row, *[""] * width][:width]
            yield line, row


def _encoding(start: bytes) -> str:
    try:
        start.decode(encoding_of(start))
    except UnicodeDecodeError as error:
        if error.start < len(start) - 4:  # Otherwise the sample only ends inside a character.
            return "cp1252"
    return encoding_of(start)


def _trimmed(row: list[str]) -> list[str]:
    return list(itertools.dropwhile(lambda cell: not cell.strip(), reversed(row)))[::-1]


def _header(records: Iterator[Record]) -> Record | None:
    """The last line of words before the numbers begin; a line of units in between is then refused as data."""
    candidates: list[Record] = []
    for line, row in itertools.islice(records, MAX_TITLE_LINES):
        cells = _trimmed(row)
        values = sum(numbers.looks_like_number(cell) or numbers.looks_like_vector(cell) for cell in cells)
        if len(cells) >= 3 and not values:
            candidates.append((line, [row[0].lstrip("# "), *row[1:]]))
        elif values >= 2 and (fitting := [c for c in candidates if len(_trimmed(c[1])) * 2 > len(cells) >= 3]):
            return max(reversed(fitting), key=lambda c: any(re.match("r(ew|$)", plain_name(name)) for name in c[1]))
    return None


def _numbers(name: str, cells: Sequence[str], lines: Sequence[int], decimal: str) -> np.ndarray:
    if decimal == ".":
        with contextlib.suppress(ValueError):
            return np.fromiter(map(float, cells), np.float64, len(cells))
    vector, known = numbers.looks_like_vector(cells[0]), {}
    for line, cell in zip(lines, cells, strict=True):
        if cell not in known:
            try:
                known[cell] = numbers.parse_vector(cell) if vector else numbers.parse_number(cell, decimal)
            except ValueError:
                fault = f"line {line}, column {name!r} holds {cell[:60]!r}, which is not a number"
                raise BadData(fault, "Mend that cell, or name other columns with the flags in --help.") from None
            if vector and np.shape(known[cell]) != np.shape(known[cells[0]]):
                raise BadData(f"line {line}, column {name!r} holds a list of another length than line {lines[0]}'s")
    return np.array([known[cell] for cell in cells], dtype=np.float64)
