"""Whether each of a log's action columns holds amounts or choices, which choices there are, and what fills what."""

import itertools
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from offline_rl._envs.make import build_environment, description_of
from offline_rl._importer.cells import MOST_CATEGORIES, as_code, as_codes, identity
from offline_rl._importer.columns import is_identifier
from offline_rl._importer.episodes import Layout, split_episodes
from offline_rl._importer.ordering import Log
from offline_rl._importer.readers.table import listed, plain_name
from offline_rl._importer.rows import as_matrix
from offline_rl._importer.survey import distinct_values
from offline_rl._schema.codec import code_key, listed_codes
from offline_rl._schema.manifest import Code
from offline_rl._schema.spaces import describe
from offline_rl._store.minari_spaces import with_bounds
from offline_rl._store.source import BadData, Notes

MOST_CLASSES = 32
"""A single action with no more whole values than this could as well be classes as set-points."""
MOST_DISCRETE_ELEMENTS = 256
MASK_KEY = "action_mask"

Choices = list[list[Code]]
"""For each element of a column, its codes in their stored order."""
FieldPath = tuple[str | int, ...]


def in_order(codes: Iterable[Code]) -> list[Code]:
    """Each once: numbers first, and then words. The order of the rows does not matter."""
    return sorted(set(codes), key=lambda code: (isinstance(code_key(code), str), code_key(code), str(code)))


def action_choices(log: Log, layout: Layout, stored: Mapping[str, Choices] | None, notes: Notes) -> dict[str, Choices]:
    """The choices of each discrete action column. `stored` has those of the store that the log is added to."""
    choices = {name: _taken_choices(log, layout, name) for name in _discrete_columns(log, stored, notes)}
    if log.options.action_codes:
        if sum(map(len, choices.values())) != 1:
            raise BadData("--action-codes lists the choices of one action, and it has several", "Leave it out.")
        choices = {name: [_given_codes(name, taken, log.options.action_codes)] for name, (taken,) in choices.items()}
    if "action_mask" not in log.rows.roles:
        return choices
    if not choices:
        raise BadData("it has a mask of legal actions, and no discrete action", "Pass `--action-mask none`.")
    return choices if stored else _fit_to_mask(log, choices)


def _discrete_columns(log: Log, stored: Mapping[str, Choices] | None, notes: Notes) -> list[str]:
    names = log.rows.roles["action"]
    kind = log.options.action_type
    worded = [name for name in names if log.rows.columns[name].is_text or log.rows.columns[name].categorical]
    if worded and kind == "continuous":
        raise BadData(f"{worded[0]!r} holds categories, so it cannot be continuous", "Leave out --action-type.")
    if kind:
        return names if kind == "discrete" else []
    if stored is not None:
        return [name for name in names if name in stored or name in worded]
    if log.options.action_bounds or log.table.discrete is False:
        return worded
    named = [name for name in names if name in worded or _names_choices(log, name)]
    if named:
        return named
    is_discrete = log.table.discrete or "action_mask" in log.rows.roles or _looks_discrete(log, notes)
    return names if is_discrete else []


def _names_choices(log: Log, name: str) -> bool:
    """Whether its name says that its whole numbers are IDs."""
    is_named = is_identifier(name) or re.search("(^|_)(idx|index|item|arm|class|category)$", plain_name(name))
    return bool(is_named) and not any((block["values"][name] % 1 > 0).any() for block in log.rows.blocks())


def _whole_values(log: Log, name: str) -> list[set[float]]:
    """The values of each of the column's elements, if they are all whole numbers; otherwise nothing."""
    size = log.rows.size(name)
    if size > MOST_DISCRETE_ELEMENTS or (next(log.rows.blocks())["values"][name] % 1 > 0).any():
        return []
    elements = distinct_values((block["values"][name] for block in log.rows.blocks()), size) or []
    return elements if all(values and not any(value % 1 for value in values) for values in elements) else []


