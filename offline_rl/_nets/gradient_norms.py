"""The norm of each row's own gradient, without forming those gradients.

A linear layer's gradient for one row is the outer product of the gradient at its output with its input, so the squared
norm is the product of theirs.
"""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm, unfold

from offline_rl._nets.heads import Critics, DiscreteCritics, chosen
from offline_rl._nets.mlp import NORM_EPSILON

Call = tuple[nn.Linear | nn.Conv2d, Tensor, Tensor]


@contextlib.contextmanager
def recorded(module: nn.Module) -> Iterator[list[Call]]:
    """Each call of a linear or convolutional layer, with its input and output."""
    calls: list[Call] = []

    def record(layer: nn.Linear | nn.Conv2d, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        calls.append((layer, inputs[0].detach(), output))
        return output.clone()  # An activation may work in place.

    with contextlib.ExitStack() as hooks:
        for layer in module.modules():
            if isinstance(layer, nn.Linear | nn.Conv2d):
                hooks.enter_context(layer.register_forward_hook(record))
        yield calls


def squared_norms(calls: list[Call], total: Tensor) -> Tensor:
    """For a sum over rows, each row's squared gradient norm in the weights of the recorded layers. [B]."""
    gradients = torch.autograd.grad(total, [output for *_, output in calls], retain_graph=True, materialize_grads=True)
    squares = []
    for (layer, inputs, _), gradient in zip(calls, gradients, strict=True):
        if isinstance(layer, nn.Linear):
            squares.append(_squares(gradient) * (_squares(inputs) + (layer.bias is not None)))
            continue
        assert not isinstance(layer.padding, str)
        patches = unfold(inputs, layer.kernel_size, layer.dilation, layer.padding, layer.stride)
        squares.append(_squares(gradient.flatten(2).bmm(patches.mT).flatten(1)))
        if layer.bias is not None:
            squares.append(_squares(gradient.sum(dim=(2, 3))))
    return torch.stack(squares).sum(dim=0)


@torch.enable_grad()
def values_and_norms(critics: Critics | DiscreteCritics, observation: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
    """Q and the norm of its gradient in the critic's weights, each [K, B], for observations [K, B, S]."""
    mlp, discrete = critics.mlp, critics.shapes.discrete
    with recorded(critics.encoder) as calls:
        hidden = critics.features(observation)
    hidden = hidden if discrete else torch.cat([hidden, action], dim=-1)
    linear: list[tuple[Tensor, Tensor]] = []
    scaling: list[tuple[Tensor, Tensor]] = []
    for index, (weight, bias) in enumerate(zip(mlp.tensors[:-2:2], mlp.tensors[1:-2:2], strict=True)):
        linear.append((hidden, bias.baddbmm(hidden, weight)))
        hidden = linear[-1][1].relu()
        if mlp.norms:
            (gain, offset), standard = mlp.norms[index], layer_norm(hidden, hidden.shape[-1:], eps=NORM_EPSILON)
            scaling.append((standard, hidden := offset.addcmul(standard, gain)))
    linear.append((hidden, outputs := mlp.tensors[-1].baddbmm(mlp.tensors[-2], hidden.mT).mT))
    q = chosen(outputs, action) if discrete else outputs.squeeze(-1)

    gradients = torch.autograd.grad(total := q.sum(), [output for _, output in linear + scaling], retain_graph=True)
    squares = [_squares(g) * (_squares(x) + 1) for (x, _), g in zip(linear, gradients, strict=False)]
    squares += [_squares(g * x) + _squares(g) for (x, _), g in zip(scaling, gradients[len(linear) :], strict=True)]
    if calls:
        squares.append(squared_norms(calls, total).view_as(q))
    return q.detach(), torch.stack(squares).sum(dim=0).sqrt()


def _squares(values: Tensor) -> Tensor:
    return values.detach().square().sum(dim=-1)
