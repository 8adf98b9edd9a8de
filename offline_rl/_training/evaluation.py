"""Scoring a policy in its dataset's environment."""

import contextlib
import copy
import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from offline_rl._config.manifest import Manifest
from offline_rl._data.environment import make_environment
from offline_rl._policy import Policy

# Episodes step together, so that the policy runs once for all of them.
MOST_ENVIRONMENTS = 10


@dataclasses.dataclass(frozen=True)
class Rollouts:
    first_observations: list[Any]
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

    def __init__(self, dataset: Manifest, episodes: int, seed: int) -> None:
        self.seeds = range(seed, seed + episodes)
        self.environments = [make_environment(dataset) for _ in range(min(episodes, MOST_ENVIRONMENTS))]

    def __exit__(self, *_: object) -> None:
        for environment in self.environments:
            environment.close()

    @torch.no_grad()
    def run(self, policy: Policy, on_step: Callable[[], None] = lambda: None) -> Rollouts:
        first_observations, rewards = [], []
        for start in range(0, len(self.seeds), len(self.environments)):
            group = zip(self.environments, self.seeds[start:], strict=False)
            running = {index: environment.reset(seed=seed)[0] for index, (environment, seed) in enumerate(group)}
            first_observations += copy.deepcopy(list(running.values()))
            earned: list[list[float]] = [[] for _ in running]
            while running:
                on_step()
                actions = policy(*policy.stack(list(running.values()))).cpu().numpy()
                for index, action in zip(list(running), actions, strict=True):
                    running[index], reward, terminated, truncated, _ = self.environments[index].step(action)
                    earned[index].append(float(reward))
                    if terminated or truncated:
                        del running[index]
            rewards += [np.array(episode) for episode in earned]
        return Rollouts(first_observations, rewards)
