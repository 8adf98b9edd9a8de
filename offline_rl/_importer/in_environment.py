"""Fitting a log's columns to the spaces of the environment that `--env` names."""

import itertools
import math
from collections.abc import Mapping, Sequence

from gymnasium import spaces

from offline_rl._envs.make import build_environment, description_of
from offline_rl._importer.options import Options
from offline_rl._importer.readers.table import listed
from offline_rl._schema.spaces import SpaceField, describe
from offline_rl._store.minari_spaces import with_bounds
from offline_rl._store.source import BadData

MASK_KEY = "action_mask"
_FIX = "Check --env, --d4rl, --observation and --action."

FieldPath = tuple[str | int, ...]


def environment_actions(
    options: Options, observations: spaces.Space, sizes: Mapping[str, int], coded: Sequence[str]
) -> tuple[spaces.Space, dict[str, FieldPath]]:
    """The environment's action space, and the field that each action column fills.

    `sizes` has each action column's number of values, and `coded` the columns that hold codes of the log's own.
    """
    assert options.environment
    with build_environment(options.environment) as environment:
        actions, expected = environment.action_space, environment.observation_space
        name, fields = options.environment["id"], description_of(environment, environment=options.environment).actions
    if expected.shape and observations.shape and math.prod(expected.shape) != math.prod(observations.shape):
        raise BadData(f"its observations have shape {observations.shape}, and {name}'s {expected.shape}", _FIX)
    if _has_mask(observations) and not _has_mask(expected):
        fix = "Pass `--action-mask none`, or leave out --env."
        raise BadData(f"it has a mask, and {name}'s observations have no {MASK_KEY!r}", fix)
    if coded:
        raise BadData(f"{coded[0]!r} holds codes that {name} does not know", "Write its numbers, or leave out --env.")
    kinds = {"continuous" if field.kind == "box" else "discrete" for field in fields}
    if options.action_codes or (options.action_type and kinds != {options.action_type}):
        raise BadData(f"{name}'s action is {describe(fields)}", "Leave out --action-type and --action-codes.")

    paths = _by_key(sizes, fields) or _in_turn(sizes, fields)
    filled = [sum(size for column, size in sizes.items() if paths.get(column) == field.path) for field in fields]
    if filled != [field.size for field in fields] or len(paths) < len(sizes):
        fault = f"its action columns ({listed(list(sizes))}) do not fit {name}'s action, {describe(fields)}"
        raise BadData(fault, _FIX)
    return with_bounds(actions, options.action_bounds) if options.action_bounds else actions, paths


def _has_mask(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Dict) and MASK_KEY in space.spaces


def _by_key(sizes: Mapping[str, int], fields: Sequence[SpaceField]) -> dict[str, FieldPath]:
    """`grip`, `action_grip` and `action/grip` each fill the key `grip`. Empty unless every column has a key."""
    paths = {"/".join(map(str, field.path)): field.path for field in fields}
    keys = {column: column.partition("/")[2] or column.removeprefix("action_") for column in sizes}
    return {column: paths[key] for column, key in keys.items()} if set(keys.values()) <= paths.keys() else {}


def _in_turn(sizes: Mapping[str, int], fields: Sequence[SpaceField]) -> dict[str, FieldPath]:
    places = [field.path for field in fields for _ in range(field.size)]
    starts = itertools.accumulate(sizes.values(), initial=0)
    return {column: places[start] for column, start in zip(sizes, starts, strict=False) if start < len(places)}
