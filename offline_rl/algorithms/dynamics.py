"""A phase that fits an ensemble of Gaussian models of the next observation, the reward and termination."""

from typing import Annotated, ClassVar, NamedTuple

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from offline_rl._core.batch import Batch
from offline_rl._core.random import Random
from offline_rl._core.values import Whole
from offline_rl._settings.schema import Layers
from offline_rl.algorithms.base import Losses
from offline_rl.algorithms.phases import Phase, PhaseSettings
from offline_rl.algorithms.shared import UndiscountedSettings
from offline_rl.nets import Spaces
from offline_rl.nets.dynamics import DynamicsEnsemble

LEAST_STD = 1e-6


class DynamicsSettings(UndiscountedSettings, PhaseSettings):
    DEFAULTS: ClassVar = {"steps": 200_000, "hidden_width": 200, "batch_size": 1280, "cosine_schedule": True}

    members: Annotated[int, Field(ge=1, le=100), Whole] = 5
    """Models in the ensemble. Each gets its own share of a batch."""
    layers: Layers = 4
    """Hidden layers in each."""


class Outcome(NamedTuple):
    """What K models say of B steps."""

    observation: Tensor  # [K, B, S], the mean
    observation_std: Tensor  # [K, B, S]
    reward: Tensor  # [K, B], the mean
    reward_std: Tensor  # [K, B]
    termination: Tensor  # [K, B], its probability


class Standardiser(nn.Module):
    """The mean and standard deviation of all the batches that it has seen."""

    mean: Tensor
    variance: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("variance", torch.ones(size))

    @property
    def std(self) -> Tensor:
        return self.variance.sqrt().clamp(min=LEAST_STD)

    def observe(self, values: Tensor, batches_before: Tensor) -> None:
        share = (1 / (batches_before + 1)).to(values.dtype)
        self.mean.add_(share * (values.mean(dim=0) - self.mean))
        self.variance.add_(share * ((values - self.mean).square().mean(dim=0) - self.variance))

    def forward(self, values: Tensor) -> Tensor:
        return (values - self.mean) / self.std


class Dynamics(Phase):
    settings: DynamicsSettings

    def __init__(self, settings: DynamicsSettings, spaces: Spaces) -> None:
        super().__init__(settings, spaces)
        inputs = spaces.vector_size + spaces.action_size
        numbers = spaces.vector_size + 1
        self.inputs = Standardiser(inputs)
        self.targets = Standardiser(numbers)
        self.ensemble = DynamicsEnsemble(inputs, numbers, 1, settings.hidden_width, settings.layers, settings.members)

    def losses(self, batch: Batch, noise: Random) -> Losses:
        following = batch["next"]
        inputs = torch.cat([batch["observation"], batch["action"]], dim=-1)
        targets = torch.cat([following["observation"] - batch["observation"], following["reward"]], dim=-1)
        self.inputs.observe(inputs, self.updates)
        self.targets.observe(targets, self.updates)

        prediction = self.ensemble(self._shared_out(self.inputs(inputs)))
        standard_targets = self._shared_out(self.targets(targets))
        terminated = self._shared_out(following["terminated"]).to(prediction.logits.dtype)
        losses = {
            "model_loss": prediction.gaussian_loss(standard_targets).mean(),
            "termination_loss": binary_cross_entropy_with_logits(prediction.logits, terminated),
        }
        return losses, {"model_error": (prediction.mean.detach() - standard_targets).square().mean()}

    def _shared_out(self, rows: Tensor) -> Tensor:
        """[B, N] -> [K, B / K, N]."""
        members = self.settings.members
        return rows[: len(rows) // members * members].unflatten(0, (members, -1))

    def predict(self, observation: Tensor, action: Tensor) -> Outcome:
        """[B, S], [B, A], in a batch's units."""
        prediction = self.ensemble(self.inputs(torch.cat([observation, action], dim=-1)))
        mean = self.targets.mean + self.targets.std * prediction.mean
        std = self.targets.std * prediction.log_std.exp()
        termination = prediction.logits[..., 0].sigmoid()
        return Outcome(observation + mean[..., :-1], std[..., :-1], mean[..., -1], std[..., -1], termination)
