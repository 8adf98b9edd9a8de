"""A Minari dataset folder as a source.

Minari's own loader is not used: it runs the entry point in a dataset's metadata when a space is missing, follows links
out of the file, and believes the episode count.
"""

import functools
import io
import json
import math
from collections.abc import Callable, Generator, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from minari.dataset.minari_storage import METADATA_FILE_NAME
from PIL import Image

from offline_rl._core.errors import first_line
from offline_rl._core.files import read_json, sha256_of
from offline_rl._envs.differences import FREE_STANDUP, lacks_standup_costs
from offline_rl._envs.make import NoEnvironment, build_environment
from offline_rl._schema.manifest import Description, Reference
from offline_rl._schema.spaces import SpaceField
from offline_rl._schema.specs import arguments_of
from offline_rl._sources import arrow, hdf5
from offline_rl._store.minari_spaces import described, parse_space
from offline_rl._store.source import BadData, Episode

HDF5_NAME = "main_data.hdf5"

Read = Callable[[Sequence[str | int]], np.ndarray]


class MinariSource:
    def __init__(self, folder: Path, origin: dict[str, Any], infos: bool = False) -> None:
        self.data = folder / "data"
        self.infos = infos
        self.metadata = _metadata(self.data)
        self.format = self.metadata.get("data_format", "hdf5")
        if self.format not in ("hdf5", "arrow", "parquet"):
            raise BadData(f"its format is {self.format!r}, and only hdf5, arrow and parquet are supported")
        if self.format == "hdf5" and not (self.data / HDF5_NAME).is_file():
            raise BadData(f"it has metadata but no data: data/{HDF5_NAME} is missing")
        self.description = _description(self.metadata, origin | {"infos": infos})
        if (self.description.environment or {}).get("id") == "HumanoidStandup-v5":
            self._match_standup_costs()
        steps = self.metadata.get("total_steps")
        self.expected_steps = steps if isinstance(steps, int) else 0

    def episodes(self) -> Generator[Episode, None, None]:
        steps = 0
        for episode in self._from_hdf5() if self.format == "hdf5" else self._from_arrow():
            steps += episode.rewards.size
            yield episode
        self._require_total("total_steps", steps)

    def _match_standup_costs(self) -> None:
        spec = self.description.environment or {}
        first = next(self.episodes(), None)
        if first and lacks_standup_costs(spec, first.observations[0][1:], first.rewards):
            notes = (*self.description.notes, "its reward has no control or impact cost, so scoring charges none")
            free = spec | {"kwargs": arguments_of(spec) | FREE_STANDUP}
            self.description = self.description.model_copy(update={"environment": free, "notes": notes})

    def _from_hdf5(self) -> Iterator[Episode]:
        with hdf5.opened(self.data / HDF5_NAME) as file:
            names = hdf5.numbered(file, "episode_")
            self._require_total("total_episodes", len(names))
            for name in names:
                group = hdf5.member(file.id, name)

                has_infos = self.infos and group.links.exists(b"infos")
                infos = hdf5.array_paths(hdf5.member(group, "infos")) if has_infos else []
                yield self._episode(name, functools.partial(_read_hdf5, group), infos)

    def _from_arrow(self) -> Iterator[Episode]:
        names = sorted((path.name for path in self.data.iterdir() if path.name.isdecimal()), key=int)
        self._require_total("total_episodes", len(names))
        for name in names:
            # Whole: Minari reads a batch for each episode, and so misreads those over 32,768 steps.
            table = arrow.read_whole(self.data / name / f"part-0.{self.format}")
            infos = [path[1:] for path in arrow.leaf_paths(table.schema) if self.infos and path[0] == "infos"]
            yield self._episode(f"episode_{name}", functools.partial(_read_arrow, table), infos)

    def _episode(self, name: str, read: Read, info_paths: list[tuple[str, ...]]) -> Episode:
        notes: list[str] = []

        def read_fields(root: str, fields: Sequence[SpaceField]) -> list[np.ndarray]:
            return [_in_shape(read([root, *field.path]), field, name, root, notes) for field in fields]

        infos = {path: read(["infos", *path]) for path in info_paths}
        return Episode(
            name,
            observations=read_fields("observations", self.description.observations),
            actions=read_fields("actions", self.description.actions),
            rewards=read(["rewards"]),
            terminations=read(["terminations"]),
            truncations=read(["truncations"]),
            infos={path: np.empty(0) if _is_jpeg(values) else values for path, values in infos.items()},  # Left out.
            notes=tuple(notes),
        )

    def _require_total(self, key: str, counted: int) -> None:
        if self.metadata.get(key, counted) != counted:
            raise BadData(f"its metadata says {key} is {self.metadata[key]}, but the data holds {counted}")


def _read_hdf5(group: Any, path: Sequence[str | int]) -> np.ndarray:
    return hdf5.read(group, *(f"_index_{part}" if isinstance(part, int) else part for part in path))


