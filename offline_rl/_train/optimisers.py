"""Stepping torch's Adam with less Python around its kernel."""

from collections.abc import Callable
from typing import Any

import torch
from torch.optim.adam import adam

_OPTIONS = ("lr", "weight_decay", "eps", "amsgrad", "maximize", "fused", "capturable", "decoupled_weight_decay")


def lean_step(optimiser: torch.optim.Optimizer) -> Callable[[], Any]:
    """`optimiser.step`, or for a plain Adam the same step through torch's functional form.

    The profiler and compiler hooks around `step` cost a small network a twentieth of its update.
    """
    has_hooks = optimiser._optimizer_step_pre_hooks or optimiser._optimizer_step_post_hooks
    if (
        type(optimiser) is not torch.optim.Adam
        or has_hooks
        or any(group["amsgrad"] for group in optimiser.param_groups)
    ):
        return optimiser.step

    def step() -> None:
        groups = [(group, [one for one in group["params"] if one.grad is not None]) for group in optimiser.param_groups]
        states = [[optimiser.state[weight] for weight in weights] for _, weights in groups]
        if not all(map(all, states)):  # The optimiser makes a weight's state at its first step.
            optimiser.step()
            return
        for (group, weights), own in zip(groups, states, strict=True):
            means, squares, counts = ([state[key] for state in own] for key in ("exp_avg", "exp_avg_sq", "step"))
            options = {key: group[key] for key in _OPTIONS} | dict(zip(("beta1", "beta2"), group["betas"], strict=True))
            adam(weights, [weight.grad for weight in weights], means, squares, [], counts, **options)

    return step
