"""The layers that Dreamer's networks are made of."""

import itertools

import torch
from torch import Tensor, nn

from offline_rl.nets.mlp import ACTIVATIONS

NORM_EPSILON = 1e-4
# A normal distribution that is cut at two standard deviations keeps 1 / 1.1368 of its spread.
_TRUNCATED_GAIN = 1.1368


def symlog(values: Tensor) -> Tensor:
    return values.sign() * values.abs().log1p()


def symexp(values: Tensor) -> Tensor:
    return values.sign() * values.abs().expm1()


def weights(*shape: int, inputs: int, gain: float = 1) -> nn.Parameter:
    return nn.Parameter(nn.init.trunc_normal_(torch.empty(shape)) * (gain * _TRUNCATED_GAIN / inputs**0.5))


class Linear(nn.Module):
    def __init__(self, inputs: int, outputs: int, gain: float = 1) -> None:
        super().__init__()
        self.weight, self.bias = weights(inputs, outputs, inputs=inputs, gain=gain), nn.Parameter(torch.zeros(outputs))

    def forward(self, inputs: Tensor) -> Tensor:
        """[B, I] -> [B, O]."""
        return self.bias.addmm(inputs, self.weight)


class Activation(nn.Module):
    """RMS normalisation, and then the activation. On a CPU, torch's own `rms_norm` makes twice as many passes."""

    def __init__(self, size: int, name: str) -> None:
        super().__init__()
        self.gain, self.function = nn.Parameter(torch.ones(size)), ACTIVATIONS[name]

    def forward(self, inputs: Tensor) -> Tensor:
        norm = torch.linalg.vector_norm(inputs, dim=-1, keepdim=True)
        scale = torch.full_like(norm, NORM_EPSILON).addcmul_(norm, norm, value=1 / inputs.shape[-1]).rsqrt_()
        return self.function((inputs * scale).mul_(self.gain))


def mlp(inputs: int, width: int, layers: int, activation: str, outputs: int = 0, gain: float = 1) -> nn.Sequential:
    """With no `outputs`, it ends at its last hidden layer. `gain` scales the first weights of the output layer."""
    sizes = itertools.pairwise([inputs, *[width] * layers])
    hidden = [part for pair in sizes for part in (Linear(*pair), Activation(width, activation))]
    return nn.Sequential(*hidden, *([Linear(width, outputs, gain)] if outputs else []))
