"""Soft actor-critic, with a learned entropy weight (Haarnoja et al. 2018)."""

import math
from typing import ClassVar

import torch
from torch import Tensor, nn

from offline_rl._core.batch import Batch
from offline_rl._core.random import Random
from offline_rl._settings.schema import CriticSettings, ScratchSettings
from offline_rl.algorithms.base import CriticAlgorithm, Losses
from offline_rl.algorithms.entropy import EntropySettings, soft_actor_losses
from offline_rl.nets import Critics, Spaces, SquashedGaussianActor
from offline_rl.nets.gaussians import squashed_sample


class SACSettings(CriticSettings, EntropySettings, ScratchSettings):
    """The defaults are the paper's."""

    DEFAULTS: ClassVar = {"warmup_env_steps": 10_000}


class SAC(CriticAlgorithm):
    settings: SACSettings
    critics: Critics

    def __init__(self, settings: SACSettings, spaces: Spaces) -> None:
        super().__init__(settings, spaces)
        self.actor = SquashedGaussianActor(spaces, self.actor_architecture)
        self.critics = Critics(spaces, self.critic_architecture, self.critic_count())
        self.target_critics = self.target_of(self.critics)
        self.log_entropy_weight = nn.Parameter(torch.tensor(math.log(settings.initial_entropy_weight)))

    def actor_parameters(self) -> list[nn.Parameter]:
        return [*self.actor.parameters(), self.log_entropy_weight]

    def draw_noise(self, batch: Batch, random: Random) -> Tensor:
        """[2, B, A] normal, for the backup and for the actor."""
        return random.normal(2, *batch["action"].shape)

    def next_value(self, batch: Batch, noise: Tensor) -> Tensor:
        mean, log_std = self.actor(batch["next", "observation"])
        action, log_density = squashed_sample(mean, log_std, noise[0])
        q = self.target_critics(batch["next", "observation"], action).amin(dim=0)
        return q - self.log_entropy_weight.exp() * log_density

    def losses(self, batch: Batch, noise: Tensor) -> Losses:
        losses, metrics = self.td_losses(batch, noise)

        mean, log_std = self.actor(batch["observation"])
        action, log_density = squashed_sample(mean, log_std, noise[1])
        q = self.critics.lowest(batch["observation"], action)
        of_actor = soft_actor_losses(q, log_density, self.log_entropy_weight, self.spaces.action_size)
        return losses | of_actor[0], metrics | of_actor[1]
