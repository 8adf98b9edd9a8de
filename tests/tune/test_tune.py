import json
import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
import yaml

import offline_rl
from offline_rl._ope import model_based
from offline_rl._runs.run import Run
from tests.support.datasets import ID, episode, record_random, write_minari
from tests.support.results import write_namesakes
from tests.support.runs import learner_of, read_policy, stopping_at_evaluation
from tests.support.sweeps import put_on_path, snapshot

TINY = ["hidden_width=8", "batch_size=16"]
HERE = ["--parallel", 1]


@pytest.fixture
def cartpole():
    return ["--dataset", record_random("CartPole-v1"), *TINY, "--steps", 3]


def trials_of(folder):
    return json.loads(Path(folder, "tune.json").read_text())["trials"]


def runs_of(stage):
    return [Run.open(path) for path in Path("a", stage).glob("*-seed*")]


@pytest.mark.slow
def test_search_goes_from_auto_through_short_trials_to_fresh_seeds(cli, cartpole):
    command = ["tune", "cql", "iql", *cartpole, *HERE, "--episodes", 2, "best_fraction=1", "--trials", 9, "--out", "a"]
    result = cli(*command, "--json").json()

    for trial, name in zip(trials_of("a"), ("cql", "iql"), strict=False):
        auto = cli("settings", name, "--preset", "auto", f"dataset={result['dataset']}", "--json").json()
        assert trial["parameters"].pop("algorithm") == name
        assert len(trial["parameters"]) >= 5
        assert all(auto[key.partition(".")[2]] == value for key, value in trial["parameters"].items())
    short = runs_of("trials")
    full = runs_of("finalists")
    assert [run.settings.steps for run in short + full] == [1] * 9 + [3] * (9 - result["stopped_early"])
    assert len(full) <= 4

    confirming = runs_of("confirmation")
    assert max(run.attempts.read()[0]["population"] for run in confirming) == 3
    names = [row["name"] for row in result["confirmation"]]
    assert names[-3] in ("trial 1", "trial 2")
    assert names[-2:] == ["BC", "BC on the best episodes"]
    assert sorted(run.settings.seed for run in confirming) == sorted([1, 2, 3] * len(names))
    assert {run.settings.eval_seed for run in confirming}.isdisjoint(run.settings.eval_seed for run in short + full)
    assert result["environment_episodes"] == 15 * len(short + full) + 2 * len(confirming)
    assert result["score"] == max(row["score"] for row in result["confirmation"])

    repeated = cli(*command).ok()
    assert "Training iql" not in repeated.err
    assert "Training cql" not in repeated.err
    assert f"The run to use: {result['run']}" in repeated.out
    assert "Spent 9 trials" in repeated.out


def test_best_yaml_alone_repeats_the_named_run():
    sizes = {"hidden_width": 8, "batch_size": 16, "steps": 3}
    result = offline_rl.tune("iql", record_random("CartPole-v1"), trials=1, episodes=2, parallel=1, seed=4, **sizes)

    again = offline_rl.train(result.algorithm, config=result.config)

    policies = [read_policy(path / "policies/last.safetensors")[0].state_dict() for path in (again.path, result.run)]
    torch.testing.assert_close(*policies)
    returns = [Run.open(path).metrics.read()[-1]["eval/return"] for path in (again.path, result.run)]
    assert returns[0] == returns[1]


def test_two_classes_of_one_name_are_both_tried(cli, cartpole):
    result = cli(
        "tune", *write_namesakes(), *cartpole, *HERE, "--trials", 2, "--episodes", 1, "--out", "a", "--json"
    ).json()

    trained = sorted(Path(run.record.code.location).parent.name for run in runs_of("trials"))
    assert trained == ["one", "two"]
    assert "one/idea.py:Idea" in result["trials"][0]["settings"]
    assert "two/idea.py:Idea" in result["trials"][1]["settings"]


def test_search_that_slurm_refuses_leaves_nothing_behind(cli, cartpole, monkeypatch):
    for name in ("sbatch", "srun", "squeue"):
        put_on_path(monkeypatch, name, "echo 'invalid account' >&2; exit 1")
    before = snapshot()
    cli("tune", "bc", *cartpole, "--cluster", "default").refused("invalid account")
    assert snapshot() == before


def test_refused_widening_leaves_the_search_as_it_was(cli, cartpole):
    command = ["tune", "bc", *cartpole, *HERE, "--episodes", 1]
    cli(*command, "--trials", 1).ok()
    before = snapshot()
    cli(*command, "--trials", 9, "device=cuda:99").refused()
    assert snapshot() == before


