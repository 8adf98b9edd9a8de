"""A network on observations: an encoder, then an ensemble of MLPs or of the user's own modules."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from offline_rl._core.errors import OfflineRLError
from offline_rl.nets.encoder import ImageEncoder
from offline_rl.nets.mlp import MLP, Ensemble, Initialisation
from offline_rl.nets.spaces import Spaces


@dataclasses.dataclass(frozen=True)
class Architecture:
    """How to build a network, whatever its inputs and outputs are."""

    width: int = 256
    layers: int = 2
    activation: str = "relu"
    layer_norm: bool = False
    body: Callable[[int, int, int, int], nn.Module] | None = None
    """Replaces the MLP. Called with the inputs, outputs, width and layers, it gives a module [B, I] -> [B, O]."""
    encoder: Callable[[Spaces], nn.Module] | None = None
    """Replaces the built-in encoder. Called with the spaces, it gives a module [B, S] -> [B, features]."""


class Network(nn.Module):
    """K networks on one encoder. `extra_inputs` more numbers, such as an action, join the encoder's features."""

    def __init__(
        self,
        spaces: Spaces,
        architecture: Architecture,
        outputs: int,
        *,
        members: int = 1,
        extra_inputs: int = 0,
        initialisation: Initialisation = "uniform",
        last_gain: float = 1,
    ) -> None:
        super().__init__()
        self.spaces, self.architecture, self.members = spaces, architecture, members
        self.encoder: nn.Module | None = None
        if architecture.encoder:
            self.encoder = architecture.encoder(spaces)
        elif spaces.images:
            # A few action inputs would be lost among thousands of features, and each proposal would pay for them all.
            self.encoder = ImageEncoder(spaces, projection=architecture.width if extra_inputs else None)
        sizes = _feature_count(self.encoder, spaces) + extra_inputs, outputs, architecture.width, architecture.layers
        self.body: nn.Module
        if architecture.body:
            self.body = Ensemble(architecture.body(*sizes) for _ in range(members))
        else:
            self.body = MLP(
                *sizes,
                members=members,
                activation=architecture.activation,
                layer_norm=architecture.layer_norm,
                initialisation=initialisation,
                last_gain=last_gain,
            )

    def features(self, observation: Tensor) -> Tensor:
        """[..., S] -> [..., features]."""
        if self.encoder is None:
            return observation
        return self.encoder(observation.flatten(0, -2)).unflatten(0, observation.shape[:-1])

    def outputs(
        self, observation: Tensor, *extra: Tensor, per_member: bool = False, dropout: Sequence[Tensor] = ()
    ) -> Tensor:
        """observation [..., S] -> [K, ..., O]. With `per_member`, inputs are [K, B, ...]: each member's own rows."""
        inputs = self.features(observation)
        if extra:
            inputs = torch.cat([inputs, *extra], dim=-1)
        if dropout and self.architecture.body:
            raise OfflineRLError("actor_dropout is for the built-in MLP. Put the dropout in your own network.")
        options = {"dropout": dropout} if dropout else {}
        if per_member or inputs.dim() == 2:
            return self.body(inputs, **options)
        return self.body(inputs.flatten(0, -2), **options).unflatten(1, inputs.shape[:-1])

    forward: Callable[..., Any] = outputs


@torch.no_grad()
def _feature_count(encoder: nn.Module | None, spaces: Spaces) -> int:
    if encoder is None:
        return spaces.observation_size
    count = encoder.eval()(torch.zeros(2, spaces.observation_size)).shape[-1]
    encoder.train()
    return count
