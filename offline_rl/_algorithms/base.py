"""All that the training loop knows of an algorithm."""

import abc
import copy
import math
from collections.abc import Iterable
from typing import Any, ClassVar, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from offline_rl._algorithms.adam import Adam
from offline_rl._batch import Batch
from offline_rl._config.settings import ActorSettings, CriticSettings, Settings
from offline_rl._nets.encoder import Shapes
from offline_rl._nets.heads import Actor, Critics, DiscreteCritics, Network

Metrics = dict[str, Tensor]
Losses = tuple[Metrics, Metrics]
"""The losses to minimise, and other figures to log."""
Trained = TypeVar("Trained", bound=Network)


class Due(NamedTuple):
    """Which parts of an update happen. Each combination is a fixed sequence of operations."""

    actor: bool = True
    targets: bool = True
    td: bool = True
    """False when a sampler has already left the TD loss's gradient, from rows of its own choice."""


EVERYTHING = Due()


class Algorithm(nn.Module, abc.ABC):
    """A learner whose `state_dict` is its whole state, the optimiser's included.

    An update never reads a value back from the device or branches on one, so that it can be a CUDA graph.
    """

    needs: ClassVar[tuple[str, ...]] = ()
    """Optional fields of `Batch`."""
    actor: Actor
    optimiser: Adam

    def __init__(self, settings: Settings, shapes: Shapes, generator: torch.Generator) -> None:
        """`generator` draws the initial weights."""
        super().__init__()
        self.settings = settings

    def due(self, step: int) -> Due:
        """For the update with this number, from 1."""
        return EVERYTHING

    def draw_noise(self, batch: Batch, generator: torch.Generator | None) -> Any:
        """Every random number that one update needs."""
        return None

    @abc.abstractmethod
    def losses(self, batch: Batch, noise: Any, due: Due = EVERYTHING) -> Losses: ...

    def backward(self, batch: Batch, noise: Any, due: Due = EVERYTHING) -> Metrics:
        """Leave each loss's gradient on the parameters, all from the same weights."""
        return backward(self.losses(batch, noise, due))

    def update(self, batch: Batch, generator: torch.Generator | None, due: Due = EVERYTHING) -> Metrics:
        metrics = self.backward(batch, self.draw_noise(batch, generator), due)
        if isinstance(self.settings, ActorSettings) and self.settings.cosine_schedule:
            half_angle = self.optimiser.steps * (math.pi / 2 / self.settings.steps)
            self.optimiser.scale_rate("actor" if "actor" in self.optimiser.groups else "critics", half_angle.cos() ** 2)
        self.optimiser.step()
        return metrics


class CriticAlgorithm(Algorithm):
    """One whose critics fit a TD target, which is the part of an update that a sampler can prioritise."""

    settings: CriticSettings
    critics: Critics | DiscreteCritics

    def __init__(self, settings: CriticSettings, shapes: Shapes, generator: torch.Generator) -> None:
        super().__init__(settings, shapes, generator)
        self._targets: list[Tensor] = []
        self._followed: list[Tensor] = []

    def target_of(self, network: Trained) -> Trained:
        """A frozen copy that follows the network at `target_update_rate`."""
        target = copy.deepcopy(network).requires_grad_(False)
        self._targets += target.parameters()
        self._followed += network.parameters()
        return target

    def due(self, step: int) -> Due:
        return Due(targets=step % self.settings.target_update_every == 0)

    @abc.abstractmethod
    def next_value(self, batch: Batch, noise: Any) -> Tensor:
        """What the TD target bootstraps from. [B]."""

    @torch.no_grad()
    def td_target(self, batch: Batch, noise: Any) -> Tensor:
        return self.backed_up(batch, self.next_value(batch, noise))

    def backed_up(self, batch: Batch, next_value: Tensor) -> Tensor:
        return batch.reward.addcmul(batch.continues, next_value, value=self.settings.discount)

    def error_loss(self, error: Tensor) -> Tensor:
        return error.square()

    def error_size(self, error: Tensor) -> Tensor:
        """Proportional to the slope of `error_loss`."""
        return error.abs()

    def td_losses(self, batch: Batch, noise: Any, due: Due) -> Losses:
        if not due.td:
            return {}, {}
        error = (q := self.critics(batch.observation, batch.action)) - self.td_target(batch, noise)
        return {"td_loss": self.error_loss(error).sum(dim=0).mean()}, {"q": q.detach().mean()}

    def update(self, batch: Batch, generator: torch.Generator | None, due: Due = EVERYTHING) -> Metrics:
        metrics = super().update(batch, generator, due)
        if due.targets:
            with torch.no_grad():
                torch._foreach_lerp_(self._targets, self._followed, self.settings.target_update_rate)
        return metrics

    def value(self, observation: Tensor, action: Tensor) -> Tensor:
        """The discounted return that the critics predict, in training units. [B]."""
        return self.critics(observation, action).amin(dim=0)


def joined(*parts: Losses) -> Losses:
    losses, figures = (
        {name: value for part in side for name, value in part.items()} for side in zip(*parts, strict=True)
    )
    return losses, figures


def summed(losses: Iterable[Tensor]) -> Tensor:
    first, *others = losses
    return torch.stack([first, *others]).sum() if others else first


def backward(found: Losses) -> Metrics:
    losses, figures = found
    if losses:
        summed(losses.values()).backward()
    return {name: loss.detach() for name, loss in losses.items()} | figures
