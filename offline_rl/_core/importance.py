"""The arithmetic of prioritised replay, which training and the TorchRL samplers share."""

from typing import Literal

import torch
from torch import Tensor

Scaling = Literal["mean", "lazy", "max"]
# Keeps every row possible, and every weight finite.
LEAST_SCORE = 1e-6


def downsample(scores: Tensor, importance: Tensor, uniforms: Tensor, scaling: Scaling) -> tuple[Tensor, Tensor]:
    """LaBER (Lahire, Geist and Rachelson 2022): draw from a large batch in proportion to each row's weighted score.

    scores and importance [..., M], uniforms [..., B] in [0, 1) -> positions in the large batch and weights, [..., B].
    """
    cumulative = (importance * scores).cumsum(dim=-1)
    total = cumulative[..., -1:]
    # The last boundary is left out: rounding can put it just below a draw.
    positions = torch.searchsorted(cumulative[..., :-1].contiguous(), uniforms * total, right=True)
    inverse = scores.gather(-1, positions).reciprocal()
    if scaling == "mean":
        return positions, inverse * total / scores.shape[-1]
    return positions, inverse if scaling == "lazy" else at_most_one(inverse)


def at_most_one(weights: Tensor) -> Tensor:
    return weights / weights.amax(dim=-1, keepdim=True)
