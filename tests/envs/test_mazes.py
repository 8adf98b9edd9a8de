"""D4RL's mazes."""

import h5py
import numpy as np
import pytest

from offline_rl._envs.make import build_environment, registered_spec
from tests.support.commands import SMALL
from tests.support.logs import NAME, imported, stored


def maze(name):
    return build_environment(registered_spec(name))


def step_from(environment, position):
    environment.reset(seed=0)
    environment.unwrapped.data.qpos[:2] = position
    return environment.step(np.zeros(environment.action_space.shape))


def write_d4rl(name, observation_size, action_size):
    rng = np.random.default_rng(0)
    with h5py.File(name, "w") as file:
        file["observations"] = rng.normal(size=(9, observation_size))
        file["actions"] = rng.uniform(-1, 1, (9, action_size))
        file["rewards"] = rng.random(9)
        file["timeouts"] = np.arange(9) % 3 == 2
    return name


def test_point_mass_follows_newtons_law_with_implicit_damping():
    environment = maze("Maze2d-large-v1")
    start, _ = environment.reset(seed=0)
    mass = 1000 * 4 / 3 * np.pi * 0.1**3
    velocity = (mass * start[2:] + 0.01 * 100 * np.array([1, -0.5])) / (mass + 0.01)
    observation, *_ = environment.step(np.array([7, -0.5]))
    assert observation == pytest.approx([*(start[:2] + 0.01 * velocity), *velocity])


def test_wall_stops_the_point_mass():
    environment = maze("Maze2d-umaze-v1")
    step_from(environment, [1, 1])
    for _ in range(200):
        observation, *_ = environment.step(np.array([1, 0]))
    # The wall's face is at 2.5, the body is offset by 1.2, and its radius is 0.1.
    assert observation[0] == pytest.approx(2.5 - 1.2 - 0.1, abs=0.01)


@pytest.mark.parametrize(("size", "goal"), [("umaze", [1, 1]), ("medium", [6, 6]), ("large", [7, 9])])
def test_point_mass_earns_only_near_d4rls_goal(size, goal):
    environment = maze(f"Maze2d-{size}-v1")
    rewards = [step_from(environment, np.subtract(goal, [0, distance]))[1] for distance in (0.45, 0.55)]
    assert rewards == [1, 0]


def test_dense_reward_falls_with_the_distance():
    assert step_from(maze("Maze2d-umaze-dense-v1"), [1, 3])[1] == pytest.approx(np.exp(-2), abs=1e-3)


@pytest.mark.parametrize(("size", "corner"), [("umaze", [0, 8]), ("medium", [20, 20]), ("large", [32, 24])])
def test_ants_goals_fill_d4rls_square(size, corner):
    environment = maze(f"AntMaze-{size}-v2")
    goals = []
    for seed in range(200):
        environment.reset(seed=seed)
        goals.append(environment.unwrapped.goal - corner)
    assert 0 < np.min(goals) < 0.2 < 1.3 < np.max(goals) < 1.5


def test_ant_terminates_only_at_its_goal():
    environment = maze("AntMaze-umaze-v2")
    assert step_from(environment, [8, 4])[1:3] == (0, False)
    assert step_from(environment, environment.unwrapped.goal)[1:3] == (1, True)


@pytest.mark.parametrize(
    ("file", "sizes", "environment"),
    [
        ("maze2d-medium-sparse-v1", (4, 2), "Maze2d-medium-v1"),
        ("maze2d-umaze-dense-v1", (4, 2), "Maze2d-umaze-dense-v1"),
        ("Ant_maze_big-maze_noisy_multistart_True_multigoal_False_sparse_fixed", (29, 8), "AntMaze-medium-v2"),
    ],
)
def test_official_file_gets_its_maze(cli, file, sizes, environment):
    cli("import", write_d4rl(f"{file}.hdf5", *sizes), "--name", NAME).ok()
    assert stored().manifest.environment["id"] == environment


def test_maze2d_v0_does_not_get_the_scores_of_v1(cli):
    imported(cli, "obs,action,reward\n1,.5,1", "--d4rl", "maze2d-umaze-v0").refused("differ from v1")


@pytest.mark.slow
def test_policy_is_scored_in_the_maze_of_its_file(cli):
    cli("import", write_d4rl("log.hdf5", 4, 2), "--name", NAME, "--d4rl", "maze2d-umaze-v1").ok()
    cli("train", "bc", "--dataset", NAME, *SMALL, "steps=1", "--out", "run").ok()
    assert cli("eval", "run", "--episodes", 1, "--json").json()["reference"]["high"] == 161.86
