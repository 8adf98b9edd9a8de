import json
import signal
import textwrap
from pathlib import Path

import numpy as np
import pytest
import torch

import offline_rl
from offline_rl import algorithms, nets
from offline_rl._core.paths import phases_folder
from offline_rl._core.tensor_files import with_prefix
from offline_rl._runs.run import Run
from offline_rl._settings import registry
from offline_rl._train.building import read_checkpoint
from tests.support.commands import ended, started, wait_until
from tests.support.datasets import ID, episode, write_minari
from tests.support.runs import outcome

SMALL = {"hidden_width": 8, "batch_size": 8, "steps": 4, "preset": "defaults"}


@pytest.fixture(autouse=True)
def small_log(monkeypatch):
    write_minari([episode(6, number, rewards=np.arange(6.0) + number) for number in range(3)])
    monkeypatch.setattr(registry, "_loaded", {})


def train(algorithm, **settings):
    return offline_rl.train(algorithm, ID, **SMALL | settings)


def weights(path, prefix):
    return with_prefix(f"algorithm.{prefix}", read_checkpoint(path)[0])


def assert_identical(first, second):
    assert first
    torch.testing.assert_close(first, second, rtol=0, atol=0)


class MeanReward(algorithms.Phase):
    needs = algorithms.BatchSpec(fields=("reward",))

    def __init__(self, settings, spaces):
        super().__init__(settings, spaces)
        self.mean = torch.nn.Parameter(torch.zeros(()))

    def losses(self, batch, noise):
        rows = torch.full_like(self.mean, len(batch))
        return {"loss": (self.mean - batch["reward"]).square().mean()}, {"rows": rows}


class Centred(algorithms.IQL):
    def __init__(self, settings, spaces):
        super().__init__(settings, spaces)
        self.first = self.add_phase(MeanReward, steps=300, batch_size=64, learning_rate=0.1, cosine_schedule=True)

    def relabel_episode(self, episode):
        return {"reward": episode["next", "reward"] - self.first.mean}


def test_phase_has_its_own_length_and_batches_and_never_changes_afterwards():
    run = Run.open(train(Centred, reward_scale=1).path)

    (row,) = run.phases.read()
    (kept,) = phases_folder().glob("*.safetensors")
    assert (row["phase"], row["step"], row["rows"]) == ("MeanReward", 300, 64)
    assert weights(kept, "")["mean"].item() == pytest.approx(3.5, abs=0.1)
    assert_identical(weights(kept, ""), weights(run.checkpoints()[-1], "first."))
    assert offline_rl.check_algorithm(Centred) == []


def test_runs_that_share_a_phase_train_it_once_and_others_do_not_share(capfd):
    trained = []
    for settings in ({}, {"expectile": 0.9, "steps": 5}, {"seed": 1}, {"reward_shift": 1}, {"best_fraction": 0.5}):
        train(Centred, **settings)
        trained.append("Training the phase" in capfd.readouterr().err)
    assert trained == [True, False, True, True, True]


def test_phase_that_is_redefined_in_a_notebook_is_trained_again():
    source = """
        from offline_rl import algorithms
        import torch

        class Constant(algorithms.Phase):
            def __init__(self, settings, spaces):
                super().__init__(settings, spaces)
                self.value = torch.nn.Parameter(torch.zeros(()))

            def losses(self, batch, noise):
                return {"loss": (self.value - AIM).square()}, {}

        class Idea(algorithms.BC):
            def __init__(self, settings, spaces):
                super().__init__(settings, spaces)
                self.first = self.add_phase(Constant, steps=3)
    """
    signs = []
    for aim in ("5", "-5"):
        cell = {"__name__": "__main__"}
        exec(textwrap.dedent(source).replace("AIM", aim), cell)
        run = Run.open(train(cell["Idea"]).path)
        signs.append(weights(run.checkpoints()[-1], "first.")["value"].sign().item())
    assert signs == [1, -1]


class WarmStarted(algorithms.TD3BC):
    def __init__(self, settings, spaces):
        super().__init__(settings, spaces)
        self.clone = self.add_phase(algorithms.BC, steps=5, hidden_width=8, batch_size=8)
        self.actor = self.clone.actor.requires_grad_(True).train()
        self.target_actor = self.target_of(self.actor)


def test_any_algorithm_is_a_phase_whose_networks_may_go_on_training():
    run = Run.open(train(WarmStarted, keep_checkpoints=9).path)
    alone = Run.open(train("bc", steps=5, seed=0).path)

    first, last = run.checkpoints()[0], run.checkpoints()[-1]
    assert_identical(weights(first, "actor."), weights(alone.checkpoints()[-1], "actor."))
    assert_identical(weights(first, "actor."), weights(first, "target_actor."))
    assert all(
        not torch.equal(weight, weights(last, "actor.")[name]) for name, weight in weights(first, "actor.").items()
    )


