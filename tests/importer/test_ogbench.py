"""OGBench's single-task sets, against the package's own loader."""

import gymnasium as gym
import numpy as np
import pytest

import offline_rl
from tests.support.commands import SMALL
from tests.support.logs import stored


def record(dataset, task):
    """Two trajectories in the task's own environment. In a maze, the second starts at the goal."""
    import ogbench  # noqa: F401

    environment = gym.make(task)
    environment.action_space.seed(0)
    rows = []
    for seed in range(2):
        observation, _ = environment.reset(seed=seed)
        if seed and "maze" in task:
            environment.unwrapped.set_xy(np.array(environment.unwrapped.cur_goal_xy))
        for step in range(8):
            action = environment.action_space.sample()
            following, *_, info = environment.step(action)
            states = {key: info[f"prev_{key}"] for key in ("qpos", "button_states") if f"prev_{key}" in info}
            rows.append({"observations": observation, "actions": action, "terminals": step == 7} | states)
            observation = following
    for suffix in ("", "-val"):
        np.savez(f"{dataset}{suffix}.npz", **{key: [row[key] for row in rows] for key in rows[0]})
    return f"{dataset}.npz"


@pytest.mark.parametrize(
    ("world", "kind"),
    [
        ("pointmaze-medium", "navigate"),
        pytest.param("cube-double", "play", marks=pytest.mark.slow),
        pytest.param("scene", "play", marks=pytest.mark.slow),
    ],
)
def test_single_task_set_is_what_the_package_loads(cli, world, kind):
    import ogbench

    file = record(f"{world}-{kind}-v0", f"{world}-singletask-task2-v0")
    name = f"{world}-{kind}-singletask-task2-v0"
    cli("import", file, "--name", f"ogbench/{name}").ok()

    _, expected, _ = ogbench.make_env_and_datasets(name, dataset_path=file)
    steps = offline_rl.load(f"ogbench/{name}")[:]
    assert steps["next", "reward"].flatten().tolist() == expected["rewards"].tolist()
    assert steps["next", "terminated"].flatten().tolist() == (expected["masks"] == 0).tolist()
    assert steps["next", "observation"].tolist() == expected["next_observations"].tolist()
    assert stored(f"ogbench/{name}").manifest.reward_sum == expected["rewards"].sum()


@pytest.mark.slow
def test_environment_alone_chooses_the_task(cli):
    task = "pointmaze-medium-singletask-task3-v0"
    name = cli("import", record("pointmaze-medium-navigate-v0", task), "--env", task, "--json").json()["dataset_id"]
    assert name == "ogbench/pointmaze-medium-navigate-singletask-task3-v0"
    assert stored(name).array("steps/next/terminated").any()
    cli("train", "iql", "--dataset", name, *SMALL, "steps=1", "--out", "run").ok()
    assert cli("eval", "run", "--episodes", 1, "--json").json()["mean_return"] == -1000


def test_task_of_another_world_is_refused(cli):
    np.savez("cube-single-play-v0.npz", observations=[0])
    cli("import", "cube-single-play-v0.npz", "--name", "ogbench/scene-play-singletask-v0").refused("is not made from")
