"""Importance sampling and doubly robust estimates for a deterministic policy with discrete actions.

Both are per-decision and self-normalised (Thomas and Brunskill 2016). An episode that has ended keeps its weight.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from offline_rl._ope.log import Log
from offline_rl._runs.estimates import Interval, Reweighted

NORMAL_POINT = 1.96
LEAST_FITTED_PROPENSITY = 1e-3

Values = Callable[[Tensor, Tensor, Tensor, bool], Tensor]
"""Q of the rows' observations, or next ones, with these actions and so many steps left. Any will leave the doubly
robust estimate right in the limit, and a good one makes it less noisy."""


class Steps(NamedTuple):
    """Those of the log that the policy would have taken too, with every step before them."""

    episode: Tensor
    time: Tensor
    rows: Tensor
    weight: Tensor
    """Its share of all the weight at its time."""
    last_weight: Tensor
    """For each episode, before normalising; 0 unless the policy agrees with the whole of it."""
    totals: Tensor
    """For each time, what its weights were divided by."""


def _weighted(log: Log, agrees: Tensor, propensities: Tensor) -> Steps:
    episode, time, rows = log.steps
    first = torch.arange(len(rows)) - time

    def running_sum(values: Tensor) -> Tensor:
        sums = values.cumsum(dim=0)
        return sums - (sums - values)[first]

    kept = running_sum((~agrees).long()) == 0
    # Past this, one episode has all the weight anyway, and its square would overflow.
    weight = running_sum(-propensities.clamp(min=1e-300).log()).clamp(-300, 300).exp() * kept
    last_weight = weight[log.lengths.cumsum(dim=0) - 1]
    ended = weight.new_zeros(log.horizon + 1).index_add_(0, log.lengths, last_weight).cumsum(dim=0)[:-1]
    totals = ended.index_add(0, time, weight).clamp(min=1e-300)
    return Steps(episode[kept], time[kept], rows[kept], (weight / totals[time])[kept], last_weight, totals)


def _summed(log: Log, steps: Steps, values: Tensor, base: Tensor) -> Interval:
    """The mean of `base` over episodes, plus the weighted mean of `values` at each time. Its interval is the delta
    method's."""
    means = values.new_zeros(log.horizon).index_add_(0, steps.time, steps.weight * values)
    influence = ((base - base.mean()) / len(base)).index_add(
        0, steps.episode, steps.weight * (values - means[steps.time])
    )
    later = torch.cat([(means / steps.totals).flip(0).cumsum(dim=0).flip(0), means.new_zeros(1)])
    influence -= torch.where(steps.last_weight > 0, steps.last_weight * later[log.lengths], 0)
    return Interval.around(float(base.mean() + means.sum()), NORMAL_POINT * float(influence.norm()))


def reweighted(
    log: Log, act: Callable[[Tensor, bool], Tensor], propensities: Tensor, fitted: bool, q: Values
) -> Reweighted:
    """Of the undiscounted return. `act` gives the policy's actions at rows; `propensities` are for `log.steps`."""
    rows = log.steps[2]
    logged = log.scalers.actions.to_unit([column[rows] for column in log.columns.actions])
    agrees = act(rows, False).cpu() == logged
    steps = _weighted(log, agrees, propensities.clamp(min=LEAST_FITTED_PROPENSITY) if fitted else propensities)
    rewards, left = log.columns.reward[steps.rows].double(), log.limits[steps.episode] - steps.time

    errors = rewards.clone()
    if len(steps.rows):
        going_on = ~log.columns.terminated[steps.rows] & (steps.time + 1 < log.lengths[steps.episode])
        errors += going_on * q(steps.rows, act(steps.rows, True), left - 1, True)
        errors -= q(steps.rows, act(steps.rows, False), left, False)
    first_values = q(log.starts, act(log.starts, False), log.limits, False)
    weights = steps.last_weight / steps.last_weight.max().clamp(min=1e-300)
    size = float(weights.sum() ** 2 / weights.square().sum())
    return Reweighted(
        importance_sampling=_summed(log, steps, rewards, torch.zeros_like(first_values)),
        doubly_robust=_summed(log, steps, errors, first_values),
        effective_sample_size=0 if math.isnan(size) else size,
        propensities="fitted" if fitted else "logged",
    )
