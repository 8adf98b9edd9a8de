"""One run's folder. It names nothing outside itself, so it can be moved."""

import contextlib
import dataclasses
import datetime
import functools
import itertools
import json
import re
import secrets
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import yaml
from filelock import Timeout

from offline_rl._core.errors import OfflineRLError, first_line, too_new
from offline_rl._core.files import file_lock, is_locked, read_json, write_atomically, write_json
from offline_rl._core.values import validated
from offline_rl._runs import data_return, pooling, saved_settings
from offline_rl._runs.data_return import DataReturn
from offline_rl._runs.rows import RowFile
from offline_rl._schema.manifest import Manifest, Record
from offline_rl._schema.spaces import is_discrete
from offline_rl._settings.registry import BUILT_IN, SETTINGS, WITHOUT_AUTO, Entry, entry_of, recorded_algorithm
from offline_rl._settings.schema import OPERATIONAL, Settings
from offline_rl._settings.user_code import Code, record_consent

FORMAT_VERSION = 2
CODE_NAME = "code"
RECORD_NAME = "run.json"
_RESTORE = "Restore it from a copy."
START_NAME = "start.safetensors"
DIVERGED = "Training diverged"
"""How the reason for that failure begins."""


class Parent(Record):
    """The run that a fine-tuning run began from."""

    id: str
    step: int
    settings: dict[str, Any]
    unused: tuple[str, ...] = ()
    parent: "Parent | None" = None


class RunRecord(Record):
    """What a run is. Only an extension changes it."""

    format_version: int = FORMAT_VERSION
    id: str
    algorithm: str
    created: str
    dataset: Manifest
    parent: Parent | None = None
    code: Code | None = None
    """For a user's algorithm, which code it is."""
    settings: dict[str, Any] | None = None
    """Those that decide what it learns. Format 1 has them only in its checkpoints."""
    unused: tuple[str, ...] = ()
    """The settings that do nothing in this run."""
    automatic: tuple[str, ...] = ()
    """The settings that the preset `auto` chose for its dataset."""
    data_return: DataReturn | None = None
    extensions: tuple[dict[str, int], ...] = ()


class Status(Record):
    """What the run last said of itself. After a SIGKILL it still says `running`; the lock tells the truth."""

    state: Literal["new", "running", "stopped", "failed", "finished"] = "new"
    step: int = 0
    updates_per_second: float | None = None
    latest_return: float | None = None
    reason: str | None = None
    updated: float = 0


class RunBusy(OfflineRLError):
    pass


