"""Actors: networks that choose actions, in the units that algorithms train in."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from offline_rl._core.random import Random
from offline_rl.nets.distributions import gaussian_log_density, squashed_log_density
from offline_rl.nets.network import Architecture, Network
from offline_rl.nets.spaces import Spaces

State = dict[str, Tensor]
GOAL = "goal"
# The last layer starts small, so that first actions are near the middle of their range.
LAST_GAIN = 0.01


class Actor(nn.Module):
    """What a policy needs of a network. Define `act`, or with memory `initial_state` and `step`."""

    takes_goal: bool = False
    """Whether its memory has an entry `goal`, which is set to the flat observation to reach when an episode begins."""

    def act(self, observation: Tensor) -> Tensor:
        """The action that is taken in evaluation. [B, S] -> [B, A], or [B] if discrete."""
        raise NotImplementedError(f"{type(self).__name__} defines neither act nor step")

    def sample(self, observation: Tensor, random: Random) -> Tensor:
        """The action that is taken when exploring."""
        return self.act(observation)

    def initial_state(self, count: int) -> State:
        """The memory of `count` episodes that have not begun. Each tensor is [count, ...]."""
        return {}

    def step(
        self, observation: Tensor, reward: Tensor, state: State, random: Random, explore: bool
    ) -> tuple[Tensor, State]:
        """An action for each episode, and the new memory. `reward` [B] is the last step's, raw, and 0 at the start."""
        action = self.sample(observation, random) if explore else self.act(observation)
        return action, state

    def remember_action(self, state: State, action: Tensor) -> State:
        """The memory after `step`, given the action that was really taken. Exploring may have chosen another."""
        return state

    def for_export(self) -> "tuple[Actor, str] | None":
        """For an actor that cannot be traced: what `--network-only` exports, and a sentence on what that lacks."""
        return None

    @property
    def is_plain(self) -> bool:
        """Whether its action follows from the observation alone."""
        return type(self).step is Actor.step


class _NetworkActor(Network, Actor):
    OUTPUTS_PER_ACTION = 1

    def __init__(self, spaces: Spaces, architecture: Architecture) -> None:
        super().__init__(spaces, architecture, self.OUTPUTS_PER_ACTION * spaces.action_size, last_gain=LAST_GAIN)

    def act(self, observation: Tensor) -> Tensor:
        return self.outputs(observation).squeeze(0).tanh()


class DeterministicActor(_NetworkActor):
    """One action for each state, through a tanh. It explores by adding Gaussian noise."""

    def __init__(self, spaces: Spaces, architecture: Architecture, exploration_noise: float = 0) -> None:
        super().__init__(spaces, architecture)
        self.exploration_noise = exploration_noise

    def forward(self, observation: Tensor) -> Tensor:
        return self.act(observation)

    def sample(self, observation: Tensor, random: Random) -> Tensor:
        action = self.act(observation)
        return action + self.exploration_noise * random.normal(*action.shape)


class SquashedGaussianActor(_NetworkActor):
    """The tanh of a Gaussian whose mean and standard deviation both depend on the state, as in SAC."""

    OUTPUTS_PER_ACTION = 2

    def forward(self, observation: Tensor) -> tuple[Tensor, Tensor]:
        """[B, S] -> the mean and the log standard deviation before the tanh, each [B, A]."""
        mean, log_std = self.outputs(observation).squeeze(0).chunk(2, dim=-1)
        return mean, (log_std - 1).clamp(-20, 2)

    def act(self, observation: Tensor) -> Tensor:
        return self.outputs(observation)[0, ..., : self.spaces.action_size].tanh()

    def sample(self, observation: Tensor, random: Random) -> Tensor:
        mean, log_std = self(observation)
        return (mean + log_std.exp() * random.normal(*mean.shape)).tanh()

    def log_prob(self, observation: Tensor, action: Tensor) -> Tensor:
        """[B, S], [B, A] -> [B]."""
        mean, log_std = self(observation)
        return squashed_log_density(mean, log_std, action)


class GaussianActor(_NetworkActor):
    """A Gaussian around a tanh mean, with one learned standard deviation for each action dimension, as in IQL."""

    def __init__(self, spaces: Spaces, architecture: Architecture) -> None:
        super().__init__(spaces, architecture)
        self.log_std = nn.Parameter(torch.zeros(spaces.action_size))

    def forward(self, observation: Tensor, dropout: Sequence[Tensor] = ()) -> tuple[Tensor, Tensor]:
        """[B, S] -> the mean [B, A] and the log standard deviation [A]."""
        return self.outputs(observation, dropout=dropout).squeeze(0).tanh(), self.log_std.clamp(-5, 2)

    def sample(self, observation: Tensor, random: Random) -> Tensor:
        mean, log_std = self(observation)
        return mean + log_std.exp() * random.normal(*mean.shape)

    def log_prob(self, observation: Tensor, action: Tensor, dropout: Sequence[Tensor] = ()) -> Tensor:
        """[B, S], [B, A] -> [B]."""
        mean, log_std = self(observation, dropout)
        return gaussian_log_density(mean, log_std, action)


class CategoricalActor(_NetworkActor):
    """A probability for each choice of a discrete action. Illegal choices get none."""

    def forward(self, observation: Tensor, dropout: Sequence[Tensor] = ()) -> Tensor:
        """[B, S] -> the log probability of each choice, [B, N]."""
        logits = self.outputs(observation, dropout=dropout).squeeze(0)
        return self.spaces.legal_only(observation, logits).log_softmax(dim=-1)

    def act(self, observation: Tensor) -> Tensor:
        return self.spaces.legal_only(observation, self.outputs(observation).squeeze(0)).argmax(dim=-1)

    def sample(self, observation: Tensor, random: Random) -> Tensor:
        return random.categorical(self(observation).exp())

    def log_prob(self, observation: Tensor, action: Tensor, dropout: Sequence[Tensor] = ()) -> Tensor:
        """[B, S], [B] -> [B]."""
        return chosen(self(observation, dropout), action)


def chosen(values: Tensor, action: Tensor) -> Tensor:
    """The value of each row's discrete action. values [..., B, N], action [..., B] -> [..., B]."""
    return values.gather(-1, action.expand(values.shape[:-1])[..., None]).squeeze(-1)
