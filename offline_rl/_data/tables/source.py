"""A table as a source: its spaces, and its episodes' values."""

import dataclasses
from collections.abc import Generator, Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np
from gymnasium import spaces

from offline_rl._config.errors import OfflineRLError
from offline_rl._config.manifest import Description, Reference
from offline_rl._config.messages import note
from offline_rl._data.environment import build_environment
from offline_rl._data.episodes import BadData, Episode
from offline_rl._data.space_fields import described
from offline_rl._data.tables.mapping import map_columns
from offline_rl._data.tables.splitting import Splitter
from offline_rl._data.tables.spool import Spool
from offline_rl._data.tables.table import Table

# A single action with no more whole values than this could as well be classes as set-points.
MOST_CLASSES = 32


@dataclasses.dataclass(frozen=True)
class Options:
    columns: Mapping[str, str | None] = dataclasses.field(default_factory=dict)
    action_type: Literal["continuous", "discrete"] | None = None
    action_bounds: tuple[float, float] | None = None
    time_limit: int | None = None
    environment: dict[str, Any] | None = None
    reference: Reference | None = None
    infos: bool = False
    drop_invalid: bool = False
    notes: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.action_type not in (None, "continuous", "discrete"):
            raise OfflineRLError(f"The action type {self.action_type!r} is unknown. Use continuous or discrete.")
        if self.action_bounds and not -1e38 < self.action_bounds[0] < self.action_bounds[1] < 1e38:
            raise OfflineRLError(
                f"The action bounds {self.action_bounds} are not a range. Give finite ones, low first."
            )


