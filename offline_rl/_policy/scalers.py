"""Conversions between a dataset's units and the ones that networks train in. They are saved with each policy."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from offline_rl._schema.spaces import SpaceField, choices_of, is_discrete
from offline_rl.nets.spaces import Spaces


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
        self.images = {index: field for index, field in enumerate(fields) if field.kind == "image"}
        self.size, self.mask = 0, None
        for field in (field for field in fields if field.kind != "image"):
            self.mask = slice(self.size, self.size + field.size) if field.is_action_mask else self.mask
            self.size += field.flat_size
        self.register_buffer("mean", torch.zeros(self.size))
        self.register_buffer("std", torch.ones(self.size))
        self.register_buffer("brightest", torch.tensor([float(f.high[0] or 1) for f in self.images.values()]))

    @property
    def image_shapes(self) -> tuple[tuple[int, int, int], ...]:
        sides = [(image_layout(field.shape)[1:], field.size) for field in self.images.values()]
        return tuple((*side, self.frames * size // math.prod(side)) for side, size in sides)

    def flatten(self, arrays: Sequence[Tensor]) -> Tensor:
        """One [..., *shape] tensor for each field -> [rows, size], without the images. Categories become one-hot."""
        parts, dtype = [], self.mean.dtype
        for array, field in zip(arrays, self.fields, strict=True):
            if field.kind == "image":
                continue
            flat = array.reshape(-1, field.size)
            if not field.categories:
                parts.append(flat.to(dtype))
            for index, values in enumerate(field.categories):
                choices = torch.arange(values.start, values.stop, device=flat.device)
                parts.append((flat[:, index, None] == choices).to(dtype))
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)

    def forward(self, arrays: Sequence[Tensor]) -> Tensor:
        """One [B, *shape] tensor for each field, or [B, frames, *shape], oldest first -> [B, S]."""
        parts = [((self.flatten(arrays) - self.mean) / self.std).view(-1, self.frames * self.size)] if self.size else []
        for number, (index, field) in enumerate(self.images.items()):
            pixels = as_picture(arrays[index], field, self.frames).flatten(1)
            parts.append(pixels.to(self.mean.dtype) / self.brightest[number])
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)


class ActionScaler(nn.Module):
    """Maps an action's fields to what an actor gives, and back.

    Continuous elements go from their bounds to [-1, 1]. If all elements are discrete, the action is the number of their
    combination. Otherwise each discrete element follows the continuous ones as a one-hot code of -1 and 1.
    """

    low: Tensor
    high: Tensor

    def __init__(self, fields: Sequence[SpaceField]) -> None:
        super().__init__()
        self.fields = tuple(fields)
        self.parts = [choices for field in fields for choices in choices_of(field)]
        self.continuous_size = sum(field.size for field in fields if not choices_of(field))
        self.discrete = is_discrete(fields)
        self.register_buffer("low", -torch.ones(self.continuous_size or 1))
        self.register_buffer("high", torch.ones(self.continuous_size or 1))

    @property
    def size(self) -> int:
        counts = list(map(len, self.parts))
        return math.prod(counts) if self.discrete else self.continuous_size + sum(counts)

    def continuous(self, arrays: Sequence[Tensor]) -> Tensor:
        """The continuous elements of one [B, *shape] tensor for each field, side by side."""
        return self._joined(arrays, discrete=False)

    def _joined(self, arrays: Sequence[Tensor], discrete: bool) -> Tensor:
        pairs = zip(arrays, self.fields, strict=True)
        flat = [array.reshape(-1, field.size) for array, field in pairs if bool(choices_of(field)) == discrete]
        return flat[0] if len(flat) == 1 else torch.cat(flat, dim=1)

    def to_unit(self, arrays: Sequence[Tensor]) -> Tensor:
        """One [B, *shape] tensor for each field -> [B, A], or [B] if discrete."""
        values = self._joined(arrays, discrete=True).long().unbind(1) if self.parts else ()
        indices = [value - choices.start for value, choices in zip(values, self.parts, strict=True)]
        if self.discrete:
            combination = indices[0]
            for index, choices in zip(indices[1:], self.parts[1:], strict=True):
                combination = combination * len(choices) + index
            return combination
        units = []
        if self.continuous_size:
            width = (self.high - self.low).clamp(min=1e-12)
            units.append(((2 * self.continuous(arrays) - (self.high + self.low)) / width).clamp(-1, 1))
        for index, choices in zip(indices, self.parts, strict=True):
            units.append(2 * (index[:, None] == torch.arange(len(choices), device=index.device)).to(self.low.dtype) - 1)
        return units[0] if len(units) == 1 else torch.cat(units, dim=1)

    def from_unit(self, action: Tensor) -> list[Tensor]:
        """[B, A] or [B] -> one [B, *shape] tensor for each field."""
        counts = list(map(len, self.parts))
        if self.discrete:
            strides = [math.prod(counts[position + 1 :]) for position in range(len(counts))]
            indices = [action // s % n for s, n in zip(strides, counts, strict=True)] if counts[1:] else [action]
        else:
            numbers, *codes = action.split([self.continuous_size, *counts], dim=1) if counts else [action]
            indices = [code.argmax(dim=1) for code in codes]
            if self.continuous_size:
                numbers = ((numbers * (self.high - self.low) + (self.high + self.low)) / 2).clamp(self.low, self.high)
        values = [index + choices.start for index, choices in zip(indices, self.parts, strict=True)]
        arrays, used = [], 0
        for field in self.fields:
            if choices_of(field):
                flat, values = torch.stack(values[: field.size], dim=1), values[field.size :]
            else:
                flat, used = numbers[:, used : used + field.size], used + field.size
            arrays.append(flat.reshape(-1, *field.shape))
        return arrays


def spaces_of(observations: ObservationScaler, actions: ActionScaler) -> Spaces:
    frames, size, mask = observations.frames, observations.size, observations.mask
    vectors = [field for field in observations.fields if field.kind != "image"]
    return Spaces(
        vector_size=frames * size,
        action_size=actions.size,
        discrete=actions.discrete,
        images=observations.image_shapes,
        frames=frames,
        vector_fields=tuple((field.label("observation"), field.flat_size) for field in vectors),
        image_names=tuple(field.label("observation") for field in observations.images.values()),
        action_parts=tuple(map(len, actions.parts)),
        mask_start=(frames - 1) * size + mask.start if mask else None,
    )
