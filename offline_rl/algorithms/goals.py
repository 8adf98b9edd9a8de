"""Learning to reach any state of the data: GCBC and GCIQL, as in OGBench (Park, Frans, Eysenbach and Levine 2025)."""

import dataclasses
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
from offline_rl.algorithms.shared import UndiscountedSettings
from offline_rl.nets import Actor, Architecture, Network, Spaces, critics_for, frozen
from offline_rl.nets.actors import GOAL, LAST_GAIN, State, chosen

VALUE_GOALS = Goals(current=0.2, future=0.5, random=0.3, geometric=True)
MOST_WEIGHT = 100


class GoalSettings(ActorSettings, OfflineSettings):
    """The defaults are OGBench's."""

    DEFAULTS: ClassVar = {
        "batch_size": 1024,
        "hidden_width": 512,
        "actor_layers": 3,
        "activation": "gelu",
        "normalize_observations": False,
    }
    ACTING: ClassVar = ("action_temperature",)

    random_goals: Fraction = 0
    """Share of the actor's goals that come from anywhere in the data; the others come later in the episode."""
    action_temperature: NonNegative = 0.3
    """Discrete actions: the policy draws from the softmax of its logits over this; 0 takes the likeliest choice."""

    def unused(self, discrete: bool, online: bool) -> set[str]:
        return super().unused(discrete, online) | (set() if discrete else {"action_temperature"})


def _goal_fields(spaces: Spaces) -> tuple[slice, slice] | None:
    """Where `achieved_goal` and `desired_goal` lie, if the observation has them, as Gymnasium-Robotics' do."""
    places = {}
    start = 0
    for name, size in spaces.vector_fields:
        places[name] = slice(start, start + size)
        start += size
    achieved = places.get("observation/achieved_goal")
    desired = places.get("observation/desired_goal")
    if achieved and desired and achieved.stop - achieved.start == desired.stop - desired.start:
        return achieved, desired
    return None


class GoalActor(Network, Actor):
    """A goal is another observation's `achieved_goal` where there is such a field, and otherwise a whole observation.

    `self.spaces` are those of an observation that is joined with its goal.
    """

    units: Tensor

    def __init__(self, spaces: Spaces, architecture: Architecture, temperature: float) -> None:
        fields = _goal_fields(spaces)
        doubled = dataclasses.replace(
            spaces, vector_size=2 * spaces.vector_size, images=2 * spaces.images, vector_fields=(), image_names=()
        )
        super().__init__(spaces if fields else doubled, architecture, spaces.action_size, last_gain=LAST_GAIN)
        self.takes_goal = not fields
        self.plain_spaces = spaces
        self.temperature = temperature if spaces.discrete else 0
        if fields:
            self.achieved, self.desired = fields
            size = self.achieved.stop - self.achieved.start
            self.register_buffer("units", torch.stack([torch.ones(size), torch.zeros(size)]))

    def fit_units(self, mean: Tensor, std: Tensor) -> None:
        """Training only sees goals in the units of `achieved_goal`. Older runs normalised `desired_goal` apart."""
        if not self.takes_goal:
            offset = mean[self.desired] - mean[self.achieved]
            self.units.copy_(torch.stack([std[self.desired], offset]) / std[self.achieved])

    def joined(self, observation: Tensor, goal: Tensor) -> Tensor:
        """The network's inputs, given another observation as the goal."""
        if not self.takes_goal:
            return self._with_desired(observation, goal[:, self.achieved])
        size = self.plain_spaces.vector_size
        return torch.cat([observation[:, :size], goal[:, :size], observation[:, size:], goal[:, size:]], dim=1)

    def _with_desired(self, observation: Tensor, goal: Tensor) -> Tensor:
        return torch.cat([observation[:, : self.desired.start], goal, observation[:, self.desired.stop :]], dim=1)

    def _with_own_goal(self, observation: Tensor) -> Tensor:
        return self._with_desired(observation, observation[:, self.desired] * self.units[0] + self.units[1])

    def forward(self, inputs: Tensor) -> Tensor:
        """The action before it is clipped, or the logits of a discrete one."""
        outputs = self.outputs(inputs).squeeze(0)
        return self.spaces.legal_only(inputs, outputs) if self.spaces.discrete else outputs

    def likeliest(self, inputs: Tensor) -> Tensor:
        return self(inputs).argmax(dim=-1) if self.spaces.discrete else self(inputs).clamp(-1, 1)

    @property
    def is_plain(self) -> bool:
        return not (self.takes_goal or self.temperature)

    def act(self, observation: Tensor) -> Tensor:
        return self.likeliest(self._with_own_goal(observation))

    def initial_state(self, count: int) -> State:
        return {GOAL: torch.zeros(count, self.plain_spaces.observation_size)} if self.takes_goal else {}

    def step(
        self, observation: Tensor, reward: Tensor, state: State, random: Random, explore: bool
    ) -> tuple[Tensor, State]:
        inputs = self.joined(observation, state[GOAL]) if self.takes_goal else self._with_own_goal(observation)
        if self.temperature:
            return random.categorical((self(inputs) / self.temperature).softmax(dim=-1)), state
        return self.likeliest(inputs), state


