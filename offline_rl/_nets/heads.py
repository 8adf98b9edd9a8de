"""Critics and actors. Several networks of one shape are a single module with a leading dimension."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor, nn

from offline_rl._nets.encoder import Encoder, Shapes
from offline_rl._nets.mlp import StackedMLP


class Network(nn.Module):
    """K MLPs on one encoder. Observations are [B, S], shared, or [K, B, S]."""

    def __init__(
        self, shapes: Shapes, width: int, layers: int, outputs: int, members: int = 1, more_inputs: int = 0,
        layer_norm: bool = False,
    ) -> None:  # fmt: skip
        super().__init__()
        self.shapes, self.width, self.layers, self.members = shapes, width, layers, members
        # A few action inputs would be lost among thousands of features, and each proposal would pay for them all.
        self.encoder = Encoder(shapes, projection=width if more_inputs else None)
        self.mlp = StackedMLP(members, self.encoder.size + more_inputs, width, layers, outputs, layer_norm)

    def initialise(
        self, generator: torch.Generator, hidden: Literal["uniform", "orthogonal"] = "uniform", last_gain: float = 1
    ) -> None:
        self.mlp.initialise(generator, hidden, last_gain)
        self.encoder.initialise(generator)

    def features(self, observation: Tensor, frozen: bool = False) -> Tensor:
        if not self.shapes.images:
            return observation
        with torch.set_grad_enabled(torch.is_grad_enabled() and not frozen):
            return self.encoder(observation)

    def outputs(self, observation: Tensor, dropout: Sequence[Tensor] = ()) -> Tensor:
        """[K, B, O]."""
        return self.mlp(self.features(observation), dropout=dropout)


class Critics(Network):
    """K action-value networks for continuous actions."""

    def __init__(self, shapes: Shapes, width: int, layers: int, members: int = 2, layer_norm: bool = False) -> None:
        super().__init__(shapes, width, layers, 1, members, shapes.actions, layer_norm)

    def forward(self, observation: Tensor, action: Tensor, *, frozen: bool = False, first_only: bool = False) -> Tensor:
        """observation [B, S] and action [B, A], or each with a leading K -> [K, B]."""
        inputs = torch.cat([self.features(observation, frozen), action], dim=-1)
        return self.mlp(inputs, frozen=frozen, first_only=first_only).squeeze(-1)

    def score(self, observation: Tensor, actions: Tensor) -> Tensor:
        """Several actions at each state: observation [B, S], actions [B, M, A] or [K, B, M, A] -> [K, B, M]."""
        states = self.features(observation)[:, None].expand(*actions.shape[:-1], -1)
        pairs = torch.cat([states, actions], dim=-1).flatten(-3, -2)
        return self.mlp(pairs).view(-1, *actions.shape[-3:-1])


class Actor(Network):
    """Its first outputs give the deterministic action: through tanh, or as the largest if actions are discrete."""

    OUTPUTS_PER_ACTION = 1

    def __init__(self, shapes: Shapes, width: int, layers: int, members: int = 1, layer_norm: bool = False) -> None:
        super().__init__(shapes, width, layers, self.OUTPUTS_PER_ACTION * shapes.actions, members, 0, layer_norm)

    def act(self, observation: Tensor) -> Tensor:
        outputs = self.outputs(observation)[0, :, : self.shapes.actions]
        return outputs.argmax(dim=-1) if self.shapes.discrete else outputs.tanh()

    def sample(self, observation: Tensor, generator: torch.Generator) -> Tensor:
        """An action from the policy's own distribution, if it has one. The generator is a CPU one."""
        return self.act(observation)


class SquashedGaussianActor(Actor):
    """tanh of a Gaussian whose mean and spread both depend on the state."""

    OUTPUTS_PER_ACTION = 2

    def forward(self, observation: Tensor) -> tuple[Tensor, Tensor]:
        """[B, S] -> the mean and log spread before tanh, each [B, A]."""
        mean, log_std = self.outputs(observation).squeeze(0).chunk(2, dim=-1)
        return mean, (log_std - 1).clamp(-20, 2)

    def sample(self, observation: Tensor, generator: torch.Generator) -> Tensor:
        return _normal(self(observation), generator).tanh()


class GaussianActor(Actor):
    """An unsquashed Gaussian around a tanh mean, with one learned spread for each action dimension."""

    def __init__(self, shapes: Shapes, width: int, layers: int) -> None:
        super().__init__(shapes, width, layers)
        self.log_std = nn.Parameter(torch.zeros(shapes.actions))

    def forward(self, observation: Tensor, dropout: Sequence[Tensor] = ()) -> tuple[Tensor, Tensor]:
        """[B, S] -> the mean [B, A] and the log spread [A]."""
        return self.outputs(observation, dropout).squeeze(0).tanh(), self.log_std.clamp(-5, 2)

    def sample(self, observation: Tensor, generator: torch.Generator) -> Tensor:
        return _normal(self(observation), generator)


class CategoricalActor(Actor):
    def forward(self, observation: Tensor, dropout: Sequence[Tensor] = ()) -> Tensor:
        """[B, S] -> the log probability of each choice, [B, N]."""
        return self.outputs(observation, dropout).squeeze(0).log_softmax(dim=-1)

    def sample(self, observation: Tensor, generator: torch.Generator) -> Tensor:
        return self(observation).exp().cpu().multinomial(1, generator=generator)[:, 0].to(observation.device)


class DiscreteCritics(Actor):
    """K networks with an output for each choice. As an actor, it is greedy in the first."""

    def forward(self, observation: Tensor, action: Tensor) -> Tensor:
        """observation [B, S] and action [B], or each with a leading K -> [K, B]."""
        return chosen(self.outputs(observation), action)


def chosen(values: Tensor, action: Tensor) -> Tensor:
    """values [..., B, N], action [..., B] -> [..., B]."""
    return values.gather(-1, action.expand(values.shape[:-1])[..., None]).squeeze(-1)


def critics_for(
    shapes: Shapes, width: int, layers: int, members: int = 2, layer_norm: bool = False
) -> Critics | DiscreteCritics:
    return (DiscreteCritics if shapes.discrete else Critics)(shapes, width, layers, members, layer_norm)


def _normal(policy: tuple[Tensor, Tensor], generator: torch.Generator) -> Tensor:
    mean, log_std = policy
    return mean + log_std.exp() * torch.randn(mean.shape, generator=generator).to(mean.device)


ACTORS: dict[str, type[Actor]] = {
    "deterministic": Actor,
    "squashed_gaussian": SquashedGaussianActor,
    "gaussian": GaussianActor,
    "categorical": CategoricalActor,
    "greedy": DiscreteCritics,
}
