"""From a dataset ID to its store: the store itself, then a Minari folder, then the hub."""

import shutil
from pathlib import Path
from typing import Any

from offline_rl._core.console import note, warn
from offline_rl._core.errors import OfflineRLError
from offline_rl._core.paths import bundled, home, minari_home
from offline_rl._schema.dataset_ids import EMBEDDED_ID, checked_id
from offline_rl._schema.manifest import Manifest
from offline_rl._sources import d4rl
from offline_rl._sources.catalogue import nearest, official_ids
from offline_rl._store.source import BadData
from offline_rl._store.staging import clear_abandoned, publish, staging, why_only_copy
from offline_rl._store.store import FETCHED_KINDS, MANIFEST_NAME, Store, store_path, unchecked_manifest


def canonical_id(name: str) -> str:
    """The name itself, unless it is D4RL's and nothing on this machine goes by it."""
    if "/" in checked_id(name) or store_path(name).exists() or (minari_home() / name).is_dir():
        return name
    return d4rl.successor(name)


def has_store(dataset_id: str) -> bool:
    if not store_path(dataset_id).exists():
        clear_abandoned()  # A command may have been killed just as it was replacing the store.
    return store_path(dataset_id).exists()


def is_on_this_machine(dataset_id: str) -> bool:
    return has_store(dataset_id) or (minari_home() / dataset_id / "data").is_dir()


def require_fetchable(dataset_id: str, from_hub: bool) -> None:
    if from_hub and (dataset_id.startswith("builtin/") or "/" not in dataset_id):
        raise OfflineRLError(f"{dataset_id} cannot be on the hub. To convert it again, pass --force instead.")
    if unchecked_manifest(store_path(dataset_id))["source"].get("kind") not in (None, *FETCHED_KINDS):
        raise OfflineRLError(f"{dataset_id} is your own data. Repeat the command that made it, with --force.")


def fetch(
    name: str,
    force: bool = False,
    from_hub: bool = False,
    infos: bool = False,
    drop_invalid: bool = False,
    yes: bool = False,
) -> Store:
    """Open the store, making it first if needed. Finding it takes no network, no lock and no write access."""
    dataset_id = canonical_id(name)
    target = store_path(dataset_id)

    def has_infos() -> bool:
        return bool(unchecked_manifest(target)["source"].get("infos"))

    def is_reusable() -> bool:
        return target.exists() and not (force or from_hub) and (not infos or has_infos())

    if is_reusable():
        return Store.open(target)
    require_fetchable(dataset_id, from_hub)
    with staging(dataset_id) as scratch:
        if is_reusable():  # Another process has just made it.
            return Store.open(target)
        from offline_rl._sources.minari_reader import MinariSource

        folder, origin, fix = _locate(dataset_id, from_hub, scratch / "download")
        try:
            store = publish(dataset_id, MinariSource(folder, origin, infos or has_infos()), scratch, drop_invalid, yes)
        except BadData as fault:
            if not fault.fix:  # After any other failure a download stays, for the next attempt.
                shutil.rmtree(scratch / "download", ignore_errors=True)
            raise OfflineRLError(f"Cannot convert {dataset_id}: {fault}. {fault.fix or fix}") from None
        shutil.rmtree(scratch / "download", ignore_errors=True)
        return store


def _locate(dataset_id: str, from_hub: bool, downloads: Path) -> tuple[Path, dict[str, Any], str]:
    """The dataset's Minari folder, where that came from, and what to do if it cannot be converted."""
    from offline_rl._sources.minari_reader import file_hashes

    if dataset_id.startswith("builtin/"):
        if dataset_id != EMBEDDED_ID:
            raise OfflineRLError(f"There is no embedded dataset {dataset_id}. Did you mean {EMBEDDED_ID!r}?")
        return bundled("datasets") / dataset_id, {"kind": "embedded"}, "Install offline-rl again."
    folder = minari_home() / dataset_id
    if not from_hub and (folder / "data").is_dir():
        note(f"Converting {dataset_id} from {folder}")
        fix = f"Replace or repair {folder}, or download it again with `offline-rl fetch {dataset_id} --from-hub`."
        return folder, {"kind": "minari", "files": file_hashes(folder)}, fix
    if "/" not in dataset_id:
        hint = nearest(dataset_id, d4rl.entries()) or " Check the ID."
        raise OfflineRLError(f"There is no dataset {dataset_id}.{hint}")
    from offline_rl._sources.hub import download

    fix = f"The download is as the hub has it: tell its publisher, then run `offline-rl fetch {dataset_id}`."
    return downloads, download(dataset_id, downloads), fix


def reopen(wanted: Manifest) -> Store:
    """The store that a run recorded, fetched again if it has gone and can be. The caller compares fingerprints."""
    dataset_id = wanted.dataset_id
    if has_store(dataset_id):
        return Store.open(store_path(dataset_id))
    gone = f"The store {dataset_id} was removed, or is not under this OFFLINE_RL_HOME ({home()})"
    kind = wanted.source.get("kind")
    if kind not in FETCHED_KINDS:
        raise OfflineRLError(f"{gone}. It is your own data: repeat the command that made it, or restore its folder.")
    if kind == "minari" and not (minari_home() / dataset_id / "data").is_dir() and dataset_id not in official_ids():
        raise OfflineRLError(
            f"{gone}, and its source is not in {minari_home()}. Put the Minari dataset back there, or, if it is "
            f"on the hub, run `offline-rl fetch {dataset_id}`."
        )
    try:
        return fetch(dataset_id)
    except OfflineRLError as error:
        raise OfflineRLError(f"{gone}, and fetching it again failed. {error}") from None


def warn_if_outdated(store: Store) -> None:
    """Hashes the source only if a file of it was touched after the store was written."""
    dataset_id = store.manifest.dataset_id
    converted = (store.path / MANIFEST_NAME).stat().st_mtime
    touched = any(path.lstat().st_ctime >= converted for path in (minari_home() / dataset_id / "data").rglob("*"))
    fault = touched and store.manifest.source.get("kind") == "minari" and why_only_copy(dataset_id)
    if fault:
        warn(f"{dataset_id}: {fault}. The store keeps the old content; `--force --yes` converts it again.")
