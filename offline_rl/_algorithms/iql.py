"""Implicit Q-learning (Kostrikov, Nair and Levine 2022)."""

import torch
from torch import Tensor

from offline_rl._algorithms.adam import Adam
from offline_rl._algorithms.base import Algorithm, Metrics, frozen_copy, summed
from offline_rl._algorithms.gaussians import gaussian_log_density
from offline_rl._batch import Batch
from offline_rl._config.settings import IQLSettings
from offline_rl._nets.heads import Critics, GaussianActor
from offline_rl._nets.mlp import StackedMLP


def expectile_loss(advantage: Tensor, expectile: float) -> Tensor:
    """Squared error that weighs a value below Q by `expectile`, and one above by the rest. [B] -> [B]."""
    weight = (expectile - (advantage < 0).to(advantage.dtype)).abs()
    return weight * advantage.square()


def advantage_weight(advantage: Tensor, inverse_temperature: float, max_weight: float) -> Tensor:
    """How much the actor imitates each logged action. [B] -> [B]."""
    return (inverse_temperature * advantage.detach()).exp().clamp(max=max_weight)


class IQL(Algorithm):
    settings: IQLSettings
    actor: GaussianActor

    def __init__(
        self, settings: IQLSettings, observation_size: int, action_size: int, generator: torch.Generator
    ) -> None:
        super().__init__(settings, observation_size, action_size, generator)
        self.actor = GaussianActor(observation_size, action_size, settings.hidden_width, settings.actor_layers)
        self.critics = Critics(observation_size, action_size, settings.hidden_width, settings.critic_layers)
        self.state_value = StackedMLP(1, observation_size, settings.hidden_width, settings.critic_layers, 1)
        self.actor.mlp.initialise(generator, "uniform", last_gain=0.01)
        self.critics.mlp.initialise(generator, "uniform", last_gain=1)
        self.state_value.initialise(generator, "uniform", last_gain=1)
        self.target_critics = frozen_copy(self.critics)
        self.optimiser = Adam(
            actor=(self.actor.parameters(), settings.actor_learning_rate),
            critics=([*self.critics.parameters(), *self.state_value.parameters()], settings.critic_learning_rate),
        )

    def draw_noise(self, batch: Batch, generator: torch.Generator | None) -> list[Tensor]:
        """The actor's dropout factors, [B, width] for each hidden layer; none without dropout."""
        keep = 1 - self.settings.actor_dropout
        if keep == 1:
            return []
        shape = self.settings.actor_layers, len(batch.reward), self.settings.hidden_width
        return list(batch.reward.new_empty(shape).bernoulli_(keep, generator=generator) / keep)

    def losses(self, batch: Batch, noise: list[Tensor]) -> tuple[Metrics, Metrics]:
        """The losses to minimise, and other figures to log."""
        settings = self.settings
        with torch.no_grad():
            target_q = self.target_critics(batch.observation, batch.action).amin(dim=0)
            next_value = self.state_value(batch.next_observation).view(-1)
            td_target = batch.reward.addcmul(batch.continues, next_value, value=settings.discount)

        q = self.critics(batch.observation, batch.action)
        value = self.state_value(batch.observation).view(-1)
        advantage = target_q - value
        weight = advantage_weight(advantage, settings.inverse_temperature, settings.max_weight)
        mean, log_std = self.actor(batch.observation, noise)
        log_density = gaussian_log_density(mean, log_std, batch.action)

        losses = {
            "td_loss": (q - td_target).square().sum(dim=0).mean(),
            "value_loss": expectile_loss(advantage, settings.expectile).mean(),
            "actor_loss": -(weight * log_density).mean(),
        }
        return losses, {"q": q.detach().mean(), "value": value.detach().mean(), "advantage_weight": weight.mean()}

    def backward(self, batch: Batch, noise: list[Tensor]) -> Metrics:
        losses, figures = self.losses(batch, noise)
        summed(losses.values()).backward()
        return {name: loss.detach() for name, loss in losses.items()} | figures
