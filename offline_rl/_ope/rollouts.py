"""A policy rolled out in a learned model, from the logged first states.

Noise is taken from the log, not from a Gaussian: each rollout meets what the model failed to foresee in one logged
stretch, step by step (Buesing et al. 2019). So rare events, such as a change of regime, come as often as they really
did, and every policy meets the luck that the logging policy had. Each of K members plays the same N stretches.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from offline_rl._core.random import Stream
from offline_rl._ope.agents import Agent
from offline_rl._ope.dataset import LARGE_LOG, evenly
from offline_rl._ope.dynamics import MEMBERS, Dynamics
from offline_rl._ope.measures import MeasureModel
from offline_rl._ope.states import logged_history
from offline_rl.nets.actors import chosen

MOST_STEPS = 600_000  # Of all of a policy's rollouts.
MOST_STEPS_IF_LARGE = 250_000
MOST_VALUES = 30_000_000
FEWEST_STRETCHES = 10
ROWS_AT_ONCE = 4096
MOST_DEVIATIONS = 4
SLACK = 0.5  # A number may go this share of its logged range beyond that range.


class Rollouts(NamedTuple):
    """Each is [T, K, N, ...], and 0 once a rollout has ended."""

    running: Tensor
    rewards: Tensor
    inputs: Tensor
    actions: Tensor
    measures: Tensor
    """These are NaN instead."""


class _Noise(NamedTuple):
    """What was unforeseen in the logged steps. Each is [T, K, N, ...]."""

    error: Tensor
    log_std: Tensor
    level_draw: Tensor  # Uniform if the model is right.
    end_draw: Tensor  # Likewise.


class Simulator:
    """It plays each policy alone and with the same random numbers, so a policy's figures depend on no other."""

    def __init__(self, model: Dynamics, measures: MeasureModel | None, seed: int) -> None:
        data = model.data
        self.model = model
        self.measures = measures
        self.seed = seed
        most_steps = MOST_STEPS if len(data.rows) <= LARGE_LOG else MOST_STEPS_IF_LARGE
        most_steps = min(most_steps, MOST_VALUES // (data.spaces.vector_size + data.spaces.action_size))
        count = max(most_steps // (MEMBERS * data.horizon), FEWEST_STRETCHES)
        self.stretches = evenly(data.returns.argsort(stable=True), count)
        """From the worst to the best."""
        self.limits = data.limits[self.stretches]
        self._noise = self._logged_noise()

    @torch.no_grad()
    def _logged_noise(self) -> _Noise:
        """Past the end of its stretch, a rollout goes on with the rows that follow."""
        data = self.model.data
        rows = (data.starts[self.stretches] + torch.arange(int(self.limits.max()))[:, None]) % len(data.block)
        distinct, inverse = rows.unique(return_inverse=True)
        generator = torch.Generator().manual_seed(self.seed)
        parts = [self._noise_of(part, generator) for part in distinct.split(ROWS_AT_ONCE)]
        return _Noise(*(torch.cat(values, dim=1)[:, inverse].transpose(0, 1) for values in zip(*parts, strict=True)))

    def _noise_of(self, rows: Tensor, generator: torch.Generator) -> _Noise:
        model = self.model
        examples = model.examples(rows)
        ending = model.ending(examples.ending_inputs)[0].sigmoid()
        draw = torch.rand(ending.shape, generator=generator)
        end_draw = torch.where(examples.terminated, draw * ending, ending + draw * (1 - ending))
        # A step that terminated tells too little of what would have followed, so another stands in for it.
        others = model.data.rows[~model.data.columns.terminated[model.data.rows]]
        if len(others) and examples.terminated.any():
            drawn = others[torch.randint(len(others), rows.shape, generator=generator)]
            examples = model.examples(torch.where(examples.terminated, drawn, rows))
        predicted = model.predict(examples.inputs, examples.level)
        probabilities = predicted.logits.softmax(dim=-1)
        upper = chosen(probabilities.cumsum(dim=-1), examples.next_level)
        width = chosen(probabilities, examples.next_level)
        level_draw = upper - width * torch.rand(width.shape, generator=generator)
        return _Noise(examples.numbers - predicted.mean, predicted.log_std, level_draw, end_draw)

    @torch.no_grad()
    def play(self, agent: Agent) -> Rollouts:
        model = self.model
        starts = model.data.starts[self.stretches]
        shape = (MEMBERS, len(starts))
        numbers = torch.arange(MEMBERS * len(starts)).view(shape)
        states = model.states.at(starts).repeat(MEMBERS, 1, 1)
        history = logged_history(model.states, starts, model.past.longest).repeat(MEMBERS, 1, 1, 1)
        reward = torch.zeros(shape)
        running = torch.ones(shape, dtype=torch.bool)
        columns = torch.arange(len(starts))  # The stretches that some member is still playing.
        steps = len(self._noise.error)
        width = model.logged_inputs(starts[:1]).shape[1]
        logged = model.data.actions(starts[:1])[0]
        size = (steps, *shape)
        record = Rollouts(
            running.new_zeros(size),
            torch.zeros(size),
            torch.zeros(*size, width),
            logged.new_zeros(size + logged.shape),
            torch.full((*size, len(model.data.columns.measures)), math.nan),
        )
        stream = Stream(self.seed)
        agent.start(numbers.numel(), self.seed)
        for time in range(steps):
            observation = model.states.arrays(states[running])
            chosen_actions = agent.act(numbers[running], observation, reward[running], stream.at(time))
            taken = self._in_training_units(chosen_actions)
            action = taken.new_zeros(*running.shape, *taken.shape[1:])
            action[running] = taken
            features = model.states.features(states, action)
            inputs = model.inputs(features, history)
            after, reward, ended = self._step(states, inputs, time, columns)
            if self.measures:
                record.measures[time, :, columns] = self.measures(states, chosen_actions, inputs, after, running)
            states = after
            if model.past.longest:
                newest = torch.nn.functional.pad(features, (0, 1), value=1)
                history = torch.cat([newest[:, :, None], history[:, :, :-1]], dim=2)
            record.running[time, :, columns] = running
            record.rewards[time, :, columns] = reward * running
            record.inputs[time, :, columns] = inputs
            record.actions[time, :, columns] = action
            running = running & ~ended & (time + 1 < self.limits[columns])
            kept = running.any(dim=0)
            if not kept.any():
                break
            if not kept.all():
                columns = columns[kept]
                numbers, states, history, reward, running = (
                    values[:, kept] for values in (numbers, states, history, reward, running)
                )
        return record

    def _in_training_units(self, arrays: Sequence[Tensor]) -> Tensor:
        """An action past a bound is clipped only if the real system is known to clip it."""
        data = self.model.data
        scaler = data.scalers.actions
        action = scaler.to_unit(arrays)
        size = scaler.continuous_size
        if size and not data.store.manifest.environment:
            logged = self.model.states.action_range
            numbers = scaler.continuous(arrays)
            beyond = 2 * (numbers - numbers.clamp(scaler.low, scaler.high)) / (scaler.high - scaler.low + 1e-30)
            is_wall = torch.where(beyond > 0, logged.high_is_wall[:size], logged.low_is_wall[:size])
            action[:, :size] += beyond.clamp(-1, 1) * ~is_wall
        return action

    def _step(self, states: Tensor, inputs: Tensor, time: int, columns: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The next states, the rewards, and whether they end the episode."""
        model = self.model
        layout = model.states
        noise = _Noise(*(values[time].index_select(1, columns) for values in self._noise))
        predicted = model.predict(inputs, layout.level_of(states))
        below = predicted.logits.softmax(dim=-1).cumsum(dim=-1) < noise.level_draw[..., None]
        level = below.sum(dim=-1).minimum(layout.levels.isfinite().sum(dim=-1) - 1)
        # A step that is easy to predict gets less of the error than the logged one had. A freak error is not enlarged.
        largest = noise.error.abs().maximum(MOST_DEVIATIONS * predicted.log_std.exp())
        error = (noise.error * (predicted.log_std - noise.log_std).exp()).clamp(-largest, largest)
        numbers = model.line(inputs, level) + model.number_std * (predicted.mean + error)

        after = torch.empty_like(states)
        after[..., layout.continuous] = (states[..., layout.continuous] + numbers[..., :-1]).clamp(
            *layout.range.widened(SLACK)
        )
        after[..., layout.leveled] = layout.levels[torch.arange(len(layout.levels)), level]
        reward = numbers[..., -1].clamp(*model.reward_range.widened(SLACK))
        if not model.can_end:
            return after, reward, torch.zeros_like(reward, dtype=torch.bool)
        is_final = torch.full(reward.shape, time + 1 == model.data.horizon)
        logit, last_reward = model.ending(model.ending_inputs(inputs, after, is_final))
        ended = noise.end_draw < logit.sigmoid()
        return after, torch.where(ended, model.last_reward(last_reward), reward), ended