def _read_arrow(table: Any, path: Sequence[str | int]) -> np.ndarray:
    names = list(map(str, path))
    column = arrow.leaf(table, names)
    is_padded = path[0] not in ("observations", "infos")
    return arrow.to_numpy(column[:-1] if is_padded else column, "/".join(names))


def file_hashes(folder: Path) -> dict[str, str]:
    files = sorted(path for path in (folder / "data").rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): sha256_of(path) for path in files}


def _in_shape(values: np.ndarray, field: SpaceField, episode: str, root: str, notes: list[str]) -> np.ndarray:
    """Arrow flattens each row, and rows may be JPEG. Older metadata does not say, so the bytes decide."""
    if values.shape[1:] == field.shape or not _is_jpeg(values, field.size):
        return values.reshape(-1, *field.shape) if values.ndim == 2 and values.shape[1] == field.size else values
    if field.kind != "image":
        raise BadData(
            f"{episode} has {field.label(root)} that Minari 0.5.3 took for images and saved as JPEG, "
            "which changed their values",
            "Record the dataset again with Minari 0.5.4 or later.",
        )
    if min(field.shape[:2]) < 32 or field.high != (255,):  # Minari's own rule for what is no picture.
        notes.append(
            f"{field.label(root)} were saved as JPEG, which changed their values; if they are codes and not "
            "pixels, record them again with Minari 0.5.4 or later"
        )
    frames = (_decoded(bytes(frame), field, episode) for frame in values)
    return np.fromiter(frames, np.dtype((np.uint8, field.shape)), len(values))


def _is_jpeg(values: np.ndarray, raw_size: int | None = None) -> bool:
    first = values[0] if values.ndim and len(values) else b""
    if isinstance(first, np.ndarray) and first.dtype == np.uint8 and first.ndim == 1:
        first = first.tobytes()
    if not isinstance(first, bytes):
        return False
    return first.startswith(b"\xff\xd8\xff") and (raw_size not in (None, len(first)) or first.endswith(b"\xff\xd9"))


def _decoded(frame: bytes, field: SpaceField, episode: str) -> np.ndarray:
    try:
        image = Image.open(io.BytesIO(frame), formats=["JPEG"])
        if (image.height, image.width) != field.shape[:2]:
            raise ValueError(f"it is {image.height} by {image.width}")
        return np.asarray(image).reshape(field.shape)
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise BadData(f"{episode} has a JPEG frame that is not a {field.shape} image ({first_line(error)})") from None


def _metadata(data: Path) -> dict[str, Any]:
    if (data / METADATA_FILE_NAME).is_file():
        return read_json(data / METADATA_FILE_NAME, "Get the dataset again.")
    if not (data / HDF5_NAME).is_file():
        raise BadData(f"it has neither data/{METADATA_FILE_NAME} nor data/{HDF5_NAME}")
    with hdf5.opened(data / HDF5_NAME) as file:  # Minari 0.4 and older kept it in the file's attributes.
        values = {key: value.item() if isinstance(value, np.generic) else value for key, value in file.attrs.items()}
        return {key: value.decode() if isinstance(value, bytes) else value for key, value in values.items()}


def _description(metadata: dict[str, Any], origin: dict[str, Any]) -> Description:
    reference = _reference(metadata)
    notes = []
    if not reference and any(metadata.get(key) is not None for key in ("ref_min_score", "ref_max_score")):
        notes.append("its ref_min_score and ref_max_score are not two rising numbers, so no score is normalised")
    return described(
        _space(metadata, "observation_space"),
        _space(metadata, "action_space"),
        environment=_spec(metadata, "env_spec"),
        eval_environment=_spec(metadata, "eval_env_spec"),
        reference=reference,
        source=origin,
        notes=notes,
    )


def _space(metadata: dict[str, Any], key: str) -> Any:
    if metadata.get(key):
        return parse_space(metadata[key], key)
    spec = _spec(metadata, "env_spec")
    try:
        with build_environment(spec or {}) as environment:
            return getattr(environment, key)
    except NoEnvironment as error:
        reason = f", and its environment cannot tell ({str(error).rstrip('.')})" if spec else ""
        raise BadData(f"its metadata has no {key}{reason}") from None


def _spec(metadata: dict[str, Any], key: str) -> dict[str, Any] | None:
    spec = metadata.get(key)
    try:
        spec = json.loads(spec) if isinstance(spec, str) else spec
    except (ValueError, RecursionError):
        raise BadData(f"its {key} is not valid JSON") from None
    return spec if isinstance(spec, dict) else None


def _reference(metadata: dict[str, Any]) -> Reference | None:
    low = metadata.get("ref_min_score")
    high = metadata.get("ref_max_score")
    if isinstance(low, int | float) and isinstance(high, int | float) and math.isfinite(high - low) and low < high:
        return Reference(low=low, high=high, name="the dataset's Minari metadata")
    return None
