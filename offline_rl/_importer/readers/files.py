"""Finding a log's files, and telling their format."""

import glob
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

import h5py

from offline_rl._core.console import warn
from offline_rl._core.errors import OfflineRLError
from offline_rl._core.files import sha256_of
from offline_rl._core.lists import abbreviated
from offline_rl._importer.options import ImportOptions
from offline_rl._importer.readers import lerobot
from offline_rl._importer.readers.arrays import ParquetTable, open_npz
from offline_rl._importer.readers.csv import CsvTable, open_text
from offline_rl._importer.readers.excel import ExcelTable, is_workbook
from offline_rl._importer.readers.hdf5 import open_hdf5
from offline_rl._importer.readers.jsonl import JsonLinesTable, starts_as_json
from offline_rl._importer.readers.table import Table, by_number, undecodable
from offline_rl._sources.minari_reader import HDF5_NAME
from offline_rl._store.source import BadData

LOG_SUFFIXES = (".csv", ".tsv", ".gz", ".jsonl", ".ndjson", ".parquet", ".npz", ".h5", ".hdf5", ".xlsx", ".xls", ".ods")
LOOSE_SUFFIXES = (".json", ".txt", ".log", ".dat")
"""These are taken from a folder only if it holds none of the others."""
_MINARI_FILES = (HDF5_NAME, "metadata.json")
_REFUSED_STARTS = {
    b"\x80": ("it is a pickle, which is never loaded", "Load it yourself and call offline_rl.import_arrays."),
    b"version https://git-lfs": ("it is a Git LFS pointer, not the data", "Run `git lfs pull`."),
}


def open_table(path: Path, options: ImportOptions, trusts_decimal: bool) -> Table:
    """Tell the format by the file's first bytes, since names mislead."""
    if (path / lerobot.INFO).is_file():
        return lerobot.LeRobotTable(path, options.image_size)
    if path.is_dir():
        raise BadData("it is a Minari dataset", "Import it alone, and join datasets with `offline-rl mix`.")
    with path.open("rb") as file:
        start = file.read(1024)
    if not start:
        raise BadData("it is empty")
    for magic, (fault, fix) in _REFUSED_STARTS.items():
        if start.startswith(magic):
            raise BadData(fault, fix)
    if start.startswith(b"\x89HDF") or h5py.is_hdf5(path):
        return open_hdf5(path)
    if start.startswith(b"PAR1"):
        return ParquetTable(path)
    if is_workbook(path, start):
        return ExcelTable(path, options)
    if start.startswith((b"PK\x03", b"PK\x05")):
        return open_npz(path)
    with open_text(path, options.encoding) as text:
        opening = text.read(4096)
    if "\x00" in opening[:100].rstrip("\x00"):  # UTF-16 with no byte-order mark, or binary data, can be valid UTF-8.
        raise undecodable(UnicodeError(), options.encoding)
    if starts_as_json(opening):
        return JsonLinesTable(path, options.encoding)
    return CsvTable(path, options, trusts_decimal)


def find_files(paths: Iterable[Path]) -> list[Path]:
    """The files in each folder and behind each wildcard. A Minari or LeRobot folder stays whole."""
    files: list[Path] = []
    for path in paths:
        matches = [path]
        if not path.exists():
            matches = _sorted(map(Path, glob.glob(str(path.expanduser()), recursive=True)))  # noqa: PTH207
        if not matches or not all(os.access(match, os.R_OK) for match in matches):
            raise OfflineRLError(f"There is no readable file {path}. Check the path and its permissions.")
        for match in matches:
            is_plain_folder = match.is_dir() and not minari_folder(match) and not (match / lerobot.INFO).is_file()
            files += _logs_in(match) if is_plain_folder else [match]
    return list({path.resolve(): path for path in files}.values())


def _sorted(paths: Iterable[Path]) -> list[Path]:
    return sorted(paths, key=lambda path: (by_number(str(path)), path))


def _logs_in(folder: Path) -> list[Path]:
    def is_hidden(path: Path) -> bool:
        return any(part.startswith((".", "~$", "_")) for part in path.relative_to(folder).parts)

    files = _sorted(path for path in folder.rglob("*") if path.is_file() and not is_hidden(path))
    for suffixes in (LOG_SUFFIXES, LOOSE_SUFFIXES):
        logs = [path for path in files if path.suffix.lower() in suffixes]
        others = [path.name for path in files if path.suffix.lower() not in suffixes]
        if logs and others:
            warn(f"These files in {folder} are not read: {abbreviated(others, 6)}. To read one, name it.")
        if logs:
            return logs
    raise OfflineRLError(
        f"{folder} is no Minari or LeRobot dataset, and holds no file that ends in {', '.join(LOG_SUFFIXES)}. "
        "Name the log's files."
    )


def minari_folder(path: Path) -> Path | None:
    """The Minari dataset that a path names: by its folder, its `data` folder, or a file in that."""
    if any((path / "data" / name).is_file() for name in _MINARI_FILES):
        return path.resolve()
    data = (path.parent if path.name in _MINARI_FILES else path).resolve()
    if data.name == "data" and any((data / name).is_file() for name in _MINARI_FILES):
        return data.parent
    return None


def short_names(paths: Sequence[Path], earlier: Sequence[Path]) -> list[str]:
    """Each file's name, with as many of its folders as tell it from the others, and from earlier files of that name."""
    if not paths:
        return []
    names = {path.name for path in paths}
    folders = [path.parent.resolve() for path in (*paths, *earlier) if path.name in names]
    shared = os.path.commonpath(folders)
    return [str(folder.relative_to(shared) / path.name) for folder, path in zip(folders, paths, strict=False)]


def hashes_of(path: Path, name: str) -> dict[str, str]:
    """The SHA-256 of a file, or of each file of a dataset's folder, by name."""
    if path.is_dir():
        files = (file for part in ("meta", "data", "videos") for file in sorted((path / part).rglob("*")))
        return {f"{name}/{file.relative_to(path)}": sha256_of(file) for file in files if file.is_file()}
    if not path.is_file():
        raise BadData(f"{name} is not a regular file", "Save it to disk first.")
    return {name: sha256_of(path)}
