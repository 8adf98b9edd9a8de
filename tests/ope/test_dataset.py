import torch

from offline_rl._ope.dataset import EvaluationDataset
from offline_rl._sources.fetch import fetch
from tests.support.datasets import ID, episode, write_minari


def dataset(horizon):
    write_minari([episode(7, 0, "truncated"), episode(2, 1, "terminated"), episode(3, 2, "truncated")])
    return EvaluationDataset(fetch(ID), 0.5, 1, torch.device("cpu"), horizon)


def test_policy_gets_the_steps_that_the_logging_policy_had():
    data = dataset(horizon=None)
    assert data.horizon == 7
    assert data.limits.tolist() == [7, 7, 3]
    assert data.returns().tolist() == [7, 2, 3]


def test_horizon_cuts_episodes_into_stretches():
    data = dataset(horizon=3)
    assert data.starts.tolist() == [0, 3, 6, 7, 9]
    assert data.limits.tolist() == [3, 3, 1, 3, 3]
    assert data.returns(0.5).tolist() == [1.75, 1.75, 1, 1.5, 1.75]
