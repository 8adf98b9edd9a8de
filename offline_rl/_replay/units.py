"""The units that networks train in, fitted to a dataset's training rows."""

import dataclasses
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from offline_rl._config.manifest import Manifest, Spread
from offline_rl._config.settings import CriticSettings, Settings
from offline_rl._config.spaces import numeric
from offline_rl._nets.scalers import ActionScaler, ObservationScaler
from offline_rl._replay.columns import Columns

STD_FLOOR = 1e-3
BLOCK_VALUES = 2**21


def automatic_reward_scale(returns: Spread) -> float:
    """1000 over the range of returns. On expert data that range all but vanishes, so their size stands in for it."""
    spread, size = returns.max - returns.min, max(abs(returns.max), abs(returns.min))
    return 1000 / (spread if spread >= size / 10 else size) if size else 1.0


@dataclasses.dataclass
class Units:
    observations: ObservationScaler
    actions: ActionScaler
    reward_scale: float = 1
    reward_shift: float = 0

    @classmethod
    def fitted(cls, settings: Settings, dataset: Manifest, columns: Columns | None, rows: Tensor | None) -> "Units":
        """`rows` None is all of them."""
        units = cls(
            ObservationScaler(numeric(dataset.observations), settings.frame_stack), ActionScaler(dataset.actions[0])
        )
        if isinstance(settings, CriticSettings):
            scale, units.reward_shift = settings.reward_scale, settings.reward_shift
            units.reward_scale = automatic_reward_scale(dataset.returns) if scale == "auto" else scale
        _fit_action_bounds(units.actions, columns)
        if columns and settings.normalize_observations:
            _fit_observations(units.observations, columns, rows)
        return units

    def to(self, device: torch.device) -> None:
        self.observations.to(device)
        self.actions.to(device)

    def rewards(self, raw: Tensor) -> Tensor:
        return raw * self.reward_scale + self.reward_shift


def _fit_observations(scaler: ObservationScaler, columns: Columns, rows: Tensor | None) -> None:
    count = len(columns.reward if rows is None else rows)
    block = max(BLOCK_VALUES // sum(field.flat_size for field in scaler.fields), 1)

    def blocks() -> Iterator[list[Tensor]]:
        for part in (slice(start, start + block) for start in range(0, count, block)):
            yield [column[part if rows is None else rows[part]] for column in columns.observations]

    if scaler.size:
        # Two passes, since a sum of squares loses a small spread around a large mean.
        mean = sum(scaler.flatten(arrays).double().sum(dim=0) for arrays in blocks()) / count
        variance = sum((scaler.flatten(arrays).double() - mean).square().sum(dim=0) for arrays in blocks()) / count
        scaler.mean[:], scaler.std[:] = mean, variance**0.5 + STD_FLOOR
    for number, index in enumerate(scaler.images):
        scaler.brightest[number] = 1
        for arrays in blocks():
            scaler.brightest[number].clamp_(min=int(arrays[index].max()))
            if scaler.brightest[number] == scaler.fields[index].high[0]:
                break


def _fit_action_bounds(scaler: ActionScaler, columns: Columns | None) -> None:
    """The space's bounds; where it has none, the furthest logged action."""
    for bound, declared, furthest in (
        (scaler.low, scaler.field.low, torch.amin),
        (scaler.high, scaler.field.high, torch.amax),
    ):
        bound.copy_(torch.tensor([math.nan if value is None else value for value in declared]))
        if columns and None in declared:
            bound.copy_(torch.where(bound.isnan(), furthest(columns.action.view(-1, len(bound)), dim=0), bound))
