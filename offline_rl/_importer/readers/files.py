"""Finding a log's files, and telling their format."""

import contextlib
import functools
import glob
import gzip
import hashlib
import os
import re
import zipfile
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path

import h5py

from offline_rl._core.console import warn
from offline_rl._core.errors import OfflineRLError
from offline_rl._core.files import sha256_of
from offline_rl._core.lists import abbreviated
from offline_rl._importer import ogbench
from offline_rl._importer.readers import lerobot, records, stored
from offline_rl._importer.readers.arrays import array_table
from offline_rl._importer.readers.csv import CsvTable, open_text
from offline_rl._importer.readers.excel import ExcelTable
from offline_rl._importer.readers.frames import FrameTable, ParquetTable
from offline_rl._importer.readers.matlab import matlab_arrays
from offline_rl._importer.readers.table import Reading, Table, by_number, undecodable
from offline_rl._sources import arrow
from offline_rl._sources.minari_reader import HDF5_NAME
from offline_rl._store.source import BadData

_SUFFIXES = (
    "csv|tsv|gz|jsonl|ndjson|parquet|npz|h5|hdf5|xls[xmb]?|ods",
    "mat|sqlite3?|db3?|arrow|feather|zarr|tfrecords?(-.*)?|mcap|bag",
    "npy",
    "json|txt|log|dat",
    "pkl|pickle|pth?|zip",
)
"""From a folder, the files of the first kind that it has are taken."""
_MINARI_FILES = (HDF5_NAME, "metadata.json")
_YOURSELF = "load it yourself, and pass its arrays to offline_rl.import_log."
_AS_TABLES = "Export its signals as CSV or Parquet files, and join those with --step."
# By a pattern of the first bytes: what it is, and how to convert it.
_UNREAD_FORMATS = {
    rb"\x80[\x02-\x05]|\(dp\d": ("a pickle, which is never loaded", f"If you trust it, {_YOURSELF}"),
    rb"PK.{28}[^/]*/data\.pkl": ("a PyTorch file, which holds a pickle", f"If you trust it, {_YOURSELF}"),
    rb"version https://git-lfs": ("a Git LFS pointer, not the data", "Run `git lfs pull`."),
    rb".{4}\0{4}.{4}[\n\x12]": (
        "a TFRecord file, as RLDS has",
        "Read it with tensorflow_datasets, and pass a list of each episode's arrays to offline_rl.import_log.",
    ),
    rb"\x89MCAP": ("an MCAP recording", _AS_TABLES),
    rb"#ROSBAG": ("a ROS bag", _AS_TABLES),
    rb"TDSm": ("a LabVIEW TDMS file", _AS_TABLES),
    rb"MDF {5}": ("an MDF recording", _AS_TABLES),
    rb"CDF[\x01\x02\x05]": ("a NetCDF file", _AS_TABLES),
    rb"Obj\x01": ("an Avro file", "Save it as Parquet."),
    rb".{8}DUCK": ("a DuckDB database", "Save its table as Parquet, with `COPY`."),
    rb"RD[XA]\d\n|X\n\0\0\0": ("an R data file", "Save it as CSV, with `write.csv`."),
    rb".{4}\0{4}\{": ("a safetensors file", f"With that library, {_YOURSELF}"),
    rb"\x93NUMPY": ("a gzipped NumPy array", "Unpack each into a .npy file, and import their folder."),
    rb"(?i)\s*<(\?xml|!doctype|html|table)": ("XML or HTML", "Save its table as CSV."),
    rb"BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd|\x04\x22\x4d\x18|7z\xbc|Rar!|.{257}ustar": ("an archive", "Unpack it first."),
}


def open_table(path: Path, reading: Reading, trusts_decimal: bool) -> Table:
    """Tell the format by the file's first bytes, since names mislead."""
    options = reading.options
    if path.is_dir():
        return _open_folder(path, reading)
    with path.open("rb") as file:
        start = file.read(1024)
    if not start:
        raise BadData("it is empty")
    is_matlab_4 = path.suffix.lower() == ".mat" and start[2:4] == b"\0\0"  # It has no signature.
    if is_matlab_4 or re.match(rb"MATLAB .{1,8}MAT-file", start):
        return array_table("MATLAB", matlab_arrays(path, options), options)
    if start.startswith(b"\x89HDF") or h5py.is_hdf5(path):
        return array_table("HDF5", stored.hdf5_arrays(path, reading), options)
    if start.startswith(b"PAR1"):
        return records.by_its_rows(ParquetTable(path), options)
    if start.startswith((b"ARROW1", b"\xff\xff\xff\xff")):
        return records.by_its_rows(FrameTable(arrow.read_whole(path), "Arrow"), options)
    if start.startswith(b"SQLite format 3"):
        return records.sqlite_table(path, options, reading.stack)
    if start.startswith(b"\x93NUMPY"):
        return _npy_table([path], reading)
    if start.startswith(b"\xd0\xcf\x11\xe0"):
        return ExcelTable(path, reading)
    if start.startswith(b"\x1f\x8b"):
        start = b""
        with contextlib.suppress(EOFError, zlib.error, gzip.BadGzipFile), gzip.open(path) as unpacked:
            start = unpacked.read(1024)
    for pattern, (what, fix) in _UNREAD_FORMATS.items():
        if re.match(pattern, start, re.DOTALL):
            raise BadData(f"it is {what}", fix)
    if start.startswith((b"PK\x03", b"PK\x05")):
        return _open_zip(path, reading)
    if _is_binary(start):
        fix = "Unpack it if it is packed, or save it as CSV, Parquet, NPZ or HDF5."
        raise BadData("it is binary data, in no format that is read", fix)
    with open_text(path, options.encoding) as text:
        opening = text.read(4096)
    if "\x00" in opening[:100].rstrip("\x00"):  # UTF-16 with no byte-order mark can be valid UTF-8.
        raise undecodable(UnicodeError(), options.encoding)
    return (
        records.json_table(path, options)
        if records.starts_as_json(opening)
        else CsvTable(path, options, trusts_decimal)
    )


