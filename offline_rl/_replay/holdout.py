"""Which whole episodes a run trains on. The choice depends on the dataset alone, so that runs can be compared."""

import numpy as np

from offline_rl._store.store import Store


def held_out_mask(store: Store, count: int, among: np.ndarray | None = None) -> np.ndarray:
    """For each episode, whether it is among the `count` that are kept out of training."""
    # A hash of the content is as good as a shuffle, and keeps an episode next to its exact copies.
    hashes = store.array("episodes/hash")
    held = np.zeros(len(hashes), dtype=bool)
    order = np.argsort(hashes, kind="stable")
    held[(order if among is None else order[among[order]])[:count]] = True
    return held


def best_mask(store: Store, among: np.ndarray, fraction: float) -> np.ndarray:
    """The fewest episodes with the highest returns that hold this share of the rows. Ties go by the hash."""
    (episodes,) = among.nonzero()
    hashes, returns, lengths = (store.array(f"episodes/{name}")[episodes] for name in ("hash", "return", "length"))
    order = np.lexsort((hashes, -returns))
    rows = lengths[order].cumsum()
    best = np.zeros_like(among)
    best[episodes[order[: rows.searchsorted(fraction * rows[-1]) + 1]]] = True
    return best


def rows_of(store: Store, episodes: np.ndarray) -> np.ndarray:
    return np.flatnonzero(np.repeat(episodes, store.array("episodes/length")))
