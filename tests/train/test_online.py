import shlex
import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch

import offline_rl
from offline_rl._replay.online_buffer import saved_steps
from offline_rl._report.figures import learning_curves
from offline_rl._report.provenance import reproducing_command
from offline_rl._report.results import Results
from offline_rl._runs.run import Run
from offline_rl._settings.resolve import resolve
from offline_rl._sources.fetch import fetch
from offline_rl._train.lifecycle import create_finetuning, create_run
from tests.support.commands import SMALL, tiny
from tests.support.datasets import ID, record_random, write_minari
from tests.support.oracle import random
from tests.support.runs import learner_of, outcome, slow_after_the_first, stopping_at_evaluation

RUN = Path("run")


class Counter(gym.Env):
    """Observes how many steps it has ever taken, which no reset undoes."""

    observation_space = gym.spaces.Box(0, np.inf, (1,))
    action_space = gym.spaces.Discrete(2)
    steps = 0

    def reset(self, seed=None, options=None):
        return np.float32([self.steps]), {}

    def step(self, action):
        self.steps += 1
        return np.float32([self.steps]), float(action), False, False, {}


@pytest.fixture
def counter(monkeypatch):
    monkeypatch.setitem(
        gym.registry, "Counter-v0", gym.envs.registration.EnvSpec("Counter-v0", Counter, max_episode_steps=7)
    )
    return "Counter-v0"


@pytest.mark.parametrize(("ratio", "env_steps"), [(1, [30, 40]), (0.25, [60, 100]), (4, [23, 25])])
def test_updates_per_env_step_means_what_it_says(cli, ratio, env_steps):
    cli("train", *tiny("dqn", True), f"updates_per_env_step={ratio}", "steps=20", "log_every=10", "--out", RUN).ok()
    assert [row["env_steps"] for row in Run.open(RUN).metrics.read()] == env_steps


@pytest.mark.slow
def test_experience_becomes_a_dataset_that_the_environment_agrees_with(cli):
    options = ["steps=430", "warmup_env_steps=20", "checkpoint_every=37"]
    cli("train", "sac", "--env", "Pendulum-v1", *SMALL, *options, "--out", RUN).ok()

    facts = cli("collect", "--replay", RUN, "--name", ID, "--json").json()

    assert (facts["episodes"], facts["transitions"]) == (3, 450)
    steps = offline_rl.load(ID)[:]
    physics = gym.make("Pendulum-v1").unwrapped
    assert 1 < steps["action"].abs().max() <= 2
    for step in steps[::7].unbind(0):
        cos, sin, speed = step["observation"].tolist()
        physics.state = np.array([np.arctan2(sin, cos), speed])
        following, reward, *_ = physics.step(step["action"].numpy())
        np.testing.assert_allclose(
            [*following, reward], [*step["next", "observation"], *step["next", "reward"]], atol=1e-4
        )
    assert cli("collect", "--replay", RUN, "--steps", 201, "--name", "test/early-v0", "--json").json()["episodes"] == 2
    assert "mean_return" in cli("train", "bc", "--dataset", ID, *SMALL, "steps=1", "--json").json()


@pytest.mark.slow
def test_old_experience_leaves_the_window_and_epsilon_falls(counter):
    options = {"replay_size": 50, "warmup_env_steps": 0, "epsilon": 0, "epsilon_env_steps": 100, "hidden_width": 8}
    run = create_run(resolve("dqn", {"env": counter, "sampler": "per", "critic_learning_rate": 1e-12} | options), None)
    learner = learner_of(run)
    learner.algorithm.critics.body.layers[-1].bias.data[0, 0, 1] = 1e4
    for step in range(230):
        learner.update(step + 1)
    experience = learner.explorer.buffer
    assert experience.sample(5000, random())["observation"].unique().tolist() == list(range(180, 230))
    assert learner.sampler.candidates(random(), 1)[0]["observation"].min() >= 180
    experience.save()
    actions = np.array([step.action[0] for *_, step in saved_steps(run.experience_path, 230)])
    assert 0.55 < actions[:100].mean() < 0.9
    assert actions[100:].all()


