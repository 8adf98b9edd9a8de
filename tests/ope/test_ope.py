import json
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch

import offline_rl
from offline_rl._ope import verdicts
from offline_rl._ope.importance import reweighted
from offline_rl._ope.log import Log
from offline_rl._runs.estimates import Interval, Logger, Reweighted, Simulated
from offline_rl._sources.fetch import fetch
from tests.support.commands import SMALL
from tests.support.datasets import ID, episode, write_minari
from tests.support.tabular import exact_return, run_with_policy, write_tabular

RUN, CPU = Path("run"), torch.device("cpu")


@pytest.fixture(autouse=True)
def shorter_fits(monkeypatch):
    """These problems are small enough for fewer updates than a real log gets."""
    monkeypatch.setattr("offline_rl._ope.dynamics.FEWEST_STEPS", 400)
    monkeypatch.setattr("offline_rl._ope.behaviour.FEWEST_STEPS", 200)


def test_every_estimator_finds_the_exact_values_of_a_tabular_problem(cli):
    rng, gamma, steps = np.random.default_rng(1), 0.9, 4
    moves, rewards = rng.dirichlet(np.full(5, 0.5), (5, 2)), 100 * rng.random((5, 2))
    logs = write_tabular(moves, rewards, [0.5, 0.5], episodes=1000, steps=steps)
    choices = {"good": rewards.argmax(1), "poor": rewards.argmin(1)}
    for name, actions in choices.items():
        run_with_policy(name, np.eye(2)[actions].tolist(), discount=gamma)

    ranking = cli("eval", "poor", "good", "--steps", 750, "--json").json()

    for found, (name, actions), rank in zip(ranking["policies"], choices.items(), (1, 2), strict=True):
        exact, discounted = (exact_return(moves, rewards, actions, steps, one) for one in (1, gamma))
        assert (found["run"], found["rank"], found["warnings"]) == (name, rank, [])
        assert found["verdict"] == {"good": "better", "poor": "worse"}[name]
        assert [found["estimate"], found["simulated"]["discounted"]] == pytest.approx([discounted] * 2, rel=0.04)
        weighted = found["reweighted"]
        for one in (found["expected_return"], weighted["importance_sampling"], weighted["doubly_robust"]):
            assert one["value"] == pytest.approx(exact, rel=0.06) and one["low"] < exact < one["high"]
        assert weighted["effective_sample_size"] == pytest.approx(1000 / 2**steps, rel=0.3)
        assert found["simulated"]["bad_tail"] < found["simulated"]["pessimistic"] <= found["expected_return"]["value"]
        assert found["action_distance"] == pytest.approx(0.5, abs=0.03)
    logger = ranking["logger"]
    assert ranking["logged_return"] == pytest.approx(np.mean([log.rewards @ gamma ** np.arange(steps) for log in logs]))
    assert logger["real"]["value"] == pytest.approx(np.mean([log.rewards.sum() for log in logs]))
    # Both are over the log's four steps: looking further would give three times as much.
    assert logger["fitted_q"]["value"] == pytest.approx(ranking["logged_return"], rel=0.04)
    assert logger["simulated"]["expected"]["value"] == pytest.approx(logger["real"]["value"], rel=0.04)
    assert logger["model_passes"] and logger["fitted_q_passes"] and "ahead of the others" in ranking["verdict"]


def test_two_state_chain_matches_its_closed_form_and_an_untried_action_cannot_be_judged(cli):
    """Actions 0 and 1 both swap the states, and state 1 pays. Action 2 stays, and is almost never logged."""
    swap, stay = np.eye(2)[::-1], np.eye(2)
    write_tabular(np.stack([swap, swap, stay], axis=1), np.array([[0.0] * 3, [1.0] * 3]), [0.5, 0.497, 0.003])
    for action in range(3):
        run_with_policy(f"runs/always{action}", [np.eye(3)[action].tolist()], discount=0.8)

    result = cli("eval", "runs", "--steps", 500).ok()

    found = [json.loads(path.read_text())["estimates"][0] for path in sorted(Path("runs").glob("*/estimates.json"))]
    for one in found[:2]:
        assert one["estimate"] == pytest.approx(0.8 / (1 - 0.8**2), rel=0.02)
        assert one["expected_return"]["value"] == pytest.approx(20, rel=0.02)
    assert [one["verdict"] for one in found] == ["cannot tell"] * 3
    assert "No policy is shown to be better" in result.out and "the logging policy  " in result.out
    (warning,) = [line for line in result.err.splitlines() if "Do not trust" in line and "hardly tried" in line]
    assert "always2" in warning and "100% of logged states" in warning


