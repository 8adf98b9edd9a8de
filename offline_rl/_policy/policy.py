"""The one way to get actions from a trained network: for evaluation, exploring, recording, estimates and export."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from offline_rl._core.random import Random
from offline_rl._core.tensor_files import with_prefix
from offline_rl._policy.scalers import ActionScaler, ObservationScaler, Scalers
from offline_rl._schema.spaces import SpaceField
from offline_rl.nets.actors import GOAL, Actor, State

Perturbation = Callable[[Tensor, Callable[[bool], Tensor]], Tensor]
"""Chooses an action in the actor's units. It gets the flat observation, and a function that asks the actor for
its action, with or without exploring."""


class PolicyModule(nn.Module):
    """Observations and actions are lists with one [B, *shape] tensor for each field of their space."""

    def __init__(self, actor: Actor, observation_scaler: ObservationScaler, action_scaler: ActionScaler) -> None:
        super().__init__()
        self.actor = actor
        self.observation_scaler = observation_scaler
        self.action_scaler = action_scaler
        self.spaces = Scalers(observation_scaler, action_scaler).spaces

    @property
    def device(self) -> torch.device:
        return self.action_scaler.low.device

    def initial_state(self, count: int) -> State:
        """For `count` episodes that have not begun: the actor's memory, and the frames to stack."""
        state = {f"actor.{name}": tensor.to(self.device) for name, tensor in self.actor.initial_state(count).items()}
        frames = self.observation_scaler.frames
        if frames > 1:
            state["started"] = torch.zeros(count, dtype=torch.bool, device=self.device)
            for index, field in enumerate(self.observation_scaler.fields):
                dtype = getattr(torch, field.dtype)
                state[f"frames{index}"] = torch.zeros(count, frames - 1, *field.shape, dtype=dtype, device=self.device)
        return state

    def with_goal(self, state: State, goal: Sequence[Tensor]) -> State:
        return state | {f"actor.{GOAL}": self.observation_scaler(goal)}

    def step(
        self,
        observation: Sequence[Tensor],
        reward: Tensor,
        state: State,
        random: Random,
        perturbation: Perturbation | None = None,
    ) -> tuple[list[Tensor], State]:
        """An action for each episode, and the state to pass with the next observation. `reward` is the last step's."""
        flat, following = self.observe(observation, state)
        memory = with_prefix("actor.", state)

        def ask_actor(explore: bool) -> Tensor:
            nonlocal memory
            action, changed = self.actor.step(flat, reward, memory, random, explore)
            memory = memory | changed
            return action

        action = perturbation(flat, ask_actor) if perturbation else ask_actor(False)
        memory = self.actor.remember_action(memory, action) if perturbation else memory
        following |= {f"actor.{name}": tensor for name, tensor in memory.items()}
        return self.in_raw_units(flat, action), following

    def observe(self, observation: Sequence[Tensor], state: State) -> tuple[Tensor, State]:
        """The flat observation, and the frames to keep. An episode's first frame stands in for those before it."""
        if self.observation_scaler.frames == 1:
            return self.observation_scaler(observation), {}
        stacks = []
        following = {"started": torch.ones_like(state["started"])}
        for index, newest in enumerate(observation):
            started = state["started"].view(-1, *[1] * newest.dim())
            older = torch.where(started, state[f"frames{index}"], newest[:, None])
            stacks.append(torch.cat([older, newest[:, None]], dim=1))
            following[f"frames{index}"] = stacks[-1][:, 1:]
        return self.observation_scaler(stacks), following

    def in_raw_units(self, flat_observation: Tensor, action: Tensor) -> list[Tensor]:
        return self.action_scaler.from_unit(self.spaces.snap(flat_observation, action))

    def forward(self, *arrays: Tensor) -> Tensor | tuple[Tensor, ...]:
        """For a plain actor, from whole stacks: [B, *shape], or [B, frames, *shape]. One field's action is no tuple."""
        flat = self.observation_scaler(arrays)
        actions = self.in_raw_units(flat, self.actor.act(flat))
        return actions[0] if len(actions) == 1 else tuple(actions)


def arrays_of(observation: Any, fields: Sequence[SpaceField]) -> list[np.ndarray]:
    """A copy of each field of an observation, as an environment gives it."""
    return [np.array(field.pick(observation), dtype=field.dtype).reshape(field.shape) for field in fields]


def as_action(arrays: Sequence[np.ndarray], fields: Sequence[SpaceField]) -> Any:
    """One array for each field, nested as the environment's Dict or Tuple space is."""

    def nested(leaves: list[tuple[tuple[str | int, ...], Any]]) -> Any:
        if not leaves[0][0]:
            return leaves[0][1]
        keys = dict.fromkeys(path[0] for path, _ in leaves)
        parts = {key: nested([(path[1:], leaf) for path, leaf in leaves if path[0] == key]) for key in keys}
        return tuple(parts.values()) if isinstance(leaves[0][0][0], int) else parts

    # Some environments look a discrete action up in a dict or a list.
    values = (array.item() if array.ndim == 0 and array.dtype.kind == "i" else array for array in arrays)
    return nested([(field.path, value) for field, value in zip(fields, values, strict=True)])
