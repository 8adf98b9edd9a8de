"""Rows of raw experience. A chain is a stretch of rows that follow one another, and nothing reads across its end."""

import dataclasses
import mmap
import warnings
from typing import cast

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from offline_rl._schema.spaces import numeric
from offline_rl._store.store import (
    CHAIN_STOPS,
    STEPS,
    Store,
    column_names,
    following_columns,
    info_column,
    measure_path,
    reward_column,
)

SMALL_BYTES = 2**29


@dataclasses.dataclass
class Columns:
    """Plain tensors: selecting rows from them is three times faster than indexing a TensorDict."""

    observations: list[Tensor]
    following: list[Tensor]
    """For each field, every row's next observation; or, where it is `stored_once`, each chain's last observation."""
    stored_once: list[bool]
    actions: list[Tensor]
    reward: Tensor
    terminated: Tensor
    bounds: Tensor
    """Each chain's first row, and then the number of rows."""
    capacity: int | None = None
    """In a ring buffer, row r is kept at position r modulo this."""
    maps: list[np.ndarray] = dataclasses.field(default_factory=list)
    measures: dict[str, Tensor] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, store: Store) -> "Columns":
        fields = numeric(store.manifest.observations)
        maps = []

        def mapped(name: str) -> Tensor:
            # Read-only: a copy-on-write map, which TensorDict makes, counts against the memory limit.
            maps.append(store.array(name))
            with warnings.catch_warnings(action="ignore"):  # Torch warns that it cannot be written.
                return torch.from_numpy(maps[-1])

        return cls(
            observations=list(map(mapped, column_names(f"{STEPS}/observation", fields))),
            following=list(map(mapped, following_columns(fields))),
            stored_once=[field.kind == "image" for field in fields],
            actions=list(map(mapped, column_names(f"{STEPS}/action", store.manifest.actions))),
            reward=mapped(reward_column(store.columns)).view(-1),
            terminated=mapped(f"{STEPS}/next/terminated").view(-1),
            bounds=torch.from_numpy(np.append(0, store.array(CHAIN_STOPS))),
            maps=maps,
            measures={name: mapped(info_column("info", measure_path(name))) for name in store.manifest.measures},
        )

    @property
    def bytes(self) -> int:
        return sum(array.nbytes for array in self.maps)

    def expect_random_access(self) -> None:
        """Reading ahead of a random row would push a store that is larger than memory out of it."""
        for array in self.maps:
            cast(mmap.mmap, array.base).madvise(mmap.MADV_WILLNEED if self.bytes < SMALL_BYTES else mmap.MADV_RANDOM)

    def on(self, device: torch.device) -> "Columns":
        return Columns(**tree_map_only(Tensor, lambda column: column.to(device), vars(self)))

    def take(self, column: Tensor, rows: Tensor) -> Tensor:
        """rows [...] -> [..., *shape]."""
        positions = rows % self.capacity if self.capacity else rows
        if rows.dim() == 1:
            return column.index_select(0, positions)
        return column.index_select(0, positions.reshape(-1)).unflatten(0, rows.shape)

    def chains(self, rows: Tensor) -> Tensor:
        return torch.searchsorted(self.bounds, rows.contiguous(), right=True) - 1

    def first_rows(self, rows: Tensor) -> Tensor:
        """The first row of each one's chain."""
        return self.bounds[self.chains(rows)]

    def last_rows(self, rows: Tensor) -> Tensor:
        """The last row of each one's chain."""
        return self.bounds[self.chains(rows) + 1] - 1

    def observation(self, rows: Tensor, frames: int) -> list[Tensor]:
        """[B, *shape] for each field, or [B, frames, *shape]. A chain's first frame stands in for those before it."""
        if frames == 1:
            return [self.take(column, rows) for column in self.observations]
        return self._history(rows, frames)

    def next_observation(self, rows: Tensor, frames: int) -> list[Tensor]:
        newest = [
            self._next_of(column, following, rows) if once else self.take(following, rows)
            for column, following, once in zip(self.observations, self.following, self.stored_once, strict=True)
        ]
        if frames == 1:
            return newest
        older = self._history(rows, frames - 1)
        return [torch.cat([history, frame[:, None]], dim=1) for history, frame in zip(older, newest, strict=True)]

    def _next_of(self, column: Tensor, last_of_chains: Tensor, rows: Tensor) -> Tensor:
        chains = self.chains(rows)
        ends = rows + 1 == self.bounds[chains + 1]
        values = self.take(column, rows + ~ends)
        if not rows.is_cpu:  # Counting the ends would make the host wait for the device.
            return torch.where(ends.view(-1, *[1] * (column.dim() - 1)), last_of_chains[chains], values)
        (at_ends,) = ends.nonzero(as_tuple=True)
        return values.index_copy_(0, at_ends, last_of_chains.index_select(0, chains[at_ends]))

    def _history(self, rows: Tensor, frames: int) -> list[Tensor]:
        index = rows[:, None] + torch.arange(1 - frames, 1, device=rows.device)
        index = index.maximum(self.first_rows(rows)[:, None])
        return [self.take(column, index) for column in self.observations]
