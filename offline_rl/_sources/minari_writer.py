"""Writing a store's episodes with Minari's own HDF5 storage."""

import contextlib
import functools
import itertools
import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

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
from offline_rl._sources.isolation import write_in_child
from offline_rl._store.integrity import require_whole
from offline_rl._store.minari_spaces import leaves, parse_space
from offline_rl._store.source import Episode
from offline_rl._store.store import Store
from offline_rl._store.stored_episodes import read_episodes


def write_minari(store: Store, name: str, folder: Path, report: Report) -> None:
    """Fill a new `data` folder, reporting the number of episodes done."""
    manifest = store.manifest
    observations = parse_space(manifest.observation_space, "observation_space")
    actions = parse_space(manifest.action_space, "action_space")
    folder.parent.mkdir()
    storage = MinariStorage.new(folder, observations, actions, data_format="hdf5", jpeg_encoding=False)
    metadata: dict[str, Any] = {
        "dataset_id": name,
        "minari_version": minari.__version__,
        "description": f"Exported by offline-rl from {manifest.dataset_id}, fingerprint {manifest.fingerprint}."
        + "".join(f"\n{line}." for line in (*manifest.notes, *not_carried(manifest))),
    }
    for key, spec in (("env_spec", manifest.environment), ("eval_env_spec", manifest.eval_environment)):
        if spec:
            metadata[key] = json.dumps(spec)
    if manifest.reference:
        metadata |= {"ref_min_score": manifest.reference.low, "ref_max_score": manifest.reference.high}
    storage.update_metadata(metadata)

    def buffers() -> Iterator[EpisodeBuffer]:
        for number, episode in enumerate(read_episodes(store, range(manifest.episodes))):
            yield from _buffers(episode, observations, actions)
            report(number + 1)

    storage.update_episodes(buffers())
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.fsync(file.fileno())  # A network disk may report a full quota only now.


def not_carried(manifest: Manifest) -> list[str]:
    """What a reader of the export must know, as Minari has no place for it."""
    lines = list(explained(manifest.coding)) if manifest.coding else []
    if manifest.coding:
        lines.insert(0, "the values are the stored ones, not the log's, and codes are numbered from 0")
    if not manifest.has_rewards:
        lines.append("the data has no rewards, and each is written as 0")
    if manifest.has_propensities:
        lines.append("the propensities are left out")
    if any(field.is_action_mask for field in manifest.observations):
        lines.append("the mask of legal actions becomes an ordinary observation")
    if dropped := manifest.steps - manifest.transitions:
        lines.append(f"logged steps that are no transitions ({dropped:,}) are left out, with their rewards")
    return lines


def _buffers(episode: Episode, observation_space: spaces.Space, action_space: spaces.Space) -> Iterator[EpisodeBuffer]:
    steps, pairs = len(episode.rewards), list(zip(episode.observations, episode.next_observations or (), strict=True))
    for start, stop in itertools.pairwise([0, *np.flatnonzero(episode.gaps()) + 1, steps]):
        terminations, truncations = episode.terminations[start:stop], episode.truncations[start:stop].copy()
        truncations[-1] |= not terminations[-1]
        infos: dict[str, Any] = {}
        for path, values in episode.infos.items():
            level = infos
            for key in path[:-1]:
                level = level.setdefault(key, {})
            level[path[-1]] = values[start : stop + len(values) - steps]
        yield EpisodeBuffer(
            observations=_nested(
                observation_space, [np.concatenate([b[start:stop], a[stop - 1 : stop]]) for b, a in pairs]
            ),
            actions=_nested(action_space, [values[start:stop] for values in episode.actions]),
            rewards=episode.rewards[start:stop].astype(np.float64),
            terminations=terminations,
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
        return by_path[path].tolist() if isinstance(part, spaces.Text) else by_path[path].astype(part.dtype)

    return build(space, ())


def export(store: Store, name: str | None, root: Path) -> tuple[str, Path]:
    """Returns the Minari ID, which always ends in a version, and the new folder."""
    if name and name != store.manifest.dataset_id:
        require_own_name(name)
    name = checked_id(name or store.manifest.dataset_id)
    name = name if re.search(r"-v\d+$", name) else f"{name}-v0"
    try:
        parse_dataset_id(name)
    except ValueError:
        raise OfflineRLError(f"Minari does not accept the ID {name}. Pass --name, as in lab/robot-v0.") from None
    if (target := root / name).exists():
        raise OfflineRLError(f"{target} already exists. Pass another --name or --out.")
    require_whole(store)
    manifest = store.manifest
    try:
        # Minari does not list hidden folders.
        with unwinding_on_termination(), new_folders(root), scratch_folder(root, ".export-") as scratch:
            data = scratch / "dataset" / "data"
            with progress("exporting", manifest.episodes, "episodes") as report:
                write_in_child(functools.partial(write_minari, store, name, data), report)
            written = read_json(data / "metadata.json", "Export it again.")
            _move_into_place(data.parent, root, name)
    except OSError as error:
        raise OfflineRLError(
            f"Cannot write {name} to {root}: {error.strerror or error}. Nothing was kept. {disk_fix(error)}, "
            "or pass another --out."
        ) from None
    if extra := written["total_episodes"] - manifest.episodes:
        warn(f"Minari needs each step to follow from the last, so episodes are split at {extra:,} gaps.")
    for line in not_carried(manifest):
        warn(f"In {name}, {line}.")
    return name, target


def _move_into_place(dataset: Path, root: Path, name: str) -> None:
    with new_folders((root / name).parent), contextlib.ExitStack() as undo:
        for namespace in Path(name).parents[:-1]:
            if not (marker := root / namespace / "namespace_metadata.json").exists():
                undo.callback(marker.unlink, missing_ok=True)
                write_json(marker, {})
        dataset.rename(root / name)
        undo.pop_all()
    sync_folder((root / name).parent)
