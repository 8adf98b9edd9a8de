"""How a store appears: built aside, under a lock, then renamed into place if that loses nothing."""

import contextlib
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock, Timeout

from offline_rl._core.console import note, warn
from offline_rl._core.errors import OfflineRLError, disk_fix
from offline_rl._core.files import sha256_of, sync_folder
from offline_rl._core.locks import file_lock, idle_seconds
from offline_rl._core.paths import home, minari_home
from offline_rl._core.signals import unwinding_on_termination
from offline_rl._schema.dataset_ids import folder_name, id_of_folder, is_id, require_own_name
from offline_rl._store.source import BadData, Source
from offline_rl._store.store import Store, store_path, unchecked_manifest
from offline_rl._store.writer import write_store

KEPT_DOWNLOAD_SECONDS = 7 * 24 * 3600


def create(
    dataset_id: str,
    source: Callable[[Path], Source],
    action: str,
    *,
    force: bool,
    drop_invalid: bool = False,
    yes: bool = True,
) -> Store:
    """A store of the user's own. `source` is given a scratch folder, and `action` words any refusal."""
    require_free_name(dataset_id, force)
    with staging(dataset_id) as scratch:
        require_free_name(dataset_id, force)
        try:
            (scratch / "work").mkdir()
            return publish(dataset_id, source(scratch / "work"), scratch, drop_invalid, yes)
        except BadData as fault:
            raise OfflineRLError(f"Cannot {action}: {fault}. {fault.fix or 'Mend or replace the data.'}") from None


def require_free_name(dataset_id: str, force: bool) -> None:
    require_own_name(dataset_id)
    if store_path(dataset_id).exists() and not force:
        raise OfflineRLError(f"There is already a store {dataset_id}. Choose another name, or add --force.")


def publish(dataset_id: str, source: Source, scratch: Path, drop_invalid: bool, yes: bool) -> Store:
    """Convert the source, and put it in place of any older store. Open readers keep the old files.

    Without `yes`, a store that may be the only copy of its data gives way only to one that holds that data too.
    """
    target = store_path(dataset_id)
    old = unchecked_manifest(target)
    risk = None if yes or not old["source"] else why_only_copy(dataset_id)
    refusal = OfflineRLError(f"{dataset_id} may be the only copy of its data: {risk}. Add --yes to replace it.")
    origin = source.description.source
    if risk and origin.get("kind") == "collect" and origin != old["source"]:
        raise refusal  # Now, and not after a long recording.
    write_store(scratch / "new", dataset_id, source, drop_invalid)
    if risk and not _holds(unchecked_manifest(scratch / "new"), old):
        raise refusal
    if target.exists() or target.is_symlink():
        target.rename(scratch / "old")
    (scratch / "new").rename(target)
    sync_folder(target.parent)
    store = Store.open(target)
    for line in store.manifest.notes + store.manifest.faults:
        warn(f"{dataset_id}: {line}.")
    if old.get("fingerprint"):
        _warn_of_changes(old, unchecked_manifest(target))
    return store


def why_only_copy(dataset_id: str) -> str | None:
    """Why a store could not be made again from where it came; None if it could."""
    source = unchecked_manifest(store_path(dataset_id))["source"]
    if source.get("kind") in ("hub", "embedded") or source.get("policy") == "random":
        return None
    if source.get("kind") == "minari":
        return _minari_source_fault(minari_home() / dataset_id, source.get("files", {}))
    if source.get("kind") != "mix":
        return "it is your own, and what it was made from may have gone"
    for part in source.get("parts", ()):
        current = unchecked_manifest(store_path(part["dataset_id"])).get("fingerprint")
        if current != part["fingerprint"] or part["dataset_id"] == dataset_id:
            return f"its source, {part['dataset_id']}, has gone or changed"
    return None


def _minari_source_fault(folder: Path, hashes: dict[str, str]) -> str | None:
    if not (folder / "data").is_dir():
        return f"its source, {folder}, has gone"
    with contextlib.suppress(OSError):
        files = {path.relative_to(folder).as_posix(): path for path in (folder / "data").rglob("*")}
        if all(name in files and sha256_of(files[name]) == sha256 for name, sha256 in hashes.items()):
            return None
    return f"its source, {folder}, has changed since it was converted"