class GCBCSettings(UndiscountedSettings, GoalSettings):
    pass


class GCBC(TargetAlgorithm):
    settings: GCBCSettings
    actor: GoalActor
    actions = ("continuous", "discrete")
    uses_rewards = False

    def __init__(self, settings: GoalSettings, spaces: Spaces) -> None:
        super().__init__(settings, spaces)
        goals = Goals(future=1 - settings.random_goals, random=settings.random_goals)
        self.needs = BatchSpec(fields=(), goals={"goal": goals})
        self.actor = GoalActor(spaces, self.actor_architecture, settings.action_temperature)

    @classmethod
    def check(cls, settings: GoalSettings, spaces: Spaces) -> None:
        if spaces.frames > 1:
            raise OfflineRLError("A goal is one observation, so frames cannot be stacked. Set frame_stack=1.")

    def fit_to_data(self, data: DataSummary) -> None:
        self.actor.fit_units(data.observation_mean, data.observation_std)

    def log_prob(self, outputs: Tensor, action: Tensor) -> Tensor:
        """A continuous action's standard deviation is fixed at 1."""
        if self.spaces.discrete:
            return chosen(outputs.log_softmax(dim=-1), action)
        return -0.5 * ((outputs - action).square() + math.log(2 * math.pi)).sum(dim=-1)

    def losses(self, batch: Batch, noise: Random) -> Losses:
        outputs = self.actor(self.actor.joined(batch["observation"], batch["goal"]))
        return {"actor_loss": -self.log_prob(outputs, batch["action"]).mean()}, {}

    def validation_errors(self, batch: Batch, random: Random) -> Metrics:
        action = self.actor.likeliest(self.actor.joined(batch["observation"], batch["goal"]))
        return {"action_error": action_errors(action, batch["action"])}


class GCIQLSettings(GoalSettings):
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
        return super().unused(discrete, online) | {"cloning_weight" if discrete else "inverse_temperature"}


class GCIQL(GCBC):
    """Each step costs 1 until the goal is reached. The data's own rewards and terminations are not used."""

    settings: GCIQLSettings  # type: ignore[assignment]

    def __init__(self, settings: GCIQLSettings, spaces: Spaces) -> None:
        super().__init__(settings, spaces)
        self.needs = BatchSpec(fields=("next", "done"), goals={**self.needs.goals, "value_goal": VALUE_GOALS})
        architecture = self.architecture(settings.critic_layers, layer_norm=True)
        self.critics = critics_for(self.actor.spaces, architecture)
        self.state_value = Network(self.actor.spaces, architecture, outputs=1)
        self.target_critics = self.target_of(self.critics)

    @classmethod
    def check(cls, settings: GoalSettings, spaces: Spaces) -> None:
        super().check(settings, spaces)
        if settings.discount == 1:
            raise OfflineRLError("With discount=1, a goal that is never reached has no finite cost. Lower it.")

    def losses(self, batch: Batch, noise: Random) -> Losses:
        action = batch["action"]
        inputs = self.actor.joined(batch["observation"], batch["value_goal"])
        next_inputs = self.actor.joined(batch["next", "observation"], batch["value_goal"])
        with torch.no_grad():
            target = self._td_target(batch, self.state_value(next_inputs).view(-1))
            target_q = self.target_critics(inputs, action).amin(dim=0)
        q = self.critics(inputs, action)
        value = self.state_value(inputs).view(-1)
        losses = {
            "td_loss": (q - target).square().sum(dim=0).mean(),
            "value_loss": expectile_loss(target_q - value, self.settings.expectile).mean(),
            "actor_loss": self._actor_loss(self.actor.joined(batch["observation"], batch["goal"]), action),
        }
        return losses, {"goal_q": q.detach().mean(), "goal_value": value.detach().mean()}

    def _td_target(self, batch: Batch, next_value: Tensor) -> Tensor:
        """A backup of several steps stops at a goal that lies on its way."""
        discount = self.settings.discount
        distance = batch["value_goal_distance"][:, 0]
        steps = batch["steps_to_next_obs"][:, 0]
        on_the_way = (distance >= 0) & (distance < steps)
        left = discount ** torch.where(on_the_way, distance, steps).to(next_value.dtype)
        return ~on_the_way * left * next_value - (1 - left) / (1 - discount)

    def _actor_loss(self, inputs: Tensor, action: Tensor) -> Tensor:
        outputs = self.actor(inputs)
        log_prob = self.log_prob(outputs, action)
        if self.spaces.discrete:
            with torch.no_grad():
                advantage = self.critics(inputs, action).amin(dim=0) - self.state_value(inputs).view(-1)
            weight = (self.settings.inverse_temperature * advantage).exp().clamp(max=MOST_WEIGHT)
            return -(weight * log_prob).mean()
        with frozen(self.critics):
            q = self.critics(inputs, outputs.clamp(-1, 1)).amin(dim=0)
        return -q.mean() / (q.detach().abs().mean() + 1e-6) - self.settings.cloning_weight * log_prob.mean()
