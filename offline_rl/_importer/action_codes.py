"""Whether each of a log's action columns holds amounts or choices, and which choices there are."""

import math
from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np

from offline_rl._importer.cells import MOST_CATEGORIES, as_code
from offline_rl._importer.readers.table import listed, plain_name
from offline_rl._importer.splitting import Splitter
from offline_rl._importer.spool import Spool
from offline_rl._schema.codec import code_key, listed_codes
from offline_rl._schema.manifest import Code
from offline_rl._store.source import BadData, Notes

# A single action with no more whole values than this could as well be classes as set-points.
MOST_CLASSES = 32

Choices = list[list[Code]]
"""For each element of a column, its codes in their stored order."""


def in_order(codes: Sequence[Code]) -> list[Code]:
    """Numbers first, and then words. The order of the rows does not matter."""
    return sorted(codes, key=lambda code: (isinstance(code, str), code_key(code)))


def discrete_columns(splitter: Splitter, notes: Notes, earlier: Mapping[str, Choices] | None) -> list[str]:
    spool, options = splitter.spool, splitter.options
    names, kind = spool.roles["action"], options.action_type
    worded = [name for name in names if spool.readers[name].is_text or spool.readers[name].categorical]
    if worded and kind == "continuous":
        raise BadData(f"{worded[0]!r} holds categories, so it cannot be continuous", "Leave out --action-type.")
    if not kind and earlier is not None:
        return [name for name in names if name in earlier or name in worded]
    if not kind and not worded:
        if options.action_bounds:
            kind = "continuous"
        elif spool.table.discrete is not None or "action_mask" in spool.roles:
            kind = "continuous" if spool.table.discrete is False else "discrete"
        else:
            kind = _guessed_kind(spool, notes)
    return names if kind == "discrete" else worded


def _guessed_kind(spool: Spool, notes: Notes) -> Literal["continuous", "discrete"]:
    names = spool.roles["action"]
    counted = {n: t.values for n in names if (t := spool.tallies.get(n)) and t.whole and t.values and all(t.values)}
    if len(names) > 1 or len(counted.get(names[0], ())) != 1:
        if few := [name for name, values in counted.items() if all(1 < len(one) <= 8 for one in values)]:
            text = "a few whole numbers, read as amounts; --categorical makes them choices"
            notes.add(listed(list(map(repr, few))), text)
        return "continuous"
    name, (values,) = names[0], counted[names[0]]
    span = f"whole numbers from {min(values):g} to {max(values):g}"
    if spool.table.typed and spool.readers[name].integers and min(values) >= 0 and max(values) < MOST_CLASSES:
        kind: Literal["continuous", "discrete"] = "discrete"
    elif len(values) > MOST_CLASSES or max(values) - min(values) > MOST_CLASSES:
        kind = "continuous"
    else:
        fix = "Pass `--action-type discrete` or `--action-type continuous`."
        raise BadData(f"{name!r} holds {span}, which may be classes or amounts", fix)
    notes.add("", f"{name!r} holds {span}, and is read as {kind}; --action-type changes that")
    return kind


def logged_choices(splitter: Splitter, name: str) -> Choices:
    """The codes that were really taken. A row that is no step may hold a placeholder."""
    spool, reader = splitter.spool, splitter.spool.readers[name]
    field = spool.fields[name]
    if reader.is_text:
        found = [set(map(float, range(len(reader.codes))))]
    elif not (found := (name in spool.tallies and spool.tallies[name].values) or []):
        fix = "Read it as continuous, or round it to fewer."
        raise BadData(f"{name!r} is over the limit of {MOST_CATEGORIES:,} discrete actions", fix)
    if splitter.layout in ("arrival", "autoreset"):
        found = [set() for _ in found]
        for rows in splitter.batches():
            taken = rows.records[field][rows.source[: rows.count][rows.is_step[: rows.count]]]
            for known, values in zip(found, taken.reshape(-1, len(found)).T, strict=True):
                known.update(np.unique(values[np.isfinite(values)]).tolist())
    if not all(found):
        raise BadData(f"{name!r} holds no action")
    return [in_order([reader.codes[int(v)] if reader.is_text else as_code(v) for v in values]) for values in found]


def with_given_codes(name: str, choices: Choices, given: Sequence[str]) -> Choices:
    keys = [code_key(code) for code in given]
    if len(set(keys)) < len(keys):
        raise BadData("--action-codes lists an action twice", "List each once.")
    if unlisted := [code for code in choices[0] if code_key(code) not in keys]:
        raise BadData(f"{name!r} holds {listed_codes(unlisted)}, which --action-codes lacks", "List every action.")
    return [[code if isinstance(key, str) else as_code(key) for code, key in zip(given, keys, strict=True)]]


def fitted_to_mask(spool: Spool, choices: dict[str, Choices], is_given: bool) -> dict[str, Choices]:
    """A mask has a place for every action, also for one that was never taken."""
    names = spool.roles["action_mask"]
    size = sum(math.prod(spool.dtype[spool.fields[name]].shape) for name in names)
    parts = [codes for column in choices.values() for codes in column]
    is_numbered = all(isinstance(code, int) and code >= 0 for codes in parts for code in codes)
    if len(parts) == 1 and not is_given:
        (action,), logged = choices, {plain_name(str(code)): code for code in parts[0]}
        words = [plain_name(name).split("_") for name in names]
        shared = next((n for n, column in enumerate(zip(*words, strict=False)) if len(set(column)) > 1), 0)
        endings = ["_".join(name[shared:]) for name in words]
        if len(names) == size and logged.keys() <= set(endings) and len(set(endings)) == size:
            return {
                action: [[logged.get(end, int(end) if is_numbered and end.isdecimal() else end) for end in endings]]
            }
        if is_numbered and (top := max(map(int, parts[0]))) <= size and (top < size or 0 not in parts[0]):
            return {action: [list(range(top == size, size + (top == size)))]}
    if is_given or not any(isinstance(code, str) for codes in parts for code in codes) or len(parts) > 1:
        if sum(map(len, parts)) == size:
            return choices
        if is_numbered and not is_given and sum(max(map(int, codes)) + 1 for codes in parts) == size:
            return {name: [list(range(max(map(int, c)) + 1)) for c in column] for name, column in choices.items()}
    raise BadData(
        f"its mask has {size} places, and nothing ties them to the actions {'; '.join(map(listed_codes, parts))}",
        "List every action in the mask's order with --action-codes." if len(parts) == 1 else "Give it one for each.",
    )
