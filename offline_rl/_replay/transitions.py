"""Batches in training units, drawn from a store's columns."""

import math
import mmap
import warnings
from collections.abc import Iterator
from typing import cast

import torch
from torch import Tensor

from offline_rl._batch import Batch
from offline_rl._config.manifest import Spread
from offline_rl._config.settings import Settings
from offline_rl._config.spaces import numeric
from offline_rl._data.store import STEPS, Store, column_names
from offline_rl._nets.scalers import ActionScaler, ObservationScaler

STD_FLOOR = 1e-3
BLOCK_VALUES = 2**21
SMALL_BYTES = 2**29


def automatic_reward_scale(returns: Spread) -> float:
    """1000 over the range of returns. On expert data that range all but vanishes, so their size stands in for it."""
    spread, size = returns.max - returns.min, max(abs(returns.max), abs(returns.min))
    return 1000 / (spread if spread >= size / 10 else size) if size else 1.0


class Transitions:
    """Holds plain tensors: selecting rows from them is three times faster than indexing a TensorDict."""

    def __init__(self, store: Store, settings: Settings) -> None:
        manifest, observations = store.manifest, numeric(store.manifest.observations)
        names = ["action", "next/reward", "next/terminated"]
        names += column_names("observation", observations) + column_names("next/observation", observations)
        # Mapped read-only: a copy-on-write map, which TensorDict makes, counts against the memory limit.
        self._maps = [store.array(f"{STEPS}/{name}") for name in names]
        with warnings.catch_warnings(action="ignore"):  # Torch warns that they cannot be written.
            self._columns = [torch.from_numpy(array) for array in self._maps]
        self.count, self._fields = manifest.transitions, len(observations)
        self.observation_scaler = ObservationScaler(observations)
        self.action_scaler = ActionScaler(manifest.actions[0])
        scale = settings.reward_scale
        self.reward_scale = automatic_reward_scale(manifest.returns) if scale == "auto" else scale
        self.reward_shift = settings.reward_shift
        self._fit_action_bounds()
        if settings.normalize_observations:
            self._fit_observation_statistics()
        for array in self._maps:
            # Reading ahead of a random row would push a store that is larger than memory out of it.
            cast(mmap.mmap, array.base).madvise(mmap.MADV_WILLNEED if self.bytes < SMALL_BYTES else mmap.MADV_RANDOM)

    @property
    def bytes(self) -> int:
        return sum(column.nbytes for column in self._columns)

    @property
    def device(self) -> torch.device:
        """Where the rows are kept."""
        return self._columns[0].device

    def deliver_to(self, device: torch.device, resident: bool) -> None:
        """Serve batches on the device. With `resident`, keep the rows there too."""
        self.observation_scaler.to(device)
        self.action_scaler.to(device)
        if resident:
            self._columns = [column.to(device) for column in self._columns]

    def sample(self, size: int, generator: torch.Generator) -> Batch:
        """Uniformly, with replacement. The generator is a CPU one, so that the rows are the same on any device."""
        return self.batch(torch.randint(self.count, (size,), generator=generator))

    def batch(self, rows: Tensor) -> Batch:
        rows, device = rows.to(self.device, non_blocking=True), self.action_scaler.low.device
        selected = [column.index_select(0, rows).to(device, non_blocking=True) for column in self._columns]
        action, reward, terminated, *observations = selected
        return Batch(
            observation=self.observation_scaler(observations[: self._fields]),
            action=self.action_scaler.to_unit(action),
            reward=reward.view(-1) * self.reward_scale + self.reward_shift,
            next_observation=self.observation_scaler(observations[self._fields :]),
            continues=(~terminated.view(-1)).float(),
        )

    def _observation_blocks(self) -> Iterator[Tensor]:
        rows = max(BLOCK_VALUES // self.observation_scaler.size, 1)
        for arrays in zip(*(column.split(rows) for column in self._columns[3 : 3 + self._fields]), strict=True):
            yield self.observation_scaler.flatten(arrays).double()

    def _fit_observation_statistics(self) -> None:
        # Two passes, since a sum of squares loses a small spread around a large mean.
        mean = sum(block.sum(dim=0) for block in self._observation_blocks()) / self.count
        variance = sum((block - mean).square().sum(dim=0) for block in self._observation_blocks()) / self.count
        self.observation_scaler.mean[:] = mean
        self.observation_scaler.std[:] = variance**0.5 + STD_FLOOR

    def _fit_action_bounds(self) -> None:
        """The space's bounds; where it has none, the furthest logged action."""
        scaler, actions = self.action_scaler, self._columns[0].view(self.count, -1)
        for bound, declared, furthest in (
            (scaler.low, scaler.field.low, torch.amin),
            (scaler.high, scaler.field.high, torch.amax),
        ):
            bound.copy_(torch.tensor([math.nan if value is None else value for value in declared]))
            if None in declared:
                bound.copy_(torch.where(bound.isnan(), furthest(actions, dim=0), bound))