@dataclasses.dataclass(eq=False)
class Run:
    path: Path
    record: RunRecord

    @classmethod
    def create(
        cls,
        path: Path,
        settings: Settings,
        dataset: Manifest,
        parent: Parent | None = None,
        start: bytes = b"",
        automatic: tuple[str, ...] = (),
    ) -> "Run":
        """`start` is the parent's checkpoint."""
        require_unused(path)
        path.mkdir(parents=True, exist_ok=True)
        created = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
        entry, online = entry_of(settings), bool(parent) or settings.from_scratch
        record = RunRecord(
            id=secrets.token_hex(6),
            algorithm=settings.algorithm,
            created=created,
            dataset=dataset,
            parent=parent,
            code=entry.code,
            settings=saved_settings.decisive(settings),
            unused=tuple(sorted(settings.unused(is_discrete(dataset.actions), online))),
            automatic=automatic,
        )
        if entry.code:
            record_consent(entry.code)
        run = cls(path, record)
        with run.locked():
            require_unused(path)
            run.save_settings(settings)
            if parent:
                write_atomically(path / START_NAME, start)
            for name, source in entry.sources.items() if entry.code and entry.code.kind == "file" else ():
                (file := path / CODE_NAME / name).parent.mkdir(parents=True, exist_ok=True)
                write_atomically(file, source)
            write_json(path / RECORD_NAME, run.record.model_dump())
        return run

    @classmethod
    def open(cls, path: Path) -> "Run":
        if not is_run(path):
            fault = f"it has no {RECORD_NAME}" if path.is_dir() else "there is no such folder"
            raise OfflineRLError(f"{path} is not a run: {fault}. Pass the folder that `offline-rl train` printed.")
        record = read_json(path / RECORD_NAME, _RESTORE)
        if isinstance(version := record.get("format_version"), int) and version > FORMAT_VERSION:
            raise too_new(f"The run at {path}", version, FORMAT_VERSION)
        try:
            return cls(path, RunRecord.model_validate(record))
        except ValueError as error:
            raise OfflineRLError(f"{path / RECORD_NAME} is damaged ({first_line(error)}). {_RESTORE}") from None

    @functools.cached_property
    def settings(self) -> Settings:
        """As recorded. Reading them imports neither torch nor a user's code."""
        trained_with = self.record.settings or saved_settings.in_newest_checkpoint(self.checkpoints())
        lengths = [extension["from"] for extension in self.extensions]
        return saved_settings.read_settings(self.path / "config.yaml", trained_with, lengths)

    def settings_as(self, kind: type[Settings]) -> Settings:
        """As an algorithm's own class reads them, which fills in any that were added after the run was made."""
        values = self.settings.model_dump()
        return validated(kind, values, dict.fromkeys(values, f"in {self.path / 'config.yaml'}"))

    def algorithm(self) -> Entry:
        """Imports the code that the run began with. A user's needs this user's consent."""
        return recorded_algorithm(self.record.algorithm, self.record.code, self.path / CODE_NAME)

    def default_settings(self) -> dict[str, Any]:
        """Its algorithm's defaults; empty for a user's, whose code is not imported."""
        name = self.record.algorithm
        return {} if self.record.code or name not in BUILT_IN else SETTINGS[name].default_values()

    def save_settings(self, settings: Settings) -> None:
        write_atomically(self.path / "config.yaml", yaml.safe_dump(settings.model_dump(mode="json"), sort_keys=False))
        self.__dict__.pop("settings", None)

    def change_operation(self, settings: Settings) -> None:
        """Take over the settings that say how the run is carried out. The caller holds its lock."""
        if changes := {
            key: getattr(settings, key) for key in OPERATIONAL if getattr(settings, key) != getattr(self.settings, key)
        }:
            self.save_settings(self.settings.model_copy(update=changes))

    def save_record(self, **changes: Any) -> None:
        """The caller holds the run's lock."""
        self.record = self.record.model_copy(update=changes)
        write_json(self.path / RECORD_NAME, self.record.model_dump())

    @property
    def extensions(self) -> list[dict[str, int]]:
        return list(self.record.extensions)

    @property
    def has_schedule(self) -> bool:
        """Whether an extension may change what it learns. Nobody can tell for a user's algorithm."""
        name = self.record.algorithm
        return bool(self.record.code) or name not in BUILT_IN or self.settings_as(SETTINGS[name]).has_schedule

    def extend(self, steps: int) -> None:
        """Make the run longer. The caller holds its lock."""
        settings = self.settings.model_copy(update={"steps": steps})
        extensions = (*self.extensions, {"from": self.settings.steps, "to": steps})
        self.set_status(state="new", reason=None)
        self.save_record(
            format_version=FORMAT_VERSION, settings=saved_settings.decisive(settings), extensions=extensions
        )
        self.save_settings(settings)

    @functools.cached_property
    def data_return(self) -> DataReturn | None:
        return self.record.data_return or data_return.recovered(self.record.dataset)

    def method_values(self) -> dict[str, Any]:
        """Runs with equal values differ only in their seed and their task, and so may be pooled."""
        return pooling.method_values(self)

    @property
    def metrics(self) -> RowFile:
        """Holds no clock time, so that equal runs have equal files."""
        return RowFile(self.path / "metrics.jsonl")

    @property
    def timing(self) -> RowFile:
        return RowFile(self.path / "timing.jsonl")

    @property
    def attempts(self) -> RowFile:
        return RowFile(self.path / "attempts.jsonl", required=("device", "threads", "versions"))

    @property
    def log_path(self) -> Path:
        return self.path / "train.log"

    @property
    def cancel_marker(self) -> Path:
        """While this file exists, the run stops and is not requeued."""
        return self.path / "cancelled"

    @property
    def is_online(self) -> bool:
        return bool(self.record.parent) or self.settings.from_scratch

    @property
    def suits_auto(self) -> bool:
        """Whether the preset `auto` can be advised in its place."""
        return not self.settings.from_scratch and (bool(self.record.code) or self.record.algorithm not in WITHOUT_AUTO)

    @property
    def experience_path(self) -> Path:
        return self.path / "experience"

    def policy_path(self, which: str | int) -> Path:
        """`last`, `best`, or the update that it was kept at."""
        return self.path / "policies" / f"{f'step-{which:09}' if isinstance(which, int) else which}.safetensors"

    def kept_policies(self) -> list[int]:
        found = (path.stem.removeprefix("step-") for path in (self.path / "policies").glob("step-*.safetensors"))
        return sorted(int(number) for number in found if number.isdecimal())

    def saved_policies(self, which: str) -> list[Path]:
        if which.strip().lower() != "all":
            return [self.saved_policy(which)]
        return [*map(self.policy_path, self.kept_policies()), self.saved_policy("last")]

    def saved_policy(self, which: str | int) -> Path:
        """The file of a policy that a user names, or a message that lists those there are."""
        name = str(which).strip().lower().replace(",", "")
        if name == str(self.settings.steps) and self.is_finished():
            name = "last"
        if name in ("last", "best") or (name.isdecimal() and len(name) < 20):
            path = self.policy_path(int(name) if name.isdecimal() else name)
            if path.is_file():
                return path
        saved = [*(one for one in ("last", "best") if self.policy_path(one).is_file()), *map(str, self.kept_policies())]
        why = " It was never evaluated in an environment." if name == "best" else ""
        fix = f"Choose from {', '.join(saved)}." if saved else "Run `offline-rl resume` on it."
        raise OfflineRLError(f"{self.path} has no {which} policy.{why} {fix}")

    def checkpoint_path(self, step: int) -> Path:
        return self.path / "checkpoints" / f"step-{step:09}.safetensors"

    def checkpoints(self) -> list[Path]:
        """Oldest first."""
        return sorted((self.path / "checkpoints").glob("step-*.safetensors"), key=lambda p: (len(p.name), p.name))

    def status(self) -> Status:
        try:
            return Status.model_validate_json((self.path / "status.json").read_bytes())
        except (OSError, ValueError):
            return Status()

    def is_finished(self) -> bool:
        return self.status().state == "finished"

    def is_training(self) -> bool:
        return is_locked(self.path / ".lock")

    def set_status(self, **changes: object) -> None:
        path, status = self.path / "status.json", self.status().model_dump() | changes | {"updated": time.time()}
        try:
            write_json(path, status)
        except OSError:
            if status["state"] != "failed":
                raise
            # On a full disk no new file can be made, but the old one's block can still say why the run failed.
            with path.open("r+") as file:
                json.dump(status, file)
                file.truncate()

    @contextlib.contextmanager
    def locked(self, wait: float = 1) -> Iterator[None]:
        """Be the only writer. The system frees the lock when a process dies."""
        lock = file_lock(self.path / ".lock")
        try:
            lock.acquire(timeout=wait)
        except Timeout:
            raise RunBusy(f"Another process is training {self.path}. Wait for it, or stop it first.") from None
        try:
            yield
        finally:
            lock.release()


