"""TD3 with a cloning term in the actor's loss (Fujimoto and Gu 2021)."""

import abc

import torch
from torch import Tensor
from torch.nn.functional import mse_loss

from offline_rl._algorithms.adam import Adam
from offline_rl._algorithms.base import EVERYTHING, CriticAlgorithm, Due, Losses, joined
from offline_rl._batch import Batch
from offline_rl._config.settings import TD3BCSettings, TD3Settings
from offline_rl._nets.encoder import Shapes
from offline_rl._nets.heads import Actor, Critics


class TD3(CriticAlgorithm):
    """What TD3+BC and ReBRAC share: a deterministic actor that steps less often, and a smoothed backup."""

    LAYER_NORM = False
    settings: TD3Settings
    critics: Critics

    def __init__(self, settings: TD3Settings, shapes: Shapes, generator: torch.Generator) -> None:
        super().__init__(settings, shapes, generator)
        self.actor = Actor(shapes, settings.hidden_width, settings.actor_layers)
        self.critics = Critics(shapes, settings.hidden_width, settings.critic_layers, layer_norm=self.LAYER_NORM)
        self.actor.initialise(generator, last_gain=0.01)
        self.critics.initialise(generator, last_gain=0.01 if self.LAYER_NORM else 1)
        self.target_actor, self.target_critics = self.target_of(self.actor), self.target_of(self.critics)
        self.optimiser = Adam(
            actor=(self.actor.parameters(), settings.actor_learning_rate),
            critics=(self.critics.parameters(), settings.critic_learning_rate),
        )

    def due(self, step: int) -> Due:
        return super().due(step)._replace(actor=step % self.settings.actor_update_every == 0)

    def draw_noise(self, batch: Batch, generator: torch.Generator | None) -> Tensor:
        return torch.empty_like(batch.action).normal_(generator=generator)

    def backup_action(self, batch: Batch, noise: Tensor) -> Tensor:
        limit = self.settings.backup_noise_limit
        smoothing = (self.settings.backup_noise * noise).clamp(-limit, limit)
        return (self.target_actor.act(batch.next_observation) + smoothing).clamp(-1, 1)

    @abc.abstractmethod
    def actor_losses(self, batch: Batch) -> Losses: ...

    def losses(self, batch: Batch, noise: Tensor, due: Due = EVERYTHING) -> Losses:
        return joined(self.td_losses(batch, noise, due), self.actor_losses(batch) if due.actor else ({}, {}))


def scaled_mean(q: Tensor) -> Tensor:
    """Mean Q over mean |Q|, so that the cloning term's weight does not depend on the size of the rewards."""
    return q.mean() / q.detach().abs().mean().clamp(min=1e-8)


class TD3BC(TD3):
    settings: TD3BCSettings

    def next_value(self, batch: Batch, noise: Tensor) -> Tensor:
        return self.target_critics(batch.next_observation, self.backup_action(batch, noise)).amin(dim=0)

    def actor_losses(self, batch: Batch) -> Losses:
        action = self.actor.act(batch.observation)
        q = self.critics(batch.observation, action, frozen=True, first_only=True)
        cloning = mse_loss(action, batch.action)
        return {"actor_loss": cloning - self.settings.value_weight * scaled_mean(q)}, {"cloning": cloning.detach()}
