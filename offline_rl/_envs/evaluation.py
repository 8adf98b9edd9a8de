"""Scoring a policy in its dataset's environment."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium as gym
import numpy as np

from offline_rl._envs.agents import PolicyAgent, evaluation_mode
from offline_rl._envs.make import make_environment
from offline_rl._envs.rollout import MOST_ENVIRONMENTS, Rollout
from offline_rl._policy.policy import PolicyModule
from offline_rl._schema.manifest import Manifest

SUCCESS_KEYS = ("success", "is_success")


@dataclasses.dataclass
class ScoredEpisode:
    first_observation: Any
    rewards: list[float] = dataclasses.field(default_factory=list)
    succeeded: bool | None = None
    """Whether any step's info said so; None if none said either way."""

    def add(self, reward: float, info: Mapping[str, Any]) -> None:
        self.rewards.append(reward)
        for key in SUCCESS_KEYS:
            if key in info:
                self.succeeded = self.succeeded or bool(np.all(info[key]))


@dataclasses.dataclass(frozen=True)
class Evaluation:
    episodes: list[ScoredEpisode]

    @property
    def returns(self) -> np.ndarray:
        return np.array([np.sum(episode.rewards) for episode in self.episodes])

    @property
    def mean_length(self) -> float:
        return float(np.mean([len(episode.rewards) for episode in self.episodes]))

    @property
    def success_rate(self) -> float | None:
        flags = [episode.succeeded for episode in self.episodes]
        return None if set(flags) == {None} else float(np.mean(list(map(bool, flags))))

    def discounted_return(self, discount: float, shift: float = 0) -> float:
        rewards = (np.array(episode.rewards) + shift for episode in self.episodes)
        return float(np.mean([(one * discount ** np.arange(len(one))).sum() for one in rewards]))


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

    def require_goals(self, policy: PolicyModule) -> None:
        if policy.actor.takes_goal:
            self._used = True
            Rollout(self.environments, PolicyAgent(policy), self.seeds[:1])

    def run(self, policy: PolicyModule, on_step: Callable[[], None] = lambda: None) -> Evaluation:
        if self._used:  # Some keep state across a reset, such as a sticky action, which a resumed run would lack.
            self.__exit__()
            self.environments = self._built()
        self._used, count, episodes = True, len(self.environments), list[ScoredEpisode]()
        with evaluation_mode(policy):
            for start in range(0, len(self.seeds), count):
                rollout = Rollout(self.environments, PolicyAgent(policy), self.seeds[start : start + count])
                episodes += map(ScoredEpisode, rollout.observations.values())
                while rollout.running:
                    on_step()
                    for number, outcome in rollout.step().items():
                        episodes[start + number].add(outcome.reward, outcome.info)
        return Evaluation(episodes)
