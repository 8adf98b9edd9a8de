"""The checks and repairs that every episode passes on its way into a store."""

from collections.abc import Sequence

import numpy as np

from offline_rl._schema.manifest import Description
from offline_rl._schema.spaces import SpaceField
from offline_rl._store.source import DROP_HINT, BadData, Episode, Notes, Transitions


def checked(episode: Episode, description: Description, notes: Notes, drop_invalid: bool) -> Transitions | None:
    """The episode's transitions in stored types, each with its next observation, and a flag on the last one."""
    name, fields = episode.name, description.observations
    for text in episode.notes:
        notes.add(name, text)
    rewards = _per_step(episode.rewards, name, "rewards")
    steps = len(rewards)
    terminations = _flags(episode.terminations, name, "terminations", steps)
    truncations = _flags(episode.truncations, name, "truncations", steps)
    if truncations[:-1].any():
        raise BadData(f"{name} is truncated at step {truncations.argmax()} of {steps}, so it may span a reset")
    if terminations[:-1].any():
        notes.add(name, "terminated before its last step; the flags are kept, so those steps do not bootstrap")
    if steps and not (terminations[-1] or truncations[-1]):
        notes.add(name, "ends with neither flag, and is stored as truncated")

    values = _Values(name, steps, drop_invalid)
    actions = values.fields(episode.actions, description.actions, "actions")
    keep = np.ones(steps, dtype=bool)
    if episode.next_observations is not None:
        observations = values.fields(episode.observations, fields, "observations")
        following = values.fields(episode.next_observations, fields, "next observations")
    else:
        sequences = values.fields(episode.observations, fields, "observations", chained=True)
        observations, following = [array[:steps] for array in sequences], [array[1:] for array in sequences]
        if steps and any(len(array) == steps for array in sequences):
            notes.add(name, "the last observation is missing, so the last transition is dropped")
            keep[-1] = False
    finite_rewards = values.finite(rewards, "rewards")
    if episode.skipped is not None and episode.skipped.any():
        notes.add(name, "its step counter jumps; the transitions across the gaps are dropped")
        keep &= ~episode.skipped
    if not values.valid.all():
        notes.add(name, "has NaN or infinite values; the transitions that hold them are dropped")
        keep &= values.valid
    if not keep.any():
        notes.add(name, "has no transition, and is left out")
        return None

    rows = slice(None) if keep.all() else np.flatnonzero(keep)
    terminations, truncations = terminations[rows], truncations[rows]
    truncations[-1] |= not terminations[-1]
    logged_steps, logged_return = episode.logged or (steps, rewards[finite_rewards].sum(dtype=np.float64))
    return Transitions(
        [array[rows] for array in observations],
        [array[rows] for array in following],
        [array[rows] for array in actions],
        rewards[rows],
        terminations,
        truncations,
        lengths=np.array([len(terminations)]),
        logged_steps=np.array([logged_steps]),
        logged_returns=np.array([logged_return]),
        infos=_infos(episode, keep),
        propensities=None if episode.propensities is None else episode.propensities[rows],
    )


def _infos(episode: Episode, keep: np.ndarray) -> dict[tuple[str, ...], np.ndarray]:
    """An info of T + 1 rows keeps the row after the last transition too. An unusable one becomes empty."""
    rows, kept = np.flatnonzero(keep), {}
    for path, array in episode.infos.items():
        usable = array.dtype.kind in "biuf" and array.ndim and len(array) - len(keep) in (0, 1)
        kept[path] = array[np.append(rows, rows[-1] + 1) if len(array) > len(keep) else rows] if usable else np.empty(0)
    return kept


class _Values:
    """Casts one episode's arrays, and remembers which steps hold a value that is not finite."""

    def __init__(self, episode: str, steps: int, drop_invalid: bool) -> None:
        self.episode, self.steps, self.drop_invalid = episode, steps, drop_invalid
        self.valid = np.ones(steps, dtype=bool)

    def fields(
        self, arrays: Sequence[np.ndarray], fields: Sequence[SpaceField], root: str, chained: bool = False
    ) -> list[np.ndarray]:
        """With `chained`, each row is also the next observation of the step before."""
        return [self._field(a, field, field.label(root), chained) for a, field in zip(arrays, fields, strict=True)]

    def _field(self, array: np.ndarray, field: SpaceField, label: str, chained: bool) -> np.ndarray:
        values = np.atleast_1d(array) if field.kind == "text" else _numeric(array, self.episode, label)
        if not self.steps <= len(values) <= self.steps + chained:
            raise BadData(f"{self.episode} has {len(values)} {label} for {self.steps} rewards")
        if field.kind == "text":
            return np.array([v.decode(errors="replace") if isinstance(v, bytes) else str(v) for v in values], object)
        if len(values) and _without_ones(values.shape[1:]) != _without_ones(field.shape):
            raise BadData(f"{self.episode} has {label} of shape {values.shape[1:]}, but its space says {field.shape}")
        values = values.reshape(len(values), *field.shape)
        finite = self.finite(values, label)
        if chained:
            self.valid[: len(values) - 1] &= finite[1:]
        cast, wrong = as_stored(values, field)
        if wrong[finite].any():
            raise BadData(f"{self.episode} has {label} that its {field.kind} space does not allow")
        return cast

    def finite(self, values: np.ndarray, label: str) -> np.ndarray:
        """Whether each row is finite as float32."""
        with np.errstate(over="ignore"):
            finite = np.isfinite(values.astype(np.float32, copy=False)) if values.dtype.kind == "f" else np.array(True)
        if finite.all():
            return np.ones(len(values), dtype=bool)
        if not self.drop_invalid:
            where = np.unravel_index(finite.argmin(), finite.shape)
            element = f", element {', '.join(map(str, where[1:]))}" if len(where) > 1 else ""
            fault = f"{self.episode} has {values[where]} in {label} at step {where[0]}{element}: not a finite float32"
            raise BadData(fault, DROP_HINT)
        rows = np.asarray(finite.reshape(len(values), -1).all(axis=1))
        self.valid &= rows[: self.steps]
        return rows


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


def _without_ones(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


def as_stored(values: np.ndarray, field: SpaceField) -> tuple[np.ndarray, np.ndarray]:
    """The values in the field's type, and for each row whether it holds one that the field cannot."""
    with np.errstate(all="ignore"):
        cast = values.astype(field.dtype, copy=False)
    wrong, flat = np.zeros(len(values), dtype=bool), values.reshape(len(values), field.size)
    if cast is not values and field.dtype != "float32":
        wrong |= (cast.reshape(flat.shape) != flat).any(axis=1)
    if field.kind != "box" and field.low:
        low, high = np.array(field.low, dtype=np.float32), np.array(field.high, dtype=np.float32)  # None becomes NaN.
        wrong |= ((flat < low) | (flat > high)).any(axis=1)
    return cast, wrong
