"""EfficientZero's model: a state that actions advance, and heads for the policy, the value and the rewards.

The state is a vector, or for an image a grid of channels.
"""

import torch
from torch import Tensor, nn

from offline_rl.algorithms.efficientzero.settings import EfficientZeroSettings
from offline_rl.nets import Actor, Spaces
from offline_rl.nets.distributions import TwoHot, at_least_float32, squashed_log_density
from offline_rl.nets.mlp import ACTIVATIONS
from offline_rl.nets.network import ImageEncoder

LARGEST_GRID_SIDE = 10
HEAD_CHANNELS = 16
SLOPE = 0.001
MEAN_LIMIT = 3
LEAST_STD = 0.1
MOST_STD = 2


class Activation(nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.function = ACTIVATIONS[name]

    def forward(self, inputs: Tensor) -> Tensor:
        return self.function(inputs)


def dense(inputs: int, width: int, outputs: int, settings: EfficientZeroSettings) -> nn.Sequential:
    """One hidden layer."""
    norm = nn.BatchNorm1d if settings.latent_channels else nn.LayerNorm
    activation = Activation(settings.activation)
    return nn.Sequential(nn.Linear(inputs, width), norm(width), activation, nn.Linear(width, outputs))


class VectorBody(nn.Module):
    def __init__(self, settings: EfficientZeroSettings, spaces: Spaces) -> None:
        super().__init__()
        width = settings.hidden_width
        self.size = width
        self.summary_size = width
        images = [ImageEncoder(spaces, projection=width)] if spaces.images else []
        inputs = spaces.vector_size + width * len(spaces.images)
        self.encode = nn.Sequential(*images, *dense(inputs, width, width, settings), nn.LayerNorm(width))
        self.change = dense(width + spaces.action_size, width, width, settings)
        self.norm = nn.LayerNorm(width)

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
        stride = 1 if inputs == outputs else 2
        self.activation = Activation(activation)
        self.first = _convolution(inputs, outputs, stride=stride)
        self.second = _convolution(outputs, outputs)
        self.shortcut = nn.Identity() if inputs == outputs else nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)

    def forward(self, grid: Tensor) -> Tensor:
        return self.activation(self.second(self.activation(self.first(grid))) + self.shortcut(grid))


