"""A spreadsheet's sheet, read as the CSV file that it would be saved as.

The library allocates the whole rectangle up to the furthest cell, so one stray space can take gigabytes. It therefore
runs in a process of its own, whose memory is capped in proportion to the file.
"""

import dataclasses
import importlib.util
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from offline_rl._importer.readers.csv import CsvTable
from offline_rl._importer.readers.table import Reading, needs_extra
from offline_rl._store.source import BadData

MAX_UNPACKED_BYTES = 2**30
_CONVERTER = Path(__file__).with_name("sheet_to_csv.py")


class ExcelTable(CsvTable):
    row_word = "row"
    obeys = ("decimal", "sheet", "columns")

    def __init__(self, path: Path, reading: Reading) -> None:
        if not importlib.util.find_spec("python_calamine"):
            raise needs_extra("a spreadsheet", "excel")
        size = path.stat().st_size
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                size = sum(member.file_size for member in archive.infolist())
        if size > MAX_UNPACKED_BYTES:
            raise BadData(f"it unpacks to over the limit of {MAX_UNPACKED_BYTES // 2**30} GiB", "Save it as CSV.")
        options = reading.options
        saved = Path(reading.stack.enter_context(tempfile.TemporaryDirectory(dir=reading.scratch)), "sheet.csv")
        arguments = [str(path), str(saved), str(size), options.sheet or "", options.decimal or "."]
        result = subprocess.run([sys.executable, "-P", _CONVERTER, *arguments], capture_output=True, encoding="utf-8")
        said = result.stdout.splitlines()
        if result.returncode and len(said) == 2:
            raise BadData(*said)
        if result.returncode:
            fix = "Delete any stray cell far from the table (Ctrl+End goes there), or save the table as CSV."
            raise BadData("a sheet takes far more memory than its content should, or is damaged", fix)
        super().__init__(saved, dataclasses.replace(options, encoding=None), trusts_decimal=True)
        self.format = f"the sheet {said[0]} of a spreadsheet"
