"""Streams a source's episodes into a store's files.

Rows are appended with plain writes, not through a memory map: memory stays flat, and a full disk is an error
instead of a SIGBUS.
"""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from offline_rl._config.errors import OfflineRLError
from offline_rl._config.files import sha256_of, sync_folder, write_atomically, write_json
from offline_rl._config.manifest import Description, Manifest, Spread
from offline_rl._config.messages import progress
from offline_rl._data.episodes import BadData, Episode, Notes, Source, checked
from offline_rl._data.store import FORMAT_VERSION, MANIFEST_NAME, STEPS, Column, Store, column_names, fingerprint

FLUSH_BYTES = 2**18


def write_store(folder: Path, dataset_id: str, source: Source) -> None:
    """Fill a new folder, the manifest last, and read it all back."""
    description, notes = source.description, Notes()
    layout = _Layout(description)
    writers: dict[str, _ColumnWriter] = {}
    episodes = transitions = 0
    with (
        contextlib.closing(source.episodes()) as stream,
        progress("converting", source.expected_steps, "steps") as report,
    ):
        for raw in stream:
            if (episode := checked(raw, description, notes)) is None:
                continue
            for name, values in layout.columns(episode, episodes, transitions):
                if name not in writers:
                    writers[name] = _ColumnWriter(folder / f"{name}.memmap", values)
                writers[name].append(values)
            episodes, transitions = episodes + 1, transitions + len(episode.rewards)
            report(transitions)
    if not episodes:
        raise BadData("it holds no transitions")

    columns = {name: writer.finish() for name, writer in writers.items()}
    returns = np.fromfile(writers["episodes/return"].path)
    manifest = Manifest(
        **dict(description),
        dataset_id=dataset_id,
        fingerprint=fingerprint(description, columns),
        episodes=episodes,
        transitions=transitions,
        reward_sum=returns.sum(),
        returns=Spread(mean=returns.mean(), std=returns.std(), min=returns.min(), max=returns.max()),
        notes=notes.lines(),
    )
    _write_tensordict_metadata(folder, columns)
    listing = {name: column.model_dump() for name, column in columns.items()}
    write_json(folder / MANIFEST_NAME, {"format_version": FORMAT_VERSION, **manifest.model_dump(), "columns": listing})
    for path in folder.rglob("*"):
        if path.is_file():
            path.chmod(path.stat().st_mode & 0o444)
    sync_folder(folder)

    if wrong := changed_columns(Store.open(folder)):
        raise OfflineRLError(f"{wrong[0]} did not read back as it was written to {folder}. Check the disk.")


def changed_columns(store: Store) -> list[str]:
    return [name for name, column in store.columns.items() if sha256_of(store.file(name)) != column.sha256]


class _Layout:
    """Which column each part of an episode goes to."""

    def __init__(self, description: Description) -> None:
        self.observations = column_names(f"{STEPS}/observation", description.observations)
        self.next_observations = column_names(f"{STEPS}/next/observation", description.observations)
        self.actions = column_names(f"{STEPS}/action", description.actions)

    def columns(self, episode: Episode, number: int, first_row: int) -> Iterator[tuple[str, np.ndarray]]:
        steps = len(episode.rewards)
        yield from zip(self.observations, (values[:-1] for values in episode.observations), strict=True)
        yield from zip(self.next_observations, (values[1:] for values in episode.observations), strict=True)
        yield from zip(self.actions, episode.actions, strict=True)
        yield f"{STEPS}/episode", np.full(steps, number, dtype=np.int64)
        yield f"{STEPS}/next/reward", episode.rewards.astype(np.float32)[:, None]
        yield f"{STEPS}/next/terminated", episode.terminations[:, None]
        yield f"{STEPS}/next/truncated", episode.truncations[:, None]
        yield f"{STEPS}/next/done", (episode.terminations | episode.truncations)[:, None]
        yield "episodes/start", np.array([first_row], dtype=np.int64)
        yield "episodes/length", np.array([steps], dtype=np.int64)
        yield "episodes/return", episode.rewards.sum(dtype=np.float64, keepdims=True)


class _ColumnWriter:
    """Opens its file only to flush, so that a space with hundreds of fields stays under the limit on open files."""

    def __init__(self, path: Path, example: np.ndarray) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self.path, self.dtype, self.row_shape = path, example.dtype.name, example.shape[1:]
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
        return Column(dtype=self.dtype, shape=(self.rows, *self.row_shape), sha256=self.digest.hexdigest())

    def _flush(self, sync: bool = False) -> None:
        self.digest.update(self.pending)
        with self.path.open("ab") as file:
            file.write(self.pending)
            if sync:
                file.flush()
                os.fsync(file.fileno())
        self.pending = bytearray()


def _write_tensordict_metadata(folder: Path, columns: Mapping[str, Column]) -> None:
    """The `meta.json` files that `TensorDict.load_memmap` reads. Writing them here spares a fetch the torch import."""
    levels: dict[PurePosixPath, dict[str, Any]] = {}
    for name, column in columns.items():
        path = PurePosixPath(name)
        entry: dict[str, Any] = {"device": "cpu", "shape": column.shape, "dtype": f"torch.{column.dtype}"}
        for level in path.parents[:-1]:
            header = {"shape": column.shape[:1], "device": "cpu", "_type": "<class 'tensordict._td.TensorDict'>"}
            levels.setdefault(level, header)[path.name] = entry
            path, entry = level, {"type": "TensorDict"}
    for level, entries in levels.items():
        write_atomically(folder / level / "meta.json", json.dumps(entries))
