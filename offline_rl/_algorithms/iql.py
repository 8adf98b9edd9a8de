"""Implicit Q-learning (Kostrikov, Nair and Levine 2022), for continuous or discrete actions."""

import torch
from torch import Tensor

from offline_rl._algorithms.adam import Adam
from offline_rl._algorithms.base import EVERYTHING, CriticAlgorithm, Due, Losses, joined
from offline_rl._algorithms.gaussians import gaussian_log_density
from offline_rl._batch import Batch
from offline_rl._config.settings import IQLSettings
from offline_rl._nets.encoder import Shapes
from offline_rl._nets.heads import CategoricalActor, GaussianActor, Network, chosen, critics_for


def expectile_loss(advantage: Tensor, expectile: float) -> Tensor:
    """Squared error that weighs a value below Q by `expectile`, and one above by the rest. [B] -> [B]."""
    weight = (expectile - (advantage < 0).to(advantage.dtype)).abs()
    return weight * advantage.square()


def advantage_weight(advantage: Tensor, inverse_temperature: float, max_weight: float) -> Tensor:
    """How much the actor imitates each logged action. [B] -> [B]."""
    return (inverse_temperature * advantage.detach()).exp().clamp(max=max_weight)


class IQL(CriticAlgorithm):
    settings: IQLSettings

    def __init__(self, settings: IQLSettings, shapes: Shapes, generator: torch.Generator) -> None:
        super().__init__(settings, shapes, generator)
        kind = CategoricalActor if shapes.discrete else GaussianActor
        self.actor = kind(shapes, settings.hidden_width, settings.actor_layers)
        self.critics = critics_for(shapes, settings.hidden_width, settings.critic_layers)
        self.state_value = Network(shapes, settings.hidden_width, settings.critic_layers, outputs=1)
        self.actor.initialise(generator, last_gain=0.01)
        self.critics.initialise(generator)
        self.state_value.initialise(generator)
        self.target_critics = self.target_of(self.critics)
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

    def next_value(self, batch: Batch, noise: list[Tensor]) -> Tensor:
        return self.state_value.outputs(batch.next_observation).view(-1)

    def log_density(self, batch: Batch, noise: list[Tensor]) -> Tensor:
        policy = self.actor(batch.observation, noise)
        if self.actor.shapes.discrete:
            return chosen(policy, batch.action)
        return gaussian_log_density(policy[0], policy[1], batch.action)

    def losses(self, batch: Batch, noise: list[Tensor], due: Due = EVERYTHING) -> Losses:
        settings, td = self.settings, self.td_losses(batch, noise, due)
        with torch.no_grad():
            target_q = self.target_critics(batch.observation, batch.action).amin(dim=0)
        value = self.state_value.outputs(batch.observation).view(-1)
        advantage = target_q - value
        weight = advantage_weight(advantage, settings.inverse_temperature, settings.max_weight)
        losses = {
            "value_loss": expectile_loss(advantage, settings.expectile).mean(),
            "actor_loss": -(weight * self.log_density(batch, noise)).mean(),
        }
        return joined(td, (losses, {"value": value.detach().mean(), "advantage_weight": weight.mean()}))
