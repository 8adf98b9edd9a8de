"""Acting in the environment while learning."""

import contextlib
import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from offline_rl._core.console import warn
from offline_rl._core.errors import OfflineRLError
from offline_rl._core.random import GeneratorRandom, Random
from offline_rl._core.tensor_files import with_prefix
from offline_rl._envs.agents import PolicyAgent, evaluation_mode, stacked
from offline_rl._envs.make import make_environment, step_limit
from offline_rl._envs.rollout import Outcome, Rollout
from offline_rl._policy.policy import PolicyModule, arrays_of, as_action
from offline_rl._replay.experience import Experience
from offline_rl._replay.experience_files import Step
from offline_rl._schema.manifest import Manifest
from offline_rl._settings.schema import DatasetOrEnvSettings, OnlineSettings


def env_steps_before(update: int, settings: OnlineSettings) -> int:
    return settings.warmup_env_steps + math.ceil(update / settings.updates_per_env_step)


def _episodes_at_once(settings: OnlineSettings) -> int:
    return settings.environments if isinstance(settings, DatasetOrEnvSettings) else 1


def most_env_steps(settings: OnlineSettings, dataset: Manifest) -> int:
    """Whole episodes overshoot what the last update needs."""
    count = _episodes_at_once(settings)
    longest = step_limit(dataset.model_copy(update={"eval_environment": None})) or 0
    return env_steps_before(settings.steps, settings) + (count * longest if count > 1 else 0)


def explorer_for(settings: OnlineSettings) -> "type[Explorer]":
    return EpisodeExplorer if _episodes_at_once(settings) > 1 else Explorer


def as_step(outcome: Outcome, policy: PolicyModule) -> Step:
    seen, taken = policy.observation_scaler.fields, policy.action_scaler.fields
    before, after = (arrays_of(one, seen) for one in (outcome.observation, outcome.next_observation))
    reward = float(np.float32(outcome.reward))
    return Step(before, arrays_of(outcome.action, taken), reward, outcome.terminated, outcome.truncated, after)