class TableSource:
    def __init__(self, table: Table, options: Options, origin: dict[str, Any], scratch: Path) -> None:
        self.table, self.options = table, options
        columns = map_columns(table.names, options.columns)
        self.roles = columns.roles
        self.infos = [name for name in columns.unused if options.infos and name.lower().startswith("info")]
        note("\n".join([f"Read as {table.format}:", *columns.lines()]))
        self.spool = Spool(table, columns, self.infos, scratch / "rows", options.drop_invalid)
        self.splitter = Splitter(self.spool, time_was_named=bool(options.columns.get("time")))
        self.expected_steps = int(self.spool.counts.sum())
        self._notes = [*options.notes, *(f"{cell}, which is suspiciously large" for cell in self.spool.huge)]
        if self.spool.interleaved:
            self._notes.append("its episodes were interleaved, and are put in order")
        if "done" in self.roles and not self.roles.keys() & {"terminated", "truncated"}:
            self._notes.append(
                f"{self.roles['done'][0]!r} is read as a termination after its row's action; if it marks time limits, "
                "import again with --time-limit N or --truncated"
            )
        self.description = self._describe(origin | {"columns": self.roles})

    def episodes(self) -> Generator[Episode, None, None]:
        for records in self.splitter.episodes():
            yield self._episode(records)

    def _describe(self, origin: dict[str, Any]) -> Description:
        names = self.roles["observation"]
        shapes = [self.spool.dtype[self.spool.fields[name]] for name in names]
        self._keys = [name.partition("/")[2] or name for name in names]
        self._nested = len(names) > 1 and (self.table.episodic or any(shape.ndim > 1 for shape in shapes))
        self._nested |= all("/" in name for name in names) and any(shape.ndim for shape in shapes)
        example = np.zeros(1, self.spool.dtype)
        boxes = [_box(values) for values in self._vectors(example, "observation", by_key=False)]
        observations = spaces.Dict(dict(zip(self._keys, boxes, strict=True))) if self._nested else boxes[0]
        actions = None
        if self.options.environment:
            with build_environment(self.options.environment) as environment:
                actions, expected = environment.action_space, environment.observation_space.shape
            if expected and not self._nested and np.prod(expected) != np.prod(boxes[0].shape):
                fault = (
                    f"its observations have shape {boxes[0].shape}, and {self.options.environment['id']}'s {expected}"
                )
                raise BadData(fault, "Check --env, --d4rl and --observation.")
        element_names = {
            role: self.roles[role] for role in ("observation", "action") if self._all_scalars(role) and not self._nested
        }
        return described(
            observations,
            actions if actions is not None else self._action_space(self._vectors(example, "action")[0].shape[1:]),
            environment=self.options.environment,
            reference=self.options.reference,
            source=origin,
            element_names=element_names,
            notes=tuple(self._notes),
        )

    def _all_scalars(self, role: str) -> bool:
        return not any(self.spool.dtype[self.spool.fields[name]].ndim for name in self.roles[role])

    def _action_space(self, shape: tuple[int, ...]) -> spaces.Space:
        values, name, kind = self.spool.action_values, self.roles["action"][0], self.options.action_type
        whole = self.spool.whole_actions and bool(values)
        if self.options.action_bounds:
            kind = kind or "continuous"
        if not kind and self.table.discrete is not None:
            kind = "discrete" if self.table.discrete else "continuous"
        if not kind and whole:
            span = f"whole numbers from {min(values):g} to {max(values):g}"
            integers = self.table.typed and self.spool.dtype[self.spool.fields[name]].base.kind in "biu"
            if integers and min(values) >= 0 and max(values) < MOST_CLASSES:
                kind = "discrete"
            elif len(values) > MOST_CLASSES or max(values) - min(values) > MOST_CLASSES:
                kind = "continuous"
            else:
                fix = "Pass `--action-type discrete` or `--action-type continuous`."
                raise BadData(f"{name!r} holds {span}, which may be classes or amounts", fix)
            self._notes.append(f"{name!r} holds {span}, and is read as {kind}; --action-type changes that")
        if kind != "discrete":
            return spaces.Box(*(self.options.action_bounds or (-np.inf, np.inf)), shape, np.float32)
        if not whole or max(values) - min(values) >= 10_000:
            raise BadData("discrete actions need one column of whole numbers, with a range under 10,000")
        start = min(int(min(values)), 0)
        return spaces.Discrete(int(max(values)) - start + 1, start=start)

    def _vectors(self, records: np.ndarray, role: str, by_key: bool = True) -> list[np.ndarray]:
        """One array for each field of the role's space."""
        arrays = [records[self.spool.fields[name]] for name in self.roles[role]]
        arrays = [array[:, None] if array.ndim == 1 else array for array in arrays]
        if role != "action" and self._nested:
            return [arrays[self._keys.index(key)] for key in sorted(self._keys)] if by_key else arrays
        return arrays if len(arrays) == 1 else [np.hstack([array.reshape(len(array), -1) for array in arrays])]

    def _episode(self, records: np.ndarray) -> Episode:
        truncations = self.spool.column(records, "truncated").copy()
        done = self.spool.column(records, "done") & ~truncations
        terminations = self.spool.column(records, "terminated").copy() if "terminated" in self.roles else done
        if not terminations[-1] and any(self.spool.column(records, role)[-1] for role in ("done", "end")):
            truncations[-1] = True
        if self.options.time_limit and len(records) >= self.options.time_limit:
            terminations[-1], truncations[-1] = False, True

        observations, following, skipped = self._vectors(records, "observation"), None, None
        if "next_observation" in self.roles:
            following = self._vectors(records, "next_observation")
        else:
            skipped = self.splitter.before_gaps(records)
            if terminations[
                -1
            ]:  # Nothing is bootstrapped from it, so the last observation can stand in for its successor.
                observations = [np.concatenate([values, values[-1:]]) for values in observations]
        infos = {tuple(name.split("/")[1:] or [name]): records[self.spool.fields[name]] for name in self.infos}
        return Episode(
            f"episode at {self.table.row_word} {records['row'][0]}",
            observations,
            self._vectors(records, "action"),
            self.spool.column(records, "reward"),
            terminations,
            truncations,
            next_observations=following,
            infos=infos,
            skipped=skipped,
            notes=self.splitter.notes(records),
        )


def _box(example: np.ndarray) -> spaces.Box:
    if example.dtype in (np.uint8, np.bool_) and example.ndim > 2:
        return spaces.Box(0, 1 if example.dtype == bool else 255, example.shape[1:], np.uint8)
    return spaces.Box(-np.inf, np.inf, example.shape[1:], np.float32)
