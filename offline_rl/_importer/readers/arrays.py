"""Named arrays as a table, and the layouts of other tools that need more than their grouping."""

import itertools
import math
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from offline_rl._core.errors import first_line
from offline_rl._importer.cells import text_of
from offline_rl._importer.columns import NameRoles
from offline_rl._importer.options import ImportOptions
from offline_rl._importer.readers.grouping import (
    SCALAR_ROLES,
    Arrays,
    Grouper,
    Grouping,
    LazyArrays,
    Window,
    length,
    whole,
)
from offline_rl._importer.readers.table import (
    Chunk,
    Table,
    by_number,
    listed,
    no_such,
    require_few_columns,
    rows_per_chunk,
)
from offline_rl._store.source import BadData, Notes

MAX_DEPTH = 8
LABEL = "(its own groups)"
OGBENCH_ARRAYS = {"observations", "actions", "terminals", "qpos", "qvel", "button_states"}
_STEPWISE = ("observation", "next_observation", "action")
_SPLIT = re.compile(r"(?:^|/)(train(?:ing)?|val(?:id|idation)?|test|eval)/")


class Unreadable:
    """Stands for an array that cannot be read, so that only using it is refused."""

    shape = (0,)
    dtype = np.dtype(object)

    def __init__(self, fault: BadData) -> None:
        self.fault = fault

    def __getitem__(self, _: Any) -> np.ndarray:
        raise self.fault


class ArrayTable(Table):
    """A part's array has a row for each step, or one row more, or a single value for the whole part."""

    obeys: Collection[str] = ("time_axis",)

    def __init__(self, format: str, grouping: Grouping, roles: NameRoles, notes: Notes) -> None:
        self.format = f"{format}, in {grouping.words}" if grouping.words else format
        self.grouping = grouping
        self.name_roles = roles
        self.episodic = grouping.episodic
        self.label = LABEL if grouping.words else None
        first: Arrays = next((arrays for _, arrays in grouping.parts()), {})
        require_few_columns(len(first))
        shapes = {name: first[name].shape for name in first}
        steps = next((shape[0] for name, shape in shapes.items() if shape and roles.of(name) == "action"), 0)
        stepwise = {roles.of(name) for name, shape in shapes.items() if shape} - {None}
        self.names = [name for name in shapes if shapes[name] or self._is_column(name, first[name], stepwise)]
        longer = [
            name for name in self.names if shapes[name][:1] == (steps + 1,) and roles.of(name) not in SCALAR_ROLES
        ]
        self.longer = longer if steps else []
        self.inferred = {} if "next_observation" in stepwise else {f"next_{name}": name for name in self.longer}
        self.names += [*self.inferred, *filter(None, [self.label])]
        self.expected_rows = 0 if self.label else steps
        self.notes = notes.lines()
        self.faults = notes.lines(faults=True)

    def _is_column(self, name: str, value: Any, stepwise_roles: Collection[str | None]) -> bool:
        """Whether a single value counts. An episode's total reward, for one, gives way to its steps' rewards."""
        role = self.name_roles.of(name)
        if role in stepwise_roles:
            return False
        return value.dtype.kind == "U" if role in _STEPWISE else bool(self.label)  # RLlib packs arrays as text.

    def chunks(self, names: Sequence[str], labels: Collection[str]) -> Iterator[Chunk]:
        start = 0
        for pieces in _batched(piece for part in self.grouping.parts() for piece in self._pieces(*part, names)):
            columns = {name: np.concatenate([piece[name] for piece in pieces]) for name in names}
            count = len(columns[names[0]])
            yield Chunk(np.arange(start, start + count), columns)
            start += count

    def _pieces(self, number: int, part: Arrays, names: Sequence[str]) -> Iterator[dict[str, np.ndarray]]:
        place = f"group {number}" if self.label else "it"
        sources = {name: self.inferred.get(name, name) for name in names if name != LABEL}
        arrays = {}
        for name in dict.fromkeys(sources.values()):
            if name not in part:
                raise BadData(f"{place} has no {name!r}, and the first has")
            arrays[name] = part[name]
            if isinstance(arrays[name], Unreadable):
                raise arrays[name].fault
        lengths = {name: length(array) - (name in self.longer) for name, array in arrays.items() if array.shape}
        steps = max(lengths.values(), default=0)
        may_be_single = [name for name in lengths if self.label and self.name_roles.of(name) not in _STEPWISE]
        if any(count != steps and (count != 1 or name not in may_be_single) for name, count in lengths.items()):
            listing = ", ".join(f"{name} {length(arrays[name]):,}" for name in lengths)
            fix = "Give each one a row for every step. The observations may have one more."
            raise BadData(f"{place} has arrays that differ in length ({listing})", fix)
        for name in arrays:
            if lengths.get(name) != steps:
                arrays[name] = self._on_each_step(name, arrays[name], steps)
        size = rows_per_chunk(sum(math.prod(array.shape[1:]) * array.dtype.itemsize for array in arrays.values()))
        for start in range(0, steps, size):
            count = min(size, steps - start)
            values = {name: array[start : start + count + (name in self.longer)] for name, array in arrays.items()}
            piece = {name: values[source][name != source :][:count] for name, source in sources.items()}
            yield piece | {LABEL: np.full(count, number)}

    def _on_each_step(self, name: str, array: Any, steps: int) -> np.ndarray:
        """An episode's one reward or flag belongs to its last step, and any other value to all of them."""
        value = whole(array).reshape(array.shape[1:])
        if self.name_roles.of(name) in SCALAR_ROLES and value.dtype.kind in "biuf":
            return (np.arange(steps) == steps - 1) * value.ravel()[0]
        return np.broadcast_to(value, (steps + (name in self.longer), *value.shape))


