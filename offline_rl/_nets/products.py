"""Batched matrix products, by the faster of the two libraries that torch ships for this processor.

Torch's default, MKL, leaves an AMD processor's AVX-512 unused. oneDNN uses it, and is twice as fast there. The choice
follows from the processor and the sizes, never from a timing, so that a run can be repeated bit for bit.
"""

import functools
import os

import torch
from torch import Tensor

# Multiplications in one product, below which oneDNN's set-up costs more than it saves.
LEAST_WORK = 3 * 2**20


@functools.cache
def prefers_onednn() -> bool:
    if not torch.backends.mkldnn.is_available():
        return False
    if chosen := os.environ.get("OFFLINE_RL_ONEDNN"):
        return chosen != "0"
    is_amd = "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")
    return is_amd and torch.backends.cpu.get_cpu_capability() == "AVX512"


def _suits_onednn(left: Tensor, right: Tensor) -> bool:
    if torch.compiler.is_compiling():  # An exported policy must hold portable operations.
        return False
    large = left.shape[1] * left.shape[2] * right.shape[2] >= LEAST_WORK
    return large and left.is_cpu and left.dtype == torch.float32 and prefers_onednn()


def _by_onednn(left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
    linear = torch.ops.mkldnn._linear_pointwise.default
    members = [
        linear(left[k], right[k].T, None if bias is None else bias[k, 0], "none", [], "") for k in range(len(left))
    ]
    return members[0][None] if len(members) == 1 else torch.stack(members)


def product(left: Tensor, right: Tensor) -> Tensor:
    """[K, M, I], [K, I, O] -> [K, M, O], without gradients."""
    return _by_onednn(left, right, None) if _suits_onednn(left, right) else left.bmm(right)


def rectified_layer(inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """relu(inputs @ weight + bias), without gradients."""
    # oneDNN could apply the ReLU too, but its own turns NaN into 0, which would hide a diverging run.
    return (_by_onednn(inputs, weight, bias) if _suits_onednn(inputs, weight) else bias.baddbmm(inputs, weight)).relu_()
