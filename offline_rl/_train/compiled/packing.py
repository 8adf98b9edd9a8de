"""Moving tensors side by side into one block of memory, so that one loop can update them all."""

import itertools
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.weak import WeakIdKeyDictionary

from offline_rl._train.updater import Updater
from offline_rl.algorithms.base import TargetAlgorithm

# Each tensor takes whole blocks of this many numbers, which keeps it aligned as torch's own are.
BLOCK = 16
_previous = WeakIdKeyDictionary()
"""For each packed tensor, the `id` of the one before it."""


def pack_state(updater: Updater) -> None:
    """Of each of Adam's groups, and of the target networks. Adam's state is made now, if it has none yet."""
    optimiser = updater.optimiser
    if isinstance(updater.algorithm, TargetAlgorithm):
        _pack(updater.algorithm._targets_and_followed[0])
    if type(optimiser) not in (torch.optim.Adam, torch.optim.AdamW):
        return
    for group in optimiser.param_groups:
        # Adam's other forms read their counts on the host.
        group.update(fused=True, foreach=None)
        moments = ["exp_avg", "exp_avg_sq", *["max_exp_avg_sq"] * group["amsgrad"]]
        for weight in group["params"]:
            if not optimiser.state[weight]:
                optimiser.state[weight] = {name: torch.zeros_like(weight) for name in moments}
                optimiser.state[weight]["step"] = torch.zeros((), dtype=torch.float32, device=weight.device)
        _pack(group["params"])
        for name in ("step", *moments):
            _pack([optimiser.state[weight][name] for weight in group["params"]])


@torch.no_grad()
def _pack(tensors: Sequence[Tensor]) -> None:
    movable = [tensor for tensor in tensors if _is_movable(tensor)]
    if not movable:
        return
    sizes = [BLOCK * _blocks_in(tensor) for tensor in movable]
    for tensor, place in zip(movable, movable[0].new_zeros(sum(sizes)).split(sizes), strict=True):
        tensor.data = place[: tensor.numel()].view_as(tensor).copy_(tensor)
    for previous, tensor in itertools.pairwise(movable):
        _previous[tensor] = id(previous)


def _is_movable(tensor: Tensor) -> bool:
    """Another tensor on the same memory would be left behind. The storage's Python object counts as one user."""
    is_alone = torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) <= 2
    return is_alone and tensor.dtype == torch.float32 and tensor.is_contiguous()


def _blocks_in(tensor: Tensor) -> int:
    return math.ceil(tensor.numel() / BLOCK)


def neighbours(*lists: Sequence[Tensor]) -> Iterator[slice]:
    """The stretches of positions whose tensors were packed side by side, in every one of the lists."""
    start = 0
    for stop in range(1, len(lists[0]) + 1):
        if stop == len(lists[0]) or any(_previous.get(tensors[stop]) != id(tensors[stop - 1]) for tensors in lists):
            yield slice(start, stop)
            start = stop


@_disable_current_modes()
def joined(tensors: Sequence[Tensor]) -> Tensor:
    """Neighbours as one tensor [blocks, BLOCK] on the same memory. A tensor alone stays as it is."""
    if len(tensors) == 1:
        return tensors[0]
    return tensors[0].detach().as_strided((sum(map(_blocks_in, tensors)), BLOCK), (BLOCK, 1))


def joined_copy(tensors: Sequence[Tensor]) -> Tensor:
    """Any tensors, laid out as `joined` lays out neighbours."""
    if len(tensors) == 1:
        return tensors[0]
    parts = []
    for tensor in tensors:
        parts.append(tensor.reshape(-1))
        if tensor.numel() % BLOCK:
            parts.append(tensor.new_zeros(-tensor.numel() % BLOCK))
    return torch.cat(parts).view(-1, BLOCK)


def spread_over(tensors: Sequence[Tensor], values: Tensor) -> Tensor:
    """A value for each of the neighbours, in a shape that broadcasts over `joined`."""
    if len(tensors) == 1:
        return values[0]
    with _disable_current_modes():
        owners = torch.repeat_interleave(torch.tensor(list(map(_blocks_in, tensors)))).to(values.device)
    return torch.ops.aten._unsafe_index(values, [owners])[:, None]
