"""Files of named arrays: NumPy's, HDF5 and Zarr."""

import contextlib
import functools
import io
import math
import shutil
import tempfile
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import h5py
import numpy as np

from offline_rl._core.errors import first_line
from offline_rl._importer.readers.arrays import Unreadable
from offline_rl._importer.readers.grouping import Arrays, LazyArrays
from offline_rl._importer.readers.table import CHUNK_BYTES, Reading, needs_extra
from offline_rl._sources import hdf5
from offline_rl._store.source import BadData

MAX_ARRAYS = 2_000_000
ZARR_FILES = (".zgroup", "zarr.json")


class _Guarded:
    """An array whose library's errors come out as `BadData`."""

    def __init__(self, array: Any, guard: Callable[[], contextlib.AbstractContextManager]) -> None:
        self.array = array
        self.guard = guard
        self.shape = array.shape
        self.dtype = array.dtype

    def __getitem__(self, key: Any) -> np.ndarray:
        with self.guard():
            return np.asarray(self.array[key])


@contextlib.contextmanager
def _damage_named() -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError, KeyError, TypeError) as error:
        raise BadData(f"it is damaged or cut short ({first_line(error)})") from None


class _NpyArray:
    """A small one is read whole. A large one is mapped for each read, so that memory stays flat."""

    def __init__(self, name: str, open_file: Callable[[], IO[bytes]], reading: Reading) -> None:
        self.name = name
        self.open_file = open_file
        self.reading = reading
        with open_file() as file:
            formats = np.lib.format
            is_first = formats.read_magic(file) == (1, 0)
            read_header = formats.read_array_header_1_0 if is_first else formats.read_array_header_2_0
            self.shape, _, self.dtype = read_header(file)

    @functools.cached_property
    def _source(self) -> np.ndarray | str:
        if self.dtype.hasobject:
            raise BadData(f"{self.name!r} holds pickled objects, which are never loaded", "Save arrays of numbers.")
        with self.open_file() as file:
            if math.prod(self.shape) * self.dtype.itemsize < CHUNK_BYTES // 4:
                return np.load(io.BytesIO(file.read()))
            if isinstance(file, io.BufferedReader):
                return file.name
            copy = self.reading.stack.enter_context(tempfile.NamedTemporaryFile(dir=self.reading.scratch))  # noqa: SIM115
            shutil.copyfileobj(file, copy)
            copy.flush()
            return copy.name

    def __getitem__(self, key: Any) -> np.ndarray:
        source = self._source
        return np.array(np.load(source, mmap_mode="r")[key]) if isinstance(source, str) else source[key]


def npy_arrays(files: Mapping[str, Callable[[], Any]], reading: Reading) -> Arrays:
    """Each field of a structured array is an array of its own."""
    arrays: dict[str, Any] = {}
    for name, open_file in files.items():
        with _damage_named():
            array = _Guarded(_NpyArray(name, open_file, reading), _damage_named)
        if array.dtype.names:
            prefix = f"{name}/" if len(files) > 1 else ""
            arrays |= {prefix + field: array[field] for field in array.dtype.names}
        else:
            arrays[name] = array
    return arrays


def npz_arrays(path: Path, reading: Reading) -> Arrays:
    with _damage_named():
        archive = reading.stack.enter_context(zipfile.ZipFile(path))
    members = [name for name in archive.namelist() if name.endswith(".npy")]
    if not members:
        raise BadData("it is a zip file with no NumPy arrays", "Unzip it first.")
    return npy_arrays({name.removesuffix(".npy"): functools.partial(archive.open, name) for name in members}, reading)


def hdf5_arrays(path: Path, reading: Reading) -> Arrays:
    """The attributes of the file, and of its group `data`, count as single values."""
    guard = functools.partial(hdf5.faults_named, path)
    with guard():
        file = reading.stack.enter_context(hdf5.open_for_reading(path))
        paths = ["/".join(keys) for keys in hdf5.array_paths(file.id, MAX_ARRAYS, scalars=True)]
        attributes = {name: value for name, value in file.attrs.items() if np.isscalar(value)}
        if any(name.startswith("data/") for name in paths):
            attributes |= {f"data/{name}": "" for name in file["data"].attrs}
    if path.name == "main_data.hdf5" and "episode_0/terminations" in paths:
        raise BadData("it is the data file of a Minari dataset", "Pass the folder that holds its `data` folder.")
    if any(name.endswith(("/block0_values", "/_i_table/index/sorted")) for name in paths):
        raise BadData("it is pandas' own HDF5", "Read it with `pandas.read_hdf`, and save it as Parquet.")

    def open_array(place: Any) -> Any:
        if isinstance(place, np.ndarray):
            return place
        try:
            with guard():
                return _Guarded(h5py.Dataset(hdf5.array_id(file.id, place)), guard)
        except BadData as fault:
            return Unreadable(fault)

    # D4RL keeps the behaviour policy's weights under `metadata`.
    places = {name: name for name in paths if not name.startswith("metadata/")}
    values = {name: np.asarray(value) for name, value in attributes.items()}
    return LazyArrays(values | places, open_array)


def zarr_arrays(path: Path, reading: Reading) -> Arrays:
    try:
        import zarr
    except ImportError:
        raise needs_extra("a Zarr store", "zarr") from None
    with _damage_named(), warnings.catch_warnings(action="ignore"):
        store = zarr.storage.LocalStore(path, read_only=True) if path.is_dir() else zarr.storage.ZipStore(path)
        group = zarr.open_group(store, mode="r")
        reading.stack.callback(store.close)
        members = sorted(group.members(max_depth=hdf5.MAX_DEPTH))
    arrays: dict[str, Any] = {}
    for name, array in members:
        if not isinstance(array, zarr.Array):
            continue
        coding = {key: value for key, value in array.metadata.to_dict().items() if key != "attributes"}
        pickled = BadData(f"{name!r} holds pickled objects, which are never loaded", "Save arrays of numbers.")
        arrays[name] = Unreadable(pickled) if "pickle" in str(coding).lower() else _Guarded(array, _damage_named)
    return arrays