def is_run(path: Path) -> bool:
    return (path / RECORD_NAME).is_file()


def require_unused(path: Path) -> None:
    if is_run(path):
        raise OfflineRLError(f"{path} already holds a run. Go on with `offline-rl resume`, or choose another --out.")
    if not is_unused(path):
        raise OfflineRLError(f"{path} exists and is not an empty folder. Choose another --out.")


def is_unused(folder: Path) -> bool:
    if not folder.is_dir():
        return not folder.exists()
    names = {entry.name for entry in folder.iterdir()}
    if ".lock" in names and RECORD_NAME not in names:  # A creation that was killed before it wrote the record.
        names = {
            name for name in names - {".lock", "config.yaml", START_NAME, CODE_NAME} if not name.endswith(".partial")
        }
    return not names


def short_name(dataset_id: str) -> str:
    return re.sub("[/:]", "-", dataset_id)


def new_run_path(settings: Settings, prefix: str = "") -> Path:
    """Claim a new folder under ./runs."""
    stem = f"{prefix}{settings.algorithm}-{short_name(settings.source)}-seed{settings.seed}"
    for number in itertools.count(1):
        path = Path("runs") / (stem if number == 1 else f"{stem}-{number}")
        with contextlib.suppress(FileExistsError):
            if not path.parent.is_dir():
                path.parent.mkdir(exist_ok=True)
            path.mkdir()
            return path
        if not path.parent.is_dir():
            break
    raise OfflineRLError("./runs exists and is not a folder. Move it, or pass --out.")
