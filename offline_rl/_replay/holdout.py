"""Whole episodes kept out of training. The choice depends on the dataset alone, so that runs can be compared."""

import numpy as np
import torch
from torch import Tensor

from offline_rl._data.store import Store


def split_rows(store: Store, held_out: int) -> tuple[Tensor, Tensor]:
    """The rows to train on, and those of `held_out` episodes."""
    # A hash of the content is as good as a shuffle, and keeps an episode next to its exact copies.
    hashes = store.array("episodes/hash")
    held = np.zeros(len(hashes), dtype=bool)
    held[np.argsort(hashes, kind="stable")[:held_out]] = True
    rows = np.repeat(held, store.array("episodes/length"))
    return torch.from_numpy(np.flatnonzero(~rows)), torch.from_numpy(np.flatnonzero(rows))
