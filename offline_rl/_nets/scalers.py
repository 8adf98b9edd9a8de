"""Conversions between a dataset's units and the ones that networks train on. They are saved with each policy."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from offline_rl._config.spaces import SpaceField


class ObservationScaler(nn.Module):
    """Flattens an observation's fields, in their stored order, into one normalised vector."""

    mean: Tensor
    std: Tensor

    def __init__(self, fields: Sequence[SpaceField]) -> None:
        super().__init__()
        self.fields = tuple(fields)
        self.size = sum(field.flat_size for field in fields)
        self.register_buffer("mean", torch.zeros(self.size))
        self.register_buffer("std", torch.ones(self.size))

    def flatten(self, arrays: Sequence[Tensor]) -> Tensor:
        """One [B, *shape] tensor for each field -> [B, size]. Categories become one-hot."""
        parts = []
        for array, field in zip(arrays, self.fields, strict=True):
            flat = array.reshape(-1, field.size)
            if not field.categories:
                parts.append(flat.float())
            for index, values in enumerate(field.categories):
                choices = torch.arange(values.start, values.stop, device=flat.device)
                parts.append((flat[:, index, None] == choices).float())
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)

    def forward(self, arrays: Sequence[Tensor]) -> Tensor:
        return (self.flatten(arrays) - self.mean) / self.std


class ActionScaler(nn.Module):
    """Maps each action dimension's bounds to [-1, 1] and back."""

    low: Tensor
    high: Tensor

    def __init__(self, field: SpaceField) -> None:
        super().__init__()
        self.field = field
        self.register_buffer("low", -torch.ones(field.size))
        self.register_buffer("high", torch.ones(field.size))

    def to_unit(self, action: Tensor) -> Tensor:
        """[B, *shape] -> [B, A]."""
        width = (self.high - self.low).clamp(min=1e-12)
        return ((2 * action.reshape(-1, self.field.size) - (self.high + self.low)) / width).clamp(-1, 1)

    def from_unit(self, action: Tensor) -> Tensor:
        """[B, A] -> [B, *shape]."""
        scaled = (action * (self.high - self.low) + (self.high + self.low)) / 2
        return scaled.clamp(self.low, self.high).reshape(-1, *self.field.shape)
