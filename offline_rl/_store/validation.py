"""The checks and repairs that every episode passes on its way into a store."""

import contextlib
from collections.abc import Generator

import numpy as np

from offline_rl._schema.codec import element_labels
from offline_rl._schema.manifest import Description
from offline_rl._schema.spaces import SpaceField, without_ones
from offline_rl._store.rounding import Rounding
from offline_rl._store.source import DROP_HINT, BadData, Episode, EpisodeSource, Notes, Transitions

_ROUNDING_CURE = (
    "subtract a constant from it in the environment and the data, or pass the arrays to offline_rl.import_arrays, "
    "which does so and keeps its digits"
)


def checked_episodes(source: EpisodeSource, notes: Notes, drop_invalid: bool) -> Generator[Transitions, None, None]:
    description = source.description
    fields = [("observation", field) for field in description.observations]
    fields += [("action", field) for field in description.actions]
    roundings = {position: Rounding(field.size) for position, (_, field) in enumerate(fields) if field.kind == "box"}
    with contextlib.closing(source.episodes()) as episodes:
        for episode in episodes:
            transitions = _EpisodeCheck(episode, notes, drop_invalid).transitions(description)
            if transitions:
                arrays = [*episode.observations, *episode.actions]
                for position, rounding in roundings.items():
                    if arrays[position].dtype != np.float32:
                        rounding.add(arrays[position].astype(np.float64, copy=False))
                yield transitions
    for position, rounding in roundings.items():
        for fault in rounding.faults(element_labels(description, *fields[position]), _ROUNDING_CURE):
            notes.add_fault(fault)


def as_stored(values: np.ndarray, field: SpaceField) -> tuple[np.ndarray, np.ndarray]:
    """The values in the field's type, and for each row whether it holds one that the field cannot."""
    with np.errstate(all="ignore"):
        cast = values.astype(field.dtype, copy=False)
    flat = values.reshape(len(values), field.size)
    wrong = np.zeros(len(values), dtype=bool)
    if cast is not values and field.dtype != "float32":
        wrong |= (cast.reshape(flat.shape) != flat).any(axis=1)
    if field.kind != "box" and field.low:
        low, high = np.array([field.low, field.high], dtype=np.float32)  # None becomes NaN.
        wrong |= ((flat < low) | (flat > high)).any(axis=1)
    return cast, wrong


