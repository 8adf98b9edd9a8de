"""The estimates of Agarwal et al. 2021, "Deep RL at the edge of the statistical precipice".

Scores come as one array of seeds for each task. Unlike rliable's matrix, tasks may have different numbers of seeds;
each task then still weighs the same.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

RESAMPLES = 5000
Scores = Sequence[np.ndarray]


class Estimate(NamedTuple):
    value: float
    low: float | None = None
    high: float | None = None


def mean(scores: Scores) -> np.ndarray:
    """Each array is [..., seeds]."""
    return np.mean([task.mean(axis=-1) for task in scores], axis=0)


def interquartile_mean(scores: Scores) -> np.ndarray:
    """The mean of the runs that are left when a quarter of them, rounded down, is cut from each end."""
    values = np.concatenate(scores, axis=-1)
    count = values.shape[-1]
    weights = np.concatenate([np.full(task.shape[-1], count / len(scores) / task.shape[-1]) for task in scores])
    order = values.argsort(axis=-1)
    ends = weights[order].cumsum(axis=-1)
    cut = count // 4
    kept = ends.clip(cut, count - cut) - (ends - weights[order]).clip(cut, count - cut)
    return (np.take_along_axis(values, order, axis=-1) * kept).sum(axis=-1) / kept.sum(axis=-1)


def probability_of_improvement(first: Scores, second: Scores) -> np.ndarray:
    """That a run of the first beats a run of the second on a task picked at random. A tie counts as half."""
    signs = [np.sign(x[..., :, None] - y[..., None, :]).mean(axis=(-1, -2)) for x, y in zip(first, second, strict=True)]
    return (np.mean(signs, axis=0) + 1) / 2


def estimate(statistic: Callable[..., np.ndarray], *samples: Scores) -> Estimate:
    """With a 95% percentile interval from resampling seeds within each task, unless some task has only one."""
    value = float(statistic(*samples))
    if any(len(task) < 2 for scores in samples for task in scores):
        return Estimate(value)
    rng, draws = np.random.default_rng(0), []
    for _ in range(RESAMPLES // 250):  # In blocks, since comparing two samples takes seeds x seeds of memory.
        draws.append(statistic(*([rng.choice(task, (250, len(task))) for task in scores] for scores in samples)))
    return Estimate(value, *np.percentile(draws, [2.5, 97.5]).tolist())