@pytest.mark.slow
def test_environment_that_cannot_repeat_an_episode_is_cut_off_there(cli, counter):
    with stopping_at_evaluation():
        cli("train", "dqn", "--env", counter, *SMALL, "warmup_env_steps=0", "eval_every=10", "steps=20", "--out", RUN)

    assert "did not repeat the interrupted episode" in cli("resume", RUN).ok().err
    cli("collect", "--replay", RUN, "--name", ID).ok()
    assert fetch(ID).array("episodes/length").tolist() == [7, 3, 7, 3]
    steps = offline_rl.load(ID)[:]
    assert (steps["next", "observation"] == steps["observation"] + 1).all()


def test_fine_tuning_starts_from_the_runs_weights_and_mixes_the_two_sources(cli):
    cli("train", *tiny("td3bc"), "steps=30", "--out", "start").ok()
    frozen = ["actor_learning_rate=1e-30", "warmup_env_steps=5", "steps=4"]
    cli("finetune", "start", *frozen, "--out", RUN).ok()
    assert cli("eval", RUN, "--json").json()["returns"] == cli("eval", "start", "--json").json()["returns"]

    run = create_finetuning(Run.open(Path("start")), {"offline_fraction": 0.25, "warmup_env_steps": 0}, None, None)
    learner = learner_of(run)
    learner.update(1)
    only_new = learner.explorer.buffer.batch(torch.tensor([0]))["observation"]
    assert (learner.sampler.uniform(random())["observation"] == only_new).all(dim=1).tolist() == [False] * 4 + [
        True
    ] * 12


@pytest.mark.slow
@pytest.mark.parametrize(("name", "discrete"), [("cql", True), ("iql", True), ("iql", False), ("rebrac", False)])
def test_fine_tuned_run_stands_alone_and_its_report_says_how_to_repeat_it(cli, name, discrete):
    cli("train", *tiny(name, discrete), "steps=6", "--out", "runs/start").ok()
    cli("finetune", "runs/start", "steps=8", "warmup_env_steps=30", "sampler=laber", "--out", "runs/tuned").ok()

    scores = cli("report", "runs", "--out", "scores.csv", "--json").json()["scores"]

    assert {row["method"].removesuffix(" (auto)") for row in scores} == {name, f"{name}+finetune"}
    shutil.rmtree("runs/start")
    tuned = Run.open(Path("runs/tuned"))
    first, second = (shlex.split(part)[1:] for part in reproducing_command(tuned).split(" && "))
    cli(*first).ok()
    cli(*second, "--out", RUN).ok()
    assert outcome(RUN) == outcome(tuned.path)


@pytest.mark.slow
def test_online_runs_sweep_and_report(cli):
    cli("submit", "dqn", "env=CartPole-v1", *SMALL, "steps=3", "warmup_env_steps=5", "--local", "--out", "runs").ok()
    (row,) = cli("report", "runs", "--json").json()["scores"]
    assert (row["dataset"], row["seeds"], row["dataset_mean_return"]) == ("CartPole-v1", 1, None)
    assert "the data's" not in cli("eval", "runs").ok().out
    cli("eval", "runs", "--offline").refused("no dataset")


def test_what_cannot_learn_online_is_refused(cli):
    cli("train", "dqn", "--dataset", ID).refused("env=Pendulum-v1")
    cli("train", "sac", "--dataset", ID, "--env", "Pendulum-v1").refused("names its own environment")
    cli("train", "sac", "--env", "Pendulm-v1").refused("Did you mean 'Pendulum-v1'")
    cli("train", "dqn", "--env", "Pendulum-v1").refused("continuous actions")
    cli("train", "dqn", "normalize_observations=true").refused("no data")
    write_minari()
    cli("train", "sac", "--dataset", ID).refused("names no environment")
    cli("train", "sac", "--dataset", ID, "--preset", "auto").refused("rlpd")
    cli("train", "iql", "--dataset", ID, *SMALL, "steps=1", "--out", "blind").ok()
    cli("finetune", "blind").refused("names no environment")
    cli("finetune", "blind", "hidden_width=8").refused("hidden_width cannot change")
    cli("collect", "--replay", "blind", "--name", "test/x-v0").refused("has not acted")
    cli("train", "bc", "--dataset", ID, *SMALL, "steps=1", "--out", "clone").ok()
    cli("finetune", "clone").refused("no critic")
    assert not Path("runs").exists()


