"""The optimiser that every estimator's networks share."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from offline_rl._train.optimisers import lean_step


def descent(module: nn.Module, rate: float, steps: int) -> Callable[[Tensor, int], None]:
    """A function that takes a loss and the step's number: Adam, at a rate that falls to 0 along a cosine."""
    weights = [weight for weight in module.parameters() if weight.requires_grad]
    optimiser = torch.optim.Adam(weights, rate, fused=True)
    step_optimiser = lean_step(optimiser)

    def descend(loss: Tensor, step: int) -> None:
        loss.backward()
        optimiser.param_groups[0]["lr"] = rate * math.cos(math.pi / 2 * step / steps) ** 2
        with torch.no_grad():
            step_optimiser()
        for weight in weights:
            weight.grad = None

    return descend


def steps_for(rows: int, fewest: int, most: int) -> int:
    """A small log is learned, and then memorised, sooner."""
    return min(max(rows // 25, fewest), most)
