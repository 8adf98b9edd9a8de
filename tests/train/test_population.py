"""Runs that train in one batched update, and the path that a GPU takes."""

import os
import signal
from pathlib import Path

import pytest
import torch

from offline_rl import algorithms
from offline_rl._replay.dataset import TrainingData
from offline_rl._runs.run import Run
from offline_rl._schema.dataset_ids import EMBEDDED_ID
from offline_rl._settings.registry import SETTINGS, find_algorithm
from offline_rl._settings.resolve import resolve
from offline_rl._train import checkpoints
from offline_rl._train.learner import Learner
from offline_rl._train.lifecycle import create_run
from offline_rl._train.population import Population, populations
from offline_rl._train.requirements import store_of
from tests.support import oracle
from tests.support.commands import TINY, ended, sizes, started, wait_until
from tests.support.datasets import record_random
from tests.support.graphs import Operations
from tests.support.runs import outcome, rows_in, slow_after_the_first, slowing_folder, stopping_at_evaluation

CPU = torch.device("cpu")
OFFLINE = [form for form in oracle.OFFLINE if find_algorithm(form[0]).algorithm.batchable]
SMALL = {"hidden_width": 8, "batch_size": 6, "cql.proposals": 2, "calql.proposals": 2, "steps": 7}
# What the members differ in, beside their seeds and learning rates.
DIFFERENCES = {
    "cql": {"conservative_weight": [1, 5, 5], "n_step": [1, 3, 2], "discount": [0.9, 0.5, 0.99]},
    "calql": {"target_gap": [1, 2, 3], "penalty_temperature": [1, 2, 1], "penalty": ["exact"] * 3},
    "iql": {"expectile": [0.7, 0.9, 0.8], "reward_scale": [1, 3, 1], "max_gradient_norm": [0.1, 1, 10]},
    "td3bc": {"value_weight": [1, 2, 3], "backup_noise_limit": [0.5, 0.1, 0.2], "reward_shift": [0, 1, -1]},
    "rebrac": {"critic_cloning_weight": [0, 0.1, 1], "target_update_rate": [0.5, 0.1, 0.005], "critics": [3] * 3},
    "edac": {"diversity_weight": [0, 1, 5]},
    "fql": {"distillation_weight": [1, 3, 10], "action_chunk": [2] * 3},
    "idql": {"expectile": [0.7, 0.9, 0.8]},
    "mobile": {"inconsistency_weight": [0, 1, 3], "model_learning_rate": [1e-3] * 3},
    "gciql": {
        "n_step": [1, 3, 2],
        "expectile": [0.7, 0.9, 0.8],
        "discount": [0.9, 0.5, 0.99],
        "target_update_rate": [0.5, 0.1, 0.005],
    },
}


def learners(algorithm, count=3, dataset=EMBEDDED_ID, **values):
    """A list gives a value for each member."""
    found = []
    data = None
    for seed in range(count):
        own = {key: value[seed] if isinstance(value, list) else value for key, value in values.items()}
        run = create_run(resolve(algorithm, SMALL | own | {"seed": seed, "dataset": dataset}), None)
        data = data or TrainingData(store_of(run), run.settings, 0)
        found.append(Learner(run, run.algorithm(), data, CPU))
    return found


def trained(trainer, steps=7):
    while trainer.step < steps:
        trainer.update(steps)
    return trainer


def assert_equal_to_runs_alone(members):
    snapshot = trained(Population(members, CPU)).snapshot()
    alone = [{name: one.clone() for name, one in trained(member).updater.state().items()} for member in members]
    snapshot.hand_to(members)
    oracle.assert_same([member.updater.state() for member in members], alone)


@pytest.mark.parametrize(("name", "discrete"), slow_after_the_first(OFFLINE))
def test_each_member_equals_the_run_alone_in_float64(name, discrete):
    rates = {key: [1e-2, 3e-3, 1e-4] for key in SETTINGS[name].model_fields if key.endswith("learning_rate")}
    dataset = record_random("CartPole-v1", 3) if discrete else EMBEDDED_ID
    with oracle.in_float64():
        members = learners(name, dataset=dataset, **rates | sizes(name) | DIFFERENCES.get(name, {}))
        assert list(populations(members, CPU)) == [members]
        assert_equal_to_runs_alone(members)


