"""A run never gives a wrong number in silence: not when its files change, nor when its data or its length does."""

import os
import resource
import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import offline_rl
from offline_rl._runs.run import Run
from offline_rl._sources.fetch import fetch
from tests.support.commands import SMALL, TINY, run, tiny
from tests.support.datasets import ID, episode, flip_byte, record_random, write_minari
from tests.support.runs import outcome, slow_after_the_first

RUN = Path("run")


@pytest.fixture
def finished(cli):
    cli("train", "iql", *TINY, "steps=6", "log_every=2", "--out", RUN).ok()
    return Run.open(RUN)


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, 1))


def test_data_is_compared_over_the_evaluations_horizon(cli):
    observations = np.zeros((31, 3), np.float32)
    logs = [episode(30, observations=observations, rewards=np.arange(30.0), end="truncated") for _ in range(2)]
    write_minari(logs, env=gym.make("Pendulum-v1", max_episode_steps=10))

    result = cli("train", "bc", "--dataset", ID, *SMALL, "steps=1", "--out", RUN).ok()

    assert "the data's is 45.0 over the same first 10 steps" in result.out
    shutil.rmtree(os.environ["OFFLINE_RL_HOME"])
    found = cli("eval", RUN, "--json").json()
    assert (found["dataset_mean_return"], found["dataset_return_horizon"]) == (45, 10)
    assert cli("report", RUN, "--json").json()["scores"][0]["dataset_mean_return"] == 45


def test_data_that_was_cut_short_says_so(cli):
    write_minari([episode(5, observations=np.zeros((6, 3), "f"), end="truncated")], env=gym.make("Pendulum-v1"))
    assert "cut off after about 5 steps" in cli("train", "bc", "--dataset", ID, *SMALL, "steps=1").ok().out


@pytest.mark.parametrize("released", [False, True])
def test_edited_config_is_noticed(cli, finished, released):
    path = RUN
    if released:
        path = shutil.copytree(Path(__file__).parents[1] / "released/v1-runs/stopped/iql", Path("old"))
    edit(path / "config.yaml", "expectile: 0.7", "expectile: 0.9")
    for command in ("report", "resume", "eval", "finetune"):
        cli(command, path).refused("expectile=0.9", "trained with 0.7")


@pytest.mark.parametrize(
    ("name", "change", "words"),
    slow_after_the_first(
        [
            ("metrics.jsonl", lambda path: edit(path, '"eval/return": ', '"eval/return": 9'), "was edited"),
            ("metrics.jsonl", Path.unlink, "was deleted"),
            ("attempts.jsonl", lambda path: edit(path, '"threads"', '"thread"'), "line 1"),
            ("timing.jsonl", lambda path: edit(path, '"step": 4', '"step": "four"'), "line 2"),
        ]
    ),
    ids=range(4),
)
def test_edited_rows_get_a_message(cli, finished, name, change, words):
    change(RUN / name)
    cli("resume", RUN, "steps=8").refused(name, words)
    if name == "metrics.jsonl":
        result = cli("report", RUN)
        assert words in result.err
        assert "Traceback" not in result.err


def test_deleted_attempts_are_named(cli, finished):
    (RUN / "attempts.jsonl").unlink()
    assert "attempts.jsonl is missing" in cli("resume", RUN, "steps=8").ok().err


def test_damaged_policy_is_written_again_from_its_checkpoint(cli, finished):
    before = outcome(RUN)
    flip_byte(RUN / "policies/last.safetensors", -5)
    cli("eval", RUN).refused("last.safetensors is damaged", "offline-rl resume")
    cli("resume", RUN).ok()
    assert outcome(RUN) == before


@pytest.mark.parametrize("column", ["steps/next/reward", "chains/stop"])
def test_damaged_store_is_not_trained_on(cli, column):
    write_minari()
    flip_byte(fetch(ID).file(column))
    cli("train", "calql", "--dataset", ID, *SMALL, "steps=1").refused("damaged", column)
    with pytest.raises(offline_rl.OfflineRLError, match="damaged"):
        offline_rl.load(ID)


def test_removed_store_is_named(cli):
    name = record_random("CartPole-v1", 2)
    cli("train", "bc", "--dataset", name, *SMALL, "steps=1", "--out", RUN).ok()
    cli("remove", name, "--yes").ok()
    cli("eval", RUN, "--offline").refused("was removed", "your own data")


@pytest.mark.parametrize("name", slow_after_the_first(["cql", "td3bc", "dqn"]))
def test_extended_run_equals_one_that_was_long_from_the_start(cli, name):
    command = [
        "train",
        *tiny(name, name == "dqn"),
        "--preset",
        "published",
        "log_every=70",
        "eval_every=150",
        "keep_policies=2",
    ]
    cli(*command, "steps=200", "--out", "whole").ok()
    cli(*command, "steps=100", "--out", RUN).ok()

    result = cli("resume", RUN, "steps=200").ok()

    assert "schedule" not in result.err
    assert Run.open(RUN).extensions == [{"from": 100, "to": 200}]
    extended = outcome(RUN)
    assert extended.pop("step-000000050.safetensors")
    assert extended == outcome(Path("whole"))
    assert Run.open(RUN).method_values() == Run.open(Path("whole")).method_values()
    cli("resume", RUN, "steps=150").refused("only be made longer")


