"""Deep Q-learning (Mnih et al. 2015), with the double backup (van Hasselt, Guez and Silver 2016)."""

from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import smooth_l1_loss

from offline_rl._core.batch import Batch
from offline_rl._core.random import Random
from offline_rl._settings.schema import CriticSettings, ScratchSettings
from offline_rl.algorithms.base import CriticAlgorithm, Losses
from offline_rl.algorithms.shared import ImageSettings
from offline_rl.nets import DiscreteCritics, Spaces


class DQNSettings(ImageSettings, CriticSettings, ScratchSettings):
    """The defaults are our choice for small tasks. The atari preset has the published ones."""

    DEFAULTS: ClassVar = {"env": "CartPole-v1", "steps": 100_000, "epsilon_env_steps": 10_000}

    double_backup: bool = True
    """Choose the backed-up action with the trained network, not the target one."""


class DQN(CriticAlgorithm):
    settings: DQNSettings
    critics: DiscreteCritics
    actions: ClassVar[tuple[str, ...]] = ("discrete",)

    def __init__(self, settings: DQNSettings, spaces: Spaces) -> None:
        super().__init__(settings, spaces)
        self.critics = DiscreteCritics(spaces, self.critic_architecture, self.critic_count(usual=1))
        self.target_critics = self.target_of(self.critics)
        self.actor = self.critics

    def actor_parameters(self) -> list[nn.Parameter]:
        return []

    def next_value(self, batch: Batch, noise: Random) -> Tensor:
        following = batch["next", "observation"]
        if getattr(self.settings, "double_backup", True):
            return self.target_critics(following, self.critics.act(following)).amin(dim=0)
        return self.target_critics.values(following).amin(dim=0).amax(dim=-1)

    def td_loss(self, error: Tensor) -> Tensor:
        """The Huber loss."""
        return smooth_l1_loss(error, torch.zeros_like(error), reduction="none")

    def td_priority(self, error: Tensor) -> Tensor:
        return error.abs().clamp(max=1)

    def losses(self, batch: Batch, noise: Random) -> Losses:
        return self.td_losses(batch, noise)
