"""Finding a log's files, telling their format, and reading several as one table."""

import contextlib
import glob
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import h5py
import numpy as np

from offline_rl._core.console import warn
from offline_rl._core.errors import OfflineRLError
from offline_rl._importer.options import Options
from offline_rl._importer.readers import lerobot
from offline_rl._importer.readers.arrays import ImitationTable, NpzTable, ParquetTable
from offline_rl._importer.readers.csv import DelimitedTable
from offline_rl._importer.readers.excel import ExcelTable, is_workbook
from offline_rl._importer.readers.hdf5 import open_hdf5_table
from offline_rl._importer.readers.jsonl import JsonLinesTable, starts_as_json
from offline_rl._importer.readers.table import FILE_SHIFT, Chunk, Table, by_number, listed
from offline_rl._sources import hdf5
from offline_rl._sources.minari_reader import HDF5_NAME
from offline_rl._store.source import BadData

LOG_SUFFIXES = (".csv", ".tsv", ".gz", ".jsonl", ".ndjson", ".parquet", ".npz", ".h5", ".hdf5", ".xlsx", ".xls", ".ods")
LOOSE_SUFFIXES = (".json", ".txt", ".log", ".dat")
"""These are taken from a folder only if it holds none of the others."""
FILE_COLUMN = "file"


def find_files(paths: Sequence[Path]) -> list[Path]:
    """The files in each folder and behind each wildcard. A Minari or LeRobot folder stays whole."""
    found: list[Path] = []
    for path in paths:
        matches = [path] if path.exists() else _in_order(map(Path, glob.glob(str(path.expanduser()), recursive=True)))  # noqa: PTH207
        if not matches or not all(os.access(match, os.R_OK) for match in matches):
            raise OfflineRLError(f"There is no readable file {path}. Check the path and its permissions.")
        for match in matches:
            is_plain_folder = match.is_dir() and not minari_folder(match) and not (match / lerobot.INFO).is_file()
            found += _logs_in(match) if is_plain_folder else [match]
    return list({path.resolve(): path for path in found}.values())


def _in_order(paths: Iterator[Path]) -> list[Path]:
    return sorted(paths, key=lambda path: (by_number(str(path)), path))


def _logs_in(folder: Path) -> list[Path]:
    files = _in_order(
        path
        for path in folder.rglob("*")
        if path.is_file() and not any(part.startswith((".", "~$", "_")) for part in path.relative_to(folder).parts)
    )
    for suffixes in (LOG_SUFFIXES, LOOSE_SUFFIXES):
        if logs := [path for path in files if path.suffix.lower() in suffixes]:
            if others := [path.name for path in files if path.suffix.lower() not in suffixes]:
                warn(f"These files in {folder} are not read: {listed(others, 6)}. To read one, name it.")
            return logs
    raise OfflineRLError(
        f"{folder} is no Minari or LeRobot dataset, and holds no file that ends in {', '.join(LOG_SUFFIXES)}. "
        "Name the log's files."
    )


def minari_folder(path: Path) -> Path | None:
    for data in (
        (path / "data", path) if path.is_dir() else (path.parent,) * (path.name in (HDF5_NAME, "metadata.json"))
    ):
        if data.resolve().name == "data" and any((data / name).is_file() for name in (HDF5_NAME, "metadata.json")):
            return data.resolve().parent
    return path if (path / "data" / "metadata.json").is_file() else None


def open_files(paths: Sequence[Path], options: Options, scratch: Path) -> Table:
    return _open(paths[0], options, scratch) if len(paths) == 1 else SeveralTables(paths, options, scratch)


def _open(path: Path, options: Options, scratch: Path) -> Table:
    """By the file's first bytes, since names mislead."""
    if (path / lerobot.INFO).is_file():
        return lerobot.LeRobotTable(path, options.image_size)
    if path.is_dir():
        raise BadData("it is a Minari dataset", "Import it alone, and join datasets with `offline-rl mix`.")
    if not path.is_file():
        raise BadData("it is not a regular file", "Save it to disk first.")
    with path.open("rb") as file:
        start = file.read(1024)
    if start.startswith(b"\x89HDF") or h5py.is_hdf5(path):
        with hdf5.opened(path) as file:
            if "episode_0" in file:
                fix = "Pass the folder that holds its `data` folder."
                raise BadData("it is the data file of a Minari dataset", fix)
        return open_hdf5_table(path)
    if start.startswith(b"PAR1"):
        return ParquetTable(path)
    if start.startswith((b"PK", b"\xd0\xcf")) and is_workbook(path, start):
        return ExcelTable(path, options, scratch)
    if start.startswith((b"PK\x03", b"PK\x05")):
        table = NpzTable(path)
        return ImitationTable(path) if set(table.names) >= ImitationTable.KEYS else table
    if start.startswith(b"\x80"):
        raise BadData("it is a pickle, which is never loaded", "Load it yourself and call offline_rl.import_arrays.")
    if start.startswith(b"version https://git-lfs"):
        raise BadData("it is a Git LFS pointer, not the data", "Run `git lfs pull`.")
    if not start:
        raise BadData("it is empty")
    return JsonLinesTable(path) if starts_as_json(path) else DelimitedTable(path, options)


def short_names(paths: Sequence[Path]) -> list[str]:
    """Each file's name, with as many of its folders as tell the files apart."""
    absolute = [path.resolve() for path in paths]
    shared = os.path.commonpath([path.parent for path in absolute])
    return [
        path.name if len(paths) == 1 else str(whole.relative_to(shared))
        for path, whole in zip(paths, absolute, strict=True)
    ]


class SeveralTables(Table):
    """Files with the same columns, one after another. The column `file` holds each row's file name."""

    def __init__(self, paths: Sequence[Path], options: Options, scratch: Path) -> None:
        self.paths, self.options, self.scratch = paths, options, scratch
        self.file_names, self.file_count = short_names(paths), len(paths)
        with self._naming(0):
            self.first = first = _open(paths[0], options, scratch)
        self.names = list(dict.fromkeys([*first.names, FILE_COLUMN]))
        self.format, self.row_word = f"{len(paths):,} files, the first being {first.format}", first.row_word
        self.typed, self.episodic, self.discrete = first.typed, first.episodic, first.discrete
        self.roles, self.dated, self.resized, self.notes = first.roles, first.dated, first.resized, first.notes

    def chunks(self, names: Sequence[str], labels: Sequence[str]) -> Iterator[Chunk]:
        own = [name for name in names if name in self.first.names]
        for number, path in enumerate(self.paths):
            with self._naming(number):
                table = _open(path, self.options, self.scratch) if number else self.first
                if lacking := [name for name in own if name not in table.names]:
                    raise BadData(f"it has no column {lacking[0]!r}", f"Give it those of {self.file_names[0]}.")
                if added := [name for name in table.names if name not in self.names]:
                    self.names += added
                    self.notes += (f"{self.file_names[number]} adds columns that are not read: {listed(added)}",)
                for rows, columns in table.chunks(own, labels):
                    self.decimal = table.decimal
                    name = np.full(len(rows), self.file_names[number], object)
                    yield Chunk(rows.astype(np.int64) + (number << FILE_SHIFT), {FILE_COLUMN: name} | columns)

    def place(self, row: int) -> str:
        return f"{self.row_word} {row % (1 << FILE_SHIFT)} of {self.file_names[row >> FILE_SHIFT]}"

    @contextlib.contextmanager
    def _naming(self, number: int) -> Iterator[None]:
        try:
            yield
        except BadData as fault:
            raise BadData(f"in {self.file_names[number]}, {fault}", fault.fix) from None
