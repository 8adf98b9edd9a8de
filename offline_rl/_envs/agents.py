"""A policy as the agent of a rollout."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from offline_rl._core.random import Random, Stream
from offline_rl._envs.make import NoEnvironment
from offline_rl._envs.rollout import episode_generator
from offline_rl._policy.policy import Perturbation, PolicyModule, arrays_of, as_action


class PolicyAgent:
    """Takes the policy's own actions. Subclasses explore by setting `perturbation`."""

    perturbation: Perturbation | None = None

    def __init__(self, policy: PolicyModule) -> None:
        self.policy = policy

    def start(self, seeds: Sequence[int], infos: Sequence[Mapping[str, Any]]) -> None:
        self.episodes = list(range(len(seeds)))
        self.state = self.policy.initial_state(len(seeds))
        self._stream = Stream(seeds[0], self.policy.device)
        self._steps = 0
        if self.policy.actor.takes_goal:
            if not all("goal" in info for info in infos):
                raise NoEnvironment("The policy needs a goal, and its environment gives no `goal` in a reset's info.")
            self.state = self.policy.with_goal(self.state, stacked(self.policy, [info["goal"] for info in infos]))

    def random(self) -> Random:
        return self._stream.at(self._steps)

    @torch.no_grad()
    def act(self, observations: Mapping[int, Any], rewards: Mapping[int, float]) -> list[Any]:
        policy = self.policy
        if len(observations) < len(self.episodes):
            kept = [self.episodes.index(episode) for episode in observations]
            self.episodes = list(observations)
            self.state = {name: tensor[kept] for name, tensor in self.state.items()}
        reward = torch.tensor(list(rewards.values()), device=policy.device)
        observation = stacked(policy, list(observations.values()))
        actions, self.state = policy.step(observation, reward, self.state, self.random(), self.perturbation)
        self._steps += 1
        arrays = [action.cpu().numpy() for action in actions]
        fields = policy.action_scaler.fields
        return [as_action([array[row, ...] for array in arrays], fields) for row in range(len(observations))]


class NoisyAgent(PolicyAgent):
    """Adds Gaussian noise to a continuous action. A discrete one is random, and legal, with probability `noise`."""

    def __init__(self, policy: PolicyModule, noise: float) -> None:
        super().__init__(policy)
        self.noise = noise
        self.perturbation = self._perturb

    def start(self, seeds: Sequence[int], infos: Sequence[Mapping[str, Any]]) -> None:
        super().start(seeds, infos)
        self._generators = list(map(episode_generator, seeds))

    def _perturb(self, observation: Tensor, ask_actor: Callable[[bool], Tensor]) -> Tensor:
        action = ask_actor(False).clone()
        spaces = self.policy.spaces
        for row, generator in enumerate(self._generators[episode] for episode in self.episodes):
            if not spaces.discrete:
                action[row] += torch.from_numpy(generator.normal(0, self.noise, spaces.action_size)).float()
            elif generator.random() < self.noise:
                legal = (spaces.legal_only(observation[row], torch.ones(spaces.action_size)) > 0).nonzero()[:, 0]
                action[row] = legal[generator.integers(len(legal))]
        return action


def stacked(policy: PolicyModule, observations: Sequence[Any]) -> list[Tensor]:
    """From observations as an environment gives them to what the policy takes."""
    rows = [arrays_of(observation, policy.observation_scaler.fields) for observation in observations]
    return [torch.from_numpy(np.array(arrays)).to(policy.device) for arrays in zip(*rows, strict=True)]


@contextlib.contextmanager
def evaluation_mode(module: nn.Module) -> Iterator[None]:
    """Turns off dropout and the like, which a user's networks may have."""
    training = [part for part in module.modules() if part.training]
    try:
        for part in training:
            part.training = False
        yield
    finally:
        for part in training:
            part.training = True
