"""Whole estimates, on problems whose true values are known."""

from pathlib import Path

import gymnasium
import numpy as np
import pytest

import offline_rl
from offline_rl._ope.dynamics import FEWEST_STEPS
from offline_rl._ope.results import read_estimates
from offline_rl._runs.run import Run
from tests.support.commands import SMALL
from tests.support.datasets import ID, episode, write_minari
from tests.support.tabular import exact_return, run_with_policy, write_tabular

RUN = Path("run")


@pytest.fixture(autouse=True)
def shorter_fits(monkeypatch):
    """These problems are small enough for fewer updates than a real log gets."""
    monkeypatch.setattr("offline_rl._ope.dynamics.FEWEST_STEPS", 400)
    monkeypatch.setattr("offline_rl._ope.behaviour.FEWEST_STEPS", 200)


@pytest.mark.slow
def test_every_estimator_finds_the_exact_values_of_a_tabular_problem():
    discount = 0.9
    steps = 4
    rng = np.random.default_rng(1)
    moves = rng.dirichlet(np.full(5, 0.5), (5, 2))
    rewards = 100 * rng.random((5, 2))
    logs = write_tabular(moves, rewards, [0.5, 0.5], episodes=1000, steps=steps)
    choices = {"good": rewards.argmax(1), "poor": rewards.argmin(1)}
    for name, actions in choices.items():
        run_with_policy(name, np.eye(2)[actions].tolist())

    ranking = offline_rl.estimate(["poor", "good"], discount=discount, steps=750)

    outcomes = [(policy.run.name, policy.rank, policy.verdict) for policy in ranking.policies]
    assert outcomes == [("good", 1, "better"), ("poor", 2, "worse")]
    assert "ahead of the others" in ranking.verdict
    for policy, actions in zip(ranking.policies, choices.values(), strict=True):
        exact = exact_return(moves, rewards, actions, steps)
        discounted = exact_return(moves, rewards, actions, steps, discount)
        assert policy.warnings + policy.fitted_q_warnings == ()
        assert policy.fitted_q.value == pytest.approx(discounted, rel=0.04)
        assert policy.simulated.discounted == pytest.approx(discounted, rel=0.04)
        weighted = policy.reweighted
        for interval in (policy.expected_return, weighted.importance_sampling, weighted.doubly_robust):
            assert interval.value == pytest.approx(exact, rel=0.06)
            assert interval.low < exact < interval.high
        assert weighted.effective_sample_size == pytest.approx(1000 / 2**steps, rel=0.3)
        assert policy.simulated.bad_tail < policy.simulated.pessimistic <= policy.expected_return.value
        assert policy.action_distance == pytest.approx(0.5, abs=0.03)
    logger = ranking.logger
    assert logger.discounted == pytest.approx(np.mean([log.rewards @ discount ** np.arange(steps) for log in logs]))
    assert logger.real.value == pytest.approx(np.mean([log.rewards.sum() for log in logs]))
    # Both are over the log's four steps: looking further would give three times as much.
    assert logger.fitted_q.value == pytest.approx(logger.discounted, rel=0.04)
    assert logger.simulated.expected.value == pytest.approx(logger.real.value, rel=0.04)
    assert logger.model_passes
    assert logger.fitted_q_passes


@pytest.mark.slow
def test_only_the_logged_actions_of_a_two_state_chain_can_be_judged(cli):
    """Actions 0 and 1 both swap the states, and state 1 pays. Action 2 stays, and is almost never logged."""
    swap = np.eye(2)[::-1]
    write_tabular(np.stack([swap, swap, np.eye(2)], axis=1), np.array([[0.0] * 3, [1.0] * 3]), [0.5, 0.497, 0.003])
    runs = [run_with_policy(f"runs/always{action}", [np.eye(3)[action].tolist()]) for action in range(3)]

    result = cli("eval", "runs", "--discount", 0.8, "--steps", 500).ok()

    estimates = [read_estimates(Run.open(Path(run)))[0] for run in runs]
    for estimate in estimates[:2]:
        assert estimate.fitted_q.value == pytest.approx(0.8 / (1 - 0.8**2), rel=0.02)
        assert estimate.expected_return.value == pytest.approx(20, rel=0.02)
    assert [estimate.verdict for estimate in estimates] == ["cannot tell"] * 3
    assert "No policy is shown to be better" in result.out
    assert "the logging policy  " in result.out
    (warning,) = [line for line in result.err.splitlines() if "Do not trust" in line and "hardly tried" in line]
    assert "always2" in warning
    assert "100% of logged states" in warning


def write_three_paid_steps():
    """Each step pays 1000 times the action, and the third ends the episode. One policy stays within the log."""
    actions = np.random.default_rng(0).uniform(0, 1, (200, 3, 1)).astype(np.float32)
    times = np.arange(4.0)[:, None].repeat(2, 1)
    write_minari([episode(3, observations=times, actions=taken, rewards=1000 * taken[:, 0]) for taken in actions])
    run_with_policy("runs/inside", [[float(np.arctanh(0.8))]], seed=1)
    run_with_policy("runs/outside", [[float(np.arctanh(-0.9))]], seed=0)
    return actions