def _holds(new: dict[str, Any], old: dict[str, Any]) -> bool:
    """Whether the new store has the old one's content, or was made from all the files that the old one was."""
    old_files = set(old["source"].get("files", {}).values())
    if old_files and old_files <= set(new["source"].get("files", {}).values()):
        return True
    has_every_column = new["columns"].keys() >= set(old.get("columns", ()))  # The fingerprint leaves out infos.
    return has_every_column and new["fingerprint"] == old.get("fingerprint")


def _warn_of_changes(old: dict[str, Any], new: dict[str, Any]) -> None:
    dataset_id = new["dataset_id"]
    if old["fingerprint"] != new["fingerprint"]:
        warn(
            f"The content of {dataset_id} changed: its fingerprint was {old['fingerprint'][:12]} and is now "
            f"{new['fingerprint'][:12]}. Runs that trained on the old content cannot be resumed on the new, and their "
            "results are not comparable."
        )
    # The fingerprint leaves these out.
    facts = {"environment": "environment", "eval_environment": "environment", "reference": "reference scores"}
    changed = {words for key, words in facts.items() if old.get(key) != new[key]}
    if changed:
        warn(f"The {' and '.join(sorted(changed))} of {dataset_id} changed, so new runs are scored differently.")


@contextlib.contextmanager
def staging(dataset_id: str, action: Literal["store", "remove"] = "store") -> Iterator[Path]:
    """Hold the dataset's lock, and yield a scratch folder on the stores' file system."""
    scratch = _scratch_of(dataset_id)
    try:
        store_path(dataset_id).parent.mkdir(parents=True, exist_ok=True)
        lock = _lock_of(dataset_id)
        clear_abandoned()
        try:
            held = lock.acquire(timeout=1)
        except Timeout:
            note(f"Waiting for another process that is working on {dataset_id}.")
            held = lock.acquire()
        with held, unwinding_on_termination():
            try:
                _recover(dataset_id)
                scratch.mkdir(parents=True, exist_ok=True)
                yield scratch
            finally:
                _recover(dataset_id)
    except OSError as error:
        path = Path(error.filename) if isinstance(error.filename, str) else home()
        if not (path.is_relative_to(home()) or home().is_relative_to(path)):
            raise  # It is about the source, and another home would not help.
        where = f" ({error.filename})" if error.filename else ""
        otherwise = ", or set OFFLINE_RL_HOME to another" if action == "store" else ""
        raise OfflineRLError(
            f"Cannot {action} {dataset_id} under {home()}: {error.strerror or error}{where}. "
            f"{disk_fix(error)}{otherwise}."
        ) from None


def clear_abandoned() -> None:
    """Clear up after killed commands, whichever datasets they were working on."""
    for dataset_id in filter(is_id, [id_of_folder(folder.name) for folder in home().glob("staging/*")]):
        # Timeout is an OSError: the folder is in use. So is a home that we may only read.
        with contextlib.suppress(OSError, OfflineRLError), _lock_of(dataset_id).acquire(timeout=0):
            _recover(dataset_id)


def _scratch_of(dataset_id: str) -> Path:
    return home() / "staging" / folder_name(dataset_id)


def _lock_of(dataset_id: str) -> FileLock:
    return file_lock(home() / "locks" / f"{folder_name(dataset_id)}.lock")


def _recover(dataset_id: str) -> None:
    """Clear away an unfinished conversion, and put back a store that was about to be replaced."""
    scratch = _scratch_of(dataset_id)
    if (scratch / "old").exists() and not store_path(dataset_id).exists():
        (scratch / "old").rename(store_path(dataset_id))
    leftovers = [scratch / "new", scratch / "old", scratch / "work"]
    # A partial download stays for a while, so that the next fetch can go on from it.
    if (scratch / "download").exists() and idle_seconds(scratch / "download") > KEPT_DOWNLOAD_SECONDS:
        leftovers.append(scratch / "download")
    for path in leftovers:
        if path.is_symlink():  # A store that the user moved to another disk. The next one must not be written into it.
            path.unlink()
        shutil.rmtree(path, ignore_errors=True)
    with contextlib.suppress(OSError):
        scratch.rmdir()
