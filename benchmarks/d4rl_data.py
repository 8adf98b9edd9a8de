"""Twelve datasets in the image of D4RL's (Fu et al. 2020). None is the official file.

The mazes and the random set follow D4RL's own recipes. The others are played by DOPE's SAC snapshots (Fu et al. 2021),
which `--outside` must hold: docs/benchmarks/scores.md says where they are published.
"""

import collections
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import gymnasium as gym
import h5py
import numpy as np
import onnx
from workbench import Workbench, offline_rl

from offline_rl._core.locks import file_lock
from offline_rl._envs.mazes import Maze2d

COLUMNS = ("observations", "actions", "rewards", "next_observations", "terminals", "timeouts")
Policy = Callable[[np.ndarray], np.ndarray]
Cell = tuple[int, int]


class Task(NamedTuple):
    environment: str
    zero: float
    hundred: float
    """The returns that score 0 and 100, as in D4RL."""
    episodes: int = 10


class Recording(NamedTuple):
    steps: int
    snapshots: tuple[int | None, ...] = ()
    """They share the steps equally. None is uniform noise."""
    seed: int = 0


TASKS = {
    "hopper": Task("Hopper-v4", -20.27, 3234.3),
    "walker2d": Task("Walker2d-v4", 1.63, 4592.3),
    "halfcheetah": Task("HalfCheetah-v4", -280.18, 12135),
    "maze2d-umaze": Task("Maze2d-umaze-v1", 23.85, 161.86, episodes=50),
    "maze2d-medium": Task("Maze2d-medium-v1", 13.13, 277.39, episodes=50),
    "maze2d-large": Task("Maze2d-large-v1", 6.7, 273.99, episodes=50),
}
RECORDINGS = {
    "hopper-medium": Recording(1_000_000, (3,)),
    "hopper-early": Recording(400_000, (0, 1, 2, 3)),
    "hopper-expert": Recording(1_000_000, (6,), seed=1),
    "walker2d-medium": Recording(1_000_000, (3,)),
    "walker2d-early": Recording(300_000, (0, 1, 2, 3)),
    "walker2d-expert": Recording(1_000_000, (9,), seed=1),
    "halfcheetah-random": Recording(1_000_000, (None,)),
    "halfcheetah-medium": Recording(1_000_000, (1,)),
    "halfcheetah-expert": Recording(1_000_000, (9,), seed=1),
    "maze2d-umaze": Recording(1_000_000),
    "maze2d-medium": Recording(2_000_000),
    "maze2d-large": Recording(4_000_000),
}
LONGEST_LEGS = {"umaze": 300, "medium": 600, "large": 800}


def task_of(name: str) -> Task:
    return TASKS.get(name) or TASKS[name.partition("-")[0]]


def prepare(bench: Workbench, name: str) -> str:
    """The dataset's ID, once it is recorded and imported. A medium-expert set joins two recordings, as in D4RL."""
    dataset_id = f"bench/{name}-v0"
    robot = name.removesuffix("-medium-expert")
    parts = [name] if robot == name else [f"{robot}-medium", f"{robot}-expert"]
    with file_lock(bench.folder / "locks" / name):
        if not bench.has_store(dataset_id):
            files = [recorded(bench, part) for part in parts]
            offline_rl("import", *files, "--name", dataset_id, "--env", task_of(name).environment)
    return dataset_id


def recorded(bench: Workbench, name: str) -> Path:
    path = bench.folder / "recordings" / f"{name}.hdf5"
    with file_lock(bench.folder / "locks" / path.name):
        if not path.exists():
            path.parent.mkdir(exist_ok=True)
            _write(path, rows_of(bench, name))
    return path


def rows_of(bench: Workbench, name: str) -> Iterator[tuple]:
    steps, snapshots, seed = RECORDINGS[name]
    random = np.random.default_rng(seed)
    robot, _, variant = name.partition("-")
    if robot == "maze2d":
        yield from _wandering(variant, steps, random)
        return
    environment = gym.make(task_of(name).environment)
    for snapshot in snapshots:
        if snapshot is None:
            policy: Policy = lambda _: random.uniform(-1, 1, environment.action_space.shape)  # noqa: E731
        else:
            policy = _sac_policy(bench.outside(f"{robot.removesuffix('2d')}_online_{snapshot}.sampler.onnx"), random)
        yield from _episodes(environment, policy, steps / len(snapshots), random)


def _write(path: Path, rows: Iterator[tuple]) -> None:
    unfinished = path.with_suffix(".part")
    with h5py.File(unfinished, "w") as file:
        for name, column in zip(COLUMNS, zip(*rows, strict=True), strict=True):
            file[name] = np.array(column, bool if name in COLUMNS[-2:] else np.float32)
    unfinished.rename(path)


def _sac_policy(path: Path, random: np.random.Generator) -> Policy:
    """A squashed Gaussian with two ReLU layers. Only the file's weights are read."""
    weights = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in onnx.load(path).graph.initializer}

    def layer(name: str, inputs: np.ndarray) -> np.ndarray:
        return weights[f"{name}.weight"] @ inputs + weights[f"{name}.bias"]

    def act(observation: np.ndarray) -> np.ndarray:
        hidden = np.maximum(layer("fc0", observation.astype(np.float32)), 0)
        hidden = np.maximum(layer("fc1", hidden), 0)
        std = np.exp(layer("last_fc_log_std", hidden).clip(-20, 2))
        return np.tanh(layer("last_fc", hidden) + std * random.normal(size=len(std)))

    return act


def _episodes(environment: gym.Env, policy: Policy, steps: float, random: np.random.Generator) -> Iterator[tuple]:
    while steps > 0:
        observation, _ = environment.reset(seed=int(random.integers(10**6)))
        done = False
        while not done:
            action = policy(observation)
            following, reward, terminated, truncated, _ = environment.step(action)
            yield observation, action, reward, following, terminated, truncated and not terminated
            observation = following
            done = terminated or truncated
            steps -= 1


def _wandering(size: str, steps: int, random: np.random.Generator) -> Iterator[tuple]:
    """One unbroken run between random cells, by PD control with noise. A timeout marks each change of target."""
    maze = Maze2d(size)
    cells = [tuple(cell) for cell in maze.free_cells.tolist()]
    observation, _ = maze.reset(seed=int(random.integers(10**6)))
    waypoints: list[np.ndarray] = []
    age = 0
    for noise in random.normal(0, 0.5, (steps, 2)):
        position, velocity = observation[:2], observation[2:]
        if not waypoints:
            *between, target = _shortest_path(cells, tuple(position.round()), cells[random.integers(len(cells))])
            waypoints = [*(cell - random.uniform(0, 0.2, 2) for cell in map(np.array, between[1:])), np.array(target)]
            age = 0
        offset = waypoints[0] - position
        action = ((10 * offset - velocity).clip(-1, 1) + noise).clip(-1, 1)
        age += 1
        if age > LONGEST_LEGS[size]:
            waypoints.clear()
        elif np.hypot(*offset) < 0.1:
            waypoints.pop(0)
        following, reward, *_ = maze.step(action)
        yield observation, action, reward, following, False, not waypoints
        observation = following


def _shortest_path(cells: list[Cell], start: Cell, target: Cell) -> list[Cell]:
    paths = {start: [start]}
    queue = collections.deque([start])
    while target not in paths:
        row, column = cell = queue.popleft()
        for neighbour in ((row, column - 1), (row, column + 1), (row - 1, column), (row + 1, column)):
            if neighbour in cells and neighbour not in paths:
                paths[neighbour] = [*paths[cell], neighbour]
                queue.append(neighbour)
    return paths[target]
