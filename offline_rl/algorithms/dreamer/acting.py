"""Dreamer's policy: it follows the model's state through an episode, and acts on that."""

import math

import torch
from torch import Tensor

from offline_rl._core.random import Random
from offline_rl.algorithms.dreamer.dynamics import Dynamics, features_of
from offline_rl.algorithms.dreamer.layers import mlp
from offline_rl.algorithms.dreamer.observations import Encoder
from offline_rl.algorithms.dreamer.settings import DreamerSettings
from offline_rl.algorithms.two_hot import widened
from offline_rl.nets import Actor, Spaces
from offline_rl.nets.actors import LAST_GAIN, State, chosen
from offline_rl.nets.gaussians import gaussian_log_density

LEAST_STD = 0.1


class DreamerActor(Actor):
    def __init__(self, settings: DreamerSettings, spaces: Spaces) -> None:
        super().__init__()
        self.spaces, self.encoder = spaces, Encoder(settings, spaces)
        self.dynamics = Dynamics(settings, self.encoder.size, spaces.action_size)
        self.feature_size = self.dynamics.latent_size + self.dynamics.recurrent_size
        shape = settings.hidden_width, settings.hidden_layers, settings.activation
        self.policy = mlp(self.feature_size, *shape, spaces.action_size * (1 if spaces.discrete else 2), LAST_GAIN)

    def coded(self, action: Tensor) -> Tensor:
        """An action as the model takes it: one-hot, or within its bounds."""
        if not self.spaces.discrete:
            return action.clamp(-1, 1)
        choices = torch.arange(self.spaces.action_size, device=action.device)
        return (action[..., None] == choices).to(self.dynamics.of_recurrent.dtype)

    def action_noise(self, random: Random, *shape: int) -> Tensor:
        return random.uniform(*shape, 1) if self.spaces.discrete else random.normal(*shape, self.spaces.action_size)

    def drawn(self, outputs: Tensor, noise: Tensor) -> Tensor:
        if self.spaces.discrete:
            return (widened(outputs).softmax(dim=-1)[..., :-1].cumsum(dim=-1) < noise).sum(dim=-1)
        mean, std = _gaussian(outputs)
        return mean.addcmul(std, noise)

    def log_prob_and_entropy(self, features: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        outputs = widened(self.policy(features))
        if self.spaces.discrete:
            logs = outputs.log_softmax(dim=-1)
            return chosen(logs, action), -(logs.exp() * logs).sum(dim=-1)
        mean, std = _gaussian(outputs)
        log_std = std.log()
        return gaussian_log_density(mean, log_std, action), (log_std + 0.5 * math.log(2 * math.pi * math.e)).sum(dim=-1)

    def initial_state(self, count: int) -> State:
        dynamics = self.dynamics
        sizes = {
            "recurrent": dynamics.recurrent_size,
            "latent": dynamics.latent_size,
            "action": self.spaces.action_size,
        }
        return {name: torch.zeros(count, size) for name, size in sizes.items()}

    def filtered(self, observation: Tensor, state: State, random: Random) -> State:
        """The state once it has seen this observation."""
        uniforms, keep = (
            random.uniform(observation.shape[0], 1, self.dynamics.variables),
            torch.ones_like(observation[:, :1]),
        )
        steps = (one[None] for one in (self.encoder(observation), state["action"], keep, uniforms))
        recurrent, latent, _ = self.dynamics.observe((state["recurrent"], state["latent"]), *steps)
        return {"recurrent": recurrent[0], "latent": latent[0]}

    def step(
        self, observation: Tensor, reward: Tensor, state: State, random: Random, explore: bool
    ) -> tuple[Tensor, State]:
        """The latent is drawn in evaluation too, since the networks have only ever seen draws."""
        state = self.filtered(observation, state, random)
        outputs = self.policy(features_of(**state))
        if self.spaces.discrete:
            outputs = self.spaces.legal_only(observation, outputs)
        if explore:
            action = self.drawn(outputs, self.action_noise(random, len(outputs)))
        else:
            action = outputs.argmax(dim=-1) if self.spaces.discrete else _gaussian(outputs)[0]
        return action, self.remember_action(state, action)

    def remember_action(self, state: State, action: Tensor) -> State:
        return state | {"action": self.coded(action)}


def _gaussian(outputs: Tensor) -> tuple[Tensor, Tensor]:
    mean, spread = widened(outputs).chunk(2, dim=-1)
    return mean.tanh(), (spread + 2).sigmoid() * (1 - LEAST_STD) + LEAST_STD
