"""CSV and its relatives, as people really save them.

Arrow parses each block of plain rows. A block with anything else in it, such as a blank line or a repeated header, is
parsed row by row instead.
"""

import contextlib
import csv
import gzip
import io
import itertools
import zlib
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

from offline_rl._core.errors import first_line
from offline_rl._core.files import encoding_of
from offline_rl._importer import numbers
from offline_rl._importer.cells import as_numpy
from offline_rl._importer.options import Options
from offline_rl._importer.readers.header import MAX_TITLE_LINES, Record, find_header, trimmed, unit_lines
from offline_rl._importer.readers.table import MAX_COLUMNS, Chunk, Table, looks_like_date
from offline_rl._store.source import BadData

SEPARATORS = (",", ";", "\t", "|", " ")
MAX_LINE = 2**21
SAMPLE_CHARACTERS = 2**18
BLOCK_CHARACTERS = 2**20


class DelimitedTable(Table):
    row_word = "line"
    typed = False

    def __init__(self, path: Path, options: Options, separators: Sequence[str] = SEPARATORS) -> None:
        self.path, self.options = path, options
        sample = self._sample()
        found = []
        for separator in separators:
            records = list(itertools.islice(self._records(sample, separator, lenient=True), 2 * MAX_TITLE_LINES))
            if header := find_header(records, options.column_words()):
                found.append((header[1], separator))
        if not found:
            raise BadData(
                f"no line of column names followed by rows of numbers is in its first {MAX_TITLE_LINES} lines",
                "It should be CSV with a header line, JSON lines, Excel, Parquet, NPZ or HDF5.",
            )
        # Spaces split any title or date, so they count only when nothing else does.
        (header_line, self.header), self.separator = max(found, key=lambda f: (f[1] != " ", len(f[0][1])))
        if len(self.header) > MAX_COLUMNS:
            raise BadData(f"it is over the limit of {MAX_COLUMNS:,} columns")
        self.format = f"CSV, separated by {self.separator!r}, with its header on line {header_line}"
        below = self._records(sample[header_line:], self.separator, lenient=True, skipped=header_line)
        first = list(itertools.islice(below, 50))
        units = unit_lines(first)
        self.notes = tuple(f"{self.place(line)} holds units or labels, and is skipped" for line, _ in units)
        self._skipped = units[-1][0] if units else header_line
        self._repeated = [self.header, *(row for _, row in units)]
        if _has_row_names(self.header, first):
            self.header = ["", *self.header]
        self.names = [name.strip(" \xa0\u200b\ufeff") or f"(column {n})" for n, name in enumerate(self.header, 1)]
        self._first_rows = list(itertools.islice(self._rows(sample[self._skipped :], self._skipped, True), 2000))
        cells = self._first_rows[0][1] if self._first_rows else []
        self.dated = [name for name, cell in zip(self.names, cells, strict=False) if looks_like_date(cell)]

    def chunks(self, names: Sequence[str], labels: Sequence[str]) -> Iterator[Chunk]:
        for name in names:
            if self.names.count(name) > 1:
                raise BadData(f"it has two columns named {name!r}", "Rename one.")
        places = {name: self.names.index(name) for name in names}
        numeric = [place for name, place in places.items() if name not in labels]
        self.decimal = self.options.decimal or numbers.decimal_mark(
            (line, row[place]) for line, row in self._first_rows for place in numeric
        )
        plain = {place for place in numeric if self._holds_plain_numbers(place)}
        line = self._skipped
        for block, count, columns in self._parsed_ahead(places, plain):
            if columns is not None:
                yield Chunk(np.arange(line + 1, line + count + 1), columns)
            elif rows := list(self._rows(io.StringIO(block), line)):
                cells = list(zip(*(row for _, row in rows), strict=True))
                columns = {name: pa.array(cells[place], pa.string()) for name, place in places.items()}
                yield Chunk(np.array([number for number, _ in rows]), columns)
            line += count

    def _parsed_ahead(self, places: dict[str, int], plain: set[int]) -> Iterator[tuple[str, int, dict | None]]:
        """Each block, its number of lines, and what Arrow made of it. Arrow works on the next one meanwhile."""

        def parsed(block: str) -> tuple[str, int, dict | None]:
            encoded = block.encode()
            count = int(np.count_nonzero(np.frombuffer(encoded, np.uint8) == ord("\n"))) + (not block.endswith("\n"))
            return block, count, self._by_arrow(encoded, count, places, plain)

        with ThreadPoolExecutor(1) as worker:
            started = (worker.submit(parsed, block) for block in self._blocks())
            for current, _ in itertools.pairwise(itertools.chain(started, [None])):
                assert current
                yield current.result()

    def _holds_plain_numbers(self, place: int) -> bool:
        cells = [row[place] for _, row in self._first_rows[:200] if row[place].strip()]
        try:
            return bool([float(cell.replace(self.decimal, ".")) for cell in cells])
        except ValueError:
            return False

    def _by_arrow(self, block: bytes, count: int, places: dict[str, int], plain: set[int]) -> dict | None:
        """The block's columns, if each of its lines is one whole row of data."""
        if self.separator == " " or not plain or (b'"' in block and f'{self.separator} "'.encode() in block):
            return None
        types = {str(place): pa.float64() if place in plain else pa.string() for place in places.values()}
        try:
            table = pa.csv.read_csv(
                pa.py_buffer(block),
                pa.csv.ReadOptions(
                    use_threads=False, block_size=len(block) + 1, column_names=list(map(str, range(len(self.header))))
                ),
                pa.csv.ParseOptions(delimiter=self.separator),
                pa.csv.ConvertOptions(
                    column_types=types,
                    include_columns=list(types),
                    null_values=["", "NA", "N/A", "#N/A", "null", "NULL", "None"],
                    decimal_point=self.decimal,
                    check_utf8=False,
                ),
            )
        except pa.ArrowInvalid:
            return None
        if table.num_rows != count or all(table[str(place)].null_count for place in plain):
            return None
        columns = {name: pa.concat_arrays(table[str(place)].chunks) for name, place in places.items()}
        return {n: as_numpy(c) if places[n] in plain else c for n, c in columns.items()}

    def _blocks(self) -> Iterator[str]:
        """The text below the header, cut between rows."""
        with opened_text(self.path) as text:
            for _ in range(self._skipped):
                next_line(text)
            while block := text.read(BLOCK_CHARACTERS):
                parts, quotes, size = [block], block.count('"') if '"' in block else 0, 0
                while (quotes % 2 or not parts[-1].endswith("\n")) and (line := next_line(text)):
                    parts.append(line)
                    # A quote that stays open this long is a stray one, inside a cell.
                    quotes = quotes + line.count('"') if (size := size + len(line)) < MAX_LINE else 0
                yield "".join(parts)

    def _sample(self) -> list[str]:
        sample: list[str] = []
        size = 0
        with opened_text(self.path) as text:
            while (size <= SAMPLE_CHARACTERS or len(sample) < 4) and (line := next_line(text)):
                sample.append(line)
                size += len(line)
        return sample

    def _records(self, lines: Iterable[str], separator: str, lenient: bool, skipped: int = 0) -> Iterator[Record]:
        """Each row that is not blank, with the line that it ends on."""
        if separator == " ":
            lines = (line.strip() + "\n" for line in lines)
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
        try:
            for row in reader:
                first = row[0] if row else ""
                if first[:1].isdigit() or "".join(row).strip(" \t\xa0\x1a\x00"):
                    yield skipped + reader.line_num, row
        except csv.Error as error:
            if not lenient:
                fault = f"{self.place(skipped + reader.line_num)} cannot be read ({error})"
                raise BadData(fault, "Check its quotes.") from None

    def _rows(self, lines: Iterable[str], skipped: int, lenient: bool = False) -> Iterator[Record]:
        width, needed = len(self.header), len(trimmed(self.header))
        for line, row in self._records(lines, self.separator, lenient, skipped):
            # Files that were joined end to end repeat their header.
            if row in self._repeated or (len(row) != width and row[0].startswith(("#", "```"))):
                continue
            if len(row) != width:
                if len(row) < needed or len(trimmed(row)) > width:
                    if lenient:
                        continue
                    raise BadData(
                        f"{self.place(line)} has {len(row)} values for {width} columns",
                        "Mend or remove that line; a file that was cut short ends so.",
                    )
                row = [*row, *[""] * width][:width]
            yield line, row


