"""What an online run has seen, on disk: a file for each stretch of steps, named by its first row."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from offline_rl._core.tensor_files import DamagedFile, load_tensors, save_tensors

FORMAT_VERSION = 1


class Step(NamedTuple):
    """Observations and actions have an array for each field."""

    observation: Sequence[np.ndarray]
    action: Sequence[np.ndarray]
    reward: float
    terminated: bool
    truncated: bool
    next_observation: Sequence[np.ndarray]


def _part_path(folder: Path, first_row: int) -> Path:
    return folder / f"from-{first_row:013}.safetensors"


def _first_rows(folder: Path) -> list[int]:
    names = (path.stem.removeprefix("from-") for path in folder.glob("from-*.safetensors"))
    return sorted(int(name) for name in names if name.isdecimal())


def _action_name(index: int) -> str:
    return f"action{index or ''}"


def save_steps(folder: Path, first_row: int, first_episode: int, steps: Sequence[Step]) -> None:
    """A next observation is kept only where no row follows that starts from it."""
    ends = [step for step in steps[:-1] if step.terminated or step.truncated] + [steps[-1]]
    arrays = {
        "reward": np.array([step.reward for step in steps], np.float32),
        "terminated": np.array([step.terminated for step in steps], bool),
        "truncated": np.array([step.truncated for step in steps], bool),
    }
    arrays |= {_action_name(n): np.array([step.action[n] for step in steps]) for n in range(len(steps[0].action))}
    for n in range(fields := len(steps[0].observation)):
        arrays[f"observation{n}"] = np.array([step.observation[n] for step in steps])
        arrays[f"last{n}"] = np.array([step.next_observation[n] for step in ends])
    tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
    save_tensors(
        _part_path(folder, first_row), tensors, {"fields": fields, "first_episode": first_episode}, FORMAT_VERSION
    )


def saved_steps(folder: Path, rows: int, start: int = 0) -> Iterator[tuple[int, int, Step]]:
    """Each step below `rows`, after its row and its episode's number, from the file that holds row `start`.

    An episode that a resume could not go on with has no flag at its end.
    """
    done = max((first for first in _first_rows(folder) if first <= start), default=0)
    while done < rows:
        if not (path := _part_path(folder, done)).is_file():
            raise DamagedFile(path, "it is missing")
        tensors, record = load_tensors(path, FORMAT_VERSION)
        part = {name: tensor.numpy() for name, tensor in tensors.items()}
        observations, last = ([part[f"{kind}{n}"] for n in range(record["fields"])] for kind in ("observation", "last"))
        actions = [part[name] for name in itertools.takewhile(part.__contains__, map(_action_name, itertools.count()))]
        chain, count = 0, len(part["reward"])
        for row in range(count):
            reward, terminated, truncated = (part[name][row] for name in ("reward", "terminated", "truncated"))
            ends = bool(terminated or truncated or row == count - 1)
            following = [frames[chain] for frames in last] if ends else [column[row + 1] for column in observations]
            seen, taken = ([column[row, ...] for column in columns] for columns in (observations, actions))
            yield (
                done + row,
                record["first_episode"] + chain,
                Step(seen, taken, reward, terminated, truncated, following),
            )
            chain += ends
        done += count


def episode_start(folder: Path, row: int) -> int:
    """The first row of a file that begins no later than the episode of this row does."""
    firsts = [first for first in _first_rows(folder) if first <= row]
    episode = None
    for first in reversed(firsts[1:]):
        numbers = [number for at, number, _ in saved_steps(folder, first + 1, first) if at <= row]
        episode = numbers[-1] if episode is None else episode
        if numbers[0] < episode:
            return first
    return 0


def delete_from(folder: Path, row: int) -> None:
    for first in _first_rows(folder):
        if first >= row:
            _part_path(folder, first).unlink()
