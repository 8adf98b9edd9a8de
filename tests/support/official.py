"""Small datasets with the environment specs of the official families, as Minari's documentation lists them."""

import copy
import json
import warnings

import gymnasium as gym
import numpy as np
from minari.data_collector import EpisodeBuffer

from offline_rl._envs.packages import named_by_dataset
from tests.support.datasets import ID, edit_metadata, write_minari

ROBOTICS = "gymnasium_robotics.envs"
MONITOR = {"name": "Monitor", "entry_point": "stable_baselines3.common.monitor:Monitor", "kwargs": None}
FULLY_OBSERVED = {"name": "FullyObsWrapper", "entry_point": "minigrid.wrappers:FullyObsWrapper", "kwargs": {}}


def spec(name, entry_point, limit, wrappers=(), **kwargs):
    unset = dict.fromkeys(["reward_threshold", "vector_entry_point"])
    flags = {"nondeterministic": False, "order_enforce": True, "disable_env_checker": False}
    facts = {"id": name, "entry_point": entry_point, "max_episode_steps": limit, "kwargs": kwargs}
    return unset | flags | facts | {"additional_wrappers": list(wrappers)}


def maze(text):
    return [[{"#": 1, ".": 0}.get(cell, cell) for cell in row] for row in text.split()]


def ant_maze(text, name="AntMaze_UMaze-v4", limit=700):
    options = {"maze_map": maze(text), "reward_type": "sparse", "continuing_task": True, "reset_target": False}
    return spec(name, f"{ROBOTICS}.maze.ant_maze_v4:AntMazeEnv", limit, **options)


def point_maze(text, limit, reset_target):
    options = {"maze_map": maze(text), "reward_type": "sparse", "continuing_task": True, "reset_target": reset_target}
    return spec("PointMaze_UMaze-v3", f"{ROBOTICS}.maze.point_maze:PointMazeEnv", limit, **options)


def adroit(task):
    name = f"AdroitHand{task.title()}"
    return spec(f"{name}-v1", f"{ROBOTICS}.adroit_hand.adroit_{task}:{name}Env", 200, reward_type="dense")


def locomotion(name):
    registered = gym.spec(f"{name}-v5")
    wrappers = [MONITOR] if name == "HumanoidStandup" else []
    return spec(registered.id, registered.entry_point, registered.max_episode_steps, wrappers)


U_MAZE = "##### #...# ###.# #...# #####"
U_MAZE_WITH_TASK = "##### #g..# ###.# #r..# #####"
TURNED_U_MAZE = "##### #..r# #.### #..g# #####"
_MUJOCO = ["Ant", "HalfCheetah", "Hopper", "Humanoid", "HumanoidStandup", "Walker2d", "InvertedPendulum"]
_MUJOCO += ["InvertedDoublePendulum", "Pusher", "Reacher", "Swimmer"]
_KITCHEN = {
    "remove_task_when_completed": False,
    "terminate_on_tasks_completed": False,
    "tasks_to_complete": ["microwave", "kettle", "light switch", "slide cabinet"],
}
_ALIEN = {"game": "alien", "obs_type": "rgb", "repeat_action_probability": 0, "full_action_space": False}
_ALIEN |= {"frameskip": 4, "max_num_frames_per_episode": 108_000}
# Each family's recording spec, and its evaluation spec where it has one.
FAMILIES = {
    **{f"mujoco/{name.lower()}": (locomotion(name), None) for name in _MUJOCO},
    **{f"D4RL/{task}": (adroit(task), None) for task in ("door", "hammer", "pen", "relocate")},
    "D4RL/kitchen": (spec("FrankaKitchen-v1", f"{ROBOTICS}.franka_kitchen:KitchenEnv", 280, **_KITCHEN), None),
    "D4RL/antmaze": (ant_maze(U_MAZE_WITH_TASK), ant_maze(TURNED_U_MAZE)),
    "D4RL/pointmaze": (point_maze(U_MAZE, 1e6, True), point_maze("##### #g..# ###.# #...# #####", 300, False)),
    "D4RL/minigrid": (spec("MiniGrid-FourRooms-v0", "minigrid.envs:FourRoomsEnv", None), None),
    "atari/alien": (spec("ALE/Alien-v5", "ale_py.env:AtariEnv", 20, **_ALIEN), None),  # Its real limit is 27,000.
    "minigrid/BabyAI-ActionObjDoor": (
        spec("BabyAI-ActionObjDoor-v0", "minigrid.envs.babyai:ActionObjDoor", None, [FULLY_OBSERVED]),
        None,
    ),
}


def made_by_gymnasium(recording, **changes):
    named_by_dataset(recording["id"], recording["entry_point"])  # Imports its simulator.
    with warnings.catch_warnings(action="ignore"):
        environment = gym.make(recording["id"], disable_env_checker=True, **recording["kwargs"] | changes)
    if FULLY_OBSERVED in recording["additional_wrappers"]:
        from minigrid.wrappers import FullyObsWrapper

        return FullyObsWrapper(environment)
    return environment


def write_like(recording, evaluation=None, environment=None, episodes=3, steps=8):
    """Record random actions in the spec's environment, and save them with Minari under exactly these specs."""
    with environment or made_by_gymnasium(recording) as played:
        buffers = [_episode(played, seed, steps) for seed in range(episodes)]
        observations = copy.deepcopy(played.observation_space)
        if isinstance(observations, gym.spaces.Dict) and "mission" in observations.spaces:
            observations["mission"] = gym.spaces.Text(256, charset="abcdefghijklmnopqrstuvwxyz, ")
        folder = write_minari(buffers, observation_space=observations, action_space=played.action_space)
    edit_metadata(folder, env_spec=json.dumps(recording), eval_env_spec=evaluation and json.dumps(evaluation))
    return ID


def _episode(environment, seed, steps):
    environment.action_space.seed(seed)
    observations = [copy.deepcopy(environment.reset(seed=seed)[0])]
    rows = []
    while len(rows) < steps and not (rows and rows[-1][2]):
        action = environment.action_space.sample()
        observation, reward, terminated, *_ = environment.step(action)
        observations.append(copy.deepcopy(observation))
        rows.append((action, float(reward), terminated, len(rows) == steps - 1))
    actions, rewards, terminations, truncations = map(np.array, zip(*rows, strict=True))
    return EpisodeBuffer(
        observations=_stacked(observations),
        actions=actions,
        rewards=rewards,
        terminations=terminations,
        truncations=truncations,
        infos={},
    )


def _stacked(values):
    if isinstance(values[0], dict):
        return {key: _stacked([value[key] for value in values]) for key in values[0]}
    return values if isinstance(values[0], str) else np.array(values)
