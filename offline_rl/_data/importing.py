"""Making stores from the user's own files and arrays."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from offline_rl._config.errors import OfflineRLError
from offline_rl._config.files import sha256_of
from offline_rl._config.messages import note
from offline_rl._data import d4rl, hdf5
from offline_rl._data.episodes import BadData, Source
from offline_rl._data.minari_source import HDF5_NAME, MinariSource, file_hashes
from offline_rl._data.staging import create
from offline_rl._data.store import STEPS, Store, column_names
from offline_rl._data.tables.arrays import MemoryTable, NpzTable, ParquetTable
from offline_rl._data.tables.delimited import DelimitedTable
from offline_rl._data.tables.hdf5_layouts import FlatTable, open_hdf5_table
from offline_rl._data.tables.source import Options, TableSource
from offline_rl._data.tables.table import Table


def import_file(
    path: Path, name: str, options: Options, *, decimal: str | None = None, d4rl_name: str | None = None, force: bool
) -> Store:
    if not os.access(path, os.R_OK):
        raise OfflineRLError(f"There is no readable file {path}. Check the path and its permissions.")

    def source(scratch: Path) -> Source:
        origin: dict[str, Any]
        if folder := _minari_folder(path):
            if options != Options(
                dict.fromkeys(options.columns), infos=options.infos, drop_invalid=options.drop_invalid
            ):
                raise BadData("it is a Minari dataset, which describes itself", "Leave out the flags that describe it.")
            origin = {"kind": "import", "file": folder.resolve().name, "files": file_hashes(folder)}
            return MinariSource(folder, origin, infos=options.infos)
        table = _open_table(path, decimal)
        official = d4rl.identify(d4rl_name, path.stem if isinstance(table, FlatTable) else "")
        known = (
            dataclasses.replace(options, **d4rl.import_options(official, options.environment)) if official else options
        )
        origin = {"kind": "import", "file": path.name, "files": {path.name: sha256_of(path)}, "d4rl": official}
        return TableSource(table, known, origin, scratch)

    store = create(name, source, f"import {path}", force=force, drop_invalid=options.drop_invalid)
    _show_first_transitions(store)
    return store


def import_arrays(name: str, arrays: Mapping[str, Any], options: Options, force: bool) -> Store:
    """`arrays` has an entry for each role; an observation may be a mapping of arrays."""
    columns: dict[str, Any] = {}
    for role, value in arrays.items():
        if isinstance(value, Mapping):
            columns |= {f"{role}/{key}": part for key, part in value.items()}
        elif value is not None:
            columns[role] = value
    return create(
        name,
        lambda scratch: TableSource(MemoryTable(columns), options, {"kind": "arrays"}, scratch),
        "import the arrays",
        force=force,
        drop_invalid=options.drop_invalid,
    )


def _minari_folder(path: Path) -> Path | None:
    if path.is_dir():
        return path.resolve().parent if path.name == "data" else path
    if path.name in (HDF5_NAME, "metadata.json") and path.resolve().parent.name == "data":
        return path.resolve().parent.parent
    return None


def _open_table(path: Path, decimal: str | None) -> Table:
    """By the file's first bytes, since names mislead."""
    if not path.is_file():
        raise BadData("it is not a regular file", "Save it to disk first.")
    with path.open("rb") as file:
        start = file.read(1024)
    if start.startswith(b"\x89HDF") or h5py.is_hdf5(path):
        with hdf5.opened(path) as file:
            if "episode_0" in file:
                raise BadData(
                    "it is the data file of a Minari dataset", "Pass the folder that holds its `data` folder."
                )
        return open_hdf5_table(path)
    if start.startswith(b"PAR1"):
        return ParquetTable(path)
    if start.startswith(b"PK"):
        return NpzTable(path)
    if start.startswith(b"\x80"):
        raise BadData("it is a pickle, which is never loaded", "Load it yourself and call offline_rl.import_arrays.")
    if start.startswith(b"version https://git-lfs"):
        raise BadData("it is a Git LFS pointer, not the data", "Run `git lfs pull`.")
    if not start:
        raise BadData("it is empty")
    return DelimitedTable(path, decimal)


def _show_first_transitions(store: Store, count: int = 3) -> None:
    def shown(arrays: list[np.ndarray]) -> str:
        values = np.concatenate([array.ravel()[:5] for array in arrays]).tolist()
        return f"[{', '.join(f'{value:.4g}' for value in values[:4])}{', ...' if len(values) > 4 else ''}]"

    manifest, lines = store.manifest, ["The first transitions, as read:"]
    for row in range(min(count, manifest.transitions)):
        before, action = (
            shown([store.array(column)[row] for column in column_names(f"{STEPS}/{root}", fields)])
            for root, fields in (("observation", manifest.observations), ("action", manifest.actions))
        )
        after = shown([store.next_observations(field, np.array([row])) for field in manifest.observations])
        flags = "".join(
            f", {flag}" for flag in ("terminated", "truncated") if store.array(f"{STEPS}/next/{flag}")[row, 0]
        )
        reward = store.array(f"{STEPS}/next/reward")[row, 0]
        lines.append(f"  {before}, action {action} -> reward {reward:.4g}, next {after}{flags}")
    note("\n".join(lines))
