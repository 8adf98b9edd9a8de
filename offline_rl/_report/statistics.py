"""The estimates of Agarwal et al. 2021, "Deep RL at the edge of the statistical precipice".

Scores come as one array of seeds for each task. Unlike rliable's matrix, tasks may have different numbers of seeds;
each task then still weighs the same.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

RESAMPLES = 5000
FEWEST_SEEDS = 5
"""With fewer on either side, a report does not say that one method beats another."""
SIGNIFICANCE = 0.05
_BLOCK = 250  # Resamples at a time, since comparing two samples takes seeds x seeds of memory.
Scores = Sequence[np.ndarray]


class Estimate(NamedTuple):
    value: float
    low: float | None = None
    high: float | None = None


def mean(scores: Scores) -> np.ndarray:
    """Each array is [..., seeds]."""
    return np.mean([task.mean(axis=-1) for task in scores], axis=0)


def median(scores: Scores) -> np.ndarray:
    """Of the tasks' means."""
    return np.median([task.mean(axis=-1) for task in scores], axis=0)


def optimality_gap(scores: Scores) -> np.ndarray:
    """How far a run falls short of a score of 100, on average."""
    return 100 - mean([np.minimum(task, 100) for task in scores])


def interquartile_mean(scores: Scores) -> np.ndarray:
    """The mean of the runs that are left when a quarter of them, rounded down, is cut from each end."""
    values = np.concatenate(scores, axis=-1)
    count = values.shape[-1]
    weights = np.concatenate([np.full(task.shape[-1], count / len(scores) / task.shape[-1]) for task in scores])
    order = values.argsort(axis=-1)
    # Laid end to end in order, each run covers a stretch as long as its weight. It counts for the part that is not cut.
    ends = weights[order].cumsum(axis=-1)
    starts = ends - weights[order]
    cut = count // 4
    kept = ends.clip(cut, count - cut) - starts.clip(cut, count - cut)
    return (np.take_along_axis(values, order, axis=-1) * kept).sum(axis=-1) / kept.sum(axis=-1)


def probability_of_improvement(first: Scores, second: Scores) -> np.ndarray:
    """That a run of the first beats a run of the second on a task picked at random. A tie counts as half."""
    differences = [x[..., :, None] - y[..., None, :] for x, y in zip(first, second, strict=True)]
    mean_signs = [np.sign(task).mean(axis=(-1, -2)) for task in differences]
    return (np.mean(mean_signs, axis=0) + 1) / 2


def estimate(statistic: Callable[..., np.ndarray], *samples: Scores) -> Estimate:
    value = float(statistic(*samples))
    bounds = _bootstrap(statistic, *samples)
    return Estimate(value) if bounds is None else Estimate(value, *bounds.tolist())


def performance_profile(scores: Scores, thresholds: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    """The share of runs above each threshold, and its interval at each as [2, thresholds]."""

    def share_above(sample: Scores) -> np.ndarray:
        return mean([task[..., None, :] > thresholds[:, None] for task in sample])

    return share_above(scores), _bootstrap(share_above, scores)


def _bootstrap(statistic: Callable[..., np.ndarray], *samples: Scores) -> np.ndarray | None:
    """The 95% percentile interval from resampling seeds within each task. None if some task has only one."""
    if any(len(task) < 2 for scores in samples for task in scores):
        return None
    rng = np.random.default_rng(0)
    draws = []
    for _ in range(RESAMPLES // _BLOCK):
        resampled = [[rng.choice(task, (_BLOCK, len(task))) for task in scores] for scores in samples]
        draws.append(statistic(*resampled))
    return np.percentile(np.concatenate(draws), [2.5, 97.5], axis=0)


def permutation_p_value(statistic: Callable[[Scores], np.ndarray], first: Scores, second: Scores) -> float:
    """The chance of so large a difference, either way, if each task's runs were dealt to the two methods at random.

    Unlike a bootstrap interval, it keeps its error rate with few seeds.
    """
    pooled = [np.concatenate(pair) for pair in zip(first, second, strict=True)]
    if len(pooled) == 1 and math.comb(len(pooled[0]), len(first[0])) <= RESAMPLES:
        runs = range(len(pooled[0]))
        splits = itertools.combinations(runs, len(first[0]))
        orders = [[*split, *(run for run in runs if run not in split)] for split in splits]
        dealt = [pooled[0][np.array(orders)]]
    else:
        rng = np.random.default_rng(0)
        dealt = [np.vstack([task, rng.permuted(np.tile(task, (RESAMPLES, 1)), axis=1)]) for task in pooled]
    halves = [np.split(task, [len(real)], axis=1) for task, real in zip(dealt, first, strict=True)]
    # Either way, row 0 is the real split.
    differences = np.abs(statistic([half[0] for half in halves]) - statistic([half[1] for half in halves]))
    rounding = 1e-12 * max(np.abs(task).max() for task in pooled)
    return float(np.mean(differences >= differences[0] - rounding))


def has_enough_seeds(*samples: Scores) -> bool:
    return all(len(task) >= FEWEST_SEEDS for scores in samples for task in scores)


def among_the_best(statistic: Callable[[Scores], np.ndarray], samples: Sequence[Scores]) -> list[bool]:
    """Which samples are the highest, or cannot be told from it. None is, if any has too few seeds to be judged."""
    if len(samples) < 2 or not has_enough_seeds(*samples):
        return [False] * len(samples)
    best = max(samples, key=lambda scores: float(statistic(scores)))
    return [scores is best or permutation_p_value(statistic, best, scores) > SIGNIFICANCE for scores in samples]
