"""From Minari's serialised spaces to the fields that a store holds."""

import functools
import json
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces
from minari.serialization import deserialize_space, serialize_space

from offline_rl._core.errors import first_line
from offline_rl._schema.manifest import Description
from offline_rl._schema.spaces import SpaceField
from offline_rl._store.source import BadData

MAX_DEPTH = 16
MAX_FIELDS = 512
MAX_ELEMENTS = 2**24


def parse_space(serialised: Any, label: str) -> spaces.Space:
    try:
        parsed = json.loads(serialised) if isinstance(serialised, str) else serialised
        _check_size(parsed, label, depth=0)
        return deserialize_space(parsed)
    except (ValueError, TypeError, KeyError, AttributeError, AssertionError, RecursionError, OverflowError) as error:
        raise BadData(f"its {label} cannot be read ({first_line(error)})") from None


def _check_size(space: dict[str, Any], label: str, depth: int) -> int:
    """Refuse what Minari would choke on, and count the leaves."""
    if space["type"] not in ("Box", "Discrete", "MultiDiscrete", "MultiBinary", "Dict", "Tuple", "Text"):
        raise BadData(f"its {label} holds a {space['type']} space, which is not supported")
    if depth > MAX_DEPTH or math.prod(space.get("shape", ())) > MAX_ELEMENTS:
        raise BadData(f"its {label} is over the limit of {MAX_DEPTH} levels or {MAX_ELEMENTS:,} elements an array")
    children = space.get("subspaces", [])
    children = children.values() if isinstance(children, dict) else children
    leaves = sum(_check_size(child, label, depth + 1) for child in children) or 1
    if leaves > MAX_FIELDS:
        raise BadData(f"its {label} is over the limit of {MAX_FIELDS} arrays")
    return leaves


def leaves(space: spaces.Space, path: tuple[str | int, ...] = ()) -> Iterator[tuple[tuple[str | int, ...], Any]]:
    """Each leaf with its path. Dict keys are sorted, which fixes the order that networks see."""
    if isinstance(space, spaces.Dict):
        for key in sorted(space.spaces):
            yield from leaves(space[key], (*path, key))
    elif isinstance(space, spaces.Tuple):
        for position, child in enumerate(space.spaces):
            yield from leaves(child, (*path, position))
    else:
        yield path, space


def with_bounds(space: spaces.Space, bounds: tuple[float, float] | str) -> spaces.Space:
    """An action space whose boxes have other bounds. `data` gives none, so that a policy spans the logged range."""
    low, high = bounds if isinstance(bounds, tuple) else (-np.inf, np.inf)
    if not any(isinstance(leaf, spaces.Box) for _, leaf in leaves(space)):
        raise BadData("--action-bounds is for amounts, and its actions are all discrete", "Leave it out.")

    def bounded(part: spaces.Space) -> spaces.Space:
        if isinstance(part, spaces.Dict):
            return spaces.Dict({key: bounded(child) for key, child in part.spaces.items()})
        if isinstance(part, spaces.Tuple):
            return spaces.Tuple(map(bounded, part.spaces))
        return spaces.Box(low, high, part.shape, np.float32) if isinstance(part, spaces.Box) else part

    return bounded(space)


def described(observations: spaces.Space, actions: spaces.Space, **facts: Any) -> Description:
    return Description(
        observations=_fields(observations),
        actions=_fields(actions),
        observation_space=serialize_space(observations),
        action_space=serialize_space(actions),
        **facts,
    )


def _fields(space: spaces.Space) -> tuple[SpaceField, ...]:
    fields = tuple(field_of(leaf, path) for path, leaf in leaves(space))
    if not fields or not all(field.size for field in fields):
        raise BadData("its observations or its actions have an empty space")
    return fields


def field_of(space: spaces.Space, path: tuple[str | int, ...] = ()) -> SpaceField:
    field = functools.partial(SpaceField, path=path, shape=tuple(map(int, space.shape or ())))
    if isinstance(space, spaces.Box):
        if space.dtype in (np.uint8, np.bool_) and len(space.shape) >= 2:
            return field(kind="image", high=_bounds(space.high.max()))
        integer = np.dtype(space.dtype).kind != "f"
        return field(kind="box", low=_bounds(space.low), high=_bounds(space.high), integer=integer)
    if isinstance(space, spaces.Discrete):
        return field(kind="discrete", low=_bounds(space.start), high=_bounds(space.start + space.n - 1))
    if isinstance(space, spaces.MultiDiscrete):
        return field(kind="multi_discrete", low=_bounds(space.start), high=_bounds(space.start + space.nvec - 1))
    if isinstance(space, spaces.MultiBinary):
        return field(kind="multi_binary", low=(0,), high=(1,))
    if isinstance(space, spaces.Text):
        return field(kind="text")
    raise BadData(f"it has a {type(space).__name__} space, which is not supported")


def _bounds(values: Any) -> tuple[float | None, ...]:
    # Some environments write "no bound" as the largest float32.
    return tuple(value if abs(value) < 1e38 else None for value in np.asarray(values, dtype=float).ravel().tolist())
