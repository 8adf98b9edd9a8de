import numpy as np
import pytest
import torch

import offline_rl
from offline_rl._ope.dataset import EvaluationDataset
from offline_rl._ope.importance_sampling import importance_estimate
from offline_rl._sources.fetch import fetch
from tests.support.datasets import ID

CPU = torch.device("cpu")
EPISODES = 60
LONGEST = 3


def padded(values, lengths, filling):
    """A table of episodes by steps."""
    table = np.full((EPISODES, LONGEST), filling, dtype=float)
    table[np.arange(LONGEST) < lengths[:, None]] = values
    return table


@pytest.mark.parametrize("seed", range(3))
def test_estimates_equal_their_formulas_on_episodes_of_many_lengths(seed):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(1, LONGEST + 1, EPISODES)
    count = lengths.sum()
    log = {
        "episode": np.arange(EPISODES).repeat(lengths),
        "obs": np.arange(count) + 0.5,
        "next_obs": np.arange(count) + 1.5,
        "action": rng.integers(2, size=count),
        "reward": rng.normal(size=count),
        "propensity": rng.uniform(0.2, 0.9, count),
    }
    log["terminated"] = np.diff(log["episode"], append=-1) != 0
    offline_rl.import_log(ID, log)
    data = EvaluationDataset(fetch(ID), 0.9, 1, CPU)
    choices = rng.integers(2, size=count + 1)
    q = rng.normal(size=count + 1)

    estimate = importance_estimate(
        data,
        lambda rows, following: torch.from_numpy(choices)[rows + following],
        data.propensities(),
        lambda rows, _actions, _left, following: torch.from_numpy(q)[rows + following],
    )

    # An episode that has ended goes on with a ratio of 1 and no reward.
    ratios = padded((log["action"] == choices[:-1]) / log["propensity"], lengths, 1)
    rewards = padded(log["reward"], lengths, 0)
    td_errors = padded(log["reward"] + ~log["terminated"] * q[1:] - q[:-1], lengths, 0)
    first_values = q[lengths.cumsum() - lengths]

    def formula(shares, values, base):
        weights = shares[:, None] * ratios.cumprod(axis=1)
        return np.average(base, weights=shares) + ((weights * values).sum(axis=0) / weights.sum(axis=0)).sum()

    cases = (estimate.importance_sampling, rewards, 0 * first_values), (estimate.doubly_robust, td_errors, first_values)
    for interval, values, base in cases:
        exact = formula(np.ones(EPISODES), values, base)
        slopes = [(formula(1 + 1e-6 * direction, values, base) - exact) / 1e-6 for direction in np.eye(EPISODES)]
        assert interval.value == pytest.approx(exact, abs=1e-5)
        assert interval.margin == pytest.approx(1.96 * np.linalg.norm(slopes), rel=1e-3)
    weights = ratios.prod(axis=1)
    assert estimate.effective_sample_size == pytest.approx(weights.sum() ** 2 / (weights**2).sum())
