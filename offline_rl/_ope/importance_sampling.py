"""Weighted importance sampling, and the doubly robust estimate (Jiang and Li 2016), for discrete actions.

A policy is shown each logged stretch until it first takes another action than the log did. One that draws its actions
agrees with the probability that it gives the logged one, so the weights are right for it too.
"""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from offline_rl._core.random import Stream
from offline_rl._ope.agents import Agent
from offline_rl._ope.behaviour import BehaviourModel
from offline_rl._ope.dataset import EvaluationDataset, enumerated, evenly
from offline_rl._ope.intervals import margin_of_mean, margin_of_skewed_mean
from offline_rl._ope.results import ImportanceEstimate, Interval

FEWEST_EFFECTIVE_EPISODES = 30
LEAST_FITTED_PROPENSITY = 1e-3
LARGEST_LOG_WEIGHT = 100  # One episode has all the weight long before this.
ROWS_AT_ONCE = 1024
MOST_FEATURES = 256
MOST_ROWS = 100_000
RIDGE = 10  # In rows.


class _Steps(NamedTuple):
    """The logged steps that a policy reaches, in the log's order."""

    stretch: Tensor
    time: Tensor
    action: Tensor  # The policy's.


class LoggedValues:
    """A linear Q function of the logging policy. Any function leaves the doubly robust estimate unbiased.

    That holds only if it was not fitted to the same episode, so the odd stretches get the fit to the even ones.
    """

    def __init__(self, data: EvaluationDataset) -> None:
        self.data = data
        stretch, time = enumerated(data.lengths)
        rewards = data.columns.reward[data.starts[stretch] + time].double()
        earlier = rewards.cumsum(dim=0) - rewards
        to_go = data.returns[stretch] - (earlier - earlier[torch.arange(len(time)) - time])
        sample = evenly(torch.arange(len(time)), MOST_ROWS)
        stretch, time, to_go = stretch[sample], time[sample], to_go[sample]
        features = self._features(stretch, time)
        actions = data.actions(data.starts[stretch] + time)
        self.weights = features.new_zeros(2, data.spaces.action_size, features.shape[1])
        for half, weights in enumerate(self.weights):
            others = stretch % 2 != half
            shared = _ridge(features[others], to_go[others], 1e-3)
            for action in actions[others].unique():
                took = others & (actions == action)
                weights[action] = _ridge(features[took], to_go[took] - features[took] @ shared, RIDGE)
            weights += shared

    def _features(self, stretch: Tensor, time: Tensor) -> Tensor:
        data = self.data
        left = (data.limits[stretch] - time) / data.horizon
        parts = [torch.stack([left, torch.ones_like(left)], dim=1)]
        if not data.spaces.images and data.spaces.vector_size <= MOST_FEATURES:
            parts.append(data.flat_observations(data.starts[stretch] + time))
        return torch.cat(parts, dim=1).double()

    def __call__(self, steps: _Steps) -> Tensor:
        parts = []
        for stretch, time, action in zip(*(values.split(MOST_ROWS) for values in steps), strict=True):
            parts.append((self._features(stretch, time) * self.weights[stretch % 2, action]).sum(dim=1))
        return torch.cat(parts)


def _ridge(features: Tensor, targets: Tensor, strength: float) -> Tensor:
    return torch.linalg.solve(features.T @ features + strength * torch.eye(features.shape[1]), features.T @ targets)


