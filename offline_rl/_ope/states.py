"""Observations as a model predicts them: one row of raw numbers, some continuous and some with a few levels."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from offline_rl._ope.log import Log
from offline_rl._train.monitor import evenly

MOST_ROWS = 500_000
# A number that takes no more values than this is a mode or a flag. A bell curve could never make it switch.
MOST_LEVELS = 12
MOST_OUTPUTS = 8192


def why_no_model(log: Log) -> str | None:
    if log.spaces.images:
        return "the model of the dynamics cannot predict images"
    fields = log.scalers.observations.fields
    levels = max([MOST_LEVELS, *(len(values) for field in fields for values in field.categories)])
    if sum(field.size for field in fields) * levels > MOST_OUTPUTS * MOST_LEVELS or levels > MOST_OUTPUTS:
        return "the observation is too large for a model of the dynamics"
    return None


class States:
    def __init__(self, log: Log) -> None:
        self.log, self.fields, self.frames = log, log.scalers.observations.fields, log.scalers.observations.frames
        self.scaler = log.scalers.on(log.device).observations
        rows = log.rows[evenly(len(log.rows), MOST_ROWS)]
        before, after = self.at(rows)[:, -1], self.after(rows)
        seen = torch.cat([before, after])
        declared = [bool(field.categories) for field in self.fields for _ in range(field.size)]
        values = [column.unique() for column in seen.T]
        few = [
            known or len(one) <= min(MOST_LEVELS, max(len(rows) // 10, 2))
            for known, one in zip(declared, values, strict=True)
        ]
        leveled = torch.tensor(few, device=log.device)
        self.leveled, self.continuous = leveled.nonzero()[:, 0], (~leveled).nonzero()[:, 0]
        self.levels = seen.new_full((len(self.leveled), max([1, *(len(values[n]) for n in self.leveled)])), math.inf)
        """[leveled, most levels], in rising order and padded with infinity."""
        for levels, index in zip(self.levels, self.leveled, strict=True):
            levels[: len(values[index])] = values[index]
        self.low, self.high = seen[:, self.continuous].amin(dim=0), seen[:, self.continuous].amax(dim=0)
        change = (after - before)[:, self.continuous]
        self.change_mean = change.mean(dim=0)
        self.change_std = (
            (change - self.change_mean).square().mean(dim=0).sqrt() + 1e-6 * (self.high - self.low) + 1e-30
        )

    def at(self, rows: Tensor) -> Tensor:
        """[B, frames, D], the oldest frame first."""
        return self._joined(self.log.columns.observation(rows, self.frames)).view(len(rows), self.frames, -1)

    def after(self, rows: Tensor) -> Tensor:
        """[B, D]."""
        return self._joined(self.log.columns.next_observation(rows, 1))

    def _joined(self, arrays: Sequence[Tensor]) -> Tensor:
        parts = [array.reshape(-1, field.size) for array, field in zip(arrays, self.fields, strict=True)]
        return torch.cat([part.to(torch.get_default_dtype()) for part in parts], dim=1).to(self.log.device)

    def arrays(self, states: Tensor) -> list[Tensor]:
        """[..., D] -> [..., *shape] for each field, as a policy takes them."""
        arrays = []
        for part, field in zip(states.split([field.size for field in self.fields], dim=-1), self.fields, strict=True):
            array = part.reshape(*states.shape[:-1], *field.shape)
            arrays.append(array if field.dtype == "float32" else array.round().to(getattr(torch, field.dtype)))
        return arrays

    def normalised(self, states: Tensor) -> Tensor:
        """[B, D] or [B, frames, D] -> [B, S], as networks take them."""
        return ((self.scaler.flatten(self.arrays(states)) - self.scaler.mean) / self.scaler.std).view(len(states), -1)

    def change(self, before: Tensor, after: Tensor) -> Tensor:
        """Of the continuous numbers, standardised."""
        return ((after - before)[:, self.continuous] - self.change_mean) / self.change_std

    def level_of(self, states: Tensor) -> Tensor:
        """[B, D] -> [B, leveled]."""
        return (states[:, self.leveled, None] - self.levels).abs().argmin(dim=-1)

    def moved(self, before: Tensor, change: Tensor, level: Tensor) -> tuple[Tensor, Tensor]:
        """The next states, held within the logged range; and how far outside it each would lie, as a share of it."""
        numbers = before[:, self.continuous] + self.change_mean + change * self.change_std
        after, held = torch.empty_like(before), numbers.clamp(self.low, self.high)
        after[:, self.continuous] = held
        after[:, self.leveled] = self.levels.T.gather(0, level)
        excess = (numbers - held).abs() / (self.high - self.low)
        return after, torch.cat([excess, excess.new_zeros(len(excess), 1)], dim=1).amax(dim=1)
