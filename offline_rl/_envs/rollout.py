"""The one driver of environments, for evaluation, exploring, recording and video. It needs no torch."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import gymnasium as gym
import numpy as np

# Episodes step together, so that the policy runs once for all of them.
MOST_ENVIRONMENTS = 10


def episode_generator(seed: int) -> np.random.Generator:
    """An episode's randomness follows from its reset seed, whichever episodes run beside it."""
    return np.random.default_rng([seed, 1])


class Agent(Protocol):
    def start(self, seeds: Sequence[int], infos: Sequence[Mapping[str, Any]]) -> None:
        """An episode begins for each seed. Episodes are known by their positions in this list."""

    def act(self, observations: Mapping[int, Any], rewards: Mapping[int, float]) -> Sequence[Any]:
        """An action for each episode that is still going on, given its observation and its last reward."""


class Outcome(NamedTuple):
    """One step of one episode."""

    observation: Any
    action: Any
    reward: float
    terminated: bool
    truncated: bool
    next_observation: Any
    info: Mapping[str, Any]


class Rollout:
    """One episode in each environment, in step with one another."""

    def __init__(self, environments: Sequence[gym.Env], agent: Agent, seeds: Sequence[int]) -> None:
        self.environments = environments
        self.agent = agent
        starts = [environment.reset(seed=seed) for environment, seed in zip(environments, seeds, strict=False)]
        # Some environments hand back the same array at every step, so observations are copied.
        self.observations = {number: copy.deepcopy(observation) for number, (observation, _) in enumerate(starts)}
        self.rewards = dict.fromkeys(self.observations, 0.0)
        agent.start(seeds, [info for _, info in starts])

    @property
    def running(self) -> bool:
        return bool(self.observations)

    def step(self, actions: Sequence[Any] | None = None) -> dict[int, Outcome]:
        """Take the agent's actions, or else these, in the episodes that are still going on."""
        actions = self.agent.act(self.observations, self.rewards) if actions is None else actions
        outcomes = {}
        for (number, observation), action in zip(self.observations.items(), actions, strict=True):
            following, reward, terminated, truncated, info = self.environments[number].step(copy.deepcopy(action))
            following = copy.deepcopy(following)
            outcome = Outcome(observation, action, float(reward), bool(terminated), bool(truncated), following, info)
            outcomes[number] = outcome
        going_on = [number for number, outcome in outcomes.items() if not (outcome.terminated or outcome.truncated)]
        self.observations = {number: outcomes[number].next_observation for number in going_on}
        self.rewards = {number: outcomes[number].reward for number in going_on}
        return outcomes