class Reweighting:
    def __init__(self, data: EvaluationDataset, behaviour: BehaviourModel | None, seed: int) -> None:
        """`behaviour` is needed only if the log has no propensities."""
        self.data = data
        self.behaviour = behaviour
        self.seed = seed
        self.values = LoggedValues(data)

    @torch.no_grad()
    def estimate(self, agent: Agent) -> ImportanceEstimate:
        data = self.data
        steps = self._steps_reached(agent)
        rows = data.starts[steps.stretch] + steps.time
        log_ratios = -self._propensities(rows).log()
        sums = log_ratios.cumsum(dim=0)
        log_weights = sums - (sums - log_ratios)[torch.arange(len(rows)) - steps.time]
        weights = log_weights.clamp(max=LARGEST_LOG_WEIGHT).exp() * (steps.action == data.actions(rows))
        is_last = steps.time + 1 == data.lengths[steps.stretch]
        last_weights = torch.zeros_like(data.returns).index_put((steps.stretch[is_last],), weights[is_last])

        size = self._effective_size(steps.time, weights, last_weights)
        source: Literal["logged", "fitted"] = "logged" if data.store.manifest.has_propensities else "fitted"
        if size < FEWEST_EFFECTIVE_EPISODES:
            return ImportanceEstimate(None, None, size, source)
        # The weights should average 1. What they lack beyond chance is the share of its paths that the log lacks.
        unseen = max(1 - float(last_weights.mean()) - margin_of_mean(last_weights), 0)
        allowance = unseen * float(data.returns.max() - data.returns.min())

        shares = last_weights / last_weights.mean()
        weighted = float((shares * data.returns).mean())
        weighted_margin = margin_of_skewed_mean(shares * (data.returns - weighted))

        rewards = data.columns.reward[rows].double()
        # A last step whose next observation is unknown has no row, but its reward counts.
        unstored = data.returns.index_add(0, steps.stretch, -rewards)
        earlier_weights = torch.where(steps.time == 0, 1, weights.roll(1))
        q = self.values(steps)
        robust = (last_weights * unstored).index_add(0, steps.stretch, earlier_weights * q + weights * (rewards - q))

        def interval(value: float, margin: float) -> Interval:
            return Interval.around(value * data.per_episode, (margin + allowance) * data.per_episode)

        doubly_robust = interval(float(robust.mean()), margin_of_skewed_mean(robust))
        return ImportanceEstimate(interval(weighted, weighted_margin), doubly_robust, size, source)

    def _steps_reached(self, agent: Agent) -> _Steps:
        data = self.data
        stream = Stream(self.seed)
        parts: list[tuple[Tensor, Tensor, Tensor]] = []
        for group in torch.arange(len(data.starts)).split(ROWS_AT_ONCE):
            agent.start(len(group), self.seed + len(parts))
            stretch = group
            reward = torch.zeros(len(group))
            time = 0
            while len(stretch):
                rows = data.starts[stretch] + time
                taken = agent.act(stretch - group[0], data.observations(rows), reward, stream.at(len(parts)))
                action = data.scalers.actions.to_unit(taken)
                parts.append((stretch, torch.full_like(stretch, time), action))
                time += 1
                goes_on = (action == data.actions(rows)) & (time < data.lengths[stretch])
                stretch = stretch[goes_on]
                reward = data.columns.reward[rows[goes_on]].float()
        steps = _Steps(*map(torch.cat, zip(*parts, strict=True)))
        order = steps.stretch.argsort(stable=True)
        return _Steps(*(values[order] for values in steps))

    def _propensities(self, rows: Tensor) -> Tensor:
        data = self.data
        if data.store.manifest.has_propensities:
            return data.propensities(rows).clamp(min=1e-300)
        assert self.behaviour
        parts = rows.split(ROWS_AT_ONCE)
        logs = [self.behaviour.log_density(data.flat_observations(part), data.actions(part)) for part in parts]
        return torch.cat(logs).double().exp().clamp(min=LEAST_FITTED_PROPENSITY)

    def _effective_size(self, time: Tensor, weights: Tensor, last_weights: Tensor) -> float:
        """The least over the steps. An episode that has ended keeps its weight."""
        data = self.data

        def totals(power: int) -> Tensor:
            ended = weights.new_zeros(data.horizon + 1).index_add(0, data.lengths, last_weights**power).cumsum(dim=0)
            return ended.index_add(0, time, weights**power)

        return float((totals(1).square() / totals(2).clamp(min=1e-300)).min())
