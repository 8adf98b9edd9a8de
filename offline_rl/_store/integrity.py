"""Checking a store's files against their checksums, before they are copied or trained on."""

from collections.abc import Sequence

from offline_rl._core.console import note, progress
from offline_rl._core.errors import OfflineRLError
from offline_rl._core.files import sha256_of
from offline_rl._store.store import CHAIN_STOPS, STEPS, Store, damaged

TRAINING_CHECK_BYTES = 2**29
"""SHA-256 reads this much in a second or two."""

_ALWAYS_CHECKED = {
    CHAIN_STOPS,
    f"{STEPS}/episode",
    *(f"{STEPS}/next/{key}" for key in ("reward", "terminated", "truncated", "done")),
}


def require_whole(store: Store) -> None:
    """Check every byte. A copy gets new checksums, so damage that is copied can never be found again."""
    _require_unchanged(store, list(store.columns))


def require_not_replaced(store: Store) -> None:
    """Files are opened by name as they are read, so a copy could hold parts of two stores."""
    if not store.path.exists() or Store.open(store.path).columns != store.columns:
        raise OfflineRLError(f"{store.manifest.dataset_id} was replaced or removed while it was being read. Try again.")


def check_episode_totals(store: Store) -> None:
    _require_unchanged(store, [name for name in store.columns if name.startswith("episodes/")])


def check_for_training(store: Store) -> None:
    """Check the episodes' bounds, rewards and flags, and then as many other columns as fit, smallest first."""
    checked: list[str] = []
    skipped: list[str] = []
    spent = 0
    for name in sorted(store.columns, key=lambda name: store.columns[name].bytes):
        if name in _ALWAYS_CHECKED or name.startswith("episodes/"):
            checked.append(name)
        elif not name.startswith((f"{STEPS}/info/", f"{STEPS}/next/info/")):  # Training never reads infos.
            spent += store.columns[name].bytes
            (checked if spent <= TRAINING_CHECK_BYTES else skipped).append(name)
    _require_unchanged(store, checked)
    if skipped:
        dataset_id = store.manifest.dataset_id
        note(f"{dataset_id} is too large to check whole at each start. `offline-rl verify {dataset_id}` does that.")


def _require_unchanged(store: Store, names: Sequence[str]) -> None:
    changed, done = [], 0
    with progress("checking", sum(store.columns[name].bytes for name in names), "bytes") as report:
        for name in names:
            if sha256_of(store.file(name)) != store.columns[name].sha256:
                changed.append(name)
            report(done := done + store.columns[name].bytes)
    if changed := changed + store.changed_metadata():
        raise damaged(store.path, f"{', '.join(changed)} changed since it was written")
