"""From a dataset ID to its store: the store itself, then a Minari folder, then the hub."""

import dataclasses
import shutil
from pathlib import Path
from typing import Any

from offline_rl._core.console import note, warn
from offline_rl._core.errors import OfflineRLError
from offline_rl._core.files import sha256_of
from offline_rl._core.paths import bundled, home, minari_home
from offline_rl._schema.dataset_ids import EMBEDDED_ID, checked_id
from offline_rl._schema.manifest import Manifest
from offline_rl._sources import d4rl
from offline_rl._sources.catalogue import nearest, official_ids
from offline_rl._store.source import BadData
from offline_rl._store.staging import clear_abandoned, publish, recorded, staging
from offline_rl._store.store import MANIFEST_NAME, Store, can_be_fetched, store_path


def canonical_id(name: str) -> str:
    """The name itself, unless it is D4RL's and nothing on this machine goes by it."""
    if "/" in checked_id(name) or store_path(name).exists() or (minari_home() / name).is_dir():
        return name
    if not (found := d4rl.successor(name)):
        return name
    warn(found[1])
    return found[0]


def fetch(
    name: str, *, force: bool = False, from_hub: bool = False, infos: bool = False, drop_invalid: bool = False
) -> Store:
    """Open the store, making it first if needed. Finding it takes no network, no lock and no write access.

    `force` converts again. `from_hub` does too, and passes over the Minari folder.
    """
    target = store_path(dataset_id := canonical_id(name))
    if from_hub and (dataset_id.startswith("builtin/") or "/" not in dataset_id):
        raise OfflineRLError(f"{dataset_id} cannot be on the hub. To convert it again, pass --force instead.")

    def reusable() -> Store | None:
        store = Store.open(target) if target.exists() and not (force or from_hub) else None
        return store if store and (store.manifest.source.get("infos") or not infos) else None

    if store := reusable():
        return store
    if can_be_fetched(target) is False:
        raise OfflineRLError(
            f"{dataset_id} is your own data, not fetched. Repeat the command that made it, with --force."
        )
    with staging(dataset_id) as scratch:
        conversion = _Conversion(dataset_id, scratch, infos, drop_invalid)
        if store := reusable():
            return store
        if dataset_id.startswith("builtin/"):
            return conversion.from_package()
        if not from_hub and (minari_home() / dataset_id / "data").is_dir():
            return conversion.from_minari_folder()
        if "/" not in dataset_id:
            raise OfflineRLError(
                f"There is no dataset {dataset_id}.{nearest(name, list(d4rl.entries())) or ' Check the ID.'}"
            )
        return conversion.from_hub()


def reopen(wanted: Manifest) -> Store:
    """The store that a run recorded, fetched again if it has gone and can be. The caller compares fingerprints."""
    dataset_id, kind = wanted.dataset_id, wanted.source.get("kind")
    if not store_path(dataset_id).exists():
        clear_abandoned()  # A command may have been killed just as it was replacing the store.
    if store_path(dataset_id).exists():
        return Store.open(store_path(dataset_id))
    gone = f"The store {dataset_id} was removed, or is not under this OFFLINE_RL_HOME ({home()})"
    in_minari_folder = (minari_home() / dataset_id / "data").is_dir()
    if kind not in ("hub", "minari", "embedded"):
        raise OfflineRLError(f"{gone}. It is your own data: repeat the command that made it, or restore its folder.")
    if kind == "minari" and not in_minari_folder and dataset_id not in official_ids():
        raise OfflineRLError(
            f"{gone}, and its source is not in {minari_home()}. Put the Minari dataset back there, or, if it is "
            f"on the hub, run `offline-rl fetch {dataset_id}`."
        )
    try:
        return fetch(dataset_id)
    except OfflineRLError as error:
        raise OfflineRLError(f"{gone}, and fetching it again failed. {error}") from None


def source_fault(dataset_id: str) -> str | None:
    """Why a store made from Minari's folder could not be made again. None if it could, or came from elsewhere."""
    source, folder = recorded(store_path(dataset_id)).get("source"), minari_home() / dataset_id
    if not isinstance(source, dict) or source.get("kind") != "minari":
        return None
    if not (folder / "data").is_dir():
        return f"its source, {folder}, has gone"
    try:
        files = {path.relative_to(folder).as_posix(): path for path in (folder / "data").rglob("*")}
        unchanged = all(name in files and sha256_of(files[name]) == wanted for name, wanted in source["files"].items())
    except (OSError, KeyError, AttributeError):
        return f"its source, {folder}, cannot be read"
    return None if unchanged else f"its source, {folder}, has changed since it was converted"


def warn_if_outdated(store: Store) -> None:
    """Hashes the source only if a file of it was touched after the store was written."""
    dataset_id, converted = store.manifest.dataset_id, (store.path / MANIFEST_NAME).stat().st_mtime
    touched = any(path.lstat().st_ctime >= converted for path in (minari_home() / dataset_id / "data").rglob("*"))
    if touched and (fault := source_fault(dataset_id)):
        warn(f"{dataset_id}: {fault}. The store keeps the old content; --force converts it again.")


@dataclasses.dataclass
class _Conversion:
    dataset_id: str
    scratch: Path
    infos: bool
    drop_invalid: bool

    def from_package(self) -> Store:
        folder = bundled("datasets") / self.dataset_id
        if not (folder / "data").is_dir():
            raise OfflineRLError(f"There is no embedded dataset {self.dataset_id}. Did you mean {EMBEDDED_ID!r}?")
        return self._convert(folder, {"kind": "embedded"}, "Install offline-rl again.")

    def from_minari_folder(self) -> Store:
        from offline_rl._sources.minari_reader import file_hashes

        folder = minari_home() / self.dataset_id
        note(f"Converting {self.dataset_id} from {folder}")
        fix = f"Replace or repair {folder}, or download it again with `offline-rl fetch {self.dataset_id} --from-hub`."
        return self._convert(folder, {"kind": "minari", "files": file_hashes(folder)}, fix)

    def from_hub(self) -> Store:
        from offline_rl._sources.hub import download

        folder = self.scratch / "download"
        origin = download(self.dataset_id, folder)
        fix = f"The download is as the hub has it: tell its publisher, then run `offline-rl fetch {self.dataset_id}`."
        try:
            store = self._convert(folder, origin, fix)
        except OfflineRLError:
            shutil.rmtree(folder)  # After a full disk or an interrupt it stays, to save downloading it again.
            raise
        shutil.rmtree(folder)
        return store

    def _convert(self, folder: Path, origin: dict[str, Any], fix: str) -> Store:
        from offline_rl._sources.minari_reader import MinariSource

        try:
            return publish(self.dataset_id, MinariSource(folder, origin, self.infos), self.scratch, self.drop_invalid)
        except BadData as fault:
            raise OfflineRLError(f"Cannot convert {self.dataset_id}: {fault}. {fault.fix or fix}") from None
