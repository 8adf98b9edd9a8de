"""Learning to reach any state of the data: GCBC and GCIQL, as in OGBench (Park, Frans, Eysenbach and Levine 2025)."""

import math
from typing import Annotated, ClassVar

import torch
from pydantic import Field
from torch import Tensor

from offline_rl._core.batch import Batch, BatchSpec, Goals
from offline_rl._core.errors import OfflineRLError
from offline_rl._core.random import Random
from offline_rl._core.values import Fraction, NonNegative, Positive, Whole
from offline_rl._settings.schema import ActorSettings, Layers, OfflineSettings
from offline_rl.algorithms.base import DataSummary, Losses, Metrics, TargetAlgorithm, action_errors
from offline_rl.algorithms.iql import expectile_loss
from offline_rl.nets import Network, Spaces, critics_for, frozen
from offline_rl.nets.actors import chosen
from offline_rl.nets.goal_actor import GoalActor

VALUE_GOALS = Goals(current=0.2, future=0.5, random=0.3, geometric=True)
MOST_WEIGHT = 100


class GCBCSettings(ActorSettings, OfflineSettings):
    """The defaults are OGBench's."""

    DEFAULTS: ClassVar = {
        "batch_size": 1024,
        "hidden_width": 512,
        "actor_layers": 3,
        "activation": "gelu",
        "normalize_observations": False,
    }

    random_goals: Fraction = 0
    """Share of the actor's goals that come from anywhere in the data; the others come later in the episode."""

    def unused(self, discrete: bool, online: bool) -> set[str]:
        return super().unused(discrete, online) | {"discount"}


class GCBC(TargetAlgorithm):
    settings: GCBCSettings
    actor: GoalActor
    actions = ("continuous", "discrete")
    uses_rewards = False

    def __init__(self, settings: GCBCSettings, spaces: Spaces) -> None:
        super().__init__(settings, spaces)
        goals = Goals(future=1 - settings.random_goals, random=settings.random_goals)
        self.needs, self.actor = BatchSpec((), goals={"goal": goals}), GoalActor(spaces, self.actor_architecture)

    @classmethod
    def check(cls, settings: GCBCSettings, spaces: Spaces) -> None:
        if spaces.frames > 1:
            raise OfflineRLError("A goal is one observation, so frames cannot be stacked. Set frame_stack=1.")

    def fit_to_data(self, data: DataSummary) -> None:
        self.actor.fit_units(data.observation_mean, data.observation_std)

    def log_prob(self, outputs: Tensor, action: Tensor) -> Tensor:
        """A continuous action's spread is fixed at 1."""
        if self.spaces.discrete:
            return chosen(outputs.log_softmax(dim=-1), action)
        return -0.5 * ((outputs - action).square() + math.log(2 * math.pi)).sum(dim=-1)

    def losses(self, batch: Batch, noise: Random) -> Losses:
        outputs = self.actor(self.actor.joined(batch["observation"], batch["goal"]))
        return {"actor_loss": -self.log_prob(outputs, batch["action"]).mean()}, {}

    def validation_errors(self, batch: Batch, random: Random) -> Metrics:
        ours = self.actor.choose(self.actor.joined(batch["observation"], batch["goal"]))
        return {"action_error": action_errors(ours, batch["action"])}


class GCIQLSettings(GCBCSettings):
    expectile: Annotated[float, Field(gt=0, lt=1)] = 0.9
    """Expectile of Q that the value network fits."""
    n_step: Annotated[int, Field(ge=1, le=1000), Whole] = 1
    """Most steps that a TD target follows before it bootstraps."""
    cloning_weight: NonNegative = 0.3
    """Continuous actions: weight of cloning, against Q over its size. OGBench has 0.003 on PointMaze, and 1 on Cube."""
    inverse_temperature: NonNegative = 3
    """Discrete actions: factor on the advantage in the actor's weights."""
    critic_layers: Layers = 3
    """Hidden layers in each critic and in the value network."""
    critic_learning_rate: Positive = 3e-4
    """Adam's step size for the critics and the value network."""
    target_update_rate: Fraction = 0.005
    """Fraction of the way that the target critics move to the trained ones, in each update."""

    def unused(self, discrete: bool, online: bool) -> set[str]:
        return super().unused(discrete, online) - {"discount"} | {
            "cloning_weight" if discrete else "inverse_temperature"
        }


class GCIQL(GCBC):
    """Each step costs 1 until the goal is reached. The data's own rewards and terminations are not used."""

    settings: GCIQLSettings

    def __init__(self, settings: GCIQLSettings, spaces: Spaces) -> None:
        super().__init__(settings, spaces)
        self.needs = BatchSpec(("next", "done"), goals={**self.needs.goals, "value_goal": VALUE_GOALS})
        architecture = self.architecture(settings.critic_layers, layer_norm=True)
        self.critics = critics_for(self.actor.spaces, architecture)
        self.state_value = Network(self.actor.spaces, architecture, outputs=1)
        self.target_critics = self.target_of(self.critics)

    @classmethod
    def check(cls, settings: GCBCSettings, spaces: Spaces) -> None:
        super().check(settings, spaces)
        if settings.discount == 1:
            raise OfflineRLError("With discount=1, a goal that is never reached has no finite cost. Lower it.")

    def losses(self, batch: Batch, noise: Random) -> Losses:
        settings, joined, action = self.settings, self.actor.joined, batch["action"]
        now, following = (
            joined(one, batch["value_goal"]) for one in (batch["observation"], batch["next", "observation"])
        )
        with torch.no_grad():
            target = self._td_target(batch, self.state_value(following).view(-1))
            target_q = self.target_critics(now, action).amin(dim=0)
        q, value = self.critics(now, action), self.state_value(now).view(-1)
        losses = {
            "td_loss": (q - target).square().sum(dim=0).mean(),
            "value_loss": expectile_loss(target_q - value, settings.expectile).mean(),
            "actor_loss": self._actor_loss(joined(batch["observation"], batch["goal"]), action),
        }
        return losses, {"goal_q": q.detach().mean(), "goal_value": value.detach().mean()}

    def _td_target(self, batch: Batch, next_value: Tensor) -> Tensor:
        distance, steps = batch["value_goal_distance"][:, 0], batch["steps_to_next_obs"][:, 0]
        on_the_way, discount = (distance >= 0) & (distance < steps), self.settings.discount
        left = discount ** torch.where(on_the_way, distance, steps).to(next_value.dtype)
        return ~on_the_way * left * next_value - (1 - left) / (1 - discount)

    def _actor_loss(self, inputs: Tensor, action: Tensor) -> Tensor:
        log_prob = self.log_prob(outputs := self.actor(inputs), action)
        if self.spaces.discrete:
            with torch.no_grad():
                advantage = self.critics(inputs, action).amin(dim=0) - self.state_value(inputs).view(-1)
            return -((self.settings.inverse_temperature * advantage).exp().clamp(max=MOST_WEIGHT) * log_prob).mean()
        with frozen(self.critics):
            q = self.critics(inputs, outputs.clamp(-1, 1)).amin(dim=0)
        return -q.mean() / (q.detach().abs().mean() + 1e-6) - self.settings.cloning_weight * log_prob.mean()
