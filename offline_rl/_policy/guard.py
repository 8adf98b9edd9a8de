"""The guard: whether an observation is like those that a policy was trained on.

It must lie within the logged range of every feature, and near one of a mixture of Gaussians that was fitted to the log.
A feature is a number, a category's flag, or an image's brightness or contrast. D counts them, and K the Gaussians.
"""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from offline_rl._core.tensor_files import load_tensors, save_tensors
from offline_rl._policy.files import load_weights, weights_of
from offline_rl._policy.scalers import ObservationScaler
from offline_rl._schema.codec import columns_of, element_labels, element_offsets
from offline_rl._schema.manifest import Manifest
from offline_rl._schema.spaces import SpaceField, numeric

FORMAT_VERSION = 1


class Guard(nn.Module):
    """With no Gaussians it checks only the ranges, and until it is fitted it passes any finite input."""

    low: Tensor
    high: Tensor
    mean: Tensor
    std: Tensor
    centres: Tensor
    """[K, 1, D], of the standardised features."""
    whitening: Tensor
    """[K, D, D]."""
    farthest: Tensor
    """The largest squared Mahalanobis distance from the nearest Gaussian that raises no alarm."""

    def __init__(self, fields: Sequence[SpaceField], gaussians: int = 0) -> None:
        super().__init__()
        self.scaler = ObservationScaler(fields)
        size = self.scaler.size + 2 * len(self.scaler.images)
        self.false_alarm_rate: float | None = None
        self.held_out_steps = 0
        self.register_buffer("low", torch.full((size,), -math.inf))
        self.register_buffer("high", torch.full((size,), math.inf))
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("std", torch.ones(size))
        self.register_buffer("centres", torch.zeros(gaussians, 1, size))
        self.register_buffer("whitening", torch.zeros(gaussians, size, size))
        self.register_buffer("farthest", torch.tensor(math.inf))

    @property
    def is_fitted(self) -> bool:
        return bool(self.low.isfinite().all())

    def features(self, arrays: Sequence[Tensor]) -> Tensor:
        """One [..., *shape] tensor for each field -> [rows, D]."""
        parts = [self.scaler.flatten(arrays)] if self.scaler.size else []
        for index, field in self.scaler.images.items():
            pixels = arrays[index].reshape(-1, field.size).float()
            brightness = pixels.mean(dim=1, keepdim=True)
            parts += [brightness, (pixels - brightness).abs().mean(dim=1, keepdim=True)]
        return torch.cat(parts, dim=1)

    def in_range(self, features: Tensor) -> Tensor:
        """[rows, D] -> [rows, D]."""
        return (features >= self.low) & (features <= self.high)

    def distances(self, features: Tensor) -> Tensor:
        """The squared distance from each Gaussian. [rows, D] -> [K, rows]."""
        return (((features - self.mean) / self.std - self.centres) @ self.whitening).square().sum(dim=-1)

    def forward(self, arrays: Sequence[Tensor], frames: int = 1) -> Tensor:
        """Whether each row, with all of its frames, is supported. [B]."""
        features = self.features(arrays)
        supported = self.in_range(features).all(dim=1)
        if len(self.centres):
            supported = supported & (self.distances(features).amin(dim=0) <= self.farthest)
        return supported.view(-1, frames).all(dim=1) if frames > 1 else supported


def feature_names(dataset: Manifest) -> list[tuple[str, float]]:
    """For each feature, its name, and what the import subtracted from it."""
    named = []
    fields = numeric(dataset.observations)
    for field in (field for field in fields if field.kind != "image"):
        labels = element_labels(dataset, "observation", field)
        codes = [codes for column in columns_of(dataset, "observation", field) for codes in column.codes]
        for label, choices in zip(labels, codes or field.categories, strict=False):
            named += [(f"{label} = {choice}", 0.0) for choice in choices]
        if not field.categories:
            named += zip(labels, element_offsets(dataset, "observation", field), strict=True)
    images = [field.label("observation") for field in fields if field.kind == "image"]
    return named + [(f"{what} of {image}", 0.0) for image in images for what in ("brightness", "contrast")]


def guard_card(guard: Guard, dataset: Manifest) -> dict[str, Any]:
    rows = zip(feature_names(dataset), guard.low.tolist(), guard.high.tolist(), strict=True)
    ranges = {name: [low + offset, high + offset] for (name, offset), low, high in rows}
    checks = {"finite": True, "ranges": guard.is_fitted, "combinations": bool(len(guard.centres))}
    return {
        "checks": [name for name, applies in checks.items() if applies],
        "ranges": ranges if guard.is_fitted else {},
        "false_alarm_rate": guard.false_alarm_rate,
        "held_out_steps": guard.held_out_steps,
    }


def save_guard(path: Path, guard: Guard) -> None:
    record = {"false_alarm_rate": guard.false_alarm_rate, "held_out_steps": guard.held_out_steps}
    save_tensors(path, weights_of(guard), record, FORMAT_VERSION)


def load_guard(path: Path, dataset: Manifest) -> Guard:
    tensors, record = load_tensors(path, FORMAT_VERSION)
    guard = Guard(numeric(dataset.observations), len(tensors["centres"]))
    load_weights(guard, tensors)
    guard.false_alarm_rate = record["false_alarm_rate"]
    guard.held_out_steps = record["held_out_steps"]
    return guard