def test_continuous_estimate_is_in_the_rewards_own_units_and_stops_at_a_termination(cli, browser):
    """Each step pays 1000 times the action, and the third ends the episode."""
    actions = np.random.default_rng(0).uniform(0, 1, (200, 3, 1)).astype(np.float32)
    times = np.arange(4.0)[:, None].repeat(2, 1)
    write_minari([episode(3, observations=times, actions=a, rewards=1000 * a[:, 0]) for a in actions])
    for name, action in (("runs/inside", 0.8), ("runs/outside", -0.9)):
        run_with_policy(name, [[float(np.arctanh(action))]], discount=0.5, seed=int(action > 0))

    inside, outside = cli("eval", "runs", "--discount", 0.9, "--steps", 750, "--json").json()["policies"]

    assert inside["estimate"] == pytest.approx(800 * (1 + 0.9 + 0.81), rel=0.02)
    assert inside["expected_return"]["value"] == pytest.approx(2400, rel=0.02)
    assert inside["action_distance"] == pytest.approx(np.sqrt(((actions - 0.8) ** 2).mean()), rel=1e-4)
    assert (inside["verdict"], inside["warnings"], inside["reweighted"]) == ("better", [], None)
    assert outside["verdict"] == "cannot tell" and "hardly tried" in outside["reason"]
    cli("report", "runs", "--pdf").ok()
    browser.goto(Path("report.html").absolute().as_uri())
    page = browser.inner_text("body")
    shown = "Estimated from the data", f"{inside['estimate']:,.0f} [", "hardly tried", "Better: ", "The logging policy"
    assert all(text in page for text in shown) and "Seeds are missing" not in page
    assert "estimated return, beside the logging" in browser.content()


def test_rare_change_of_regime_reaches_the_rollouts_and_the_bad_tail(cli):
    """The log's action follows a flag, which is raised in one episode of ten. A policy that ignores it then pays."""
    rng, logs = np.random.default_rng(0), []
    for number in range(200):
        flag = (np.arange(11) >= 5) * float(number % 10 == 0)
        actions = (flag[:-1] - 0.5 + rng.uniform(-0.5, 0.5, 10))[:, None].astype("f")
        actions[rng.random(10) < 0.3] = rng.uniform(-1, 1)
        observations, rewards = np.column_stack([flag, rng.normal(size=11)]), -((actions[:, 0] - flag[:-1] + 0.5) ** 2)
        logs.append(episode(10, end="truncated", observations=observations, actions=actions, rewards=rewards))
    write_minari(logs)
    run_with_policy("blind", [[float(np.arctanh(-0.5))]])

    (found,) = cli("eval", "blind", "--steps", 2, "--json").json()["policies"]

    assert found["expected_return"]["value"] == pytest.approx(-0.5, abs=0.35)
    assert found["simulated"]["bad_tail"] == pytest.approx(-5, abs=1.5)


