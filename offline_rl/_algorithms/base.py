"""All that the training loop knows of an algorithm."""

import abc
import copy
import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from offline_rl._algorithms.adam import Adam
from offline_rl._batch import Batch
from offline_rl._config.settings import Settings
from offline_rl._nets.heads import Actor, Critics

Metrics = dict[str, Tensor]


class Algorithm(nn.Module, abc.ABC):
    """A learner whose `state_dict` is its whole state, the optimiser's included.

    An update never reads a value back from the device or branches on one, so that it can be a CUDA graph.
    """

    actor: Actor
    critics: Critics
    target_critics: Critics
    optimiser: Adam

    def __init__(self, settings: Settings, observation_size: int, action_size: int, generator: torch.Generator) -> None:
        """`generator` draws the initial weights."""
        super().__init__()
        self.settings = settings

    @abc.abstractmethod
    def draw_noise(self, batch: Batch, generator: torch.Generator | None) -> Any:
        """Every random number that one update needs."""

    @abc.abstractmethod
    def backward(self, batch: Batch, noise: Any) -> Metrics:
        """Leave each loss's gradient on the parameters, all from the same weights."""

    def update(self, batch: Batch, generator: torch.Generator | None) -> Metrics:
        metrics = self.backward(batch, self.draw_noise(batch, generator))
        if self.settings.cosine_schedule:
            half_angle = self.optimiser.steps * (math.pi / 2 / self.settings.steps)
            self.optimiser.scale_rate("actor", half_angle.cos().square())
        self.optimiser.step()
        with torch.no_grad():
            targets, trained = self.target_critics.mlp.tensors, self.critics.mlp.tensors
            torch._foreach_lerp_(targets, trained, self.settings.target_update_rate)
        return metrics

    def value(self, observation: Tensor, action: Tensor) -> Tensor:
        """The discounted return that the critics predict, in training units: [B, S], [B, A] -> [B]."""
        return self.critics(observation, action).amin(dim=0)


def frozen_copy(critics: Critics) -> Critics:
    return copy.deepcopy(critics).requires_grad_(False)


def summed(losses: Iterable[Tensor]) -> Tensor:
    return torch.stack(list(losses)).sum()
