import numpy as np
import pytest
from rliable import library, metrics

from offline_rl._report.statistics import Estimate, estimate, interquartile_mean, mean, probability_of_improvement


def matrix(seed, seeds=10, tasks=3):
    """rliable's layout, with tasks far apart so that stratifying matters, and with ties."""
    return np.random.default_rng(seed).normal(10 * np.arange(tasks), 2, (seeds, tasks)).round()


@pytest.mark.parametrize(("seeds", "tasks"), [(1, 1), (2, 1), (3, 1), (5, 1), (5, 2), (7, 3), (8, 4)])
def test_point_estimates_equal_rliables(seeds, tasks):
    x, y = matrix(0, seeds, tasks), matrix(1, seeds + 1, tasks)
    assert mean(list(x.T)) == pytest.approx(metrics.aggregate_mean(x))
    assert interquartile_mean(list(x.T)) == pytest.approx(metrics.aggregate_iqm(x))
    assert probability_of_improvement(list(x.T), list(y.T)) == pytest.approx(metrics.probability_of_improvement(x, y))


@pytest.mark.parametrize(
    ("ours", "theirs", "samples"),
    [
        (mean, metrics.aggregate_mean, 1),
        (interquartile_mean, metrics.aggregate_iqm, 1),
        (probability_of_improvement, metrics.probability_of_improvement, 2),
    ],
)
def test_intervals_equal_rliables_within_resampling_noise(ours, theirs, samples):
    matrices = [matrix(seed) for seed in range(samples)]
    np.random.seed(0)
    scores = {"": matrices if samples == 2 else matrices[0]}
    low, high = library.get_interval_estimates(scores, theirs, reps=3000)[1][""].ravel()

    found = estimate(ours, *(list(one.T) for one in matrices))

    assert (found.low, found.high) == pytest.approx((low, high), abs=0.06 * (high - low))


def test_task_with_more_seeds_weighs_no_more():
    scores = [np.zeros(2), np.ones(6)]
    assert mean(scores) == 0.5 and interquartile_mean(scores) == pytest.approx(0.5)


def test_one_seed_gives_no_interval():
    assert estimate(mean, [np.array([3.0])]) == Estimate(3.0, None, None)
