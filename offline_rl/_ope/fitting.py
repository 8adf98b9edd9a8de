"""How the networks of off-policy evaluation are fitted."""

import copy
import dataclasses
import math
from collections.abc import Callable, Iterable
from typing import TypeVar

import torch
from torch import Tensor, nn

from offline_rl._core.console import progress

RATE = 8e-3
WARMUP_STEPS = 30
DECAY_SHARE = 2 / 3
VALIDATIONS = 12
PATIENCE = 3
AVERAGED_SHARE = 0.03  # The weights that are kept are a moving average over about this share of the updates.
MOMENTUM = 0.95
SQUARES_MOMENTUM = 0.98
BASIS_EVERY = 40
WIDEST_BASIS = 256
Module = TypeVar("Module", bound=nn.Module)


@dataclasses.dataclass
class _Moments:
    """Of one weight [K, I, O]. `covariances` and `bases` are by the axis, for those that are rotated."""

    mean: Tensor
    squares: Tensor
    covariances: dict[int, Tensor]
    bases: dict[int, Tensor] = dataclasses.field(default_factory=dict)

    def rotated(self, values: Tensor, back: bool = False) -> Tensor:
        for axis, basis in self.bases.items():
            basis = basis.mT if back else basis
            values = basis.mT @ values if axis == 1 else values @ basis
        return values


class Soap:
    """Adam in the eigenbasis of each layer's gradients (Vyas et al. 2024). It needs far fewer updates than Adam."""

    def __init__(self, weights: Iterable[Tensor]) -> None:
        self.steps = 0
        self.moments = {}
        for weight in weights:
            axes = [axis for axis in (1, 2) if weight.shape[1] > 1 and weight.shape[axis] <= WIDEST_BASIS]
            covariances = {axis: weight.new_zeros(len(weight), *[weight.shape[axis]] * 2) for axis in axes}
            self.moments[weight] = _Moments(torch.zeros_like(weight), torch.zeros_like(weight), covariances)

    @torch.no_grad()
    def step(self, rate: float) -> None:
        self.steps += 1
        correction = math.sqrt(1 - SQUARES_MOMENTUM**self.steps) / (1 - MOMENTUM**self.steps)
        for weight, moments in self.moments.items():
            gradient = weight.grad
            if gradient is None:
                continue
            weight.grad = None
            for axis, covariance in moments.covariances.items():
                rows = gradient if axis == 1 else gradient.mT
                covariance.baddbmm_(rows, rows.mT, beta=SQUARES_MOMENTUM)
                if self.steps % BASIS_EVERY == 0 or self.steps in (1, 5, 15):
                    moments.bases[axis] = _eigenvectors(covariance)
            moments.mean.lerp_(gradient, 1 - MOMENTUM)
            moments.squares.lerp_(moments.rotated(gradient).square(), 1 - SQUARES_MOMENTUM)
            # Just after the basis has changed, the squares can be far too small for their direction.
            direction = (moments.rotated(moments.mean) / (moments.squares.sqrt() + 1e-8)).clamp_(-3, 3)
            weight.sub_(moments.rotated(direction, back=True), alpha=rate * correction)


def _eigenvectors(covariance: Tensor) -> Tensor:
    scaled = covariance / covariance.amax(dim=(1, 2), keepdim=True).clamp(min=1e-30)
    # The solver can fail on a matrix with many equal eigenvalues, as an input that never varies gives.
    return torch.linalg.eigh(scaled.double() + torch.linspace(1e-9, 2e-9, scaled.shape[1]).diag())[1].to(covariance)


def fit(label: str, network: Module, steps: int, loss: Callable[[], Tensor], error: Callable[[Module], float]) -> None:
    """Minimise `loss`, which draws a batch. The network is left as it was when its validation `error` was least."""
    optimiser = Soap(network.parameters())
    averaged = copy.deepcopy(network).requires_grad_(False)
    best = copy.deepcopy(averaged.state_dict())
    least_error = error(averaged)
    misses = -VALIDATIONS  # It never gives up before it has learned anything.
    with progress(label, steps, "updates") as report:
        for step in range(1, steps + 1):
            loss().backward()
            optimiser.step(RATE * min(step / WARMUP_STEPS, 1, (1 - (step - 1) / steps) / DECAY_SHARE))
            with torch.no_grad():
                share = 1 / max(min(AVERAGED_SHARE * steps, step / 4), 1)
                torch._foreach_lerp_([*averaged.parameters()], [*network.parameters()], share)
            if (steps - step) % math.ceil(steps / VALIDATIONS) == 0:
                latest = error(averaged)
                misses += 1
                if latest < least_error:
                    least_error = latest
                    best = copy.deepcopy(averaged.state_dict())
                    misses = 0
                if misses == PATIENCE:
                    break
            report(step)
    network.load_state_dict(best)
    network.requires_grad_(False)
