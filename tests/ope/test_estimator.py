"""Whole estimates, on problems whose true values are known."""

import gymnasium
import numpy as np
import pytest

import offline_rl
from tests.support.commands import SMALL
from tests.support.datasets import ID, episode, write_minari


@pytest.fixture(autouse=True)
def shorter_fits(monkeypatch):
    """These problems are small enough for fewer updates than a real log gets."""
    monkeypatch.setattr("offline_rl._ope.estimator.usual_steps", lambda _: 100)


def holds(interval, truth):
    low, high = interval.ends
    return low <= truth <= high


class Tabular:
    """Three states and two actions. Both the reward and the chance of ending depend on each."""

    def __init__(self):
        self.rng = np.random.default_rng(0)
        self.moves = self.rng.dirichlet(np.ones(3), (3, 2))
        self.rewards = self.rng.random((3, 2)) + np.array([0, 1])
        self.ending = self.rng.uniform(0.5, 0.8, (3, 2))
        self.behaviour = np.array([0.3, 0.7])
        self.truth = self.exact(np.array([0, 1]))
        self.gain = self.truth - self.exact(self.behaviour)

    def exact(self, probabilities):
        going_on = np.einsum("a,sa,san->sn", probabilities, 1 - self.ending, self.moves)
        return np.linalg.solve(np.eye(3) - going_on, self.rewards @ probabilities)[0]

    def judged_on_a_fresh_log(self, number):
        """The policy that always takes action 1."""
        rng = self.rng
        rows = []
        for label in range(300):
            state = 0
            ended = False
            while not ended:
                action = int(rng.random() < self.behaviour[1])
                ended = rng.random() < self.ending[state, action]
                reward = self.rewards[state, action] + rng.normal(0, 0.2)
                rows.append((label, "abc"[state], action, reward, ended, self.behaviour[action]))
                state = np.searchsorted(self.moves[state, action].cumsum(), rng.random())
        names = "episode", "obs", "action", "reward", "terminated", "propensity"
        name = f"test/log{number}-v0"
        offline_rl.import_log(name, dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True)))
        return offline_rl.estimate(lambda _: 1, dataset=name).policies[0]


@pytest.mark.slow
def test_weighted_estimates_hold_the_truth_in_nine_of_ten_fresh_logs(monkeypatch):
    monkeypatch.setattr("offline_rl._ope.states.MOST_FEATURES", 0)  # This leaves no model.
    task = Tabular()
    hits = []
    for policy in map(task.judged_on_a_fresh_log, range(100)):
        returns = policy.reweighted.importance_sampling, policy.reweighted.doubly_robust, policy.expected_return
        hits.append([holds(interval, task.truth) for interval in returns])
        hits[-1] += [holds(policy.gain, task.gain), policy.verdict == "better"]
    assert np.mean(hits, axis=0).min() >= 0.9


@pytest.mark.slow
def test_model_holds_the_truth_in_nine_of_ten_fresh_logs(monkeypatch):
    monkeypatch.setattr("offline_rl._ope.importance_sampling.FEWEST_EFFECTIVE_EPISODES", 1000)  # The model decides.
    monkeypatch.setattr("offline_rl._ope.estimator.usual_steps", lambda _: 200)
    monkeypatch.setattr("offline_rl._ope.dynamics.BATCH", 128)
    task = Tabular()
    gains = [task.judged_on_a_fresh_log(number).gain for number in range(10)]
    assert sum(gain.low is not None and holds(gain, task.gain) for gain in gains) >= 9


def test_model_that_misses_an_effect_of_the_actions_sets_no_bounds(monkeypatch):
    """Two updates cannot teach it what the last step pays."""
    monkeypatch.setattr("offline_rl._ope.importance_sampling.FEWEST_EFFECTIVE_EPISODES", 1000)
    monkeypatch.setattr("offline_rl._ope.estimator.usual_steps", lambda _: 2)
    policy = Tabular().judged_on_a_fresh_log(0)
    assert (policy.gain.low, policy.gain.high) == (None, None)
    assert "misses an effect" in policy.reason


