"""The HDF5 layouts of D4RL, d3rlpy and robomimic."""

import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from offline_rl._importer.readers.arrays import chunks_of
from offline_rl._importer.readers.table import Chunk, Table
from offline_rl._sources import hdf5
from offline_rl._store.source import BadData


def open_hdf5(path: Path) -> Table:
    with hdf5.opened(path) as file:
        if "episode_0" in file:
            raise BadData("it is the data file of a Minari dataset", "Pass the folder that holds its `data` folder.")
        if "num_episodes" in file and "columns" in file:
            return D3rlpyTable(path, file)
        if "data" in file and isinstance(hdf5.member(file.id, "data"), h5py.h5g.GroupID):
            return RobomimicTable(path, file["data"])
        return FlatTable(path, file)


def _array(group: Any, name: str) -> Any:
    return h5py.Dataset(hdf5.array_id(group, name))


class FlatTable(Table):
    def __init__(self, path: Path, file: Any) -> None:
        self.path = path
        # D4RL keeps the behaviour policy's weights under `metadata`.
        self.names = ["/".join(keys) for keys in hdf5.array_paths(file.id) if keys[0] != "metadata"]
        self.format = "d3rlpy's first HDF5 format" if "episode_terminals" in self.names else "D4RL's flat HDF5"
        if "discrete_action" in file:
            self.discrete = bool(hdf5.read(file.id, "discrete_action").any())
        if "rewards" in self.names:
            self.expected_rows = len(_array(file.id, "rewards"))

    def chunks(self, names: Sequence[str], labels: Collection[str]) -> Iterator[Chunk]:
        with hdf5.opened(self.path) as file:
            yield from chunks_of([{name: _array(file.id, name) for name in names}])


class D3rlpyTable(Table):
    format = "d3rlpy's HDF5"
    episodic = True

    def __init__(self, path: Path, file: Any) -> None:
        self.path = path
        self.count = int(hdf5.read(file.id, "num_episodes"))
        parts = [name.rpartition("_")[2] for name in file if re.fullmatch(r"observations_0_\d+", name)]
        self.templates = {f"observations/{part}": f"observations_{{}}_{part}" for part in parts}
        self.templates = self.templates or {"observations": "observations_{}"}
        self.templates |= {"actions": "actions_{}", "rewards": "rewards_{}"}
        self.names = [*self.templates, "terminated", "episode"]
        self.discrete = _array(file.id, "actions_0").dtype.kind in "iu"

    def chunks(self, names: Sequence[str], labels: Collection[str]) -> Iterator[Chunk]:
        with hdf5.opened(self.path) as file:
            yield from chunks_of(self._episode(file, number, names) for number in range(self.count))

    def _episode(self, file: Any, number: int, names: Sequence[str]) -> dict[str, np.ndarray]:
        arrays = {name: hdf5.read(file.id, template.format(number)) for name, template in self.templates.items()}
        steps = len(arrays["rewards"])
        terminates = hdf5.read(file.id, f"terminated_{number}").any()
        arrays["terminated"] = (np.arange(steps) == steps - 1) & terminates
        arrays["episode"] = np.full(steps, number)
        return {name: arrays[name] for name in names}


class RobomimicTable(Table):
    format = "robomimic's HDF5"
    episodic = True

    def __init__(self, path: Path, data: Any) -> None:
        self.path = path
        self.demos = hdf5.numbered(data, "demo_")
        if not self.demos:
            raise BadData("its group 'data' holds no demo_<number>")
        names = ["/".join(keys) for keys in hdf5.array_paths(hdf5.member(data.id, self.demos[0]))]
        if not any(re.match("obs(/|$)", name) for name in names):
            lacking = "obs" if "rewards" in names else "obs and no rewards"
            raise BadData(
                f"its demonstrations have no {lacking}, only {', '.join(names)}",
                "It looks like a raw robosuite recording: robomimic's dataset_states_to_obs.py adds them.",
            )
        self.roles = {} if "rewards" in names else {"reward": []}
        self.names = [*(name for name in names if name != "states" and not name.startswith("action_")), "episode"]

    def chunks(self, names: Sequence[str], labels: Collection[str]) -> Iterator[Chunk]:
        with hdf5.opened(self.path) as file:
            yield from chunks_of(self._episode(file, demo, names) for demo in self.demos)

    def _episode(self, file: Any, demo: str, names: Sequence[str]) -> dict[str, Any]:
        group = hdf5.member(file.id, "data", demo)
        label = np.full(len(_array(group, "actions")), demo)
        return {name: label if name == "episode" else _array(group, name) for name in names}
