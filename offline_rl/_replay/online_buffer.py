"""What an online run has seen. Memory holds a ring buffer of the newest steps, and the run's folder holds them all.

On disk there is a file for each stretch of steps, named by its first row.
"""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from offline_rl._core.tensor_files import DamagedFile, load_tensors, save_tensors
from offline_rl._policy.scalers import Scalers
from offline_rl._replay.columns import Columns
from offline_rl._replay.transitions import RETURN_FIELDS, BatchOptions, Transitions

FORMAT_VERSION = 1
# Steps wait in memory for the next checkpoint, unless they would take more than this.
MOST_UNSAVED_BYTES = 2**26
_BYTES_AROUND_A_STEP = 1000
_FEWEST_CHAINS = 16


class Step(NamedTuple):
    """Observations and actions have an array for each field."""

    observation: Sequence[np.ndarray]
    action: Sequence[np.ndarray]
    reward: float
    terminated: bool
    truncated: bool
    next_observation: Sequence[np.ndarray]


class OnlineBuffer(Transitions):
    """Batches come from the newest `size` steps. A step's position is its row modulo `size`."""

    def __init__(
        self, scalers: Scalers, options: BatchOptions, size: int, folder: Path, ending_reward: float = 0
    ) -> None:
        """In batches, `ending_reward` is added to the reward of each step that terminates."""
        self.size = size
        self.folder = folder
        self.ending_reward = ending_reward
        self.rows = 0
        self.episodes = 0
        self.open_episode: list[tuple[list[np.ndarray], float]] = []
        """The action and the reward of each step of the episode that is going on."""
        self._unsaved: list[Step] = []
        self._first_unsaved_episode = 0

        # Zeroed memory costs nothing until it is written.
        fields = scalers.observations.fields
        self._capacity = size + scalers.observations.frames - 1
        self._observations_ring = [np.zeros((self._capacity, *field.shape), field.dtype) for field in fields]
        self._actions_ring = [np.zeros((self._capacity, *field.shape), field.dtype) for field in scalers.actions.fields]
        self._reward = np.zeros(self._capacity, np.float32)
        self._terminated = np.zeros(self._capacity, bool)
        self._to_go: dict[str, Tensor] = {
            name: torch.zeros(self._capacity) for name in RETURN_FIELDS if name in options.spec.fields
        }
        self._step_bytes = _BYTES_AROUND_A_STEP + sum(column[0].nbytes for column in self._observations_ring)
        # For the chains that the ring still holds: the first row and the last observation of each.
        self._chain = 0
        self._bounds = np.zeros(_FEWEST_CHAINS + 1, np.int64)
        self._last = [np.zeros((_FEWEST_CHAINS, *field.shape), field.dtype) for field in fields]
        columns = Columns(
            observations=list(map(torch.from_numpy, self._observations_ring)),
            following=[],
            stored_once=[True] * len(fields),
            actions=list(map(torch.from_numpy, self._actions_ring)),
            reward=torch.from_numpy(self._reward),
            terminated=torch.from_numpy(self._terminated),
            bounds=torch.zeros(1),
            capacity=self._capacity,
        )
        super().__init__(columns, scalers, options)

    @property
    def count(self) -> int:
        return min(self.rows, self.size)

    def rows_at(self, positions: Tensor) -> Tensor:
        if self.rows <= self.size:
            return positions
        return positions + (self.rows - 1 - positions) // self.size * self.size

    def positions_of(self, rows: Tensor) -> Tensor:
        return rows % self.size

    def _returns(self, name: str) -> Tensor:
        return self._to_go[name]

    def add(self, step: Step) -> None:
        if not self._unsaved:
            self._first_unsaved_episode = self.episodes
        self._unsaved.append(step)
        self.remember(step)
        if len(self._unsaved) * self._step_bytes > MOST_UNSAVED_BYTES:
            self.save()

    def remember(self, step: Step) -> None:
        """Put a step in the ring alone, and not on disk."""
        position = self.rows % self._capacity
        rings = [*self._observations_ring, *self._actions_ring]
        for column, value in zip(rings, [*step.observation, *step.action], strict=True):
            column[position] = value
        self._reward[position] = step.reward + self.ending_reward * step.terminated
        self._terminated[position] = step.terminated
        for returns in self._to_go.values():
            returns[position] = -math.inf  # Unknown until the episode ends.
        self.open_episode.append(([np.array(part) for part in step.action], float(step.reward)))
        self.rows += 1

        if self._chain == len(self._last[0]):
            self._make_room_for_chains()
        self._bounds[self._chain + 1] = self.rows
        for column, value in zip(self._last, step.next_observation, strict=True):
            column[self._chain] = value
        self.columns.bounds = torch.from_numpy(self._bounds[: self._chain + 2])
        self.columns.following = list(map(torch.from_numpy, self._last))
        if step.terminated or step.truncated:
            self.end_episode()

    def _make_room_for_chains(self) -> None:
        """Forget the chains that have left the ring, and leave as much room again as the others take."""
        gone = max(int(self._bounds.searchsorted(self.rows - self.size, side="right")) - 1, 0)
        self._chain -= gone
        room = max(self._chain, _FEWEST_CHAINS)
        self._bounds, *self._last = (
            np.concatenate([column[gone:], np.zeros((room, *column.shape[1:]), column.dtype)])
            for column in (self._bounds, *self._last)
        )

    def end_episode(self) -> None:
        length = len(self.open_episode)
        terminated = bool(self._terminated[(self.rows - 1) % self._capacity])
        for name, column in self._to_go.items():
            rewards = torch.tensor([reward for _, reward in self.open_episode], dtype=torch.float32)
            if terminated and name == "return_to_go":
                rewards[-1] += self.ending_reward
            returns = self.returns_of(name, rewards, torch.full((length,), terminated), torch.tensor([0, length]))
            returns = returns[-self._capacity :]
            column[torch.arange(self.rows - len(returns), self.rows) % self._capacity] = returns
        self.open_episode = []
        self.episodes += 1
        self._chain += 1

    def save(self) -> None:
        """Write the steps since the last save as one more file."""
        if self._unsaved:
            _save_steps(
                _part_path(self.folder, self.rows - len(self._unsaved)), self._first_unsaved_episode, self._unsaved
            )
            self._unsaved = []

    def load(self, rows: int) -> None:
        """Go back to `rows` steps, reading only the files that the ring needs."""
        start = _episode_start(self.folder, max(rows - self._capacity, 0))
        for row, episode, step in saved_steps(self.folder, rows, start):
            if row == start:
                self.rows = self._bounds[0] = row
                self.episodes = episode
            if episode > self.episodes:
                self.end_episode()
            self.remember(step)

    def delete_later_files(self) -> None:
        for first_row in _first_rows(self.folder):
            if first_row >= self.rows:
                _part_path(self.folder, first_row).unlink()