def _looks_discrete(log: Log, notes: Notes) -> bool:
    whole = {name: _whole_values(log, name) for name in log.rows.roles["action"]}
    if all(parts and all(len(part) == 2 for part in parts) for parts in whole.values()) and _are_switches(log):
        notes.add(listed(map(repr, whole)), "two whole values, read as a choice; --action-type changes that")
        return True
    name, elements = next(iter(whole.items()))
    if len(whole) > 1 or len(elements) != 1:
        few = [repr(name) for name, parts in whole.items() if parts and all(1 < len(part) <= 8 for part in parts)]
        if few:
            notes.add(listed(few), "a few whole numbers, read as amounts; --categorical makes them choices")
        return False
    low = min(elements[0])
    high = max(elements[0])
    finding = f"{name!r} holds whole numbers from {low:g} to {high:g}"
    is_discrete = log.table.typed and log.rows.columns[name].integers and low >= 0 and high < MOST_CLASSES
    is_discrete |= "propensity" in log.rows.roles and len(elements[0]) > 1  # An amount has no probability.
    if not is_discrete and len(elements[0]) <= MOST_CLASSES and high - low <= MOST_CLASSES:
        fix = "Pass `--action-type discrete` or `--action-type continuous`."
        raise BadData(f"{finding}, which may be classes or amounts", fix)
    notes.add(
        "", f"{finding}, and is read as {'discrete' if is_discrete else 'continuous'}; --action-type changes that"
    )
    return is_discrete


def _are_switches(log: Log) -> bool:
    """Whether two-valued actions are each on or off: no one-hot code, and no two amounts that are all a log has."""
    sample = log.rows.sample()
    actions = as_matrix(log.rows.values(sample, "action"), len(sample))
    if actions.shape[1] > 1:
        return len(sample) >= 8 and not (np.nanmin(actions) == 0 and np.nansum(actions, axis=1).max() == 1)
    return len(sample) >= 4 or np.nanmax(actions) - np.nanmin(actions) <= MOST_CLASSES


def _taken_choices(log: Log, layout: Layout, name: str) -> Choices:
    column = log.rows.columns[name]
    taken = (block["values"][name] for block in log.rows.blocks())
    if layout.row_layout in ("arrival", "autoreset"):  # A row that is no step may hold a placeholder.
        taken = (
            marked.of_step(marked.records["values"][name])[: marked.count][marked.is_step[: marked.count]]
            for marked in split_episodes(log, layout)
        )
    elements = distinct_values(taken, log.rows.size(name)) if log.rows.size(name) <= MOST_DISCRETE_ELEMENTS else None
    if not elements:
        fix = "If they are IDs, group them into fewer. If they are amounts, pass `--action-type continuous`."
        raise BadData(f"{name!r} is over the limit of {MOST_CATEGORIES:,} discrete actions", fix)
    if not all(elements):
        raise BadData(f"{name!r} holds no action")
    if column.is_text:
        return [in_order(column.codes[int(position)] for position in elements[0])]
    return [in_order(map(as_code, values)) for values in elements]


def _given_codes(name: str, taken: Sequence[Code], spellings: Sequence[str]) -> list[Code]:
    given = as_codes(spellings)
    identities = set(map(identity, given))
    if len(identities) < len(given):
        raise BadData("--action-codes lists an action twice", "List each once.")
    unlisted = [code for code in taken if identity(code) not in identities]
    if unlisted:
        raise BadData(f"{name!r} holds {listed_codes(unlisted)}, which --action-codes lacks", "List every action.")
    return given


