"""Returns to go, and the limits of any return."""

import math
from typing import Any

import torch
from torch import Tensor


def returns_to_go(rewards: Tensor, terminated: Tensor, bounds: Tensor, discount: float) -> Tensor:
    """Each row's discounted return to the end of its chain.

    A chain that is cut off with the same reward throughout, as a failure is under sparse rewards, goes on for ever.
    """
    lengths = bounds.diff()
    last = (bounds[1:] - 1).repeat_interleave(lengths)
    remaining = last - torch.arange(len(rewards), device=rewards.device)
    returns = rewards.to(torch.float64, copy=True)
    # Each pass doubles the number of rewards in every sum.
    for reach in (2**power for power in range(math.ceil(math.log2(int(lengths.max()))))):
        returns[:-reach] += discount**reach * returns[reach:] * (remaining[:-reach] >= reach)
    if discount < 1:
        changes = (rewards != rewards[last]).cumsum(dim=0)
        first = bounds[:-1].repeat_interleave(lengths)
        stuck = (changes[last] == changes[first]) & (rewards[first] == rewards[last]) & ~terminated[last]
        returns = torch.where(stuck, rewards / (1 - discount), returns)
    return returns.to(torch.get_default_dtype())


def extreme_rewards(rewards: Tensor, terminated: Tensor) -> tuple[Tensor, Tensor]:
    """The lowest and highest reward of steps that go on and of steps that terminate, and which are the latter."""
    # Where no step is of a kind, the others stand in. Nothing here is read back from a device.
    kinds = torch.stack([~terminated, terminated])
    present = kinds.any(dim=1)
    among = kinds | ~present[:, None]
    extremes = [rewards.where(among, math.inf).amin(dim=1), rewards.where(among, -math.inf).amax(dim=1)]
    return torch.cat(extremes), torch.stack([~present[0], present[1]]).repeat(2)


def value_limits(rewards: Tensor, ends: Tensor, discount: Any) -> Tensor:
    """No discounted return lies outside these, if its rewards stay within `extreme_rewards`. [..., 4] -> [..., 2].

    A return is a weighted mean of r / (1 - discount) over the steps that go on, and of the reward that ends it.
    """
    values = torch.where(ends, rewards, rewards / (1 - discount + 1e-12))
    return torch.stack([values.amin(dim=-1), values.amax(dim=-1)], dim=-1)


def return_scores(rewards: Tensor, terminated: Tensor, bounds: Tensor) -> Tensor:
    """For each row, the standard score of its episode's return among those of all rows.

    Where no episode terminates early, its length is the logger's doing, so the mean reward stands in for the return.
    """
    lengths = bounds.diff()
    ends_early = (terminated[bounds[1:] - 1] & (lengths < lengths.max())).any()
    values = rewards.double()
    sums = torch.segment_reduce(torch.where(ends_early, values, values - values[0]), "sum", lengths=lengths)
    returns = torch.where(ends_early, sums, sums / lengths)
    shares = lengths / len(rewards)
    deviations = returns - (shares * returns).sum()
    std = (shares * deviations.square()).sum().sqrt()
    # Returns that differ only by rounding are equal.
    scores = torch.where(std > 1e-6 * returns.abs().max(), deviations / std, 0)
    return scores.to(torch.get_default_dtype()).repeat_interleave(lengths, output_size=len(rewards))
