"""Implicit Q-learning (Kostrikov, Nair and Levine 2022), for continuous or discrete actions."""

from typing import Annotated, ClassVar

import torch
from pydantic import Field
from torch import Tensor

from offline_rl._core.batch import Batch
from offline_rl._core.errors import OfflineRLError
from offline_rl._core.random import Random
from offline_rl._core.values import NonNegative, Positive
from offline_rl._settings.limits import ActionLimitSettings, MeasureLimitSettings
from offline_rl._settings.schema import ActorSettings, CriticSettings, OfflineSettings
from offline_rl.algorithms.base import Losses
from offline_rl.algorithms.constraints import ConstrainedAlgorithm
from offline_rl.algorithms.shared import ImageSettings
from offline_rl.algorithms.trust_region import TrustRegion, TrustRegionSettings
from offline_rl.nets import CategoricalActor, GaussianActor, Network, Spaces, critics_for


class IQLSettings(
    ActionLimitSettings,
    MeasureLimitSettings,
    TrustRegionSettings,
    ImageSettings,
    CriticSettings,
    ActorSettings,
    OfflineSettings,
):
    """The defaults are the authors' for locomotion, but observations are normalised, as in CORL."""

    DEFAULTS: ClassVar = {"reward_scale": "auto", "cosine_schedule": True}

    expectile: Annotated[float, Field(gt=0, lt=1)] = 0.7
    """Expectile of Q that the value network fits; 0.5 is the mean."""
    inverse_temperature: NonNegative = 3
    """Factor on the advantage in the actor's weights, per unit of Q; 0 clones the data."""
    normalize_advantages: bool = False
    """Divide advantages by their standard deviation in the batch, which frees `inverse_temperature` of Q's units."""
    max_weight: Positive = 100
    """Upper limit on the actor's weights."""
    actor_dropout: Annotated[float, Field(ge=0, lt=1)] = 0
    """Probability of dropping each of the actor's hidden units in training."""


def expectile_loss(advantage: Tensor, expectile: float) -> Tensor:
    """Squared error that weighs a value below Q by `expectile`, and one above by the rest. [B] -> [B]."""
    weight = (expectile - (advantage < 0).to(advantage.dtype)).abs()
    return weight * advantage.square()


class IQL(ConstrainedAlgorithm):
    settings: IQLSettings
    actor: GaussianActor | CategoricalActor
    actions = ("continuous", "discrete")

    def __init__(self, settings: IQLSettings, spaces: Spaces) -> None:
        super().__init__(settings, spaces)
        kind = CategoricalActor if spaces.discrete else GaussianActor
        self.actor = kind(spaces, self.actor_architecture)
        self.critics = critics_for(spaces, self.critic_architecture, self.critic_count())
        self.state_value = Network(spaces, self.critic_architecture, outputs=1)
        self.target_critics = self.target_of(self.critics)
        self.trust_region = TrustRegion(self) if settings.trust_region and not spaces.discrete else None

    @classmethod
    def check(cls, settings: IQLSettings, spaces: Spaces) -> None:
        if settings.measure_limit and cls.losses is not IQL.losses:
            raise OfflineRLError(f"{cls.__name__} has losses of its own, which may ignore measure_limit. Leave it out.")

    def draw_noise(self, batch: Batch, random: Random) -> list[Tensor]:
        """The actor's dropout factors, [B, width] for each hidden layer; none without dropout."""
        settings = self.settings
        keep = 1 - settings.actor_dropout
        if keep == 1:
            return []
        return list(random.bernoulli(keep, settings.actor_layers, batch.shape[0], settings.hidden_width) / keep)

    def next_value(self, batch: Batch, noise: list[Tensor]) -> Tensor:
        return self.state_value(batch["next", "observation"]).view(-1)

    def advantage_weight(self, advantage: Tensor) -> Tensor:
        """How much the actor imitates each logged action. [B] -> [B]."""
        if self.settings.normalize_advantages:
            advantage = advantage / advantage.std(correction=0).clamp(min=1e-8)
        return (self.settings.inverse_temperature * advantage).exp().clamp(max=self.settings.max_weight)

    def losses(self, batch: Batch, noise: list[Tensor]) -> Losses:
        observation = batch["observation"]
        action = batch["action"]
        losses, metrics = self.td_losses(batch, noise)

        with torch.no_grad():
            target_q = self.target_critics(observation, action).amin(dim=0)
        value = self.state_value(observation).view(-1)
        advantage = target_q - value
        losses["value_loss"] = expectile_loss(advantage, self.settings.expectile).mean()

        advantage = advantage.detach()
        if self.measure_constraints:
            advantage = self.measure_constraints.penalised(self, batch, advantage)
        weight = self.advantage_weight(advantage)
        metrics |= {"value": value.detach().mean(), "advantage_weight": weight.mean()}
        if not self.trust_region:
            losses["actor_loss"] = -(weight * self.actor.log_prob(observation, action, dropout=noise)).mean()
        elif self.every(self.settings.actor_period):
            mean, log_std = self.actor(observation, dropout=noise)
            actor_losses, actor_metrics = self.trust_region.losses(self, batch, mean, log_std, weight)
            losses |= actor_losses
            metrics |= actor_metrics
        return losses, metrics
