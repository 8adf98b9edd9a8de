"""Streams a source's episodes into a store's files.

Rows are appended with plain writes, not through a memory map: memory stays flat, and a full disk is an error
instead of a SIGBUS.
"""

import contextlib
import hashlib
import itertools
import os
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path

import numpy as np

from offline_rl._core.console import progress
from offline_rl._core.errors import OfflineRLError
from offline_rl._core.files import sha256_of, sync_folder, write_atomically, write_json
from offline_rl._schema.manifest import Description, Manifest, Spread
from offline_rl._store.faults import find_faults
from offline_rl._store.rounding import FieldRounding
from offline_rl._store.source import BadData, BatchSource, EpisodeSource, Notes, Source, Transitions
from offline_rl._store.store import (
    CHAIN_STOPS,
    LAST_FRAMES,
    MANIFEST_NAME,
    PROPENSITY,
    STEPS,
    TEXT,
    Column,
    Store,
    checksum,
    column_names,
    fingerprint,
    following_columns,
    info_column,
    tensordict_metadata,
)
from offline_rl._store.validation import checked

FLUSH_BYTES = 2**18
BLOCK_BYTES = 2**22


def write_store(folder: Path, dataset_id: str, source: Source, drop_invalid: bool) -> None:
    """Fill a new folder, the manifest last, and read it all back."""
    description, notes = source.description, Notes()
    tables = _Tables(folder, description)
    batches = source.transitions(notes) if isinstance(source, BatchSource) else _checked(source, notes, drop_invalid)
    with contextlib.closing(batches), progress("converting", source.expected_steps, "steps") as report:
        for batch in batches:
            tables.add(batch)
            report(tables.transitions)
    if not tables.episodes:
        raise BadData("; ".join(["it holds no transitions", *notes.lines()]))
    columns = tables.finish(notes)

    def blocks(name: str) -> Iterator[np.ndarray]:
        column = columns[name]
        rows = max(BLOCK_BYTES * column.shape[0] // column.bytes, 1)
        return (column.read(folder / f"{name}.memmap", slice(n, n + rows)) for n in range(0, column.shape[0], rows))

    returns = np.concatenate(list(blocks("episodes/return")))
    suspicions = notes.lines(faults=True)
    manifest = Manifest(
        **description.model_dump(exclude={"notes", "source"}),
        # The store's values cannot show these faults again, so an append takes them from here.
        source=description.source | ({"faults": suspicions} if suspicions else {}),
        notes=description.notes + notes.lines(),
        dataset_id=dataset_id,
        fingerprint=fingerprint(description, columns),
        episodes=tables.episodes,
        steps=sum(int(block.sum()) for block in blocks("episodes/steps")),
        transitions=tables.transitions,
        reward_sum=returns.sum(),
        returns=Spread.of(returns),
        infos=tuple(tables.infos),
        faults=suspicions + find_faults(description, blocks),
    )
    for name, text in {
        **tensordict_metadata(columns),
        **(source.files if isinstance(source, BatchSource) else {}),
    }.items():
        write_atomically(folder / name, text)
    listing = {name: column.model_dump() for name, column in columns.items()}
    record = {"format_version": 2 if description.needs_version_2 else 1, **manifest.model_dump(), "columns": listing}
    write_json(folder / MANIFEST_NAME, record | {"sha256": checksum(record)})
    for path in folder.rglob("*"):
        if path.is_file():
            path.chmod(path.stat().st_mode & 0o444)
    sync_folder(folder)

    if wrong := changed_columns(Store.open(folder)):
        raise OfflineRLError(f"{wrong[0]} did not read back as it was written to {folder}. Check the disk.")


def _checked(source: EpisodeSource, notes: Notes, drop_invalid: bool) -> Generator[Transitions, None, None]:
    rounding = FieldRounding(source.description)
    with contextlib.closing(source.episodes()) as episodes:
        for episode in episodes:
            if transitions := checked(episode, source.description, notes, drop_invalid):
                rounding.add(episode)
                yield transitions
    for fault in rounding.faults():
        notes.add_fault(fault)


def changed_columns(store: Store) -> list[str]:
    return [name for name, column in store.columns.items() if sha256_of(store.file(name)) != column.sha256]


class _Tables:
    """Sends each part of an episode to its column."""

    def __init__(self, folder: Path, description: Description) -> None:
        self.folder = folder
        self.writers: dict[str, _ColumnWriter] = {}
        self.episodes = self.transitions = 0
        self.infos: dict[tuple[str, ...], None] = {}
        self.names = [
            *column_names(f"{STEPS}/observation", description.observations),
            *following_columns(description.observations),
            *column_names(f"{STEPS}/action", description.actions),
        ]

    def add(self, batch: Transitions) -> None:
        steps, count, ends = len(batch.rewards), len(batch.lengths), batch.lengths.cumsum()
        spans: dict[str, tuple[int, int]] = {}
        stops = batch.chain_stops()
        self._append(CHAIN_STOPS, self.transitions + stops)
        rewards = batch.rewards.astype(np.float32)[:, None]
        arrays = [*batch.observations, *batch.next_observations, *batch.actions, rewards]
        for name, values in zip([*self.names, f"{STEPS}/next/reward"], arrays, strict=True):
            values = values[stops - 1] if name.startswith(LAST_FRAMES) else values
            self._append(name, self._text_spans(values, spans) if values.dtype == object else values)
        self._append(f"{STEPS}/episode", np.repeat(self.episodes + np.arange(count), batch.lengths))
        self._append(f"{STEPS}/next/terminated", batch.terminations[:, None])
        self._append(f"{STEPS}/next/truncated", batch.truncations[:, None])
        self._append(f"{STEPS}/next/done", (batch.terminations | batch.truncations)[:, None])
        if batch.propensities is not None:
            self._append(PROPENSITY, batch.propensities.astype(np.float64))
        for path, values in batch.infos.items():
            self.infos[path] = None
            self._append(info_column("info", path), values[:steps])
            if len(values) > steps:
                self._append(info_column("next/info", path), values[1:])
        facts = {
            "start": self.transitions + ends - batch.lengths,
            "length": batch.lengths.astype(np.int64),
            "steps": batch.logged_steps.astype(np.int64),
            "return": batch.logged_returns.astype(np.float64),
            "terminated": batch.terminations[ends - 1],
            "hash": _hashes(arrays, ends),
        }
        for name, values in facts.items():
            self._append(f"episodes/{name}", values)
        self.episodes, self.transitions = self.episodes + count, self.transitions + steps

    def finish(self, notes: Notes) -> dict[str, Column]:
        columns = {name: writer.finish() for name, writer in self.writers.items()}
        for name, column in list(columns.items()):
            if name.startswith(f"{STEPS}/") and (column.shape[0] != self.transitions or not column.bytes):
                self.writers[name].path.unlink()
                del columns[name]
        for path in [path for path in self.infos if info_column("info", path) not in columns]:
            notes.add("/".join(path), "left out, as an info that is not the same kind of numbers in every step")
            del self.infos[path]
        return columns

    def _append(self, name: str, values: np.ndarray) -> None:
        if name not in self.writers:
            self.writers[name] = _ColumnWriter(self.folder / f"{name}.memmap", values)
        writer = self.writers[name]
        # Only an info can differ from its first episode. It then ends up short, and `finish` drops it.
        if values.shape[1:] == writer.row_shape and np.can_cast(values.dtype, writer.dtype):
            writer.append(values.astype(writer.dtype, copy=False))

    def _text_spans(self, texts: Sequence[str] | np.ndarray, known: dict[str, tuple[int, int]]) -> np.ndarray:
        """Text is kept as UTF-8 in one column; a row holds where its text starts and stops there."""
        for text in texts:
            if text not in known:
                start = self.writers[TEXT].rows if TEXT in self.writers else 0
                self._append(TEXT, np.frombuffer(text.encode() + b"\n", np.uint8))
                known[text] = start, self.writers[TEXT].rows - 1
        return np.array([known[text] for text in texts], dtype=np.int64)


def _hashes(arrays: Sequence[np.ndarray], ends: np.ndarray) -> np.ndarray:
    """A hash of each episode's values."""
    digests = []
    for start, stop in itertools.pairwise([0, *ends.tolist()]):
        content = hashlib.sha256()
        for values in arrays:
            content.update(
                "".join(values[start:stop]).encode() if values.dtype == object else values[start:stop].tobytes()
            )
        digests.append(content.digest()[:8])
    return np.frombuffer(b"".join(digests), np.int64)


class _ColumnWriter:
    """Opens its file only to flush, so that a space with hundreds of fields stays under the limit on open files."""

    def __init__(self, path: Path, example: np.ndarray) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self.path, self.dtype, self.row_shape = path, example.dtype.newbyteorder("="), example.shape[1:]
        self.rows = 0
        self.pending = bytearray()
        self.digest = hashlib.sha256()

    def append(self, values: np.ndarray) -> None:
        self.rows += len(values)
        self.pending += values.tobytes()
        if len(self.pending) >= FLUSH_BYTES:
            self._flush()

    def finish(self) -> Column:
        self._flush(sync=True)
        return Column(dtype=self.dtype.name, shape=(self.rows, *self.row_shape), sha256=self.digest.hexdigest())

    def _flush(self, sync: bool = False) -> None:
        self.digest.update(self.pending)
        with self.path.open("ab") as file:
            file.write(self.pending)
            if sync:
                file.flush()
                os.fsync(file.fileno())
        self.pending = bytearray()
