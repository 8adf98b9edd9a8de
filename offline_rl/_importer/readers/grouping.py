"""How steps lie in a set of named arrays: a group or a numbered array for each episode, episodes end to end beside an
index, several series along a second axis, or a ring buffer. Each way gives parts, whose arrays have a row a step.
"""

import collections
import dataclasses
import functools
import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from offline_rl._importer.columns import FLAG_ROLES, NameRoles
from offline_rl._importer.readers.table import by_number, plain_name
from offline_rl._store.source import BadData, Notes

Arrays = Mapping[str, Any]
"""By path, as `data/demo_0/actions`. Each has a `shape` and a `dtype`, and gives a NumPy array when it is indexed."""
Part = tuple[int, Arrays]
"""The number of an episode or a series, and the arrays of some of its steps."""

EPISODE_WORDS = "episodes?|eps?|traj|trajs|trajectory|trajectories|demos?|rollouts?|paths?"
SCALAR_ROLES = ("reward", *FLAG_ROLES)
_NUMBERED = re.compile(rf"(.*?)[_/]?(?:(?<![a-z])(?:{EPISODE_WORDS})_?)?(\d{{1,18}})(?:[_/](.+))?")
_INDEX = re.compile(rf"(({EPISODE_WORDS})_)?(ends?|starts?|lengths?|lens?|offsets|boundaries|indices|index)(_id\w+)?")
_LENGTHS = f"(({EPISODE_WORDS}|seq|sequence)_)?(lengths?|lens?)(_b)?"
_VALID = "mask|valids?(_masks?)?|filled"
_POINTERS = ("pos", "ptr", "idx", "index", "insertion_idx", "next_idx", "position", "cursor")
_SIZES = ("size", "current_size", "crt_size")
_TIANSHOU_RINGS = ("_offset", "_lengths", "last_index")
"""For each environment: where its ring starts, how many rows it holds, and its newest row."""


class LazyArrays(Mapping[str, Any]):
    """Each array is opened when it is asked for."""

    def __init__(self, places: Mapping[str, Any], open_array: Callable[[Any], Any]) -> None:
        self.places = places
        self.open_array = open_array

    def __getitem__(self, name: str) -> Any:
        return self.open_array(self.places[name])

    def __contains__(self, name: object) -> bool:
        return name in self.places

    def __iter__(self) -> Iterator[str]:
        return iter(self.places)

    def __len__(self) -> int:
        return len(self.places)


class Window:
    """Some rows of an array; or of one of the series that lie along its first two axes."""

    def __init__(self, array: Any, rows: range, series: int | None = None, time_axis: int = 0) -> None:
        self.array = array
        self.rows = rows
        self.before = (series,) if series is not None and time_axis == 1 else ()
        self.after = (series,) if series is not None and time_axis == 0 else ()
        self.shape = (len(rows), *array.shape[1 if series is None else 2 :])
        self.dtype = array.dtype

    def __getitem__(self, wanted: slice) -> np.ndarray:
        rows = self.rows[wanted]
        return self.array[*self.before, rows.start : rows.stop, *self.after]


class Grouping(NamedTuple):
    parts: Callable[[], Iterable[Part]]
    words: str = ""
    """How the parts lie. Empty if the arrays are one series."""
    episodic: bool = False
    """Whether each part is surely one episode, whatever its flags say."""


def whole(array: Any) -> np.ndarray:
    return np.asarray(array[: array.shape[0]] if array.shape else array[()])


def length(array: Any) -> int:
    return array.shape[0] if array.shape else 0


def last_word(path: str) -> str:
    return plain_name(path.rpartition("/")[2])


