"""Acting in the environment while learning."""

import math

import numpy as np
import torch

from offline_rl._config.errors import OfflineRLError
from offline_rl._config.manifest import Manifest
from offline_rl._config.messages import warn
from offline_rl._config.settings import CriticSettings, ScratchSettings, TD3Settings
from offline_rl._data.environment import make_environment
from offline_rl._policy import History, PolicyModule
from offline_rl._replay.experience import Experience, Step
from offline_rl._training.evaluation import as_action


def env_steps_before(update: int, settings: CriticSettings) -> int:
    return settings.warmup_env_steps + math.ceil(update / settings.updates_per_env_step)


class Explorer:
    """Episode i resets with a seed that follows from the run's, so that a resumed run can replay it."""

    def __init__(
        self, settings: CriticSettings, dataset: Manifest, policy: PolicyModule, experience: Experience, seed: int
    ) -> None:
        self.settings, self.policy, self.experience, self.seed = settings, policy, experience, seed
        self.environment = make_environment(dataset, recording=True)
        self.generator = torch.Generator().manual_seed(seed)
        self._history: History | None = None

    def step(self) -> float | None:
        """Take one step. Returns the episode's return if that ended it."""
        history = self._history or self._reset()
        before, action = history.newest, self._choose(history)
        observation, reward, terminated, truncated, _ = self.environment.step(as_action(action))
        history.add(self.policy.arrays_of(observation))
        if not math.isfinite(reward) or not all(np.isfinite(array).all() for array in history.newest):
            raise OfflineRLError(
                f"The environment gave a value that is not finite at its step {self.experience.rows:,}. The last "
                "checkpoint is kept. Check the environment, or try lower learning rates."
            )
        first = self.experience.open_rows.start
        self.experience.add(Step(before, action, float(reward), terminated, truncated, history.newest))
        if not (terminated or truncated):
            return None
        self._history = None
        return float(self.experience.columns.reward[first : self.experience.rows].sum())

    def _reset(self) -> History:
        first, _ = self.environment.reset(seed=(self.seed + self.experience.episodes) % 2**31)
        self._history = self.policy.new_history(first)
        return self._history

    @torch.no_grad()
    def _choose(self, history: History) -> np.ndarray:
        settings, policy, shapes = self.settings, self.policy, self.policy.actor.shapes
        at_random = isinstance(settings, ScratchSettings) and self.experience.rows < settings.warmup_env_steps
        if shapes.discrete and not at_random:
            falling = 1 - self.experience.rows / settings.epsilon_env_steps if settings.epsilon_env_steps else 0
            epsilon = settings.epsilon + max(falling, 0) * (1 - settings.epsilon)
            at_random = float(torch.rand((), generator=self.generator)) < epsilon
        if at_random and shapes.discrete:
            action = torch.randint(shapes.actions, (1,), generator=self.generator)
        elif at_random:
            action = 2 * torch.rand(1, shapes.actions, generator=self.generator) - 1
        else:
            action = policy.actor.sample(policy.observation_scaler(policy.stack([history])), self.generator).cpu()
            if isinstance(settings, TD3Settings):
                action += settings.exploration_noise * torch.randn(action.shape, generator=self.generator)
        return policy.action_scaler.from_unit(action.to(policy.action_scaler.low.device)).cpu().numpy()[0, ...]

    def catch_up(self) -> None:
        """Bring the environment to where the run stopped, by taking the episode's actions again."""
        rows, columns = self.experience.open_rows, self.experience.columns
        if rows.start == rows.stop:
            return
        history, ended = self._reset(), False
        for row in range(rows.start, rows.stop):
            observation, _, *flags, _ = self.environment.step(as_action(columns.action.numpy()[row, ...].copy()))
            history.add(self.policy.arrays_of(observation))
            if ended := any(flags):
                break
        expected = columns.next_observation(torch.tensor([rows.stop - 1]), frames=1)
        if ended or not all(np.array_equal(a, b[0].numpy()) for a, b in zip(history.newest, expected, strict=True)):
            warn(
                "The environment did not repeat the interrupted episode, so that one is cut off. The run will not "
                "match an uninterrupted one bit for bit."
            )
            self.experience.end_episode()
            self._history = None
