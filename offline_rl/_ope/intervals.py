"""The 95% margins that the chance of a log leaves."""

import math

import torch
from torch import Tensor

from offline_rl._ope.dataset import EvaluationDataset

FEWEST_EPISODES = 10
PIECES = 20
SHORTEST_PIECE = 20


def margin_of_mean(values: Tensor) -> float:
    """Student's. The quantile is right to 1% from ten values on, and fewer give no margin."""
    if len(values) < FEWEST_EPISODES:
        return math.inf
    quantile = 1.96 + 2.7 / (len(values) - 1)
    return quantile * float(values.std()) / math.sqrt(len(values))


def margin_of_skewed_mean(values: Tensor) -> float:
    """With the first term of the Cornish-Fisher expansion (Johnson 1978). Weighted returns have a long tail."""
    centred = values - values.mean()
    shift = centred.pow(3).sum().abs() / centred.square().sum().clamp(min=1e-300) / len(values)
    return margin_of_mean(values) + float(shift) * (2 * 1.96**2 + 1) / 6


def _margin_from_pieces(data: EvaluationDataset, rewards: Tensor) -> float:
    """A few long stretches are cut into pieces, which count as independent. rewards [T, every stretch]."""
    length = max(int(data.lengths.sum()) // PIECES, SHORTEST_PIECE)
    stretches = zip(rewards.T, data.limits.tolist(), strict=True)
    sums = torch.stack([piece.sum() for steps, limit in stretches for piece in steps[:limit].split(length)])
    return margin_of_mean(sums) * len(sums) / len(data.starts)


def _logged_rewards(data: EvaluationDataset) -> Tensor:
    """[T, every stretch], and 0 past a stretch's end."""
    time = torch.arange(int(data.limits.max()))[:, None]
    return data.columns.reward[data.starts + time.minimum(data.lengths - 1)] * (time < data.lengths)


def _needs_pieces(data: EvaluationDataset) -> bool:
    return len(data.starts) < FEWEST_EPISODES and not data.terminated.any()


def logged_margin(data: EvaluationDataset) -> float:
    """Of the logging policy's mean return over a stretch."""
    return _margin_from_pieces(data, _logged_rewards(data)) if _needs_pieces(data) else margin_of_mean(data.returns)


def paired_gain(data: EvaluationDataset, stretches: Tensor, rewards: Tensor) -> tuple[float, float]:
    """The mean gain over a stretch, and its margin, from a policy's rewards [T, N] in some of the stretches.

    Each rollout shared its start and its luck with a logged stretch, so a regression on those takes that chance out.
    """
    returns = rewards.double().sum(dim=0)
    logged = data.returns[stretches]
    centred = logged - logged.mean()
    slope = float((centred @ returns / centred.square().sum().clamp(min=1e-300)).clamp(0, 1))
    own = returns - slope * logged
    gain = float(own.mean() - (1 - slope) * data.returns.mean())
    if _needs_pieces(data):
        return gain, _margin_from_pieces(data, rewards[:, stretches.argsort()] - _logged_rewards(data))
    if len(stretches) == len(data.starts):
        return gain, margin_of_mean(returns - logged)
    return gain, math.hypot(margin_of_mean(own), (1 - slope) * margin_of_mean(data.returns))
