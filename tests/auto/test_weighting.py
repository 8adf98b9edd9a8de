"""How sharply `auto` prefers a log's better episodes."""

import numpy as np
import pytest

import offline_rl
from offline_rl._auto.preset import resolve_on_data
from tests.support.datasets import ID, episode, write_minari


def write_returns(levels, spread=0.02, start_tells=False):
    """Each episode earns its level at every step, give or take `spread`."""
    random = np.random.default_rng(0)
    logs = []
    for level in levels:
        seen = random.uniform(-1, 1, (11, 2)) + 5 * level * start_tells
        logs.append(episode(10, observations=seen, rewards=np.full(10, level + random.normal(0, spread))))
    write_minari(logs)


def chosen(**given):
    return resolve_on_data("cql", {"dataset": ID} | given, quietly=True).settings


@pytest.mark.parametrize(
    ("log", "expected"),
    [
        ({"levels": [0, 1] * 100}, 10),
        ({"levels": [0, 0.3, 0.6, 1] * 100, "spread": 0.01}, 10),
        # The 90th and 99th percentiles are 1.15 and 1.24, and the standard deviation is 0.51.
        ({"levels": [0] * 200 + list(np.linspace(0.75, 1.25, 200)), "spread": 0}, 1.2 * 0.51 / 0.09),
        ({"levels": [0] * 400, "spread": 1}, 1.5),
        ({"levels": [0, 1] * 100, "start_tells": True}, 1.5),
        ({"levels": [0] * 190 + [1] * 10}, 1.5),
    ],
    ids=["two policies", "four policies", "an uneven best policy", "one policy", "two seasons", "few good episodes"],
)
def test_it_is_sharp_only_where_many_episodes_are_as_good_as_the_best_from_any_start(log, expected):
    write_returns(**log)
    assert chosen().return_weighting == pytest.approx(expected, rel=0.01)


def test_it_stays_mild_among_the_episodes_that_best_fraction_keeps():
    write_returns([0, 1] * 100)
    assert chosen(best_fraction=0.25).return_weighting == pytest.approx(1.5, rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["cql", "iql"])
def test_policy_sets_off_from_where_half_of_the_log_stands_idle(algorithm):
    random = np.random.default_rng(0)
    logs = []
    for speed in [0, 0.8] * 50:
        actions = speed + random.normal(0, 0.02, (50, 1))
        places = np.cumsum([[0], *actions], axis=0)
        seen = np.hstack([places, random.normal(size=(51, 1))])
        logs.append(episode(50, end="truncated", observations=seen, actions=actions.astype("f"), rewards=actions[:, 0]))
    write_minari(logs)
    run = offline_rl.train(algorithm, ID, steps=300, hidden_width=16)
    assert offline_rl.load_policy(run)(np.zeros((1, 2)))[0, 0] == pytest.approx(0.8, abs=0.07)
