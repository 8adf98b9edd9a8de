"""A number as a distribution over fixed bins, whose target splits its mass between the two nearest."""

import torch
from torch import Tensor, nn


def widened(values: Tensor) -> Tensor:
    """At least float32, which logits need under `precision=bfloat16`."""
    return values.to(torch.promote_types(values.dtype, torch.float32))


class TwoHot(nn.Module):
    bins: Tensor

    def __init__(self, positive_bins: Tensor) -> None:
        """The bins are these, their negatives and 0."""
        super().__init__()
        self.register_buffer("bins", torch.cat([-positive_bins.flip(0), torch.zeros(1), positive_bins]))

    def mean(self, logits: Tensor) -> Tensor:
        """[..., bins] -> [...]. Mirrored bins are subtracted first, since the outer ones may be huge."""
        probabilities, half = widened(logits).softmax(dim=-1), len(self.bins) // 2
        excess = probabilities[..., half + 1 :] - probabilities[..., :half].flip(-1)
        return (excess * self.bins[half + 1 :]).sum(dim=-1)

    def loss(self, logits: Tensor, *targets: Tensor) -> Tensor:
        """The cross-entropy to each target [...], summed over the targets. Those past the outer bins are clipped."""
        bins = self.bins
        values = torch.stack(targets, dim=-1).maximum(bins[0]).minimum(bins[-1])
        upper = torch.searchsorted(bins, values).clamp(1, len(bins) - 1)
        share = (values - bins[upper - 1]) / (bins[upper] - bins[upper - 1])
        log_probabilities = widened(logits).log_softmax(dim=-1).gather(-1, torch.cat([upper - 1, upper], dim=-1))
        return -(log_probabilities * torch.cat([1 - share, share], dim=-1)).sum(dim=-1)