def _is_binary(start: bytes) -> bool:
    """Text has no control characters, in any encoding but UTF-16 and UTF-32, whose Latin letters hold zeros."""
    has_mark = start.startswith((b"\xff\xfe", b"\xfe\xff"))
    return not has_mark and len(set(re.findall(rb"[\x01-\x08\x0e-\x19]", start))) > 2


def _open_zip(path: Path, reading: Reading) -> Table:
    members = []
    with contextlib.suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        members = archive.namelist()
    if any(name.startswith(("xl/workbook.", "content.xml")) for name in members):
        return ExcelTable(path, reading)
    if set(stored.ZARR_FILES).intersection(members):
        return array_table("Zarr", stored.zarr_arrays(path, reading), reading.options)
    arrays = stored.npz_arrays(path, reading)
    if ogbench.is_single_task(reading.options.env):
        return ogbench.single_task_table(arrays, reading.options)
    return array_table("NPZ", arrays, reading.options)


def _open_folder(folder: Path, reading: Reading) -> Table:
    if (folder / lerobot.INFO).is_file():
        return lerobot.LeRobotTable(folder, reading.options.image_size)
    if minari_folder(folder):
        raise BadData("it is a Minari dataset", "Import it alone, and join datasets with `offline-rl mix`.")
    if _is_zarr(folder):
        return array_table("Zarr", stored.zarr_arrays(folder, reading), reading.options)
    return _npy_table(_sorted(folder.rglob("*.npy")), reading, folder)


def _npy_table(paths: Sequence[Path], reading: Reading, folder: Path | None = None) -> Table:
    names = [path.relative_to(folder or path.parent).as_posix().removesuffix(".npy") for path in paths]
    files = {name: functools.partial(path.open, "rb") for name, path in zip(names, paths, strict=True)}
    return array_table("NumPy arrays", stored.npy_arrays(files, reading), reading.options)


def _is_zarr(folder: Path) -> bool:
    return any((folder / name).is_file() for name in stored.ZARR_FILES)


def find_files(paths: Iterable[Path]) -> list[Path]:
    """The files in each folder and behind each wildcard. A folder that is one dataset stays whole."""
    files: list[Path] = []
    for path in paths:
        matches = [path]
        if not path.exists():
            matches = _sorted(map(Path, glob.glob(str(path.expanduser()), recursive=True)))  # noqa: PTH207
        if not matches or not all(os.access(match, os.R_OK) for match in matches):
            raise OfflineRLError(f"There is no readable file {path}. Check the path and its permissions.")
        for match in matches:
            is_dataset = minari_folder(match) or (match / lerobot.INFO).is_file() or _is_zarr(match)
            files += _logs_in(match) if match.is_dir() and not is_dataset else [match]
    return list({path.resolve(): path for path in files}.values())


def _sorted(paths: Iterable[Path]) -> list[Path]:
    return sorted(paths, key=lambda path: (by_number(str(path)), path))


def _logs_in(folder: Path) -> list[Path]:
    def is_hidden(path: Path) -> bool:
        return any(part.startswith((".", "~$", "_")) for part in path.relative_to(folder).parts)

    entries = [path for path in folder.rglob("*") if path.is_file() or path.suffix == ".zarr"]
    files = _sorted(path for path in entries if not is_hidden(path) and ".zarr/" not in str(path.relative_to(folder)))
    for suffixes in _SUFFIXES:
        is_log = re.compile(rf"\.({suffixes})", re.IGNORECASE).fullmatch
        logs = [path for path in files if is_log(path.suffix)]
        others = list(dict.fromkeys(path.name for path in files if not is_log(path.suffix)))
        if logs and others:
            warn(f"These files in {folder} are not read: {abbreviated(others, 6)}. To read one, name it.")
        if logs:
            return [folder] if suffixes == "npy" else logs
    raise OfflineRLError(f"{folder} holds no file whose name ends as a log's does, as in .csv. Name the log's files.")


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
    if path.is_dir() and not (path / lerobot.INFO).is_file() and not minari_folder(path):
        files = sorted(file for file in path.rglob("*") if file.is_file())
        listing = str([(str(file.relative_to(path)), sha256_of(file)) for file in files])
        return {name: hashlib.sha256(listing.encode()).hexdigest()}
    if path.is_dir():
        files = [file for part in ("meta", "data", "videos") for file in sorted((path / part).rglob("*"))]
        return {f"{name}/{file.relative_to(path)}": sha256_of(file) for file in files if file.is_file()}
    if not path.is_file():
        raise BadData(f"{name} is not a regular file", "Save it to disk first.")
    return {name: sha256_of(path)}