class GridBody(nn.Module):
    """An image is halved until its sides are short: four times from 96, to 6."""

    def __init__(self, settings: EfficientZeroSettings, spaces: Spaces) -> None:
        super().__init__()
        self.image = spaces.images[0]
        self.channels = channels = settings.latent_channels
        self.name = name = settings.activation
        *sides, inputs = self.image
        halvings = 0
        while max(sides) > LARGEST_GRID_SIDE:
            sides = [(side + 1) // 2 for side in sides]
            halvings += 1
        first = (channels + 1) // 2 if halvings > 1 and channels > 1 else channels
        stride = 2 if halvings else 1
        layers = [_convolution(inputs, first, stride=stride), Activation(name), _Residual(first, first, name)]
        for number in range(1, halvings):
            halving = _Residual(first, channels, name) if number == 1 and first < channels else nn.AvgPool2d(3, 2, 1)
            layers += [halving, _Residual(channels, channels, name)]
        self.encoder = nn.Sequential(*layers)
        self.change = _convolution(channels + spaces.action_size, channels)
        self.settle = nn.Sequential(Activation(name), _Residual(channels, channels, name))
        self.size = channels * sides[0] * sides[1]
        self.summary_size = HEAD_CHANNELS * sides[0] * sides[1]

    def encode(self, observation: Tensor) -> Tensor:
        return self.encoder(observation.unflatten(-1, self.image).permute(0, 3, 1, 2))

    def advance(self, state: Tensor, action: Tensor) -> Tensor:
        planes = action[..., None, None].expand(-1, -1, *state.shape[2:])
        return self.settle(state + self.change(torch.cat([state, planes], dim=1)))

    def summary(self) -> list[nn.Module]:
        return [_convolution(self.channels, HEAD_CHANNELS, kernel=1), Activation(self.name), nn.Flatten()]


def squashed(values: Tensor) -> Tensor:
    return ((values.abs() + 1).sqrt() - 1).copysign(values) + SLOPE * values


def unsquashed(values: Tensor) -> Tensor:
    """The root of a quadratic, in the form that does not cancel in float32."""
    size = values.abs()
    excess = 2 * size / (1 + 2 * SLOPE + ((1 + 2 * SLOPE) ** 2 + 4 * SLOPE * size).sqrt())
    return (excess * (excess + 2)).copysign(values)


class Model(Actor):
    """As an actor, it is the policy network with no search."""

    def __init__(self, settings: EfficientZeroSettings, spaces: Spaces) -> None:
        super().__init__()
        self.spaces = spaces
        self.prefix_size = settings.prefix_size
        self.prefix_steps = settings.prefix_steps if settings.prefix_size else 1
        self.body = GridBody(settings, spaces) if settings.latent_channels else VectorBody(settings, spaces)
        self.policy_size = spaces.action_size * (1 if spaces.discrete else 2)

        def head(inputs: int, outputs: int) -> nn.Sequential:
            layers = dense(inputs, settings.hidden_width, outputs, settings)
            for weight in layers[-1].parameters():
                nn.init.zeros_(weight)
            return layers

        size = self.body.summary_size
        self.head = nn.Sequential(*self.body.summary(), *head(size, self.policy_size + settings.bins))
        self.reward_summary = nn.Sequential(*self.body.summary())
        self.lstm = nn.LSTMCell(size, settings.prefix_size) if settings.prefix_size else None
        self.reward_head = head(settings.prefix_size or size, settings.bins)
        limit = float(squashed(torch.tensor(settings.value_limit)))
        self.two_hot = TwoHot(torch.linspace(0, limit, settings.bins // 2 + 1)[1:])

    def advance(self, state: Tensor, action: Tensor) -> Tensor:
        if self.spaces.discrete:
            action = self.spaces.one_hot(action)
        return self.body.advance(state, action.to(state.dtype))

    def predict(self, state: Tensor) -> tuple[Tensor, Tensor]:
        """The policy's parameters, and the value's logits."""
        outputs = at_least_float32(self.head(state))
        return outputs[:, : self.policy_size], outputs[:, self.policy_size :]

    def prefix(self, state: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        """The logits of the rewards' sum since `memory` [B, 2 * prefix_size] was zero, and the next memory."""
        summary = self.reward_summary(state)
        if self.lstm:
            summary, cell = self.lstm(summary, memory.chunk(2, dim=-1))
            memory = torch.cat([summary, cell], dim=-1)
        return self.reward_head(summary), memory

    def number(self, logits: Tensor) -> Tensor:
        """The reward or the value that these logits stand for."""
        return unsquashed(self.two_hot.mean(logits))

    def value(self, observation: Tensor) -> Tensor:
        _, logits = self.predict(self.body.encode(observation))
        return self.number(logits)

    def gaussian(self, policy: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and standard deviation before the tanh."""
        mean, spread = policy.chunk(2, dim=-1)
        return (mean / MEAN_LIMIT).tanh() * MEAN_LIMIT, spread.sigmoid() * (MOST_STD - LEAST_STD) + LEAST_STD

    def log_prob_and_entropy(self, policy: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        """Of K actions [..., K, A], or [..., K] if discrete. A Gaussian's entropy is that before the tanh."""
        if self.spaces.discrete:
            logs = policy.log_softmax(dim=-1)
            return logs.gather(-1, actions), -(logs.exp() * logs).sum(dim=-1)
        mean, std = self.gaussian(policy)
        entropy = torch.distributions.Normal(mean, std, validate_args=False).entropy().sum(dim=-1)
        return squashed_log_density(mean[..., None, :], std.log()[..., None, :], actions), entropy

    def act(self, observation: Tensor) -> Tensor:
        policy, _ = self.predict(self.body.encode(observation))
        if self.spaces.discrete:
            return self.spaces.legal_only(observation, policy).argmax(dim=-1)
        return self.gaussian(policy)[0].tanh()
