"""A Minari dataset folder as a source.

Minari's own loader is not used: it runs the entry point in a dataset's metadata when a space is missing, follows links
out of the file, and believes the episode count.
"""

import json
import math
from collections.abc import Generator
from pathlib import Path
from typing import Any

from minari.dataset.minari_storage import METADATA_FILE_NAME
from minari.serialization import serialize_space

from offline_rl._config.files import read_json
from offline_rl._config.manifest import Description, Reference
from offline_rl._config.spaces import SpaceField
from offline_rl._data import hdf5
from offline_rl._data.episodes import BadData, Episode
from offline_rl._data.space_fields import fields_of, parse_space

HDF5_NAME = "main_data.hdf5"


class MinariSource:
    def __init__(self, folder: Path, origin: dict[str, Any]) -> None:
        self.data = folder / "data"
        if not (self.data / METADATA_FILE_NAME).is_file():
            raise BadData(f"data/{METADATA_FILE_NAME} is missing")
        self.metadata = read_json(self.data / METADATA_FILE_NAME, "Get the dataset again.")
        if self.metadata.get("data_format", "hdf5") != "hdf5":
            raise BadData(f"its format is {self.metadata['data_format']}, and only hdf5 is supported")
        if not (self.data / HDF5_NAME).is_file():
            raise BadData(f"it has metadata but no data: data/{HDF5_NAME} is missing")
        self.description = _description(self.metadata, origin)
        self.expected_steps = steps if isinstance(steps := self.metadata.get("total_steps"), int) else 0

    def episodes(self) -> Generator[Episode, None, None]:
        steps = 0
        with hdf5.opened(self.data / HDF5_NAME) as file:
            names = hdf5.numbered(file, "episode_")
            self._require_total("total_episodes", len(names))
            for name in names:
                group = hdf5.member(file.id, name)
                episode = Episode(
                    name,
                    [hdf5.read(group, "observations", *_names(field)) for field in self.description.observations],
                    [hdf5.read(group, "actions", *_names(field)) for field in self.description.actions],
                    *(hdf5.read(group, key) for key in ("rewards", "terminations", "truncations")),
                )
                steps += episode.rewards.size
                yield episode
        self._require_total("total_steps", steps)

    def _require_total(self, key: str, found: int) -> None:
        if self.metadata.get(key, found) != found:
            raise BadData(f"its metadata says {key} is {self.metadata[key]}, but the data holds {found}")


def _names(field: SpaceField) -> list[str]:
    return [f"_index_{part}" if isinstance(part, int) else part for part in field.path]


def _description(metadata: dict[str, Any], origin: dict[str, Any]) -> Description:
    for key in ("observation_space", "action_space"):
        if not metadata.get(key):
            raise BadData(f"its metadata has no {key}")
    observation_space = parse_space(metadata["observation_space"], "observation_space")
    action_space = parse_space(metadata["action_space"], "action_space")
    return Description(
        observations=fields_of(observation_space),
        actions=fields_of(action_space),
        observation_space=serialize_space(observation_space),
        action_space=serialize_space(action_space),
        environment=_spec(metadata, "env_spec"),
        eval_environment=_spec(metadata, "eval_env_spec"),
        reference=_reference(metadata),
        source=origin,
    )


def _spec(metadata: dict[str, Any], key: str) -> dict[str, Any] | None:
    spec = metadata.get(key)
    try:
        spec = json.loads(spec) if isinstance(spec, str) else spec
    except (ValueError, RecursionError):
        raise BadData(f"its {key} is not valid JSON") from None
    return spec if isinstance(spec, dict) else None


def _reference(metadata: dict[str, Any]) -> Reference | None:
    low, high = metadata.get("ref_min_score"), metadata.get("ref_max_score")
    if isinstance(low, int | float) and isinstance(high, int | float) and math.isfinite(high - low) and low != high:
        return Reference(low=low, high=high, name="the dataset's Minari metadata")
    return None
