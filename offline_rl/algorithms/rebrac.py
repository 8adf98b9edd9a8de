"""ReBRAC (Tarasov, Kurenkov, Nikulin and Kolesnikov 2023): TD3 with a cloning penalty in the backup too."""

from typing import ClassVar

from torch import Tensor

from offline_rl._core.batch import Batch, BatchSpec
from offline_rl._core.random import Random
from offline_rl._core.values import NonNegative
from offline_rl.algorithms.base import CriticAlgorithm, Losses
from offline_rl.algorithms.td3bc import TD3Settings, scaled_mean, smoothed
from offline_rl.nets import Critics, DeterministicActor, Spaces, frozen


class ReBRACSettings(TD3Settings):
    """The defaults are the paper's for locomotion. The two cloning weights are its choice for Hopper medium."""

    DEFAULTS: ClassVar = {
        "batch_size": 1024,
        "actor_layers": 3,
        "critic_layers": 3,
        "critic_layer_norm": True,
        "actor_learning_rate": 1e-3,
        "critic_learning_rate": 1e-3,
        "normalize_observations": False,
    }

    actor_cloning_weight: NonNegative = 0.01
    """Weight of the squared distance to the logged action in the actor's loss (the paper's beta 1)."""
    critic_cloning_weight: NonNegative = 0.01
    """Weight of the squared distance to the logged next action in the TD target (the paper's beta 2)."""


class ReBRAC(CriticAlgorithm):
    settings: ReBRACSettings
    needs = BatchSpec(fields=("next", "next_action"))

    def __init__(self, settings: ReBRACSettings, spaces: Spaces) -> None:
        super().__init__(settings, spaces)
        self.actor = DeterministicActor(spaces, self.actor_architecture, settings.exploration_noise)
        self.critics = Critics(spaces, self.critic_architecture, self.critic_count(), last_gain=0.01)
        self.target_actor, self.target_critics = self.target_of(self.actor), self.target_of(self.critics)

    def draw_noise(self, batch: Batch, random: Random) -> Tensor:
        return random.normal(*batch["action"].shape)

    def next_value(self, batch: Batch, noise: Tensor) -> Tensor:
        following = batch["next"]
        action = smoothed(self.target_actor(following["observation"]), noise, self.settings)
        distance = following["has_action"].squeeze(-1) * (action - following["action"]).square().sum(dim=-1)
        q = self.target_critics(following["observation"], action).amin(dim=0)
        return q - self.settings.critic_cloning_weight * distance

    def losses(self, batch: Batch, noise: Tensor) -> Losses:
        losses, metrics = self.td_losses(batch, noise)
        if self.every(self.settings.actor_update_every):
            action = self.actor(batch["observation"])
            with frozen(self.critics):
                q = self.critics(batch["observation"], action).min(dim=0).values
            distance = (action - batch["action"]).square().sum(dim=-1).mean()
            losses["actor_loss"] = self.settings.actor_cloning_weight * distance - scaled_mean(q)
            metrics["cloning"] = distance.detach()
        return losses, metrics
