"""What an online run has seen: kept in memory, and added to the run's folder at each checkpoint."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from offline_rl._nets.tensor_files import DamagedFile, load_tensors, save_tensors
from offline_rl._replay.columns import Columns
from offline_rl._replay.transitions import Recipe, Transitions, returns_to_go
from offline_rl._replay.units import Units

FORMAT_VERSION = 1


class Step(NamedTuple):
    observation: Sequence[np.ndarray]
    action: Any
    reward: float
    terminated: bool
    truncated: bool
    next_observation: Sequence[np.ndarray]


class _Growing:
    """An array that doubles when a row past its end is set."""

    def __init__(self, shape: tuple[int, ...], dtype: str) -> None:
        self.array = np.zeros((64, *shape), dtype)
        self.tensor = torch.from_numpy(self.array)

    def set(self, row: int, value: Any) -> None:
        if row == len(self.array):
            self.array, old = np.zeros((2 * row, *self.array.shape[1:]), self.array.dtype), self.array
            self.array[:row], self.tensor = old, torch.from_numpy(self.array)
        self.array[row] = value


class Experience(Transitions):
    """Positions go round the newest `window` rows, so that a row keeps its position until it is too old."""

    def __init__(self, units: Units, recipe: Recipe, window: int) -> None:
        fields, action = units.observations.fields, units.actions.field
        self.window, self.rows, self.episodes, self._saved = window, 0, 0, 0
        self._seen, self._last = ([_Growing(field.shape, field.dtype) for field in fields] for _ in range(2))
        self._action, self._bounds = _Growing(action.shape, action.dtype), _Growing((), "int64")
        self._reward, self._returns = _Growing((), "float32"), _Growing((), "float32")
        self._terminated, self._truncated = _Growing((), "bool"), _Growing((), "bool")
        super().__init__(self._current_columns(), units, recipe)

    def _initial_returns(self) -> Tensor:
        return self._returns.tensor

    @property
    def count(self) -> int:
        return min(self.rows, self.window)

    def rows_at(self, positions: Tensor) -> Tensor:
        if self.rows <= self.window:
            return positions
        return positions + (self.rows - 1 - positions) // self.window * self.window

    def add(self, step: Step) -> None:
        for column, value in zip(self._seen, step.observation, strict=True):
            column.set(self.rows, value)
        for column, value in zip(self._last, step.next_observation, strict=True):
            column.set(self.episodes, value)
        columns = self._action, self._reward, self._terminated, self._truncated, self._returns
        for column, scalar in zip(columns, (*step[1:5], -math.inf), strict=True):
            column.set(self.rows, scalar)
        self.rows += 1
        self._bounds.set(self.episodes + 1, self.rows)
        self.columns, self.return_to_go = self._current_columns(), self._returns.tensor
        if step.terminated or step.truncated:
            self.end_episode()

    def end_episode(self) -> None:
        episode = self.open_rows
        self._truncated.array[self.rows - 1] |= not self._terminated.array[self.rows - 1]
        if "return_to_go" in self.recipe.needs:
            rewards, bounds = (
                self.units.rewards(self._reward.tensor[episode]),
                torch.tensor([0, self.rows - episode.start]),
            )
            self._returns.tensor[episode] = returns_to_go(
                rewards, self._terminated.tensor[episode], bounds, self.recipe.discount
            )
        self.episodes += 1

    @property
    def open_rows(self) -> slice:
        """Those of the episode that is going on."""
        return slice(int(self._bounds.array[self.episodes]), self.rows)

    def _current_columns(self) -> Columns:
        observations, last = ([column.tensor for column in side] for side in (self._seen, self._last))
        tensors = self._action.tensor, self._reward.tensor, self._terminated.tensor
        return Columns(observations, last, [True] * len(last), *tensors, self._bounds.tensor[: self.episodes + 2])

    def save(self, folder: Path) -> None:
        """Write the rows since the last save as one more file."""
        if self._saved == self.rows:
            return
        rows, first_chain = slice(self._saved, self.rows), int(self.columns.chains(torch.tensor(self._saved)))
        chains = slice(first_chain, len(self.columns.bounds) - 1)
        names = {
            "action": self._action,
            "reward": self._reward,
            "terminated": self._terminated,
            "truncated": self._truncated,
        }
        tensors = {name: column.tensor[rows].clone() for name, column in names.items()}
        for index, (column, last) in enumerate(zip(self._seen, self._last, strict=True)):
            tensors |= {f"observation{index}": column.tensor[rows].clone(), f"last{index}": last.tensor[chains].clone()}
        record = {"fields": len(self._last), "first_episode": first_chain}
        save_tensors(_part_path(folder, self._saved), tensors, record, FORMAT_VERSION)
        self._saved = self.rows

    def load(self, folder: Path, rows: int) -> None:
        """Read the first `rows` rows back, and delete the files that came after them."""
        for episode, step in saved_steps(folder, rows):
            if episode > self.episodes:
                self.end_episode()
            self.add(step)
        self._saved = rows
        for path in folder.glob("from-*.safetensors"):
            if path.name >= _part_path(folder, rows).name:
                path.unlink()


def _part_path(folder: Path, first_row: int) -> Path:
    return folder / f"from-{first_row:013}.safetensors"


def saved_steps(folder: Path, rows: int) -> Iterator[tuple[int, Step]]:
    """Each step, with its episode's number. An episode that a resume could not go on with has no flag at its end."""
    done = 0
    while done < rows:
        if not (path := _part_path(folder, done)).is_file():
            raise DamagedFile(path, "it is missing")
        tensors, record = load_tensors(path, FORMAT_VERSION)
        part = {name: tensor.numpy() for name, tensor in tensors.items()}
        observations, last = ([part[f"{kind}{n}"] for n in range(record["fields"])] for kind in ("observation", "last"))
        chain, count = 0, len(part["reward"])
        for row in range(count):
            action, reward, *flags = (part[name][row] for name in ("action", "reward", "terminated", "truncated"))
            ends = any(flags) or row == count - 1
            following = [frames[chain] for frames in last] if ends else [column[row + 1] for column in observations]
            step = Step([column[row] for column in observations], action, reward, flags[0], flags[1], following)
            yield record["first_episode"] + chain, step
            chain += ends
        done += count
