"""A log's spaces, and how each column's values are stored in them."""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from offline_rl._core.lists import abbreviated
from offline_rl._importer.actions import MASK_KEY, Choices, FieldPath, action_choices, environment_actions, in_order
from offline_rl._importer.cells import MAYBE_MISSING, MOST_CATEGORIES, as_code, by_position, identity
from offline_rl._importer.columns import is_identifier
from offline_rl._importer.episodes import Layout
from offline_rl._importer.ordering import Log
from offline_rl._importer.readers.table import listed
from offline_rl._importer.rows import RowFile
from offline_rl._importer.survey import ColumnSurvey, distinct_values
from offline_rl._schema import codec
from offline_rl._schema.manifest import Code, Coding, Description, LoggedColumn
from offline_rl._schema.spaces import SpaceField, choices_of
from offline_rl._store.minari_spaces import described
from offline_rl._store.source import BadData, Notes

NUMBERS_KEY = "observation"

Paths = dict[str, FieldPath]
"""The field that each column fills."""


@dataclasses.dataclass(frozen=True)
class Encoder:
    rows: RowFile
    description: Description
    coding: Coding
    """Unlike the description's, it is there even if the values are stored as logged."""
    choices: Mapping[str, Choices]

    @property
    def choice_counts(self) -> list[int]:
        """How many choices each discrete part of the action has."""
        return [len(choices) for field in self.description.actions for choices in choices_of(field)]

    def observations(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        """From the observation's columns, and then the mask's, to its fields."""
        return self._encode(self.coding.observations, arrays, self.description.observations)

    def actions(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        return self._encode(self.coding.actions, arrays, self.description.actions)

    def chosen(self, actions: Sequence[np.ndarray]) -> np.ndarray:
        """[rows, discrete parts]: the position of each choice in the stored actions, counted from 0."""
        pairs = zip(actions, self.description.actions, strict=True)
        discrete = [(array, field) for array, field in pairs if field.kind != "box"]
        return np.hstack([array.reshape(-1, field.size) - np.array(field.low, np.int64) for array, field in discrete])

    def _encode(
        self, columns: Sequence[LoggedColumn], arrays: Sequence[np.ndarray], fields: Sequence[SpaceField]
    ) -> list[np.ndarray]:
        stored = [self._encode_column(column, array) for column, array in zip(columns, arrays, strict=True)]
        return codec.joined(columns, stored, fields)

    def _encode_column(self, column: LoggedColumn, values: np.ndarray) -> np.ndarray:
        read = self.rows.columns[column.name]
        if not read.is_text:
            return codec.encoded(column, values)
        # A placeholder in a row that is no step may be among the codes that were read, and not among the column's.
        stored: list[Any] = [math.nan if isinstance(code, str) else code for code in read.codes]
        if column.codes:
            known = {identity(code): position for position, code in enumerate(column.codes[0])}
            pairs = zip(read.spellings, read.codes, strict=True)
            stored = [known.get(spelling, known.get(identity(code), math.nan)) for spelling, code in pairs]
        return by_position(np.array([*stored, math.nan]), values)


def build_encoder(
    log: Log,
    layout: Layout,
    surveys: Mapping[str, ColumnSurvey],
    environment: dict[str, Any] | None,
    stored: Description | None,
    copies_store: bool,
    notes: Notes,
) -> Encoder:
    """`stored` describes a store that the log is added to, whose codes and offsets keep their meaning.

    With `copies_store` its values are copied as they are, so no column can gain an offset.
    """
    rows = log.rows
    action_names = rows.roles["action"]
    offsets = _choose_offsets(rows, surveys, stored, bool(environment), copies_store, notes)
    stored_categories = _stored_choices(rows, stored, "observation")
    is_fixed = environment or log.options.categorical == "none"
    identifiers = [] if is_fixed else _identifiers(log, stored_categories, notes)
    choices = _after_stored(_observed_categories(rows, identifiers), stored_categories)
    observations, observation_paths = _observation_space(log, choices)
    if environment:
        coded = [name for name in action_names if any(isinstance(code, str) for code in rows.columns[name].codes)]
        coded += [name for name in choices if not _is_stored_as_logged(choices[name])]
        actions, action_paths = environment_actions(log, environment, observations, coded)
    else:
        stored_choices = _stored_choices(rows, stored, "action")
        choices |= _after_stored(action_choices(log, layout, stored_choices, notes), stored_choices)
        actions, action_paths = _action_space(log, choices, offsets)
    for name in choices:
        _check_spellings(log, name, notes)

    description = described(observations, actions)
    mask_names = rows.roles.get("action_mask", [])
    observation_fields = tuple(
        field.model_copy(update={"is_action_mask": bool(mask_names) and field.path == (MASK_KEY,)})
        for field in description.observations
    )
    coding = Coding(
        observations=_logged_columns(log, observation_paths, observation_fields, choices, offsets),
        actions=_logged_columns(log, action_paths, description.actions, choices, offsets),
        fill_forward=log.options.fill_forward or 0,
    )
    # Where columns are gathered into several fields, only the coding can tell a policy which goes where.
    is_gathered = (
        (len(set(observation_paths.values())) > 1 and not _is_nested(log))
        or len(set(action_paths.values())) > 1
        or (len(action_names) > 1 and action_names[0] in choices)
    )
    columns = (*coding.observations, *coding.actions)
    is_changed = any(column.codes or column.offsets or column.missing or column.resized for column in columns)
    sides = {"observation": observation_paths, "action": action_paths}
    facts = {
        "observations": observation_fields,
        "coding": coding if is_gathered or is_changed or mask_names or coding.fill_forward else None,
        "element_names": {
            side: list(paths) for side, paths in sides.items() if not any([*paths.values(), *map(rows.shape, paths)])
        },
    }
    encoder = Encoder(rows, description.model_copy(update=facts), coding, choices)
    if mask_names and rows.size(*mask_names) != sum(encoder.choice_counts):
        fault = (
            f"its mask has {rows.size(*mask_names)} places, and its actions have {sum(encoder.choice_counts)} choices"
        )
        raise BadData(fault, "Check --action-mask, or pass `--action-mask none`.")
    return encoder


def _logged_columns(
    log: Log, paths: Paths, fields: Sequence[SpaceField], choices: Mapping[str, Choices], offsets: Mapping[str, Any]
) -> tuple[LoggedColumn, ...]:
    positions = {field.path: position for position, field in enumerate(fields)}
    # The columns of one field are stored as logged only if all of them are.
    coded = {paths[name] for name in paths if not _is_stored_as_logged(choices.get(name, []))}
    return tuple(
        LoggedColumn(
            name=name,
            field=positions[path],
            shape=log.rows.shape(name),
            codes=tuple(map(tuple, choices[name])) if path in coded else (),
            offsets=() if name in choices else offsets.get(name, ()),
            missing=log.rows.columns[name].missing,
            resized=name in log.table.resized,
        )
        for name, path in paths.items()
    )


def _is_stored_as_logged(choices: Choices) -> bool:
    """Whole numbers in a row, from 0 or below, are a Discrete space as they stand."""
    for codes in choices:
        first = codes[0] if codes else None
        if not isinstance(first, int) or first > 0 or codes != list(range(first, first + len(codes))):
            return False
    return True


def _choose_offsets(
    rows: RowFile,
    surveys: Mapping[str, ColumnSurvey],
    stored: Description | None,
    is_fixed: bool,
    copies_store: bool,
    notes: Notes,
) -> dict[str, tuple[float, ...]]:
    """What to subtract from each column whose digits float32 would lose. An environment fixes the values."""
    stored_columns = (*stored.coding.observations, *stored.coding.actions) if stored and stored.coding else ()
    stored_offsets = {column.name: column.offsets for column in stored_columns}
    chosen = {}
    for name in (*rows.roles["observation"], *rows.roles["action"]):
        if name not in surveys or rows.columns[name].categorical:
            continue
        offsets = surveys[name].rounding.offsets()
        cure = "log its change from row to row, or its value in a shorter period"
        if is_fixed:
            offsets = np.zeros_like(offsets)
            cure = "import it without --env, which stores it less a constant and keeps its digits"
        elif copies_store or stored_offsets.get(name):
            offsets = np.array(stored_offsets.get(name) or np.zeros_like(offsets))
            cure = "import all of the files together"
        labels = [f"{name}[{index}]" if rows.shape(name) else name for index in range(len(offsets))]
        for fault in surveys[name].rounding.faults(labels, cure, among=offsets == 0):
            notes.add_fault(fault)
        if offsets.any():
            chosen[name] = tuple(offsets.tolist())
    return chosen


def _identifiers(log: Log, stored: Mapping[str, Choices] | None, notes: Notes) -> list[str]:
    """The observed columns of whole numbers whose names say that they are IDs."""
    rows = log.rows
    names = [name for name in rows.roles["observation"] if is_identifier(name) and not rows.shape(name)]
    names = [name for name in names if not rows.columns[name].is_text and not rows.columns[name].categorical]
    names = [name for name in names if name not in rows.roles.get("time", ()) and (stored is None or name in stored)]
    names = [name for name in names if not any((block["values"][name] % 1 > 0).any() for block in rows.blocks())]
    if names:
        notes.add(listed(map(repr, names)), "IDs, read as categories; `--categorical none` reads them as amounts")
    return names


def _observed_categories(rows: RowFile, identifiers: Sequence[str]) -> dict[str, Choices]:
    choices = {}
    observed = rows.roles["observation"]
    for name, next_name in zip(observed, rows.roles.get("next_observation", observed), strict=True):
        if rows.columns[name].is_text:
            choices[name] = [in_order(rows.columns[name].codes)]
        elif rows.columns[name].categorical or name in identifiers:
            arrays = (block["values"][column] for block in rows.blocks() for column in {name, next_name})
            elements = distinct_values(arrays, rows.size(name))
            if elements is None:
                fault = f"{name!r} is over the limit of {MOST_CATEGORIES:,} categories"
                raise BadData(fault, "Leave it out of the observation, or group its values into fewer.")
            choices[name] = [in_order(map(as_code, values)) for values in elements]
        if not all(choices.get(name, ())):
            raise BadData(f"{name!r} holds no category")
    return choices


def _stored_choices(rows: RowFile, stored: Description | None, side: str) -> dict[str, Choices] | None:
    """The choices of each discrete column of a store's `observation` or `action`."""
    if not stored:
        return None
    fields = getattr(stored, f"{side}s")
    columns = getattr(stored.coding, f"{side}s", [])
    if not columns and len(fields) == 1:
        columns = [LoggedColumn(name=name, field=0, shape=rows.shape(name)) for name in rows.roles[side]]
    ranges = [iter(field.categories) for field in fields]
    choices = {}
    for column in columns:
        as_logged = list(itertools.islice(ranges[column.field], math.prod(column.shape)))
        if as_logged:
            choices[column.name] = [list(codes) for codes in column.codes or as_logged]
    return choices


def _after_stored(choices: dict[str, Choices], stored: Mapping[str, Choices] | None) -> dict[str, Choices]:
    """New codes go after the stored ones."""

    def extend(old: list[Code], new: list[Code]) -> list[Code]:
        known = set(map(identity, old))
        codes = [*old, *(code for code in new if identity(code) not in known)]
        has_clash = len(set(map(codec.code_key, codes))) < len(codes)
        return list(map(str, codes)) if has_clash else codes

    extended = dict(choices)
    for name, old in (stored or {}).items():
        if len(choices.get(name, ())) == len(old):
            extended[name] = list(map(extend, old, choices[name]))
    return extended


def _check_spellings(log: Log, name: str, notes: Notes) -> None:
    column = log.rows.columns[name]
    if column.respellings:
        notes.add("", f"in {name!r}, it reads {abbreviated(column.respellings, 5)}")
    for text in column.spellings:
        if text.lower() in MAYBE_MISSING:
            notes.add("", f"in {name!r}, {text!r} is a category; if it marks a missing value, pass `--missing {text}`")
        # One --encoding holds for all of a log's files, and almost any bytes are valid in an encoding like cp1252.
        garbled = text.encode().decode(log.options.encoding or "utf-8", errors="ignore").strip()
        if garbled != text and not text.isascii() and garbled in column.spellings:
            fault = f"{name!r} holds both {text!r} and {garbled!r}, so some of its files are UTF-8"
            raise BadData(fault, "Append those on their own, with `--encoding utf-8`.")


def _is_nested(log: Log) -> bool:
    """Whether each observed column stays an array of its own, under its name."""
    names = log.rows.roles["observation"]
    shapes = list(map(log.rows.shape, names))
    if all("/" in name for name in names) and any(shapes):
        return True
    return len(names) > 1 and (log.table.episodic or any(len(shape) > 1 for shape in shapes))


def _observation_space(log: Log, choices: Mapping[str, Choices]) -> tuple[spaces.Space, Paths]:
    rows = log.rows
    names = rows.roles["observation"]
    mask_names = rows.roles.get("action_mask", [])
    is_nested = _is_nested(log)
    groups = [[name] for name in names if is_nested or name in choices]
    numbers = [name for name in names if not is_nested and name not in choices]
    if numbers:
        groups.append(numbers)
    parts = [_discrete_space(group, choices) if group[0] in choices else _observed_box(rows, group) for group in groups]
    if len(groups) == 1 and not is_nested and not mask_names:
        return parts[0], dict.fromkeys(names, ())

    keys = [group[0].partition("/")[2] or group[0] for group in groups]
    if len(set(keys)) < len(keys):
        keys = [group[0] for group in groups]
    if not is_nested and (numbers or len(groups) == 1):
        keys = [f"{key}_" if key == NUMBERS_KEY else key for key in keys[:-1]] + [NUMBERS_KEY]
    key_of = {name: key for key, group in zip(keys, groups, strict=True) for name in group}
    paths: Paths = {name: (key_of[name],) for name in names}
    named = dict(zip(keys, parts, strict=True))
    if mask_names:
        named[MASK_KEY] = spaces.MultiBinary(rows.size(*mask_names))
    return spaces.Dict(named), paths | dict.fromkeys(mask_names, (MASK_KEY,))


def _action_space(log: Log, choices: Mapping[str, Choices], offsets: Mapping[str, Any]) -> tuple[spaces.Space, Paths]:
    names = log.rows.roles["action"]
    bounds = log.options.action_bounds

    def box(group: Sequence[str]) -> spaces.Box:
        shifts = np.concatenate([offsets.get(name) or np.zeros(log.rows.size(name)) for name in group])
        shifts = shifts.reshape(_joined_shape(log.rows, group))
        low, high = bounds if isinstance(bounds, tuple) else (-np.inf, np.inf)
        return spaces.Box((low - shifts).astype(np.float32), (high - shifts).astype(np.float32))

    if all(name in choices for name in names):
        if bounds:
            raise BadData("--action-bounds is for amounts, and its actions are all discrete", "Leave it out.")
        return _discrete_space(names, choices), dict.fromkeys(names, ())
    if not any(name in choices for name in names):
        return box(names), dict.fromkeys(names, ())
    parts = [_discrete_space([name], choices) if name in choices else box([name]) for name in names]
    return spaces.Tuple(parts), {name: (position,) for position, name in enumerate(names)}


def _discrete_space(names: Sequence[str], choices: Mapping[str, Choices]) -> spaces.Space:
    parts = [codes for name in names for codes in choices[name]]
    starts = [int(codes[0]) for codes in parts] if _is_stored_as_logged(parts) else [0] * len(parts)
    if len(parts) == 1:
        return spaces.Discrete(len(parts[0]), start=starts[0])
    return spaces.MultiDiscrete(list(map(len, parts)), start=starts)


def _observed_box(rows: RowFile, names: Sequence[str]) -> spaces.Box:
    kind = np.dtype(rows.formats[names[0]][0]).kind
    if kind != "f" and len(names) == 1:
        return spaces.Box(0, 1 if kind == "b" else 255, rows.shape(names[0]), np.uint8)
    return spaces.Box(-np.inf, np.inf, _joined_shape(rows, names), np.float32)


def _joined_shape(rows: RowFile, names: Sequence[str]) -> tuple[int, ...]:
    return rows.shape(names[0]) if len(names) == 1 and rows.shape(names[0]) else (rows.size(*names),)
