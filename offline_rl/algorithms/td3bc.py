"""TD3 with a cloning term in the actor's loss: TD3+BC (Fujimoto and Gu 2021).

ReBRAC (Tarasov, Kurenkov, Nikulin and Kolesnikov 2023) has such a term in the backup too.
"""

from typing import ClassVar

from torch import Tensor
from torch.nn.functional import mse_loss

from offline_rl._core.batch import Batch, BatchSpec
from offline_rl._core.random import Random
from offline_rl._core.values import NonNegative, PositiveCount
from offline_rl._settings.schema import ActorSettings, CriticSettings, OfflineSettings
from offline_rl.algorithms.base import CriticAlgorithm, Losses
from offline_rl.algorithms.shared import ContinuousSettings
from offline_rl.nets import Critics, DeterministicActor, Spaces, frozen


class TD3Settings(ContinuousSettings, CriticSettings, ActorSettings, OfflineSettings):
    DEFAULTS: ClassVar = {"target_update_every": 2}

    actor_update_every: PositiveCount = 2
    """Updates between steps of the actor."""
    backup_noise: NonNegative = 0.2
    """Standard deviation of the noise on the backed-up action, in half-ranges of the action."""
    backup_noise_limit: NonNegative = 0.5
    """Limit on that noise, in half-ranges of the action."""
    exploration_noise: NonNegative = 0.1
    """Fine-tuning: standard deviation of the noise on the actions taken, in half-ranges of the action."""

    def unused(self, discrete: bool, online: bool) -> set[str]:
        return super().unused(discrete, online) | (set() if online else {"exploration_noise"})


class TD3BCSettings(TD3Settings):
    """The defaults are the paper's, as CORL has them."""

    value_weight: NonNegative = 2.5
    """Weight of Q, over its mean size, against the cloning term in the actor's loss (the paper's alpha)."""


def scaled_mean(q: Tensor) -> Tensor:
    """Mean Q over mean |Q|, so that the cloning term's weight does not depend on the size of the rewards."""
    return q.mean() / q.detach().abs().mean().clamp(min=1e-8)


class _TD3(CriticAlgorithm):
    settings: TD3Settings
    CRITIC_GAIN: ClassVar[float] = 1

    def __init__(self, settings: TD3Settings, spaces: Spaces) -> None:
        super().__init__(settings, spaces)
        self.actor = DeterministicActor(spaces, self.actor_architecture, settings.exploration_noise)
        self.critics = Critics(spaces, self.critic_architecture, self.critic_count(), last_gain=self.CRITIC_GAIN)
        self.target_actor = self.target_of(self.actor)
        self.target_critics = self.target_of(self.critics)

    def draw_noise(self, batch: Batch, random: Random) -> Tensor:
        return random.normal(*batch["action"].shape)

    def next_action(self, batch: Batch, noise: Tensor) -> Tensor:
        """The target actor's action with clipped noise, so that the backup cannot exploit a narrow peak of Q."""
        limit = self.settings.backup_noise_limit
        action = self.target_actor(batch["next", "observation"])
        return (action + (self.settings.backup_noise * noise).clamp(-limit, limit)).clamp(-1, 1)


class TD3BC(_TD3):
    settings: TD3BCSettings

    def next_value(self, batch: Batch, noise: Tensor) -> Tensor:
        return self.target_critics(batch["next", "observation"], self.next_action(batch, noise)).amin(dim=0)

    def losses(self, batch: Batch, noise: Tensor) -> Losses:
        losses, metrics = self.td_losses(batch, noise)
        if self.every(self.settings.actor_update_every):
            action = self.actor(batch["observation"])
            with frozen(self.critics, first_only=True):
                q = self.critics(batch["observation"], action)[0]
            cloning = mse_loss(action, batch["action"])
            losses["actor_loss"] = cloning - self.settings.value_weight * scaled_mean(q)
            metrics["cloning"] = cloning.detach()
        return losses, metrics


class ReBRACSettings(TD3Settings):
    """The defaults are CORL's for Hopper medium. The paper tunes the two cloning weights for each dataset."""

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


class ReBRAC(_TD3):
    settings: ReBRACSettings
    needs = BatchSpec(fields=("next", "next_action"))
    CRITIC_GAIN = 0.01

    def next_value(self, batch: Batch, noise: Tensor) -> Tensor:
        following = batch["next"]
        action = self.next_action(batch, noise)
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
