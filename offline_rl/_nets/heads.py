"""Critics and actors. Several networks of one shape are a single module with a leading dimension."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from offline_rl._nets.mlp import StackedMLP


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
        self.sizes = {
            "observation_size": observation_size,
            "action_size": action_size,
            "width": width,
            "layers": layers,
        }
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