class WithEverything(algorithms.BC):
    needs = algorithms.BatchSpec(("next", "done"), window=2, goals={"goal": algorithms.Goals(0.2, 0.5, 0.3, True)})

    def __init__(self, settings, spaces):
        super().__init__(settings, spaces)
        self.register_buffer("size", torch.zeros(()))

    def losses(self, batch, noise):
        logits = self.actor(batch["observation"] + batch["goal"])
        return {"actor_loss": (batch["mask"] * logits[..., 0] * batch["next", "discount"][..., 0]).mean()}, {}

    def after_update(self):
        self.size.add_(self.actor.body.layers[0].weight.norm())


def test_users_windows_goals_images_and_hooks_are_batched_too():
    options = {"dataset": record_random("MinAtar/Breakout-v1", 3), "frame_stack": 2, "random_shift": 1}
    with oracle.in_float64():
        assert_equal_to_runs_alone(learners(WithEverything, discount=[0.5, 0.9, 0.99], **options))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cql", "iql", "td3bc"])
def test_operations_do_not_grow_with_the_members(name):
    counts = []
    for count in (2, 8):
        members = trained(Population(learners(name, count, actor_learning_rate=[1e-3, 1e-4] * 4), CPU), steps=3)
        with Operations() as operations:
            members.update(4)
        counts.append(len(operations.names))
    assert counts[0] == counts[1]


def test_members_share_one_copy_of_the_data():
    first, *others = members = learners("iql", 4)
    joint = trained(Population(members, CPU), steps=1)
    for data in (joint.data, *(one.data for one in others)):
        assert data.columns is first.data.columns
        assert data._prepared is first.data._prepared


class Branching(algorithms.IQL):
    def advantage_weight(self, advantage):
        return advantage.exp() if self.settings.expectile > 0.8 else advantage.sigmoid()


class Caching(algorithms.IQL):
    def __init__(self, settings, spaces):
        super().__init__(settings, spaces)
        self.cap = settings.max_weight

    def advantage_weight(self, advantage):
        return advantage.exp().clamp(max=self.cap)


class Reading(algorithms.IQL):
    def advantage_weight(self, advantage):
        return advantage / advantage.max().item()


@pytest.mark.parametrize(
    ("algorithm", "values", "sizes", "words"),
    slow_after_the_first(
        [
            (Branching, {"expectile": [0.7, 0.9] * 2}, [2, 2], "different values of expectile cannot share"),
            (Caching, {"max_weight": [50, 100] * 2}, [2, 2], ""),
            (Reading, {}, [1] * 4, "one by one, because the update cannot be batched"),
            ("iql", {"sampler": "per"}, [1] * 4, "because sampler=per"),
            ("iql", {"hidden_width": 256, "batch_size": 256}, [1] * 4, "updates this large"),
        ]
    ),
    ids=range(5),
)
def test_what_cannot_be_batched_says_so(capfd, algorithm, values, sizes, words):
    assert list(map(len, populations(learners(algorithm, 4, **values), CPU))) == sizes
    assert words in capfd.readouterr().err


COMMAND = ["iql", *TINY, "--seeds", "0-1", "expectile=0.7,0.9", "log_every=7", "eval_every=90", "checkpoint_every=23"]


def outcomes(folder):
    return {path.parent.name: outcome(path.parent) for path in sorted(Path(folder).glob("*/run.json"))}


@pytest.mark.slow
def test_population_that_is_killed_or_stopped_anywhere_resumes_bit_for_bit(cli, monkeypatch):
    command = ["train", *COMMAND, "steps=120"]
    assert cli(*command, "--out", "whole").ok().err.count("in a population of 4") == 4
    first = Path("killed", next(iter(outcomes("whole"))))
    with started(*command, "--out", "killed") as process:
        wait_until(lambda: rows_in(first) >= 5, every=0.005)
        process.send_signal(signal.SIGKILL)
        ended(process)

    save = checkpoints.save
    calls = []

    def dying(learner, progress):
        calls.append(learner.step)
        if calls.count(69) == 3:  # Two members have this checkpoint, and two do not.
            raise KeyboardInterrupt
        save(learner, progress)

    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "save", dying)
        assert cli("resume", "killed").code == 130
    with stopping_at_evaluation(after=1):
        assert cli(*command, "--out", "killed").code == 143
    assert cli("resume", "killed").ok().err.count("Resuming at update 90") == 4
    assert outcomes("killed") == outcomes("whole")

    assert cli("resume", first, "steps=125", "--json").json()["step"] == 125


