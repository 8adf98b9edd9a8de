"""From a dataset ID to its store: the store itself, then a Minari folder, then the hub."""

import shutil
from pathlib import Path
from typing import Any

from offline_rl._config.dataset_ids import EMBEDDED_ID, checked_id
from offline_rl._config.errors import OfflineRLError
from offline_rl._config.files import sha256_of
from offline_rl._config.messages import note
from offline_rl._config.paths import bundled, minari_home
from offline_rl._data.episodes import BadData
from offline_rl._data.staging import publish, staging
from offline_rl._data.store import Store, store_path


def fetch(dataset_id: str, *, force: bool = False, from_hub: bool = False) -> Store:
    """Open the store, making it first if needed. Finding it takes no network, no lock and no write access.

    `force` converts again. `from_hub` does too, and passes over the Minari folder.
    """
    target = store_path(checked_id(dataset_id))
    reuse = not (force or from_hub)
    if reuse and target.exists():
        return Store.open(target)
    with staging(dataset_id) as scratch:
        if reuse and target.exists():
            return Store.open(target)
        if dataset_id.startswith("builtin/"):
            return _from_package(dataset_id, scratch)
        if not from_hub and (minari_home() / dataset_id / "data").is_dir():
            return _from_minari_folder(dataset_id, scratch)
        return _from_hub(dataset_id, scratch)


def _from_package(dataset_id: str, scratch: Path) -> Store:
    folder = bundled("datasets") / dataset_id
    if not (folder / "data").is_dir():
        raise OfflineRLError(f"There is no embedded dataset {dataset_id}. Did you mean {EMBEDDED_ID!r}?")
    return _convert(dataset_id, folder, {"kind": "embedded"}, scratch, "Install offline-rl again.")


def _from_minari_folder(dataset_id: str, scratch: Path) -> Store:
    folder = minari_home() / dataset_id
    note(f"Converting {dataset_id} from {folder}")
    files = sorted(path for path in (folder / "data").rglob("*") if path.is_file())
    origin = {"kind": "minari", "files": {path.relative_to(folder).as_posix(): sha256_of(path) for path in files}}
    fix = f"Replace or repair {folder}, or download it again with `offline-rl fetch {dataset_id} --from-hub`."
    return _convert(dataset_id, folder, origin, scratch, fix)


def _from_hub(dataset_id: str, scratch: Path) -> Store:
    from offline_rl._data.hub import download

    folder = scratch / "download"
    origin = download(dataset_id, folder)
    fix = (
        f"The download matches the hub's checksums: tell its publisher, then run `offline-rl fetch {dataset_id}` again."
    )
    try:
        store = _convert(dataset_id, folder, origin, scratch, fix)
    except OfflineRLError:
        shutil.rmtree(folder)  # After a full disk or an interrupt it stays, to save downloading it again.
        raise
    shutil.rmtree(folder)
    return store


def _convert(dataset_id: str, folder: Path, origin: dict[str, Any], scratch: Path, fix: str) -> Store:
    from offline_rl._data.minari_source import MinariSource

    try:
        return publish(dataset_id, MinariSource(folder, origin), scratch)
    except BadData as fault:
        raise OfflineRLError(f"Cannot convert {dataset_id}: {fault}. {fix}") from None
