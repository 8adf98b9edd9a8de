"""The one way to get actions from a trained network: for evaluation, exploring, recording, estimates and export."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from offline_rl._core.random import Random
from offline_rl._core.tensor_files import with_prefix
from offline_rl._policy.past import flagged
from offline_rl._policy.scalers import Scalers
from offline_rl._schema.spaces import SpaceField
from offline_rl.nets.actors import GOAL, Actor, State
from offline_rl.nets.limits import ActionLimits

LAST_ACTION = "last_action"
"""In a policy's state: the stored values of the action's elements, side by side, or NaN if they are unknown."""
HISTORY = "past"
Perturbation = Callable[[Tensor, Callable[[bool], Tensor]], Tensor]
"""Chooses an action in the actor's units. It gets the flat observation, and a function that asks the actor for
its action, with or without exploring."""


class PolicyModule(nn.Module):
    """Observations and actions are lists with one [B, *shape] tensor for each field of their space."""

    def __init__(self, actor: Actor, scalers: Scalers, limits: ActionLimits | None = None) -> None:
        super().__init__()
        self.actor = actor
        self.observation_scaler = scalers.observations
        self.action_scaler = scalers.actions
        self.past = scalers.past
        self.limits = limits
        self.spaces = scalers.spaces

    @property
    def scalers(self) -> Scalers:
        return Scalers(self.observation_scaler, self.action_scaler, self.past)

    @property
    def is_plain(self) -> bool:
        """Whether its action follows from the observation, or a stack of them, alone."""
        return self.actor.is_plain and not self.past

    @property
    def device(self) -> torch.device:
        return self.action_scaler.low.device

    def initial_state(self, count: int) -> State:
        """For `count` episodes that have not begun: the actor's memory, the past, and the frames to stack."""
        state = {f"actor.{name}": tensor.to(self.device) for name, tensor in self.actor.initial_state(count).items()}
        if self.past:
            size = sum(field.size for field in self.action_scaler.fields)
            state[LAST_ACTION] = torch.full((count, size), math.nan, device=self.device)
            state[HISTORY] = torch.zeros(count, self.past.steps, self.past.width, device=self.device)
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
        flat, frames = self.observe(observation, state)
        actions, following = self.decide(flat, reward, state, random, perturbation)
        return actions, frames | following

    def decide(
        self,
        flat: Tensor,
        reward: Tensor,
        state: State,
        random: Random,
        perturbation: Perturbation | None = None,
        is_seen: Tensor | None = None,
    ) -> tuple[list[Tensor], State]:
        """`step` after `observe`. Where an observation is not seen, the action means nothing and is not remembered."""
        memory = with_prefix("actor.", state)

        def ask_actor(explore: bool) -> Tensor:
            nonlocal memory
            action, changed = self.actor.step(flat, reward, memory, random, explore)
            memory = memory | changed
            return action

        action = perturbation(flat, ask_actor) if perturbation else ask_actor(False)
        memory = self.actor.remember_action(memory, action) if perturbation else memory
        actions = self.in_raw_units(flat, action)
        following = {f"actor.{name}": tensor for name, tensor in memory.items()}
        following |= self.after_action(actions)
        if is_seen is not None:
            following = {name: where_rows(is_seen, tensor, state[name]) for name, tensor in following.items()}
        if self.past:
            is_seen = torch.ones_like(reward, dtype=torch.bool) if is_seen is None else is_seen
            newest = flagged(flat[:, : self.past.observation_size], is_seen)
            newest = nn.functional.pad(newest, (0, self.past.width - newest.shape[1]))
            following[HISTORY] = torch.cat([newest[:, None], self._history(state)], dim=1)[:, :-1]
        return actions, following

    def after_action(self, actions: Sequence[Tensor]) -> State:
        """What changes in the state once these actions are taken, whoever chose them."""
        if not self.past:
            return {}
        pairs = zip(actions, self.action_scaler.fields, strict=True)
        return {LAST_ACTION: torch.cat([array.reshape(-1, field.size).float() for array, field in pairs], dim=1)}

    def _history(self, state: State) -> Tensor:
        """The newest step's action is kept apart until now, since the caller may have taken another."""
        assert self.past
        last = state[LAST_ACTION]
        features = self.action_scaler.features(last.split([field.size for field in self.action_scaler.fields], dim=1))
        observed = state[HISTORY][:, 0, : self.past.observation_size + 1]
        newest = torch.cat([observed, flagged(features, last.isfinite().all(dim=1))], dim=1)
        if self.past.steps == 1:
            return newest[:, None]
        return torch.cat([newest[:, None], state[HISTORY][:, 1:]], dim=1)

    def with_past(self, flat: Tensor, state: State) -> Tensor:
        return self.past(flat, self._history(state)) if self.past else flat

    def observe(self, observation: Sequence[Tensor], state: State) -> tuple[Tensor, State]:
        """The flat observation, and the frames to keep. An episode's first frame stands in for those before it."""
        if self.observation_scaler.frames == 1:
            return self.with_past(self.observation_scaler(observation), state), {}
        stacks = []
        following = {"started": torch.ones_like(state["started"])}
        for index, newest in enumerate(observation):
            started = state["started"].view(-1, *[1] * newest.dim())
            older = torch.where(started, state[f"frames{index}"], newest[:, None])
            stacks.append(torch.cat([older, newest[:, None]], dim=1))
            following[f"frames{index}"] = stacks[-1][:, 1:]
        return self.observation_scaler(stacks), following

    def in_raw_units(self, flat_observation: Tensor, action: Tensor) -> list[Tensor]:
        """The nearest action that is legal and within the limits."""
        action = self.limits(flat_observation, action) if self.limits else action
        return self.action_scaler.from_unit(self.spaces.snap(flat_observation, action))

    def forward(self, *arrays: Tensor) -> Tensor | tuple[Tensor, ...]:
        """If it is plain, from whole stacks: [B, *shape], or [B, frames, *shape]. One field's action is no tuple."""
        flat = self.observation_scaler(arrays)
        actions = self.in_raw_units(flat, self.actor.act(flat))
        return actions[0] if len(actions) == 1 else tuple(actions)


def where_rows(condition: Tensor, values: Tensor, others: Any) -> Tensor:
    """`torch.where`, with a condition [B] for each row."""
    return torch.where(condition.view(-1, *[1] * (values.dim() - 1)), values, others)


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
