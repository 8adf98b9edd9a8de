import numpy as np
import pytest
import torch
from gymnasium import spaces

from offline_rl._config.resolve import resolve
from offline_rl._data.fetch import fetch
from offline_rl._replay.transitions import Transitions
from tests.support.datasets import ID, episode, write_minari


def transitions(**overrides):
    return Transitions(fetch(ID), resolve("iql", overrides))


def test_only_a_termination_stops_the_bootstrap():
    write_minari([episode(1, end=end) for end in ("terminated", "truncated", "both")])
    data = transitions()
    assert data.count == 3
    assert data.batch(torch.arange(3)).continues.tolist() == [0, 1, 0]


@pytest.mark.parametrize(
    ("returns", "scale"),
    [((1, 10, 100), 1000 / 99), ((3990, 4000), 1000 / 4000), ((-200, -199), 1000 / 200), ((0, 0), 1)],
)
def test_automatic_reward_scale(returns, scale):
    write_minari([episode(2, end="truncated", rewards=np.full(2, value / 2)) for value in returns])
    data = transitions(reward_shift=-1)
    assert data.reward_scale == pytest.approx(scale)
    assert data.batch(torch.tensor([0])).reward.item() == pytest.approx(scale * returns[0] / 2 - 1)


def test_observations_are_normalised_with_the_datasets_statistics():
    observations = np.random.default_rng(0).normal([1e5, 0], [0.5, 3], (501, 2)).astype(np.float32).astype(float)
    write_minari([episode(500, observations=observations)])
    expected = (observations - observations[:-1].mean(0)) / (observations[:-1].std(0) + 1e-3)

    batch = transitions().batch(torch.arange(500))

    np.testing.assert_allclose(batch.observation, expected[:-1], atol=0.01)
    np.testing.assert_allclose(batch.next_observation, expected[1:], atol=0.01)
    np.testing.assert_array_equal(
        transitions(normalize_observations=False).batch(torch.arange(500)).observation, observations[:-1]
    )


def test_actions_map_from_their_bounds_to_the_unit_box_and_back():
    space = spaces.Box(np.array([0, -2, -np.inf, 5]), np.array([10, 2, np.inf, 5]), dtype=np.float64)
    actions = np.array([[0, 1, -30, 5], [5, -2, 10, 5], [12, 2, -10, 5]], dtype=float)
    write_minari([episode(actions=actions)], action_space=space)
    data = transitions()

    unit = data.batch(torch.arange(3)).action

    assert unit.tolist() == [[-1, 0.5, -1, 0], [0, -1, 1, 0], [1, 1, 0, 0]]
    assert data.action_scaler.from_unit(unit).tolist() == actions.clip(space.low, space.high).tolist()
    assert "outside their bounds in 1 of 3 steps" in " ".join(fetch(ID).manifest.faults)


def test_rows_are_drawn_uniformly():
    write_minari([episode(10)])
    rows = transitions(normalize_observations=False).sample(50_000, torch.Generator().manual_seed(0)).observation[:, 1]
    counts = rows.long().bincount(minlength=10)
    assert ((counts - 5000).square() / 5000).sum() < 27.9  # The chi-squared 99.9% point, with 9 degrees of freedom.
