"""Checking a store's files against their checksums, before they are copied or trained on."""

from collections.abc import Iterable

from offline_rl._core.console import note, progress
from offline_rl._core.files import sha256_of
from offline_rl._store.store import CHAIN_STOPS, INFOS, STEPS, Store, damaged

TRAINING_CHECK_BYTES = 2**29
"""SHA-256 reads this much in a second or two."""

_ALWAYS_CHECKED = {CHAIN_STOPS, f"{STEPS}/episode"}
_ALWAYS_CHECKED |= {f"{STEPS}/next/{key}" for key in ("reward", "exact_reward", "terminated", "truncated", "done")}


def require_whole(store: Store) -> None:
    """Check every byte. A copy gets new checksums, so damage that is copied can never be found again."""
    require_unchanged(store, store.columns)
    for name, sha256 in store.files.items():
        if not (store.path / name).is_file() or sha256_of(store.path / name) != sha256:
            raise damaged(store.path, f"{name} changed since it was written")


def check_for_training(store: Store) -> None:
    """Check the episodes' bounds, rewards and flags, and then as many other columns as fit, smallest first."""
    names = []
    spent = 0
    for name in sorted(store.columns, key=lambda name: store.columns[name].bytes):
        if name in _ALWAYS_CHECKED or name.startswith("episodes/"):
            names.append(name)
        elif not name.startswith(INFOS):  # Training never reads these.
            spent += store.columns[name].bytes
            if spent <= TRAINING_CHECK_BYTES:
                names.append(name)
    require_unchanged(store, names)
    if spent > TRAINING_CHECK_BYTES:
        dataset_id = store.manifest.dataset_id
        note(f"{dataset_id} is too large to check whole at each start. `offline-rl verify {dataset_id}` does that.")


def require_unchanged(store: Store, names: Iterable[str]) -> None:
    columns = {name: store.columns[name] for name in names}
    done = 0
    with progress("checking", sum(column.bytes for column in columns.values()), "bytes") as report:
        for name, column in columns.items():
            if sha256_of(store.file(name)) != column.sha256:
                raise damaged(store.path, f"{name} changed since it was written")
            done += column.bytes
            report(done)