@pytest.mark.parametrize("seed", range(3))
def test_weighted_estimates_equal_their_formulas_on_episodes_of_many_lengths(seed):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(1, 4, 60)
    episodes, count = np.arange(60).repeat(lengths), lengths.sum()
    actions, rewards, chances = rng.integers(2, size=count), rng.normal(size=count), rng.uniform(0.2, 0.9, count)
    ends = np.diff(episodes, append=-1) != 0
    columns = {"obs": np.arange(count) + 0.5, "next_obs": np.arange(count) + 1.5, "action": actions, "reward": rewards}
    offline_rl.import_log(ID, columns | {"episode": episodes, "terminated": ends, "propensity": chances})
    log, choices, q = Log(fetch(ID), 0.9, 1, CPU), rng.integers(2, size=count + 1), rng.normal(size=count + 1)

    found = reweighted(
        log,
        lambda rows, following: torch.from_numpy(choices)[rows + following],
        log.propensities(log.steps[2]),
        False,
        lambda rows, _actions, _left, following: torch.from_numpy(q)[rows + following],
    )

    # A table of episodes by steps, in which one that has ended goes on with a ratio of 1 and no reward.
    ratios, earned, errors, valid = (
        np.ones((60, 3)),
        np.zeros((60, 3)),
        np.zeros((60, 3)),
        np.arange(3) < lengths[:, None],
    )
    ratios[valid], earned[valid] = (actions == choices[:-1]) / chances, rewards
    errors[valid], first = rewards + ~ends * q[1:] - q[:-1], q[lengths.cumsum() - lengths]

    def formula(shares, values, base):
        weights = shares[:, None] * ratios.cumprod(axis=1)
        return np.average(base, weights=shares) + ((weights * values).sum(axis=0) / weights.sum(axis=0)).sum()

    for ours, values, base in ((found.importance_sampling, earned, 0 * first), (found.doubly_robust, errors, first)):
        exact = formula(np.ones(60), values, base)
        assert ours.value == pytest.approx(exact, abs=1e-5)
        slopes = [(formula(1 + 1e-6 * one, values, base) - exact) / 1e-6 for one in np.eye(60)]
        assert ours.margin == pytest.approx(1.96 * np.linalg.norm(slopes), rel=1e-3)
    whole = ratios.prod(axis=1)
    assert found.effective_sample_size == pytest.approx(whole.sum() ** 2 / (whole**2).sum())


def test_a_policy_gets_the_steps_that_the_logging_policy_had():
    write_minari([episode(7, 0, "truncated"), episode(2, 1, "terminated"), episode(3, 2, "truncated")])
    whole, cut = (Log(fetch(ID), 0.5, 1, CPU, horizon) for horizon in (None, 3))
    assert (whole.horizon, whole.limits.tolist(), whole.returns().tolist()) == (7, [7, 7, 3], [7, 2, 3])
    assert (cut.starts.tolist(), cut.limits.tolist()) == ([0, 3, 6, 7, 9], [3, 3, 1, 3, 3])
    assert cut.returns(0.5).tolist() == [1.75, 1.75, 1, 1.5, 1.75]


def simulated(gain, pessimistic_gain=None, leaving=0):
    """Against a logging policy that earned 100."""
    pessimistic_gain = gain if pessimistic_gain is None else pessimistic_gain
    gains = {"gain": Interval.around(gain, 5), "pessimistic_gain": Interval.around(pessimistic_gain, 5)}
    figures = {"pessimistic": 100 + pessimistic_gain, "bad_tail": 0, "discounted": 50 + gain / 2}
    expected = Interval.around(100 + gain, 5)
    return Simulated(expected=expected, leaving_share=leaving, steps_until_leaving=7, **gains, **figures)


def weighted(value, size):
    one = Interval.around(value, 5)
    return Reweighted(importance_sampling=one, doubly_robust=one, effective_sample_size=size, propensities="logged")


