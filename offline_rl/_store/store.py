"""A converted dataset: memory-mapped columns and a manifest, never written after it appears."""

import dataclasses
import hashlib
import itertools
import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from offline_rl._core.errors import OfflineRLError, check_format_version, first_line
from offline_rl._core.files import read_json
from offline_rl._core.paths import home
from offline_rl._schema.dataset_ids import folder_name, id_of_folder
from offline_rl._schema.manifest import Description, Manifest
from offline_rl._schema.records import Record
from offline_rl._schema.spaces import SpaceField
from offline_rl._store.source import Infos, Transitions

if TYPE_CHECKING:
    from tensordict import TensorDictBase

FORMAT_VERSION = 2
MANIFEST_NAME = "manifest.json"
STEPS = "steps"
TEXT = "text/bytes"
REWARD = f"{STEPS}/next/reward"
EXACT_REWARD = f"{STEPS}/next/exact_reward"
"""The rewards again in float64, only where float32 would round their differences away."""
PROPENSITY = f"{STEPS}/propensity"
INFOS = (f"{STEPS}/info/", f"{STEPS}/next/info/")
CHAIN_STOPS = "chains/stop"
"""A chain is a stretch of rows in which each follows from the one before: an episode, unless it has gaps."""
LAST_FRAMES = "chains/last_observation"
"""An image is stored once. A row's next one is the following row's, or here at the end of a chain."""
BLOCK_BYTES = 2**22
FETCHED_KINDS = ("hub", "minari", "embedded")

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
        values = np.fromfile(file, self.dtype, (stop - start) * width, offset=offset)
        return values.reshape(stop - start, *self.shape[1:])


@dataclasses.dataclass(frozen=True)
class Store:
    path: Path
    manifest: Manifest
    columns: Mapping[str, Column]
    files: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """The SHA-256 of each file that is no column."""

    @classmethod
    def open(cls, path: Path) -> "Store":
        """Check the format and every column's size: a memory map of a short file reads as zeros or crashes."""
        if not (path / MANIFEST_NAME).exists():
            raise damaged(path, f"{MANIFEST_NAME} is missing")
        record = read_json(path / MANIFEST_NAME, _repair_hint(path))
        check_format_version(f"The store at {path}", record.get("format_version"), FORMAT_VERSION)
        if record.pop("sha256", None) != checksum(record):
            raise damaged(path, "its manifest does not match its checksum")
        try:
            columns = {name: Column.model_validate(column) for name, column in record["columns"].items()}
            store = cls(path, Manifest.model_validate(record), columns, record.get("files", {}))
        except (ValueError, KeyError, AttributeError) as error:
            raise damaged(path, f"its manifest cannot be read ({first_line(error)})") from None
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

    def read(self, name: str, rows: slice) -> np.ndarray:
        """A copy of some rows. Unlike a memory map, it leaves nothing resident."""
        return self.columns[name].read(self.file(name), rows)

    def rewards(self) -> np.ndarray:
        """Every transition's reward, [rows]: float32, or float64 where they need its digits."""
        return self.array(reward_column(self.columns))[:, 0]

    def measure(self, name: str) -> np.ndarray:
        """Every transition's value of a measure, [rows]. It is NaN where a column that it reads was missing."""
        return self.array(info_column("info", measure_path(name)))

    def next_observations(self, field: SpaceField, rows: np.ndarray) -> np.ndarray:
        following = self.array(following_columns([field])[0])
        if field.kind != "image":
            return np.array(following[rows])
        frames = self.array(column_names(f"{STEPS}/observation", [field])[0])
        next_frames = np.asarray(frames[np.minimum(rows + 1, len(frames) - 1)])
        stops = self.array(CHAIN_STOPS)
        chains = stops.searchsorted(rows, side="right")
        ends_chain = rows + 1 == stops[chains]
        next_frames[ends_chain] = following[chains[ends_chain]]
        return next_frames

    def steps(self) -> "TensorDictBase":
        """Every transition, in TorchRL's episode layout, without next images. Writes to it never reach the files."""
        from tensordict import TensorDict

        try:
            steps = TensorDict.load_memmap(self.path / STEPS, mode="r", allow_pickle=False)
        except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
            raise damaged(self.path, f"TensorDict cannot read it ({first_line(error)})") from None
        # TensorDict silently drops a key that its own files no longer name.
        loaded = {key: (value.shape, str(value.dtype)) for key, value in steps.flatten_keys("/").items()}
        for name, column in self.columns.items():
            table, _, key = name.partition("/")
            if table == STEPS and loaded.get(key) != (column.shape, f"torch.{column.dtype}"):
                raise damaged(self.path, f"the meta.json that describes {name} is missing or changed")
        return steps

    def transitions(self, numbers: np.ndarray | None = None, singly: bool = False) -> Iterator[Transitions]:
        """All episodes, or those with these rising numbers: a few MB of whole episodes at a time, or `singly`."""
        numbers = np.arange(self.manifest.episodes) if numbers is None else numbers
        row_bytes = sum(column.bytes for column in self.columns.values()) / self.manifest.transitions
        # The writer shares equal texts within a batch, so larger batches would change a copy's fingerprint.
        block_rows = 1 if singly or TEXT in self.columns else math.ceil(BLOCK_BYTES / row_bytes)
        try:
            blocks = self.array("episodes/start")[numbers] // block_rows
            breaks = np.flatnonzero((np.diff(numbers) != 1) | (np.diff(blocks) != 0)) + 1
            for first, stop in itertools.pairwise([0, *breaks, len(numbers)]):
                yield self._transitions(slice(numbers[first], numbers[stop - 1] + 1))
        except (OSError, ValueError, IndexError):
            self._require_not_replaced()
            raise
        self._require_not_replaced()

    def _transitions(self, episodes: slice) -> Transitions:
        lengths = self.read("episodes/length", episodes)
        start = int(self.read("episodes/start", episodes)[0])
        rows = slice(start, start + int(lengths.sum()))
        observations = self.manifest.observations
        row_numbers = np.arange(rows.start, rows.stop)
        return Transitions(
            observations=self._fields("observation", observations, rows),
            next_observations=[self._text(field, self.next_observations(field, row_numbers)) for field in observations],
            actions=self._fields("action", self.manifest.actions, rows),
            rewards=self.read(reward_column(self.columns), rows)[:, 0],
            terminations=self.read(f"{STEPS}/next/terminated", rows)[:, 0],
            truncations=self.read(f"{STEPS}/next/truncated", rows)[:, 0],
            lengths=lengths,
            logged_steps=self.read("episodes/steps", episodes),
            logged_returns=self.read("episodes/return", episodes),
            infos=self._infos("info", rows),
            next_infos=self._infos("next/info", rows),
            propensities=self.read(PROPENSITY, rows) if self.manifest.has_propensities else None,
        )

    def _fields(self, root: str, fields: Sequence[SpaceField], rows: slice) -> list[np.ndarray]:
        names = column_names(f"{STEPS}/{root}", fields)
        return [self._text(field, self.read(name, rows)) for field, name in zip(fields, names, strict=True)]

    def _text(self, field: SpaceField, values: np.ndarray) -> np.ndarray:
        """A text field's strings in place of its spans. Other fields pass through."""
        if field.kind != "text":
            return values
        text = self.array(TEXT)
        return np.array([text[start:stop].tobytes().decode() for start, stop in values], dtype=object)

    def _infos(self, root: str, rows: slice) -> Infos:
        names = {path: info_column(root, path) for path in self.manifest.infos}
        return {path: self.read(name, rows) for path, name in names.items() if name in self.columns}

    def _require_not_replaced(self) -> None:
        """Files are opened by name as they are read, so a copy could hold parts of two stores."""
        if not self.path.exists() or Store.open(self.path).columns != self.columns:
            dataset_id = self.manifest.dataset_id
            raise OfflineRLError(f"{dataset_id} was replaced or removed while it was being read. Try again.")


