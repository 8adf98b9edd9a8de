"""The seam between sources and the store: a source describes a dataset and yields its episodes."""

import collections
import dataclasses
from collections.abc import Generator, Sequence
from typing import Protocol

import numpy as np

from offline_rl._config.errors import OfflineRLError
from offline_rl._config.manifest import Description
from offline_rl._config.spaces import SpaceField


@dataclasses.dataclass(frozen=True)
class Episode:
    """T steps. Observations and actions have one array for each field of their space."""

    name: str
    observations: Sequence[np.ndarray]  # T + 1 rows
    actions: Sequence[np.ndarray]
    rewards: np.ndarray
    terminations: np.ndarray
    truncations: np.ndarray


class Source(Protocol):
    description: Description
    expected_steps: int
    """For the progress bar; 0 if unknown."""

    def episodes(self) -> Generator[Episode, None, None]: ...


class BadData(OfflineRLError):
    """A fault in a dataset's content. Whoever knows where it came from adds that, and the fix."""


class Notes:
    """Repairs and oddities, counted by kind, with the first few episodes of each."""

    SHOWN = 3

    def __init__(self) -> None:
        self._counts: collections.Counter[str] = collections.Counter()
        self._names: dict[str, list[str]] = collections.defaultdict(list)

    def add(self, episode: str, text: str) -> None:
        self._counts[text] += 1
        if self._counts[text] <= self.SHOWN:
            self._names[text].append(episode)

    def lines(self) -> tuple[str, ...]:
        return tuple(
            f"{', '.join(self._names[text])}{f' and {count - self.SHOWN:,} more' if count > self.SHOWN else ''}: {text}"
            for text, count in self._counts.items()
        )


def checked(episode: Episode, description: Description, notes: Notes) -> Episode | None:
    """The episode in stored types, with a flag on its last step; None if it has no transition."""
    name = episode.name
    rewards = _per_step(episode.rewards, name, "rewards")
    steps = len(rewards)
    terminations = _flags(episode.terminations, name, "terminations", steps)
    truncations = _flags(episode.truncations, name, "truncations", steps)
    actions = _fields(episode.actions, description.actions, name, "actions", {steps})
    observations = _fields(episode.observations, description.observations, name, "observations", {steps, steps + 1})
    _require_finite(rewards, name, "rewards")

    if truncations[:-1].any():
        raise BadData(f"{name} is truncated at step {truncations.argmax()} of {steps}, so it may span a reset")
    if terminations[:-1].any():
        notes.add(name, "terminated before its last step; the flags are kept, so those steps do not bootstrap")
    if steps and any(len(values) == steps for values in observations):
        notes.add(name, "the last observation is missing, so the last transition is dropped")
        steps -= 1
        truncations[steps - 1] = not terminations[steps - 1]
    elif steps and not (terminations[-1] or truncations[-1]):
        notes.add(name, "ends with neither flag, and is stored as truncated")
        truncations[-1] = True
    if not steps:
        notes.add(name, "has no transition, and is left out")
        return None
    if any(_out_of_bounds(values, field) for values, field in zip(actions, description.actions, strict=True)):
        notes.add(name, "has actions outside their bounds; they are stored as they are, and clipped in training")
    return Episode(
        name,
        [values[: steps + 1] for values in observations],
        [values[:steps] for values in actions],
        rewards[:steps],
        terminations[:steps],
        truncations[:steps],
    )


def _numeric(values: np.ndarray, episode: str, label: str) -> np.ndarray:
    values = np.asarray(values)
    if values.dtype.kind not in "biuf":
        raise BadData(f"{episode} has {label} of type {values.dtype}, not numbers")
    if values.ndim == 0:
        raise BadData(f"{episode} has a single value for {label}, not one for each step")
    return values


def _per_step(values: np.ndarray, episode: str, label: str) -> np.ndarray:
    values = _numeric(values, episode, label)
    if values.size != len(values):
        raise BadData(f"{episode} has {label} of shape {values.shape}, not one number for each step")
    return values.reshape(-1)


def _flags(values: np.ndarray, episode: str, label: str, steps: int) -> np.ndarray:
    values = _per_step(values, episode, label)
    if len(values) != steps:
        raise BadData(f"{episode} has {len(values)} {label} for {steps} rewards")
    if values.dtype != bool and not np.isin(values, (0, 1)).all():
        raise BadData(f"{episode} has {label} other than 0 and 1")
    return values.astype(bool)


def _fields(
    arrays: Sequence[np.ndarray], fields: Sequence[SpaceField], episode: str, root: str, lengths: set[int]
) -> list[np.ndarray]:
    stored = []
    for array, field in zip(arrays, fields, strict=True):
        label = field.label(root)
        values = _numeric(array, episode, label)
        if len(values) not in lengths:
            raise BadData(f"{episode} has {len(values)} {label} for {min(lengths)} rewards")
        if len(values) and _without_ones(values.shape[1:]) != _without_ones(field.shape):
            raise BadData(f"{episode} has {label} of shape {values.shape[1:]}, but its space says {field.shape}")
        values = values.reshape(len(values), *field.shape)
        _require_finite(values, episode, label)
        cast = values.astype(field.dtype, copy=False)
        if field.kind != "box" and (_out_of_bounds(values, field) or (cast is not values and (cast != values).any())):
            raise BadData(f"{episode} has {label} that its {field.kind} space does not allow")
        stored.append(cast)
    return stored


def _without_ones(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


def _require_finite(values: np.ndarray, episode: str, label: str) -> None:
    if values.dtype.kind != "f":
        return
    with np.errstate(over="ignore"):
        finite = np.isfinite(values.astype(np.float32, copy=False))
    if not finite.all():
        where = np.unravel_index(finite.argmin(), finite.shape)
        element = f", element {', '.join(map(str, where[1:]))}" if len(where) > 1 else ""
        raise BadData(f"{episode} has {values[where]} in {label} at step {where[0]}{element}: not a finite float32")


def _out_of_bounds(values: np.ndarray, field: SpaceField) -> bool:
    if not field.low:
        return False
    flat = values.reshape(len(values), field.size)
    low, high = np.array(field.low, dtype=np.float32), np.array(field.high, dtype=np.float32)  # None becomes NaN.
    return bool((flat < low).any() or (flat > high).any())
