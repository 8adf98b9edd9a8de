"""Rows of raw experience, and the chains that they form. Nothing here reads across the end of a chain."""

import dataclasses
import mmap
import warnings
from typing import cast

import numpy as np
import torch
from torch import Tensor

from offline_rl._config.spaces import numeric
from offline_rl._data.store import CHAIN_STOPS, STEPS, Store, column_names, following_columns

SMALL_BYTES = 2**29


@dataclasses.dataclass
class Columns:
    """Plain tensors: selecting rows from them is three times faster than indexing a TensorDict."""

    observations: list[Tensor]
    following: list[Tensor]
    """For each field, every row's next observation; or, where it is stored `once`, each chain's last."""
    once: list[bool]
    action: Tensor
    reward: Tensor
    terminated: Tensor
    bounds: Tensor
    """Each chain's first row, then the number of rows."""
    maps: list[np.ndarray] = dataclasses.field(default_factory=list)

    @classmethod
    def of(cls, store: Store) -> "Columns":
        fields = numeric(store.manifest.observations)
        names = [f"{STEPS}/{name}" for name in ("action", "next/reward", "next/terminated")]
        # Mapped read-only: a copy-on-write map, which TensorDict makes, counts against the memory limit.
        maps = list(map(store.array, names + column_names(f"{STEPS}/observation", fields) + following_columns(fields)))
        with warnings.catch_warnings(action="ignore"):  # Torch warns that they cannot be written.
            action, reward, terminated, *observations = map(torch.from_numpy, maps)
        before, after = observations[: len(fields)], observations[len(fields) :]
        bounds = torch.from_numpy(np.append(0, store.array(CHAIN_STOPS)))
        once = [field.kind == "image" for field in fields]
        return cls(before, after, once, action, reward.view(-1), terminated.view(-1), bounds, maps)

    @property
    def bytes(self) -> int:
        return sum(array.nbytes for array in self.maps)

    def expect_random_access(self) -> None:
        """Reading ahead of a random row would push a store that is larger than memory out of it."""
        for array in self.maps:
            cast(mmap.mmap, array.base).madvise(mmap.MADV_WILLNEED if self.bytes < SMALL_BYTES else mmap.MADV_RANDOM)

    def move_to(self, device: torch.device) -> None:
        self.observations, self.following = (
            [t.to(device) for t in side] for side in (self.observations, self.following)
        )
        self.action, self.reward = self.action.to(device), self.reward.to(device)
        self.terminated, self.bounds = self.terminated.to(device), self.bounds.to(device)

    def chains(self, rows: Tensor) -> Tensor:
        return torch.searchsorted(self.bounds, rows, right=True) - 1

    def last_rows(self, rows: Tensor) -> Tensor:
        """The last row of each one's chain."""
        return self.bounds[self.chains(rows) + 1] - 1

    def observation(self, rows: Tensor, frames: int) -> list[Tensor]:
        """[B, *shape] for each field, or [B, frames, *shape]. A chain's first frame stands in for those before it."""
        if frames == 1:
            return [column.index_select(0, rows) for column in self.observations]
        return self._history(rows, frames)

    def next_observation(self, rows: Tensor, frames: int) -> list[Tensor]:
        newest, chains = [], self.chains(rows) if any(self.once) else rows
        for column, following, once in zip(self.observations, self.following, self.once, strict=True):
            if once:
                (ends,) = (rows + 1 == self.bounds[chains + 1]).nonzero(as_tuple=True)
                values = column.index_select(0, (rows + 1).clamp(max=len(column) - 1))
                newest.append(values.index_copy_(0, ends, following.index_select(0, chains[ends])))
            else:
                newest.append(following.index_select(0, rows))
        if frames == 1:
            return newest
        older = self._history(rows, frames - 1)
        return [torch.cat([history, frame[:, None]], dim=1) for history, frame in zip(older, newest, strict=True)]

    def _history(self, rows: Tensor, frames: int) -> list[Tensor]:
        index = rows[:, None] + torch.arange(1 - frames, 1, device=rows.device)
        index = index.maximum(self.bounds[self.chains(rows), None]).view(-1)
        return [column.index_select(0, index).unflatten(0, (-1, frames)) for column in self.observations]
