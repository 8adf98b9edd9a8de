"""Two tasks like those that have no simulator in real life, with the policies that log them."""

import math
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete


class Building(gym.Env):
    """Four days of a room, by the half-hour. One valve heats or cools it, by a mode that seldom changes."""

    STEPS = 192
    SWITCH = 1 / 1500
    observation_space = Box(-np.inf, np.inf, (6,), np.float32)
    action_space = Box(-1, 1, (1,), np.float32)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.cooling = bool(self.np_random.random() < 0.3)
        self.time = 0
        self.weather = self.np_random.normal(0, 2)
        self.room = self.wall = 21 + self.np_random.normal(0, 0.7)
        return self._observation(), {}

    @property
    def outside(self) -> float:
        return (28 if self.cooling else 8) + self.weather - 4 * math.cos(2 * math.pi * self.time / 48)

    def _observation(self) -> np.ndarray:
        angle = 2 * math.pi * self.time / 48
        return np.array([self.room, self.wall, self.outside, math.sin(angle), math.cos(angle), self.cooling], "f")

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        valve = (float(np.clip(action[0], -1, 1)) + 1) / 2
        random = self.np_random
        flow = (
            0.06 * (self.outside - self.room) + 0.15 * (self.wall - self.room) + (-1.4 if self.cooling else 1.8) * valve
        )
        self.wall += 0.05 * (self.room - self.wall)
        self.room = self.room + flow + random.normal(0, 0.05)
        self.time = self.time + 1
        self.weather = 0.98 * self.weather + random.normal(0, 0.4)
        self.cooling ^= bool(random.random() < self.SWITCH)
        reward = -((self.room - 21) ** 2) / 4 - 0.2 * valve
        return self._observation(), reward, False, False, {}


def thermostat(observation: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Proportional, blind to the weather, and nearly deterministic."""
    error = (observation[0] - 21) * (1 if observation[5] else -1)
    return np.clip([2 * (0.2 + 0.2 * error + rng.normal(0, 0.02)) - 1], -1, 1).astype(np.float32)


class Clinic(gym.Env):
    """Up to six doses of nothing, a mild drug or a strong one. Only the outcome pays: 1 if cured, -1 if harmed."""

    STEPS = 6
    observation_space = Box(-np.inf, np.inf, (4,), np.float32)
    action_space = Discrete(3)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.illness = self.np_random.uniform(0.4, 1.4)
        self.frailty = self.np_random.random()
        self.poison = 0.0
        self.day = 0
        return self._observation(), {}

    def _observation(self) -> np.ndarray:
        return np.array([self.illness, self.poison, self.frailty, self.day], "f")

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.illness += (0.12, -0.15, -0.4)[action] + self.np_random.normal(0, 0.1)
        self.poison = 0.6 * self.poison + (0, 0.12, 0.55)[action] * (0.5 + self.frailty)
        self.day = self.day + 1
        risk = 1 / (1 + math.exp(-8 * (self.poison - 1))) + 1 / (1 + math.exp(-8 * (self.illness - 1.6)))
        harmed = self.np_random.random() < risk
        cured = self.illness < 0
        reward = -1.0 if harmed else float(cured)
        return self._observation(), reward, bool(harmed or cured or self.day == self.STEPS), False, {}


def doctor(observation: np.ndarray, rng: np.random.Generator) -> int:
    """Mostly mild, and strong for the very ill."""
    return int(rng.choice(3, p=(0.15, 0.35, 0.5) if observation[0] > 1 else (0.3, 0.55, 0.15)))


for plant in (Building, Clinic):
    gym.register(f"{plant.__name__}-v0", f"plants:{plant.__name__}", max_episode_steps=plant.STEPS)
