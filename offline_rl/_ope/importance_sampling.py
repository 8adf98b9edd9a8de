"""Importance sampling and doubly robust estimates for a deterministic policy with discrete actions.

Both are per-decision and self-normalised (Thomas and Brunskill 2016). An episode that has ended keeps its weight.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from offline_rl._ope.dataset import EvaluationDataset
from offline_rl._ope.results import ImportanceEstimate, Interval

NORMAL_POINT = 1.96
LEAST_FITTED_PROPENSITY = 1e-3

QFunction = Callable[[Tensor, Tensor, Tensor, bool], Tensor]
"""Takes rows, actions, the steps left, and whether to use the rows' next observations. Any such function leaves the
doubly robust estimate right in the limit, and a good one makes it less noisy."""


class WeightedSteps(NamedTuple):
    """The logged steps that the policy would have taken too, with every step before them."""

    episode: Tensor
    time: Tensor
    rows: Tensor
    weight: Tensor  # The step's share of all the weight at its time.
    last_weight: Tensor  # For each episode, before normalising; 0 unless the policy agrees with the whole of it.
    totals: Tensor  # For each time, what its weights were divided by.


def _weighted_steps(data: EvaluationDataset, agrees: Tensor, propensities: Tensor) -> WeightedSteps:
    time = data.step_time
    first = torch.arange(len(time)) - time

    def sum_so_far(values: Tensor) -> Tensor:
        sums = values.cumsum(dim=0)
        return sums - (sums - values)[first]

    kept = sum_so_far((~agrees).long()) == 0
    # Past this, one episode has all the weight anyway, and its square would overflow.
    weight = sum_so_far(-propensities.clamp(min=1e-300).log()).clamp(-300, 300).exp() * kept
    last_weight = weight[data.lengths.cumsum(dim=0) - 1]
    ended = weight.new_zeros(data.horizon + 1).index_add_(0, data.lengths, last_weight).cumsum(dim=0)[:-1]
    totals = ended.index_add(0, time, weight).clamp(min=1e-300)
    shares = weight / totals[time]
    return WeightedSteps(data.step_episode[kept], time[kept], data.step_row[kept], shares[kept], last_weight, totals)


def _weighted_sum(data: EvaluationDataset, steps: WeightedSteps, values: Tensor, base: Tensor) -> Interval:
    """The mean of `base` over episodes, plus the weighted mean of `values` at each time, by the delta method."""
    means = values.new_zeros(data.horizon).index_add_(0, steps.time, steps.weight * values)
    influence = (base - base.mean()) / len(base)
    influence = influence.index_add(0, steps.episode, steps.weight * (values - means[steps.time]))
    later = torch.cat([(means / steps.totals).flip(0).cumsum(dim=0).flip(0), means.new_zeros(1)])
    influence -= torch.where(steps.last_weight > 0, steps.last_weight * later[data.lengths], 0)
    return Interval.around(float(base.mean() + means.sum()), NORMAL_POINT * float(influence.norm()))


def importance_estimate(
    data: EvaluationDataset, act: Callable[[Tensor, bool], Tensor], propensities: Tensor, q: QFunction
) -> ImportanceEstimate:
    """`act` gives the policy's actions at rows, or at their next observations. There is a propensity for each step."""
    are_logged = data.store.manifest.has_propensities
    agrees = act(data.step_row, False).cpu() == data.logged_actions(data.step_row)
    steps = _weighted_steps(data, agrees, propensities.clamp(min=0 if are_logged else LEAST_FITTED_PROPENSITY))
    rewards = data.columns.reward[steps.rows].double()
    left = data.limits[steps.episode] - steps.time

    td_errors = rewards.clone()
    if len(steps.rows):
        goes_on = ~data.columns.terminated[steps.rows] & (steps.time + 1 < data.lengths[steps.episode])
        td_errors += goes_on * q(steps.rows, act(steps.rows, True), left - 1, True)
        td_errors -= q(steps.rows, data.logged_actions(steps.rows).to(data.device), left, False)
    first_values = q(data.starts, act(data.starts, False), data.limits, False)
    weights = steps.last_weight / steps.last_weight.max().clamp(min=1e-300)
    size = float(weights.sum() ** 2 / weights.square().sum())
    return ImportanceEstimate(
        importance_sampling=_weighted_sum(data, steps, rewards, torch.zeros_like(first_values)),
        doubly_robust=_weighted_sum(data, steps, td_errors, first_values),
        effective_sample_size=0 if math.isnan(size) else size,
        propensities="logged" if are_logged else "fitted",
    )
