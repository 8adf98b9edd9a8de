"""A network on observations: an encoder, then an ensemble of MLPs or of the user's own modules."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from offline_rl._core.errors import OfflineRLError
from offline_rl.nets.mlp import MLP, Ensemble, Initialisation
from offline_rl.nets.spaces import Spaces

MOST_FEATURES = 2**15
LUMINANCE = (0.299, 0.587, 0.114)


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
    image_size: int | None = None
    """The built-in encoder first makes images grey, and shrinks each side to at most this."""


class _Shrink(nn.Module):
    """Makes each colour frame grey, and averages over areas down to a smaller size."""

    rows: Tensor
    columns: Tensor
    luminance: Tensor

    def __init__(self, image: tuple[int, int, int], frames: int, size: int) -> None:
        super().__init__()
        height, width, channels = image
        self.register_buffer("luminance", torch.tensor(LUMINANCE if channels == 3 * frames else (1.0,)))
        self.register_buffer("rows", _area_weights(height, min(height, size)))
        self.register_buffer("columns", _area_weights(width, min(width, size)).T.contiguous())
        self.shape = min(height, size), min(width, size), channels // len(self.luminance)

    def forward(self, images: Tensor) -> Tensor:
        """[B, channels, height, width], before and after."""
        grey = images.permute(0, 2, 3, 1).unflatten(-1, (self.shape[2], -1)) @ self.luminance
        return self.rows @ grey.permute(0, 3, 1, 2) @ self.columns


def _area_weights(before: int, after: int) -> Tensor:
    """The share of each new pixel that each old one covers. [after, before]."""
    edges = torch.linspace(0, before, after + 1)[:, None]
    old = torch.arange(before)
    return (edges[1:].minimum(old + 1) - edges[:-1].maximum(old)).clamp(min=0) * after / before


class _Flatten(nn.Module):
    """In the order that channels-last pixels already lie in, which spares a copy."""

    def forward(self, maps: Tensor) -> Tensor:
        return maps.permute(0, 2, 3, 1).flatten(1)


def _convolutions(height: int, width: int, channels: int, projection: int | None) -> list[nn.Module]:
    """DQN's for photographs, and MinAtar's for grids."""
    side = min(height, width)
    if side >= 36:
        plan = [(32, 8, 4), (64, 4, 2), (64, 3, 1)]
    elif side >= 16:
        plan = [(32, 4, 2), (32, 3, 1)]
    else:
        plan = [(16, min(side, 3), 1)]
    layers: list[nn.Module] = []
    while plan:
        filters, kernel, stride = plan.pop(0)
        layers += [nn.Conv2d(channels, filters, kernel, stride), nn.ReLU(inplace=True)]
        height = (height - kernel) // stride + 1
        width = (width - kernel) // stride + 1
        channels = filters
        if not plan and height * width * channels > MOST_FEATURES and min(height, width) >= 3:
            plan = [(filters, 3, 2)]
    layers.append(_Flatten())
    if projection:
        layers += [nn.Linear(height * width * channels, projection), nn.ReLU(inplace=True)]
    return layers


class ImageEncoder(nn.Module):
    """Numbers pass through, and each image goes through convolutions, down to `projection` features if given."""

    def __init__(self, spaces: Spaces, projection: int | None, image_size: int | None = None) -> None:
        super().__init__()
        self.spaces = spaces
        self.towers = nn.ModuleList()
        for image in spaces.images:
            if image_size:
                shrink = _Shrink(image, spaces.frames, image_size)
                self.towers.append(nn.Sequential(shrink, *_convolutions(*shrink.shape, projection)))
            else:
                self.towers.append(nn.Sequential(*_convolutions(*image, projection)))
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear) and layer.bias is not None:
                nn.init.kaiming_uniform_(layer.weight, nonlinearity="relu")
                nn.init.zeros_(layer.bias)

    def forward(self, observation: Tensor) -> Tensor:
        """[B, S] -> [B, features]."""
        vector, *images = self.spaces.parts(observation)
        features = [tower(image.permute(0, 3, 1, 2)) for tower, image in zip(self.towers, images, strict=True)]
        if len(features) == 1 and not self.spaces.vector_size:
            return features[0]
        return torch.cat([vector, *features], dim=1)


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
        self.spaces = spaces
        self.architecture = architecture
        self.members = members
        self.encoder: nn.Module | None = None
        if architecture.encoder:
            self.encoder = architecture.encoder(spaces)
        elif spaces.images:
            # A few action inputs would be lost among thousands of features, and each proposal would pay for them all.
            projection = architecture.width if extra_inputs else None
            self.encoder = ImageEncoder(spaces, projection, architecture.image_size)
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
