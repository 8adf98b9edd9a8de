"""K ReLU networks that run as one batched multiply a layer."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from offline_rl._nets.products import product, rectified_layer

NORM_EPSILON = 1e-5


class StackedMLP(nn.Module):
    """Hidden weights are [K, in, out]. The last layer's are [K, out, in]: a thin multiply is ten times faster so.

    With `layer_norm`, each ReLU is followed by a layer normalisation with its own gain and offset.
    """

    def __init__(
        self, members: int, inputs: int, width: int, layers: int, outputs: int, layer_norm: bool = False
    ) -> None:
        super().__init__()
        self.members = members
        shapes = [((rows, width), (1, width)) for rows in [inputs, *[width] * (layers - 1)]]
        shapes.append(((outputs, width), (outputs, 1)))
        # Weight, bias, weight, bias... in a plain list: indexing a ParameterList costs more than a small layer.
        self.tensors = [
            self._added(f"{name}{index}", torch.zeros(members, *shape))
            for index, layer in enumerate(shapes)
            for name, shape in zip(("weight", "bias"), layer, strict=True)
        ]
        row = torch.ones(members, 1, width)
        self.norms = [
            (self._added(f"gain{index}", 1 * row), self._added(f"offset{index}", 0 * row))
            for index in range(layers if layer_norm else 0)
        ]

    def _added(self, name: str, values: Tensor) -> Tensor:
        self.register_parameter(name, parameter := nn.Parameter(values))
        return parameter

    @torch.no_grad()
    def initialise(
        self, generator: torch.Generator, hidden: Literal["uniform", "orthogonal"], last_gain: float
    ) -> None:
        """Hidden layers as `nn.Linear` starts them, or orthogonal with gain sqrt 2; the last layer orthogonal."""
        for weight, bias in zip(self.tensors[:-2:2], self.tensors[1:-2:2], strict=True):
            if hidden == "uniform":
                bound = weight.shape[1] ** -0.5
                weight.uniform_(-bound, bound, generator=generator)
                bias.uniform_(-bound, bound, generator=generator)
            else:
                for member in weight:
                    nn.init.orthogonal_(member, math.sqrt(2), generator=generator)
        for member in self.tensors[-2]:
            nn.init.orthogonal_(member, last_gain, generator=generator)

    def forward(
        self, inputs: Tensor, *, frozen: bool = False, first_only: bool = False, dropout: Sequence[Tensor] = ()
    ) -> Tensor:
        """inputs [B, I], shared, or [K, B, I] -> [K, B, O].

        `frozen` lets gradients reach the inputs but not the weights. `dropout` has a factor for each hidden layer.
        """
        tensors = self._folded() if self.norms else self.tensors
        if first_only:
            tensors = [tensor[:1] for tensor in tensors]
        inputs = inputs.expand(1 if first_only else self.members, -1, -1)
        if not torch.is_grad_enabled():
            return _run(inputs, tensors, dropout, bool(self.norms))[0]
        tensors = [tensor.detach() for tensor in tensors] if frozen else tensors
        return _Backpropagation.apply(inputs, dropout, bool(self.norms), *tensors)

    def _folded(self) -> list[Tensor]:
        """Each gain and offset moved into the layer after it, whose weights are fewer than a batch's activations."""
        tensors = self.tensors[:2]
        for (gain, offset), weight, bias in zip(self.norms, self.tensors[2::2], self.tensors[3::2], strict=True):
            if weight is self.tensors[-2]:
                tensors += [weight * gain, bias.baddbmm(weight, offset.mT)]
            else:
                tensors += [weight * gain.mT, bias.baddbmm(offset, weight)]
        return tensors


def _run(
    inputs: Tensor, tensors: Sequence[Tensor], dropout: Sequence[Tensor], normalised: bool
) -> tuple[Tensor, list[Tensor], list[tuple[Tensor, Tensor, Tensor]]]:
    """The outputs; each layer's inputs; and what each normalisation saw, with its means and inverse spreads."""
    activations, norms = [inputs], []
    for index in range(len(tensors) // 2 - 1):
        hidden = rectified_layer(activations[-1], tensors[2 * index], tensors[2 * index + 1])
        if normalised:
            rectified, ones = hidden, hidden.new_ones(hidden.shape[-1])  # The kernel is slower with no gain at all.
            hidden, mean, inverse_std = torch.native_layer_norm(hidden, ones.shape, ones, 0 * ones, NORM_EPSILON)
            norms.append((rectified, mean, inverse_std))
        activations.append(hidden.mul_(dropout[index]) if dropout else hidden)
    return torch.baddbmm(tensors[-1], tensors[-2], activations[-1].mT).mT.contiguous(), activations, norms


class _Backpropagation(torch.autograd.Function):
    """The whole network as one node. Autograd's own pass picks slow layouts for thin layers, and copies more."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, dropout: Sequence[Tensor], normalised: bool, *tensors: Tensor) -> Tensor:
        outputs, activations, ctx.norms = _run(inputs, tensors, dropout, normalised)
        ctx.save_for_backward(*activations, *tensors[::2])
        ctx.dropout = dropout
        return outputs

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        activations, weights = saved[: len(saved) // 2], saved[len(saved) // 2 :]
        to_inputs, _, _, to_weights, *_ = ctx.needs_input_grad

        gradient = gradient.contiguous()
        layers = [(gradient.mT.bmm(activations[-1]), gradient.sum(dim=1)[..., None])] if to_weights else []
        gradient = gradient * weights[-1] if gradient.shape[-1] == 1 else gradient.bmm(weights[-1])
        for index in reversed(range(len(weights) - 1)):
            rectified = activations[index + 1]
            if ctx.dropout:
                gradient.mul_(ctx.dropout[index])
            if ctx.norms:
                rectified, *moments = ctx.norms[index]
                gradient, _, _ = torch.ops.aten.native_layer_norm_backward(
                    gradient, rectified, rectified.shape[-1:], *moments, None, None, [True, False, False]
                )
            torch.ops.aten.threshold_backward.grad_input(gradient, rectified, 0, grad_input=gradient)
            if to_weights:
                layers.append((product(activations[index].mT, gradient), gradient.sum(dim=1, keepdim=True)))
            if index:
                gradient = product(gradient, weights[index].mT)
        of_inputs = None
        if to_inputs:
            thin = weights[0].shape[1] < weights[0].shape[2]
            of_inputs = weights[0].bmm(gradient.mT).mT if thin else product(gradient, weights[0].mT)
        of_tensors = itertools.chain(*reversed(layers)) if to_weights else [None] * len(saved)
        return of_inputs, None, None, *of_tensors
