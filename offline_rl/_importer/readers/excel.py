"""A spreadsheet's sheet, read as the CSV file that it would be saved as."""

import csv
import tempfile
import zipfile
from pathlib import Path
from typing import Any

from offline_rl._core.errors import did_you_mean, first_line
from offline_rl._importer.options import Options
from offline_rl._importer.readers.csv import DelimitedTable
from offline_rl._importer.readers.table import listed
from offline_rl._store.source import BadData

MAX_UNPACKED_BYTES = 2**30


def is_workbook(path: Path, start: bytes) -> bool:
    if start.startswith(b"\xd0\xcf\x11\xe0"):
        return True
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        found = any(name.startswith(("xl/workbook.", "content.xml")) for name in archive.namelist())
        if found and sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
            raise BadData(f"it unpacks to over the limit of {MAX_UNPACKED_BYTES // 2**30} GiB", "Save it as CSV.")
        return found


class ExcelTable(DelimitedTable):
    row_word = "row"

    def __init__(self, path: Path, options: Options, scratch: Path) -> None:
        try:
            import python_calamine as calamine
        except ImportError:
            raise BadData("it is a spreadsheet", "Install the reader with `pip install 'offline-rl[excel]'`.") from None
        try:
            with path.open("rb") as file:
                sheet = _sheet(calamine.CalamineWorkbook.from_filelike(file), options.sheet)
                rows = sheet.to_python(skip_empty_area=False)
        except calamine.CalamineError as error:
            raise BadData(f"it cannot be read as a spreadsheet ({first_line(error)})", "Save it as CSV.") from None
        with tempfile.NamedTemporaryFile("w", encoding="utf-8", newline="", dir=scratch, delete=False) as saved:
            csv.writer(saved).writerows([_text(cell, options.decimal) for cell in row] for row in rows)
        super().__init__(Path(saved.name), options, separators=",")
        self.format = f"the sheet {sheet.name!r} of a spreadsheet"


def _sheet(book: Any, wanted: str | None) -> Any:
    names = book.sheet_names
    if wanted is not None:
        if not (matches := [name for name in names if name.lower() == wanted.lower()]):
            raise BadData(
                f"it has no sheet {wanted!r}", f"{did_you_mean(wanted, names)} It has {listed(names)}.".strip()
            )
        return book.get_sheet_by_name(matches[0])
    filled = [sheet for sheet in map(book.get_sheet_by_name, names) if sheet.height]
    if len(filled) != 1:
        found = f"the sheets {listed([sheet.name for sheet in filled])}" if filled else "no sheet with cells"
        raise BadData(f"it has {found}", "Name one with --sheet; --append adds another." if filled else None)
    return filled[0]


def _text(cell: Any, decimal: str | None) -> str:
    if isinstance(cell, float):
        return str(int(cell)) if cell.is_integer() else repr(cell).replace(".", decimal or ".")
    return " ".join(str(cell).splitlines())
