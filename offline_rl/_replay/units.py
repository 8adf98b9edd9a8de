"""The units that networks train in, fitted to a dataset's training rows."""

import copy
import dataclasses
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from offline_rl._policy.scalers import ActionScaler, ObservationScaler, spaces_of
from offline_rl._replay.columns import Columns
from offline_rl._schema.manifest import Manifest, Spread
from offline_rl._schema.spaces import choices_of, numeric
from offline_rl._settings.schema import Settings
from offline_rl.nets.spaces import Spaces

STD_FLOOR = 1e-3
BLOCK_VALUES = 2**21


def automatic_reward_scale(returns: Spread) -> float:
    """1000 over the range of returns. On expert data that range all but vanishes, so their size stands in for it."""
    span, size = returns.max - returns.min, max(abs(returns.max), abs(returns.min))
    return 1000 / (span if span >= size / 10 else size) if size else 1.0


def reward_scale_of(settings: Settings, dataset: Manifest) -> float:
    scale = getattr(settings, "reward_scale", 1)
    return automatic_reward_scale(dataset.returns) if scale == "auto" else float(scale)


@dataclasses.dataclass
class Scalers:
    observations: ObservationScaler
    actions: ActionScaler

    @classmethod
    def unfitted(cls, dataset: Manifest, frames: int) -> "Scalers":
        return cls(ObservationScaler(numeric(dataset.observations), frames), ActionScaler(dataset.actions))

    @classmethod
    def fitted(
        cls, dataset: Manifest, columns: Columns | None, rows: Tensor | None, frames: int = 1, normalise: bool = True
    ) -> "Scalers":
        """`rows` None is all of them."""
        scalers = cls.unfitted(dataset, frames)
        if scalers.actions.continuous_size:
            _fit_action_bounds(scalers.actions, columns)
        if columns and normalise:
            _fit_observations(scalers.observations, columns, rows)
        return scalers

    @property
    def spaces(self) -> Spaces:
        return spaces_of(self.observations, self.actions)

    def on(self, device: torch.device) -> "Scalers":
        return Scalers(copy.deepcopy(self.observations).to(device), copy.deepcopy(self.actions).to(device))


def _fit_observations(scaler: ObservationScaler, columns: Columns, rows: Tensor | None) -> None:
    count = len(columns.reward if rows is None else rows)
    block = max(BLOCK_VALUES // sum(field.flat_size for field in scaler.fields), 1)

    def blocks() -> Iterator[list[Tensor]]:
        for part in (slice(start, start + block) for start in range(0, count, block)):
            yield [column[part if rows is None else rows[part]] for column in columns.observations]

    if scaler.size:
        # Two passes, since a sum of squares loses a small variance around a large mean.
        mean = sum(scaler.flatten(arrays).double().sum(dim=0) for arrays in blocks()) / count
        variance = sum((scaler.flatten(arrays).double() - mean).square().sum(dim=0) for arrays in blocks()) / count
        scaler.mean[:], scaler.std[:] = mean, variance**0.5 + STD_FLOOR
        if scaler.mask:  # Networks read the flags for legal actions back from the observation.
            scaler.mean[scaler.mask], scaler.std[scaler.mask] = 0, 1
    for number, index in enumerate(scaler.images):
        scaler.brightest[number] = 1
        for arrays in blocks():
            scaler.brightest[number].clamp_(min=int(arrays[index].max()))
            if scaler.brightest[number] == scaler.fields[index].high[0]:
                break


def _fit_action_bounds(scaler: ActionScaler, columns: Columns | None) -> None:
    """The space's bounds; where it has none, the furthest logged action."""
    fields = [field for field in scaler.fields if not choices_of(field)]
    for bound, side, furthest in ((scaler.low, "low", torch.amin), (scaler.high, "high", torch.amax)):
        declared = [value for field in fields for value in getattr(field, side)]
        bound.copy_(torch.tensor([math.nan if value is None else value for value in declared]))
        if columns and None in declared:
            bound.copy_(torch.where(bound.isnan(), furthest(scaler.continuous(columns.actions), dim=0), bound))
