"""Adam as a module, so that its moments move, save and load with the weights."""

from collections.abc import Iterable
from typing import cast

import torch
from torch import Tensor, nn


class Adam(nn.Module):
    """torch's fused Adam kernel with its default betas, over named groups that each have a step size.

    `torch.optim.Adam` runs the same kernel, but imports the compiler (over a second) and adds Python to every step.
    """

    steps: Tensor

    def __init__(self, **groups: tuple[Iterable[nn.Parameter], float]) -> None:
        super().__init__()
        self.register_buffer("steps", torch.zeros((), dtype=torch.int64))
        self.groups = {name: _Group(*group) for name, group in groups.items()}
        for name, group in self.groups.items():
            self.add_module(name, group)

    def scale_rate(self, group: str, factor: Tensor) -> None:
        """Set a group's step size to this fraction of its initial one."""
        self.groups[group].rate.copy_(factor * self.groups[group].initial_rate)

    def step(self) -> None:
        """Apply the gradients, then drop them. A group that has none sits the step out."""
        self.steps.add_(1)
        for group in self.groups.values():
            if group.weights[0].grad is not None:
                group.step()


class _Group(nn.Module):
    rate: Tensor
    steps: Tensor

    def __init__(self, parameters: Iterable[nn.Parameter], rate: float) -> None:
        super().__init__()
        self.weights: list[Tensor] = list(parameters)
        self.initial_rate = rate
        self.register_buffer("rate", torch.tensor(rate), persistent=False)
        self.register_buffer("steps", torch.zeros(()))
        for index, weight in enumerate(self.weights):
            self.register_buffer(f"mean{index}", torch.zeros_like(weight))
            self.register_buffer(f"square{index}", torch.zeros_like(weight))

    @torch.no_grad()
    def step(self) -> None:
        _, steps, *moments = self.buffers(recurse=False)
        steps.add_(1)
        torch._fused_adam_(
            self.weights,
            # The kernel walks raw memory, so a gradient must be laid out like its weight; autograd sees to that.
            [cast(Tensor, weight.grad) for weight in self.weights],
            moments[0::2],
            moments[1::2],
            [],
            [steps] * len(self.weights),
            lr=self.rate,
            beta1=0.9,
            beta2=0.999,
            weight_decay=0.0,
            eps=1e-8,
            amsgrad=False,
            maximize=False,
        )
        for weight in self.weights:
            weight.grad = None
