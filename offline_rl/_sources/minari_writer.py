"""Writing a store as a Minari dataset, with Minari's own HDF5 storage."""

import contextlib
import errno
import functools
import itertools
import json
import multiprocessing
import os
import re
import signal
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

import minari
import numpy as np
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_dataset import parse_dataset_id
from minari.dataset.minari_storage import MinariStorage

from offline_rl._core.console import Report, progress, warn
from offline_rl._core.errors import OfflineRLError, disk_fix
from offline_rl._core.files import new_folders, read_json, sync_folder, write_json
from offline_rl._core.locks import scratch_folder
from offline_rl._core.signals import unwinding_on_termination
from offline_rl._schema.codec import explained
from offline_rl._schema.dataset_ids import checked_id, require_own_name
from offline_rl._schema.manifest import Manifest
from offline_rl._schema.specs import ON_REGISTERED_WRAPPERS
from offline_rl._store.integrity import require_whole
from offline_rl._store.minari_spaces import leaves, parse_space
from offline_rl._store.source import Transitions
from offline_rl._store.store import Store


def free_minari_id(dataset_id: str, name: str | None, root: Path) -> str:
    """The ID to export under, which always ends in a version."""
    if name and name != dataset_id:
        require_own_name(name)
    name = checked_id(name or dataset_id)
    if not re.search(r"-v\d+$", name):
        name += "-v0"
    try:
        parse_dataset_id(name)
    except ValueError:
        raise OfflineRLError(f"Minari does not accept the ID {name}. Pass --name, as in lab/robot-v0.") from None
    if os.path.lexists(root / name):
        raise OfflineRLError(f"{root / name} already exists. Pass another --name or --out.")
    return name


def export(store: Store, name: str, root: Path) -> None:
    require_whole(store)
    try:
        # Minari does not list hidden folders.
        with unwinding_on_termination(), new_folders(root), scratch_folder(root, ".export-") as scratch:
            data = scratch / "dataset" / "data"
            with progress("exporting", store.manifest.episodes, "episodes") as report:
                _in_child_process(functools.partial(_write, store, name, data), report)
            gaps = read_json(data / "metadata.json", "Export it again.")["total_episodes"] - store.manifest.episodes
            _move_into_place(data.parent, root, name)
    except OSError as error:
        fix = f"{disk_fix(error)}, or pass another --out."
        cause = error.strerror or error
        raise OfflineRLError(f"Cannot write {name} to {root}: {cause}. Nothing was kept. {fix}") from None
    if gaps:
        warn(f"Minari needs each step to follow from the last, so episodes are split at {gaps:,} gaps.")
    for line in _not_carried(store.manifest):
        warn(f"In {name}, {line}.")


def _write(store: Store, name: str, folder: Path, report: Report) -> None:
    manifest = store.manifest
    observations = parse_space(manifest.observation_space, "observation_space")
    actions = parse_space(manifest.action_space, "action_space")
    folder.parent.mkdir()
    storage = MinariStorage.new(folder, observations, actions, data_format="hdf5", jpeg_encoding=False)
    lines = [f"Exported by offline-rl from {manifest.dataset_id}, fingerprint {manifest.fingerprint}"]
    description = "\n".join(f"{line}." for line in (*lines, *manifest.notes, *_not_carried(manifest)))
    metadata: dict[str, Any] = {"dataset_id": name, "minari_version": minari.__version__, "description": description}
    for key, spec in (("env_spec", manifest.environment), ("eval_env_spec", manifest.eval_environment)):
        if spec and not spec.get(ON_REGISTERED_WRAPPERS):
            metadata[key] = json.dumps(spec)
    if manifest.reference:
        metadata |= {"ref_min_score": manifest.reference.low, "ref_max_score": manifest.reference.high}
    storage.update_metadata(metadata)

    def buffers() -> Iterator[EpisodeBuffer]:
        for done, episode in enumerate(store.transitions(singly=True), 1):
            for start, stop in itertools.pairwise([0, *np.flatnonzero(episode.gaps()) + 1, len(episode.rewards)]):
                yield _buffer(episode, slice(start, stop), observations, actions)
            report(done)

    storage.update_episodes(buffers())
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.fsync(file.fileno())  # A network disk may report a full quota only now.


