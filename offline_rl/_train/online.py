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
from offline_rl._replay.online_buffer import OnlineBuffer, Step
from offline_rl._schema.manifest import Manifest
from offline_rl._settings.schema import DatasetOrEnvSettings, OnlineSettings


def env_steps_before(update: int, settings: OnlineSettings) -> int:
    return settings.warmup_env_steps + math.ceil(update / settings.updates_per_env_step)


def most_env_steps(settings: OnlineSettings, dataset: Manifest) -> int:
    """Whole episodes overshoot what the last update needs."""
    count = settings.group(DatasetOrEnvSettings).environments
    longest = step_limit(dataset.model_copy(update={"eval_environment": None})) or 0
    return env_steps_before(settings.steps, settings) + (count * longest if count > 1 else 0)


def as_step(outcome: Outcome, policy: PolicyModule) -> Step:
    return Step(
        observation=arrays_of(outcome.observation, policy.observation_scaler.fields),
        action=arrays_of(outcome.action, policy.action_scaler.fields),
        reward=float(np.float32(outcome.reward)),
        terminated=outcome.terminated,
        truncated=outcome.truncated,
        next_observation=arrays_of(outcome.next_observation, policy.observation_scaler.fields),
    )


class Explorer(PolicyAgent):
    """Episode i resets with a seed that follows from the run's, so that a resumed run can replay it."""

    def __init__(
        self, settings: OnlineSettings, dataset: Manifest, policy: PolicyModule, buffer: OnlineBuffer, seed: int
    ) -> None:
        super().__init__(policy)
        self.settings = settings
        self.dataset = dataset
        self.buffer = buffer
        self.seed = seed
        self.state = {}
        self.perturbation = self._explore
        self.environment = make_environment(dataset, recording=True)
        self._episodes_at_once = settings.group(DatasetOrEnvSettings).environments
        self._random = GeneratorRandom(torch.Generator().manual_seed(seed), policy.device)
        self._rollout: Rollout | None = None

    def random(self) -> Random:
        return self._random

    def play(self, check_stop: Callable[[], None]) -> list[float]:
        """Take one step, or play a round of whole episodes. Gives the returns of the episodes that ended."""
        with evaluation_mode(self.policy.actor):
            return self._play_episodes(check_stop) if self._episodes_at_once > 1 else self._play_step(check_stop)

    def _play_step(self, check_stop: Callable[[], None]) -> list[float]:
        check_stop()
        if not self._rollout and self.buffer.open_episode:
            self._return_to_episode()
        rollout = self._rollout or self._reset()
        torch.default_generator.manual_seed(self.seed + self.buffer.rows)  # A user's actor may draw from it.
        step = self._checked(rollout.step()[0])
        returns = [] if rollout.running else [step.reward + sum(reward for _, reward in self.buffer.open_episode)]
        self.buffer.add(step)
        self._rollout = rollout if rollout.running else None
        return returns

    def _play_episodes(self, check_stop: Callable[[], None]) -> list[float]:
        """The policy runs once for all of them. A round that is interrupted is played again, with the same result."""
        for generator in (self._random.generator, torch.default_generator):
            generator.manual_seed(self.seed + self.buffer.rows)
        episodes = [list[Step]() for _ in range(self._episodes_at_once)]
        with contextlib.ExitStack() as held:
            # New ones, since some keep state across a reset, which a resumed run would lack.
            environments = [held.enter_context(make_environment(self.dataset, recording=True)) for _ in episodes]
            rollout = Rollout(environments, self, self._reset_seeds())
            while rollout.running:
                check_stop()
                for number, outcome in rollout.step().items():
                    episodes[number].append(self._checked(outcome))
        for step in itertools.chain(*episodes):
            self.buffer.add(step)
        return [sum(step.reward for step in episode) for episode in episodes]

    def _checked(self, outcome: Outcome) -> Step:
        step = as_step(outcome, self.policy)
        if not math.isfinite(outcome.reward) or not all(np.isfinite(array).all() for array in step.next_observation):
            raise OfflineRLError(
                f"The environment gave a value that is not finite at its step {self.buffer.rows:,}. The last "
                "checkpoint is kept. Check the environment, or try lower learning rates."
            )
        return step

    def _reset_seeds(self) -> list[int]:
        return [(self.seed + self.buffer.episodes + number) % 2**31 for number in range(self._episodes_at_once)]

    def _reset(self) -> Rollout:
        return Rollout([self.environment], self, self._reset_seeds())

    def _explore(self, observation: Tensor, ask_actor: Callable[[bool], Tensor]) -> Tensor:
        settings = self.settings
        if self.buffer.rows >= settings.warmup_env_steps or not settings.learns_online:
            if not self.policy.spaces.discrete:
                return ask_actor(True)
            falling = 1 - self.buffer.rows / settings.epsilon_env_steps if settings.epsilon_env_steps else 0
            epsilon = settings.epsilon + max(falling, 0) * (1 - settings.epsilon)
            at_random = self._random.uniform(len(observation)).double() < epsilon
            if not at_random.all():
                chosen = ask_actor(True)
                return torch.where(at_random, self._any_action(observation), chosen) if at_random.any() else chosen
        if self._memory():
            ask_actor(False)  # Its memory must see every step.
        return self._any_action(observation)

    def _any_action(self, observation: Tensor) -> Tensor:
        spaces = self.policy.spaces
        if not spaces.discrete:
            return self._random.uniform(len(observation), spaces.action_size, low=-1, high=1)
        if spaces.mask_start is None:
            return self._random.integers(spaces.action_size, len(observation))
        return spaces.legal_only(observation, self._random.uniform(len(observation), spaces.action_size)).argmax(dim=-1)

    def _memory(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in self.state.items() if name.startswith("actor.")}

    def saved_state(self) -> dict[str, Tensor]:
        memory = self._memory() if self.buffer.open_episode else {}
        return {"acting": self._random.generator.get_state()} | {f"memory.{name}": memory[name] for name in memory}

    def restore(self, tensors: Mapping[str, Tensor], env_steps: int) -> None:
        self._random.generator.set_state(tensors["acting"])
        self.buffer.load(env_steps)
        self.state = {name: tensor.to(self.policy.device) for name, tensor in with_prefix("memory.", tensors).items()}

    def leave_episode(self) -> None:
        """Something else has used the environment, so the next step must first return to where the episode stood."""
        self._rollout = None

    def _return_to_episode(self) -> None:
        """Reset with the episode's seed, and take its actions again."""
        policy = self.policy
        memory = self._memory()
        rollout = self._reset()
        for action, _ in self.buffer.open_episode:
            if rollout.running:
                self.state |= policy.observe(stacked(policy, [rollout.observations[0]]), self.state)[1]
                rollout.step([as_action([part.copy() for part in action], policy.action_scaler.fields)])
        self.state |= memory
        if rollout.running and self._is_last_observation(rollout.observations[0]):
            self._rollout = rollout
            return
        warn(
            "The environment did not repeat the interrupted episode, so that one is cut off. The run will not "
            "match an uninterrupted one bit for bit."
        )
        self.buffer.save()  # A file's last row ends its chain.
        self.buffer.end_episode()

    def _is_last_observation(self, observation: Any) -> bool:
        expected = self.buffer.columns.next_observation(torch.tensor([self.buffer.rows - 1]), frames=1)
        seen = arrays_of(observation, self.policy.observation_scaler.fields)
        return all(np.array_equal(ours, theirs[0].numpy()) for ours, theirs in zip(seen, expected, strict=True))

    def close(self) -> None:
        """The environment is let go of, too: ALE complains of any that is still alive at exit."""
        self.environment.close()
        self._rollout = None
        del self.environment
