"""A spreadsheet's sheet, read as the CSV file that it would be saved as."""

import csv
import io
import re
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, TextIO

from offline_rl._core.errors import first_line
from offline_rl._importer.options import ImportOptions
from offline_rl._importer.readers.csv import CsvTable
from offline_rl._importer.readers.table import listed, no_such
from offline_rl._store.source import BadData

MAX_UNPACKED_BYTES = 2**30
MAX_EMPTY_CELLS = 2**20
"""Beyond twenty for each filled one."""
_ODS_TAG = re.compile(rb"<table:table(-row|-cell|)( [^>]*|)>")
_XLSX_CELL = re.compile(rb'[<:]c [^>]*?\br="([A-Z]{1,3})(\d{1,9})"[^>]*(?<!/)>')


def is_workbook(path: Path, start: bytes) -> bool:
    if start.startswith(b"\xd0\xcf\x11\xe0"):
        return True
    if not start.startswith(b"PK") or not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return any(name.startswith(("xl/workbook.", "content.xml")) for name in archive.namelist())


class ExcelTable(CsvTable):
    row_word = "row"
    obeys = ("decimal", "sheet")

    def __init__(self, path: Path, options: ImportOptions) -> None:
        try:
            import python_calamine as calamine
        except ImportError:
            raise BadData("it is a spreadsheet", "Install the reader with `pip install 'offline-rl[excel]'`.") from None
        try:
            _require_modest_size(path)
            with path.open("rb") as file:
                sheet = _choose_sheet(calamine.CalamineWorkbook.from_filelike(file), options.sheet)
                rows = sheet.to_python(skip_empty_area=False)
        except (calamine.CalamineError, zipfile.BadZipFile, zlib.error) as error:
            raise BadData(f"it cannot be read as a spreadsheet ({first_line(error)})", "Save it as CSV.") from None
        saved = io.StringIO()
        writer = csv.writer(saved, delimiter="\t", lineterminator="\n")
        writer.writerows([_as_text(cell, options.decimal) for cell in row] for row in rows)
        self._text = saved.getvalue()
        super().__init__(path, options, trusts_decimal=True)
        self.format = f"the sheet {sheet.name!r} of a spreadsheet"

    def open(self) -> TextIO:
        return io.StringIO(self._text)


def _require_modest_size(path: Path) -> None:
    if not zipfile.is_zipfile(path):
        return
    with zipfile.ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
            raise BadData(f"it unpacks to over the limit of {MAX_UNPACKED_BYTES // 2**30} GiB", "Save it as CSV.")
        for name in archive.namelist():
            if name.startswith("xl/worksheets/") or name == "content.xml":
                with archive.open(name) as xml:
                    _require_no_stray_cell(_ods_cells(xml) if name == "content.xml" else _xlsx_cells(xml))


def _require_no_stray_cell(cells: Iterator[tuple[int, int]]) -> None:
    """The reader allocates the whole rectangle up to the furthest cell, so one stray space can take gigabytes."""
    filled = height = width = 0
    for row, column in cells:
        filled += 1
        height = max(height, row)
        width = max(width, column)
    if width * height > MAX_EMPTY_CELLS + 20 * filled:
        corner = ""
        while width:
            width, letter = divmod(width - 1, 26)
            corner = chr(ord("A") + letter) + corner
        raise BadData(
            f"a sheet has {filled:,} filled cells, yet reaches out to {corner}{height}",
            "Delete the stray cell (Ctrl+End goes there), or save the table as CSV.",
        )


def _xlsx_cells(xml: IO[bytes]) -> Iterator[tuple[int, int]]:
    """The row and the column of each filled cell, counted from 1."""
    for letters, row in _find_all(_XLSX_CELL, xml):
        column = 0
        for letter in letters:
            column = 26 * column + letter - ord("A") + 1
        yield int(row), column


def _ods_cells(xml: IO[bytes]) -> Iterator[tuple[int, int]]:
    row = column = 0
    for tag, attributes in _find_all(_ODS_TAG, xml):
        repeats = re.search(rb'-repeated="(\d{1,9})"', attributes)
        count = int(repeats[1]) if repeats else 1
        if tag == b"-cell":
            column += count
        else:
            row = row + count if tag == b"-row" else 0
            column = 0
        if b"value-type" in attributes:
            yield row, column


def _find_all(pattern: re.Pattern[bytes], xml: IO[bytes]) -> Iterator[Any]:
    """The pattern's matches, each within one tag, in a file of any size."""
    rest = b""
    while block := xml.read(2**20):
        tags, _, rest = (rest[-1000:] + block).rpartition(b">")
        yield from pattern.findall(tags + b">")


def _choose_sheet(book: Any, wanted: str | None) -> Any:
    if wanted is not None:
        for name in book.sheet_names:
            if name.lower() == wanted.lower():
                return book.get_sheet_by_name(name)
        raise no_such("sheet", wanted, book.sheet_names)
    filled = [sheet for sheet in map(book.get_sheet_by_name, book.sheet_names) if sheet.height]
    if not filled:
        raise BadData("it has no sheet with cells")
    if len(filled) > 1:
        names = listed([sheet.name for sheet in filled])
        raise BadData(f"it has the sheets {names}", "Name one with --sheet; --append adds another.")
    return filled[0]


def _as_text(cell: Any, decimal: str | None) -> str:
    if isinstance(cell, float):
        return str(int(cell)) if cell.is_integer() else repr(cell).replace(".", decimal or ".")
    return " ".join(str(cell).splitlines())
