"""Adding to a store.

A store keeps the rows that it was made from, and an append imports those and the new ones as one log. Where that
would waste space, as with pictures, and in stores of release 0.1.0, there are none. The stored transitions are then
copied, and whole episodes are added after them.
"""

import dataclasses
from collections.abc import Generator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from offline_rl._core.errors import OfflineRLError
from offline_rl._importer.columns import TIME_ROLES, Columns
from offline_rl._importer.options import ImportOptions, choices_of, flag, parse_options
from offline_rl._importer.overlaps import hash_each_row
from offline_rl._importer.pipeline import LogSource, Stored
from offline_rl._importer.readers.table import listed, plain_name
from offline_rl._importer.rows import RowFile
from offline_rl._schema.records import Record, read_record
from offline_rl._schema.spaces import describe
from offline_rl._store.integrity import require_whole
from offline_rl._store.source import BadData, Notes, Transitions
from offline_rl._store.store import Store, store_path

ROWS_VERSION = 1
ROWS_NAME = "rows.bin"
ROWS_RECORD_NAME = "rows.json"
FILE_OPTIONS = ("decimal", "encoding", "sheet", "split", "time_format")
"""How a file is written may change from week to week. What its values mean may not."""
_FREE_OPTIONS = (*FILE_OPTIONS, "missing", "drop_invalid", "max_gap", "split_at_jumps")
_ANSWERS = ("time", "row_layout")
"""More rows can raise a question that the first import did not."""
_VALUE_ROLES = ("observation", "action", "action_mask", "reward", "propensity", "info")
_TOGETHER = "Import all of the files together, with --force."


class KeptRows(Record):
    format_version: int = ROWS_VERSION
    rows: RowFile


def files_to_keep(source: LogSource) -> dict[str, str | Path]:
    """The rows, unless the log has pictures, holds whole episodes by its format, or is a published benchmark."""
    has_pictures = any(field.kind == "image" for field in source.description.observations)
    origin = source.description.source
    if has_pictures or source.log.table.episodic or origin.get("d4rl") or origin.get("ogbench"):
        return {}
    record = KeptRows(rows=dataclasses.replace(source.rows, path=Path(ROWS_NAME)))
    return {ROWS_NAME: source.rows.path, ROWS_RECORD_NAME: record.model_dump_json()}


def kept_rows(folder: Path) -> RowFile | None:
    if not (folder / ROWS_RECORD_NAME).exists():
        return None
    record = read_record(folder / ROWS_RECORD_NAME, KeptRows, ROWS_VERSION, "Restore the folder from a copy.")
    return dataclasses.replace(record.rows, path=folder / ROWS_NAME)


def open_for_append(name: str) -> tuple[Store, Stored]:
    if not store_path(name).exists():
        raise OfflineRLError(f"There is no store {name} to add to. Check the name, or leave out --append.")
    store = Store.open(store_path(name))
    manifest = store.manifest
    if "columns" not in manifest.source:
        raise OfflineRLError(f"{name} was not imported from a log. Import this one apart, and use `mix`.")
    require_whole(store)
    # Release 0.1.0 did not record the layout.
    row_layout = manifest.source.get("row_layout", "one-step" if manifest.steps == manifest.episodes else "standard")
    return store, Stored(manifest, row_layout, kept_rows(store.path))


def options_for_append(store: Store, options: ImportOptions) -> ImportOptions:
    """The store's own options, with what may change."""
    given = choices_of(options)
    saved = store.manifest.source.get("choices", given)
    for key, value in given.items():
        if key not in _FREE_OPTIONS and saved.get(key, value if key in _ANSWERS else None) != value:
            had = f"with {flag(key)} {saved[key]}" if key in saved else f"without {flag(key)}"
            dataset_id = store.manifest.dataset_id
            raise OfflineRLError(f"{dataset_id} was imported {had}, and an append repeats its choices. Leave it out.")
    missing = list(dict.fromkeys([*saved.get("missing", ()), *options.missing]))
    return parse_options(saved | given | {"missing": missing})


