"""Advantage-weighted actor-critic (Nair, Gupta, Dalal and Levine 2020), with the weights as CORL computes them.

offline-rl train awac.py:AWAC --dataset builtin/hopper/medium-v0 --preset quick
"""

import torch
from pydantic import Field
from tensordict import TensorDict
from torch import Tensor

from offline_rl.algorithms import ActorSettings, CriticAlgorithm, CriticSettings, OfflineSettings, Random
from offline_rl.nets import Critics, GaussianActor, Spaces


class AWACSettings(CriticSettings, ActorSettings, OfflineSettings):
    temperature: float = Field(1 / 3, gt=0)
    """Advantage, in units of Q, at which a logged action's weight grows by a factor of e (the paper's lambda)."""
    max_weight: float = Field(100, gt=0)
    """Upper limit on a logged action's weight."""


class AWAC(CriticAlgorithm):
    settings: AWACSettings

    def __init__(self, settings: AWACSettings, spaces: Spaces) -> None:
        super().__init__(settings, spaces)
        self.actor = GaussianActor(spaces, self.actor_architecture)
        self.critics = Critics(spaces, self.critic_architecture, self.critic_count())
        self.target_critics = self.target_of(self.critics)

    def next_value(self, batch: TensorDict, noise: Random) -> Tensor:
        """The critics back up the lower target value of an action that the policy draws."""
        observation = batch["next", "observation"]
        action = self.actor.sample(observation, noise).clamp(-1, 1)
        return self.target_critics(observation, action).amin(dim=0)

    def losses(self, batch: TensorDict, noise: Random) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        observation = batch["observation"]
        action = batch["action"]
        losses, metrics = self.td_losses(batch, noise)

        # The actor imitates each logged action, more so where the critics rate it above the policy's own.
        with torch.no_grad():
            policy_action = self.actor.sample(observation, noise).clamp(-1, 1)
            logged_q = self.critics(observation, action).amin(dim=0)
            policy_q = self.critics(observation, policy_action).amin(dim=0)
            weight = ((logged_q - policy_q) / self.settings.temperature).exp().clamp(max=self.settings.max_weight)
        losses["actor_loss"] = -(weight * self.actor.log_prob(observation, action)).mean()
        return losses, metrics | {"advantage_weight": weight.mean()}