def _fit_to_mask(log: Log, choices: dict[str, Choices]) -> dict[str, Choices]:
    """A mask has a place for every action, also for one that was never taken."""
    mask_names = log.rows.roles["action_mask"]
    size = log.rows.size(*mask_names)
    parts = [codes for column in choices.values() for codes in column]
    is_given = bool(log.options.action_codes)
    is_numbered = not is_given and all(isinstance(code, int) and code >= 0 for codes in parts for code in codes)
    has_words = any(isinstance(code, str) for codes in parts for code in codes)
    if len(parts) == 1 and not is_given:
        (name,) = choices
        taken = {plain_name(str(code)): code for code in parts[0]}
        endings = _endings(mask_names)
        if len(set(endings)) == len(endings) == size and taken.keys() <= set(endings):
            return {name: [[taken.get(end, int(end) if is_numbered and end.isdecimal() else end) for end in endings]]}
        for first in (0, 1):
            if is_numbered and set(parts[0]) <= set(range(first, first + size)):
                return {name: [list(range(first, first + size))]}
    if sum(map(len, parts)) == size and (is_given or not has_words or len(parts) > 1):
        return choices
    if is_numbered and sum(int(codes[-1]) + 1 for codes in parts) == size:
        return {name: [list(range(int(codes[-1]) + 1)) for codes in column] for name, column in choices.items()}
    raise BadData(
        f"its mask has {size} places, and nothing ties them to the actions {'; '.join(map(listed_codes, parts))}",
        "List every action in the mask's order with --action-codes." if len(parts) == 1 else "Give it one for each.",
    )


def _endings(names: Sequence[str]) -> list[str]:
    """`can_left` and `can_right` become `left` and `right`."""
    words = [plain_name(name).split("_") for name in names]
    shared = next((index for index, column in enumerate(zip(*words, strict=False)) if len(set(column)) > 1), 0)
    return ["_".join(name[shared:]) for name in words]


def environment_actions(
    log: Log, spec: dict[str, Any], observations: spaces.Space, coded: Sequence[str]
) -> tuple[spaces.Space, dict[str, FieldPath]]:
    """An environment's action space, and the field that each action column fills. `coded` columns hold own codes."""
    options = log.options
    name = spec["id"]
    check = "Check --env, --d4rl, --observation and --action."
    with build_environment(spec) as environment:
        actions = environment.action_space
        expected = environment.observation_space
        fields = description_of(environment, environment=spec).actions
    if expected.shape and observations.shape and math.prod(expected.shape) != math.prod(observations.shape):
        raise BadData(f"its observations have shape {observations.shape}, and {name}'s {expected.shape}", check)
    if MASK_KEY in getattr(observations, "spaces", ()) and MASK_KEY not in getattr(expected, "spaces", ()):
        fix = "Pass `--action-mask none`, or leave out --env."
        raise BadData(f"it has a mask, and {name}'s observations have no {MASK_KEY!r}", fix)
    if coded:
        raise BadData(f"{coded[0]!r} holds codes that {name} does not know", "Write its numbers, or leave out --env.")
    kinds = {"continuous" if field.kind == "box" else "discrete" for field in fields}
    if options.action_codes or (options.action_type and kinds != {options.action_type}):
        raise BadData(f"{name}'s action is {describe(fields)}", "Leave out --action-type and --action-codes.")

    is_unit_box = all(field.kind != "box" or {*field.low, *field.high} == {-1, 1} for field in fields)
    if log.table.scales_actions and not is_unit_box and abs(log.rows.values(log.rows.sample(), "action")[0]).max() <= 1:
        fault = f"the buffer keeps its actions scaled to between -1 and 1, and {name}'s action is {describe(fields)}"
        raise BadData(fault, "Scale them back before saving, or name an environment with a RescaleAction wrapper.")

    # `grip`, `action_grip` and `action/grip` each fill the key `grip`. Without such names, columns fill fields in turn.
    sizes = {column: log.rows.size(column) for column in log.rows.roles["action"]}
    by_key = {"/".join(map(str, field.path)): field.path for field in fields}
    keys = {column: column.partition("/")[2] or column.removeprefix("action_") for column in sizes}
    if set(keys.values()) <= by_key.keys():
        paths = {column: by_key[key] for column, key in keys.items()}
    else:
        places = [field.path for field in fields for _ in range(field.size)]
        starts = itertools.accumulate(sizes.values(), initial=0)
        paths = {column: places[start] for column, start in zip(sizes, starts, strict=False) if start < len(places)}
    filled = [sum(sizes[column] for column in paths if paths[column] == field.path) for field in fields]
    if filled != [field.size for field in fields] or len(paths) < len(sizes):
        raise BadData(f"its action columns ({listed(sizes)}) do not fit {name}'s action, {describe(fields)}", check)
    return with_bounds(actions, options.action_bounds) if options.action_bounds else actions, paths
