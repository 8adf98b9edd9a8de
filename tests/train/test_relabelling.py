from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch

import offline_rl
from offline_rl import algorithms
from offline_rl._runs.run import Run
from offline_rl._settings import registry
from tests.support.datasets import ID, episode, write_minari

SMALL = {"hidden_width": 8, "batch_size": 8, "steps": 4}


@pytest.fixture(autouse=True)
def fresh_registry(monkeypatch):
    monkeypatch.setattr(registry, "_loaded", {})


def write_log(dataset_id=ID, reward=lambda logged: logged):
    episodes = [episode(6, number, rewards=reward(np.arange(6.0) + 10 * number)) for number in range(4)]
    write_minari(episodes, dataset_id=dataset_id)


def train(algorithm, dataset=ID, **settings):
    return offline_rl.train(algorithm, dataset, **SMALL | settings)


class Negated(algorithms.CalQL):
    def relabel_episode(self, episode):
        return {"reward": 3 - episode["next", "reward"].square()}


def test_returns_scales_and_bounds_are_those_of_a_log_that_had_the_new_rewards():
    write_log()
    write_log("test/other-v0", lambda logged: 3 - logged**2)
    settings = {"preset": "defaults", "n_step": 3, "bounded_targets": True, "reward_scale": "auto", "proposals": 2}

    ours, theirs = train(Negated, **settings), train("calql", "test/other-v0", **settings)

    assert ours.metrics[-1] == pytest.approx(theirs.metrics[-1], rel=1e-5)
    loaded = offline_rl.load_algorithm(ours, algorithm=Negated), offline_rl.load_algorithm(theirs)
    first, second = (one.q(np.ones((1, 2)), np.zeros((1, 1))).item() for one in loaded)
    assert first == pytest.approx(second, rel=1e-4)


def test_auto_keeps_long_backups_and_takes_its_scale_from_the_new_rewards():
    write_log()
    settings = Run.open(train(Negated).path).settings
    assert (settings.reward_scale, settings.reward_zero, settings.bounded_targets) == ("auto", 0, True)


class Weighted(algorithms.BC):
    needs = algorithms.BatchSpec(fields=("episode_return_to_go", "step_count"))

    def relabel_episode(self, episode):
        number = episode["next", "reward"][0, 0] / 10
        return {"weight": number * (episode["step_count"] == 0)}

    def losses(self, batch, noise):
        losses, metrics = super().losses(batch, noise)
        number = (batch["episode_return_to_go"] - 15) / 60
        shares = {f"share{n}": (number == n).float().mean() for n in range(4)}
        return losses, metrics | shares


def test_steps_are_drawn_by_their_weights_and_never_with_none():
    write_log()
    row = train(Weighted, batch_size=4096, preset="defaults").metrics[-1]
    shares = [row[f"train/share{number}"] for number in range(4)]
    assert shares == pytest.approx([0, 1 / 6, 2 / 6, 3 / 6], abs=0.015)
    assert (shares[0], sum(shares)) == (0, pytest.approx(1))


class FromTheCritics(algorithms.IQL):
    def relabel_episode(self, episode):
        q = self.critics(episode["observation"], episode["action"])[0]
        return {"reward": q + episode["logged_observation"][:, 0] + self.random.normal(len(episode))}


def test_resumed_run_keeps_the_labels_that_its_first_weights_gave():
    write_log()
    settings = {"preset": "defaults", "cosine_schedule": False, "log_every": 2}
    train(FromTheCritics, **settings, steps=8, out="whole")
    train(FromTheCritics, **settings, out="run")
    offline_rl.resume("run", steps=8, algorithm=FromTheCritics)
    assert Path("run/metrics.jsonl").read_text() == Path("whole/metrics.jsonl").read_text()
    assert offline_rl.check_algorithm(FromTheCritics) == []

    Path("run/labels.safetensors").unlink()
    with pytest.raises(offline_rl.OfflineRLError, match=r"labels\.safetensors is damaged"):
        offline_rl.resume("run", steps=9, algorithm=FromTheCritics)


class FaultSettings(algorithms.IQLSettings):
    fault: str = ""


class Faulty(algorithms.IQL):
    settings: FaultSettings

    def relabel_episode(self, episode):
        return {
            "key": {"rewards": 0},
            "shape": {"reward": torch.zeros(2)},
            "nan": {"reward": torch.nan},
            "negative": {"weight": -1},
            "none": {"weight": 0},
            "uneven": {"weight": episode["step_count"] + 1},
        }[self.settings.fault]


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("key", "with the keys"),
        ("shape", "for 6 steps"),
        ("nan", "not finite"),
        ("negative", "below 0"),
        ("none", "Keep some"),
        ("uneven", "sampler=uniform"),
    ],
)
def test_labels_that_cannot_be_used_are_refused(fault, words):
    write_log()
    with pytest.raises(offline_rl.OfflineRLError, match=words):
        train(Faulty, fault=fault, sampler="per")


def test_relabelled_run_is_not_fine_tuned_on_the_environments_rewards():
    observations = np.random.default_rng(0).normal(size=(7, 3)).astype(np.float32)
    write_minari([episode(6, observations=observations)], env=gym.make("Pendulum-v1"))
    with pytest.raises(offline_rl.OfflineRLError, match="would lack those labels"):
        offline_rl.finetune(train(Negated, eval_episodes=0), algorithm=Negated)