class Second(algorithms.Phase):
    def __init__(self, settings, spaces):
        super().__init__(settings, spaces)
        self.first = self.add_phase(MeanReward, steps=300, learning_rate=0.1, cosine_schedule=True)
        self.twice = torch.nn.Parameter(torch.zeros(()))

    def losses(self, batch, noise):
        return {"loss": (self.twice - 2 * self.first.mean).square()}, {}


class ThreeStages(algorithms.BC):
    def __init__(self, settings, spaces):
        super().__init__(settings, spaces)
        self.second = self.add_phase(Second, steps=300, learning_rate=0.1)


def test_phase_builds_on_an_earlier_one():
    assert offline_rl.load_algorithm(train(ThreeStages), algorithm=ThreeStages).algorithm.second.twice == pytest.approx(
        7, abs=0.2
    )


@pytest.mark.slow
def test_seeds_train_their_phases_together_as_they_would_alone(monkeypatch, tmp_path):
    settings = {"model_steps": 5, "model_width": 8, "models": 2, "generated_size": 20, "penalty_samples": 1}
    sizes = []
    population = offline_rl._train.phases.Population
    monkeypatch.setattr(population, "__enter__", lambda self: sizes.append(self.updater.algorithm) or self)
    together = train("mobile", seeds=range(3), **settings)
    assert [algorithm.updates.shape for algorithm in sizes if isinstance(algorithm, algorithms.Dynamics)][-1] == (3,)

    monkeypatch.setenv("OFFLINE_RL_HOME", str(tmp_path / "other"))
    alone = train("mobile", seed=2, **settings)
    ours, theirs = (weights(Run.open(run.path).checkpoints()[-1], "model.") for run in (together[2], alone))
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_run_that_is_stopped_in_a_phase_resumes_bit_for_bit(cli, monkeypatch, tmp_path, number):
    words = "model_steps=900 model_width=8 models=2 generated_size=20 hidden_width=8 batch_size=8 steps=4"
    command = ["train", "mobile", "--dataset", ID, *words.split(), "checkpoint_seconds=0.05", "threads=1"]
    with started(*command, "--out", "run") as process:
        wait_until(Path("run/phases.jsonl").exists, every=0.005)
        process.send_signal(number)
        ended(process)
    stopped_at = json.loads(Path("run/phases.jsonl").read_text().splitlines()[0])["step"]
    assert not Run.open(Path("run")).checkpoints()

    assert "from update 0 " not in cli("resume", "run").ok().err
    monkeypatch.setenv("OFFLINE_RL_HOME", str(tmp_path / "other"))
    cli(*command, "--out", "whole").ok()
    assert 0 < stopped_at < 900
    assert outcome(Path("run")) == outcome(Path("whole"))


@pytest.mark.parametrize(
    ("values", "words"),
    [({"frame_stack": 2}, "no frame_stack of its own"), ({"stepz": 2}, "no stepz"), ({"steps": 0}, "steps=0")],
)
def test_wrong_setting_of_a_phase_is_named(values, words):
    class Idea(algorithms.BC):
        def __init__(self, settings, spaces):
            super().__init__(settings, spaces)
            self.add_phase(MeanReward, **values)

    with pytest.raises(offline_rl.OfflineRLError, match=words):
        Idea(algorithms.BCSettings(), nets.Spaces(2, 1))


class Augmented(algorithms.CQL):
    def __init__(self, settings, spaces):
        super().__init__(settings, spaces)
        self.register_buffer("walk", torch.zeros(()))

    def losses(self, batch, noise):
        batch = batch.clone()
        batch["observation"] = batch["observation"] + 3e-3 * self.random.normal(*batch["observation"].shape)
        return super().losses(batch, noise)

    def after_update(self):
        self.walk.add_(self.random.normal())


def test_random_numbers_are_at_hand_in_a_subclass_alone_and_in_a_population():
    assert offline_rl.check_algorithm(Augmented, hidden_width=8, proposals=2) == []
    runs = [*train(Augmented, seeds=range(3), proposals=2), train(Augmented, seed=2, proposals=2)]
    walks = [weights(Run.open(run.path).checkpoints()[-1], "")["walk"].item() for run in runs]
    assert Run.open(runs[0].path).attempts.read()[0]["population"] == 3
    assert len(set(walks[:3])) == 3
    assert walks[2] == pytest.approx(walks[3])