def _part_path(folder: Path, first_row: int) -> Path:
    return folder / f"from-{first_row:013}.safetensors"


def _first_rows(folder: Path) -> list[int]:
    names = (path.stem.removeprefix("from-") for path in folder.glob("from-*.safetensors"))
    return sorted(int(name) for name in names if name.isdecimal())


def _save_steps(path: Path, first_episode: int, steps: Sequence[Step]) -> None:
    """A next observation is kept only where no row follows that starts from it."""
    ends = [step for step in steps[:-1] if step.terminated or step.truncated] + [steps[-1]]
    arrays = {
        "reward": np.array([step.reward for step in steps], np.float32),
        "terminated": np.array([step.terminated for step in steps], bool),
        "truncated": np.array([step.truncated for step in steps], bool),
    }
    for index in range(len(steps[0].action)):
        arrays[f"action{index or ''}"] = np.array([step.action[index] for step in steps])
    for index in range(len(steps[0].observation)):
        arrays[f"observation{index}"] = np.array([step.observation[index] for step in steps])
        arrays[f"last{index}"] = np.array([step.next_observation[index] for step in ends])
    tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
    save_tensors(path, tensors, {"fields": len(steps[0].observation), "first_episode": first_episode}, FORMAT_VERSION)


def saved_steps(folder: Path, rows: int, start: int = 0) -> Iterator[tuple[int, int, Step]]:
    """Each step below `rows`, after its row and its episode's number, from the file that holds row `start`.

    An episode that a resume could not go on with has no flag at its end.
    """
    first_row = max((first for first in _first_rows(folder) if first <= start), default=0)
    while first_row < rows:
        path = _part_path(folder, first_row)
        if not path.is_file():
            raise DamagedFile(path, "it is missing")
        tensors, record = load_tensors(path, FORMAT_VERSION)
        part = {name: tensor.numpy() for name, tensor in tensors.items()}
        observations = [part[f"observation{index}"] for index in range(record["fields"])]
        last = [part[f"last{index}"] for index in range(record["fields"])]
        actions = [part[f"action{index or ''}"] for index in range(sum(name.startswith("action") for name in part))]
        chain = 0
        for row, reward in enumerate(part["reward"]):
            ends = bool(part["terminated"][row] or part["truncated"][row] or row == len(part["reward"]) - 1)
            step = Step(
                observation=[column[row, ...] for column in observations],
                action=[column[row, ...] for column in actions],
                reward=reward,
                terminated=part["terminated"][row],
                truncated=part["truncated"][row],
                next_observation=[column[chain] for column in last]
                if ends
                else [column[row + 1] for column in observations],
            )
            yield first_row + row, record["first_episode"] + chain, step
            chain += ends
        first_row += len(part["reward"])


def _episode_start(folder: Path, row: int) -> int:
    """The first row of a file that begins no later than the episode of this row does."""
    first_rows = [first for first in _first_rows(folder) if first <= row]
    episode = None
    for first in reversed(first_rows[1:]):
        episodes = [number for at, number, _ in saved_steps(folder, first + 1, first) if at <= row]
        episode = episodes[-1] if episode is None else episode
        if episodes[0] < episode:
            return first
    return 0
