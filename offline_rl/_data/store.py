"""A converted dataset: memory-mapped columns and a manifest, never written after it appears."""

import dataclasses
import hashlib
import json
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from offline_rl._config.dataset_ids import folder_name
from offline_rl._config.errors import OfflineRLError, first_line, too_new
from offline_rl._config.files import read_json
from offline_rl._config.manifest import Description, Manifest, Record
from offline_rl._config.paths import home
from offline_rl._config.spaces import SpaceField

if TYPE_CHECKING:
    from tensordict import TensorDictBase

FORMAT_VERSION = 1
MANIFEST_NAME = "manifest.json"
STEPS = "steps"

# TensorDict loses these on reload, or keeps its own files under them.
_RESERVED_KEYS = {"shape", "device", "meta", "other", "type"}


class Column(Record):
    dtype: str
    shape: tuple[int, ...]
    sha256: str

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


def store_path(dataset_id: str) -> Path:
    return home() / "stores" / folder_name(dataset_id)


def column_names(root: str, fields: Sequence[SpaceField]) -> list[str]:
    """Each field's column. A key that is not safe as a file name is replaced by a hash of it."""
    return ["/".join([root, *map(_safe_key, field.path)]) for field in fields]


def _safe_key(key: str | int) -> str:
    if isinstance(key, int) or (re.fullmatch(r"[a-z][a-z0-9_]{0,63}", key) and key not in _RESERVED_KEYS):
        return str(key)
    return f"{re.sub(r'[^a-z0-9]+', '_', key.lower())[:40]}-{hashlib.sha256(key.encode()).hexdigest()[:8]}"


def fingerprint(description: Description, columns: Mapping[str, Column]) -> str:
    """A hash of the stored values and of their spaces: the same content has the same one, whatever its origin."""
    fields = [[f.path, f.kind, f.shape, f.low, f.high] for f in (*description.observations, *description.actions)]
    values = {name: [c.dtype, c.shape, c.sha256] for name, c in columns.items() if name.startswith(f"{STEPS}/")}
    return hashlib.sha256(json.dumps([fields, values], sort_keys=True).encode()).hexdigest()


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
        if fingerprint(store.manifest, columns) != store.manifest.fingerprint:
            raise damaged(path, "its manifest does not match its fingerprint")
        for name, column in columns.items():
            size = store.file(name).stat().st_size if store.file(name).is_file() else 0
            if size != column.bytes:
                raise damaged(path, f"{name} has {size:,} of {column.bytes:,} bytes")
        return store

    def file(self, name: str) -> Path:
        return self.path / f"{name}.memmap"

    def array(self, name: str) -> np.ndarray:
        """One column, read-only, without importing torch."""
        return np.memmap(self.file(name), self.columns[name].dtype, mode="r", shape=self.columns[name].shape)

    def steps(self) -> "TensorDictBase":
        """Every transition, in TorchRL's episode layout. Writes to it never reach the files."""
        from tensordict import TensorDict

        try:
            steps = TensorDict.load_memmap(self.path / STEPS, mode="r", allow_pickle=False)
        except (OSError, ValueError, KeyError, RuntimeError) as error:
            raise damaged(self.path, first_line(error)) from None
        for name, column in self.columns.items():
            table, *key = name.split("/")
            if table == STEPS and not _matches(steps.get(tuple(key), None), column):
                raise damaged(self.path, f"{name} does not load as its manifest describes")
        return steps


def _matches(tensor: Any, column: Column) -> bool:
    return tensor is not None and tuple(tensor.shape) == column.shape and str(tensor.dtype) == f"torch.{column.dtype}"


def repair_hint(path: Path) -> str:
    return f"Convert it again with `offline-rl fetch {path.name.replace('+', '/')} --force`."


def damaged(path: Path, fault: str) -> OfflineRLError:
    return OfflineRLError(f"The store at {path} is damaged: {fault}. {repair_hint(path)}")
