"""A log's spaces, and how each column's values are stored in them."""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from offline_rl._importer import action_codes
from offline_rl._importer.action_codes import Choices, in_order
from offline_rl._importer.cells import as_code
from offline_rl._importer.in_environment import MASK_KEY, FieldPath, environment_actions
from offline_rl._importer.jumps import as_matrix
from offline_rl._importer.readers.table import listed
from offline_rl._importer.splitting import Splitter
from offline_rl._schema import codec as coding
from offline_rl._schema.manifest import Code, Coding, Description, LoggedColumn
from offline_rl._schema.spaces import SpaceField
from offline_rl._store.minari_spaces import described
from offline_rl._store.source import BadData, Notes

NUMBERS_KEY = "observation"


class Encoding:
    """`earlier` describes a store that the log is added to, whose codes and offsets then stay as they are."""

    def __init__(self, splitter: Splitter, notes: Notes, earlier: Description | None) -> None:
        self.splitter, self.spool, self.options, self.notes = splitter, splitter.spool, splitter.options, notes
        self.roles, self.earlier = self.spool.roles, earlier
        self._choices: dict[str, Choices] = {}
        self._gathers_columns = False
        """Whether only the coding can tell a policy which column goes where."""
        self._mask_names = self.roles.get("action_mask", [])
        self._offsets = {name: self._offsets_of(name) for name in (*self.roles["observation"], *self.roles["action"])}

        observations, observation_paths = self._observation_space()
        actions, action_paths = self._in_environment(observations) if self.options.environment else self._action_space()
        self._spaces = described(observations, actions)
        self.action_fields = self._spaces.actions
        self.observation_fields = tuple(
            field.model_copy(update={"is_action_mask": bool(self._mask_names) and field.path == (MASK_KEY,)})
            for field in self._spaces.observations
        )
        self.coding = Coding(
            observations=self._columns(observation_paths, self.observation_fields),
            actions=self._columns(action_paths, self.action_fields),
            fill_forward=self.options.fill_forward or 0,
        )
        self._counts = [count for field in self.action_fields for count in _choice_counts(field)]
        if self._mask_names and (size := sum(map(self._size, self._mask_names))) != sum(self._counts):
            fault = f"its mask has {size} places, and its actions have {sum(self._counts)} choices"
            raise BadData(fault, "Check --action-mask, or pass `--action-mask none`.")

    def description(self, **facts: Any) -> Description:
        sides = {
            "observation": (self.coding.observations, self.observation_fields),
            "action": (self.coding.actions, self.action_fields),
        }
        names = {
            root: [column.name for column in columns]
            for root, (columns, fields) in sides.items()
            if len(fields) == 1 and not fields[0].path and not any(column.shape for column in columns)
        }
        is_plain = not (self.coding.fill_forward or self._mask_names or self._gathers_columns) and not any(
            c.codes or c.offsets or c.missing or c.resized for c in (*self.coding.observations, *self.coding.actions)
        )
        parts = {"observations": self.observation_fields, "element_names": names}
        return self._spaces.model_copy(update=facts | parts | {"coding": None if is_plain else self.coding})

    def observations(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        """From the observation's columns, and then the mask's, to its fields."""
        return self._fields(self.coding.observations, arrays, self.observation_fields)

    def actions(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        return self._fields(self.coding.actions, arrays, self.action_fields)

    def offers_a_choice(self, masks: Sequence[np.ndarray]) -> np.ndarray:
        """Whether each row of the mask's columns leaves every part of the action something legal."""
        legal = as_matrix(masks, len(masks[0])) == 1
        return np.logical_and.reduce(np.logical_or.reduceat(legal, np.cumsum([0, *self._counts[:-1]]), axis=1), axis=1)

    def illegal(self, observations: Sequence[np.ndarray], actions: Sequence[np.ndarray]) -> np.ndarray:
        masks = [
            array for array, field in zip(observations, self.observation_fields, strict=True) if field.is_action_mask
        ]
        if not masks or not len(masks[0]):
            return np.zeros(len(actions[0]), bool)
        places = self._positions(actions) + np.cumsum([0, *self._counts[:-1]])
        return np.take_along_axis(masks[0], places, axis=1).min(axis=1) == 0

    def of_taken_action(self, values: np.ndarray, actions: Sequence[np.ndarray]) -> np.ndarray:
        """From a value for each choice, [rows, choices], that of the logged one; NaN where that is unclear."""
        logged = self._choices.get(self.roles["action"][0], [[]])[0]
        if len(self.action_fields) == len(self._counts) == 1:
            positions = self._positions(actions)
            if values.shape[1] == self._counts[0] and not any(isinstance(code, str) for code in logged):
                return np.take_along_axis(values, positions, axis=1)[:, 0]
            if logged and set(logged) <= set(range(values.shape[1])):
                return np.take_along_axis(values, np.array(logged)[positions], axis=1)[:, 0]
            if values.shape[1] == self._counts[0] and self.options.action_codes:
                return np.take_along_axis(values, positions, axis=1)[:, 0]
        fault = f"{self.roles['propensity'][0]!r} has {values.shape[1]} values a row, and nothing says which is whose"
        if self.options.propensity:
            raise BadData(
                fault, "List the actions in its order with --action-codes, or name a column of single values."
            )
        self.notes.add_fault(f"{fault}, so the propensities are stored as unknown")
        return np.full(len(values), np.nan)

    def mask_order(self) -> str:
        known = [codes for name in self.roles["action"] for codes in self._choices.get(name, ())]
        return "; ".join(coding.listed_codes(codes) for codes in known or [[*range(n)] for n in self._counts])

    def _positions(self, actions: Sequence[np.ndarray]) -> np.ndarray:
        """[rows, discrete parts]: each choice, counted from 0."""
        pairs = zip(actions, self.action_fields, strict=True)
        return np.hstack([a.reshape(len(a), -1) - np.array(f.low, np.int64) for a, f in pairs if f.kind != "box"])

    def _fields(
        self, columns: Sequence[LoggedColumn], arrays: Sequence[np.ndarray], fields: Sequence[SpaceField]
    ) -> list[np.ndarray]:
        stored = []
        for column, array in zip(columns, arrays, strict=True):
            reader = self.spool.readers[column.name]
            # A placeholder in a row that is no step may be among a reader's codes, and not among the column's.
            convert = functools.partial(_encoded_codes if reader.is_text else coding.encoded, column)
            stored.append(reader.logged(array, convert))
        return coding.joined(columns, stored, fields)

    def _shape(self, name: str) -> tuple[int, ...]:
        return self.spool.dtype[self.spool.fields[name]].shape

    def _size(self, name: str) -> int:
        return math.prod(self._shape(name))

    def _columns(self, paths: Mapping[str, FieldPath], fields: Sequence[SpaceField]) -> tuple[LoggedColumn, ...]:
        positions = {field.path: position for position, field in enumerate(fields)}
        # The columns of one field are stored as logged only if all of them are.
        coded = {paths[name] for name in paths if not all(map(_is_stored_as_logged, self._choices.get(name, ())))}
        return tuple(
            LoggedColumn(
                name=name,
                field=positions[path],
                shape=self._shape(name),
                codes=tuple(map(tuple, self._choices[name])) if path in coded else (),
                offsets=() if name in self._choices else self._offsets.get(name, ()),
                missing=self.spool.readers[name].missing,
                resized=name in self.spool.table.resized,
            )
            for name, path in paths.items()
        )

    def _offsets_of(self, name: str) -> tuple[float, ...]:
        if not (tally := self.spool.tallies.get(name)) or self.spool.readers[name].categorical:
            return ()
        offsets, cure = tally.rounding.offsets(), "log its change from row to row, or its value in a shorter period"
        if self.earlier:
            known = self.earlier.coding and (*self.earlier.coding.observations, *self.earlier.coding.actions)
            offsets = np.array(next((c.offsets for c in known or () if c.name == name and c.offsets), 0 * offsets))
            cure = "import all of the files together"
        elif self.options.environment:
            offsets, cure = 0 * offsets, "import it without --env, which stores it less a constant and keeps its digits"
        labels = [f"{name}[{n}]" if self._shape(name) else name for n in range(len(offsets))]
        for fault in tally.rounding.faults(labels, cure, among=offsets == 0):
            self.notes.add_fault(fault)
        return tuple(offsets.tolist()) if offsets.any() else ()

    def _earlier_choices(self, root: str) -> dict[str, Choices] | None:
        if not self.earlier:
            return None
        fields, names = getattr(self.earlier, f"{root}s"), self.roles[root]
        columns = getattr(self.earlier.coding, f"{root}s", None) or [
            LoggedColumn(name=name, field=0, shape=self._shape(name)) for name in names * (len(fields) == 1)
        ]
        ranges = [iter(field.categories) for field in fields]
        found: dict[str, Choices] = {}
        for column in columns:
            stored = list(itertools.islice(ranges[column.field], math.prod(column.shape)))
            found |= {column.name: [list(codes) for codes in column.codes or stored]} if stored else {}
        return found

    def _settle(self, name: str, choices: Choices, earlier: Mapping[str, Choices] | None) -> None:
        """New codes go after the earlier ones, whose stored values must keep their meaning."""
        if earlier and len(known := earlier.get(name, [])) == len(choices):
            keys = [set(map(coding.code_key, codes)) for codes in known]
            choices = [
                [*old, *(code for code in new if coding.code_key(code) not in seen)]
                for old, new, seen in zip(known, choices, keys, strict=True)
            ]
        self._choices[name] = choices
        if respelled := self.spool.readers[name].respelled:
            self.notes.add("", f"in {name!r}, it reads {listed(respelled, 5)}")

    def _discrete_space(self, names: Sequence[str]) -> spaces.Space:
        parts = [codes for name in names for codes in self._choices[name]]
        as_logged = all(map(_is_stored_as_logged, parts))
        starts = [int(codes[0]) if as_logged else 0 for codes in parts]
        if len(parts) == 1:
            return spaces.Discrete(len(parts[0]), start=starts[0])
        return spaces.MultiDiscrete(list(map(len, parts)), start=starts)

    def _joined_shape(self, names: Sequence[str]) -> tuple[int, ...]:
        return (self._shape(names[0]) or (1,)) if len(names) == 1 else (sum(map(self._size, names)),)

    def _observation_box(self, names: Sequence[str]) -> spaces.Box:
        kind = self.spool.dtype[self.spool.fields[names[0]]].base
        if kind.kind != "f" and len(names) == 1:
            return spaces.Box(0, 1 if kind.kind == "b" else 255, self._shape(names[0]), np.uint8)
        return spaces.Box(-np.inf, np.inf, self._joined_shape(names), np.float32)

    def _observation_space(self) -> tuple[spaces.Space, dict[str, FieldPath]]:
        names, earlier = self.roles["observation"], self._earlier_choices("observation")
        for name in names:
            if (reader := self.spool.readers[name]).is_text:
                self._settle(name, [in_order(reader.codes)], earlier)
            elif reader.categorical:
                self._settle(name, self._numeric_categories(name), earlier)
        numbers, shapes = [name for name in names if name not in self._choices], list(map(self._shape, names))
        is_nested = len(names) > 1 and (self.spool.table.episodic or any(len(shape) > 1 for shape in shapes))
        is_nested |= all("/" in name for name in names) and any(shapes)
        groups = [[name] for name in names if is_nested or name in self._choices] + [numbers] * (
            not is_nested and bool(numbers)
        )
        parts = [self._discrete_space(g) if g[0] in self._choices else self._observation_box(g) for g in groups]
        self._gathers_columns = not is_nested and len(groups) > 1
        if len(groups) == 1 and not is_nested and not self._mask_names:
            return parts[0], dict.fromkeys(names, ())

        keys = [group[0].partition("/")[2] or group[0] for group in groups]
        keys = keys if len(set(keys)) == len(keys) else [group[0] for group in groups]
        if not is_nested and (numbers or len(groups) == 1):
            keys = [f"{key}_" if key == NUMBERS_KEY else key for key in keys[:-1]] + [NUMBERS_KEY]
        paths: dict[str, FieldPath] = {name: (key,) for key, group in zip(keys, groups, strict=True) for name in group}
        named = dict(zip(keys, parts, strict=True))
        if self._mask_names:
            named[MASK_KEY] = spaces.MultiBinary(sum(map(self._size, self._mask_names)))
        return spaces.Dict(named), {name: paths[name] for name in names} | dict.fromkeys(self._mask_names, (MASK_KEY,))

    def _numeric_categories(self, name: str) -> Choices:
        found: list[set[float]] = [set() for _ in range(self._size(name))]
        later = dict(zip(self.roles["observation"], self.roles.get("next_observation", ()), strict=False)).get(
            name, name
        )
        for block, column in ((block, column) for block in self.spool.blocks() for column in {name, later}):
            for known, values in zip(found, block[self.spool.fields[column]].reshape(len(block), -1).T, strict=True):
                known.update(np.unique(values[np.isfinite(values)]).tolist())
                if len(known) > action_codes.MOST_CATEGORIES:
                    fault = f"{name!r} is over the limit of {action_codes.MOST_CATEGORIES:,} categories"
                    raise BadData(fault, "Leave it out of --categorical.")
        return [in_order(list(map(as_code, values))) for values in found]

    def _action_space(self) -> tuple[spaces.Space, dict[str, FieldPath]]:
        names, options, earlier = self.roles["action"], self.options, self._earlier_choices("action")
        discrete = action_codes.discrete_columns(self.splitter, self.notes, earlier)
        choices = {name: action_codes.logged_choices(self.splitter, name) for name in discrete}
        if options.action_codes:
            if sum(map(len, choices.values())) != 1:
                raise BadData("--action-codes lists the choices of one action, and it has several", "Leave it out.")
            choices[names[0]] = action_codes.with_given_codes(names[0], choices[names[0]], options.action_codes)
        if self._mask_names and not discrete:
            raise BadData("it has a mask of legal actions, and no discrete action", "Pass `--action-mask none`.")
        if self._mask_names and not earlier:
            choices = action_codes.fitted_to_mask(self.spool, choices, is_given=bool(options.action_codes))
        for name in discrete:
            self._settle(name, choices[name], earlier)
        if len(discrete) == len(names):
            if options.action_bounds:
                raise BadData("--action-bounds is for amounts, and its actions are all discrete", "Leave it out.")
            self._gathers_columns |= len(names) > 1
            return self._discrete_space(names), dict.fromkeys(names, ())
        if not discrete:
            return self._action_box(names), dict.fromkeys(names, ())
        self._gathers_columns = True
        parts = [self._discrete_space([name]) if name in discrete else self._action_box([name]) for name in names]
        return spaces.Tuple(parts), {name: (position,) for position, name in enumerate(names)}

    def _action_box(self, names: Sequence[str]) -> spaces.Box:
        bounds = self.options.action_bounds
        shape = self._joined_shape(names)
        offsets = np.concatenate([self._offsets[name] or np.zeros(self._size(name)) for name in names]).reshape(shape)
        low, high = bounds if isinstance(bounds, tuple) else (-np.inf, np.inf)
        return spaces.Box((low - offsets).astype(np.float32), (high - offsets).astype(np.float32), shape, np.float32)

    def _in_environment(self, observations: spaces.Space) -> tuple[spaces.Space, dict[str, FieldPath]]:
        sizes = {name: self._size(name) for name in self.roles["action"]}
        coded = [name for name in sizes if any(isinstance(code, str) for code in self.spool.readers[name].codes)]
        coded += [name for name, choices in self._choices.items() if not all(map(_is_stored_as_logged, choices))]
        actions, paths = environment_actions(self.options, observations, sizes, coded)
        self._gathers_columns |= len(set(paths.values())) > 1
        return actions, paths


def _is_stored_as_logged(codes: Sequence[Code]) -> bool:
    """Whole numbers in a row, from 0 or below, are a Discrete space as they stand."""
    first = codes[0] if codes else 1
    return isinstance(first, int) and first <= 0 and list(codes) == list(range(first, first + len(codes)))


def _encoded_codes(column: LoggedColumn, logged: np.ndarray) -> np.ndarray:
    if not column.codes:
        return np.array([np.nan if isinstance(code, str) else code for code in logged], np.float64)
    known = {coding.code_key(code): position for position, code in enumerate(column.codes[0])}
    return np.array([known.get(coding.code_key(code), np.nan) for code in logged])


def _choice_counts(field: SpaceField) -> list[int]:
    return [2] * field.size if field.kind == "multi_binary" else list(map(len, field.categories))