def test_diverging_member_fails_alone(cli):
    command = ["train", "iql", *TINY, "steps=20", "log_every=5"]
    cli(*command, "reward_scale=1,2,1e30", "--out", "mixed").refused("1 of 3 runs failed", "diverged")
    cli(*command, "reward_scale=1,2,3", "--out", "sound").ok()
    states = {Path(one["run"]).name: one["state"] for one in cli("status", "mixed", "--json").json()}
    finished = [name for name, state in states.items() if state == "finished"]
    assert len(finished) == 2
    assert all(outcome(Path("mixed", name)) == outcome(Path("sound", name)) for name in finished)


def test_cancelled_member_leaves_the_others_and_each_has_its_own_wandb_run(cli, wandb_server):
    with started("train", "bc", *TINY, "--seeds", "0-2", "log_every=50", "--wandb", "--out", "runs") as process:
        paths = [Path("runs", f"bc-builtin-hopper-medium-v0-seed{seed}") for seed in range(3)]
        wait_until(lambda: rows_in(paths[2]))
        cli("cancel", paths[0]).ok()
        wait_until(lambda: len(Run.open(paths[1]).attempts.read()) == 2)
        rows = rows_in(paths[1])
        wait_until(lambda: rows_in(paths[1]) > rows)
        process.send_signal(signal.SIGTERM)
        assert ended(process).code == 143
    runs = list(map(Run.open, paths))
    assert runs[0].status().step < runs[1].status().step
    assert {run.record.id for run in runs} == set(wandb_server.runs)


def test_slurm_job_batches_its_runs_and_a_killed_one_resumes_bit_for_bit(cli, cluster):
    setup = f"""setup: ['[ -n "$SLURM_RESTART_COUNT" ] || export PYTHONPATH={slowing_folder()}']"""
    Path("cluster.yaml").write_text(f"cpus: 1\nmemory: 1G\nruns_per_job: 4\n{setup}\n")
    command = [*COMMAND, "steps=200"]
    cli("train", *command, "--out", "here").ok()

    facts = cli("submit", *command, "--cluster", "cluster.yaml", "--out", "sweep", "--json").json()
    first = Path(facts["runs"][0]["run"])
    wait_until(lambda: rows_in(first) >= 5)
    os.kill(Run.open(first).attempts.read()[0]["pid"], signal.SIGKILL)
    cluster.drain()
    Path("cluster.yaml").write_text("cpus: 1\nmemory: 1G\nruns_per_job: 4\n")
    cli("submit", *command, "--cluster", "cluster.yaml", "--out", "sweep").ok()
    cluster.drain()

    assert [(one["step"] > 0, one["population"]) for one in Run.open(first).attempts.read()] == [(False, 4), (True, 4)]
    assert outcomes("sweep") == outcomes("here")


def test_gpu_jobs_hold_the_runs_that_can_be_batched(cli):
    found = (
        cli(
            "submit",
            "cql",
            "sac",
            "--preset",
            "published",
            "--seeds",
            "0-3",
            "cql.discount=0.9,0.95,0.99",
            "--cluster",
            "gpu",
            "--dry-run",
        )
        .ok()
        .out
    )
    assert "--array=0-1%" in found  # One job of twelve CQL runs, and one of four SAC runs.


@pytest.mark.slow
def test_bfloat16_trains_alone_and_together_and_says_where_it_is_emulated(cli):
    command = ["train", "cql", *TINY, "steps=3"]
    exact = Run.open(Path(cli(*command, "--json").json()["run"])).metrics.read()[-1]["train/td_loss"]
    for seeds in ("0-0", "0-2"):
        result = cli(*command, "precision=bfloat16", "--seeds", seeds, "--out", seeds, "--json")
        lowered = Run.open(Path(result.json()[0]["run"])).metrics.read()[-1]["train/td_loss"]
        assert lowered != exact
        assert lowered == pytest.approx(exact, rel=0.01)
    assert "population of 3" in result.err
    assert "changes nothing" in cli(*command, "precision=tf32", "device=cpu").ok().err
