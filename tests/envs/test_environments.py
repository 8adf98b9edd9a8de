import json
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec

import offline_rl
from offline_rl._core.errors import OfflineRLError
from offline_rl._envs.differences import environment_warnings
from offline_rl._envs.make import (
    build_environment,
    empty_dataset,
    registered_spec,
    why_no_environment,
)
from offline_rl._schema.manifest import Manifest
from offline_rl._settings.resolve import resolve
from offline_rl._sources.fetch import fetch
from offline_rl._store.minari_spaces import described
from tests.support.commands import run
from tests.support.official import spec, write_like

ALLOW = "OFFLINE_RL_ALLOW_CODE"
SMALL = ["hidden_width=16", "batch_size=8", "steps=1", "eval_episodes=1"]
PENDULUM = "gymnasium.envs.classic_control.pendulum:PendulumEnv"
LAB = """
import gymnasium as gym
import numpy as np

class Steady(gym.Env):
    '''Five steps that earn 1 each.'''
    observation_space = action_space = gym.spaces.Box(-1, 1, (1,))
    def reset(self, seed=None, options=None):
        return np.zeros(1, np.float32), {}
    def step(self, action):
        return action, 1.0, False, False, {}

class Broken(Steady):
    def step(self, action):
        raise KeyError("valve")

class Times(gym.RewardWrapper, gym.utils.RecordConstructorArgs):
    def __init__(self, env, factor):
        gym.utils.RecordConstructorArgs.__init__(self, factor=factor)
        super().__init__(env)
        self.factor = factor
    def reward(self, reward):
        return reward * self.factor

def prewrapped():
    return Times(Steady(), factor=10)

for name, entry_point, wrappers in [
    ("Plain", "Steady", ()),
    ("Broken", "Broken", ()),
    ("Registered", "Steady", (Times.wrapper_spec(factor=10),)),
    ("Twice", "Steady", (Times.wrapper_spec(factor=2), Times.wrapper_spec(factor=5))),
    ("Function", "Steady", (gym.wrappers.TransformReward.wrapper_spec(func=lambda reward: 10 * reward),)),
    ("Prewrapped", "prewrapped", ()),
]:
    gym.register(f"{name}-v0", f"lab:{entry_point}", max_episode_steps=5, additional_wrappers=wrappers)
"""


@pytest.fixture
def lab(monkeypatch):
    """A user's module of environments, which nothing has imported yet."""
    Path("lab.py").write_text(LAB)
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setenv("PYTHONPATH", str(Path.cwd()))
    monkeypatch.setenv(ALLOW, "")
    yield
    sys.modules.pop("lab", None)
    for name in [name for name, found in gym.registry.items() if str(found.entry_point).startswith("lab:")]:
        del gym.registry[name]


def first_reward(recorded):
    with build_environment(recorded) as environment:
        environment.reset(seed=0)
        return environment.step(np.zeros(1, np.float32))[1]


@pytest.mark.parametrize("name", ["Registered", "Twice", "Function", "Prewrapped"])
def test_wrappers_apply_once_in_recording_and_scoring(cli, lab, name):
    cli("collect", "--env", f"lab:{name}-v0", "--name", "lab/data-v0", "--episodes", 2).ok()
    result = cli("train", "bc", "--dataset", "lab/data-v0", *SMALL, "--json").json()
    assert (result["dataset_mean_return"], result["mean_return"]) == (50, 50)


@pytest.mark.parametrize("name", ["Registered", "Twice", "Prewrapped"])
def test_spec_that_minari_saves_gives_each_wrapper_once(lab, name):
    registered_spec(f"lab:{name}-v0")
    made = gym.make(f"{name}-v0")
    assert first_reward(json.loads(made.spec.to_json())) == 10
    assert first_reward(json.loads(sys.modules["lab"].Times(made, factor=3).spec.to_json())) == 30


@pytest.mark.parametrize(("name", "reward"), [("Registered", 100), ("Twice", 100), ("Plain", 1)])
def test_data_that_the_first_release_wrapped_twice_is_scored_as_it_was_recorded(lab, name, reward):
    record = fetch(offline_rl.collect("lab/data-v0", env=f"lab:{name}-v0", episodes=1).dataset_id).manifest.model_dump()
    del record["has_rewards"]

    migrated = Manifest.model_validate(record)

    assert first_reward(migrated.scoring_environment) == reward
    assert Manifest.model_validate(migrated.model_dump()) == migrated


def test_mujoco_warns_once_of_what_matters_and_writes_no_file(capfd):
    for _ in range(3):
        with build_environment(registered_spec("HalfCheetah-v5")) as environment:
            environment.reset(seed=0)
            environment.unwrapped.data.qvel[0] = 1e20
            environment.step(np.zeros(6))

    (line,) = capfd.readouterr().err.splitlines()

    assert "The simulation is unstable" in line
    assert list(Path.cwd().iterdir()) == []


def test_wrapper_whose_function_is_text_is_refused_and_not_run(cli):
    wrapper = {"entry_point": "gymnasium.wrappers.transform_reward:TransformReward", "kwargs": {"func": "lambda r: r"}}
    name = write_like(spec("Pendulum-v1", PENDULUM, 5, [wrapper]))
    assert "without evaluation" in cli("train", "bc", "--dataset", name, *SMALL, "--out", "run").ok().err
    cli("eval", "run").refused("TransformReward needs a function as its func")