def columns_for_append(columns: Columns, options: ImportOptions, store: Store, rows: RowFile | None) -> Columns:
    """Check the added log's roles against the store's. A time that the store has shown to be one is no guess."""
    stored = rows.roles if rows else store.manifest.source["columns"]
    roles = dict(columns.roles)
    if rows and options.time is None:
        roles = {role: names for role, names in roles.items() if role in stored or role not in TIME_ROLES}
    for role in dict.fromkeys([*stored, *roles]) if rows else _VALUE_ROLES:
        added = roles.get(role, [])
        before = stored.get(role, [])
        is_alike = added == before or (role == "episode" and len(added) == len(before))
        if role in TIME_ROLES:
            is_given_up = options.time and not added
            is_alike = bool(is_given_up) or list(map(plain_name, added[-1:])) == list(map(plain_name, before[-1:]))
        if not is_alike:
            fault = f"its {role.replace('_', ' ')} columns are {listed(added) or 'none'}"
            raise BadData(f"{fault}, and the store's {listed(before) or 'none'}", "Give it the same ones.")
    is_guess = columns.time_is_guess and not (rows and "time" in store.manifest.source["columns"])
    return dataclasses.replace(columns, roles=roles, time_is_guess=is_guess)


def already_held(store: Store) -> BadData:
    return BadData(f"{store.manifest.dataset_id} already holds what is in it", "Nothing was changed.")


class ExtendedStore:
    """A store's episodes, followed by those of a later log that it does not hold yet."""

    def __init__(self, store: Store, added: LogSource) -> None:
        self.store = store
        self.added = added
        old = store.manifest
        new = added.description
        for side in ("observations", "actions"):
            # A space of categories may gain some at its end.
            layouts = [[(f.path, f.kind, f.shape, f.low) for f in getattr(part, side)] for part in (old, new)]
            if layouts[0] != layouts[1]:
                fault = f"its {side} are {describe(getattr(new, side), True)}"
                raise BadData(f"{fault}, and the store's {describe(getattr(old, side), True)}", _TOGETHER)
        origin: dict[str, Any] = dict(new.source)
        if "times" in old.source and "times" in new.source:
            first, second = sorted([old.source["times"], new.source["times"]])
            if second[0] <= first[1]:
                raise BadData("its times overlap those already stored, so some steps would count twice", _TOGETHER)
            origin["times"] = [first[0], second[1]]
        seam = "an episode that runs on from the earlier files starts anew in the added ones"
        notes = tuple(dict.fromkeys([*old.notes, *new.notes, seam]))
        self.description = new.model_copy(update={"source": origin, "notes": notes})
        self.expected_steps = old.transitions + added.expected_steps
        self.files: Mapping[str, str | Path] = added.files

    def transitions(self, notes: Notes) -> Generator[Transitions, None, None]:
        for fault in self.store.manifest.source.get("faults", ()):
            notes.add_fault(fault)
        hashes = []
        for batch in self.store.transitions():
            hashes.append(_hash_steps(batch))
            yield batch
        held, counts = np.unique(np.concatenate(hashes), return_counts=True)
        # Where steps are often alike, as in a grid world, a known one proves nothing.
        telling = held[counts == 1] if len(held) > 0.9 * counts.sum() else held[:0]
        has_news = False
        for batch in self.added.transitions(notes):
            is_new = _new_episodes(batch, held, telling)
            notes.add_each(np.flatnonzero(~is_new), lambda _: "", "episodes that the store holds already count once")
            if is_new.any():
                has_news = True
                yield _only(batch, is_new)
        if not has_news:
            raise BadData(f"it has no transition that {self.store.manifest.dataset_id} lacks", "Nothing was changed.")


def _hash_steps(batch: Transitions) -> np.ndarray:
    return hash_each_row([*batch.observations, *batch.actions, batch.rewards])


def _new_episodes(batch: Transitions, held: np.ndarray, telling: np.ndarray) -> np.ndarray:
    """Which episodes the store lacks. It cannot take one of which it holds a part."""
    hashes = _hash_steps(batch)
    starts = batch.lengths.cumsum() - batch.lengths
    is_told = np.isin(hashes, telling)
    is_held = np.logical_and.reduceat(np.isin(hashes, held), starts) & np.logical_or.reduceat(is_told, starts)
    if (np.add.reduceat(is_told, starts)[~is_held] > 1).any():
        raise BadData("the store holds a part of one of its episodes, and keeps no rows to join the rest to", _TOGETHER)
    return ~is_held


def _only(batch: Transitions, episodes: np.ndarray) -> Transitions:
    steps = np.repeat(episodes, batch.lengths)
    return Transitions(
        [array[steps] for array in batch.observations],
        [array[steps] for array in batch.next_observations],
        [array[steps] for array in batch.actions],
        batch.rewards[steps],
        batch.terminations[steps],
        batch.truncations[steps],
        batch.lengths[episodes],
        batch.logged_steps[episodes],
        batch.logged_returns[episodes],
        infos={path: values[steps] for path, values in batch.infos.items()},
        propensities=None if batch.propensities is None else batch.propensities[steps],
    )
