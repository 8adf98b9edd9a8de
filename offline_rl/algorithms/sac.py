"""Soft actor-critic (Haarnoja et al. 2018), and its offline forms SAC-N and EDAC (An, Moon, Kim and Song 2021).

The offline forms are made cautious by the minimum of many critics.
"""

import math
from typing import Annotated, Any, ClassVar

import torch
from torch import Tensor, nn

from offline_rl._core.batch import Batch
from offline_rl._core.errors import OfflineRLError
from offline_rl._core.random import Random
from offline_rl._core.values import NonNegative, Nullable, Positive, PositiveCount
from offline_rl._settings.schema import ActorSettings, CriticSettings, OfflineSettings, PriorDataSettings
from offline_rl.algorithms.base import CriticAlgorithm, Losses
from offline_rl.algorithms.shared import ContinuousSettings
from offline_rl.nets import Critics, Spaces, SquashedGaussianActor, frozen
from offline_rl.nets.distributions import squashed_sample


class EntropySettings(ActorSettings):
    initial_entropy_weight: Positive = 1
    """Weight of the actor's entropy bonus at the start; it is then learned."""


def soft_actor_losses(objective: Tensor, log_density: Tensor, log_weight: Tensor, action_size: int) -> Losses:
    """The actor raises `objective` [B] plus its entropy, whose weight is steered towards an entropy of -action_size."""
    weight = log_weight.detach().exp()
    entropy = -log_density.mean()
    losses = {
        "actor_loss": -weight * entropy - objective.mean(),
        "entropy_weight_loss": log_weight * (entropy.detach() + action_size),
    }
    return losses, {"entropy": entropy.detach(), "entropy_weight": weight}


class SACSettings(ContinuousSettings, CriticSettings, EntropySettings, PriorDataSettings):
    """The defaults are those of the authors' code (rail-berkeley/softlearning)."""

    DEFAULTS: ClassVar = {"warmup_env_steps": 10_000}

    backup_critics: Annotated[PositiveCount | None, Nullable] = None
    """Back up the lowest of this many critics, drawn at each update, and let the actor follow the mean of all."""
    actor_period: PositiveCount = 1
    """Updates of the critics for each one of the actor and its entropy weight."""


class SAC(CriticAlgorithm):
    settings: SACSettings
    critics: Critics

    def __init__(self, settings: SACSettings, spaces: Spaces) -> None:
        super().__init__(settings, spaces)
        self.actor = SquashedGaussianActor(spaces, self.actor_architecture)
        self.critics = Critics(spaces, self.critic_architecture, self.critic_count())
        self.target_critics = self.target_of(self.critics)
        self.log_entropy_weight = nn.Parameter(torch.tensor(math.log(settings.initial_entropy_weight)))
        # The offline forms lack these settings.
        self.backup_critics = getattr(settings, "backup_critics", None)
        self.actor_period = getattr(settings, "actor_period", 1)

    @classmethod
    def check(cls, settings: Any, spaces: Spaces) -> None:
        critics = 2 if settings.critics == "auto" else settings.critics
        if (getattr(settings, "backup_critics", None) or 0) > critics:
            raise OfflineRLError(f"backup_critics is more than the {critics} critics. Lower it, or raise `critics`.")

    def actor_parameters(self) -> list[nn.Parameter]:
        return [*self.actor.parameters(), self.log_entropy_weight]

    def draw_noise(self, batch: Batch, random: Random) -> Any:
        """[B, A] normal for the backup and for the actor; then, with `backup_critics`, a lot for each critic."""
        normal = random.normal(2, *batch["action"].shape)
        return [*normal, random.uniform(self.critics.members)] if self.backup_critics else normal

    def next_value(self, batch: Batch, noise: Tensor) -> Tensor:
        mean, log_std = self.actor(batch["next", "observation"])
        action, log_density = squashed_sample(mean, log_std, noise[0])
        q = self.target_critics(batch["next", "observation"], action)
        if self.backup_critics:
            q = q.index_select(0, noise[2].topk(self.backup_critics).indices)
        return q.amin(dim=0) - self.log_entropy_weight.exp() * log_density

    def losses(self, batch: Batch, noise: Tensor) -> Losses:
        losses, metrics = self.td_losses(batch, noise)
        if self.actor_period > 1 and not self.every(self.actor_period):
            return losses, metrics

        mean, log_std = self.actor(batch["observation"])
        action, log_density = squashed_sample(mean, log_std, noise[1])
        if self.backup_critics:
            with frozen(self.critics):
                q = self.critics(batch["observation"], action).mean(dim=0)
        else:
            q = self.critics.lowest(batch["observation"], action)
        actor_losses, entropies = soft_actor_losses(q, log_density, self.log_entropy_weight, self.spaces.action_size)
        return losses | actor_losses, metrics | entropies


class SACNSettings(ContinuousSettings, CriticSettings, EntropySettings, OfflineSettings):
    """The defaults are CORL's for HalfCheetah. On Hopper it takes 500 critics, and 50 for EDAC."""

    DEFAULTS: ClassVar = {
        "steps": 3_000_000,
        "critics": 10,
        "actor_layers": 3,
        "critic_layers": 3,
        "normalize_observations": False,
    }


class SACN(SAC):
    settings: SACNSettings  # type: ignore[assignment]


class EDACSettings(SACNSettings):
    diversity_weight: NonNegative = 1
    """Weight of the term that turns the critics' gradients in the action away from one another; the paper's η."""


class EDAC(SACN):
    settings: EDACSettings

    @classmethod
    def check(cls, settings: EDACSettings, spaces: Spaces) -> None:
        if settings.critics == 1:
            raise OfflineRLError("EDAC makes critics differ, so it needs at least two. Raise `critics`.")

    def td_losses(self, batch: Batch, noise: Tensor) -> Losses:
        """One pass through the critics serves the TD loss and their gradients."""
        count = self.critics.members
        observations = batch["observation"].expand(count, -1, -1)
        actions = batch["action"].expand(count, -1, -1)
        q, pull_back, *_ = torch.func.vjp(lambda action: self.critics(observations, action, per_member=True), actions)
        (slopes,) = pull_back(torch.ones_like(q))
        directions = slopes / (torch.linalg.vector_norm(slopes, dim=-1, keepdim=True) + 1e-10)
        # The sum over pairs of different critics, without the matrix of all pairs.
        alignment = (directions.sum(dim=0).square().sum() - directions.square().sum()) / q.shape[1]
        losses = {"diversity_loss": self.settings.diversity_weight * alignment / (count - 1)}
        if not self.fits_td_target:
            return losses, {}
        losses["td_loss"] = self.td_loss(q - self.td_target(batch, noise)).sum(dim=0).mean()
        return losses, {"q": q.detach().mean()}
