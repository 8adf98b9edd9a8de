"""The norm of each row's own gradient, without forming those gradients.

A linear layer's gradient for one row is the outer product of the gradient at its output with its input, so the squared
norm is the product of theirs.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import unfold

from offline_rl._core.errors import OfflineRLError
from offline_rl.nets.critics import Critics, DiscreteCritics
from offline_rl.nets.linear import EnsembleLinear

Call = tuple[Any, Tensor, Tensor]


@contextlib.contextmanager
def recorded(module: nn.Module, kinds: tuple[type, ...] = (nn.Linear, nn.Conv2d)) -> Iterator[list[Call]]:
    """Each call of a linear or convolutional layer, with its input and output."""
    calls: list[Call] = []

    def record(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        calls.append((layer, inputs[0].detach(), output))
        return output.clone()  # An activation may work in place.

    with contextlib.ExitStack() as hooks:
        for layer in module.modules():
            if isinstance(layer, kinds):
                hooks.enter_context(layer.register_forward_hook(record))
        yield calls


def squared_norms(calls: list[Call], total: Tensor, shape: tuple[int, ...] = (-1,)) -> Tensor:
    """For a sum over rows, each row's squared gradient norm in the weights of the recorded layers."""
    gradients = torch.autograd.grad(total, [output for *_, output in calls], retain_graph=True, materialize_grads=True)
    squares = []
    for (layer, inputs, _), gradient in zip(calls, gradients, strict=True):
        squares.append(_in_layer(layer, inputs, gradient).reshape(shape))
    return torch.stack(squares).sum(dim=0)


@torch.no_grad()
def _in_layer(layer: Any, inputs: Tensor, gradient: Tensor) -> Tensor:
    if isinstance(layer, EnsembleLinear):
        return layer.squared_gradient_norms(inputs, gradient)
    if isinstance(layer, nn.Linear):
        return _squares(gradient) * (_squares(inputs) + (layer.bias is not None))
    patches = unfold(inputs, layer.kernel_size, layer.dilation, layer.padding, layer.stride)
    squares = _squares(gradient.flatten(2).bmm(patches.mT).flatten(1))
    return squares if layer.bias is None else squares + _squares(gradient.sum(dim=(2, 3)))


@torch.enable_grad()
def values_and_norms(critics: Critics | DiscreteCritics, observation: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
    """Q and the norm of its gradient in the critic's weights, each [K, B], for observations [K, B, S]."""
    with recorded(critics, (nn.Linear, nn.Conv2d, EnsembleLinear)) as calls:
        q = critics(observation, action, per_member=True)
    covered = {weight for layer, *_ in calls for weight in layer.parameters()}
    if critics.architecture.body or covered != set(critics.parameters()):
        raise OfflineRLError("GER knows the gradients of the built-in networks only. Use sampler=per or sampler=laber.")
    return q.detach(), squared_norms(calls, q.sum(), q.shape).sqrt()


def _squares(values: Tensor) -> Tensor:
    return values.square().sum(dim=-1)
