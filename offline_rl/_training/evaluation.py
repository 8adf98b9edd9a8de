"""Scoring a policy in its dataset's environment."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from offline_rl._config.manifest import Manifest
from offline_rl._data.environment import make_environment
from offline_rl._policy import History, PolicyModule

# Episodes step together, so that the policy runs once for all of them.
MOST_ENVIRONMENTS = 10


@dataclasses.dataclass(frozen=True)
class Rollouts:
    starts: list[History]
    rewards: list[np.ndarray]

    @property
    def returns(self) -> np.ndarray:
        return np.array([rewards.sum() for rewards in self.rewards])

    @property
    def mean_length(self) -> float:
        return float(np.mean([len(rewards) for rewards in self.rewards]))

    def discounted_return(self, discount: float, shift: float = 0) -> float:
        return float(np.mean([((r + shift) * discount ** np.arange(len(r))).sum() for r in self.rewards]))


class Evaluator(contextlib.AbstractContextManager["Evaluator"]):
    """Runs the same episodes every time: episode i resets with `seed + i`."""

    def __init__(self, dataset: Manifest, episodes: int, seed: int, render_mode: str | None = None) -> None:
        self.dataset, self.render_mode, self.seeds = dataset, render_mode, range(seed, seed + episodes)
        self.environments = self._built()
        self._used = False

    def _built(self) -> list[gym.Env]:
        count = 1 if self.render_mode else min(len(self.seeds), MOST_ENVIRONMENTS)
        return [make_environment(self.dataset, self.render_mode) for _ in range(count)]

    def __exit__(self, *_: object) -> None:
        for environment in self.environments:
            environment.close()

    @torch.no_grad()
    def run(self, policy: PolicyModule, on_step: Callable[[], None] = lambda: None) -> Rollouts:
        if self._used:  # Some keep state across a reset, such as a sticky action, which a resumed run would lack.
            self.__exit__()
            self.environments = self._built()
        self._used = True
        starts, rewards = [], []
        for start in range(0, len(self.seeds), len(self.environments)):
            group = zip(self.environments, self.seeds[start:], strict=False)
            firsts = [environment.reset(seed=seed)[0] for environment, seed in group]
            starts += [policy.new_history(first) for first in firsts]
            running = {index: policy.new_history(first) for index, first in enumerate(firsts)}
            earned: list[list[float]] = [[] for _ in running]
            while running:
                on_step()
                actions = policy(*policy.stack(list(running.values()))).cpu().numpy()
                for index, action in zip(list(running), actions, strict=True):
                    observation, reward, terminated, truncated, _ = self.environments[index].step(as_action(action))
                    running[index].add(policy.arrays_of(observation))
                    earned[index].append(float(reward))
                    if terminated or truncated:
                        del running[index]
            rewards += [np.array(episode) for episode in earned]
        return Rollouts(starts, rewards)


def as_action(values: np.ndarray) -> Any:
    """Some environments look a discrete action up in a dict or a list."""
    return values.item() if values.ndim == 0 and values.dtype.kind == "i" else values
