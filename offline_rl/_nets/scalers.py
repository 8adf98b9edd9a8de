"""Conversions between a dataset's units and the ones that networks train on. They are saved with each policy."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from offline_rl._config.spaces import SpaceField
from offline_rl._nets.encoder import Shapes


def image_layout(shape: tuple[int, ...]) -> tuple[bool, int, int]:
    """Whether channels come last, the height and the width. They lie on the shorter side of the picture's axes."""
    channels_last = len(shape) > 2 and shape[-1] <= shape[-3]
    return channels_last, *((shape[-3], shape[-2]) if channels_last else (shape[-2], shape[-1]))


def as_picture(array: Tensor, field: SpaceField, frames: int) -> Tensor:
    """[B, frames, *shape] -> [B, height, width, channels], with the frames among the channels."""
    channels_last, height, width = image_layout(field.shape)
    channels = field.shape[-1] if channels_last else 1
    layers = frames * field.size // (height * width * channels)
    return array.reshape(-1, layers, height, width, channels).permute(0, 2, 3, 1, 4).flatten(3)


class ObservationScaler(nn.Module):
    """Flattens an observation's fields, in their stored order, into one normalised vector, with the images last."""

    mean: Tensor
    std: Tensor
    brightest: Tensor

    def __init__(self, fields: Sequence[SpaceField], frames: int = 1) -> None:
        super().__init__()
        self.fields, self.frames = tuple(fields), frames
        self.size = sum(field.flat_size for field in fields if field.kind != "image")
        self.images = {index: field for index, field in enumerate(fields) if field.kind == "image"}
        self.register_buffer("mean", torch.zeros(self.size))
        self.register_buffer("std", torch.ones(self.size))
        self.register_buffer("brightest", torch.tensor([float(f.high[0] or 1) for f in self.images.values()]))

    @property
    def image_shapes(self) -> tuple[tuple[int, int, int], ...]:
        sides = [(image_layout(field.shape)[1:], field.size) for field in self.images.values()]
        return tuple((*side, self.frames * size // math.prod(side)) for side, size in sides)

    def flatten(self, arrays: Sequence[Tensor]) -> Tensor:
        """One [..., *shape] tensor for each field -> [rows, size], without the images. Categories become one-hot."""
        parts = []
        for array, field in zip(arrays, self.fields, strict=True):
            if field.kind == "image":
                continue
            flat = array.reshape(-1, field.size)
            if not field.categories:
                parts.append(flat.float())
            for index, values in enumerate(field.categories):
                choices = torch.arange(values.start, values.stop, device=flat.device)
                parts.append((flat[:, index, None] == choices).float())
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)

    def forward(self, arrays: Sequence[Tensor]) -> Tensor:
        """One [B, *shape] tensor for each field, or [B, frames, *shape], oldest first -> [B, S]."""
        parts = [((self.flatten(arrays) - self.mean) / self.std).view(-1, self.frames * self.size)] if self.size else []
        for number, (index, field) in enumerate(self.images.items()):
            parts.append(as_picture(arrays[index], field, self.frames).flatten(1).float() / self.brightest[number])
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)


class ActionScaler(nn.Module):
    """Maps each action dimension's bounds to [-1, 1], or a discrete action to its number from 0, and back."""

    low: Tensor
    high: Tensor

    def __init__(self, field: SpaceField) -> None:
        super().__init__()
        self.field, self.choices = field, field.categories[0] if field.categories else None
        self.register_buffer("low", -torch.ones(field.size))
        self.register_buffer("high", torch.ones(field.size))

    def to_unit(self, action: Tensor) -> Tensor:
        """[B, *shape] -> [B, A], or [B] if discrete."""
        if self.choices:
            return action.view(-1) - self.choices.start
        width = (self.high - self.low).clamp(min=1e-12)
        return ((2 * action.reshape(-1, self.field.size) - (self.high + self.low)) / width).clamp(-1, 1)

    def from_unit(self, action: Tensor) -> Tensor:
        """[B, A] or [B] -> [B, *shape]."""
        if self.choices:
            return (action + self.choices.start).reshape(-1, *self.field.shape)
        scaled = (action * (self.high - self.low) + (self.high + self.low)) / 2
        return scaled.clamp(self.low, self.high).reshape(-1, *self.field.shape)


def shapes_of(observations: ObservationScaler, actions: ActionScaler) -> Shapes:
    size = len(actions.choices) if actions.choices else actions.field.size
    return Shapes(observations.frames * observations.size, size, bool(actions.choices), observations.image_shapes)
