"""One run's folder. It names nothing outside itself, so it can be moved."""

import contextlib
import dataclasses
import datetime
import functools
import itertools
import json
import os
import re
import secrets
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import yaml
from filelock import Timeout

from offline_rl import __version__
from offline_rl._core.errors import OfflineRLError, check_format_version, first_line
from offline_rl._core.files import read_json, write_atomically, write_json
from offline_rl._core.locks import file_lock, is_locked
from offline_rl._runs import data_return, migrations
from offline_rl._runs.data_return import DataReturn
from offline_rl._runs.record import FORMAT_VERSION, RunRecord, method_values, read_settings
from offline_rl._runs.rows import RowFile
from offline_rl._schema.manifest import Manifest, Record
from offline_rl._schema.spaces import is_discrete
from offline_rl._settings.registry import SETTINGS, RegisteredAlgorithm, entry_of, recorded_algorithm
from offline_rl._settings.schema import OPERATIONAL, Settings
from offline_rl._settings.user_code import record_consent

CODE_NAME = "code"
RECORD_NAME = "run.json"
START_NAME = "start.safetensors"
DIVERGED = "Training diverged"
"""How the reason for that failure begins."""
_RESTORE = "Restore it from a copy."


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
    def create(cls, path: Path, settings: Settings, dataset: Manifest, start: bytes = b"", **facts: Any) -> "Run":
        """`facts` are further fields of its record. `start` is the checkpoint of the `parent` among them."""
        require_unused(path)
        path.mkdir(parents=True, exist_ok=True)
        loaded = entry_of(settings).loaded
        record = RunRecord(
            id=secrets.token_hex(6),
            algorithm=settings.algorithm,
            created=datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
            dataset=dataset,
            code=loaded.code if loaded else None,
            settings=settings.decisive(),
            unused=tuple(sorted(settings.unused(is_discrete(dataset.actions), bool(start) or settings.learns_online))),
            learns_online=settings.learns_online,
            release=__version__,
            defaults=None if loaded else settings.default_values(),
            has_schedule=bool(loaded) or settings.has_schedule,
            **facts,
        )
        run = cls(path, record)
        with run.locked():
            require_unused(path)
            run.save_settings(settings)
            if start:
                write_atomically(path / START_NAME, start)
            if loaded:
                record_consent(loaded.code)
            if loaded and loaded.usage and loaded.code.kind == "file":
                for name, source in loaded.usage.sources.items():
                    (path / CODE_NAME / name).parent.mkdir(parents=True, exist_ok=True)
                    write_atomically(path / CODE_NAME / name, source)
            run.save_record()
        return run

    @classmethod
    def open(cls, path: Path) -> "Run":
        if path.is_dir() and not os.access(path, os.R_OK | os.X_OK):
            raise OfflineRLError(f"You have no permission to read {path}. Ask its owner for it.")
        if not is_run(path):
            fault = f"it has no {RECORD_NAME}" if path.is_dir() else "there is no such folder"
            raise OfflineRLError(f"{path} is not a run: {fault}. Pass the folder that `offline-rl train` printed.")
        values = read_json(path / RECORD_NAME, _RESTORE)
        check_format_version(f"The run at {path}", values.get("format_version"), FORMAT_VERSION)
        try:
            return cls(path, RunRecord.model_validate(migrations.run_record(values, _checkpoints_in(path))))
        except ValueError as error:
            raise OfflineRLError(f"{path / RECORD_NAME} is damaged ({first_line(error)}). {_RESTORE}") from None

    @functools.cached_property
    def settings(self) -> Settings:
        """As recorded. Reading them imports neither torch nor a user's code."""
        return read_settings(self.path / "config.yaml", self.record)

    def settings_as(self, kind: type[Settings]) -> Settings:
        """As an algorithm's own class reads them, which fills in any that were added after the run was made."""
        return migrations.stored_settings(self.settings.model_dump(), kind, f"in {self.path / 'config.yaml'}")

    def algorithm(self) -> RegisteredAlgorithm:
        """Imports the code that the run began with. A user's needs this user's consent."""
        return recorded_algorithm(self.record.algorithm, self.record.code, self.path / CODE_NAME)

    def default_settings(self) -> dict[str, Any]:
        """Its algorithm's defaults; empty for a user's, whose code is not imported."""
        if self.record.defaults or not self.record.is_built_in:
            return self.record.defaults or {}
        return SETTINGS[self.record.algorithm].default_values()

    def save_settings(self, settings: Settings) -> None:
        write_atomically(self.path / "config.yaml", yaml.safe_dump(settings.model_dump(mode="json"), sort_keys=False))
        self.__dict__.pop("settings", None)

    def change_operation(self, settings: Settings) -> None:
        """Take over the settings that say how the run is carried out. The caller holds its lock."""
        changes = {key: value for key, value in settings if key in OPERATIONAL and value != getattr(self.settings, key)}
        if changes:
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
        if self.record.defaults or not self.record.is_built_in:
            return self.record.has_schedule
        return self.settings_as(SETTINGS[self.record.algorithm]).has_schedule

    def extend(self, steps: int) -> None:
        """Make the run longer. The caller holds its lock."""
        settings = self.settings.model_copy(update={"steps": steps})
        extensions = (*self.extensions, {"from": self.settings.steps, "to": steps})
        self.set_status(state="new", reason=None)
        self.save_record(settings=settings.decisive(), extensions=extensions)
        self.save_settings(settings)

    @functools.cached_property
    def data_return(self) -> DataReturn | None:
        return self.record.data_return or data_return.recovered(self.record.dataset)

    def method_values(self) -> dict[str, Any]:
        """Runs with equal values differ only in their seed and their task, and so may be pooled."""
        return method_values(self.record, self.settings, bool(self.extensions) and self.has_schedule)

    @property
    def metrics(self) -> RowFile:
        """Holds no clock time, so that equal runs have equal files."""
        return RowFile(self.path / "metrics.jsonl")

    @property
    def phases(self) -> RowFile:
        return RowFile(self.path / "phases.jsonl", required=("phase",))

    @property
    def labels_path(self) -> Path:
        return self.path / "labels.safetensors"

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
        return self.record.is_online or self.settings.from_scratch

    @property
    def guard_path(self) -> Path:
        return self.path / "guard.safetensors"

    @property
    def experience_path(self) -> Path:
        return self.path / "experience"

    def policy_path(self, which: str | int) -> Path:
        """`last`, `best`, or the update that it was kept at."""
        name = f"step-{which:09}" if isinstance(which, int) else which
        return self.path / "policies" / f"{name}.safetensors"

    def kept_policies(self) -> list[int]:
        numbers = (path.stem.removeprefix("step-") for path in (self.path / "policies").glob("step-*.safetensors"))
        return sorted(int(number) for number in numbers if number.isdecimal())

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
        saved = [other for other in ("last", "best") if self.policy_path(other).is_file()]
        saved += map(str, self.kept_policies())
        why = " It was never evaluated in an environment." if name == "best" else ""
        fix = f"Choose from {', '.join(saved)}." if saved else "Run `offline-rl resume` on it."
        raise OfflineRLError(f"{self.path} has no {which} policy.{why} {fix}")

    def checkpoint_path(self, step: int) -> Path:
        return self.path / "checkpoints" / f"step-{step:09}.safetensors"

    def checkpoints(self) -> list[Path]:
        """Oldest first."""
        return _checkpoints_in(self.path)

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
        path = self.path / "status.json"
        status = self.status().model_dump() | changes | {"updated": time.time()}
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


def _checkpoints_in(folder: Path) -> list[Path]:
    return sorted(folder.glob("checkpoints/step-*.safetensors"), key=lambda path: (len(path.name), path.name))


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
        names -= {".lock", "config.yaml", START_NAME, CODE_NAME}
        return all(name.endswith(".partial") for name in names)
    return not names


def short_name(dataset_id: str) -> str:
    return re.sub("[/:]", "-", dataset_id)


def new_run_path(settings: Settings, prefix: str = "") -> Path:
    """Claim a new folder under ./runs."""
    stem = f"{prefix}{settings.algorithm}-{short_name(settings.source)}-seed{settings.seed}"
    if os.path.lexists("runs") and not Path("runs").is_dir():
        raise OfflineRLError("./runs exists and is not a folder. Move it, or pass --out.")
    for number in itertools.count(1):
        path = Path("runs", stem if number == 1 else f"{stem}-{number}")
        with contextlib.suppress(FileExistsError):
            path.mkdir(parents=True)
            break
    return path