class Explorer(PolicyAgent):
    """Episode i resets with a seed that follows from the run's, so that a resumed run can replay it."""

    def __init__(
        self, settings: OnlineSettings, dataset: Manifest, policy: PolicyModule, experience: Experience, seed: int
    ) -> None:
        super().__init__(policy)
        self.settings, self.dataset, self.experience, self.seed = settings, dataset, experience, seed
        self.environment = make_environment(dataset, recording=True)
        self._random = GeneratorRandom(torch.Generator().manual_seed(seed), policy.device)
        self._rollout: Rollout | None = None
        self.perturbation = self._explore

    def random(self) -> Random:
        return self._random

    def step(self, on_step: Callable[[], None]) -> list[float]:
        """Take one step. Returns the episode's return if that ended it."""
        on_step()
        rollout = self._rollout or self._reset()
        torch.default_generator.manual_seed(self.seed + self.experience.rows)  # A user's actor may draw from it.
        with evaluation_mode(self.policy.actor):
            step = self._checked(rollout.step()[0])
        earlier = (reward for _, reward in self.experience.open_episode)
        returns = [] if rollout.running else [step.reward + sum(earlier)]
        self.experience.add(step)
        self._rollout = rollout if rollout.running else None
        return returns

    def _checked(self, outcome: Outcome) -> Step:
        step = as_step(outcome, self.policy)
        if not math.isfinite(outcome.reward) or not all(np.isfinite(array).all() for array in step.next_observation):
            raise OfflineRLError(
                f"The environment gave a value that is not finite at its step {self.experience.rows:,}. The last "
                "checkpoint is kept. Check the environment, or try lower learning rates."
            )
        return step

    def _reset(self) -> Rollout:
        self._rollout = Rollout([self.environment], self, [(self.seed + self.experience.episodes) % 2**31])
        return self._rollout

    def _explore(self, observation: Tensor, ask_actor: Callable[[bool], Tensor]) -> Tensor:
        settings, spaces, random, steps = self.settings, self.policy.spaces, self._random, self.experience.rows
        if not (settings.from_scratch and steps < settings.warmup_env_steps):
            if not spaces.discrete:
                return ask_actor(True)
            falling = 1 - steps / settings.epsilon_env_steps if settings.epsilon_env_steps else 0
            epsilon = settings.epsilon + max(falling, 0) * (1 - settings.epsilon)
            if not (at_random := random.uniform(len(observation)).double() < epsilon).all():
                chosen = ask_actor(True)
                return torch.where(at_random, self._any_action(observation), chosen) if at_random.any() else chosen
        if any(name.startswith("actor.") for name in self.state):
            ask_actor(False)  # Its memory must see every step.
        return self._any_action(observation)

    def _any_action(self, observation: Tensor) -> Tensor:
        spaces, random, count = self.policy.spaces, self._random, len(observation)
        if not spaces.discrete:
            return random.uniform(count, spaces.action_size, low=-1, high=1)
        if spaces.mask_start is None:
            return random.integers(spaces.action_size, count)
        return spaces.legal_only(observation, random.uniform(count, spaces.action_size)).argmax(dim=-1)

    def close(self) -> None:
        """The environment is let go of, too: ALE complains of any that is still alive at exit."""
        self.environment.close()
        self._rollout = None
        del self.environment

    def saved_state(self) -> dict[str, Tensor]:
        memory = {name: one for name, one in self.state.items() if name.startswith("actor.")} if self._rollout else {}
        return {"acting": self._random.generator.get_state()} | {f"memory.{name}": one for name, one in memory.items()}

    def restore(self, tensors: Mapping[str, Tensor], env_steps: int) -> None:
        """Bring the environment to where the run stopped, by taking the episode's actions again."""
        self._random.generator.set_state(tensors["acting"])
        self.experience.load(env_steps)
        if not self.experience.open_episode:
            return
        rollout, policy = self._reset(), self.policy
        for action, _ in self.experience.open_episode:
            if rollout.running:
                self.state |= policy.observe(stacked(policy, [rollout.observations[0]]), self.state)[1]
                rollout.step([as_action([part.copy() for part in action], policy.action_scaler.fields)])
        self.state |= {name: one.to(policy.device) for name, one in with_prefix("memory.", tensors).items()}
        if not (rollout.running and self._arrived(rollout.observations[0])):
            warn(
                "The environment did not repeat the interrupted episode, so that one is cut off. The run will not "
                "match an uninterrupted one bit for bit."
            )
            self.experience.end_episode()
            self._rollout = None

    def _arrived(self, observation: Any) -> bool:
        expected = self.experience.columns.next_observation(torch.tensor([self.experience.rows - 1]), frames=1)
        found = arrays_of(observation, self.policy.observation_scaler.fields)
        return all(np.array_equal(ours, theirs[0].numpy()) for ours, theirs in zip(found, expected, strict=True))


class EpisodeExplorer(Explorer):
    """Plays several whole episodes together, so that the policy runs once for all. They are stored one after another.

    A round follows from the weights and the count of steps alone, so one that is interrupted is played again.
    """

    def step(self, on_step: Callable[[], None]) -> list[float]:
        experience, count = self.experience, _episodes_at_once(self.settings)
        for generator in (self._random.generator, torch.default_generator):
            generator.manual_seed(self.seed + experience.rows)
        episodes = [list[Step]() for _ in range(count)]
        with contextlib.ExitStack() as held, evaluation_mode(self.policy.actor):
            # New ones, since some keep state across a reset, which a resumed run would lack.
            environments = [held.enter_context(make_environment(self.dataset, recording=True)) for _ in episodes]
            rollout = Rollout(environments, self, [(self.seed + experience.episodes + n) % 2**31 for n in range(count)])
            while rollout.running:
                on_step()
                for number, outcome in rollout.step().items():
                    episodes[number].append(self._checked(outcome))
        for step in itertools.chain(*episodes):
            experience.add(step)
        return [sum(step.reward for step in episode) for episode in episodes]