class _EpisodeCheck:
    def __init__(self, episode: Episode, notes: Notes, drop_invalid: bool) -> None:
        self.episode = episode
        self.notes = notes
        self.drop_invalid = drop_invalid
        self.steps = len(self._numbers(episode.rewards, "rewards"))
        self.finite_steps = np.ones(self.steps, dtype=bool)

    def transitions(self, description: Description) -> Transitions | None:
        """The transitions in stored types, each with its next observation, and a flag on the last one."""
        episode = self.episode
        for text in episode.notes:
            self._note(text)
        rewards = self._per_step(episode.rewards, "rewards")
        terminations, truncations = self._endings()
        actions = [self._field(*pair, "actions") for pair in zip(episode.actions, description.actions, strict=True)]
        pairs = zip(episode.observations, description.observations, strict=True)
        observations = [self._field(*pair, "observations") for pair in pairs]
        finite_rewards = rewards[self._finite_rows(rewards, "rewards")]

        keep = self.finite_steps.copy()
        if self.steps and any(len(array) == self.steps for array in observations):
            self._note("the last observation is missing, so the last transition is dropped")
            keep[-1] = False
        if not self.finite_steps.all():
            self._note("has NaN or infinite values; the transitions that hold them are dropped")
        if not keep.any():
            self._note("has no transition, and is left out")
            return None

        rows = slice(self.steps) if keep.all() else np.flatnonzero(keep)  # A slice copies nothing.
        terminations = terminations[rows]
        truncations = truncations[rows]
        truncations[-1] |= not terminations[-1]
        # The writer leaves out an info that is empty in any episode, and says so.
        infos = {path: array for path, array in episode.infos.items() if self._is_usable_info(array)}
        return Transitions(
            observations=[array[rows] for array in observations],
            next_observations=[array[1:][rows] for array in observations],
            actions=[array[rows] for array in actions],
            rewards=rewards[rows],
            terminations=terminations,
            truncations=truncations,
            lengths=np.array([len(terminations)]),
            logged_steps=np.array([self.steps]),
            logged_returns=np.array([finite_rewards.sum(dtype=np.float64)]),
            infos={path: infos[path][rows] if path in infos else np.empty(0) for path in episode.infos},
            next_infos={path: array[1:][rows] for path, array in infos.items() if len(array) > self.steps},
        )

    def _endings(self) -> tuple[np.ndarray, np.ndarray]:
        terminations = self._flags(self.episode.terminations, "terminations")
        truncations = self._flags(self.episode.truncations, "truncations")
        if truncations[:-1].any():
            raise self._fault(f"is truncated at step {truncations.argmax()} of {self.steps}, so it may span a reset")
        if terminations[:-1].any():
            self._note("terminated before its last step; the flags are kept, so those steps do not bootstrap")
        if self.steps and not (terminations[-1] or truncations[-1]):
            self._note("ends with neither flag, and is stored as truncated")
        return terminations, truncations

    def _field(self, array: np.ndarray, field: SpaceField, root: str) -> np.ndarray:
        label = field.label(root)
        values = np.atleast_1d(array) if field.kind == "text" else self._numbers(array, label)
        most_rows = self.steps + 1 if root == "observations" else self.steps
        if not self.steps <= len(values) <= most_rows:
            raise self._fault(f"has {len(values)} {label} for {self.steps} rewards")
        if field.kind == "text":
            return self._texts(values, label)
        if len(values) and without_ones(values.shape[1:]) != without_ones(field.shape):
            raise self._fault(f"has {label} of shape {values.shape[1:]}, but its space says {field.shape}")
        values = values.reshape(len(values), *field.shape)
        finite = self._finite_rows(values, label)
        if root == "observations":  # Each is also the next observation of the step before.
            self.finite_steps[: len(values) - 1] &= finite[1:]
        cast, wrong = as_stored(values, field)
        if wrong[finite].any():
            raise self._fault(f"has {label} that its {field.kind} space does not allow")
        return cast

    def _finite_rows(self, values: np.ndarray, label: str) -> np.ndarray:
        """Whether each row is finite as float32. The steps of the others are marked in `finite_steps`."""
        with np.errstate(over="ignore"):
            finite = np.isfinite(values.astype(np.float32, copy=False)) if values.dtype.kind == "f" else np.array(True)
        if finite.all():
            return np.ones(len(values), dtype=bool)
        if not self.drop_invalid:
            where = np.unravel_index(finite.argmin(), finite.shape)
            element = f", element {', '.join(map(str, where[1:]))}" if len(where) > 1 else ""
            fault = f"has {values[where]} in {label} at step {where[0]}{element}: not a finite float32"
            raise self._fault(fault, DROP_HINT)
        rows = np.asarray(finite.reshape(len(values), -1).all(axis=1))
        self.finite_steps &= rows[: self.steps]
        return rows

    def _texts(self, values: np.ndarray, label: str) -> np.ndarray:
        try:
            return np.array([value.decode() if isinstance(value, bytes) else str(value) for value in values], object)
        except UnicodeDecodeError:
            raise self._fault(f"has {label} that are not UTF-8 text") from None

    def _numbers(self, values: np.ndarray, label: str) -> np.ndarray:
        if values.dtype.kind not in "biuf":
            raise self._fault(f"has {label} of type {values.dtype}, not numbers")
        if values.ndim == 0:
            raise self._fault(f"has a single value for {label}, not one for each step")
        return values

    def _per_step(self, values: np.ndarray, label: str) -> np.ndarray:
        if self._numbers(values, label).size != len(values):
            raise self._fault(f"has {label} of shape {values.shape}, not one number for each step")
        if len(values) != self.steps:
            raise self._fault(f"has {len(values)} {label} for {self.steps} rewards")
        return values.reshape(-1)

    def _flags(self, values: np.ndarray, label: str) -> np.ndarray:
        values = self._per_step(values, label)
        if values.dtype != bool and not np.isin(values, (0, 1)).all():
            raise self._fault(f"has {label} other than 0 and 1")
        return values.astype(bool)

    def _is_usable_info(self, array: np.ndarray) -> bool:
        is_numeric = array.dtype.kind in "biuf" and array.itemsize <= 8  # torch has no wider type.
        return is_numeric and array.ndim > 0 and len(array) in (self.steps, self.steps + 1)

    def _note(self, text: str) -> None:
        self.notes.add(self.episode.name, text)

    def _fault(self, text: str, fix: str | None = None) -> BadData:
        return BadData(f"{self.episode.name} {text}", fix)
