import numpy as np
import pytest

import offline_rl
from offline_rl._ope.agents import FunctionAgent
from offline_rl._ope.dataset import EvaluationDataset
from offline_rl._ope.importance_sampling import Reweighting
from offline_rl._sources.fetch import fetch
from tests.support.datasets import ID


def import_episodes(lengths, actions, rewards, propensities):
    log = {"episode": np.arange(len(lengths)).repeat(lengths), "action": actions, "reward": rewards}
    log["obs"] = np.arange(len(actions)) - (lengths.cumsum() - lengths).repeat(lengths) + 0.5
    log["terminated"] = np.diff(log["episode"], append=-1) != 0
    offline_rl.import_log(ID, log | {"propensity": propensities})
    data = EvaluationDataset(fetch(ID))
    return Reweighting(data, None, 0), FunctionAgent("always 1", lambda _: 1, data.store.manifest)


def test_estimates_equal_their_formulas_on_episodes_of_many_lengths():
    rng = np.random.default_rng(0)
    lengths = rng.integers(1, 4, 400)
    actions = (rng.random(lengths.sum()) < 0.7).astype(int)
    rewards = rng.normal(size=len(actions)).round(2)
    reweighting, agent = import_episodes(lengths, actions, rewards, np.where(actions, 0.7, 0.3))
    reweighting.values = lambda steps: 0.5 * steps.time + 1

    estimate = reweighting.estimate(agent)

    weights = np.zeros((400, 3))
    returns = np.zeros(400)
    robust = np.zeros(400)
    for number, rows in enumerate(np.split(np.arange(len(actions)), lengths.cumsum()[:-1])):
        ratios = actions[rows] / 0.7
        weights[number] = np.pad(ratios.cumprod(), (0, 3 - len(rows)), "edge")
        returns[number] = rewards[rows].sum()
        for time in reversed(range(len(rows))):  # Jiang and Li 2016, eq. 10.
            q = 0.5 * time + 1
            robust[number] = q + ratios[time] * (rewards[rows[time]] + robust[number] - q)
    assert estimate.importance_sampling.value == pytest.approx(np.average(returns, weights=weights[:, -1]), abs=1e-5)
    assert estimate.doubly_robust.value == pytest.approx(robust.mean(), abs=1e-5)
    sizes = weights.sum(axis=0) ** 2 / (weights**2).sum(axis=0)
    assert estimate.effective_sample_size == pytest.approx(sizes.min())


def test_collapse_before_the_last_step_leaves_no_estimate():
    """Many short episodes agree with the policy to their end. A long one does for a while, and takes the weight."""
    lengths = np.array([1] * 200 + [12])
    actions = np.array([1] * 211 + [0])
    reweighting, agent = import_episodes(lengths, actions, np.arange(212.0) % 2, np.full(212, 0.5))

    estimate = reweighting.estimate(agent)

    assert estimate.effective_sample_size < 2
    assert estimate.importance_sampling is None
    assert estimate.doubly_robust is None


def test_paths_that_were_never_logged_widen_the_interval():
    """Half of the episodes have a second step, at which the log never takes the policy's action."""
    lengths = np.array([1, 2] * 200)
    actions = np.array([1, 1, 0] * 200)
    reweighting, agent = import_episodes(lengths, actions, np.array([1.0, 0, 0] * 200), np.ones(600))

    weighted = reweighting.estimate(agent).importance_sampling

    assert weighted.value == pytest.approx(1)
    assert weighted.low < 0.6
