"""Whether an environment's observations and actions mean what the data's do."""

import math
from collections.abc import Iterator, Sequence

import gymnasium as gym
import numpy as np

from offline_rl._envs.packages import NoEnvironment
from offline_rl._schema.manifest import Manifest
from offline_rl._schema.spaces import SpaceField, numeric
from offline_rl._store.minari_spaces import leaves


def require_same_spaces(environment: gym.Env, name: str, dataset: Manifest) -> None:
    for root, field, space in _pairs(environment, dataset):
        if space is None:
            raise NoEnvironment(f"{name} has no {field.label(root)} as one array, but the data has {field.shape}.")
        if mismatch := _mismatch(field, space, is_action=root == "actions"):
            raise NoEnvironment(f"{name} has {field.label(root)} {mismatch[0]}, but the data has {mismatch[1]}.")


def actions_out_of_bounds(environment: gym.Env, dataset: Manifest) -> bool:
    """Whether a policy that keeps to the data's bounds can ask for what the environment does not allow."""
    for root, field, space in _pairs(environment, dataset):
        if root == "actions" and field.kind == "box" and isinstance(space, gym.spaces.Box):
            low, high = np.array(field.low, dtype=float), np.array(field.high, dtype=float)  # No bound becomes NaN.
            slack = 1e-6 * (1 + np.abs(high - low))
            if (low < space.low.ravel() - slack).any() or (high > space.high.ravel() + slack).any():
                return True
    return False


def _pairs(environment: gym.Env, dataset: Manifest) -> Iterator[tuple[str, SpaceField, gym.Space | None]]:
    for root, space, fields in (
        ("observations", environment.observation_space, dataset.observations),
        ("actions", environment.action_space, dataset.actions),
    ):
        found = dict(leaves(space))
        for field in numeric(fields):
            yield root, field, found.get(field.path)


def _mismatch(field: SpaceField, space: gym.Space, is_action: bool) -> tuple[str, str] | None:
    """What the environment has and what the data has, if they differ."""
    shape = space.shape
    # A log's columns are a flat vector, which stands for any shape of that size.
    if shape is None or math.prod(shape) != field.size or _axes(field.shape) not in (_axes(shape), _axes([field.size])):
        return f"of shape {shape}", str(field.shape)
    if field.kind == "box" and (not is_action or isinstance(space, gym.spaces.Box)):
        return None
    if field.kind == "image":
        whole = np.dtype(space.dtype).kind in "uib"
        return None if whole else ("of real numbers", "images of whole numbers")
    theirs, ours = _choices(space), [range(2)] * field.size if field.kind == "multi_binary" else field.categories
    return None if theirs == ours else (f"with {_worded(theirs)}", _worded(ours))


def _axes(shape: Sequence[int]) -> list[int]:
    return [length for length in shape if length != 1]


def _choices(space: gym.Space) -> list[range]:
    if isinstance(space, gym.spaces.Discrete):
        return [range(space.start, space.start + space.n)]
    if isinstance(space, gym.spaces.MultiDiscrete):
        return [range(start, start + n) for start, n in zip(space.start.ravel(), space.nvec.ravel(), strict=True)]
    if isinstance(space, gym.spaces.MultiBinary):
        return [range(2)] * math.prod(space.shape)
    return []


def _worded(choices: list[range]) -> str:
    if not choices:
        return "real numbers"
    listed = ", ".join(f"{values.start} to {values.stop - 1}" for values in choices[:8])
    return f"the choices {listed}{', ...' if len(choices) > 8 else ''}"
