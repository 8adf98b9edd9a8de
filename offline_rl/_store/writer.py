"""Streams a source's episodes into a store's files.

Rows are appended with plain writes, not through a memory map: memory stays flat, and a full disk is an error
instead of a SIGBUS.
"""

import contextlib
import hashlib
import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from offline_rl._core.console import progress
from offline_rl._core.errors import OfflineRLError
from offline_rl._core.files import sha256_of, sync_folder, write_json
from offline_rl._core.lists import grouped
from offline_rl._schema.manifest import Description, Manifest, Spread
from offline_rl._store import store
from offline_rl._store.faults import find_faults
from offline_rl._store.rounding import Rounding
from offline_rl._store.source import BadData, BatchSource, Notes, Source, Transitions
from offline_rl._store.store import EXACT_REWARD, REWARD, STEPS, TEXT, Column, column_names, info_column
from offline_rl._store.validation import checked_episodes

FLUSH_BYTES = 2**18


def write_store(folder: Path, dataset_id: str, source: Source, drop_invalid: bool) -> None:
    """Fill a new folder, the manifest last, and read it all back."""
    notes = Notes()
    writer = _StoreWriter(folder, source.description)
    batches = (
        source.transitions(notes) if isinstance(source, BatchSource) else checked_episodes(source, notes, drop_invalid)
    )
    with contextlib.closing(batches), progress("converting", source.expected_steps, "steps") as report:
        for batch in batches:
            writer.add(batch)
            report(writer.transitions)
    if not writer.episodes:
        raise BadData("; ".join(["it holds no transitions", *notes.lines()]))
    writer.finish(notes)
    manifest = writer.manifest(dataset_id, notes)

    _write_tensordict_metadata(folder, writer.columns)
    for name, content in source.files.items() if isinstance(source, BatchSource) else ():
        if isinstance(content, Path):
            content.rename(folder / name)
        else:
            (folder / name).write_bytes(content.encode())
    sha256 = {path.relative_to(folder).as_posix(): _seal(path) for path in sorted(folder.rglob("*")) if path.is_file()}
    for name, column in writer.columns.items():
        if sha256.pop(f"{name}.memmap") != column.sha256:
            raise OfflineRLError(f"{name} did not read back as it was written to {folder}. Check the disk.")
    columns = {name: column.model_dump() for name, column in writer.columns.items()}
    record = {"format_version": store.FORMAT_VERSION, **manifest.model_dump(), "columns": columns, "files": sha256}
    write_json(folder / store.MANIFEST_NAME, record | {"sha256": store.checksum(record)})
    _seal(folder / store.MANIFEST_NAME)
    sync_folder(folder)


def _seal(path: Path) -> str:
    """Put a file on the disk and make it read-only. Returns its SHA-256."""
    with path.open("rb") as file:
        os.fsync(file.fileno())
    path.chmod(path.stat().st_mode & 0o444)
    return sha256_of(path)


def _write_tensordict_metadata(folder: Path, columns: Mapping[str, Column]) -> None:
    """The columns already lie where TensorDict would put them, so it copies nothing and only adds its own files."""
    import torch
    from tensordict import MemoryMappedTensor, TensorDict

    for names in grouped(columns, key=lambda name: name.partition("/")[0]):
        table = TensorDict(batch_size=columns[names[0]].shape[:1], device="cpu")
        for name in names:
            dtype = getattr(torch, columns[name].dtype)
            mapped = MemoryMappedTensor.from_filename(folder / f"{name}.memmap", dtype, columns[name].shape)
            table[tuple(name.split("/")[1:])] = mapped
        table.memmap_(folder / names[0].partition("/")[0])


