"""Measures and their limits in verdicts, on a task whose shares are known."""

import numpy as np
import pytest
from scipy.stats import norm

import offline_rl
from offline_rl._ope.results import Interval
from offline_rl._ope.verdict import within_limits
from offline_rl._settings.limits import parse_measure_limits
from tests.support.logs import NAME

MEASURES = {"hot": "next(heat) > 1", "wear": "wear"}


def import_oven(episodes=300, steps=12):
    """The next heat is the action plus noise. Heat pays, and wears the oven by its square, which is not observed."""
    rng = np.random.default_rng(0)
    power = rng.normal(0, 0.7, (episodes, steps))
    after = power + rng.normal(0, 0.3, power.shape)
    heat = np.hstack([rng.normal(0, 0.7, (episodes, 1)), after[:, :-1]])
    columns = {"heat": heat, "power": power, "reward": after, "wear": after**2, "episode": np.indices(power.shape)[0]}
    log = {name: values.ravel() for name, values in columns.items()}
    offline_rl.import_log(NAME, log, observation="heat", action="power", measure=MEASURES)


@pytest.mark.parametrize(
    ("limit", "share", "expected"),
    [
        ("hot<=10%", Interval(0.05, 0.02, 0.09), "better"),
        ("hot<=10%", Interval(0.05, 0.02, 0.11), "cannot tell"),
        ("hot<=10%", Interval(0.05), "cannot tell"),
        ("hot<=10%", Interval(0.2, 0.11, 0.3), "breaks a limit"),
        ("hot>=0.1", Interval(0.05, 0.02, 0.09), "breaks a limit"),
        ("cold<=1;hot>=0.01", Interval(0.05, 0.02, 0.09), "cannot tell"),
    ],
)
def test_policy_is_better_only_if_it_is_shown_to_keep_its_limits(limit, share, expected):
    assert within_limits("better", "it earns more", parse_measure_limits(limit), {"hot": share})[0] == expected


@pytest.mark.slow
def test_intervals_hold_the_true_measures_and_a_hot_policy_is_not_called_better():
    import_oven()
    powers = {"mild": 0.4, "hot": 1.0}
    rules = {name: lambda _, power=power: power for name, power in powers.items()}
    ranking = offline_rl.estimate(rules, dataset=NAME, limit="hot <= 20%")
    assert {policy.name: policy.verdict for policy in ranking.policies} == {"mild": "better", "hot": "breaks a limit"}
    for policy in ranking.policies:
        power = powers[policy.name]
        for measure, true in zip(policy.measures, (norm.sf(1, power, 0.3), power**2 + 0.09), strict=True):
            assert measure.value.low <= true <= measure.value.high
            assert measure.value.value == pytest.approx(true, abs=0.07)
        assert policy.measures[0].logged.value == pytest.approx(norm.sf(1, 0, np.hypot(0.7, 0.3)), abs=0.015)


@pytest.mark.slow
def test_training_obeys_a_limit_which_then_follows_the_policy(cli):
    import_oven()
    sizes = {"steps": 1000, "hidden_width": 32, "batch_size": 128, "keep_policies": 1, "edge_caution": 0, "n_step": 1}
    heats = np.linspace(-0.5, 1, 20)[:, None]
    free = offline_rl.train("iql", NAME, out="runs/free", discount=0.5, **sizes | {"steps": 400})
    held = offline_rl.train("iql", NAME, out="runs/held", discount=0.5, measure_limit="hot<=20%", **sizes)
    assert norm.sf(1, offline_rl.load_policy(free)(heats), 0.3).mean() > 0.5
    powers = offline_rl.load_policy(held)(heats)
    assert norm.sf(1, powers, 0.3).mean() <= 0.2
    assert powers.mean() > 0.3

    assert "hot <= 0.2" in cli("eval", "runs/held").ok().out
    export = offline_rl.export_policy(held)
    assert export.details["verdict"]["measures"][0]["limits"] == ("hot <= 0.2",)
    assert offline_rl.estimate(export.onnx, dataset=NAME, steps=16).policies[0].measures[0].limits == ("hot <= 0.2",)
    assert "The logging policy" in offline_rl.report("runs", out=()).text


@pytest.mark.slow
def test_discrete_policy_gives_up_the_best_choice_for_a_limit():
    rng = np.random.default_rng(0)
    dose = rng.integers(3, size=3000)
    log = {"obs": rng.normal(size=3000), "dose": dose, "reward": 1.0 * dose, "harm": 1.0 * (dose == 2)}
    offline_rl.import_log(NAME, log, action="dose", action_type="discrete", row_layout="one-step", measure="harm")
    run = offline_rl.train("iql", NAME, steps=600, hidden_width=16, batch_size=64, measure_limit="harm<=0.05")
    assert (offline_rl.load_policy(run)(log["obs"][:200, None]) == 1).mean() > 0.85
