"""Flow Q-learning (Park, Li and Levine 2025): a flow clones the data, and a one-step policy stays near it."""

from typing import Annotated, ClassVar, Literal, NamedTuple

import torch
from pydantic import Field
from torch import Tensor, nn

from offline_rl._core.batch import Batch, BatchSpec
from offline_rl._core.errors import OfflineRLError
from offline_rl._core.random import Random
from offline_rl._core.values import AnyCase, NonNegative, Whole
from offline_rl._settings.schema import ActorSettings, CriticSettings, OfflineSettings
from offline_rl.algorithms.base import CriticAlgorithm, Losses
from offline_rl.algorithms.shared import (
    ChunkSettings,
    ContinuousSettings,
    check_chunks,
    chunk_error,
    chunk_spaces,
    chunked,
)
from offline_rl.nets import Actor, Architecture, Critics, Network, Spaces, frozen
from offline_rl.nets.actors import State


class FQLSettings(ContinuousSettings, ChunkSettings, CriticSettings, ActorSettings, OfflineSettings):
    """The defaults are those of the authors' code (seohongpark/fql)."""

    DEFAULTS: ClassVar = {
        "hidden_width": 512,
        "actor_layers": 4,
        "critic_layers": 4,
        "activation": "gelu",
        "critic_layer_norm": True,
        "normalize_observations": False,
    }

    distillation_weight: NonNegative = 10
    """Weight of the policy's squared distance to the flow's action, against Q; the paper's alpha."""
    normalize_q: bool = False
    """Divide Q by its mean size in the policy's loss, which frees `distillation_weight` of Q's units."""
    flow_steps: Annotated[int, Field(ge=1, le=1000), Whole] = 10
    """Euler steps from noise to the flow's action."""
    backup: Annotated[Literal["mean", "min"], AnyCase] = "mean"
    """Whether the TD target takes the `mean` or the `min` of the critics."""


class Noise(NamedTuple):
    backup: Tensor
    flow: Tensor
    policy: Tensor
    time: Tensor  # [B, 1]


class OneStepActor(Network, Actor):
    """From an observation and normal noise to an action. It draws that noise in evaluation too."""

    def __init__(self, spaces: Spaces, architecture: Architecture) -> None:
        super().__init__(spaces, architecture, spaces.action_size, extra_inputs=spaces.action_size)

    def forward(self, observation: Tensor, noise: Tensor) -> Tensor:
        """The action before it is clipped."""
        return self.outputs(observation, noise).squeeze(0)

    def step(
        self, observation: Tensor, reward: Tensor, state: State, random: Random, explore: bool
    ) -> tuple[Tensor, State]:
        return self(observation, random.normal(observation.shape[0], self.spaces.action_size)).clamp(-1, 1), state


class FQL(CriticAlgorithm):
    settings: FQLSettings

    def __init__(self, settings: FQLSettings, spaces: Spaces) -> None:
        super().__init__(settings, spaces)
        self.needs = BatchSpec(chunk=settings.action_chunk)
        wide = chunk_spaces(spaces, settings.action_chunk)
        self.one_step = OneStepActor(wide, self.actor_architecture)
        self.actor = chunked(self.one_step, spaces, settings.action_chunk)
        self.flow = Network(wide, self.actor_architecture, wide.action_size, extra_inputs=wide.action_size + 1)
        self.critics = Critics(wide, self.critic_architecture, self.critic_count())
        self.target_critics = self.target_of(self.critics)

    @classmethod
    def check(cls, settings: FQLSettings, spaces: Spaces) -> None:
        check_chunks(settings, spaces)
        if settings.action_chunk > 1 and settings.n_step > 1:
            raise OfflineRLError("With action chunks, a TD target already spans the chunk. Set n_step=1.")

    def actor_parameters(self) -> list[nn.Parameter]:
        return [*self.one_step.parameters(), *self.flow.parameters()]

    def draw_noise(self, batch: Batch, random: Random) -> Noise:
        backup, flow, policy = random.normal(3, *batch["action"].shape)
        return Noise(backup, flow, policy, random.uniform(batch.shape[0], 1))

    def next_value(self, batch: Batch, noise: Noise) -> Tensor:
        following = batch["next", "observation"]
        q = self.target_critics(following, self.one_step(following, noise.backup).clamp(-1, 1))
        return q.mean(dim=0) if self.settings.backup == "mean" else q.amin(dim=0)

    def td_loss(self, error: Tensor) -> Tensor:
        """The authors average over the critics, where we sum."""
        return error.square() / self.critics.members

    @torch.no_grad()
    def flow_action(self, observation: Tensor, noise: Tensor) -> Tensor:
        steps = self.settings.flow_steps
        features = self.flow.features(observation)
        action = noise
        for step in range(steps):
            inputs = torch.cat([features, action, torch.full_like(noise[:, :1], step / steps)], dim=-1)
            action = action.add(self.flow.body(inputs)[0], alpha=1 / steps)
        return action.clamp(-1, 1)

    def losses(self, batch: Batch, noise: Noise) -> Losses:
        observation = batch["observation"]
        logged = batch["action"]
        losses, metrics = self.td_losses(batch, noise)

        velocity = self.flow(observation, noise.flow.lerp(logged, noise.time), noise.time).squeeze(0)
        losses["flow_loss"] = chunk_error(velocity, logged - noise.flow, batch)

        action = self.one_step(observation, noise.policy)
        distance = (action - self.flow_action(observation, noise.policy)).square().mean()
        with frozen(self.critics):
            q = self.critics(observation, action.clamp(-1, 1)).mean(dim=0)
        scale = q.detach().abs().mean().clamp(min=1e-8) if self.settings.normalize_q else 1
        losses["actor_loss"] = self.settings.distillation_weight * distance - q.mean() / scale
        return losses, metrics | {"distance": distance.detach()}

    def predicted_value(self, observation: Tensor, action: Tensor) -> Tensor:
        if self.settings.action_chunk > 1:  # One action says too little, so it is the value of a typical chunk.
            noise = observation.new_zeros(len(observation), self.one_step.spaces.action_size)
            action = self.one_step(observation, noise).clamp(-1, 1)
        return self.critics(observation, action).mean(dim=0)
