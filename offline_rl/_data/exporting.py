"""Writing a store as a Minari dataset."""

import itertools
import json
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import minari
import numpy as np
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_dataset import parse_dataset_id
from minari.dataset.minari_storage import MinariStorage

from offline_rl._config.dataset_ids import checked_id, require_own_name
from offline_rl._config.errors import OfflineRLError
from offline_rl._config.files import write_json
from offline_rl._config.messages import progress, warn
from offline_rl._data.episodes import Episode
from offline_rl._data.space_fields import leaves, parse_space
from offline_rl._data.store import Store
from offline_rl._data.stored_episodes import read_episodes


def export(store: Store, name: str | None, root: Path) -> tuple[str, Path]:
    """Returns the Minari ID, which always ends in a version, and the new folder."""
    if name and name != store.manifest.dataset_id:
        require_own_name(name)
    name = checked_id(name or store.manifest.dataset_id)
    name = name if re.search(r"-v\d+$", name) else f"{name}-v0"
    try:
        namespace = parse_dataset_id(name)[0]
    except ValueError:
        raise OfflineRLError(f"Minari does not accept the ID {name}. Pass --name, as in lab/robot-v0.") from None
    if (target := root / name).exists():
        raise OfflineRLError(f"{target} already exists. Pass another --name or --out.")
    root.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix=".export-", dir=root.absolute()))  # Minari does not list hidden folders.
    try:
        _write(store, name, scratch / "dataset" / "data")
        target.parent.mkdir(parents=True, exist_ok=True)
        for level in Path(name).parents[:-1] if namespace else []:
            if not (marker := root / level / "namespace_metadata.json").exists():
                write_json(marker, {})
        (scratch / "dataset").rename(target)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    return name, target


def _write(store: Store, name: str, folder: Path) -> None:
    manifest = store.manifest
    observations = parse_space(manifest.observation_space, "observation_space")
    actions = parse_space(manifest.action_space, "action_space")
    folder.parent.mkdir()
    storage = MinariStorage.new(folder, observations, actions, data_format="hdf5", jpeg_encoding=False)
    metadata: dict[str, Any] = {
        "dataset_id": name,
        "minari_version": minari.__version__,
        "description": f"Exported by offline-rl from {manifest.dataset_id}, fingerprint {manifest.fingerprint}.",
    }
    for key, spec in (("env_spec", manifest.environment), ("eval_env_spec", manifest.eval_environment)):
        if spec:
            metadata[key] = json.dumps(spec)
    if manifest.reference:
        metadata |= {"ref_min_score": manifest.reference.low, "ref_max_score": manifest.reference.high}
    storage.update_metadata(metadata)

    def buffers() -> Iterator[EpisodeBuffer]:
        with progress("exporting", manifest.episodes, "episodes") as report:
            for number, episode in enumerate(read_episodes(store, range(manifest.episodes))):
                yield from _buffers(episode, observations, actions)
                report(number + 1)

    storage.update_episodes(buffers())
    if extra := storage.total_episodes - manifest.episodes:
        warn(f"Minari needs each step to follow from the last, so episodes are split at {extra:,} gaps.")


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