@pytest.mark.slow
def test_interrupted_search_goes_on_to_the_same_end_and_can_be_widened(cli, cartpole):
    command = ["tune", "iql", *cartpole, *HERE, "--episodes", 1, "expectile=0.6..0.65", "activation=relu,tanh"]
    cli(*command, "--trials", 2, "--out", "whole").ok()
    with stopping_at_evaluation(after=1):
        assert cli(*command, "--trials", 2, "--out", "broken").code == 143
    cli(*command, "--trials", 2, "--out", "broken").ok()
    assert trials_of("broken") == trials_of("whole")
    assert Path("broken/best.yaml").read_text() == Path("whole/best.yaml").read_text()

    cli(*command, "--trials", 3, "--out", "broken").ok()
    assert trials_of("broken")[:2] == trials_of("whole")
    assert all(0.6 <= trial["parameters"]["iql.expectile"] <= 0.65 for trial in trials_of("broken"))
    cli(*command, "discount=0.5", "--out", "broken").refused("holds a search with other")


def test_trials_that_diverge_lose_to_the_baselines(cli, cartpole):
    done = cli("tune", "iql", *cartpole, *HERE, "--trials", 1, "--episodes", 1, "reward_scale=1e38").ok()
    assert "trial 1: diverged" in done.err
    assert "No trial beat the baseline BC" in done.out


def test_search_runs_on_slurm(cli, cluster, cartpole):
    Path("cluster.yaml").write_text(yaml.safe_dump({"cpus": 1, "memory": "1G", "time": 60, "runs_per_job": 9}))
    result = cli("tune", "bc", *cartpole, "--trials", 1, "--episodes", 1, "--cluster", "cluster.yaml", "--json").json()
    assert {(run["state"], bool(run["job_id"])) for run in cli("status", result["folder"], "--json").json()} == {
        ("finished", True)
    }


@pytest.mark.slow
@pytest.mark.parametrize("room", [True, False], ids=["a random log", "a log that cannot be beaten"])
def test_without_an_environment_the_verdict_rests_on_episodes_kept_apart(cli, monkeypatch, room):
    """One step, which pays for the second action."""
    rng = np.random.default_rng(0)
    logs = []
    for action in rng.integers(2, size=240) if room else np.ones(240, dtype=int):
        logs.append(episode(1, observations=rng.normal(size=(2, 2)), actions=action[None], rewards=action[None] * 1.0))
    write_minari(logs, action_space=gym.spaces.Discrete(2))
    seen = []
    states = model_based.States
    monkeypatch.setattr(model_based, "States", lambda log: seen.append(log.rows) or states(log))
    monkeypatch.setattr("offline_rl._ope.estimator.usual_steps", lambda _: 100 if room else 4)

    words = ["--dataset", ID, *TINY, *HERE, "--trials", 1, "--steps", 30, "actor_learning_rate=0.05"]
    result = cli("tune", "bc", *words, "best_fraction=0.25", "--json").json()

    assert (result["judged_by"], result["environment_episodes"], result["beats_logger"]) == ("model", 0, room)
    assert result["verdict"].startswith("It is better" if room else "Nothing is shown to beat")
    choosing, judging = (set(rows.tolist()) for rows in seen)
    trained_on = set(learner_of(Run.open(Path(result["run"]))).data.allowed.tolist())
    assert (len(choosing), len(judging)) == (160, 80)
    assert trained_on <= choosing
    assert not choosing & judging

    (trial,) = Path(result["folder"]).glob("trials/*-seed0")
    Run.open(trial).save_record(legacy_preprocessing=True)
    shutil.rmtree(Path(result["folder"], "confirmation"))
    cli("tune", "bc", *words, "best_fraction=0.25").refused("Release 0.1.0 began")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["n_step=3"], "No algorithm is named"),
        (["sac"], "sac learns online"),
        (["iql", "cql", "--trials", 1], "Each algorithm needs a trial"),
        (["iql", "seed=3"], "tune sets seed itself"),
        (["iql", "steps=1,2"], "cannot search over steps"),
        (["iql", "expectile=0.9..0.5"], "the lower first"),
        (["iql", "expectile=0.5..2"], "expectile=2"),
        (["iql", "activation=relu..tanh"], "needs two numbers"),
        (["iql", "--episodes", 3], "this search uses none"),
        (["iql"], "fewer than 6"),
        (["iql", "--cluster", "gpu", "--parallel", 2], "--parallel is for this machine"),
    ],
)
def test_bad_search_is_refused_before_it_writes(cli, words, message):
    write_minari()
    cli("tune", *words, "--dataset", ID).refused(message)
    assert not Path("runs").exists()
