"""Observations as a model of the dynamics holds them, and the inputs that it makes of the present and the past.

A state is one row of D raw numbers, of which C are continuous and the others have a few levels. A step's features are
its normalised observation and then its action.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from offline_rl._ope.dataset import EvaluationDataset, evenly
from offline_rl._schema.codec import element_labels

MOST_LEVELS = 12  # A number with no more values than this is a mode or a flag. A Gaussian could never make it switch.
MOST_FEATURES = 2048
MOST_ROWS = 500_000
RESTING_SHARE = 1e-3


def why_no_model(data: EvaluationDataset) -> str | None:
    if data.spaces.images:
        return "the model of the dynamics cannot predict images"
    if data.spaces.vector_size + data.spaces.action_size > MOST_FEATURES:
        return f"the model of the dynamics takes at most {MOST_FEATURES:,} numbers a step"
    return None


class States:
    def __init__(self, data: EvaluationDataset) -> None:
        self.data = data
        self.scaler = data.scalers.observations
        self.fields = self.scaler.fields
        rows = evenly(data.rows, min(MOST_ROWS, 20 * MOST_ROWS // data.spaces.vector_size))
        seen = torch.cat([self.at(rows), self.after(rows)])

        values = [column.unique() for column in seen.T]
        is_category = torch.tensor([bool(field.categories) for field in self.fields for _ in range(field.size)])
        has_few = torch.tensor([len(column) for column in values]) <= min(MOST_LEVELS, max(len(rows) // 10, 2))
        self.leveled = (is_category | has_few).nonzero()[:, 0]
        self.continuous = (~(is_category | has_few)).nonzero()[:, 0]
        # Each such number's levels, in rising order and padded with infinity.
        most_levels = max((len(values[index]) for index in self.leveled), default=1)
        self.levels = seen.new_full((len(self.leveled), most_levels), math.inf)
        for levels, index in zip(self.levels, self.leveled, strict=True):
            levels[: len(values[index])] = values[index]
        self.range = Range.of(seen[:, self.continuous])

        actions = self._action_numbers(data.actions(rows))
        self.action_range = Range.of(actions)
        self._action_mean = actions.mean(dim=0)
        self._action_std = 1 if data.spaces.discrete else actions.std(dim=0, correction=0).clamp(min=1e-3)

    def at(self, rows: Tensor) -> Tensor:
        return self._joined(self.data.observations(rows))

    def after(self, rows: Tensor) -> Tensor:
        return self._joined(self.data.columns.next_observation(rows, 1))

    def _joined(self, arrays: Sequence[Tensor]) -> Tensor:
        parts = [array.reshape(-1, field.size) for array, field in zip(arrays, self.fields, strict=True)]
        return torch.cat([part.float() for part in parts], dim=1)

    def arrays(self, states: Tensor) -> list[Tensor]:
        """[..., D] -> [..., *shape] for each field, as a policy takes them."""
        arrays = []
        for part, field in zip(states.split([field.size for field in self.fields], dim=-1), self.fields, strict=True):
            array = part.reshape((*states.shape[:-1], *field.shape))
            arrays.append(array if field.dtype == "float32" else array.round().to(getattr(torch, field.dtype)))
        return arrays

    def normalised(self, states: Tensor) -> Tensor:
        """[..., D] -> [..., S]."""
        return self.scaler.normalise(self.scaler.flatten(self.arrays(states))).view(*states.shape[:-1], -1)

    def level_of(self, states: Tensor) -> Tensor:
        """[..., D] -> [..., leveled]."""
        return (states[..., self.leveled, None] - self.levels).abs().argmin(dim=-1)

    def features(self, states: Tensor, actions: Tensor) -> Tensor:
        return torch.cat([self.normalised(states), self.action_features(actions)], dim=-1)

    def action_features(self, actions: Tensor) -> Tensor:
        return (self._action_numbers(actions) - self._action_mean) / self._action_std

    def logged_features(self, rows: Tensor) -> Tensor:
        return self.features(self.at(rows), self.data.actions(rows))

    def _action_numbers(self, actions: Tensor) -> Tensor:
        return one_hot(actions, self.data.spaces.action_size).float() if self.data.spaces.discrete else actions

    def feature_names(self) -> list[str]:
        """The log's name for the column behind each feature."""
        manifest = self.data.store.manifest
        names = []
        for field in self.fields:
            widths = list(map(len, field.categories)) or [1] * field.size
            for name, width in zip(element_labels(manifest, "observation", field), widths, strict=True):
                names += [name] * width
        actions = [name for field in manifest.actions for name in element_labels(manifest, "action", field)]
        size = self.data.spaces.action_size
        return names + (actions if len(actions) == size else [", ".join(actions)] * size)


class Range(NamedTuple):
    """Of some logged numbers. An end at which many of them rest, as a stock does at 0, is a wall of the real system."""

    low: Tensor
    high: Tensor
    low_is_wall: Tensor
    high_is_wall: Tensor

    @classmethod
    def of(cls, values: Tensor) -> "Range":
        low, high = values.aminmax(dim=0)
        fewest = max(RESTING_SHARE * len(values), 10)
        return cls(low, high, (values == low).sum(dim=0) >= fewest, (values == high).sum(dim=0) >= fewest)

    def widened(self, share: float) -> tuple[Tensor, Tensor]:
        """Each end that is no wall moves out by this share of the range."""
        margin = share * (self.high - self.low)
        return self.low - margin * ~self.low_is_wall, self.high + margin * ~self.high_is_wall


class Past(NamedTuple):
    """The features of earlier steps that a model is given. Each is a pair of how far back, and which feature."""

    lags: Tensor = torch.zeros(0, dtype=torch.int64)
    features: Tensor = torch.zeros(0, dtype=torch.int64)

    @property
    def longest(self) -> int:
        return int(self.lags.max()) if len(self.lags) else 0

    def inputs(self, history: Tensor) -> Tensor:
        """From `history` [..., lags, features + 1], newest first. Also whether each of those steps exists."""
        return torch.cat([history[..., self.lags - 1, self.features], history[..., self.lags.unique() - 1, -1]], dim=-1)


def logged_history(states: States, rows: Tensor, steps: int) -> Tensor:
    """The features of the steps before each row, each with a 1 after them; zeros before a start. [B, steps, F + 1]."""
    earlier = rows[:, None] - torch.arange(1, steps + 1)
    exists = earlier >= states.data.first_rows(rows)[:, None]
    spaces = states.data.spaces
    history = torch.zeros(len(rows), steps, spaces.vector_size + spaces.action_size + 1)
    if exists.any():
        history[exists] = torch.nn.functional.pad(states.logged_features(earlier[exists]), (0, 1), value=1)
    return history
