"""The HDF5 layouts of D4RL, d3rlpy and robomimic."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from offline_rl._importer.readers.arrays import sliced
from offline_rl._importer.readers.table import Chunk, Table
from offline_rl._sources import hdf5
from offline_rl._store.source import BadData


def open_hdf5_table(path: Path) -> Table:
    with hdf5.opened(path) as file:
        if "num_episodes" in file and "columns" in file:
            return D3rlpyTable(path, file)
        if "data" in file and isinstance(data := hdf5.member(file.id, "data"), h5py.h5g.GroupID):
            return RobomimicTable(path, h5py.Group(data))
        return FlatTable(path, file)


def _array(group: Any, name: str) -> Any:
    return h5py.Dataset(hdf5.array_id(group, name))


class FlatTable(Table):
    def __init__(self, path: Path, file: Any) -> None:
        self.path = path
        # D4RL keeps the behaviour policy's weights under `metadata`.
        self.names = ["/".join(path) for path in hdf5.array_paths(file.id) if path[0] != "metadata"]
        self.format = "d3rlpy's first HDF5 format" if "episode_terminals" in self.names else "D4RL's flat HDF5"
        if "discrete_action" in file:
            self.discrete = bool(hdf5.read(file.id, "discrete_action").any())
        if "rewards" in self.names:
            self.expected_rows = len(_array(file.id, "rewards"))

    def chunks(self, names: Sequence[str], labels: Sequence[str]) -> Iterator[Chunk]:
        with hdf5.opened(self.path) as file:
            yield from sliced({name: _array(file.id, name) for name in names})


class D3rlpyTable(Table):
    format = "d3rlpy's HDF5"
    episodic = True

    def __init__(self, path: Path, file: Any) -> None:
        self.path, self.count = path, int(hdf5.read(file.id, "num_episodes"))
        parts = [name.rpartition("_")[2] for name in file if re.fullmatch(r"observations_0_\d+", name)]
        self.sources = {f"observations/{part}": f"observations_{{}}_{part}" for part in parts}
        self.sources = (self.sources or {"observations": "observations_{}"}) | {
            "actions": "actions_{}",
            "rewards": "rewards_{}",
        }
        self.names = [*self.sources, "terminated", "episode"]
        self.discrete = _array(file.id, "actions_0").dtype.kind in "iu"

    def chunks(self, names: Sequence[str], labels: Sequence[str]) -> Iterator[Chunk]:
        row = 0
        with hdf5.opened(self.path) as file:
            for number in range(self.count):
                arrays = {name: hdf5.read(file.id, source.format(number)) for name, source in self.sources.items()}
                steps = len(arrays["rewards"])
                arrays["terminated"] = (np.arange(steps) == steps - 1) & hdf5.read(
                    file.id, f"terminated_{number}"
                ).any()
                arrays["episode"] = np.full(steps, number)
                yield from sliced({name: arrays[name] for name in names}, row)
                row += steps


class RobomimicTable(Table):
    format = "robomimic's HDF5"
    episodic = True

    def __init__(self, path: Path, data: Any) -> None:
        self.path, self.demos = path, hdf5.numbered(data, "demo_")
        if not self.demos:
            raise BadData("its group 'data' holds no demo_<number>")
        found = ["/".join(path) for path in hdf5.array_paths(hdf5.member(data.id, self.demos[0]))]
        if not any(re.match("obs(/|$)", name) for name in found):
            lacking = "obs" if "rewards" in found else "obs and no rewards"
            raise BadData(
                f"its demonstrations have no {lacking}, only {', '.join(found)}",
                "It looks like a raw robosuite recording: robomimic's dataset_states_to_obs.py adds them.",
            )
        self.roles = {} if "rewards" in found else {"reward": []}
        self.names = [*(name for name in found if name != "states" and not name.startswith("action_")), "episode"]

    def chunks(self, names: Sequence[str], labels: Sequence[str]) -> Iterator[Chunk]:
        row = 0
        with hdf5.opened(self.path) as file:
            for demo in self.demos:
                group = hdf5.member(file.id, "data", demo)
                steps = len(_array(group, "actions"))
                yield from sliced({n: np.full(steps, demo) if n == "episode" else _array(group, n) for n in names}, row)
                row += steps
