"""A converted dataset: memory-mapped columns and a manifest, never written after it appears."""

import dataclasses
import hashlib
import json
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

import numpy as np

from offline_rl._core.errors import OfflineRLError, first_line, too_new
from offline_rl._core.files import read_json
from offline_rl._core.paths import home
from offline_rl._schema.dataset_ids import folder_name, id_of_folder
from offline_rl._schema.manifest import Description, Manifest, Record
from offline_rl._schema.spaces import SpaceField

if TYPE_CHECKING:
    from tensordict import TensorDictBase

FORMAT_VERSION = 2
"""The newest that can be read. A store is written as version 1 unless `Description.needs_version_2`."""
MANIFEST_NAME = "manifest.json"
STEPS = "steps"
TEXT = "text/bytes"
PROPENSITY = f"{STEPS}/propensity"
CHAIN_STOPS = "chains/stop"
"""A chain is a stretch of rows in which each follows from the one before: an episode, unless it has gaps."""
LAST_FRAMES = "chains/last_observation"
"""An image is stored once. A row's next one is the following row's, or here at the end of a chain."""

# TensorDict loses these on reload, or keeps its own files under them.
_RESERVED_KEYS = {"shape", "device", "meta", "other", "type"}


class Column(Record):
    dtype: str
    shape: tuple[int, ...]
    sha256: str

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    def read(self, file: Path, rows: slice) -> np.ndarray:
        start, stop, _ = rows.indices(self.shape[0])
        width = math.prod(self.shape[1:])
        offset = start * width * np.dtype(self.dtype).itemsize
        return np.fromfile(file, self.dtype, (stop - start) * width, offset=offset).reshape(
            stop - start, *self.shape[1:]
        )


def store_path(dataset_id: str) -> Path:
    return home() / "stores" / folder_name(dataset_id)


def column_names(root: str, fields: Sequence[SpaceField]) -> list[str]:
    """Each field's column. A key that is not safe as a file name is replaced by a hash of it."""
    return ["/".join([root, *map(_safe_key, field.path)]) for field in fields]


def following_columns(fields: Sequence[SpaceField]) -> list[str]:
    """Each observation field's column of next observations, or for an image of last frames."""
    return [column_names(LAST_FRAMES if f.kind == "image" else f"{STEPS}/next/observation", [f])[0] for f in fields]


def info_column(root: str, path: Sequence[str]) -> str:
    return "/".join([STEPS, root, *map(_safe_key, path)])


def _safe_key(key: str | int) -> str:
    if isinstance(key, int) or (re.fullmatch(r"[a-z][a-z0-9_]{0,63}", key) and key not in _RESERVED_KEYS):
        return str(key)
    return f"{re.sub(r'[^a-z0-9]+', '_', key.lower())[:40]}-{hashlib.sha256(key.encode()).hexdigest()[:8]}"


def fingerprint(description: Description, columns: Mapping[str, Column]) -> str:
    """A hash of the stored values and of their spaces: the same content has the same one, whatever its origin."""
    fields = [[f.path, f.kind, f.shape, f.low, f.high] for f in (*description.observations, *description.actions)]
    values = {
        name: [column.dtype, column.shape, column.sha256]
        for name, column in columns.items()
        if not name.startswith((f"{STEPS}/info/", f"{STEPS}/next/info/", PROPENSITY))  # Training never sees these.
    }
    content: list[Any] = [fields, values]
    if description.needs_version_2:
        masks = [field.is_action_mask for field in description.observations]
        coding = description.coding and description.coding.model_dump(exclude_defaults=True)
        content.append([masks, coding, description.has_rewards])
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def checksum(record: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(record, sort_keys=True).encode()).hexdigest()


def tensordict_metadata(columns: Mapping[str, Column]) -> dict[str, str]:
    """The `meta.json` files that `TensorDict.load_memmap` reads. Writing them here spares a fetch importing torch."""
    levels: dict[PurePosixPath, dict[str, Any]] = {}
    for name, column in columns.items():
        path = PurePosixPath(name)
        entry: dict[str, Any] = {"device": "cpu", "shape": column.shape, "dtype": f"torch.{column.dtype}"}
        for level in path.parents[:-1]:
            header = {"shape": column.shape[:1], "device": "cpu", "_type": "<class 'tensordict._td.TensorDict'>"}
            levels.setdefault(level, header)[path.name] = entry
            path, entry = level, {"type": "TensorDict"}
    return {f"{level}/meta.json": json.dumps(entries) for level, entries in levels.items()}