@pytest.mark.slow
def test_continuous_estimate_is_in_the_rewards_units_up_to_a_termination():
    actions = write_three_paid_steps()

    inside, outside = offline_rl.estimate("runs", discount=0.9, steps=750).policies

    assert inside.fitted_q.value == pytest.approx(800 * (1 + 0.9 + 0.81), rel=0.02)
    assert inside.expected_return.value == pytest.approx(2400, rel=0.02)
    assert inside.action_distance == pytest.approx(np.sqrt(((actions - 0.8) ** 2).mean()), rel=1e-4)
    assert inside.verdict == "better"
    assert inside.warnings + inside.fitted_q_warnings == ()
    assert inside.reweighted is None
    assert outside.verdict == "cannot tell"
    assert "hardly tried" in outside.reason


def test_report_shows_the_verdicts(cli, browser):
    write_three_paid_steps()
    inside, _ = offline_rl.estimate("runs", discount=0.9, steps=20).policies
    cli("report", "runs", "--pdf").ok()
    browser.goto(Path("report.html").absolute().as_uri())
    page = browser.inner_text("body")
    for text in ("Estimated from the data", f"{inside.expected_return.value:,.0f} [", "hardly tried", "Better: "):
        assert text in page
    assert "The logging policy" in page
    assert "Seeds are missing" not in page
    assert "estimated return, beside the logging" in browser.content()


@pytest.mark.slow
def test_rare_change_of_regime_reaches_the_bad_tail(monkeypatch):
    """The log's action follows a flag, which is raised in one episode of ten. A policy that ignores it then pays."""
    monkeypatch.setattr("offline_rl._ope.dynamics.FEWEST_STEPS", FEWEST_STEPS)  # A rare flag takes the usual fit.
    rng = np.random.default_rng(0)
    logs = []
    for number in range(200):
        flag = (np.arange(11) >= 5) * float(number % 10 == 0)
        actions = (flag[:-1] - 0.5 + rng.uniform(-0.5, 0.5, 10))[:, None].astype("f")
        actions[rng.random(10) < 0.3] = rng.uniform(-1, 1)
        observations = np.column_stack([flag, rng.normal(size=11)])
        rewards = -((actions[:, 0] - flag[:-1] + 0.5) ** 2)
        logs.append(episode(10, end="truncated", observations=observations, actions=actions, rewards=rewards))
    write_minari(logs)
    run_with_policy("blind", [[float(np.arctanh(-0.5))]])

    (policy,) = offline_rl.estimate("blind", steps=2).policies

    assert policy.expected_return.value == pytest.approx(-0.5, abs=0.35)
    assert policy.simulated.bad_tail == pytest.approx(-5, abs=1.5)


def train_on_noise(cli, *words):
    rng = np.random.default_rng(0)
    write_minari([episode(5, observations=rng.normal(size=(6, 2))) for _ in range(12)])
    cli("train", "iql", "--dataset", ID, *SMALL, *words, "--out", RUN).ok()


def test_command_prints_the_functions_ranking_of_every_kept_policy(cli, short_fits):
    train_on_noise(cli, "steps=8", "frame_stack=2")
    printed = cli("eval", RUN, "--steps", 20, "--horizon", 2, "--json").json()
    ranking = offline_rl.estimate(RUN, steps=20, horizon=2)

    assert sorted(policy.step for policy in ranking.policies) == [2, 4, 6, 8]
    assert [row["fitted_q"] for row in printed["policies"]] == [vars(policy.fitted_q) for policy in ranking.policies]
    assert (printed["logger"]["horizon"], printed["logger"]["episodes"]) == (2, 36)
    assert "logger" not in printed["policies"][0]


def test_short_fit_of_q_is_doubted_apart_from_the_other_figures(cli, short_fits):
    train_on_noise(cli, "steps=1")
    (policy,) = offline_rl.estimate(RUN, steps=20).policies
    assert "raise --steps" in " ".join(policy.fitted_q_warnings)
    assert "raise --steps" not in " ".join(policy.warnings)


def test_cloning_takes_the_discount_of_the_runs_beside_it(cli, short_fits):
    train_on_noise(cli, "steps=1", "discount=0.9")
    cli("train", "bc", "--dataset", ID, *SMALL, "steps=1", "--out", "clone").ok()
    assert offline_rl.estimate([RUN, "clone"], steps=2).discount == 0.9


def test_conflicting_options_are_refused(cli):
    train_on_noise(cli, "steps=1")
    cli("train", "iql", "--dataset", ID, *SMALL, "steps=1", "discount=1", "--out", "other").ok()
    cli("eval", RUN, "other", "--offline").refused("discounts of 0.99 and 1.0")
    cli("eval", "other", "--offline").refused("below 1")
    cli("eval", RUN, "--offline", "--video", "a.gif").refused("Keep one")
    cli("eval", RUN, "--env", "CartPole-v1", "--horizon", 5).refused("Add --offline")


def test_images_get_no_verdict(cli, short_fits):
    videos = np.random.default_rng(0).integers(0, 255, (12, 3, 32, 32, 3), dtype=np.uint8)
    space = gymnasium.spaces.Box(0, 255, (32, 32, 3), np.uint8)
    write_minari([episode(2, observations=frames) for frames in videos], observation_space=space)
    cli("train", "bc", "--dataset", ID, *SMALL, "steps=1", "--out", RUN).ok()
    assert "cannot tell: the model of the dynamics cannot predict images" in cli("eval", RUN, "--steps", 2).ok().out
