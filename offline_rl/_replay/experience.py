"""What an online run has seen. Memory holds a ring buffer of the newest steps, and the run's folder holds them all."""

import math
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from offline_rl._replay.columns import Columns
from offline_rl._replay.experience_files import Step, delete_from, episode_start, save_steps, saved_steps
from offline_rl._replay.transitions import BatchOptions, Transitions
from offline_rl._replay.units import Scalers

# Steps wait in memory for the next checkpoint, unless they would take more than this.
MOST_UNSAVED_BYTES = 2**26
_BYTES_AROUND_A_STEP = 1000


class Experience(Transitions):
    """Batches come from the newest `size` steps. A step's position is its row modulo `size`."""

    def __init__(self, scalers: Scalers, options: BatchOptions, size: int, folder: Path) -> None:
        self.size, self.folder = size, folder
        self.rows = self.episodes = 0
        self.open_episode: list[tuple[list[np.ndarray], float]] = []
        """The action and the reward of each step of the episode that is going on."""
        self._unsaved: list[Step] = []
        self._first_unsaved_episode = 0
        fields, capacity = scalers.observations.fields, size + scalers.observations.frames - 1
        # Zeroed memory costs nothing until it is written.
        self._seen, self._taken = (
            [np.zeros((capacity, *field.shape), field.dtype) for field in side]
            for side in (fields, scalers.actions.fields)
        )
        self._reward, self._terminated = np.zeros(capacity, np.float32), np.zeros(capacity, bool)
        wanted = {"return_to_go", "episode_return_to_go"} & set(options.spec.fields)
        self._to_go = {name: torch.zeros(capacity) for name in wanted}
        # For the chains that the ring still holds: the first row and the last observation of each.
        self._chain, self._bounds = 0, np.zeros(17, np.int64)
        self._last = [np.zeros((16, *field.shape), field.dtype) for field in fields]
        self._step_bytes = _BYTES_AROUND_A_STEP + sum(column[0].nbytes for column in self._seen)
        seen, taken, (reward, terminated) = (
            list(map(torch.from_numpy, side)) for side in (self._seen, self._taken, [self._reward, self._terminated])
        )
        columns = Columns(seen, [], [True] * len(fields), taken, reward, terminated, torch.zeros(1), capacity)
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
        position = self.rows % len(self._reward)
        for column, value in zip([*self._seen, *self._taken], [*step.observation, *step.action], strict=True):
            column[position] = value
        self._reward[position], self._terminated[position] = step.reward, step.terminated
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
        room = max(self._chain, 16)
        self._bounds, *self._last = (
            np.concatenate([column[gone:], np.zeros((room, *column.shape[1:]), column.dtype)])
            for column in (self._bounds, *self._last)
        )

    def end_episode(self) -> None:
        capacity, length = len(self._reward), len(self.open_episode)
        for name, column in self._to_go.items():
            rewards = torch.tensor([reward for _, reward in self.open_episode], dtype=torch.float32)
            terminated = torch.full((length,), bool(self._terminated[(self.rows - 1) % capacity]))
            returns = self.returns_of(name, rewards, terminated, torch.tensor([0, length]))[-capacity:]
            column[torch.arange(self.rows - len(returns), self.rows) % capacity] = returns
        self.open_episode = []
        self.episodes, self._chain = self.episodes + 1, self._chain + 1

    def save(self) -> None:
        """Write the steps since the last save as one more file."""
        if self._unsaved:
            save_steps(self.folder, self.rows - len(self._unsaved), self._first_unsaved_episode, self._unsaved)
            self._unsaved = []

    def load(self, rows: int) -> None:
        """Go back to `rows` steps, reading only the files that the ring needs. Later files are deleted."""
        start = episode_start(self.folder, max(rows - len(self._reward), 0))
        for row, episode, step in saved_steps(self.folder, rows, start):
            if row == start:
                self.rows, self.episodes, self._bounds[0] = row, episode, row
            if episode > self.episodes:
                self.end_episode()
            self.remember(step)
        delete_from(self.folder, rows)