class _StoreWriter:
    """Sends each part of a batch of transitions to its column."""

    def __init__(self, folder: Path, description: Description) -> None:
        self.folder = folder
        self.description = description
        self.episodes = 0
        self.transitions = 0
        self.columns: dict[str, Column] = {}
        self._writers: dict[str, _ColumnWriter] = {}
        self._infos: list[tuple[str, ...]] = []
        self._value_columns = [
            *column_names(f"{STEPS}/observation", description.observations),
            *store.following_columns(description.observations),
            *column_names(f"{STEPS}/action", description.actions),
            REWARD,
        ]

    def add(self, batch: Transitions) -> None:
        stops = batch.chain_stops()
        self._append(store.CHAIN_STOPS, self.transitions + stops)
        rewards = batch.rewards[:, None]
        arrays = [*batch.observations, *batch.next_observations, *batch.actions, rewards.astype(np.float32)]
        spans: dict[str, tuple[int, int]] = {}
        for name, values in zip(self._value_columns, arrays, strict=True):
            if name.startswith(store.LAST_FRAMES):
                values = values[stops - 1]
            self._append(name, self._text_spans(values, spans) if values.dtype == object else values)
        self._append(EXACT_REWARD, rewards.astype(np.float64))
        self._append(f"{STEPS}/episode", np.repeat(self.episodes + np.arange(len(batch.lengths)), batch.lengths))
        self._append(f"{STEPS}/next/terminated", batch.terminations[:, None])
        self._append(f"{STEPS}/next/truncated", batch.truncations[:, None])
        self._append(f"{STEPS}/next/done", (batch.terminations | batch.truncations)[:, None])
        if batch.propensities is not None and self.description.has_propensities:
            self._append(store.PROPENSITY, batch.propensities.astype(np.float64))
        self._infos += [path for path in batch.infos if path not in self._infos]
        for root, infos in (("info", batch.infos), ("next/info", batch.next_infos)):
            for path, values in infos.items():
                self._append(info_column(root, path), values)

        ends = batch.lengths.cumsum()
        self._append("episodes/start", self.transitions + ends - batch.lengths)
        self._append("episodes/length", batch.lengths.astype(np.int64))
        self._append("episodes/steps", batch.logged_steps.astype(np.int64))
        self._append("episodes/return", batch.logged_returns.astype(np.float64))
        self._append("episodes/terminated", batch.terminations[ends - 1])
        self._append("episodes/hash", _episode_hashes(arrays, ends))
        self.episodes += len(batch.lengths)
        self.transitions += len(rewards)

    def finish(self, notes: Notes) -> None:
        """Flush the columns, and drop those that turned out to be incomplete or needless."""
        self.columns = {name: writer.finish() for name, writer in self._writers.items()}
        for name, column in list(self.columns.items()):
            if name.startswith(store.INFOS) and (column.shape[0] != self.transitions or not column.bytes):
                self._drop(name)
        for path in [path for path in self._infos if info_column("info", path) not in self.columns]:
            notes.add("/".join(path), "left out, as an info that is not the same kind of numbers in every step")
            self._infos.remove(path)
        rounding = Rounding(1)
        for block in self._blocks(EXACT_REWARD):
            rounding.add(block)
        if rounding.lost().any():
            notes.add("", "float32 would round its rewards, so they are also kept in float64, as next/exact_reward")
        else:
            self._drop(EXACT_REWARD)

    def manifest(self, dataset_id: str, notes: Notes) -> Manifest:
        description = self.description
        returns = np.concatenate(list(self._blocks("episodes/return")))
        source_faults = notes.lines(faults=True)
        return Manifest(
            **description.model_dump(exclude={"notes", "source"}),
            # The stored values cannot show these faults again, so a copy of the store takes them from here.
            source=description.source | ({"faults": source_faults} if source_faults else {}),
            notes=description.notes + notes.lines(),
            dataset_id=dataset_id,
            fingerprint=store.fingerprint(description, self.columns),
            episodes=self.episodes,
            steps=sum(int(block.sum()) for block in self._blocks("episodes/steps")),
            transitions=self.transitions,
            reward_sum=returns.sum(),
            returns=Spread.of(returns),
            infos=tuple(self._infos),
            faults=source_faults + find_faults(description, self._blocks, store.reward_column(self.columns)),
        )

    def _blocks(self, name: str) -> Iterator[np.ndarray]:
        column = self.columns[name]
        rows = max(store.BLOCK_BYTES * column.shape[0] // column.bytes, 1)
        for start in range(0, column.shape[0], rows):
            yield column.read(self._writers[name].path, slice(start, start + rows))

    def _drop(self, name: str) -> None:
        self._writers[name].path.unlink()
        del self.columns[name]

    def _append(self, name: str, values: np.ndarray) -> None:
        if name not in self._writers:
            self._writers[name] = _ColumnWriter(self.folder / f"{name}.memmap", values)
        writer = self._writers[name]
        fits = values.shape[1:] == writer.row_shape and np.can_cast(values.dtype, writer.dtype)
        # Only an info can differ from its first episode. It then ends up short, and `finish` drops it.
        assert fits or name.startswith(store.INFOS), name
        if fits:
            writer.append(values)

    def _text_spans(self, texts: np.ndarray, spans: dict[str, tuple[int, int]]) -> np.ndarray:
        """Text is kept as UTF-8 in one column; a row holds where its text starts and stops there."""
        for text in texts:
            if text not in spans:
                start = self._writers[TEXT].rows if TEXT in self._writers else 0
                self._append(TEXT, np.frombuffer(text.encode() + b"\n", np.uint8))
                spans[text] = (start, self._writers[TEXT].rows - 1)
        return np.array([spans[text] for text in texts], dtype=np.int64)


def _episode_hashes(arrays: Sequence[np.ndarray], ends: np.ndarray) -> np.ndarray:
    arrays = [np.ascontiguousarray(values) for values in arrays]
    digests = []
    for start, stop in itertools.pairwise([0, *ends.tolist()]):
        digest = hashlib.sha256()
        for values in arrays:
            digest.update("".join(values[start:stop]).encode() if values.dtype == object else values[start:stop].data)
        digests.append(digest.digest()[:8])
    return np.frombuffer(b"".join(digests), np.int64)


class _ColumnWriter:
    """Opens its file only to flush, so that a space with hundreds of fields stays under the limit on open files."""

    def __init__(self, path: Path, example: np.ndarray) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self.path = path
        self.dtype = example.dtype.newbyteorder("=")
        self.row_shape = example.shape[1:]
        self.rows = 0
        self._pending = bytearray()
        self._digest = hashlib.sha256()

    def append(self, values: np.ndarray) -> None:
        self.rows += len(values)
        flat = np.ascontiguousarray(values, self.dtype).reshape(-1)
        for start in range(0, len(flat), FLUSH_BYTES):  # In pieces, so that a long episode is not held twice.
            self._pending += flat[start : start + FLUSH_BYTES].tobytes()
            if len(self._pending) >= FLUSH_BYTES:
                self._flush()

    def finish(self) -> Column:
        self._flush()
        return Column(dtype=self.dtype.name, shape=(self.rows, *self.row_shape), sha256=self._digest.hexdigest())

    def _flush(self) -> None:
        self._digest.update(self._pending)
        with self.path.open("ab") as file:
            file.write(self._pending)
        self._pending.clear()
