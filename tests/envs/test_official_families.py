import dataclasses

import gymnasium as gym
import numpy as np
import pytest

from offline_rl._envs.differences import environment_warnings
from offline_rl._envs.make import make_environment, step_limit
from offline_rl._envs.packages import simulator_versions
from offline_rl._sources.catalogue import official_ids
from offline_rl._sources.fetch import fetch
from tests.support.official import (
    FAMILIES,
    TURNED_U_MAZE,
    U_MAZE,
    U_MAZE_WITH_TASK,
    adroit,
    ant_maze,
    made_by_gymnasium,
    maze,
    spec,
    write_like,
)

SMALL = ["hidden_width=16", "batch_size=8", "steps=2"]


def test_every_listed_family_is_tested():
    assert {name.rpartition("/")[0] for name in official_ids()} <= FAMILIES.keys()


QUICK = ("mujoco/hopper", "D4RL/pointmaze", "D4RL/minigrid")


@pytest.mark.parametrize(
    "family", [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in FAMILIES]
)
def test_family_converts_trains_is_scored_and_fine_tunes(cli, family):
    name = write_like(*FAMILIES[family])
    trained = cli("train", "iql", "--dataset", name, *SMALL, "eval_episodes=1", "--out", "run", "--json")
    assert np.isfinite(trained.json()["mean_return"])
    tuned = cli("finetune", "run", "steps=3", "eval_episodes=0", "warmup_env_steps=8", "--json")
    assert tuned.json()["step"] == 3


@pytest.mark.parametrize(
    ("recorded", "named", "scored"),
    [
        (U_MAZE_WITH_TASK, TURNED_U_MAZE, U_MAZE_WITH_TASK),  # umaze-v1
        (U_MAZE, TURNED_U_MAZE, U_MAZE_WITH_TASK),  # umaze-diverse-v1
        (U_MAZE, "##### #r..# #...# #..g# #####", U_MAZE),
        (U_MAZE, "##### #r..# ###.# #.g.# #####", "##### #r..# ###.# #.g.# #####"),
    ],
    ids=["umaze", "umaze-diverse", "unrelated walls", "the same walls"],
)
def test_policy_is_scored_in_the_maze_of_the_data(recorded, named, scored):
    store = fetch(write_like(ant_maze(recorded), ant_maze(named), episodes=1))
    with make_environment(store.manifest) as environment:
        assert environment.unwrapped.maze.maze_map == maze(scored)
    assert store.manifest.scoring_environment == ant_maze(scored)
    assert ["scored in the data's maze" in text for text in environment_warnings(store)] == [True] * (named != scored)


def test_point_maze_has_whole_limits_and_says_that_its_evaluation_differs():
    store = fetch(write_like(*FAMILIES["D4RL/pointmaze"], episodes=1))
    with make_environment(store.manifest, recording=True) as environment:
        assert environment.spec.max_episode_steps == 1_000_000
    assert step_limit(store.manifest) == 300
    (warning,) = environment_warnings(store)
    assert "another reset_target" in warning
    assert simulator_versions(store.manifest).keys() == {"gymnasium", "gymnasium-robotics", "mujoco"}
    assert simulator_versions(store.manifest)["gymnasium"] == gym.__version__


class ReachSubtracted(gym.Wrapper):
    """Adroit's reward up to gymnasium-robotics 1.2.0, worked out from the simulator and not from observations."""

    def step(self, action):
        observation, reward, *rest = super().step(action)
        data = self.unwrapped.data
        thing = data.site("S_handle") if "Door" in self.spec.id else data.body("Object")
        return observation, reward - 0.2 * np.linalg.norm(data.site("S_grasp").xpos - thing.xpos), *rest


@pytest.mark.parametrize(
    "task", ["door", *(pytest.param(task, marks=pytest.mark.slow) for task in ("hammer", "relocate"))]
)
@pytest.mark.parametrize(
    ("wrap", "words"),
    [
        (lambda environment: environment, None),
        (ReachSubtracted, "reward subtracts the distance"),
        (lambda environment: gym.wrappers.TransformReward(environment, lambda reward: reward + 1), "neither form"),
    ],
    ids=["current", "old", "other"],
)
def test_adroit_reward_of_the_data_is_recognised(task, wrap, words):
    name = write_like(adroit(task), environment=wrap(made_by_gymnasium(adroit(task))), steps=2)
    assert [words in text for text in environment_warnings(fetch(name))] == [True] * bool(words)


@pytest.mark.parametrize("costs", [{}, {"ctrl_cost_weight": 0, "impact_cost_weight": 0}], ids=["charged", "free"])
def test_humanoid_standup_is_scored_with_the_costs_that_it_was_recorded_with(costs):
    recording, _ = FAMILIES["mujoco/humanoidstandup"]
    store = fetch(write_like(recording, environment=made_by_gymnasium(recording, **costs)))

    with make_environment(store.manifest) as environment:
        environment.reset(seed=0)
        reward = environment.step(store.array("steps/action")[0])[1]

    assert reward == pytest.approx(store.rewards()[0], abs=1e-4)
    assert environment_warnings(store) == []
    as_released = dataclasses.replace(store, manifest=store.manifest.model_copy(update={"environment": recording}))
    assert ["no control or impact cost" in text for text in environment_warnings(as_released)] == [True] * bool(costs)


@pytest.fixture
def pong():
    arguments = {"game": "pong", "obs_type": "rgb", "repeat_action_probability": 0, "frameskip": 4}
    return fetch(write_like(spec("ALE/Pong-v5", "ale_py.env:AtariEnv", None, **arguments), episodes=1, steps=2))


def test_atari_is_scored_with_sticky_actions_for_half_an_hour(pong):
    with make_environment(pong.manifest) as environment:
        assert environment.unwrapped.ale.getFloat("repeat_action_probability") == 0.25
    assert step_limit(pong.manifest) == 27_000
    assert "sticky actions (0.25) and up to 30 no-ops" in environment_warnings(pong)[0]


def test_atari_episodes_start_apart_as_their_seeds_say(pong):
    with make_environment(pong.manifest) as environment:
        starts = [environment.reset(seed=seed)[1]["episode_frame_number"] for seed in (0, 1, 2, 0)]
    assert len(set(starts)) == 3
    assert starts[0] == starts[3]


def test_atari_is_fine_tuned_as_it_was_recorded(pong):
    with make_environment(pong.manifest, recording=True) as environment:
        assert environment.unwrapped.ale.getFloat("repeat_action_probability") == 0
        assert environment.reset(seed=1)[1]["episode_frame_number"] == 0


def test_same_moves_make_different_atari_episodes(pong):
    moves = np.random.default_rng(0).integers(6, size=100)
    endings = set()
    with make_environment(pong.manifest) as environment:
        for seed in range(4):
            environment.reset(seed=seed)
            frames = [environment.step(move)[0] for move in moves]
            endings.add(frames[-1].tobytes())
    assert len(endings) == 4