@pytest.mark.slow
def test_delayed_effect_is_found_in_the_past():
    """An order comes two steps later, and the observation does not show what is on its way."""
    rng = np.random.default_rng(0)
    orders = rng.uniform(0, 1, (150, 20))
    arrivals = np.pad(orders, ((0, 0), (2, 0)))[:, :20]
    log = {"episode": np.arange(150).repeat(20), "obs": rng.normal(size=3000), "order": orders.ravel()}
    offline_rl.import_log(ID, log | {"reward": arrivals.ravel() + rng.normal(0, 0.1, 3000)}, action="order")

    ranking = offline_rl.estimate({"more": lambda _: 0.8, "less": lambda _: 0.3}, dataset=ID)

    more, less = ranking.policies
    assert (more.name, more.verdict, less.verdict) == ("more", "better", "worse")
    assert more.gain.value == pytest.approx(17 * 0.3, rel=0.1)
    assert holds(more.gain, 17 * 0.3)
    assert holds(less.gain, 17 * -0.2)
    assert "order at t-2" in ranking.notes[-1]


@pytest.mark.slow
def test_slow_drift_shows_across_the_cuts_of_a_series():
    """A tank's level moves too slowly to show a bias within one of the import's episodes."""
    rng = np.random.default_rng(0)
    level = np.zeros(1201)
    valve = np.zeros(1200)
    for time in range(1200):
        valve[time] = -0.2 * level[time] + rng.normal(0, 0.3)
        level[time + 1] = level[time] + 0.2 * valve[time]
    offline_rl.import_log(ID, {"obs": level[:-1], "action": valve, "reward": -np.abs(level[:-1])}, cut=5)

    ranking = offline_rl.estimate({"leak": lambda _: 0.05, "steady": lambda row: -0.3 * row["obs"]}, dataset=ID)

    steady, leak = ranking.policies
    assert (steady.name, steady.verdict) == ("steady", "better")
    assert leak.gain.value < 0
    assert leak.gain.low is None
    assert "across the cuts" in ranking.notes[0]


@pytest.mark.slow
def test_log_that_never_varies_its_action_sets_no_bound_on_another():
    rng = np.random.default_rng(0)
    seen = rng.uniform(-1, 1, 1000)
    log = {"episode": np.arange(100).repeat(10), "obs": seen, "action": np.sin(2 * seen), "reward": np.sin(2 * seen)}
    offline_rl.import_log(ID, log)

    (policy,) = offline_rl.estimate(lambda row: 0.9, dataset=ID).policies

    assert (policy.verdict, policy.gain.low, policy.gain.high) == ("cannot tell", None, None)
    assert "hardly tried" in policy.reason


def test_images_with_continuous_actions_get_no_verdict(cli):
    videos = np.random.default_rng(0).integers(0, 255, (12, 3, 32, 32, 3), dtype=np.uint8)
    space = gymnasium.spaces.Box(0, 255, (32, 32, 3), np.uint8)
    write_minari([episode(2, observations=frames) for frames in videos], observation_space=space)
    cli("train", "bc", "--dataset", ID, *SMALL, "steps=1", "--out", "run").ok()
    result = cli("eval", "run").ok()
    assert "cannot tell" in result.out
    assert "cannot predict images" in result.out
    assert "cannot predict images" in cli("report", "run").ok().out


def test_images_with_discrete_actions_are_judged_by_their_weights(short_fits):
    rng = np.random.default_rng(0)
    spaces = {"observation_space": gymnasium.spaces.Box(0, 255, (32, 32, 3), np.uint8)}
    frames = rng.integers(0, 255, (120, 2, 32, 32, 3), dtype=np.uint8)
    actions = np.arange(120)[:, None] // 2 % 2
    logs = [episode(1, observations=frames[n], actions=actions[n], rewards=1.0 * actions[n]) for n in range(120)]
    write_minari(logs, action_space=gymnasium.spaces.Discrete(2), **spaces)

    (policy,) = offline_rl.estimate(lambda image: 1, dataset=ID).policies

    assert policy.verdict == "better"
    assert holds(policy.gain, 0.5)