@dataclasses.dataclass(frozen=True)
class Grouper:
    roles: NameRoles
    time_axis: str | None
    notes: Notes

    def group(self, arrays: Arrays) -> Grouping:
        episodes = self.episode_paths(arrays)
        if episodes:
            folder = next(iter(episodes)).rpartition("/")[2]

            def parts() -> Iterator[Part]:
                for position, paths in enumerate(episodes.values()):
                    yield position, LazyArrays(paths, arrays.__getitem__)

            is_episodic = re.match(rf"({EPISODE_WORDS})(?![a-z])", folder.lower()) is not None
            return Grouping(parts, f"{len(episodes):,} sets of arrays such as {next(iter(episodes))!r}", is_episodic)
        prefix = next(iter(self._action_folders(arrays)), "")
        columns = self._without_summaries(LazyArrays(self._without_prefix(list(arrays), prefix), arrays.__getitem__))
        actions = self._with_role(columns, "action")
        if not actions or not actions[0].shape:
            return Grouping(lambda: [(0, columns)])
        return (
            self._side_by_side(columns, actions[0].shape)
            or self._end_to_end(columns, length(actions[0]))
            or self._ring(columns, length(actions[0]))
        )

    def episode_paths(self, arrays: Arrays) -> dict[str, dict[str, str]]:
        """If each episode has arrays of its own: by its name, the path of each of its columns."""
        folders = self._action_folders(arrays)
        if not folders and not any(self.roles.of(path) == "action" for path in arrays):
            matches = (re.match(rf"(.*/)?(({EPISODE_WORDS})[_-]?)?\d+/", path) for path in arrays)
            folders = list(dict.fromkeys(match[0] for match in matches if match))
        if len(folders) < 2 and not re.search(r"\d/$", "".join(folders)):
            return self._numbered_arrays(arrays)
        episodes: dict[str, dict[str, str]] = {folder[:-1]: {} for folder in sorted(folders, key=by_number)}
        depths = {folder.count("/") for folder in folders}
        for path, depth in itertools.product(arrays, depths):
            *start, name = path.split("/", depth)
            episodes.get("/".join(start), {})[name] = path
        return episodes

    def _action_folders(self, paths: Iterable[str]) -> list[str]:
        """The shallowest groups that hold an action, each with a slash at its end."""
        is_action = functools.cache(self.roles.is_action)
        by_depth: dict[int, dict[str, None]] = collections.defaultdict(dict)
        for path in paths:
            words = path.split("/")
            for depth, word in enumerate(words):
                if is_action(word) or (self.roles.options.action and is_action("/".join(words[depth:]))):
                    by_depth[depth]["".join(f"{part}/" for part in words[:depth])] = None
                    break
        return list(by_depth[min(by_depth)]) if by_depth else []

    def _without_prefix(self, paths: Sequence[str], prefix: str) -> dict[str, str]:
        """`data/state` becomes `state`, unless a flag names it in full."""
        names = {}
        for path in paths:
            is_short = prefix and path.startswith(prefix) and not self.roles.is_named_under(prefix, path)
            names[path.removeprefix(prefix) if is_short else path] = path
        return names if len(names) == len(paths) else {path: path for path in paths}

    def _without_summaries(self, arrays: LazyArrays) -> Arrays:
        """Beside `actions`, an `action_dim` or an `action_high` of another length is no part of the action."""
        places = dict(arrays.places)
        for role in ("observation", "action"):
            lengths = {name: length(arrays[name]) for name in arrays if self.roles.of(name) == role}
            main = min(lengths, key=len, default="")
            for name in lengths if plain_name(main).isalpha() and not getattr(self.roles.options, role) else ():
                if abs(lengths[name] - lengths[main]) > 1:
                    del places[name]
        return LazyArrays(places, arrays.open_array)

    def _numbered_arrays(self, arrays: Arrays) -> dict[str, dict[str, str]]:
        """`actions_0` and `actions_1` are episodes, unless they are the columns of one table."""
        numbered: dict[int, dict[str, str]] = collections.defaultdict(dict)
        others = []
        for path in arrays:
            match = _NUMBERED.fullmatch(path)
            if not match:
                others.append(path)
            elif self.roles.is_named_exactly(path):
                return {}
            else:
                numbered[int(match[2])]["/".join(filter(None, match.group(1, 3)))] = path
        episodes = [paths for _, paths in sorted(numbered.items())]
        prefix = next(iter(self._action_folders(episodes[0])), "") if episodes else ""
        episodes = [{name.removeprefix(prefix): path for name, path in paths.items()} for paths in episodes]
        actions = [paths[name] for paths in episodes for name in paths if self.roles.of(name) == "action"]
        if not actions or len(episodes[0]) < 2 or any(paths.keys() != episodes[0].keys() for paths in episodes):
            return {}
        if len(episodes) == 1 and not actions[0][-1].isdigit():  # It may be a version or a seed.
            return {}
        steps = length(arrays[actions[0]])
        columns = [length(arrays[path]) for path in others if self.roles.of(path)]
        is_evident = (
            any(
                self.roles.of(name) in SCALAR_ROLES or len(arrays[path].shape) > 1 for name, path in episodes[0].items()
            )
            or length(arrays[actions[-1]]) != steps
        )
        if not is_evident or (steps in columns and steps != len(episodes)):
            return {}
        return {min(paths.values()): paths for paths in episodes}

    def _with_role(self, arrays: Arrays, *roles: str) -> list[Any]:
        return [arrays[name] for name in arrays if self.roles.of(name) in roles]

    def _side_by_side(self, arrays: Arrays, action_shape: tuple[int, ...]) -> Grouping | None:
        """Arrays of [steps, environments, ...] or [episodes, steps, ...]."""
        sizes = action_shape[:2]
        observations = self._with_role(arrays, "observation")
        if len(sizes) < 2 or not observations or self.time_axis == "none":
            return None
        fitting = [sizes, (sizes[0] + 1, sizes[1]), (sizes[0], sizes[1] + 1)]
        scalars = [array.shape for array in self._with_role(arrays, *SCALAR_ROLES, "episode") if array.shape]
        has_features = all(len(array.shape) > 2 for array in observations)
        is_buffer = any(last_word(name) in _POINTERS and not arrays[name].shape for name in arrays)
        is_buffer |= {"next_observations", "dones", "timeouts"} <= arrays.keys() and sizes[1] == 1 and sizes in scalars
        is_evident = (sizes in scalars or (*sizes, 1) in scalars) if scalars else has_features
        if any(array.shape[:2] not in fitting for array in observations) or not (is_evident or self.time_axis):
            return None
        if sizes[1] == 1 and not (is_buffer and has_features):
            return None
        axis = int(
            self.time_axis or (0 if is_buffer else self._time_axis(arrays, sizes, has_features and bool(scalars)))
        )
        steps = sizes[axis]
        count = sizes[1 - axis]
        spans = self._filled_spans(arrays, steps) if axis == 0 else [range(steps)]
        filled = self._series_lengths(arrays, sizes, axis)

        def view(series: int, rows: range, name: str) -> Any:
            array = arrays[name]
            if array.shape[:2] in fitting:
                return Window(array, range(rows.start, rows.stop + array.shape[axis] - steps), series, axis)
            if length(array) == count:
                return np.asarray(array[series]) if len(array.shape) == 1 else Window(array, range(series, series + 1))
            return Window(array, rows) if length(array) == steps else array

        def parts() -> Iterator[Part]:
            for series in range(count):
                for rows in spans if filled is None else [range(int(filled[series]))]:
                    yield series, LazyArrays({name: name for name in arrays}, functools.partial(view, series, rows))

        return Grouping(parts, f"{count:,} series of {steps:,} rows, with the time along axis {axis}" * (count > 1))

    def _time_axis(self, arrays: Arrays, sizes: tuple[int, ...], may_measure: bool) -> int:
        observation = self._with_role(arrays, "observation")[0]
        if observation.shape[:2] != sizes:
            return int(observation.shape[1] > sizes[1])
        if sizes[0] == 1 and len(observation.shape) > 2:
            return 1
        if may_measure and {"episode_starts", "timeouts"} & arrays.keys() and sizes[0] > sizes[1]:  # Stable-Baselines3.
            return 0
        sample = np.nan_to_num(observation[:32, :32].astype(np.float64))
        following = self._with_role(arrays, "next_observation")
        is_time = []
        for axis in (0, 1):
            along = sample.swapaxes(0, axis)
            if following and following[0].shape == observation.shape:
                is_time.append(len(along) > 1 and (following[0][:32, :32].swapaxes(0, axis)[:-1] == along[1:]).mean())
            else:  # Only in time are neighbours more alike than others.
                far = len(along) // 2
                near_change = abs(along[1:] - along[:-1]).mean() if far > 1 else 1
                far_change = abs(along[far:] - along[:-far]).mean() if far > 1 else 1
                is_time.append(1 - near_change / far_change if far_change else 0)
        axis = int(is_time[1] > is_time[0])
        is_clear = is_time[axis] - is_time[1 - axis] > 0.3 and (following or is_time[1 - axis] < 0.25)
        if is_clear and (may_measure or following or (axis == 1 and len(observation.shape) > 2)):
            return axis
        raise BadData(
            f"its arrays all begin with the sizes {sizes}, as if they held several series",
            "Pass `--time-axis 0` for [steps, environments], `--time-axis 1` for [episodes, steps], or "
            "`--time-axis none` if each row is one step.",
        )

    def _series_lengths(self, arrays: Arrays, sizes: tuple[int, ...], axis: int) -> np.ndarray | None:
        """How many steps each series has before its padding, if an array says so."""
        for name in arrays:
            word = last_word(name)
            if re.fullmatch(_LENGTHS, word) and arrays[name].shape == (sizes[1 - axis],):
                lengths = whole(arrays[name])
            elif re.fullmatch(_VALID, word) and math.prod(arrays[name].shape) == math.prod(sizes):
                is_valid = whole(arrays[name]).reshape(sizes) != 0
                lengths = is_valid.sum(axis)
                if (is_valid.cumprod(axis).sum(axis) != lengths).any():
                    continue
            else:
                continue
            if lengths.min() >= 0 and lengths.max() <= sizes[axis]:
                self.notes.add("", f"{name!r} says how long each series is, and the padding after that is left out")
                return lengths
        return None

    def _end_to_end(self, arrays: Arrays, steps: int) -> Grouping | None:
        """One episode after another. Each may have one more observation than actions."""
        spare_rows = max(map(length, self._with_role(arrays, "observation")), default=steps) - steps
        marks = self._marked_edges(arrays, steps, spare_rows)
        if not marks:
            return None
        source, edges = marks
        count = len(edges) - 1

        def view(number: int, name: str) -> Any:
            array = arrays[name]
            if length(array) == steps:
                return Window(array, range(edges[number], edges[number + 1]))
            if length(array) == steps + count:
                return Window(array, range(edges[number] + number, edges[number + 1] + number + 1))
            if array.shape == (count,):
                return np.asarray(array[number])
            if array.shape:
                raise BadData(f"{name!r} has {length(array):,} rows, which do not fit the episodes in {source!r}")
            return array

        fits = (0, count, steps, steps + count)
        names = {name: name for name in arrays if length(arrays[name]) in fits or self.roles.of(name)}
        if length(arrays[source]) != steps:
            names.pop(source, None)

        def parts() -> Iterator[Part]:
            return ((number, LazyArrays(names, functools.partial(view, number))) for number in range(count))

        return Grouping(parts, f"{count:,} episodes that {source!r} marks")

    def _marked_edges(self, arrays: Arrays, steps: int, spare_rows: int) -> tuple[str, list[int]] | None:
        for name in arrays:
            word = last_word(name)
            if not _INDEX.fullmatch(word) or len(arrays[name].shape) != 1 or length(arrays[name]) >= steps:
                continue
            marks = whole(arrays[name])
            if marks.dtype.kind not in "iuf":
                continue
            marks = marks.astype(np.int64)
            if "len" in word:
                marks = marks.cumsum()
            elif "end" in word and steps - 1 in marks[-1:]:
                marks = marks + 1
            edges = np.union1d(marks, [0, steps])
            is_anchored = steps in marks[-1:] or 0 in marks[:1] or spare_rows == len(edges) - 1
            if is_anchored and (np.diff(marks) >= 0).all() and edges[0] == 0 and edges[-1] == steps:
                return name, edges.tolist()
        flags = [name for name in arrays if self.roles.of(name) in ("terminated", "truncated", "done", "end")]
        flags = [name for name in flags if math.prod(arrays[name].shape) == steps]
        if spare_rows > 1 and flags:
            ends = np.flatnonzero(np.any([whole(arrays[name]).ravel() for name in flags], axis=0))
            edges = np.union1d(ends + 1, [0, steps])
            if spare_rows == len(edges) - 1:
                return flags[0], edges.tolist()
        return None

    def _ring(self, arrays: Arrays, steps: int) -> Grouping:
        buffers = [self._filled_spans(arrays, steps)]
        if all(name in arrays for name in _TIANSHOU_RINGS):
            buffers = []
            for start, size, last in np.column_stack([whole(arrays[name]) for name in _TIANSHOU_RINGS]).tolist():
                buffers.append([range(last + 1, start + size), range(start, last + 1)] if size else [])
        if buffers == [[range(steps)]]:
            return Grouping(lambda: [(0, arrays)])

        def view(rows: range, name: str) -> Any:
            return Window(arrays[name], rows) if length(arrays[name]) == steps else arrays[name]

        def parts() -> Iterator[Part]:
            for number, spans in enumerate(buffers):
                for rows in filter(None, spans):
                    yield number, LazyArrays({name: name for name in arrays}, functools.partial(view, rows))

        return Grouping(parts, f"{len(buffers):,} ring buffers" * (len(buffers) > 1))

    def _filled_spans(self, arrays: Arrays, capacity: int) -> list[range]:
        """The rows of a replay buffer that were written, oldest first."""
        numbers = {}
        for name in arrays:
            if last_word(name) in (*_POINTERS, *_SIZES, "full", "is_full") and math.prod(arrays[name].shape) == 1:
                value = whole(arrays[name])
                if value.dtype.kind in "biuf" and 0 <= value.item() <= capacity:
                    numbers[last_word(name).removeprefix("is_")] = int(value.item())
        pointer = next((numbers[word] for word in _POINTERS if word in numbers), None)
        size = next((numbers[word] for word in _SIZES if word in numbers), None)
        if pointer is not None and (numbers.get("full") or size == capacity):
            # Stable-Baselines3 can save memory by writing the newest next observation over the oldest row.
            is_overwritten = "pos" in numbers and not self._with_role(arrays, "next_observation")
            self.notes.add("", f"it is a ring buffer, whose oldest row is {pointer % capacity:,}")
            return [rows for rows in (range(pointer + is_overwritten, capacity), range(pointer)) if rows]
        level = size if pointer is None else pointer
        if level is None or level == capacity or (not level and len(numbers) == 1):
            return [range(capacity)]
        is_confirmed = numbers.get("full") == 0 or pointer == size
        if is_confirmed or not any(array[level].any() for array in self._with_role(arrays, "observation")):
            self.notes.add("", f"it is a buffer of {capacity:,} rows, of which only the first {level:,} were written")
            return [range(level)]
        self.notes.add_fault(
            f"{next(iter(numbers))!r} is {level:,}, and all {capacity:,} rows are read in order; if it is a replay "
            "buffer's place, save the buffer's `full` or its `size` beside it"
        )
        return [range(capacity)]