def test_extending_a_schedule_is_said_and_recorded(cli, finished):
    assert "schedule" in cli("resume", RUN, "steps=8").ok().err
    assert Run.open(RUN).method_values()["extended_from"] == "6"


@pytest.mark.slow
def test_setting_that_does_nothing_is_named_and_makes_no_other_method(cli):
    for seed, words in enumerate([[], ["epsilon=0.3", "laber_factor=2"]]):
        result = cli("train", "iql", *TINY, "steps=1", "--seed", seed, *words).ok()
    assert "do nothing in this run: epsilon=0.3, laber_factor=2" in result.err
    assert [(row["method"], row["seeds"]) for row in cli("report", "runs", "--json").json()["scores"]] == [
        ("iql (auto)", 2)
    ]


@pytest.mark.slow
def test_released_runs_are_pooled_with_each_other_and_not_with_new_ones(cli, monkeypatch):
    shutil.copytree(Path(__file__).parents[1] / "released/v1-runs", ".", dirs_exist_ok=True)
    monkeypatch.setenv("OFFLINE_RL_HOME", str(Path("home").absolute()))
    old = next(Path("runs").glob("*/iql-*-seed0"))
    cli("train", "iql", "--config", old / "config.yaml", "--seed", 2, "--out", "runs/new").ok()
    assert {row["method"]: row["seeds"] for row in cli("report", "runs", "--json").json()["scores"]} == {
        "bc": 2,
        "iql preprocessing=0.1.0": 2,
        "iql": 1,
    }


@pytest.mark.slow
def test_export_onto_a_full_disk_leaves_the_old_one_whole(cli):
    cli("train", "bc", *TINY, "steps=4", "--out", RUN).ok()
    cli("export-policy", RUN, "--out", "out/policy.onnx", "--policy", 1).ok()
    before = {path: path.read_bytes() for path in Path("out").iterdir()}
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before[Path("out/policy.pt2")]) - 2000, limits[1]))
    try:
        result = cli("export-policy", RUN, "--out", "out/policy.onnx")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    result.refused("policy.pt2")
    assert {path: path.read_bytes() for path in Path("out").iterdir()} == before


@pytest.mark.slow
def test_export_that_differs_from_the_policy_is_not_written(cli, finished, monkeypatch):
    monkeypatch.setattr("onnx.reference.ReferenceEvaluator.run", lambda *_: [np.ones((9, 3))])
    cli("export-policy", RUN).refused("ONNX program gives another action")
    assert not (RUN / "exported").exists()


class Goal(gym.Env):
    """Pays 0.013, and succeeds at its second step if its seed is even."""

    observation_space = gym.spaces.Box(-1, 1, (1,))
    action_space = gym.spaces.Discrete(2)

    def __init__(self, pay=0.013):
        self.pay = pay

    def reset(self, seed=None, options=None):
        self.succeeds = seed % 2 == 0
        self.steps = 0
        return np.zeros(1, "f"), {}

    def step(self, action):
        self.steps += 1
        return (
            np.zeros(1, "f"),
            self.pay * (self.steps == 1),
            False,
            False,
            {"success": self.succeeds and self.steps == 2},
        )


def test_success_rate_small_returns_and_scoring_elsewhere(cli, monkeypatch):
    for name in ("Goal-v0", "Other-v0"):
        monkeypatch.setitem(gym.registry, name, gym.envs.registration.EnvSpec(name, Goal, max_episode_steps=3))
    result = cli("train", "bc", "--dataset", record_random("Goal-v0"), *SMALL, "steps=1", "--out", RUN).ok()
    assert "return is 0.0130; the data's is 0.0130" in result.out
    assert Run.open(RUN).metrics.read()[-1]["eval/success_rate"] == 0.5
    assert "gymnasium" in Run.open(RUN).attempts.read()[0]["simulators"]

    elsewhere = ["eval", RUN, "--env", "Other-v0", "--env-arg", "pay=2", "--env-arg", "max_episode_steps=1"]
    found = cli(*elsewhere, "--json").json()

    assert [found[key] for key in ("mean_return", "mean_length", "success_rate", "dataset_mean_return")] == [
        2,
        1,
        0,
        None,
    ]
    assert found["other_environment"] == {"id": "Other-v0", "arguments": {"pay": 2, "max_episode_steps": 1}}
    assert "in Other-v0 pay=2 max_episode_steps=1, which you chose" in cli(*elsewhere).out
    cli("eval", RUN, "--env", "CartPole-v1").refused("Cannot score")
    cli("eval", RUN, "--env-arg", "wage=2").refused("wage")


def test_unusable_gpu_is_named_and_a_gpu_job_does_not_fall_back(cli, monkeypatch):
    monkeypatch.setattr("offline_rl._train.device.why_gpu_is_unusable", lambda _: "It has no kernels.")
    assert "It has no kernels. This run uses the CPU" in cli("train", "bc", *TINY, "steps=1").ok().err
    monkeypatch.setenv("SLURM_JOB_GPUS", "0")
    cli("train", "bc", *TINY, "steps=1").refused("It has no kernels", "device=cpu")


@pytest.mark.slow
def test_report_imports_no_torch(cli):
    cli("train", "bc", *TINY, "steps=2", "--out", RUN).ok()
    result = run("report", RUN, "--out", "scores.csv", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}).ok()
    assert " yaml\n" in result.err
    assert " torch\n" not in result.err
