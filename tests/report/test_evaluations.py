from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import offline_rl
from tests.support.commands import SMALL
from tests.support.datasets import record_random
from tests.support.results import opened


class Wage(gym.Env):
    """Pays its argument for each of two steps."""

    observation_space = action_space = gym.spaces.Box(-1, 1, (1,))

    def __init__(self, pay=1, note=""):
        self.pay = pay

    def reset(self, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), float(self.pay), False, False, {}


@pytest.fixture
def sweep(cli, monkeypatch):
    monkeypatch.setitem(gym.registry, "Wage-v0", gym.envs.registration.EnvSpec("Wage-v0", Wage, max_episode_steps=2))
    dataset = record_random("Wage-v0")
    for seed in (0, 1):
        cli("train", "idql", "--dataset", dataset, *SMALL, "steps=1", "--seed", seed, "--out", f"runs/{seed}").ok()


def test_named_grid_becomes_a_table(cli, sweep, browser):
    scores = cli("eval", "runs", "--name", "pay", "--env-arg", "pay=3,5", "--set", "candidates=1,2", "--json").json()

    text = offline_rl.report("runs", out=["report.html", "table.md"]).text

    assert [score["mean_return"] for score in scores] == [6, 6, 10, 10] * 2
    for pay, candidates in ((3, 1), (3, 2), (5, 1), (5, 2)):
        row = f"| env.pay={pay} candidates={candidates} | {2 * pay}.0"
        assert row in Path("table.md").read_text()
    assert text.count("(n=2)") == 4
    assert "policy=last episodes=2" in " ".join(text.split())
    assert "Evaluation: pay" in opened(browser)


def test_evaluation_is_replaced_whole_and_left_out_once_its_run_trains_on(cli, sweep):
    offline_rl.evaluate("runs", name="pay", env_args=[{"pay": 3}, {"pay": 4}])
    cli("eval", "runs", "--name", "pay", "--env-arg", "pay=7", "--set", "candidates=1,0").refused("candidates")
    assert "env.pay=4" in offline_rl.report("runs", out=()).text

    again = cli("eval", "runs", "--name", "pay", "--env-arg", "pay=7", "--env-arg", 'note="a,b"').ok()
    cli("resume", "runs/1", "steps=2").ok()
    report = offline_rl.report("runs", out=())

    assert "Replacing the evaluation pay" in again.err
    assert "14.0 (n=1)" in report.text
    assert "env.note=a,b" in report.text
    assert "env.pay=4" not in report.text
    assert any("evaluation pay leaves out 1" in warning for warning in report.warnings)


def test_mistakes_are_refused_and_damage_is_named(cli, sweep):
    cli("eval", "runs", "--name", "../x").refused("cannot name")
    cli("eval", "runs", "--name", "x", "--offline").refused("--name")
    cli("eval", "runs", "--name", "x", "--env-arg", "pay=1,1").refused("twice")
    cli("eval", "runs/0", "--env-arg", "pay=1,2", "--video", "x.gif").refused("films one")
    assert not list(Path("runs").glob("*/evaluations"))

    assert offline_rl.evaluate("runs/0", name="plain").mean_return == 2
    Path("runs/0/evaluations/plain.json").write_text("{")

    assert any("plain.json" in warning for warning in offline_rl.report("runs", out=()).warnings)
