"""Model-Bellman inconsistency penalised offline policy optimisation (Sun et al. 2023).

SAC learns from short rollouts in a learned model. A rollout's reward loses what the models disagree on about its value.
"""

from typing import Annotated, Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor

from offline_rl._core.batch import Batch
from offline_rl._core.errors import OfflineRLError
from offline_rl._core.values import NonNegative, Positive, PositiveCount, Whole
from offline_rl._settings.schema import CriticSettings, Layers, OfflineSettings
from offline_rl.algorithms.base import Losses, require_one_kind_of_action
from offline_rl.algorithms.dynamics import Dynamics
from offline_rl.algorithms.generated import TransitionBuffer
from offline_rl.algorithms.sac import SAC, EntropySettings
from offline_rl.algorithms.shared import ContinuousSettings
from offline_rl.nets import Spaces
from offline_rl.nets.distributions import squashed_sample

BATCH_ROWS_PER_ROLLOUT = 5


class MOBILESettings(ContinuousSettings, CriticSettings, EntropySettings, OfflineSettings):
    """The defaults are those of OfflineRL-Kit (yihaosun1124/OfflineRL-Kit)."""

    DEFAULTS: ClassVar = {
        "steps": 3_000_000,
        "actor_learning_rate": 1e-4,
        "cosine_schedule": True,
        "normalize_observations": False,
    }
    SIZES: ClassVar = ("models", "model_width", "model_layers", "model_steps", "generated_size")

    models: Annotated[int, Field(ge=2, le=100), Whole] = 5
    """Models of the dynamics in the ensemble."""
    model_width: Annotated[int, Field(ge=1, le=2**14), Whole] = 200
    """Units in each of their hidden layers."""
    model_layers: Layers = 4
    """Their hidden layers."""
    model_steps: PositiveCount = 200_000
    """Updates that fit them, before the run's own."""
    model_learning_rate: Positive = 1e-3
    """Adam's step size for them, which falls to 0 along a cosine."""
    rollout_length: Annotated[int, Field(ge=1, le=100), Whole] = 1
    """Steps of each rollout in the model. One is under way for every five rows of a batch."""
    generated_size: Annotated[int, Field(ge=1, le=10**8), Whole] = 250_000
    """How many of the newest generated transitions are kept."""
    logged_fraction: Annotated[float, Field(ge=0, le=0.9)] = 0.05
    """Share of each batch that is logged, not generated."""
    inconsistency_weight: NonNegative = 1.5
    """Weight of the penalty on generated rewards; the paper's β."""
    penalty_samples: Annotated[int, Field(ge=1, le=1000), Whole] = 10
    """Next states, from each model, over which the penalty averages Q."""


class MOBILE(SAC):
    settings: MOBILESettings  # type: ignore[assignment]
    reached: Tensor
    """The observation at which each rollout stands."""
    steps_made: Tensor

    def __init__(self, settings: MOBILESettings, spaces: Spaces) -> None:
        super().__init__(settings, spaces)  # type: ignore[arg-type]
        self.model = self.add_phase(
            Dynamics,
            steps=settings.model_steps,
            batch_size=settings.models * settings.batch_size,
            members=settings.models,
            hidden_width=settings.model_width,
            layers=settings.model_layers,
            learning_rate=settings.model_learning_rate,
        )
        self.generated = TransitionBuffer(spaces, settings.generated_size)
        rollouts = max(settings.batch_size // BATCH_ROWS_PER_ROLLOUT, 1)
        self.register_buffer("reached", torch.zeros(rollouts, spaces.observation_size))
        self.register_buffer("steps_made", torch.zeros(rollouts, dtype=torch.int64))
        self.logged_rows = int(settings.logged_fraction * settings.batch_size)

    @classmethod
    def check(cls, settings: Any, spaces: Spaces) -> None:
        require_one_kind_of_action("MOBILE", spaces)
        if spaces.images:
            raise OfflineRLError("MOBILE's model cannot predict images. Train dreamer, cql or iql.")
        if settings.sampler != "uniform":
            raise OfflineRLError("A sampler would choose among logged rows, and MOBILE makes its own. Leave it out.")
        if settings.generated_size < settings.batch_size:
            raise OfflineRLError("generated_size is less than batch_size. Raise it.")

    def losses(self, batch: Batch, noise: Tensor) -> Losses:
        with torch.no_grad():
            self.roll_out(batch["observation"])
            generated = self.generated.sample(len(batch) - self.logged_rows, self.random)
            penalty = self.inconsistency(generated["observation"], generated["action"])
            generated["next", "reward"] = (
                generated["next", "reward"] - self.settings.inconsistency_weight * penalty[:, None]
            )
        mixed = batch.clone(recurse=False)
        for key, values in generated.items(include_nested=True, leaves_only=True):
            mixed[key] = torch.cat([batch[key][: self.logged_rows], values])
        losses, metrics = super().losses(mixed, noise)
        return losses, metrics | {"penalty": penalty.mean()}

    def roll_out(self, logged: Tensor) -> None:
        """Every rollout makes one step. One that has ended begins again from a logged observation."""
        count = len(self.reached)
        observation = torch.where(self.steps_made[:, None] == 0, logged[:count], self.reached)
        action = self.actor.sample(observation, self.random)
        members = self.random.integers(self.settings.models, count)
        rows = torch.arange(count, device=logged.device)
        outcomes = (part[members, rows] for part in self.model.predict(observation, action))
        mean, std, mean_reward, reward_std, termination = outcomes
        following = mean + std * self.random.normal(*mean.shape)
        reward = mean_reward + reward_std * self.random.normal(count)
        ends = self.random.uniform(count) < termination
        self.generated.add(observation, action, reward, following, self.settings.discount * ~ends)
        self.reached.copy_(following)
        self.steps_made.copy_((self.steps_made + 1) % self.settings.rollout_length * ~ends)

    def inconsistency(self, observation: Tensor, action: Tensor) -> Tensor:
        """The standard deviation, across models, of the next state's expected value. [B].

        The models share their random numbers, so that chance does not count as disagreement.
        """
        outcome = self.model.predict(observation, action)
        samples = self.settings.penalty_samples
        following = outcome.observation + outcome.observation_std * self.random.normal(samples, 1, *observation.shape)
        noise = self.random.normal(samples, 1, *action.shape).expand(-1, self.settings.models, -1, -1)
        values = self.state_value(following.flatten(0, 2), noise.flatten(0, 2)).view(following.shape[:3])
        return (values.mean(dim=0) * (1 - outcome.termination)).std(dim=0)

    def state_value(self, observation: Tensor, noise: Tensor) -> Tensor:
        """The lowest target Q of a sampled action. Unlike SAC's, it has no entropy."""
        mean, log_std = self.actor(observation)
        action, _ = squashed_sample(mean, log_std, noise)
        return self.target_critics(observation, action).amin(dim=0)

    def next_value(self, batch: Batch, noise: Tensor) -> Tensor:
        return self.state_value(batch["next", "observation"], noise[0])
