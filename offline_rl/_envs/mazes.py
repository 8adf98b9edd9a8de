"""D4RL's maze2d and AntMaze tasks (Fu et al. 2020), rebuilt from their published constants on today's MuJoCo."""

import importlib.resources
import tempfile
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import mujoco
import numpy as np
from gymnasium import spaces
from gymnasium.envs.mujoco import MujocoEnv, ant_v5

GOAL_RADIUS = 0.5
WALL_COLOUR = "0.7 0.5 0.3 1"

# Rows of cells: # is a wall, and G the goal.
MAZE2D = {
    "umaze": "##### #G..# ###.# #...# #####",
    "medium": "######## #..##..# #..#...# ##...### #..#...# #.#..#.# #...#.G# ########",
    "large": (
        "############ #....#.....# #.##.#.#.#.# #......#...# #.####.###.# #..#.#.....# ##.#.#.#.### #..#...#.G.# "
        "############"
    ),
}
ANT_MAZES = MAZE2D | {"umaze": "##### #...# ###.# #G..# #####"}

_POINT_MASS = """
<mujoco>
  <option timestep=".01" gravity="0 0 0" iterations="20" integrator="Euler"/>
  <default>
    <joint damping="1" limited="false"/>
    <geom friction=".5 .1 .1" density="1000" margin=".002" condim="1" contype="2" conaffinity="1"/>
  </default>
  <worldbody>
    {walls}
    <site pos="{goal[0]} {goal[1]} 0" size=".2" rgba=".8 .2 .2 1"/>
    <body pos="1.2 1.2 0">
      <geom type="sphere" size=".1" contype="1" rgba=".3 .9 .5 1"/>
      <joint name="x" type="slide" axis="1 0 0"/>
      <joint name="y" type="slide" axis="0 1 0"/>
    </body>
  </worldbody>
  <actuator>
    <motor joint="x" gear="100" ctrlrange="-1 1"/>
    <motor joint="y" gear="100" ctrlrange="-1 1"/>
  </actuator>
</mujoco>
"""

Step = tuple[np.ndarray, Any, bool, bool, dict[str, Any]]


def _cells(maze: str, marks: str) -> np.ndarray:
    """The row and the column of each cell that has one of these marks."""
    return np.argwhere([[mark in marks for mark in row] for row in maze.split()])


class _Maze(MujocoEnv):
    """The observation is every position, and then every velocity."""

    def __init__(self, model: str, frame_skip: int, size: int, render_mode: str | None) -> None:
        self.metadata = {"render_modes": ant_v5.AntEnv.metadata["render_modes"]}
        observations = spaces.Box(-np.inf, np.inf, (size,), np.float64)
        from_above: dict[str, Any] = {"elevation": -90.0}
        with tempfile.TemporaryDirectory() as folder:  # Gymnasium reads models only from files.
            path = Path(folder, "maze.xml")
            path.write_text(model)
            super().__init__(str(path), frame_skip, observations, render_mode, default_camera_config=from_above)
        self.metadata["render_fps"] = round(1 / self.dt)

    def _advance(self, action: np.ndarray) -> np.ndarray:
        self.data.ctrl = np.clip(action, -1, 1)
        mujoco.mj_step(self.model, self.data, self.frame_skip)
        return self.state_vector()


class Maze2d(_Maze):
    """A point mass that starts in any free cell, and earns 1 for each step near the goal. Nothing terminates."""

    def __init__(self, name: str, dense: bool = False, render_mode: str | None = None) -> None:
        self.free_cells = _cells(MAZE2D[name], ".G")
        self.goal = _cells(MAZE2D[name], "G")[0]
        self.dense = dense
        walls = "".join(
            f'<geom type="box" pos="{x} {y} 0" size=".5 .5 .2" rgba="{WALL_COLOUR}"/>'
            for x, y in _cells(MAZE2D[name], "#") + 1
        )
        super().__init__(_POINT_MASS.format(walls=walls, goal=self.goal + 1.2), 1, 4, render_mode)

    def reset_model(self) -> np.ndarray:
        cell = self.free_cells[self.np_random.integers(len(self.free_cells))]
        self.data.qpos = cell + self.np_random.uniform(-0.1, 0.1, 2)
        self.data.qvel = self.np_random.normal(0, 0.1, 2)
        mujoco.mj_kinematics(self.model, self.data)
        return self.state_vector()

    def step(self, action: np.ndarray) -> Step:
        self.data.qvel = self.data.qvel.clip(-5, 5)
        observation = self._advance(action)
        distance = np.hypot(*(observation[:2] - self.goal))
        reward = np.exp(-distance) if self.dense else distance <= GOAL_RADIUS
        return observation, float(reward), False, False, {}


class AntMaze(_Maze):
    """An ant that starts at the origin. Reaching the goal, which it does not observe, earns 1 and ends the episode."""

    CELL = 4.0

    def __init__(self, name: str, render_mode: str | None = None) -> None:
        self.goal_cell = self._centres(name, "G")[0]
        self.goal = self.goal_cell
        source = importlib.resources.files("gymnasium.envs.mujoco") / "assets" / "ant.xml"
        model: Any = ElementTree.fromstring(source.read_bytes())
        # D4RL's ant has Gymnasium's body, with a longer time step, softer contacts and weaker motors.
        model.find("option").set("timestep", "0.02")
        model.find("default/geom").attrib.update(solref=".02 1", solimp=".8 .8 .01")
        for motor in model.iter("motor"):
            motor.set("gear", "30")
        model.find(".//body[@name='torso']").remove(model.find(".//camera"))
        for x, y in self._centres(name, "#"):
            wall = {"type": "box", "pos": f"{x} {y} 1", "size": "2 2 1", "conaffinity": "1", "rgba": WALL_COLOUR}
            ElementTree.SubElement(model.find("worldbody"), "geom", wall)
        super().__init__(ElementTree.tostring(model, "unicode"), 5, 29, render_mode)

    def _centres(self, name: str, marks: str) -> np.ndarray:
        return (_cells(ANT_MAZES[name], marks)[:, ::-1] - 1) * self.CELL

    def reset_model(self) -> np.ndarray:
        self.goal = self.goal_cell + self.np_random.uniform(0, 1, 2) + self.np_random.uniform(0, 0.5, 2)
        positions = self.init_qpos + self.np_random.uniform(-0.1, 0.1, self.model.nq)
        self.set_state(positions, self.np_random.normal(0, 0.1, self.model.nv))
        return self.state_vector()

    def step(self, action: np.ndarray) -> Step:
        observation = self._advance(action)
        has_arrived = bool(np.hypot(*(observation[:2] - self.goal)) <= GOAL_RADIUS)
        return observation, float(has_arrived), has_arrived, False, {"success": has_arrived}
