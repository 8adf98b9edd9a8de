import signal
from pathlib import Path

import gymnasium as gym
import nbclient
import nbformat
import numpy as np
import pytest

import offline_rl
from offline_rl._train.trainer import Loop
from tests.support.datasets import record_random
from tests.support.runs import outcome

DATASET = "builtin/hopper/medium-v0"
OPTIONS = {"preset": "quick", "steps": np.int64(5), "threads": None}


@pytest.fixture
def by_command(cli):
    cli("train", "iql", "--dataset", DATASET, "--preset", "quick", "steps=5", "--out", "command").ok()
    return outcome(Path("command"))


def test_train_equals_the_command(by_command):
    trained = offline_rl.train("iql", DATASET, **OPTIONS)
    assert outcome(Path(trained)) == by_command
    assert trained.settings["hidden_width"] == 128
    assert trained.metrics[-1]["step"] == 5


@pytest.mark.slow
def test_interrupted_train_can_be_resumed(by_command, cli, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Loop, "advance", lambda _: signal.raise_signal(signal.SIGINT))
        offline_rl.train("iql", DATASET, out="run", **OPTIONS)
    cli("resume", "run").ok()
    assert outcome(Path("run")) == by_command


def test_unknown_setting_is_refused():
    with pytest.raises(offline_rl.OfflineRLError, match="Did you mean 'discount'"):
        offline_rl.train("iql", gamma=0.9)


@pytest.mark.slow
def test_train_in_a_notebook():
    cells = [
        f"import offline_rl; run = offline_rl.train('bc', '{DATASET}', steps=3, eval_episodes=1)",
        "run.metrics[-1]['step'], offline_rl.load_policy(run)([0] * 11).shape",
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    nbclient.execute(notebook, timeout=120)
    assert "update 3: return" in "".join(output.get("text", "") for output in notebook.cells[0].outputs)
    assert notebook.cells[1].outputs[0].data["text/plain"] == "(3, (3,))"


SMALL = {"hidden_width": 8, "batch_size": 4, "eval_episodes": 2}
ONLINE = SMALL | {"steps": 12, "eval_every": 5, "log_every": 4, "warmup_env_steps": 3}


def test_seeds_give_a_list_of_runs_that_trained_together(capfd):
    rows = []
    runs = offline_rl.train(
        "bc", DATASET, seeds=range(3), steps=2, log_every=2, callback=rows.append, out="runs", **SMALL
    )
    assert capfd.readouterr().err.count("in a population of 3") == 3
    assert rows == [run.metrics[0] | {"seed": seed} for seed, run in enumerate(runs)]
    assert [run.step for run in offline_rl.resume("runs", steps=3)] == [3, 3, 3]


def test_callback_gets_each_row_and_its_error_reaches_the_caller():
    rows = []
    run = offline_rl.train("bc", DATASET, steps=4, log_every=2, callback=rows.append, **SMALL)
    assert rows == run.metrics
    with pytest.raises(ZeroDivisionError):
        offline_rl.resume(run, steps=6, callback=lambda row: 1 / 0)


def test_finetune_starts_a_run_that_acts_in_the_environment():
    start = offline_rl.train("td3bc", DATASET, steps=1, **SMALL)
    assert offline_rl.finetune(start, steps=2, warmup_env_steps=3).metrics[-1]["env_steps"] == 5


def test_settings_are_those_that_train_would_use():
    run = offline_rl.train("bc", DATASET, preset="quick", steps=1, **SMALL)
    assert offline_rl.settings("bc", dataset=DATASET, preset="quick", steps=1, **SMALL) == run.settings


@pytest.mark.slow
def test_plain_environment_object_trains_as_its_id_does():
    by_id = offline_rl.train("dqn", env="CartPole-v1", **ONLINE)
    by_object = offline_rl.train("dqn", env=gym.make("CartPole-v1"), **ONLINE)
    assert by_object.settings == by_id.settings
    for ours, theirs in zip(by_object.metrics, by_id.metrics, strict=True):
        assert ours == pytest.approx(theirs, rel=1e-5)
    assert offline_rl.evaluate(by_object).mean_return == by_id.mean_return


class Paying(gym.Env):
    observation_space = gym.spaces.Box(-1, 1, (4,))
    action_space = gym.spaces.Discrete(2)

    def __init__(self, pay):
        self.pay = pay

    def reset(self, seed=None, options=None):
        self.steps = 0
        return np.zeros(4, "f"), {}

    def step(self, action):
        self.steps += 1
        return np.zeros(4, "f"), self.pay, self.steps == 3, False, {}

    def close(self):
        raise AssertionError("the environment is the user's to close")


def test_own_environment_object_is_learned_in_and_needed_again_to_resume():
    run = offline_rl.train("dqn", env=Paying(2), **ONLINE)
    assert run.mean_return == 6
    with pytest.raises(offline_rl.OfflineRLError, match="pass it again as `env=`"):
        offline_rl.resume(run, steps=13)
    assert offline_rl.resume(run, env=Paying(2), steps=13).step == 13


def test_with_a_dataset_the_environment_is_evaluated_in_and_tells_runs_apart():
    dataset = record_random("CartPole-v1", 2)
    runs = [offline_rl.train("bc", dataset, env=Paying(pay), seeds=[0], steps=1, **SMALL)[0] for pay in (1, 5, 5)]
    assert [run.mean_return for run in runs] == [3, 15, 15]
    assert runs[0] != runs[1] == runs[2]


@pytest.mark.slow
def test_changed_mujoco_model_is_not_taken_for_the_registered_one():
    heavy = gym.make("Hopper-v5")
    heavy.unwrapped.model.body_mass[1] *= 2
    names = [
        offline_rl.train("bc", DATASET, env=env, steps=1, **SMALL).settings["eval_env"]
        for env in (gym.make("Hopper-v5"), heavy)
    ]
    assert names[0] == "Hopper-v5"
    assert names[1].startswith("object/HopperEnv-")


def test_environment_that_does_not_fit_the_data_is_refused():
    with pytest.raises(offline_rl.OfflineRLError, match="but the data has"):
        offline_rl.train("bc", DATASET, env="CartPole-v1")