@dataclasses.dataclass(frozen=True)
class Store:
    path: Path
    manifest: Manifest
    columns: Mapping[str, Column]

    @classmethod
    def open(cls, path: Path) -> "Store":
        """Check the format and every file's size: a memory map of a short file reads as zeros or crashes."""
        if not (path / MANIFEST_NAME).exists():
            raise damaged(path, f"{MANIFEST_NAME} is missing")
        record = read_json(path / MANIFEST_NAME, repair_hint(path))
        if isinstance(version := record.get("format_version"), int) and version > FORMAT_VERSION:
            raise too_new(f"The store at {path}", version, FORMAT_VERSION)
        try:
            columns = {name: Column.model_validate(column) for name, column in record["columns"].items()}
            store = cls(path, Manifest.model_validate(record), columns)
        except (ValueError, KeyError, AttributeError) as error:
            raise damaged(path, f"its manifest cannot be read ({first_line(error)})") from None
        if record.pop("sha256", None) != checksum(record):
            raise damaged(path, "its manifest does not match its checksum")
        for name, column in columns.items():
            size = store.file(name).stat().st_size if store.file(name).is_file() else 0
            if size != column.bytes:
                raise damaged(path, f"{name} has {size:,} of {column.bytes:,} bytes")
        return store

    def summary(self) -> dict[str, Any]:
        return self.manifest.summary() | {"path": str(self.path)}

    def file(self, name: str) -> Path:
        return self.path / f"{name}.memmap"

    def array(self, name: str) -> np.ndarray:
        """One column, read-only, without importing torch."""
        return np.memmap(self.file(name), self.columns[name].dtype, mode="r", shape=self.columns[name].shape)

    def read(self, name: str, rows: slice) -> np.ndarray:
        """A copy of some rows. Unlike a memory map, it leaves nothing resident."""
        return self.columns[name].read(self.file(name), rows)

    def next_observations(self, field: SpaceField, rows: np.ndarray) -> np.ndarray:
        following = self.array(following_columns([field])[0])
        if field.kind != "image":
            return np.array(following[rows])
        stops, frames = self.array(CHAIN_STOPS), self.array(column_names(f"{STEPS}/observation", [field])[0])
        chains = stops.searchsorted(rows, side="right")
        found, last = np.array(frames[np.minimum(rows + 1, len(frames) - 1)]), rows + 1 == stops[chains]
        found[last] = following[chains[last]]
        return found

    def changed_metadata(self) -> list[str]:
        expected = tensordict_metadata(self.columns)
        return [
            n
            for n, text in expected.items()
            if not (self.path / n).is_file() or (self.path / n).read_bytes() != text.encode()
        ]

    def steps(self) -> "TensorDictBase":
        """Every transition, in TorchRL's episode layout, without next images. Writes to it never reach the files."""
        from tensordict import TensorDict

        # TensorDict would silently drop a key that these files no longer name.
        if changed := self.changed_metadata():
            raise damaged(self.path, f"{changed[0]} is missing or changed")
        return TensorDict.load_memmap(self.path / STEPS, mode="r", allow_pickle=False)


def can_be_fetched(path: Path) -> bool | None:
    """Whether a store came from somewhere that `fetch` looks; None if its manifest no longer says."""
    try:
        return read_json(path / MANIFEST_NAME, "")["source"]["kind"] in ("hub", "minari", "embedded")
    except (OfflineRLError, KeyError, TypeError):
        return None


def repair_hint(path: Path) -> str:
    fetched = f"Convert it again with `offline-rl fetch {id_of_folder(path.name)} --force`."
    own = "Restore the folder from a copy, or repeat the command that made it with --force."
    return {True: fetched, False: own, None: f"{fetched} If it is your own data: {own}"}[can_be_fetched(path)]


def damaged(path: Path, fault: str) -> OfflineRLError:
    return OfflineRLError(f"The store at {path} is damaged: {fault}. {repair_hint(path)}")
