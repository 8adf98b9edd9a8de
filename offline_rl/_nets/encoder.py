"""From a flat observation to features: vectors pass through, and each image goes through convolutions."""

import dataclasses
import math

import torch
from torch import Tensor, nn

MOST_FEATURES = 2**15


@dataclasses.dataclass(frozen=True)
class Shapes:
    """A flat observation is the vector, then each image's pixels."""

    vector: int
    actions: int
    """Dimensions, or choices if discrete."""
    discrete: bool = False
    images: tuple[tuple[int, int, int], ...] = ()
    """Height, width and channels."""


def convolutions(height: int, width: int) -> list[tuple[int, int, int]]:
    """Filters, kernel and stride: DQN's for photographs, and MinAtar's for grids."""
    side = min(height, width)
    if side >= 36:
        return [(32, 8, 4), (64, 4, 2), (64, 3, 1)]
    return [(32, 4, 2), (32, 3, 1)] if side >= 16 else [(16, min(side, 3), 1)]


def _tower(height: int, width: int, channels: int, outputs: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    plan = convolutions(height, width)
    while plan:
        filters, kernel, stride = plan.pop(0)
        layers += [nn.Conv2d(channels, filters, kernel, stride), nn.ReLU()]
        height, width, channels = (height - kernel) // stride + 1, (width - kernel) // stride + 1, filters
        if not plan and height * width * channels > MOST_FEATURES and min(height, width) >= 3:
            plan = [(filters, 3, 2)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(height * width * channels, outputs), nn.ReLU())


class Encoder(nn.Module):
    def __init__(self, shapes: Shapes, width: int) -> None:
        super().__init__()
        self.shapes, self.size = shapes, shapes.vector + width * len(shapes.images)
        self.towers = nn.ModuleList(_tower(*image, width) for image in shapes.images)

    @torch.no_grad()
    def initialise(self, generator: torch.Generator) -> None:
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear) and layer.bias is not None:
                nn.init.kaiming_uniform_(layer.weight, nonlinearity="relu", generator=generator)
                layer.bias.zero_()

    def forward(self, observation: Tensor) -> Tensor:
        """[..., S] -> [..., size]."""
        sizes = [self.shapes.vector, *map(math.prod, self.shapes.images)]
        vector, *pixels = observation.flatten(0, -2).split(sizes, dim=1)
        features = [
            tower(flat.reshape(-1, *image).permute(0, 3, 1, 2))
            for tower, flat, image in zip(self.towers, pixels, self.shapes.images, strict=True)
        ]
        return torch.cat([vector, *features], dim=1).view(*observation.shape[:-1], self.size)
