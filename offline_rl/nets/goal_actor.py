"""An actor that is told which state to reach."""

import dataclasses
import itertools

import torch
from torch import Tensor

from offline_rl._core.random import Random
from offline_rl.nets.actors import GOAL, LAST_GAIN, Actor, State
from offline_rl.nets.network import Architecture, Network
from offline_rl.nets.spaces import Spaces


def goal_fields(spaces: Spaces) -> tuple[slice, slice] | None:
    """Where `achieved_goal` and `desired_goal` lie, if the observation has them, as Gymnasium-Robotics' do."""
    ends = itertools.accumulate(size for _, size in spaces.vector_fields)
    places = {name: slice(end - size, end) for (name, size), end in zip(spaces.vector_fields, ends, strict=True)}
    achieved, desired = (places.get(f"observation/{name}_goal") for name in ("achieved", "desired"))
    alike = achieved and desired and achieved.stop - achieved.start == desired.stop - desired.start
    return (achieved, desired) if achieved and desired and alike else None


class GoalActor(Network, Actor):
    """With those two fields, a goal is what another observation achieved. Without, it is a whole observation.

    `self.spaces` are those of an observation that is joined with its goal.
    """

    units: Tensor

    def __init__(self, spaces: Spaces, architecture: Architecture) -> None:
        fields = goal_fields(spaces)
        doubled = {"vector_size": 2 * spaces.vector_size, "images": 2 * spaces.images}
        joined = spaces if fields else dataclasses.replace(spaces, vector_fields=(), image_names=(), **doubled)  # type: ignore[arg-type]
        super().__init__(joined, architecture, spaces.action_size, last_gain=LAST_GAIN)
        self.fields, self.seen, self.takes_goal = fields, spaces, not fields
        if fields:
            self.register_buffer("units", torch.tensor([[1.0], [0.0]]).repeat(1, fields[0].stop - fields[0].start))

    def fit_units(self, mean: Tensor, std: Tensor) -> None:
        """The two fields are normalised apart, and training only ever sees goals in the first one's units."""
        if self.fields:
            achieved, desired = self.fields
            self.units.copy_(torch.stack([std[desired], mean[desired] - mean[achieved]]) / std[achieved])

    def joined(self, observation: Tensor, goal: Tensor) -> Tensor:
        if self.fields:
            return self._desiring(observation, goal[:, self.fields[0]])
        size = self.seen.vector_size
        return torch.cat([observation[:, :size], goal[:, :size], observation[:, size:], goal[:, size:]], dim=1)

    def _desiring(self, observation: Tensor, goal: Tensor) -> Tensor:
        assert self.fields
        return torch.cat([observation[:, : self.fields[1].start], goal, observation[:, self.fields[1].stop :]], dim=1)

    def forward(self, inputs: Tensor) -> Tensor:
        """The action before it is clipped, or the logits of a discrete one."""
        outputs = self.outputs(inputs).squeeze(0)
        return self.spaces.legal_only(inputs, outputs) if self.spaces.discrete else outputs

    def choose(self, inputs: Tensor) -> Tensor:
        return self(inputs).argmax(dim=-1) if self.spaces.discrete else self(inputs).clamp(-1, 1)

    @property
    def is_plain(self) -> bool:
        return not self.takes_goal

    def act(self, observation: Tensor) -> Tensor:
        assert self.fields
        return self.choose(self._desiring(observation, observation[:, self.fields[1]] * self.units[0] + self.units[1]))

    def initial_state(self, count: int) -> State:
        return {GOAL: torch.zeros(count, self.seen.observation_size)} if self.takes_goal else {}

    def step(
        self, observation: Tensor, reward: Tensor, state: State, random: Random, explore: bool
    ) -> tuple[Tensor, State]:
        return self.choose(self.joined(observation, state[GOAL])) if self.takes_goal else self.act(observation), state
