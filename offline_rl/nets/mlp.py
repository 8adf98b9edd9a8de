"""An ensemble of multilayer perceptrons, whose members are the leading dimension of each weight."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from offline_rl.nets.linear import EnsembleLinear

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": torch.relu_,
    "elu": functional.elu,
    "gelu": functional.gelu,
    "silu": functional.silu,
    "mish": functional.mish,
    "tanh": torch.tanh,
}
Initialisation = Literal["uniform", "orthogonal"]


class MLP(nn.Module):
    """K networks of one shape, with independent weights. With `layer_norm`, one follows each activation.

    Hidden layers start as `nn.Linear` does, or orthogonal with a gain of sqrt 2. The last starts orthogonal.
    """

    def __init__(
        self,
        inputs: int,
        outputs: int,
        width: int = 256,
        layers: int = 2,
        *,
        members: int = 1,
        activation: str = "relu",
        layer_norm: bool = False,
        initialisation: Initialisation = "uniform",
        last_gain: float = 1,
    ) -> None:
        super().__init__()
        self.activation = ACTIVATIONS[activation]
        sizes = [inputs, *[width] * layers]
        hidden = [
            EnsembleLinear(members, *pair, normalise=layer_norm and index > 0)
            for index, pair in enumerate(itertools.pairwise(sizes))
        ]
        last = EnsembleLinear(members, sizes[-1], outputs, normalise=layer_norm and layers > 0, transposed=True)
        self.layers = nn.ModuleList([*hidden, last])
        for layer in hidden:
            if initialisation == "uniform":
                bound = layer.weight.shape[1] ** -0.5
                nn.init.uniform_(layer.weight, -bound, bound)
                nn.init.uniform_(layer.bias, -bound, bound)
            else:
                _start_orthogonal(layer, math.sqrt(2))
        _start_orthogonal(last, last_gain)

    def forward(self, inputs: Tensor, dropout: Sequence[Tensor] = ()) -> Tensor:
        """inputs [B, I], which the members share, or [K, B, I] -> [K, B, O].

        `dropout` has a factor [B, width] for each hidden layer's activations.
        """
        *hidden, last = self.layers
        for index, layer in enumerate(hidden):
            inputs = self.activation(layer(inputs))
            if dropout:
                inputs = inputs * dropout[index]
        if inputs.dtype in (torch.bfloat16, torch.float16):
            # Values are in the hundreds and differ by fractions, which 16 bits cannot hold.
            with torch.autocast(inputs.device.type, enabled=False):
                return last(inputs.float())
        return last(inputs)


@torch.no_grad()
def _start_orthogonal(layer: EnsembleLinear, gain: float) -> None:
    for member in layer.weight:
        nn.init.orthogonal_(member, gain)


class Ensemble(nn.ModuleList):
    """Any modules as the members of an ensemble. They run one after another."""

    def forward(self, inputs: Tensor) -> Tensor:
        """inputs [B, I] or [K, B, I] -> [K, B, O]."""
        rows = inputs.expand(len(self), -1, -1)
        return torch.stack([member(its_rows) for member, its_rows in zip(self, rows, strict=True)])


def frozen(module: nn.Module, first_only: bool = False) -> contextlib.AbstractContextManager[None]:
    """Within the block, gradients reach the module's inputs but not its weights.

    An actor's loss needs this around the critics. `first_only` lets an ensemble skip all but its first member.
    """
    return only_member(module, 0 if first_only else None)


@contextlib.contextmanager
def only_member(module: nn.Module, member: int | None) -> Iterator[None]:
    """Like `frozen`, but each ensemble runs only this member. None is all of them."""
    originals = [(part, dict(part._parameters)) for part in _with_weights(module)]
    try:
        for part, weights in originals:
            for name, weight in weights.items():
                if weight is not None:
                    fixed: Any = weight.detach()
                    is_whole = member is None or not isinstance(part, EnsembleLinear)
                    part._parameters[name] = fixed if is_whole else fixed[member, None]
        yield
    finally:
        for part, weights in originals:
            part._parameters.update(weights)


def _with_weights(module: nn.Module) -> list[nn.Module]:
    """`module.modules()` spends several times as long on names that are not needed here."""
    below = (part for child in module._modules.values() if child is not None for part in _with_weights(child))
    return [module, *below] if module._parameters else list(below)