@pytest.mark.parametrize("name", slow_after_the_first(["cql", "iql", "bc"]))
def test_pixels_train_evaluate_and_record(cli, name):
    dataset = record_random("MinAtar/Breakout-v1")
    assert fetch(dataset).columns["steps/observation"].dtype == "uint8"
    cli("train", name, "--dataset", dataset, *SMALL, "steps=5", "frame_stack=3", "random_shift=1", "--out", RUN).ok()

    policy = offline_rl.load_policy(RUN)
    returns = []
    for seed in (1_000_000, 1_000_001):
        environment = gym.make("MinAtar/Breakout-v1")
        ended = False
        rewards = []
        observation, _ = environment.reset(seed=seed)
        policy.reset()
        while not ended:
            observation, reward, ended, *_ = environment.step(policy(observation))
            rewards.append(reward)
        returns.append((sum(rewards), len(rewards)))
    result = cli("eval", RUN, "--json").json()
    assert [result["mean_return"], result["mean_length"]] == np.mean(returns, axis=0).tolist()
    assert cli("collect", "--run", RUN, "--episodes", 2, "--name", ID, "--json").json()["episodes"] == 2


@pytest.mark.parametrize("command", [("train", "dqn"), ("collect", "--name", ID), ("import", "log.csv", "--name", ID)])
def test_environment_with_a_space_that_cannot_be_stored_is_named_with_the_fix(cli, command):
    Path("log.csv").write_text("observation,action,reward,terminated\n0.5,0,0,0\n0.6,1,1,1\n")
    cli(*command, "--env", "MiniGrid-Empty-5x5-v0").refused("MiniGrid-Empty-5x5-v0", "MissionSpace", "a wrapper")


@pytest.mark.slow
def test_sweep_is_fine_tuned_whole_or_not_at_all_and_stays_one_method(cli):
    datasets = [record_random("Pendulum-v1", 2), record_random("MountainCarContinuous-v0", 1)]
    sizes = {"hidden_width": 8, "batch_size": 8, "steps": 2, "eval_episodes": 1}
    for number, dataset in enumerate(datasets):
        offline_rl.train("iql", dataset, out=f"runs/a/{number}", **sizes)
    cli("train", "bc", "--dataset", datasets[0], *SMALL, "steps=1", "--out", "runs/z").ok()
    command = ["finetune", "runs", "steps=3", "warmup_env_steps=5"]

    cli(*command).refused("no critic")
    cli(*command, "--seed", 1).refused("own seed")
    assert not Path("runs-finetuned").exists()
    shutil.rmtree("runs/z")
    results = cli(*command, "--json").json()

    assert [result["run"] for result in results] == ["runs-finetuned/a/0", "runs-finetuned/a/1"]
    cli("finetune", "runs/a/1", *command[2:], "--out", "alone").ok()
    assert outcome(Path("alone")) == outcome(Path("runs-finetuned/a/1"))
    assert [score.method for score in offline_rl.report("runs-finetuned", out=()).scores] == ["iql+finetune (auto)"] * 2
    cli(*command).refused("resume")

    charts = learning_curves(Results([Path("runs/a/0"), Path("runs-finetuned/a/0")]), normalised=False)
    returns = [Run.open(Path(name, "a/0")).metrics.read()[-1]["eval/return"] for name in ("runs", "runs-finetuned")]
    (axes,) = charts["online"].figure.axes
    assert axes.get_xlabel() == "Environment steps"
    assert axes.lines[-1].get_xydata().tolist() == [[0, returns[0]], [5 + 3, returns[1]]]


@pytest.mark.slow
def test_sac_with_a_dataset_is_rlpd_and_resumes_and_repeats_bit_for_bit(cli):
    dataset = record_random("Pendulum-v1", 2)
    command = ["train", "sac", "--dataset", dataset, *SMALL, "steps=60", "warmup_env_steps=7", "eval_every=30"]
    cli(*command, "--out", "whole").ok()
    with stopping_at_evaluation():
        cli(*command, "--out", RUN)
    cli("resume", RUN).ok()
    run = Run.open(RUN)
    cli(*shlex.split(reproducing_command(run))[1:], "--out", "again").ok()

    assert outcome(RUN) == outcome(Path("whole")) == outcome(Path("again"))
    assert (run.settings.critics, run.metrics.read()[-1]["env_steps"]) == (10, 7 + 3)
    assert [pool.rows for pool in learner_of(run).sampler.pools] == [8, 8]
    assert cli("report", RUN, "--json").json()["scores"][0]["dataset"] == dataset
    cli("finetune", RUN).refused("already learned online")