def _batched(pieces: Iterable[dict[str, np.ndarray]]) -> Iterator[list[dict[str, np.ndarray]]]:
    """Short episodes are read together, as long as their arrays are alike."""
    for _, alike in itertools.groupby(pieces, lambda piece: [(a.shape[1:], a.dtype) for a in piece.values()]):
        batch = []
        rows = 0
        for piece in alike:
            batch.append(piece)
            rows += len(piece[LABEL])
            if 2 * rows >= rows_per_chunk(sum(array[:1].nbytes for array in piece.values())):
                yield batch
                batch = []
                rows = 0
        if batch:
            yield batch


def flattened(nested: Mapping[Any, Any], depth: int = MAX_DEPTH) -> dict[str, Any]:
    """`{"obs": {"x": 1}}` becomes `{"obs/x": 1}`."""
    if depth < 0:
        raise BadData(f"its objects are over the limit of {MAX_DEPTH} levels")
    flat: dict[str, Any] = {}
    for key, value in nested.items():
        if isinstance(value, Mapping):
            flat |= {f"{key}/{inner}": part for inner, part in flattened(value, depth - 1).items()}
        else:
            flat[str(key)] = value
    return flat


def memory_table(columns: Mapping[str, Any], options: ImportOptions) -> Table:
    try:
        arrays = {name: np.asarray(array) for name, array in flattened(columns).items() if array is not None}
    except (ValueError, TypeError, RuntimeError) as error:
        raise BadData(f"an argument is not an array ({first_line(error)})", "Pass one row for each step.") from None
    return array_table("arrays", arrays, options)


def array_table(format: str, arrays: Arrays, options: ImportOptions) -> ArrayTable:
    roles = NameRoles(options)
    notes = Notes()
    obeyed = ["time_axis"]
    if options.columns:
        arrays = _named_columns(arrays, options.columns)
        obeyed.append("columns")
    chosen = _one_split(arrays, options.split, notes)
    if chosen is not arrays:
        obeyed.append("split")
    table = ArrayTable(format, Grouper(roles, options.time_axis, notes).group(chosen), roles, notes)
    table.obeys = obeyed
    _apply_known_layout(table, chosen)
    return table


def _named_columns(arrays: Arrays, names: Sequence[str]) -> Arrays:
    matrices = [name for name in arrays if arrays[name].shape[1:] == (len(names),)]
    if len(matrices) != 1:
        shapes = listed(f"{name} {arrays[name].shape}" for name in arrays)
        raise BadData(f"--columns needs one matrix of {len(names)} columns, and it has {shapes}", "Check it.")
    matrix = arrays[matrices[0]]
    columns = {name: Window(matrix, range(length(matrix)), place) for place, name in enumerate(names)}
    return {name: arrays[name] for name in arrays if name != matrices[0]} | columns


