"""Diagonal Gaussians, whose last dimension is the action's, and the two-hot distribution of a number."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

_HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)
ACTION_LIMIT = 0.999


def gaussian_log_density(mean: Tensor, log_std: Tensor, value: Tensor) -> Tensor:
    standardised = (value - mean) * (-log_std).exp()
    return (-0.5 * standardised.square() - (log_std + _HALF_LOG_2PI)).sum(dim=-1)


def squashed_sample(mean: Tensor, log_std: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """tanh(mean + std * noise), and its log density."""
    unsquashed = mean.addcmul(log_std.exp(), noise)
    log_density = -0.5 * noise.square() - (log_std + _HALF_LOG_2PI) - _log_tanh_slope(unsquashed)
    return unsquashed.tanh(), log_density.sum(dim=-1)


def squashed_log_density(mean: Tensor, log_std: Tensor, action: Tensor) -> Tensor:
    # Logged actions often sit exactly on a bound, where atanh is infinite.
    unsquashed = action.clamp(-ACTION_LIMIT, ACTION_LIMIT).atanh()
    return gaussian_log_density(mean, log_std, unsquashed) - _log_tanh_slope(unsquashed).sum(dim=-1)


def _log_tanh_slope(unsquashed: Tensor) -> Tensor:
    """log(1 - tanh(u)^2), in a form that stays finite where tanh rounds to 1."""
    return 2 * (math.log(2) - unsquashed - softplus(-2 * unsquashed))


def at_least_float32(values: Tensor) -> Tensor:
    """Logits need this under `precision=bfloat16`."""
    return values.to(torch.promote_types(values.dtype, torch.float32))


class TwoHot(nn.Module):
    """A number as a distribution over fixed bins. A target splits its mass between the two nearest bins."""

    bins: Tensor

    def __init__(self, positive_bins: Tensor) -> None:
        """The bins are these, their negatives and 0."""
        super().__init__()
        self.register_buffer("bins", torch.cat([-positive_bins.flip(0), torch.zeros(1), positive_bins]))

    def mean(self, logits: Tensor) -> Tensor:
        """[..., bins] -> [...]. Mirrored bins are subtracted first, since the outer ones may be huge."""
        probabilities = at_least_float32(logits).softmax(dim=-1)
        half = len(self.bins) // 2
        excess = probabilities[..., half + 1 :] - probabilities[..., :half].flip(-1)
        return (excess * self.bins[half + 1 :]).sum(dim=-1)

    def loss(self, logits: Tensor, *targets: Tensor) -> Tensor:
        """The cross-entropy to each target [...], summed over the targets. Those past the outer bins are clipped."""
        bins = self.bins
        values = torch.stack(targets, dim=-1).maximum(bins[0]).minimum(bins[-1])
        upper = torch.searchsorted(bins, values).clamp(1, len(bins) - 1)
        share = (values - bins[upper - 1]) / (bins[upper] - bins[upper - 1])
        logs = at_least_float32(logits).log_softmax(dim=-1).gather(-1, torch.cat([upper - 1, upper], dim=-1))
        return -(logs * torch.cat([1 - share, share], dim=-1)).sum(dim=-1)