def _has_row_names(header: list[str], rows: Sequence[Record]) -> bool:
    """R numbers its rows in a first column that the header leaves out."""
    if len(rows) < 3 or any(len(trimmed(row)) != len(header) + 1 or not row[0].isdecimal() for _, row in rows):
        return False
    return all(int(after[0]) == int(before[0]) + 1 for (_, before), (_, after) in itertools.pairwise(rows))


@contextlib.contextmanager
def opened_text(path: Path) -> Iterator[io.TextIOWrapper]:
    """A text file of any size, gzipped or not."""
    try:
        with path.open("rb") as raw, contextlib.ExitStack() as stack:
            stream = stack.enter_context(gzip.GzipFile(fileobj=raw)) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
            yield io.TextIOWrapper(stream, _encoding(stream.peek(2**16)), errors="replace")
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise BadData(f"it is damaged or cut short ({first_line(error)})") from None


def next_line(text: io.TextIOWrapper) -> str:
    if len(line := text.readline(MAX_LINE)) == MAX_LINE:
        raise BadData(f"it has a line over the limit of {MAX_LINE // 2**20} MiB")
    return line


def _encoding(start: bytes) -> str:
    try:
        start.decode(encoding_of(start))
    except UnicodeDecodeError as error:
        if error.start < len(start) - 4:  # Otherwise the sample only ends inside a character.
            return "cp1252"
    return encoding_of(start)