@pytest.mark.slow
def test_named_module_is_allowed_for_that_command_only(cli, lab, monkeypatch):
    said = cli("collect", "--env", "lab:Plain-v0", "--name", "lab/data-v0", "--episodes", 2).ok().err
    assert f"{ALLOW}=lab" in said
    monkeypatch.delenv(ALLOW)
    assert f"{ALLOW}=lab" in why_no_environment(fetch("lab/data-v0").manifest)
    monkeypatch.setenv(ALLOW, "lab")
    assert run("train", "bc", "--dataset", "lab/data-v0", *SMALL, "--json").json()["mean_return"] == 5


def test_online_run_takes_a_module_and_an_id(cli, lab):
    result = cli("train", "sac", "--env", "lab:Plain-v0", *SMALL, "warmup_env_steps=8", "--json")
    assert result.json()["mean_return"] == 5


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("import absent_driver", "No module named 'absent_driver'"),
        ("1 / 0", "ZeroDivisionError"),
        ("def", "SyntaxError"),
    ],
)
def test_module_that_fails_to_import_shows_its_error(cli, lab, monkeypatch, code, words):
    Path("lab.py").write_text(code)
    cli("collect", "--env", "lab:Plain-v0", "--name", "lab/data-v0").refused("Importing lab failed", words)
    monkeypatch.setenv(ALLOW, "lab")
    assert "Did you mean" not in cli("collect", "--env", "CartPool-v0", "--name", "lab/data-v0").refused(words)
    with pytest.raises(OfflineRLError, match=words):
        build_environment({"id": "Plain-v0", "entry_point": "lab:Steady"})


def test_missing_module_and_failing_environment_get_messages(cli, lab):
    cli("collect", "--env", "elsewhere:Plain-v0", "--name", "lab/data-v0").refused("no module elsewhere", "PYTHONPATH")
    cli("collect", "--env", "lab:Broken-v0", "--name", "lab/data-v0").refused("failed in step()", "KeyError: 'valve'")


def test_run_that_was_given_an_object_asks_for_it_again():
    with pytest.raises(OfflineRLError, match="Pass it again as env="):
        build_environment({"id": "object/Arm-1a2b3c4d"})


def vector(*shape):
    return spaces.Box(-1, 1, shape)


def image(*shape):
    return spaces.Box(0, 255, shape, np.uint8)


@pytest.mark.parametrize(
    ("role", "data", "simulator", "words"),
    [
        ("action", spaces.Discrete(5), spaces.Discrete(2), "the choices 0 to 1, but the data has the choices 0 to 4"),
        ("action", spaces.Discrete(2), spaces.Discrete(5), "the choices 0 to 4"),
        ("action", spaces.Discrete(3, start=-1), spaces.Discrete(3), "the choices -1 to 1"),
        ("action", vector(1), spaces.Discrete(2), "the data has real numbers"),
        ("action", spaces.Discrete(2), vector(1), "with real numbers"),
        ("action", spaces.MultiDiscrete([2, 3]), spaces.MultiDiscrete([3, 2]), "0 to 2, 0 to 1"),
        ("action", spaces.MultiBinary(2), spaces.MultiBinary(2), None),
        ("observation", spaces.Discrete(4), spaces.Discrete(16), "0 to 15"),
        ("observation", image(3, 8, 8), image(8, 8, 3), "of shape (8, 8, 3)"),
        ("observation", image(8, 8), vector(8, 8), "images of whole numbers"),
        ("observation", spaces.Dict(a=vector(2)), spaces.Dict(b=vector(2)), "no observations/a"),
        ("observation", spaces.Dict(a=vector(2)), spaces.Dict(a=vector(2), b=vector(3)), None),
        ("observation", vector(6), vector(2, 3), None),
        ("observation", vector(1), spaces.Discrete(16), None),
    ],
)
def test_spaces_must_mean_the_same(monkeypatch, role, data, simulator, words):
    class Simulator(gym.Env):
        observation_space = simulator if role == "observation" else vector(2)
        action_space = simulator if role == "action" else vector(2)

    monkeypatch.setitem(gym.registry, "Spaces-v0", EnvSpec("Spaces-v0", Simulator))
    logged = described(*((data, vector(2)) if role == "observation" else (vector(2), data)))
    fields = {"observations": logged.observations, "actions": logged.actions}
    fault = why_no_environment(empty_dataset(resolve("sac", {"env": "Spaces-v0"})).model_copy(update=fields))
    assert words in fault if words else fault is None


@pytest.mark.parametrize("limit", [2.5, "long", -7, [3]])
def test_limit_that_is_no_number_of_steps_is_named(limit):
    with pytest.raises(OfflineRLError, match="no number of steps"):
        build_environment(spec("Pendulum-v1", PENDULUM, limit))


@pytest.mark.parametrize("name", ["NormalizeObservation", "NormalizeReward"])
def test_data_whose_running_statistics_are_lost_is_not_scored(name):
    normalising = {"entry_point": f"gymnasium.wrappers:{name}", "kwargs": {}}
    dataset = fetch(write_like(spec("Pendulum-v1", PENDULUM, 5, [normalising]))).manifest
    assert f"running statistics of its {name}" in why_no_environment(dataset)


def test_wider_action_bounds_are_named():
    wider = gym.wrappers.RescaleAction(gym.make("Pendulum-v1"), np.float32(-5), np.float32(5))
    (warning,) = environment_warnings(fetch(write_like(spec("Pendulum-v1", PENDULUM, 5), environment=wider)))
    assert "reach beyond those of Pendulum-v1" in warning
