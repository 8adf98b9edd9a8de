"""Conversions between a dataset's units and the ones that networks train in. They are saved with each policy."""

import copy
import dataclasses
import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from offline_rl._policy.past import Past
from offline_rl._schema.manifest import Manifest
from offline_rl._schema.spaces import SpaceField, choices_of, is_discrete, numeric
from offline_rl._settings.limits import ActionLimitSettings
from offline_rl._settings.schema import Settings
from offline_rl.nets.spaces import Spaces

NO_LIMIT = 1e30


def image_layout(shape: tuple[int, ...]) -> tuple[bool, int, int]:
    """Whether channels come last, the height and the width. They lie on the shorter side of the picture's axes."""
    if len(shape) > 2 and shape[-1] <= shape[-3]:
        return True, shape[-3], shape[-2]
    return False, shape[-2], shape[-1]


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
    limit: Tensor
    """How far from 0 each normalised number may be."""
    brightest: Tensor

    def __init__(self, fields: Sequence[SpaceField], frames: int = 1) -> None:
        super().__init__()
        self.fields = tuple(fields)
        self.frames = frames
        self.images = {index: field for index, field in enumerate(fields) if field.kind == "image"}
        self.size = sum(field.flat_size for field in fields if field.kind != "image")
        self.register_buffer("mean", torch.zeros(self.size))
        self.register_buffer("std", torch.ones(self.size))
        self.register_buffer("limit", torch.full((self.size,), NO_LIMIT))
        self.register_buffer("brightest", torch.tensor([float(field.high[0] or 1) for field in self.images.values()]))

    def spans(self) -> list[tuple[SpaceField, slice]]:
        """Each field but the images, with its place in one frame's numbers."""
        vectors = [field for field in self.fields if field.kind != "image"]
        stops = itertools.accumulate(field.flat_size for field in vectors)
        return [(field, slice(stop - field.flat_size, stop)) for field, stop in zip(vectors, stops, strict=True)]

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
                parts.append(flat.to(self.mean.dtype))
            for index, values in enumerate(field.categories):
                choices = torch.arange(values.start, values.stop, device=flat.device)
                parts.append((flat[:, index, None] == choices).to(self.mean.dtype))
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)

    def normalise(self, flat: Tensor) -> Tensor:
        return ((flat - self.mean) / self.std).clamp(-self.limit, self.limit)

    def forward(self, arrays: Sequence[Tensor]) -> Tensor:
        """One [B, *shape] tensor for each field, or [B, frames, *shape], oldest first -> [B, S]."""
        parts = [self.normalise(self.flatten(arrays)).view(-1, self.frames * self.size)] if self.size else []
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
        units = self._amounts(arrays)
        for index, choices in zip(indices, self.parts, strict=True):
            units.append(2 * (index[:, None] == torch.arange(len(choices), device=index.device)).to(self.low.dtype) - 1)
        return units[0] if len(units) == 1 else torch.cat(units, dim=1)

    def features(self, arrays: Sequence[Tensor]) -> Tensor:
        """An action as a network's input: its amounts in [-1, 1], and then a one-hot code for each choice."""
        parts = self._amounts(arrays)
        values = self._joined(arrays, discrete=True).unbind(1) if self.parts else ()
        for value, choices in zip(values, self.parts, strict=True):
            codes = torch.arange(choices.start, choices.stop, device=value.device)
            parts.append((value[:, None] == codes).to(self.low.dtype))
        return torch.cat(parts, dim=1)

    def _amounts(self, arrays: Sequence[Tensor]) -> list[Tensor]:
        if not self.continuous_size:
            return []
        width = (self.high - self.low).clamp(min=torch.finfo(torch.float32).tiny)
        return [((2 * self.continuous(arrays) - (self.high + self.low)) / width).clamp(-1, 1)]

    def in_half_ranges(self, limits: Sequence[float]) -> Tensor:
        """Limits on a difference of amounts, less a little, so that rounding never breaks them."""
        rounding = 8 * torch.finfo(torch.float32).eps * self.low.abs().maximum(self.high.abs())
        width = (self.high - self.low).clamp(min=torch.finfo(torch.float32).tiny)
        return (2 * (self.low.new_tensor(limits) - rounding) / width).clamp(0, 2)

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
        arrays = []
        used = 0
        for field in self.fields:
            if choices_of(field):
                flat = torch.stack(values[: field.size], dim=1)
                values = values[field.size :]
            else:
                flat = numbers[:, used : used + field.size]
                used += field.size
            arrays.append(flat.reshape(-1, *field.shape))
        return arrays


@dataclasses.dataclass
class Scalers:
    observations: ObservationScaler
    actions: ActionScaler
    past: Past | None = None

    @classmethod
    def unfitted(cls, dataset: Manifest, frames: int) -> "Scalers":
        return cls(ObservationScaler(numeric(dataset.observations), frames), ActionScaler(dataset.actions))

    def with_past(self, dataset: Manifest, settings: Settings) -> "Scalers":
        """With what a run's policy sees of earlier steps, if anything."""
        limits_change = settings.group(ActionLimitSettings).max_action_change is not None
        if not (dataset.lags or limits_change):
            return self
        past = Past(dataset.lags, limits_change, self.observations.fields, self.actions.fields)
        return Scalers(self.observations, self.actions, past)

    def on(self, device: torch.device) -> "Scalers":
        return Scalers(*(part and copy.deepcopy(part).to(device) for part in vars(self).values()))

    @property
    def spaces(self) -> Spaces:
        seen = self.observations
        newest_frame = (seen.frames - 1) * seen.size
        mask_starts = [newest_frame + span.start for field, span in seen.spans() if field.is_action_mask]
        past = self.past
        vector_fields = [(field.label("observation"), field.flat_size) for field, _ in seen.spans()]
        return Spaces(
            vector_size=seen.frames * seen.size + (past.size if past else 0),
            action_size=self.actions.size,
            discrete=self.actions.discrete,
            images=seen.image_shapes,
            frames=seen.frames,
            vector_fields=(*vector_fields, *([("past", past.size)] if past else [])),
            image_names=tuple(field.label("observation") for field in seen.images.values()),
            action_parts=tuple(map(len, self.actions.parts)),
            mask_start=mask_starts[-1] if mask_starts else None,
            last_action_start=seen.size + past.lagged_size if past and past.with_last_action else None,
        )
