"""Streams a source's episodes into a store's files.

Rows are appended with plain writes, not through a memory map: memory stays flat, and a full disk is an error
instead of a SIGBUS.
"""

import contextlib
import hashlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from offline_rl._config.errors import OfflineRLError
from offline_rl._config.files import sha256_of, sync_folder, write_atomically, write_json
from offline_rl._config.manifest import Description, Manifest, Spread
from offline_rl._config.messages import progress
from offline_rl._data.checks import checked
from offline_rl._data.episodes import BadData, Episode, Notes, Source
from offline_rl._data.health import find_faults
from offline_rl._data.store import (
    CHAIN_STOPS,
    FORMAT_VERSION,
    LAST_FRAMES,
    MANIFEST_NAME,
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

FLUSH_BYTES = 2**18
BLOCK_BYTES = 2**22


def write_store(folder: Path, dataset_id: str, source: Source, drop_invalid: bool) -> None:
    """Fill a new folder, the manifest last, and read it all back."""
    description, notes = source.description, Notes()
    tables = _Tables(folder, description)
    with (
        contextlib.closing(source.episodes()) as stream,
        progress("converting", source.expected_steps, "steps") as report,
    ):
        for raw in stream:
            if episode := checked(raw, description, notes, drop_invalid):
                tables.add(episode)
                report(tables.transitions)
    if not tables.episodes:
        raise BadData("; ".join(["it holds no transitions", *notes.lines()]))
    columns = tables.finish(notes)

    def blocks(name: str) -> Iterator[np.ndarray]:
        column = columns[name]
        rows = max(BLOCK_BYTES * column.shape[0] // column.bytes, 1)
        return (column.read(folder / f"{name}.memmap", slice(n, n + rows)) for n in range(0, column.shape[0], rows))

    returns = np.concatenate(list(blocks("episodes/return")))
    manifest = Manifest(
        **description.model_dump(exclude={"notes"}),
        notes=description.notes + notes.lines(),
        dataset_id=dataset_id,
        fingerprint=fingerprint(description, columns),
        episodes=tables.episodes,
        steps=sum(int(block.sum()) for block in blocks("episodes/steps")),
        transitions=tables.transitions,
        reward_sum=returns.sum(),
        returns=Spread.of(returns),
        infos=tuple(tables.infos),
        faults=find_faults(description, blocks),
    )
    for name, text in tensordict_metadata(columns).items():
        write_atomically(folder / name, text)
    listing = {name: column.model_dump() for name, column in columns.items()}
    record = {"format_version": FORMAT_VERSION, **manifest.model_dump(), "columns": listing}
    write_json(folder / MANIFEST_NAME, record | {"sha256": checksum(record)})
    for path in folder.rglob("*"):
        if path.is_file():
            path.chmod(path.stat().st_mode & 0o444)
    sync_folder(folder)

    if wrong := changed_columns(Store.open(folder)):
        raise OfflineRLError(f"{wrong[0]} did not read back as it was written to {folder}. Check the disk.")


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

    def add(self, episode: Episode) -> None:
        assert episode.next_observations is not None and episode.logged is not None
        steps, content = len(episode.rewards), hashlib.sha256()
        spans: dict[str, tuple[int, int]] = {}
        stops = episode.chain_stops()
        self._append(CHAIN_STOPS, self.transitions + stops)
        arrays = [
            *episode.observations,
            *episode.next_observations,
            *episode.actions,
            episode.rewards.astype(np.float32)[:, None],
        ]
        for name, values in zip([*self.names, f"{STEPS}/next/reward"], arrays, strict=True):
            is_text = values.dtype == object
            content.update("".join(values).encode() if is_text else values.tobytes())
            values = values[stops - 1] if name.startswith(LAST_FRAMES) else values
            self._append(name, self._text_spans(values, spans) if is_text else values)
        self._append(f"{STEPS}/episode", np.full(steps, self.episodes, dtype=np.int64))
        self._append(f"{STEPS}/next/terminated", episode.terminations[:, None])
        self._append(f"{STEPS}/next/truncated", episode.truncations[:, None])
        self._append(f"{STEPS}/next/done", (episode.terminations | episode.truncations)[:, None])
        for path, values in episode.infos.items():
            self.infos[path] = None
            self._append(info_column("info", path), values[:steps])
            if len(values) > steps:
                self._append(info_column("next/info", path), values[1:])
        facts = {
            "start": np.int64(self.transitions),
            "length": np.int64(steps),
            "steps": np.int64(episode.logged[0]),
            "return": np.float64(episode.logged[1]),
            "terminated": episode.terminations[-1],
            "hash": np.frombuffer(content.digest(), np.int64)[0],
        }
        for name, value in facts.items():
            self._append(f"episodes/{name}", np.array([value]))
        self.episodes, self.transitions = self.episodes + 1, self.transitions + steps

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
