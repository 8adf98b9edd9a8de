"""Records OGBench's `pointmaze-medium-navigate-v0` afresh, with its own controller and in its file layout."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import ogbench  # noqa: F401  It registers the environments.

NAME = "pointmaze-medium-navigate-v0"
ENVIRONMENT = "pointmaze-medium-v0"
EPISODES = 200
ROWS = 1001
NOISE = 0.5


def record(path: Path) -> None:
    """The point heads for one goal after another. No goal lies in the middle of a corridor."""
    environment = gym.make(ENVIRONMENT, terminate_at_goal=False, max_episode_steps=ROWS)
    maze = environment.unwrapped
    generator = np.random.default_rng(0)
    np.random.seed(0)  # The maze draws from this one.
    environment.action_space.seed(0)
    cells = [tuple(cell) for cell in np.argwhere(maze.maze_map == 0)]

    def walls(i: int, j: int) -> list[int]:
        return [maze.maze_map[i + down, j + across] for down, across in ((-1, 0), (1, 0), (0, -1), (0, 1))]

    goals = [cell for cell in cells if walls(*cell) not in ([0, 0, 1, 1], [1, 1, 0, 0])]
    observations = []
    actions = []
    for episode in range(EPISODES):
        task = {"init_ij": cells[generator.integers(len(cells))], "goal_ij": goals[generator.integers(len(goals))]}
        observation, _ = environment.reset(seed=episode, options={"task_info": task})
        for _ in range(ROWS):
            heading = maze.get_oracle_subgoal(maze.get_xy(), maze.cur_goal_xy)[0] - maze.get_xy()
            action = (heading / (np.linalg.norm(heading) + 1e-6) + generator.normal(0, NOISE, 2)).clip(-1, 1)
            observations.append(observation)
            actions.append(action)
            observation, *_, info = environment.step(action)
            if info["success"]:
                maze.set_goal(goals[generator.integers(len(goals))])
    ends = np.arange(1, EPISODES * ROWS + 1) % ROWS == 0
    np.savez(path, observations=np.float32(observations), actions=np.float32(actions), terminals=ends)