def _one_split(arrays: Arrays, wanted: str | None, notes: Notes) -> Arrays:
    """robomimic lists each split's episodes under `mask`. Others keep a group for each split."""
    masks = [path.removeprefix("mask/") for path in arrays if path.startswith("mask/")]
    masks = [name for name in masks if arrays[f"mask/{name}"].dtype.kind in "SUO"]
    groups = {match.string: match[1] for match in map(_SPLIT.search, arrays) if match}
    splits = masks or sorted(set(groups.values()))
    if not wanted:
        if masks or len(splits) > 1:
            notes.add("", f"it has the splits {listed(splits)}, and none was chosen; `--split NAME` takes only one")
        return arrays
    if wanted not in splits:
        raise no_such("split", wanted, splits or ["none"])
    if masks:
        episodes = {f"data/{text_of(name)}" for name in whole(arrays[f"mask/{wanted}"])}
        paths = [path for path in arrays if "/".join(path.split("/")[:2]) in episodes or path.count("/") < 2]
    else:
        paths = [path for path in arrays if groups.get(path, wanted) == wanted]
    return LazyArrays({path: path for path in paths}, arrays.__getitem__)


def _apply_known_layout(table: ArrayTable, arrays: Arrays) -> None:
    names = set(table.names)
    has_rewards = any(table.name_roles.of(name) == "reward" for name in names)
    if any(path.startswith("data/demo_") for path in arrays):
        _as_robomimic(table, has_rewards)
        if "data/bddl_file_name" in arrays:
            table.row_layout = "arrival"
            table.notes += ("LIBERO logs what is seen after each action, so it is read with `--row-layout arrival`",)
    elif {"num_episodes", "columns", "actions_0"} <= arrays.keys():
        table.format = "d3rlpy's HDF5"
        table.episodic = True
        table.discrete = arrays["actions_0"].dtype.kind in "iu"
    elif {"discrete_action", "episode_terminals"} <= arrays.keys():
        table.discrete = bool(whole(arrays["discrete_action"]).any())
    elif {"obs", "acts", "indices", "terminal"} <= arrays.keys() and not has_rewards:  # The imitation library.
        table.roles = {"reward": []}
    elif {"done", "terminal"} <= names and arrays.keys() & {"pscore", "step_per_trajectory", "behavior_policy"}:
        table.roles = {"terminated": [], "truncated": ["terminal"]}
        table.notes += ("SCOPE-RL's `terminal` marks the step limit, so it is read as a truncation",)
    elif {"observations", "actions", "terminals"} <= names <= OGBENCH_ARRAYS and _is_periodic(arrays["terminals"]):
        table.format = "OGBench's arrays, whose `terminals` mark where a trajectory was cut off"
        table.roles = {"reward": [], "terminated": [], "end": ["terminals"]}
    table.scales_actions = {"pos", "timeouts"} <= arrays.keys() or "_meta/act" in arrays


def _as_robomimic(table: ArrayTable, has_rewards: bool) -> None:
    if not any(re.match("obs(/|$)", name) for name in table.names):
        lacking = "obs" if has_rewards else "obs and no rewards"
        raise BadData(
            f"its demonstrations have no {lacking}, only {listed(name for name in table.names if name != LABEL)}",
            "It looks like a raw robosuite recording: robomimic's dataset_states_to_obs.py adds them.",
        )
    # The simulator's states, and other forms of the action, are for replaying.
    table.roles = {"observation": sorted((name for name in table.names if re.match("obs(/|$)", name)), key=by_number)}
    table.roles |= {"action": ["actions"]} if "actions" in table.names else {}
    table.roles |= {} if has_rewards else {"reward": []}


def _is_periodic(flags: Any) -> bool:
    """Whether the flags end episodes of one length."""
    ends = np.flatnonzero(whole(flags)) + 1
    return length(flags) in ends[-1:] and len(set(np.diff(ends, prepend=0))) == 1
