"""Networks. Several of one shape are a single module with a leading dimension."""

import itertools
import math
from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor, nn

Initialisation = Literal["uniform", "orthogonal"]


class StackedMLP(nn.Module):
    """K independent ReLU networks that run as one batched multiply a layer."""

    def __init__(self, members: int, inputs: int, width: int, layers: int, outputs: int) -> None:
        super().__init__()
        self.members = members
        shapes = list(itertools.pairwise([inputs, *[width] * layers, outputs]))
        # A plain list too, because indexing a ParameterList costs more than a small layer.
        self.layers = [
            (nn.Parameter(torch.zeros(members, rows, columns)), nn.Parameter(torch.zeros(members, 1, columns)))
            for rows, columns in shapes
        ]
        for index, (weight, bias) in enumerate(self.layers):
            self.register_parameter(f"weight{index}", weight)
            self.register_parameter(f"bias{index}", bias)

    @torch.no_grad()
    def initialise(self, generator: torch.Generator, hidden: Initialisation, last_gain: float) -> None:
        """Hidden layers as `nn.Linear` starts them, or orthogonal with gain sqrt 2; the last layer orthogonal."""
        for weight, bias in self.layers[:-1]:
            if hidden == "uniform":
                bound = weight.shape[1] ** -0.5
                weight.uniform_(-bound, bound, generator=generator)
                bias.uniform_(-bound, bound, generator=generator)
            else:
                for member in weight:
                    nn.init.orthogonal_(member, math.sqrt(2), generator=generator)
        for member in self.layers[-1][0]:
            nn.init.orthogonal_(member, last_gain, generator=generator)

    def forward(self, inputs: Tensor, *, frozen: bool = False, dropout: Sequence[Tensor] = ()) -> Tensor:
        """inputs [B, I], shared, or [K, B, I] -> [K, B, O].

        `frozen` lets gradients reach the inputs but not the weights. `dropout` has a factor for each hidden layer.
        """
        layers = [(weight.detach(), bias.detach()) for weight, bias in self.layers] if frozen else self.layers
        hidden = inputs.expand(self.members, -1, -1)
        for index, (weight, bias) in enumerate(layers[:-1]):
            hidden = torch.baddbmm(bias, hidden, weight).relu_()
            if dropout:
                hidden = hidden * dropout[index]
        weight, bias = layers[-1]
        return torch.baddbmm(bias, hidden, weight)


class Critics(nn.Module):
    """K action-value networks."""

    def __init__(self, observation_size: int, action_size: int, width: int, layers: int, members: int = 2) -> None:
        super().__init__()
        self.mlp = StackedMLP(members, observation_size + action_size, width, layers, 1)

    def forward(self, observation: Tensor, action: Tensor, *, frozen: bool = False) -> Tensor:
        """observation [B, S], action [B, A] -> [K, B]."""
        return self.mlp(torch.cat([observation, action], dim=-1), frozen=frozen).squeeze(-1)

    def score(self, observation: Tensor, actions: Tensor) -> Tensor:
        """Several actions at each state: observation [B, S], actions [B, M, A] or [K, B, M, A] -> [K, B, M]."""
        states = observation[:, None].expand(*actions.shape[:-1], -1)
        pairs = torch.cat([states, actions], dim=-1).flatten(-3, -2)
        return self.mlp(pairs).view(-1, *actions.shape[-3:-1])


class Actor(nn.Module):
    """An MLP whose first A outputs, through tanh, are the deterministic action in [-1, 1]."""

    def __init__(self, observation_size: int, action_size: int, width: int, layers: int, outputs: int) -> None:
        super().__init__()
        self.sizes = {"observation_size": observation_size, "action_size": action_size, "width": width, "layers": layers}
        self.action_size = action_size
        self.mlp = StackedMLP(1, observation_size, width, layers, outputs)

    def act(self, observation: Tensor) -> Tensor:
        return self.mlp(observation)[0, :, : self.action_size].tanh()


class SquashedGaussianActor(Actor):
    """tanh of a Gaussian whose mean and spread both depend on the state."""

    def __init__(self, observation_size: int, action_size: int, width: int, layers: int) -> None:
        super().__init__(observation_size, action_size, width, layers, 2 * action_size)

    def forward(self, observation: Tensor) -> tuple[Tensor, Tensor]:
        """[B, S] -> the mean and log spread before tanh, each [B, A]."""
        mean, log_std = self.mlp(observation).squeeze(0).chunk(2, dim=-1)
        return mean, (log_std - 1).clamp(-20, 2)


class GaussianActor(Actor):
    """An unsquashed Gaussian around a tanh mean, with one learned spread for each action dimension."""

    def __init__(self, observation_size: int, action_size: int, width: int, layers: int) -> None:
        super().__init__(observation_size, action_size, width, layers, action_size)
        self.log_std = nn.Parameter(torch.zeros(action_size))

    def forward(self, observation: Tensor, dropout: Sequence[Tensor] = ()) -> tuple[Tensor, Tensor]:
        """[B, S] -> the mean [B, A] and the log spread [A]."""
        return self.mlp(observation, dropout=dropout).squeeze(0).tanh(), self.log_std.clamp(-5, 2)


ACTORS: dict[str, type[SquashedGaussianActor] | type[GaussianActor]] = {
    "squashed_gaussian": SquashedGaussianActor,
    "gaussian": GaussianActor,
}
