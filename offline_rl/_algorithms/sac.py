"""Soft actor-critic, with a learned entropy weight (Haarnoja et al. 2018)."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from offline_rl._algorithms.adam import Adam
from offline_rl._algorithms.base import EVERYTHING, CriticAlgorithm, Due, Losses, joined
from offline_rl._algorithms.gaussians import squashed_sample
from offline_rl._batch import Batch
from offline_rl._config.settings import EntropySettings
from offline_rl._nets.encoder import Shapes
from offline_rl._nets.heads import Critics, SquashedGaussianActor


class SAC(CriticAlgorithm):
    CRITIC_START: tuple[Literal["uniform", "orthogonal"], float] = "uniform", 1
    settings: EntropySettings
    actor: SquashedGaussianActor
    critics: Critics

    def __init__(
        self, settings: EntropySettings, shapes: Shapes, generator: torch.Generator, more: Sequence[nn.Parameter] = ()
    ) -> None:
        """`more` are trained along with the critics."""
        super().__init__(settings, shapes, generator)
        self.actor = SquashedGaussianActor(shapes, settings.hidden_width, settings.actor_layers)
        self.critics = Critics(shapes, settings.hidden_width, settings.critic_layers)
        self.actor.initialise(generator, last_gain=0.01)
        self.critics.initialise(generator, *self.CRITIC_START)
        self.target_critics = self.target_of(self.critics)
        self.log_entropy_weight = nn.Parameter(torch.tensor(math.log(settings.initial_entropy_weight)))
        self.optimiser = Adam(
            actor=([*self.actor.parameters(), self.log_entropy_weight], settings.actor_learning_rate),
            critics=([*self.critics.parameters(), *more], settings.critic_learning_rate),
        )

    def draw_noise(self, batch: Batch, generator: torch.Generator | None) -> Any:
        """[2, B, A] normal, for the backup and for the actor."""
        return batch.action.new_empty(2, *batch.action.shape).normal_(generator=generator)

    def next_value(self, batch: Batch, noise: Any) -> Tensor:
        mean, log_std = self.actor(batch.next_observation)
        action, log_density = squashed_sample(mean, log_std, noise[0])
        q = self.target_critics(batch.next_observation, action).amin(dim=0)
        return q - self.log_entropy_weight.exp() * log_density

    def actor_objective(self, batch: Batch, action: Tensor, mean: Tensor, log_std: Tensor) -> Tensor:
        """What the actor raises, beside its entropy. [B]."""
        return self.critics(batch.observation, action, frozen=True).min(dim=0).values

    def actor_losses(self, batch: Batch, mean: Tensor, log_std: Tensor, noise: Tensor) -> Losses:
        action, log_density = squashed_sample(mean, log_std, noise)
        objective = self.actor_objective(batch, action, mean, log_std)
        entropy_weight, entropy = self.log_entropy_weight.detach().exp(), -log_density.mean()
        losses = {
            "actor_loss": -entropy_weight * entropy - objective.mean(),
            "entropy_weight_loss": self.log_entropy_weight * (entropy.detach() + action.shape[-1]),
        }
        return losses, {"entropy": entropy.detach(), "entropy_weight": entropy_weight}

    def losses(self, batch: Batch, noise: Any, due: Due = EVERYTHING) -> Losses:
        mean, log_std = self.actor(batch.observation)
        return joined(self.td_losses(batch, noise, due), self.actor_losses(batch, mean, log_std, noise[1]))
