"""A store's episodes, followed by those of a later log."""

from collections.abc import Generator, Iterator, Mapping, Sequence

import numpy as np

from offline_rl._importer.readers.table import listed, rows_per_chunk
from offline_rl._importer.source import TableSource
from offline_rl._schema.manifest import Description
from offline_rl._schema.spaces import SpaceField, describe
from offline_rl._store.source import BadData, Notes, Transitions
from offline_rl._store.store import PROPENSITY, STEPS, Store, column_names, info_column

_TOGETHER = "Import all of the files together, with --force."


class AppendedSource:
    def __init__(self, store: Store, later: TableSource) -> None:
        self.store, self.later = store, later
        old, new = store.manifest, later.description
        _require_alike(old, new)
        origin = new.source | {"files": old.source.get("files", {}) | new.source.get("files", {})}
        if (before := old.source.get("times")) and (after := new.source.get("times")):
            if after[0] <= before[1] and before[0] <= after[1]:
                raise BadData("its times overlap those already stored, so some steps would count twice", _TOGETHER)
            origin["times"] = [min(before[0], after[0]), max(before[1], after[1])]
        seam = "an episode that runs on from the earlier files starts anew in the added ones"
        notes = tuple(dict.fromkeys([*old.notes, *new.notes, seam]))
        self.description = new.model_copy(update={"source": origin, "notes": notes})
        self.expected_steps = old.transitions + later.expected_steps
        self.files: Mapping[str, str] = {}

    def transitions(self, notes: Notes) -> Generator[Transitions, None, None]:
        for fault in self.store.manifest.source.get("faults", ()):
            notes.add_fault(fault)
        yield from _stored(self.store)
        yield from self.later.transitions(notes)


def _require_alike(old: Description, new: Description) -> None:
    for role in ("observation", "action", "action_mask", "reward", "propensity", "info"):
        before, after = (one.source.get("columns", {}).get(role, []) for one in (old, new))
        if before != after:
            ours, theirs = listed(after) or "none", listed(before) or "none"
            fault = f"its {role.replace('_', ' ')} columns are {ours}, and the store's {theirs}"
            raise BadData(fault, "Name the same ones, in the same order.")
    for part in ("observations", "actions"):
        before, after = getattr(old, part), getattr(new, part)
        # A space of categories may gain some at its end.
        if [(f.path, f.kind, f.shape, f.low) for f in before] != [(f.path, f.kind, f.shape, f.low) for f in after]:
            raise BadData(
                f"its {part} are {describe(after, True)}, and the store's {describe(before, True)}", _TOGETHER
            )


def _stored(store: Store) -> Iterator[Transitions]:
    manifest = store.manifest
    size = rows_per_chunk(sum(column.bytes for column in store.columns.values()) // manifest.transitions)

    def fields(root: str, fields: Sequence[SpaceField], rows: slice) -> list[np.ndarray]:
        return [store.read(column, rows) for column in column_names(f"{STEPS}/{root}", fields)]

    first = row = 0
    while first < manifest.episodes:
        lengths = store.read("episodes/length", slice(first, first + size))
        lengths = lengths[: max(lengths.cumsum().searchsorted(size), 1)]
        episodes, rows = slice(first, first := first + len(lengths)), slice(row, row := row + int(lengths.sum()))
        reward, terminated, truncated = (
            store.read(f"{STEPS}/next/{key}", rows)[:, 0] for key in ("reward", "terminated", "truncated")
        )
        yield Transitions(
            fields("observation", manifest.observations, rows),
            [store.next_observations(field, np.arange(rows.start, rows.stop)) for field in manifest.observations],
            fields("action", manifest.actions, rows),
            reward,
            terminated,
            truncated,
            lengths,
            logged_steps=store.read("episodes/steps", episodes),
            logged_returns=store.read("episodes/return", episodes),
            infos={path: store.read(info_column("info", path), rows) for path in manifest.infos},
            propensities=store.read(PROPENSITY, rows) if manifest.has_propensities else None,
        )
