"""The linear layer of an ensemble: K layers that run as one batched matrix product.

On a CPU it picks the faster memory layout and matrix library. Torch's default library, MKL, leaves an AMD processor's
AVX-512 unused, and oneDNN is twice as fast there. The choice follows from the processor and the sizes, never from a
timing, so that a run can be repeated bit for bit.
"""

import functools
import os
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm

# Multiplications in one product, below which oneDNN's set-up costs more than it saves.
ONEDNN_LEAST_WORK = 3 * 2**20
# A product with a side this short is up to ten times faster in one order of its factors than in the other.
THIN = 32
IS_RECORDED = ContextVar("IS_RECORDED", default=False)
"""Whether the operations are being recorded for the compiler."""


class EnsembleLinear(nn.Module):
    """inputs [K, B, I] -> [K, B, O]. With `normalise`, a layer normalisation of the inputs comes first.

    The weight is [K, I, O], or [K, O, I] if `transposed`, which suits a layer with few outputs.
    """

    def __init__(self, members: int, inputs: int, outputs: int, normalise: bool, transposed: bool = False) -> None:
        super().__init__()
        self.normalise = normalise
        self.transposed = transposed
        shape = (outputs, inputs) if transposed else (inputs, outputs)
        self.weight = nn.Parameter(torch.zeros(members, *shape))
        self.bias = nn.Parameter(torch.zeros(members, 1, outputs))
        if normalise:
            self.gain = nn.Parameter(torch.ones(members, 1, inputs))
            self.offset = nn.Parameter(torch.zeros(members, 1, inputs))

    def forward(self, inputs: Tensor) -> Tensor:
        weight: Tensor = self.weight
        bias: Tensor = self.bias
        if self.normalise:
            # The gain and offset are folded into the weights, which are fewer than a batch's activations.
            inputs = _standardised(inputs)
            bias = bias.baddbmm(self.offset, weight.mT if self.transposed else weight)
            weight = weight * (self.gain if self.transposed else self.gain.mT)
        if inputs.dim() == 2:
            inputs = inputs.expand(weight.shape[0], -1, -1)
        return _affine(inputs, weight.mT if self.transposed else weight, bias, self.transposed)

    def squared_gradient_norms(self, inputs: Tensor, gradient: Tensor) -> Tensor:
        """For each row, the squared norm of its own gradient in this layer, given the gradient at the outputs. [K, B].

        One row's gradient in the weight is an outer product, so its norm is the product of the two vectors' norms.
        """
        squares: Tensor | int = 0
        if self.normalise:
            standard = _standardised(inputs)
            input_gradient = gradient @ (self.weight if self.transposed else self.weight.mT)
            squares = (input_gradient.square() * (standard.square() + 1)).sum(dim=-1)
            inputs = self.offset.addcmul(standard, self.gain)
        return squares + gradient.square().sum(dim=-1) * (inputs.square().sum(dim=-1) + 1)


def _standardised(inputs: Tensor) -> Tensor:
    ones = inputs.new_ones(inputs.shape[-1])  # The CPU kernel is slower with no gain at all.
    return layer_norm(inputs, ones.shape, ones, 0 * ones)


def _affine(inputs: Tensor, weight: Tensor, bias: Tensor, few_outputs: bool) -> Tensor:
    """inputs [K, B, I] @ weight [K, I, O] + bias [K, 1, O]."""
    if not inputs.is_cpu or torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu"):
        return bias.baddbmm(inputs, weight)
    if IS_RECORDED.get() and prefers_onednn():  # Compiled code then has a product that suits any layout.
        return bias.baddbmm(inputs, weight)
    few_outputs = few_outputs and weight.shape[2] <= THIN
    if torch._C._are_functorch_transforms_active():
        # Under `vmap`, `baddbmm` would split into a product and a sum that each allocate.
        if few_outputs and weight.shape[2] == 1 and torch.is_grad_enabled():
            return (inputs * weight.mT).sum(dim=-1, keepdim=True) + bias
        return weight.mT.bmm(inputs.mT).mT + bias if few_outputs else inputs.bmm(weight).add_(bias)
    if not (few_outputs or _suits_onednn(inputs, weight)):
        return bias.baddbmm(inputs, weight)
    return _TunedAffine.apply(inputs, weight, bias) if torch.is_grad_enabled() else _product(inputs, weight, bias)


class _TunedAffine(torch.autograd.Function):
    """Autograd's own backward pass would pick slow layouts for a thin layer, and never oneDNN."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        return _product(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        to_inputs, to_weight, to_bias = ctx.needs_input_grad
        gradient = gradient.contiguous()
        # Gradients are on while a second derivative is being prepared, and oneDNN has none.
        product = torch.bmm if torch.is_grad_enabled() else _product
        of_inputs = of_weight = None
        if to_inputs:
            of_inputs = gradient * weight.mT if gradient.shape[2] == 1 else product(gradient, weight.mT)
        if to_weight:
            transposed = weight.mT.is_contiguous()
            of_weight = product(gradient.mT, inputs).mT if transposed else product(inputs.mT, gradient)
        return of_inputs, of_weight, gradient.sum(dim=1, keepdim=True) if to_bias else None


def _product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """[K, M, I] @ [K, I, O] + [K, 1, O], without gradients."""
    if _suits_onednn(left, right):
        linear = torch.ops.mkldnn._linear_pointwise.default
        # oneDNN could apply a ReLU too, but its own turns NaN into 0, which would hide a diverging run.
        members = []
        for k in range(len(left)):
            members.append(linear(left[k], right[k].T, None if bias is None else bias[k, 0], "none", [], ""))
        return members[0].unsqueeze_(0) if len(members) == 1 else torch.stack(members)
    if bias is None:
        return left.bmm(right)
    return bias.mT.baddbmm(right.mT, left.mT).mT.clone(memory_format=torch.contiguous_format)


def _suits_onednn(left: Tensor, right: Tensor) -> bool:
    if not prefers_onednn() or left.dtype != torch.float32:
        return False
    return left.shape[1] * left.shape[2] * right.shape[2] >= ONEDNN_LEAST_WORK


@functools.cache
def prefers_onednn() -> bool:
    if not torch.backends.mkldnn.is_available():
        return False
    if os.environ.get("OFFLINE_RL_ONEDNN"):
        return os.environ["OFFLINE_RL_ONEDNN"] != "0"
    is_amd = "AMD" in cpu_capabilities().get("cpu_name", "")
    return is_amd and torch.backends.cpu.get_cpu_capability() == "AVX512"


def cpu_capabilities() -> Mapping[str, Any]:
    """Empty where torch is too old to say."""
    return torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}
