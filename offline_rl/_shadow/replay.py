"""What a policy would have done at each logged step, given the steps that really came before it."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from offline_rl._core.random import Stream
from offline_rl._policy.guard import Guard
from offline_rl._policy.policy import PolicyModule
from offline_rl._shadow.steps import Steps

VALUES_AT_ONCE = 2**21
SAMPLED_ROWS = 256


@dataclasses.dataclass(frozen=True)
class Replayed:
    """Each array has a row for each step."""

    actions: list[np.ndarray]
    features: np.ndarray
    """The guard's, with NaN where the observation was not seen."""
    in_support: np.ndarray


class Replay:
    def __init__(self, policy: PolicyModule, guard: Guard, steps: Steps) -> None:
        self.policy = policy
        self.guard = guard
        self.steps = steps
        rows = np.arange(len(steps.begins))
        self._first_rows = np.maximum.accumulate(np.where(steps.begins, rows, 0))

    @torch.no_grad()
    def run(self) -> Replayed:
        steps = self.steps
        past = self.policy.past
        width = past.steps * past.width if past else self.policy.spaces.observation_size
        parts = []
        for rows in np.array_split(np.arange(len(steps.begins)), math.ceil(len(steps.begins) * width / VALUES_AT_ONCE)):
            observation = _rows_of(steps.observations, rows)
            parts.append((*self._act(self._flat(rows)), self.guard.features(observation), self.guard(observation)))
        *actions, features, in_support = (torch.cat(column).numpy() for column in zip(*parts, strict=True))
        return Replayed(actions, np.where(steps.is_seen[:, None], features, np.nan), in_support & steps.is_seen)

    @torch.no_grad()
    def response(self, feature: int, values: np.ndarray) -> list[list[np.ndarray]]:
        """The actions on a sample of the steps, with one observed number set to each of these values in turn."""
        scaler = self.policy.observation_scaler
        seen = np.flatnonzero(self.steps.is_seen)
        flat = self._flat(seen[np.linspace(0, len(seen) - 1, SAMPLED_ROWS).astype(int)])
        responses = []
        for value in values.tolist():
            normalised = scaler.normalise(torch.full((scaler.size,), value))[feature]
            flat[:, feature : scaler.frames * scaler.size : scaler.size] = normalised
            responses.append([action.numpy() for action in self._act(flat)])
        return responses

    def _act(self, flat: Tensor) -> list[Tensor]:
        action, _ = self.policy.actor.step(flat, torch.zeros(len(flat)), {}, Stream(0).at(0), False)
        return self.policy.in_raw_units(flat, action)

    def _flat(self, rows: np.ndarray) -> Tensor:
        steps = self.steps
        scaler = self.policy.observation_scaler
        first = self._first_rows[rows, None]
        flat = scaler(_rows_of(steps.observations, np.maximum(rows[:, None] + np.arange(1 - scaler.frames, 1), first)))
        past = self.policy.past
        if not past:
            return flat
        earlier = rows[:, None] - np.arange(1, past.steps + 1)
        exists = (earlier >= first).ravel()
        earlier = np.maximum(earlier, first).ravel()
        is_seen, is_taken = (torch.from_numpy(exists & known[earlier]) for known in (steps.is_seen, steps.is_taken))
        actions = self.policy.action_scaler.features(_rows_of(steps.actions, earlier))
        history = past.remembered(scaler(_rows_of(steps.observations, earlier)), is_seen, actions, is_taken)
        return past(flat, history.unflatten(0, (-1, past.steps)))


def _rows_of(arrays: Sequence[np.ndarray], rows: np.ndarray) -> list[Tensor]:
    return [torch.from_numpy(array[rows]) for array in arrays]
