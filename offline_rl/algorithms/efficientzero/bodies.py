"""The two shapes that EfficientZero's state can have: a vector, or a grid of channels."""

import torch
from torch import Tensor, nn

from offline_rl.algorithms.efficientzero.settings import EfficientZeroSettings
from offline_rl.nets import Spaces
from offline_rl.nets.encoder import ImageEncoder
from offline_rl.nets.mlp import ACTIVATIONS

LARGEST_GRID_SIDE = 10
HEAD_CHANNELS = 16


class Activation(nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.function = ACTIVATIONS[name]

    def forward(self, inputs: Tensor) -> Tensor:
        return self.function(inputs)


def dense(inputs: int, width: int, outputs: int, settings: EfficientZeroSettings) -> nn.Sequential:
    """One hidden layer."""
    norm = nn.BatchNorm1d if settings.latent_channels else nn.LayerNorm
    return nn.Sequential(
        nn.Linear(inputs, width), norm(width), Activation(settings.activation), nn.Linear(width, outputs)
    )


class VectorBody(nn.Module):
    def __init__(self, settings: EfficientZeroSettings, spaces: Spaces) -> None:
        super().__init__()
        self.size = self.summary_size = width = settings.hidden_width
        images = [ImageEncoder(spaces, projection=width)] if spaces.images else []
        inputs = spaces.vector_size + width * len(spaces.images)
        self.encode = nn.Sequential(*images, *dense(inputs, width, width, settings), nn.LayerNorm(width))
        self.change, self.norm = dense(width + spaces.action_size, width, width, settings), nn.LayerNorm(width)

    def advance(self, state: Tensor, action: Tensor) -> Tensor:
        return self.norm(state + self.change(torch.cat([state, action], dim=-1)))

    def summary(self) -> list[nn.Module]:
        """New layers that bring a state to `summary_size` numbers, for a head."""
        return []


def _convolution(inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(outputs))


class _Residual(nn.Module):
    """A block that widens the grid's channels also halves its sides."""

    def __init__(self, inputs: int, outputs: int, activation: str) -> None:
        super().__init__()
        stride, self.activation = 1 if inputs == outputs else 2, Activation(activation)
        self.first, self.second = _convolution(inputs, outputs, stride=stride), _convolution(outputs, outputs)
        self.shortcut = nn.Identity() if inputs == outputs else nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)

    def forward(self, grid: Tensor) -> Tensor:
        return self.activation(self.second(self.activation(self.first(grid))) + self.shortcut(grid))


class GridBody(nn.Module):
    """An image is halved until its sides are short: four times from 96, to 6."""

    def __init__(self, settings: EfficientZeroSettings, spaces: Spaces) -> None:
        super().__init__()
        self.image, self.channels, self.name = spaces.images[0], settings.latent_channels, settings.activation
        (*sides, inputs), channels, name = self.image, self.channels, self.name
        halvings = 0
        while max(sides) > LARGEST_GRID_SIDE:
            sides, halvings = [(side + 1) // 2 for side in sides], halvings + 1
        first = (channels + 1) // 2 if halvings > 1 and channels > 1 else channels
        layers = [
            _convolution(inputs, first, stride=2 if halvings else 1),
            Activation(name),
            _Residual(first, first, name),
        ]
        for number in range(1, halvings):
            halving = _Residual(first, channels, name) if number == 1 and first < channels else nn.AvgPool2d(3, 2, 1)
            layers += [halving, _Residual(channels, channels, name)]
        self.encoder = nn.Sequential(*layers)
        self.change = _convolution(channels + spaces.action_size, channels)
        self.settle = nn.Sequential(Activation(name), _Residual(channels, channels, name))
        self.size, self.summary_size = channels * sides[0] * sides[1], HEAD_CHANNELS * sides[0] * sides[1]

    def encode(self, observation: Tensor) -> Tensor:
        return self.encoder(observation.unflatten(-1, self.image).permute(0, 3, 1, 2))

    def advance(self, state: Tensor, action: Tensor) -> Tensor:
        planes = action[..., None, None].expand(-1, -1, *state.shape[2:])
        return self.settle(state + self.change(torch.cat([state, planes], dim=1)))

    def summary(self) -> list[nn.Module]:
        return [_convolution(self.channels, HEAD_CHANNELS, kernel=1), Activation(self.name), nn.Flatten()]
