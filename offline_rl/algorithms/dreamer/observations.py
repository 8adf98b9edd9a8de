"""From an observation to an embedding, and from the model's state back. Images go through TorchRL's networks."""

import math

import torch
from torch import Tensor, nn

from offline_rl.algorithms.dreamer.layers import mlp, symlog
from offline_rl.algorithms.dreamer.settings import BLOCKS, DreamerSettings
from offline_rl.nets import Spaces

CHANNEL_FACTORS = (2, 3, 4, 4)
SMALLEST_SIDE = 4


def _factors(height: int, width: int) -> tuple[int, ...]:
    """A convolution for each time that the image can be halved."""
    return CHANNEL_FACTORS[: max((min(height, width) // SMALLEST_SIDE).bit_length() - 1, 1)]


def parts_of(observation: Tensor, spaces: Spaces) -> list[Tensor]:
    """[B, S] -> the numbers, which may be none, and then each image as [B, height, width, channels]."""
    vector, *pixels = observation.split([spaces.vector_size, *map(math.prod, spaces.images)], dim=-1)
    return [vector, *(flat.unflatten(-1, shape) for flat, shape in zip(pixels, spaces.images, strict=True))]


class Encoder(nn.Module):
    def __init__(self, settings: DreamerSettings, spaces: Spaces) -> None:
        super().__init__()
        self.spaces, self.size, self.images = spaces, 0, nn.ModuleList()
        if spaces.vector_size:
            self.vector = mlp(spaces.vector_size, settings.hidden_width, settings.hidden_layers, settings.activation)
            self.size = settings.hidden_width
        for height, width, channels in spaces.images:
            from torchrl.modules import DreamerV3ImageEncoder

            self.images.append(
                network := DreamerV3ImageEncoder(channels, settings.image_channels, _factors(height, width))
            )
            self.size += network.output_features((channels, height, width))

    def forward(self, observation: Tensor) -> Tensor:
        vector, *images = parts_of(observation, self.spaces)
        found = [self.vector(symlog(vector))] if self.spaces.vector_size else []
        found += [network(image.permute(0, 3, 1, 2)) for network, image in zip(self.images, images, strict=True)]
        return torch.cat(found, dim=-1)


class Decoder(nn.Module):
    def __init__(self, settings: DreamerSettings, spaces: Spaces, features: int) -> None:
        super().__init__()
        self.spaces, self.images = spaces, nn.ModuleList()
        if size := spaces.vector_size:
            self.vector = mlp(features, settings.hidden_width, settings.hidden_layers, settings.activation, size)
        for height, width, channels in spaces.images:
            from torchrl.modules import DreamerV3ImageDecoder

            factors = _factors(height, width)
            sides = (side + -side % 2 ** len(factors) for side in (height, width))  # What is too much is cropped.
            in_blocks = factors == CHANNEL_FACTORS and features % BLOCKS == settings.image_channels % 2 == 0
            options = {"depth": settings.image_channels, "mults": factors, "num_blocks": BLOCKS if in_blocks else 1}
            self.images.append(DreamerV3ImageDecoder(features, (channels, *sides), **options))

    def forward(self, features: Tensor) -> list[Tensor]:
        """As `parts_of` gives them, but with the symlog of the numbers."""
        vector = self.vector(features) if self.spaces.vector_size else features[:, :0]
        shapes = zip(self.images, self.spaces.images, strict=True)
        return [vector, *(net(features).permute(0, 2, 3, 1)[:, :height, :width] for net, (height, width, _) in shapes)]

    def loss(self, features: Tensor, observation: Tensor) -> Tensor:
        """The squared error, summed within a row."""
        vector, *images = parts_of(observation, self.spaces)
        pairs = zip(self(features), [symlog(vector), *images], strict=True)
        return torch.stack([(ours - real).square().sum() for ours, real in pairs]).sum() / len(features)
