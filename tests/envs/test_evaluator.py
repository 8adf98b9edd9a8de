import concurrent.futures
import pickle
import subprocess
import sys
import threading

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.envs.registration import EnvSpec

from offline_rl._core.errors import OfflineRLError
from offline_rl._envs.evaluator import Evaluator
from offline_rl._inference.video import working_opengl
from offline_rl._policy.policy import PolicyModule
from offline_rl._policy.scalers import Scalers
from offline_rl._sources.fetch import fetch
from offline_rl.nets import Actor
from tests.conftest import require
from tests.support.datasets import record_random


class Counter(gym.Env):
    """Three steps that each earn the seed. It notes the thread of every call."""

    observation_space = gym.spaces.Box(-1, 1, (2,))
    action_space = gym.spaces.Box(-1, 1, (1,))

    def __init__(self, calls):
        self.calls = calls
        self.note("build")

    def note(self, call):
        self.calls.append((call, threading.get_ident()))

    def reset(self, seed=None, options=None):
        self.seed = seed
        self.steps = 0
        return np.zeros(2, np.float32), {}

    def step(self, action):
        self.note("step")
        self.steps += 1
        return np.zeros(2, np.float32), self.seed, self.steps == 3, False, {}

    def close(self):
        self.note("close")


class Still(Actor):
    def act(self, observation):
        return torch.zeros(len(observation), 1)


def still_policy(dataset):
    return PolicyModule(Still(), Scalers.unfitted(dataset, 1))


@pytest.fixture
def calls():
    return []


@pytest.fixture
def dataset(monkeypatch, calls):
    monkeypatch.setitem(gym.registry, "Counter-v0", EnvSpec("Counter-v0", lambda: Counter(calls)))
    manifest = fetch(record_random("Counter-v0", episodes=1)).manifest
    calls.clear()
    return manifest


def test_environments_live_wholly_in_the_thread_that_evaluates(dataset, calls):
    evaluator = Evaluator(dataset, episodes=12, seed=5)

    with concurrent.futures.ThreadPoolExecutor(1) as worker:
        evaluation = worker.submit(evaluator.run, still_policy(dataset)).result()
        thread = worker.submit(threading.get_ident).result()

    assert evaluation.returns.tolist() == [3 * seed for seed in range(5, 17)]
    assert calls == [("build", thread)] * 10 + [("step", thread)] * 36 + [("close", thread)] * 10


def test_evaluator_can_be_sent_to_another_process(dataset):
    evaluator = pickle.loads(pickle.dumps(Evaluator(dataset, episodes=2, seed=1)))
    assert evaluator.run(still_policy(dataset)).returns.tolist() == [3, 6]


def test_users_environment_is_used_but_not_closed(dataset):
    environment = Counter([])
    evaluator = Evaluator(dataset, episodes=2, seed=1, environment=environment)

    evaluator.check()

    assert evaluator.run(still_policy(dataset)).returns.tolist() == [3, 6]
    assert [call for call, _ in environment.calls] == ["build"] + ["step"] * 6


def test_environments_from_a_users_function_are_closed(dataset):
    calls = []
    Evaluator(dataset, episodes=2, seed=1, environment=lambda: Counter(calls)).run(still_policy(dataset))
    assert [call for call, _ in calls] == ["build"] * 2 + ["step"] * 6 + ["close"] * 2


@pytest.mark.parametrize(
    ("environment", "words"),
    [
        (lambda: gym.make("CartPole-v1"), r"CartPole-v1 has observations of shape \(4,\)"),
        (lambda: gym.make_vec("CartPole-v1", 2), "Pass one gymnasium.Env"),
    ],
    ids=["other spaces", "vectorised"],
)
def test_unfit_environment_is_refused(dataset, environment, words):
    with pytest.raises(OfflineRLError, match=words):
        Evaluator(dataset, episodes=1, seed=0, environment=environment()).check()


# Rewards are the camera's brightness. OpenGL is set up in a process of its own, since that cannot be undone.
CAMERA = """
import concurrent.futures, gymnasium as gym, numpy as np
from offline_rl._envs.evaluator import Evaluator

class Brightness(gym.RewardWrapper):
    def reward(self, reward):
        return self.render().mean()

class Still:
    def start(self, seeds, infos):
        pass
    def act(self, observations, rewards):
        return [np.zeros(1)] * len(observations)

def build():
    camera = {"render_mode": "rgb_array", "width": 16, "height": 16}
    return Brightness(gym.make("InvertedPendulum-v5", max_episode_steps=1, **camera))

evaluator = Evaluator(None, episodes=3, seed=0, environment=build)
here = evaluator.run(Still()).returns
with concurrent.futures.ThreadPoolExecutor(1) as worker:
    for _ in range(2):
        assert worker.submit(evaluator.run, Still()).result().returns.tolist() == here.tolist()
assert here.min() > 1
"""


@pytest.mark.slow
def test_camera_sees_the_same_in_any_thread(monkeypatch):
    try:
        monkeypatch.setenv("MUJOCO_GL", working_opengl())
    except OfflineRLError:
        require(False, "EGL or OSMesa")
    subprocess.run([sys.executable, "-c", CAMERA], check=True)
