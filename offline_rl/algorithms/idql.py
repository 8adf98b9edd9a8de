"""Implicit diffusion Q-learning (Hansen-Estruch et al. 2023), with a flow in place of the diffusion model.

IQL's critics judge, a flow clones the data, and the policy takes the best of several of the flow's actions.
"""

from typing import Annotated, Any, ClassVar, NamedTuple

import torch
from pydantic import Field
from torch import Tensor

from offline_rl._core.batch import Batch
from offline_rl._core.random import Random
from offline_rl._core.values import Whole
from offline_rl._settings.schema import ActorSettings, CriticSettings, OfflineSettings
from offline_rl.algorithms.base import CriticAlgorithm, Losses, require_one_kind_of_action
from offline_rl.algorithms.iql import expectile_loss
from offline_rl.algorithms.shared import ContinuousSettings
from offline_rl.nets import Actor, Critics, Network, Spaces
from offline_rl.nets.actors import State


class IDQLSettings(ContinuousSettings, CriticSettings, ActorSettings, OfflineSettings):
    """The defaults are those of the authors' code (philippe-eecs/IDQL) for locomotion."""

    DEFAULTS: ClassVar = {
        "steps": 3_000_000,
        "batch_size": 512,
        "actor_layers": 3,
        "actor_layer_norm": True,
        "cosine_schedule": True,
        "reward_scale": "auto",
        "normalize_observations": False,
    }
    ACTING: ClassVar = ("candidates", "flow_steps")

    expectile: Annotated[float, Field(gt=0, lt=1)] = 0.7
    """Expectile of Q that the value network fits; 0.5 is the mean."""
    candidates: Annotated[int, Field(ge=1, le=4096), Whole] = 64
    """Actions that the policy draws at each step, of which it takes the one with the highest Q; 1 clones the data."""
    flow_steps: Annotated[int, Field(ge=1, le=1000), Whole] = 5
    """Euler steps from noise to each of those actions."""


class Noise(NamedTuple):
    flow: Tensor  # [B, A]
    time: Tensor  # [B, 1]


class BestOfN(Actor):
    """It draws its candidates in evaluation too."""

    def __init__(self, flow: Network, critics: Critics, settings: IDQLSettings) -> None:
        super().__init__()
        self.flow = flow
        self.critics = critics
        self.settings = settings

    def proposals(self, observation: Tensor, noise: Tensor) -> Tensor:
        """[B, S], [B, N, A] -> [B, N, A]."""
        steps = self.settings.flow_steps
        features = self.flow.features(observation)[:, None].expand(-1, noise.shape[1], -1)
        actions = noise
        for step in range(steps):
            inputs = torch.cat([features, actions, torch.full_like(noise[..., :1], step / steps)], dim=-1)
            actions = actions + self.flow.body(inputs.flatten(0, 1)).view_as(noise) / steps
        return actions.clamp(-1, 1)

    def step(
        self, observation: Tensor, reward: Tensor, state: State, random: Random, explore: bool
    ) -> tuple[Tensor, State]:
        noise = random.normal(observation.shape[0], self.settings.candidates, self.flow.spaces.action_size)
        actions = self.proposals(observation, noise)
        best = self.critics.score(observation, actions).amin(dim=0).argmax(dim=1)
        return actions.gather(1, best[:, None, None].expand(-1, 1, actions.shape[-1])).squeeze(1), state


class IDQL(CriticAlgorithm):
    settings: IDQLSettings
    critics: Critics
    actor: BestOfN

    def __init__(self, settings: IDQLSettings, spaces: Spaces) -> None:
        super().__init__(settings, spaces)
        self.critics = Critics(spaces, self.critic_architecture, self.critic_count())
        self.target_critics = self.target_of(self.critics)
        self.state_value = Network(spaces, self.critic_architecture, outputs=1)
        flow = Network(spaces, self.actor_architecture, spaces.action_size, extra_inputs=spaces.action_size + 1)
        self.actor = BestOfN(flow, self.critics, settings)

    @classmethod
    def check(cls, settings: Any, spaces: Spaces) -> None:
        require_one_kind_of_action("A flow", spaces)

    def draw_noise(self, batch: Batch, random: Random) -> Noise:
        return Noise(random.normal(*batch["action"].shape), random.uniform(batch.shape[0], 1))

    def next_value(self, batch: Batch, noise: Noise) -> Tensor:
        return self.state_value(batch["next", "observation"]).view(-1)

    def losses(self, batch: Batch, noise: Noise) -> Losses:
        observation = batch["observation"]
        logged = batch["action"]
        losses, metrics = self.td_losses(batch, noise)

        with torch.no_grad():
            target_q = self.target_critics(observation, logged).amin(dim=0)
        value = self.state_value(observation).view(-1)
        losses["value_loss"] = expectile_loss(target_q - value, self.settings.expectile).mean()

        velocity = self.actor.flow(observation, noise.flow.lerp(logged, noise.time), noise.time).squeeze(0)
        losses["flow_loss"] = (velocity - (logged - noise.flow)).square().mean()
        return losses, metrics | {"value": value.detach().mean()}
