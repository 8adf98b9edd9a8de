import numpy as np
import pytest
from rliable import library, metrics
from scipy import stats

from offline_rl._report.statistics import (
    Estimate,
    among_the_best,
    estimate,
    interquartile_mean,
    mean,
    median,
    optimality_gap,
    performance_profile,
    permutation_p_value,
    probability_of_improvement,
)


def matrix(seed, seeds=10, tasks=3):
    """rliable's layout, with tasks far apart so that stratifying matters, and with ties."""
    return np.random.default_rng(seed).normal(10 * np.arange(tasks), 2, (seeds, tasks)).round()


@pytest.mark.parametrize(("seeds", "tasks"), [(1, 1), (2, 1), (3, 1), (5, 1), (5, 2), (7, 3), (8, 4)])
def test_point_estimates_equal_rliables(seeds, tasks):
    x, y = matrix(0, seeds, tasks), matrix(1, seeds + 1, tasks)
    assert mean(list(x.T)) == pytest.approx(metrics.aggregate_mean(x))
    assert interquartile_mean(list(x.T)) == pytest.approx(metrics.aggregate_iqm(x))
    assert median(list(x.T)) == pytest.approx(metrics.aggregate_median(x))
    assert optimality_gap(list(9 * x.T)) == pytest.approx(metrics.aggregate_optimality_gap(9 * x, gamma=100))
    assert probability_of_improvement(list(x.T), list(y.T)) == pytest.approx(metrics.probability_of_improvement(x, y))


@pytest.mark.parametrize(
    ("ours", "theirs", "samples"),
    [
        (mean, metrics.aggregate_mean, 1),
        (interquartile_mean, metrics.aggregate_iqm, 1),
        (median, metrics.aggregate_median, 1),
        (optimality_gap, lambda x: metrics.aggregate_optimality_gap(x, gamma=100), 1),
        pytest.param(probability_of_improvement, metrics.probability_of_improvement, 2, marks=pytest.mark.slow),
    ],
)
def test_intervals_equal_rliables_within_resampling_noise(ours, theirs, samples):
    matrices = [matrix(seed) for seed in range(samples)]
    np.random.seed(0)
    scores = {"": matrices if samples == 2 else matrices[0]}
    low, high = library.get_interval_estimates(scores, theirs, reps=3000)[1][""].ravel()

    bounds = estimate(ours, *(list(sample.T) for sample in matrices))

    assert (bounds.low, bounds.high) == pytest.approx((low, high), abs=0.06 * (high - low))


def test_task_with_more_seeds_weighs_no_more():
    scores = [np.zeros(2), np.ones(6)]
    assert mean(scores) == 0.5
    assert interquartile_mean(scores) == pytest.approx(0.5)


def test_one_seed_gives_no_interval():
    assert estimate(mean, [np.array([3.0])]) == Estimate(3.0, None, None)


def test_profile_and_its_band_equal_rliables():
    x, thresholds = matrix(0), np.arange(-4.0, 26)  # Whole numbers, so that scores fall on thresholds.
    np.random.seed(0)
    profiles, bands = library.create_performance_profile({"": x}, thresholds, reps=1500)

    shares, bounds = performance_profile(list(x.T), thresholds)

    assert shares == pytest.approx(profiles[""])
    assert bounds == pytest.approx(bands[""], abs=1.01 / x.size)
    assert np.isclose(bounds, bands[""]).mean() > 0.8


@pytest.mark.parametrize(("sizes", "tolerance"), [((5, 5), 1e-12), ((5, 7), 1e-12), ((8, 9), 0.015)])
def test_permutation_test_equals_scipys_exact_one(sizes, tolerance):
    x, y = (matrix(seed, size, 1)[:, 0] / 10 + seed / 10 for seed, size in enumerate(sizes))

    def distance(a, b, axis):
        return abs(a.mean(axis) - b.mean(axis))

    exact = stats.permutation_test((x, y), distance, n_resamples=np.inf, alternative="greater").pvalue
    assert permutation_p_value(mean, [x], [y]) == pytest.approx(exact, abs=tolerance)


def test_equal_methods_are_told_apart_one_time_in_twenty_at_five_skewed_seeds():
    rng = np.random.default_rng(0)
    apart = [not all(among_the_best(mean, [[rng.lognormal(size=5)] for _ in "ab"])) for _ in range(600)]
    assert 0.025 < np.mean(apart) < 0.07


def test_runs_are_permuted_within_their_task():
    first = [np.arange(5.0) + 1000 * task for task in range(4)]
    assert permutation_p_value(mean, first, [task + 2 for task in first]) < 0.01
