import numpy as np
import pytest

import offline_rl
from offline_rl._ope.dataset import EvaluationDataset
from offline_rl._sources.fetch import fetch
from tests.support.datasets import ID, episode, write_minari


def dataset(horizon):
    write_minari([episode(7, 0, "truncated"), episode(2, 1, "terminated"), episode(3, 2, "truncated")])
    return EvaluationDataset(fetch(ID), horizon)


def test_policy_gets_the_steps_that_the_logging_policy_had():
    data = dataset(horizon=None)
    assert not data.is_series
    assert data.horizon == 7
    assert data.limits.tolist() == [7, 7, 3]
    assert data.returns.tolist() == [7, 2, 3]


def test_horizon_cuts_episodes_into_stretches():
    data = dataset(horizon=3)
    assert data.starts.tolist() == [0, 3, 6, 7, 9]
    assert data.limits.tolist() == [3, 3, 1, 3, 3]
    assert data.returns.tolist() == [3, 3, 1, 2, 3]


def test_cuts_that_the_import_made_are_no_resets():
    rng = np.random.default_rng(0)
    log = {name: rng.normal(size=240) for name in ("obs", "action", "reward")}
    offline_rl.import_log(ID, log, cut=24)

    data = EvaluationDataset(fetch(ID))

    assert data.is_series
    assert data.starts.tolist() == [0]
    assert data.episodes == 10
    assert float(data.returns.mean()) * data.per_episode == pytest.approx(fetch(ID).manifest.returns.mean)