@pytest.mark.parametrize(
    ("evidence", "of_logger", "verdict", "reason"),
    [
        ({}, {}, "better", "20.0 more"),
        ({"simulated": simulated(-20)}, {}, "worse", "20.0 less"),
        ({"simulated": simulated(4)}, {}, "cannot tell", "within the error"),
        ({}, {"simulated": simulated(-16)}, "cannot tell", "within the error of 21.0"),
        ({"simulated": simulated(20, -30)}, {}, "cannot tell", "does not cover"),
        ({"simulated": simulated(20, 10, leaving=0.05)}, {}, "better", "pessimistic count"),
        ({"simulated": simulated(20, 10, leaving=0.05)}, {"action_variety": 0.1}, "cannot tell", "does not cover"),
        ({}, {"model_passes": False}, "cannot tell", "fails its check"),
        ({}, {"episodes": 9}, "cannot tell", "too few episodes"),
        ({"unsupported_share": 0.2}, {}, "cannot tell", "hardly tried"),
        ({"fitted_q": Interval.around(30, 5)}, {}, "cannot tell", "says the opposite"),
        ({"fitted_q": Interval.around(30, 5)}, {"fitted_q_passes": False}, "better", "more"),
        ({"reweighted": weighted(95, 50)}, {}, "cannot tell", "doubly robust estimate 95.0"),
        ({"reweighted": weighted(60, 5)}, {}, "better", "more"),
        ({"reweighted": weighted(60, 50)}, {"model_passes": False}, "worse", "doubly robust"),
        ({"simulated": None}, {"simulated": None, "why_no_model": "images"}, "cannot tell", "images"),
    ],
)
def test_verdict_needs_an_estimator_that_passes_its_check_and_none_that_objects(evidence, of_logger, verdict, reason):
    facts = {"real": Interval.around(100, 2), "discounted": 50, "episodes": 99, "horizon": 9, "prediction_error": 0.1}
    facts |= {"simulated": simulated(0), "model_passes": True, "why_no_model": None, "action_variety": 0.5}
    logger = Logger(**facts | {"fitted_q": Interval.around(50, 2), "fitted_q_passes": True} | of_logger)
    given = verdicts.Evidence(simulated(20), None, None, 0)._replace(**evidence)
    found = verdicts.verdict(given, logger)
    assert found[0] == verdict and reason in found[1]
    if not (logger.simulated and logger.model_passes):
        assert list(verdicts.doubts(given, logger))
    if logger.simulated:
        *_, doubt = verdicts.doubts(given._replace(simulated=simulated(0, leaving=0.05)), logger)
        assert "in 5% of rollouts" in doubt


@pytest.mark.usefixtures("short_fits")
def test_checkpoints_are_ranked_and_a_short_fit_is_doubted(cli):
    rng = np.random.default_rng(0)
    write_minari([episode(5, observations=rng.normal(size=(6, 2))) for _ in range(12)])
    options = ["iql", "--dataset", ID, *SMALL]
    cli("train", *options, "steps=8", "frame_stack=2", "--out", RUN).ok()
    ranking = cli("eval", RUN, "--steps", 20, "--horizon", 2, "--json").json()
    assert sorted(one["step"] for one in ranking["policies"]) == [2, 4, 6, 8]
    assert all("raise --steps" in " ".join(one["warnings"]) for one in ranking["policies"])
    assert (ranking["logger"]["horizon"], ranking["logger"]["episodes"]) == (2, 36)
    cli("train", *options, "steps=1", "discount=1", "--out", "other").ok()
    cli("eval", RUN, "other", "--offline").refused("discounts of 0.99 and 1.0")
    cli("eval", "other", "--offline").refused("below 1")
    cli("eval", RUN, "--offline", "--video", "a.gif").refused("Keep one")
    cli("eval", RUN, "--env", "CartPole-v1", "--horizon", 5).refused("Add --offline")


@pytest.mark.usefixtures("short_fits")
def test_images_get_no_model_and_no_verdict(cli):
    frames = np.random.default_rng(0).integers(0, 255, (12, 3, 32, 32, 3), dtype=np.uint8)
    space = gymnasium.spaces.Box(0, 255, (32, 32, 3), np.uint8)
    write_minari([episode(2, observations=one) for one in frames], observation_space=space)
    cli("train", "bc", "--dataset", ID, *SMALL, "steps=1", "--out", RUN).ok()
    assert "cannot tell: the model of the dynamics cannot predict images" in cli("eval", RUN, "--steps", 2).ok().out
