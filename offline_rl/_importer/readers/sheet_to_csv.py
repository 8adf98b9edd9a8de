"""A program that saves one sheet as CSV, and prints its name; or prints a fault and its fix. `excel.py` runs it."""

import contextlib
import csv
import resource
import sys
from pathlib import Path
from typing import Any, NoReturn

MAX_EMPTY_CELLS = 2**20
"""Beyond one for each byte of the unpacked file."""


def save_sheet(source: str, target: str, size: int, wanted: str, decimal: str) -> None:
    import python_calamine as calamine

    limit = 2**29 + 40 * size
    with contextlib.suppress(ValueError, OSError):  # A lower limit may be in force.
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
    try:
        with Path(source).open("rb") as file:
            sheet = _choose_sheet(calamine.CalamineWorkbook.from_filelike(file), wanted)
    except (calamine.CalamineError, OSError) as error:
        _refuse(f"it cannot be read as a spreadsheet ({error})", "Save it as CSV.")
    height, width = (place + 1 for place in sheet.end or (0, 0))
    if height * width > MAX_EMPTY_CELLS + size:
        fix = "Delete the stray cell (Ctrl+End goes there), or save the table as CSV."
        _refuse(f"a sheet is nearly empty, yet reaches out to row {height:,} and column {width:,}", fix)
    with Path(target).open("w", encoding="utf-8") as text:
        rows = ([_as_text(cell, decimal) for cell in row] for row in sheet.to_python(skip_empty_area=False))
        csv.writer(text, delimiter="\t", lineterminator="\n").writerows(rows)
    print(ascii(sheet.name))


def _choose_sheet(book: Any, wanted: str) -> Any:
    tables = [sheet.name for sheet in book.sheets_metadata if "Chart" not in str(sheet.typ)]
    names = [name for name in tables if name.lower() == (wanted or name).lower()]
    if not names:
        _refuse(f"it has no sheet {wanted!r}", f"It has {', '.join(tables)}.")
    filled = [sheet for sheet in map(book.get_sheet_by_name, names) if sheet.height]
    if not filled:
        _refuse("it has no sheet with cells", "Check the file, and --sheet.")
    if len(filled) > 1:
        listing = ", ".join(sheet.name for sheet in filled)
        _refuse(f"it has the sheets {listing}", "Name one with --sheet; --append adds another.")
    return filled[0]


def _as_text(cell: Any, decimal: str) -> str:
    if isinstance(cell, float):
        return str(int(cell)) if cell.is_integer() else repr(cell).replace(".", decimal)
    return " ".join(str(cell).splitlines())


def _refuse(fault: str, fix: str) -> NoReturn:
    sys.stdout.buffer.write("\n".join(" ".join(text.split()) for text in (fault, fix)).encode())
    sys.exit(1)


if __name__ == "__main__":
    source, target, size, wanted, decimal = sys.argv[1:]
    save_sheet(source, target, int(size), wanted, decimal)
