"""Scoring a policy in its dataset's environment, or in one that the user gives."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from offline_rl._envs.agents import PolicyAgent, evaluation_mode
from offline_rl._envs.make import UserEnvironment, make_environment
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
        if all(episode.succeeded is None for episode in self.episodes):
            return None
        return float(np.mean([bool(episode.succeeded) for episode in self.episodes]))

    def discounted_return(self, discount: float, shift: float = 0) -> float:
        returns = []
        for episode in self.episodes:
            rewards = np.array(episode.rewards) + shift
            returns.append((rewards * discount ** np.arange(len(rewards))).sum())
        return float(np.mean(returns))


@dataclasses.dataclass(frozen=True)
class Evaluator:
    """Runs the same episodes every time: episode i resets with `seed + i`.

    Each call builds its environments, steps them and closes them, because an OpenGL context belongs to the thread
    that made it. So any thread may call an evaluator, and it can be sent to another process.
    """

    dataset: Manifest
    episodes: int
    seed: int
    environment: UserEnvironment | None = None
    """The user's environment, or a function that builds it, in place of the dataset's."""

    @property
    def seeds(self) -> range:
        return range(self.seed, self.seed + self.episodes)

    @property
    def is_portable(self) -> bool:
        """False if it borrows an environment, which must then be stepped in the thread that the user called us in."""
        return not isinstance(self.environment, gym.Env)

    def check(self, policy: PolicyModule | None = None) -> None:
        """Raise `NoEnvironment` now if `run` would."""
        with self._environments(1) as environments:
            if policy and policy.actor.takes_goal:
                Rollout(environments, PolicyAgent(policy), [self.seed])

    def run(
        self,
        policy: PolicyModule,
        on_step: Callable[[], None] = lambda: None,
        on_frame: Callable[[gym.Env], None] | None = None,
    ) -> Evaluation:
        """`on_step` is called before each step. `on_frame` gets an environment that can render, at each state."""
        together = min(self.episodes, MOST_ENVIRONMENTS) if self.is_portable and not on_frame else 1
        scored = []
        with self._environments(together, "rgb_array" if on_frame else None) as environments, evaluation_mode(policy):
            for start in range(0, self.episodes, together):
                rollout = Rollout(environments, PolicyAgent(policy), self.seeds[start : start + together])
                scored += [ScoredEpisode(observation) for observation in rollout.observations.values()]
                while True:
                    if on_frame:
                        on_frame(environments[0])
                    if not rollout.running:
                        break
                    on_step()
                    for number, outcome in rollout.step().items():
                        scored[start + number].add(outcome.reward, outcome.info)
        return Evaluation(scored)

    @contextlib.contextmanager
    def _environments(self, count: int, render_mode: str | None = None) -> Iterator[Sequence[gym.Env]]:
        with contextlib.ExitStack() as stack:
            yield [
                stack.enter_context(make_environment(self.dataset, render_mode, given=self.environment))
                for _ in range(count)
            ]
