"""How a store appears: built aside, under a lock, then renamed into place."""

import contextlib
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock, Timeout

from offline_rl._core.console import note, warn
from offline_rl._core.errors import OfflineRLError, disk_fix
from offline_rl._core.files import read_json, sync_folder
from offline_rl._core.locks import file_lock, idle_seconds
from offline_rl._core.paths import home
from offline_rl._core.signals import unwinding_on_termination
from offline_rl._schema.dataset_ids import folder_name, id_of_folder, is_id, require_own_name
from offline_rl._store.source import BadData, Source
from offline_rl._store.store import MANIFEST_NAME, Store, store_path
from offline_rl._store.writer import write_store

KEPT_DOWNLOAD_SECONDS = 7 * 24 * 3600


@contextlib.contextmanager
def staging(dataset_id: str, action: Literal["store", "remove"] = "store") -> Iterator[Path]:
    """Hold the dataset's lock, and yield a scratch folder on the stores' file system."""
    scratch = _scratch_of(dataset_id)
    try:
        scratch.parent.mkdir(parents=True, exist_ok=True)
        store_path(dataset_id).parent.mkdir(exist_ok=True)
        lock = _lock_of(dataset_id)
        clear_abandoned()
        try:
            lock.acquire(timeout=1)
        except Timeout:
            note(f"Waiting for another process that is working on {dataset_id}.")
            lock.acquire()
        with unwinding_on_termination():
            try:
                _recover(dataset_id)
                scratch.mkdir(exist_ok=True)
                yield scratch
            finally:
                try:
                    _recover(dataset_id)
                finally:
                    lock.release()
    except OSError as error:
        if isinstance(error.filename, str) and not _touches_home(Path(error.filename)):
            raise  # It is about the source, and another home would not help.
        otherwise = ", or set OFFLINE_RL_HOME to another" if action == "store" else ""
        raise OfflineRLError(
            f"Cannot {action} {dataset_id} under {home()}: {error.strerror or error}"
            f"{f' ({error.filename})' if error.filename else ''}. {disk_fix(error)}{otherwise}."
        ) from None


def clear_abandoned() -> None:
    """Clear up after killed commands, whichever datasets they were working on."""
    for folder in home().glob("staging/*"):
        if is_id(dataset_id := id_of_folder(folder.name)):
            # Timeout is an OSError: the folder is in use. So is a home that we may only read.
            with contextlib.suppress(OSError, OfflineRLError), _lock_of(dataset_id).acquire(timeout=0):
                _recover(dataset_id)


def create(
    dataset_id: str, source: Callable[[Path], Source], action: str, *, force: bool, drop_invalid: bool = False
) -> Store:
    """A store of the user's own. `source` is given a scratch folder, and `action` words any refusal."""
    require_own_name(dataset_id)
    with staging(dataset_id) as scratch:
        if store_path(dataset_id).exists() and not force:
            raise OfflineRLError(f"There is already a store {dataset_id}. Choose another name, or add --force.")
        try:
            (scratch / "work").mkdir()
            return publish(dataset_id, source(scratch / "work"), scratch, drop_invalid)
        except BadData as fault:
            raise OfflineRLError(f"Cannot {action}: {fault}. {fault.fix or 'Mend or replace the data.'}") from None


def publish(dataset_id: str, source: Source, scratch: Path, drop_invalid: bool) -> Store:
    """Convert the source, and put it in place of any older store. Open readers keep the old files."""
    target = store_path(dataset_id)
    write_store(scratch / "new", dataset_id, source, drop_invalid)
    before = recorded(target)
    if target.exists() or target.is_symlink():
        target.rename(scratch / "old")
    (scratch / "new").rename(target)
    sync_folder(target.parent)
    store = Store.open(target)
    for line in store.manifest.notes + store.manifest.faults:
        warn(f"{dataset_id}: {line}.")
    _warn_of_changes(before, recorded(target))
    return store


def recorded(path: Path) -> dict[str, Any]:
    """What a store's manifest says, even if the store is damaged; empty if it cannot be read."""
    try:
        return read_json(path / MANIFEST_NAME, "")
    except OfflineRLError:
        return {}


def _warn_of_changes(before: dict[str, Any], after: dict[str, Any]) -> None:
    dataset_id, old, new = after["dataset_id"], str(before.get("fingerprint", "")), after["fingerprint"]
    if old and old != new:
        warn(
            f"The content of {dataset_id} changed: its fingerprint was {old[:12]} and is now {new[:12]}. Runs that "
            "trained on the old content cannot be resumed on the new, and their results are not comparable."
        )
    # The fingerprint leaves these out.
    facts = {"environment": "environment", "eval_environment": "environment", "reference": "reference scores"}
    if changed := {words for key, words in facts.items() if old and before.get(key) != after[key]}:
        warn(f"The {' and '.join(sorted(changed))} of {dataset_id} changed, so new runs are scored differently.")


def _scratch_of(dataset_id: str) -> Path:
    return home() / "staging" / folder_name(dataset_id)


def _lock_of(dataset_id: str) -> FileLock:
    return file_lock(home() / "locks" / f"{folder_name(dataset_id)}.lock")


def _touches_home(path: Path) -> bool:
    return path.is_relative_to(home()) or home().is_relative_to(path)


def _recover(dataset_id: str) -> None:
    """Clear away an unfinished conversion, and put back a store that was about to be replaced."""
    scratch = _scratch_of(dataset_id)
    if (scratch / "old").exists() and not store_path(dataset_id).exists():
        (scratch / "old").rename(store_path(dataset_id))
    # A partial download stays for a while, so that the next fetch can go on from it.
    expired = (scratch / "download").exists() and idle_seconds(scratch / "download") > KEPT_DOWNLOAD_SECONDS
    for path in (scratch / name for name in ("new", "old", "work", *(["download"] if expired else []))):
        if path.is_symlink():  # A store that the user moved to another disk. The next one must not be written into it.
            path.unlink()
        shutil.rmtree(path, ignore_errors=True)
    with contextlib.suppress(OSError):
        scratch.rmdir()
