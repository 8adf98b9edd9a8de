"""Reading HDF5 files that others wrote, without following anything out of the file."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from offline_rl._core.errors import OfflineRLError, first_line
from offline_rl._core.locks import NO_FLOCK
from offline_rl._store.source import BadData

MAX_READ_BYTES = 2**33
MAX_ARRAYS = 20_000
MAX_DEPTH = 16


@contextlib.contextmanager
def opened(path: Path) -> Iterator[h5py.File]:
    """The file, read-only. Faults in reading it come out as `BadData`."""
    with faults_named(path), open_for_reading(path) as file:
        yield file


@contextlib.contextmanager
def faults_named(path: Path) -> Iterator[None]:
    try:
        yield
    except BlockingIOError:
        raise OfflineRLError(f"Another process is writing {path}. Try again when it has closed the file.") from None
    except PermissionError:
        raise OfflineRLError(f"Cannot read {path}: permission denied. Get read access to it.") from None
    except UnicodeDecodeError as error:
        raise BadData(f"{path.name} holds {error.object[:40]!r}, which is not UTF-8 text") from None
    except (OSError, RuntimeError, KeyError, ValueError, TypeError) as error:
        sizes = re.search(r"truncated file: eof = (\d+).*stored_eof = (\d+)", str(error))
        if sizes:
            raise BadData(f"{path.name} is cut short: it has {int(sizes[1]):,} of {int(sizes[2]):,} bytes") from None
        raise BadData(f"{path.name} is damaged or is not an HDF5 file ({first_line(error)})") from None


def open_for_reading(path: Path) -> h5py.File:
    try:
        file = h5py.File(path, "r")
    except OSError as error:
        if error.errno not in NO_FLOCK:
            raise
        file = h5py.File(path, "r", locking=False)
    # HDF5 otherwise keeps each episode's metadata, and memory grows with the file.
    cache = file.id.get_mdc_config()
    cache.set_initial_size = True
    cache.initial_size = cache.min_size = cache.max_size = 2**20
    file.id.set_mdc_config(cache)
    return file


def member(group: Any, *names: str) -> Any:
    """The low-level object at a path below a low-level group. These calls are twice as fast as h5py's usual ones."""
    for name in names:
        # A slash in a Dict key makes nested groups; each step is checked, as any of them could be a link.
        for part in name.strip("/").encode().split(b"/"):
            if not isinstance(group, h5py.h5g.GroupID) or not part or not group.links.exists(part):
                raise BadData(f"{_name_of(group)} has no {name!r}")
            if group.links.get_info(part).type != h5py.h5l.TYPE_HARD:
                raise BadData(f"{name!r} in {_name_of(group)} is a link, and links are not followed")
            group = h5py.h5o.open(group, part)
    return group


def array_id(group: Any, *names: str) -> Any:
    array = member(group, *names)
    if not isinstance(array, h5py.h5d.DatasetID) or array.shape is None:
        raise BadData(f"{_name_of(array)} is not an array")
    layout = array.get_create_plist()
    if layout.get_external_count() or layout.get_layout() == h5py.h5d.VIRTUAL:
        raise BadData(f"{_name_of(array)} keeps its data in another file, which is not followed")
    return array


def read(group: Any, *names: str) -> np.ndarray:
    array = array_id(group, *names)
    dtype = array.dtype
    shape = array.shape
    if np.prod(shape, dtype=float) * dtype.itemsize > MAX_READ_BYTES:
        raise BadData(f"{_name_of(array)} is over the limit of {MAX_READ_BYTES // 2**30} GiB for one episode's array")
    if dtype.kind not in "biuf":
        return np.asarray(h5py.Dataset(array)[()])
    values = np.empty(shape, dtype)
    array.read(h5py.h5s.ALL, h5py.h5s.ALL, values)
    return values


def array_paths(
    group: Any, most: int = MAX_ARRAYS, scalars: bool = False, depth: int = MAX_DEPTH
) -> list[tuple[str, ...]]:
    """Every array below a group. Links are listed as arrays, so that using one is refused by name."""
    paths: list[tuple[str, ...]] = []
    for raw in group:
        name = raw.decode()
        item = h5py.h5o.open(group, raw) if group.links.get_info(raw).type == h5py.h5l.TYPE_HARD else None
        if isinstance(item, h5py.h5g.GroupID) and depth:
            paths += [(name, *path) for path in array_paths(item, most, scalars, depth - 1)]
        elif item is None or (isinstance(item, h5py.h5d.DatasetID) and (scalars or item.shape)):
            paths.append((name,))
        if len(paths) > most or (isinstance(item, h5py.h5g.GroupID) and not depth):
            raise BadData(f"{_name_of(group)} is over the limit of {most:,} arrays or {MAX_DEPTH} levels")
    return paths


def numbered(group: h5py.Group, prefix: str) -> list[str]:
    """Members named `<prefix><number>`, in order of number: HDF5 lists episode_10 before episode_2."""
    names = [name for name in group if re.fullmatch(rf"{prefix}[0-9]+", name)]
    return sorted(names, key=lambda name: int(name.removeprefix(prefix)))


def _name_of(item: Any) -> str:
    return h5py.h5i.get_name(item).decode().lstrip("/") or "the file"
