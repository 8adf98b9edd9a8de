"""Listing, verifying and removing stores."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from offline_rl._core.console import note
from offline_rl._core.errors import OfflineRLError
from offline_rl._core.files import read_json
from offline_rl._core.paths import bundled, minari_home
from offline_rl._schema.dataset_ids import EMBEDDED_ID
from offline_rl._sources.catalogue import minari_ids, nearest, stored_ids
from offline_rl._sources.fetch import canonical_id, fetch, source_fault
from offline_rl._store.integrity import require_whole
from offline_rl._store.staging import clear_abandoned, staging
from offline_rl._store.store import Store, can_be_fetched, store_path


def list_local() -> list[dict[str, Any]]:
    """The stores, then what could become one without a network."""
    clear_abandoned()
    found = {}
    for dataset_id in stored_ids():
        found[dataset_id] = _listing(dataset_id, "store", store_path(dataset_id))
        try:
            manifest = Store.open(store_path(dataset_id)).manifest
            found[dataset_id] |= {"episodes": manifest.episodes, "transitions": manifest.transitions}
        except OfflineRLError:
            found[dataset_id]["where"] = "store, unreadable"
    others = [
        (EMBEDDED_ID, "embedded", bundled("datasets")),
        *((i, "Minari folder", minari_home()) for i in minari_ids()),
    ]
    for dataset_id, where, root in others:
        if dataset_id not in found:
            found[dataset_id] = _listing(dataset_id, where, root / dataset_id) | _claimed_totals(root / dataset_id)
    return list(found.values())


def _listing(dataset_id: str, where: str, folder: Path) -> dict[str, Any]:
    size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    return {"dataset_id": dataset_id, "where": where, "bytes": size, "episodes": None, "transitions": None}


def _claimed_totals(folder: Path) -> dict[str, int]:
    try:
        metadata = read_json(folder / "data" / "metadata.json", "")
        return {"episodes": int(metadata["total_episodes"]), "transitions": int(metadata["total_steps"])}
    except (OfflineRLError, KeyError, ValueError, TypeError, OverflowError):
        return {}


def open_local(name: str) -> Store:
    """Like `fetch`, but looking at a dataset never starts a download."""
    dataset_id = canonical_id(name)
    if not (store_path(dataset_id).exists() or dataset_id == EMBEDDED_ID or (minari_home() / dataset_id).is_dir()):
        raise _not_here(dataset_id)
    return fetch(dataset_id)


def verify(name: str) -> Store:
    if not store_path(dataset_id := canonical_id(name)).exists():
        raise _not_here(dataset_id)
    store = Store.open(store_path(dataset_id))
    require_whole(store)
    return store


def remove(dataset_ids: Sequence[str], confirmed: bool) -> dict[str, int]:
    """Returns the bytes freed for each. If any is refused, none is removed. Readers keep what they have open."""
    clear_abandoned()
    for dataset_id in dataset_ids:
        if not (path := store_path(dataset_id)).exists():
            raise OfflineRLError(f"There is no store {dataset_id}.{nearest(dataset_id)} `offline-rl list` shows them.")
        if confirmed:
            continue
        fault = source_fault(dataset_id)
        if fault or not can_be_fetched(path):
            why = f": {fault}" if fault else ""
            raise OfflineRLError(f"{dataset_id} may be the only copy of its data{why}. Add --yes to remove it.")
    return {dataset_id: _remove(dataset_id) for dataset_id in dict.fromkeys(dataset_ids)}


def _remove(dataset_id: str) -> int:
    path = store_path(dataset_id)
    with staging(dataset_id, "remove") as scratch:
        if linked := path.is_symlink():
            note(f"{path} is a link. Only the link is removed; the data stays in {path.resolve()}.")
        size = 0 if linked else _listing(dataset_id, "store", path)["bytes"]
        path.rename(scratch / "new")  # Staging clears that away, now or after a crash.
    return size


def _not_here(dataset_id: str) -> OfflineRLError:
    return OfflineRLError(
        f"There is no store {dataset_id}.{nearest(dataset_id)} To download it: `offline-rl fetch {dataset_id}`."
    )