def _not_carried(manifest: Manifest) -> Iterator[str]:
    """What a reader of the export must know, as Minari has no place for it."""
    if manifest.coding:
        yield "the values are the stored ones, not the log's, and codes are numbered from 0"
        yield from explained(manifest.coding)
    if not manifest.has_rewards:
        yield "the data has no rewards, and each is written as 0"
    if manifest.has_propensities:
        yield "the propensities are left out"
    if any(field.is_action_mask for field in manifest.observations):
        yield "the mask of legal actions becomes an ordinary observation"
    if (manifest.environment or {}).get(ON_REGISTERED_WRAPPERS):
        yield "the environment is left out, since an earlier release applied its registered wrappers twice"
    dropped = manifest.steps - manifest.transitions
    if dropped:
        yield f"logged steps that are no transitions ({dropped:,}) are left out, with their rewards"


def _buffer(episode: Transitions, rows: slice, observations: spaces.Space, actions: spaces.Space) -> EpisodeBuffer:
    """Rows that follow from one another, as Minari holds an episode."""

    def with_last(values: np.ndarray, following: np.ndarray) -> np.ndarray:
        return np.concatenate([values[rows], following[rows][-1:]])

    infos: dict[str, Any] = {}
    for path, values in episode.infos.items():
        level = infos
        for key in path[:-1]:
            level = level.setdefault(key, {})
        level[path[-1]] = with_last(values, episode.next_infos[path]) if path in episode.next_infos else values[rows]
    truncations = episode.truncations[rows].copy()
    truncations[-1] |= not episode.terminations[rows][-1]
    return EpisodeBuffer(
        observations=_nested(observations, list(map(with_last, episode.observations, episode.next_observations))),
        actions=_nested(actions, [values[rows] for values in episode.actions]),
        rewards=episode.rewards[rows].astype(np.float64),
        terminations=episode.terminations[rows],
        truncations=truncations,
        infos=infos,
    )


def _nested(space: spaces.Space, arrays: Sequence[np.ndarray]) -> Any:
    by_path = {path: values for (path, _), values in zip(leaves(space), arrays, strict=True)}

    def build(part: spaces.Space, path: tuple[str | int, ...]) -> Any:
        if isinstance(part, spaces.Dict):
            return {key: build(child, (*path, key)) for key, child in part.spaces.items()}
        if isinstance(part, spaces.Tuple):
            return tuple(build(child, (*path, position)) for position, child in enumerate(part.spaces))
        return by_path[path].tolist() if isinstance(part, spaces.Text) else by_path[path].astype(part.dtype, copy=False)

    return build(space, ())


def _move_into_place(dataset: Path, root: Path, name: str) -> None:
    with new_folders((root / name).parent), contextlib.ExitStack() as undo:
        for namespace in Path(name).parents[:-1]:
            marker = root / namespace / "namespace_metadata.json"
            if not marker.exists():
                undo.callback(marker.unlink, missing_ok=True)
                write_json(marker, {})
        dataset.rename(root / name)
        undo.pop_all()
    sync_folder((root / name).parent)


def _in_child_process(write: Callable[[Report], None], report: Report) -> None:
    """After one failed write, HDF5 cannot close its file, and crashes. From a child, that is just an OSError."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_run_child, args=(write, receiver, sender))
    child.start()
    try:
        sender.close()
        while isinstance(message := receiver.recv(), int):
            report(message)
    except EOFError:
        child.join()
        message = OSError(errno.EIO, f"the process that writes it ended with status {child.exitcode}")
    finally:
        child.kill()
        child.join()
        receiver.close()
    if message is not None:
        raise message


def _run_child(write: Callable[[Report], None], receiver: Connection, sender: Connection) -> None:
    def fail(error: BaseException) -> NoReturn:
        try:
            sender.send(_picklable(error))
        finally:
            os._exit(1)

    receiver.close()  # So that the next report fails, and ends this process, once the parent is dead.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)  # The parent gets these too, and ends us.
    # h5py flushes in its destructors, whose errors Python would print and then ignore.
    sys.excepthook = lambda _kind, error, _trace: fail(error)
    sys.unraisablehook = lambda raised: fail(raised.exc_value or RuntimeError(raised.err_msg))
    try:
        write(sender.send)
        sender.send(None)
    except BaseException as error:
        fail(error)


def _picklable(error: BaseException) -> BaseException:
    if isinstance(error, OfflineRLError):
        return OfflineRLError(str(error))
    text = "".join(traceback.format_exception(error))
    numbers = re.findall(r"errno = (\d+)", text)  # HDF5 has the number only in its text.
    if numbers:
        return OSError(int(numbers[0]), os.strerror(int(numbers[0])))
    return error if isinstance(error, OSError | MemoryError) else RuntimeError(text)
