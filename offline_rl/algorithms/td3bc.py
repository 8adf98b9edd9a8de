"""TD3 with a cloning term in the actor's loss (Fujimoto and Gu 2021)."""

from typing import ClassVar

from torch import Tensor
from torch.nn.functional import mse_loss

from offline_rl._core.batch import Batch
from offline_rl._core.random import Random
from offline_rl._core.values import NonNegative, PositiveCount
from offline_rl._settings.schema import ActorSettings, CriticSettings, OfflineSettings
from offline_rl.algorithms.base import CriticAlgorithm, Losses
from offline_rl.nets import Critics, DeterministicActor, Spaces, frozen


class TD3Settings(CriticSettings, ActorSettings, OfflineSettings):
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
    """The defaults are the paper's."""

    value_weight: NonNegative = 2.5
    """Weight of Q, over its mean size, against the cloning term in the actor's loss (the paper's alpha)."""


def smoothed(action: Tensor, noise: Tensor, settings: TD3Settings) -> Tensor:
    """The action with clipped noise, so that the backup cannot exploit a narrow peak of Q."""
    limit = settings.backup_noise_limit
    return (action + (settings.backup_noise * noise).clamp(-limit, limit)).clamp(-1, 1)


def scaled_mean(q: Tensor) -> Tensor:
    """Mean Q over mean |Q|, so that the cloning term's weight does not depend on the size of the rewards."""
    return q.mean() / q.detach().abs().mean().clamp(min=1e-8)


class TD3BC(CriticAlgorithm):
    settings: TD3BCSettings

    def __init__(self, settings: TD3BCSettings, spaces: Spaces) -> None:
        super().__init__(settings, spaces)
        self.actor = DeterministicActor(spaces, self.actor_architecture, settings.exploration_noise)
        self.critics = Critics(spaces, self.critic_architecture, self.critic_count())
        self.target_actor, self.target_critics = self.target_of(self.actor), self.target_of(self.critics)

    def draw_noise(self, batch: Batch, random: Random) -> Tensor:
        return random.normal(*batch["action"].shape)

    def next_value(self, batch: Batch, noise: Tensor) -> Tensor:
        following = batch["next", "observation"]
        action = smoothed(self.target_actor(following), noise, self.settings)
        return self.target_critics(following, action).amin(dim=0)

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
