"""MATLAB's files, as named arrays. A struct is a group, and the elements of a struct or cell array are numbered."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from offline_rl._core.errors import first_line
from offline_rl._importer.columns import NameRoles
from offline_rl._importer.options import ImportOptions
from offline_rl._importer.readers.arrays import MAX_DEPTH, Unreadable, flattened
from offline_rl._importer.readers.grouping import SCALAR_ROLES, Arrays, Grouper
from offline_rl._importer.readers.table import needs_extra
from offline_rl._sources import hdf5
from offline_rl._store.source import BadData, Notes

_NUMBERS = ("double", "single", "logical", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)))
_OBJECT = BadData(
    "it holds a MATLAB object, such as a table or a timeseries, which only MATLAB reads",
    "Save it as CSV with `writetable`, or save plain arrays.",
)


def matlab_arrays(path: Path, options: ImportOptions) -> Arrays:
    if h5py.is_hdf5(path):
        with hdf5.opened(path) as file:
            variables = {name: _from_hdf5(file, hdf5.member(file.id, name)) for name in file if name[0] != "#"}
    else:
        variables = dict(_from_scipy_file(path))
    arrays = flattened(variables, 2 * MAX_DEPTH)
    if arrays and all(isinstance(array, Unreadable) for array in arrays.values()):
        raise _OBJECT
    roles = NameRoles(options)
    episodes = list(Grouper(roles, None, Notes()).episode_paths(arrays).values())
    if not episodes:
        return arrays | _steps_first(arrays, [{path: path for path in arrays}], roles)
    arrays |= _steps_first(arrays, episodes, roles)
    columns = {name: [arrays[paths[name]] for paths in episodes if name in paths] for name in episodes[0]}
    shapes = {name: {part.shape for part in parts} for name, parts in columns.items()}
    # An element for each step, as in the Reinforcement Learning Toolbox's experiences.
    stepwise = [name for name in columns if len(shapes[name]) == 1 and min(shapes[name])[:1] in ((), (1,))]
    if len(episodes) > 1 and any(roles.of(name) == "action" for name in stepwise):
        return {name: np.stack([part.reshape(part.shape[1:]) for part in columns[name]]) for name in stepwise}
    return arrays


def _steps_first(arrays: Arrays, episodes: list[dict[str, str]], roles: NameRoles) -> dict[str, Any]:
    """MATLAB has no vectors, and its users put the steps along either axis. A reward or a flag shows how many."""

    def steps_of(paths: dict[str, str]) -> int:
        sizes = [np.prod(arrays[paths[name]].shape) for name in paths if roles.within(name) in SCALAR_ROLES]
        actions = [max(arrays[paths[name]].shape, default=1) for name in paths if roles.within(name) == "action"]
        return int(max(sizes or actions, default=0))

    counts = list(map(steps_of, episodes))
    turned = {}
    for name in episodes[0]:
        parts = {
            paths[name]: (arrays[paths[name]], count)
            for paths, count in zip(episodes, counts, strict=True)
            if name in paths
        }
        if not all(isinstance(array, np.ndarray) and array.ndim > 1 for array, _ in parts.values()):
            continue
        # An axis with as many rows as steps is likelier than one with a row more.
        misfits = [{array.shape[axis] - count for array, count in parts.values()} for axis in (0, -1)]
        is_last = misfits[0] != {0} and (misfits[1] == {0} or (misfits[1] == {1} and misfits[0] != {1}))
        for path, (array, _) in parts.items():
            ordered = np.moveaxis(array, -1, 0) if is_last else array
            squeezed = ordered.reshape(len(ordered), *(size for size in ordered.shape[1:] if size != 1))
            turned[path] = (
                squeezed.reshape(()) if squeezed.size == 1 and max(counts) > 1 and len(episodes) == 1 else squeezed
            )
    return turned


def _numbered(elements: list[Any]) -> Any:
    return elements[0] if len(elements) == 1 else dict(enumerate(elements))


def _from_scipy_file(path: Path) -> Iterator[tuple[str, Any]]:
    try:
        import scipy.io
    except ImportError:
        raise needs_extra("a MATLAB file", "matlab") from None
    try:
        variables = scipy.io.loadmat(path, mat_dtype=True, appendmat=False)
    except Exception as error:  # SciPy's reader raises errors of many kinds.
        raise BadData(f"it is a MATLAB file that is damaged or cut short ({first_line(error)})") from None
    return ((name, _from_scipy(value)) for name, value in variables.items() if not name.startswith("__"))


def _from_scipy(value: Any, depth: int = MAX_DEPTH) -> Any:
    if type(value) is not np.ndarray or not depth:
        return Unreadable(_OBJECT)
    elements = value.ravel("F")
    if value.dtype.names:
        return _numbered([{name: _from_scipy(row[name], depth - 1) for name in value.dtype.names} for row in elements])
    if value.dtype.hasobject:
        return _numbered([_from_scipy(cell, depth - 1) for cell in elements])
    return value.squeeze() if value.dtype.kind == "U" else value


def _from_hdf5(file: h5py.File, item: Any, depth: int = MAX_DEPTH) -> Any:
    """Version 7.3 is HDF5, with the axes reversed, and references in place of cells."""
    is_group = isinstance(item, h5py.h5g.GroupID)
    attributes = (h5py.Group(item) if is_group else h5py.Dataset(item)).attrs
    kind = np.bytes_(attributes.get("MATLAB_class", b"")).decode()
    if not depth or "MATLAB_sparse" in attributes or kind not in ("struct", "cell", "char", "", *_NUMBERS):
        return Unreadable(_OBJECT)
    if is_group:
        fields = {raw.decode(): _from_hdf5(file, hdf5.member(item, raw.decode()), depth - 1) for raw in item}
        if not all(isinstance(field, list) for field in fields.values()):
            return fields
        return _numbered([dict(zip(fields, row, strict=True)) for row in zip(*fields.values(), strict=True)])
    if attributes.get("MATLAB_empty"):
        return np.zeros((0, 0))
    values = hdf5.read(item)
    if kind == "char":
        return np.asarray("".join(map(chr, values.ravel())))
    if not values.dtype.hasobject:
        return values.T.astype(bool) if kind == "logical" else values.T
    elements = [_from_hdf5(file, file[reference].id, depth - 1) for reference in values.ravel()]
    return _numbered(elements) if kind else elements  # With no class, it is one field of a struct array.
