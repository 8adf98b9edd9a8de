"""Dreamer's optimiser: clip each tensor's gradient, divide by its running RMS, and then apply momentum."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

CLIPPING, LEAST_NORM = 0.3, 1e-3
MOMENTUM, RMS_DECAY, EPSILON = 0.9, 0.999, 1e-20


class LaProp(torch.optim.Optimizer):
    """TorchRL's keeps its count of steps where a checkpoint or a CUDA graph cannot follow it.

    All gradients are joined into one vector, whose state is kept with the first weight.
    """

    def __init__(self, weights: Iterable[Tensor], rate: float, schedule: Callable[[Tensor], Tensor]) -> None:
        super().__init__(weights, {"lr": rate, "schedule": schedule})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        weights = group["params"]
        gradients = [weight.grad for weight in weights]
        limits = torch.stack(torch._foreach_norm(weights)).clamp(min=LEAST_NORM) * CLIPPING
        torch._foreach_mul_(gradients, (limits / torch.stack(torch._foreach_norm(gradients)).maximum(limits)).unbind())
        gradient = torch.cat([one.reshape(-1) for one in gradients])

        if not (state := self.state[weights[0]]):
            state |= {name: torch.zeros_like(gradient) for name in ("square", "momentum")}
            state["count"] = torch.zeros((), dtype=torch.float64, device=gradient.device)
        count = state["count"].add_(1)
        square = state["square"].mul_(RMS_DECAY).addcmul_(gradient, gradient, value=1 - RMS_DECAY)
        rms = (square / (1 - RMS_DECAY**count)).sqrt_().add_(EPSILON)
        momentum = state["momentum"].lerp_(gradient.div_(rms), 1 - MOMENTUM)
        change = torch.mul(momentum, group["lr"] / (1 - MOMENTUM**count), out=gradient)
        parts = change.split([weight.numel() for weight in weights])
        torch._foreach_sub_(weights, [part.view(weight.shape) for part, weight in zip(parts, weights, strict=True)])
