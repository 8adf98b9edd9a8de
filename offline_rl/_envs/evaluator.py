"""Scoring a policy in its dataset's environment, or in one that the user gives."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium as gym
import numpy as np

from offline_rl._core.console import warn
from offline_rl._envs.agents import PolicyAgent, evaluation_mode
from offline_rl._envs.make import UserEnvironment, make_environment, user_environment
from offline_rl._envs.rollout import MOST_ENVIRONMENTS, Agent, Rollout
from offline_rl._policy.policy import PolicyModule
from offline_rl._schema.manifest import Manifest

SUCCESS_KEYS = ("success", "is_success")
LONG_EPISODE = 50_000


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
        with make_environment(self.dataset, given=self.environment) as environment:
            if policy and policy.actor.takes_goal:
                Rollout([environment], PolicyAgent(policy), [self.seed])

    def run(
        self,
        policy: PolicyModule | Agent,
        on_step: Callable[[], None] = lambda: None,
        on_frame: Callable[[gym.Env], None] | None = None,
    ) -> Evaluation:
        """`on_step` is called before each step. `on_frame` gets an environment that can render, at each state.

        An agent translates for itself, so the spaces of the user's environment need not be the data's.
        """
        together = min(self.episodes, MOST_ENVIRONMENTS) if self.is_portable and not on_frame else 1
        scored = []
        with contextlib.ExitStack() as stack:
            environments = [stack.enter_context(self._build(policy, bool(on_frame))) for _ in range(together)]
            agent: Agent = policy  # type: ignore[assignment]
            if isinstance(policy, PolicyModule):
                stack.enter_context(evaluation_mode(policy))
                agent = PolicyAgent(policy)
            for start in range(0, self.episodes, together):
                rollout = Rollout(environments, agent, self.seeds[start : start + together])
                scored += [ScoredEpisode(observation) for observation in rollout.observations.values()]
                while rollout.running:
                    on_step()
                    if on_frame:
                        on_frame(environments[0])
                    for number, outcome in rollout.step().items():
                        scored[start + number].add(outcome.reward, outcome.info)
                    if self.environment is not None and len(scored[-1].rewards) == LONG_EPISODE:
                        warn(f"An episode has lasted {LONG_EPISODE:,} steps. If it never ends, add a TimeLimit.")
                if on_frame:
                    on_frame(environments[0])
        return Evaluation(scored)

    def _build(self, policy: PolicyModule | Agent, renders: bool) -> gym.Env:
        if self.environment is not None and not isinstance(policy, PolicyModule):
            return user_environment(self.environment)
        return make_environment(self.dataset, "rgb_array" if renders else None, given=self.environment)