def store_path(dataset_id: str) -> Path:
    return home() / "stores" / folder_name(dataset_id)


def column_names(root: str, fields: Sequence[SpaceField]) -> list[str]:
    return ["/".join([root, *map(_safe_key, field.path)]) for field in fields]


def following_columns(fields: Sequence[SpaceField]) -> list[str]:
    """Each observation field's column of next observations, or for an image of last frames."""
    names = []
    for field in fields:
        names += column_names(LAST_FRAMES if field.kind == "image" else f"{STEPS}/next/observation", [field])
    return names


def info_column(root: str, path: Sequence[str]) -> str:
    return "/".join([STEPS, root, *map(_safe_key, path)])


def measure_path(name: str) -> tuple[str, ...]:
    """Where a measure is among the infos."""
    return "measure", name


def reward_column(columns: Mapping[str, Column]) -> str:
    return EXACT_REWARD if EXACT_REWARD in columns else REWARD


def _safe_key(key: str | int) -> str:
    """A key that is not safe as a file name gets a hash of it added."""
    if isinstance(key, int) or (re.fullmatch(r"[a-z][a-z0-9_]{0,63}", key) and key not in _RESERVED_KEYS):
        return str(key)
    return f"{re.sub(r'[^a-z0-9]+', '_', key.lower())[:40]}-{hashlib.sha256(key.encode()).hexdigest()[:8]}"


def fingerprint(description: Description, columns: Mapping[str, Column]) -> str:
    """A hash of the stored values and of their spaces. The same content has the same one, in every release."""
    fields = [*description.observations, *description.actions]
    spaces: list[Any] = [[field.path, field.kind, field.shape, field.low, field.high] for field in fields]
    names = [name for name in columns if not name.startswith((*INFOS, PROPENSITY, EXACT_REWARD))]
    values = {name: [columns[name].dtype, columns[name].shape, columns[name].sha256] for name in names}
    masks = [field.is_action_mask for field in description.observations]
    spaces += [[str(lag)] for lag in description.lags]
    if not description.coding and description.has_rewards and not any(masks):
        return checksum([spaces, values])
    coding = description.coding and description.coding.model_dump(exclude_defaults=True)
    return checksum([spaces, values, [masks, coding, description.has_rewards]])


def checksum(record: Any) -> str:
    return hashlib.sha256(json.dumps(record, sort_keys=True).encode()).hexdigest()


def unchecked_manifest(path: Path) -> dict[str, Any]:
    """What a store's manifest says, even if the store is damaged. Its `source` is empty if it cannot be read."""
    try:
        record = read_json(path / MANIFEST_NAME, "")
    except OfflineRLError:
        record = {}
    return record if isinstance(record.get("source"), dict) else {"source": {}}


def damaged(path: Path, fault: str) -> OfflineRLError:
    return OfflineRLError(f"The store at {path} is damaged: {fault}. {_repair_hint(path)}")


def _repair_hint(path: Path) -> str:
    refetch = f"Convert it again with `offline-rl fetch {id_of_folder(path.name)} --force`."
    remake = "Restore the folder from a copy, or repeat the command that made it with --force."
    kind = unchecked_manifest(path)["source"].get("kind")
    if kind is None:
        return f"{refetch} If it is your own data: {remake}"
    return refetch if kind in FETCHED_KINDS else remake
