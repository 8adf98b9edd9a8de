"""Operations in other terms, from which Inductor makes faster code, or the same code for any real-valued setting.

A rewrite takes the arguments of its operation. It may return `NotImplemented` to leave the operation as it is.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from offline_rl._train.compiled.packing import joined, joined_copy, neighbours, spread_over
from offline_rl._train.compiled.products import product, suits_product

aten = torch.ops.aten
Tensors = list[Tensor]
# Giles 2010, "Approximating the erfinv function": polynomials for float32, highest power first.
_ERFINV_CENTRE = (
    *(2.81022636e-08, 3.43273939e-07, -3.5233877e-06, -4.39150654e-06, 0.00021858087),
    *(-0.00125372503, -0.00417768164, 0.246640727, 1.50140941),
)
_ERFINV_TAILS = (
    *(-0.000200214257, 0.000100950558, 0.00134934322, -0.00367342844, 0.00573950773),
    *(-0.0076224613, 0.00943887047, 1.00167406, 2.83297682),
)


def _adam(
    weights: Tensors,
    gradients: Tensors,
    means: Tensors,
    squares: Tensors,
    largest_squares: Tensors,
    counts: Tensors,
    *,
    lr: float | Tensor,
    beta1: float,
    beta2: float,
    weight_decay: float,
    eps: float,
    amsgrad: bool,
    maximize: bool,
    decoupled: bool = False,
    **_: Any,
) -> None:
    for part in neighbours(weights, means, squares, counts):
        weight, mean, square = (joined(tensors[part]) for tensors in (weights, means, squares))
        gradient = -joined_copy(gradients[part]) if maximize else joined_copy(gradients[part])
        if weight_decay and decoupled:
            weight.mul_(1 - lr * weight_decay)
        elif weight_decay:
            gradient = gradient + weight * weight_decay
        mean.add_((gradient - mean) * (1 - beta1))
        square.add_((gradient.square() - square) * (1 - beta2))
        if amsgrad:
            largest = joined(largest_squares[part])
            square = largest.copy_(largest.maximum(square))
        count = joined(counts[part]).view(len(counts[part]), -1)[:, 0].double()
        factors = _computed_once(lr / (1 - beta1**count), (1 - beta2**count).rsqrt())
        rate, correction = (spread_over(weights[part], factor.to(weight.dtype)) for factor in factors)
        weight.sub_(rate * mean / (square.sqrt() * correction + eps))


def _computed_once(*tensors: Tensor) -> tuple[Tensor, ...]:
    """Inductor stores what is stacked. Otherwise it would compute these again for each number that they meet."""
    return torch.stack(tensors).unbind()


def _add_to_each(tensors: Tensors, number: float) -> None:
    for part in neighbours(tensors):
        joined(tensors[part]).add_(number)


def _follow(targets: Tensors, followed: Tensors, rate: float) -> None:
    for part in neighbours(targets, followed):
        joined(targets[part]).lerp_(joined(followed[part]), rate)


def _affine(bias: Tensor, left: Tensor, right: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    """The bias then joins the loop of the activation."""
    return left.bmm(right) + bias if beta == alpha == 1 else NotImplemented


def _product(left: Tensor, right: Tensor) -> Tensor:
    """With a side of one, it is a loop that joins its neighbours."""
    if left.shape[2] == 1:
        return (left * right).contiguous()
    if right.shape[2] == 1:
        return (left * right.mT).sum(dim=2, keepdim=True)
    if left.shape[1] == 1:
        return (left.mT * right).sum(dim=1, keepdim=True)
    return product(left, right) if suits_product(left, right) else NotImplemented


def _single_product(left: Tensor, right: Tensor) -> Tensor:
    return left[None].bmm(right[None])[0] if suits_product(left, right) else NotImplemented


def _single_affine(bias: Tensor, left: Tensor, right: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    return left.mm(right) + bias if beta == alpha == 1 and suits_product(left, right) else NotImplemented


@torch.library.custom_op("offline_rl::put", mutates_args=["table"])
def _put(table: Tensor, places: Tensor, rows: Tensor) -> None:
    table.index_put_((places,), rows)


def _put_rows(table: Tensor, indices: list[Tensor | None], rows: Tensor, accumulate: bool = False) -> Tensor:
    """Inductor's deterministic `index_put_` copies the whole table, twice. It leaves an operation of ours alone."""
    places = indices[0]
    if accumulate or len(indices) > 1 or places is None or places.dtype != torch.int64:
        return NotImplemented
    _put(table, places, rows)
    return table


def _erfinv(values: Tensor) -> Tensor:
    """Inductor's own takes one number at a time."""
    if values.dtype != torch.float32:
        return NotImplemented
    distance = -((1 - values) * (1 + values)).log()
    centre = _polynomial(_ERFINV_CENTRE, distance - 2.5)
    tails = _polynomial(_ERFINV_TAILS, distance.sqrt() - 3)
    return torch.where(distance < 5, centre, tails) * values


def _polynomial(coefficients: tuple[float, ...], values: Tensor) -> Tensor:
    total: Any = coefficients[0]
    for coefficient in coefficients[1:]:
        total = total * values + coefficient
    return total


REWRITES: dict[Any, Callable[..., Any]] = {
    aten._fused_adam_.default: _adam,
    aten._fused_adam_.tensor_lr: _adam,
    aten._fused_adamw_.default: partial(_adam, decoupled=True),
    aten._fused_adamw_.tensor_lr: partial(_adam, decoupled=True),
    aten._foreach_add_.Scalar: _add_to_each,
    aten._foreach_lerp_.Scalar: _follow,
    aten.baddbmm.default: _affine,
    aten.bmm.default: _product,
    aten.mm.default: _single_product,
    aten.addmm.default: _single_affine,
    aten.index_put_.default: _put_rows,
    aten.erfinv.default: _erfinv,
    aten.lift_fresh.default: torch.clone,
    aten.rsub.Scalar: lambda values, number, alpha=1: values * -alpha + number,
}

WITH_TENSORS: dict[Any, Any] = {aten.pow.Scalar: aten.pow.Tensor_Tensor}
"""For an operation that is given a Python number, the form of it that takes a tensor there."""
for _name in ("add", "sub", "mul", "div", "add_", "sub_", "mul_", "div_"):
    WITH_TENSORS[getattr(aten, _name).Tensor] = getattr(aten, _name).Tensor
for _name in ("mul", "div", "lt", "le", "gt", "ge", "lerp", "lerp_"):
    WITH_TENSORS[getattr(aten, _name).Scalar] = getattr(aten, _name).Tensor
for _name in ("clamp", "clamp_min", "clamp_max", "clamp_", "clamp_min_", "clamp_max_"):
    WITH_TENSORS[getattr(aten, _name).default] = getattr(aten, _name).Tensor
