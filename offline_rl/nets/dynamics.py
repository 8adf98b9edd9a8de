"""The network of a learned model of the dynamics."""

from typing import NamedTuple

from torch import Tensor, nn

from offline_rl.nets.linear import EnsembleLinear
from offline_rl.nets.mlp import MLP

LOWEST_LOG_STD = -6
HIGHEST_LOG_STD = 2


class Prediction(NamedTuple):
    mean: Tensor  # [K, B, numbers]
    log_std: Tensor  # [K, B, numbers]
    logits: Tensor  # [K, B, logits]

    def gaussian_loss(self, targets: Tensor) -> Tensor:
        """The negative log-likelihood, weighted by the spread so that hard rows still count (Seitzer et al. 2022)."""
        std = self.log_std.exp()
        return std.detach() * (((self.mean - targets) / std).square() / 2 + self.log_std)


class DynamicsEnsemble(nn.Module):
    """K networks, each of which gives a Gaussian over some standardised numbers, and some logits."""

    def __init__(self, inputs: int, numbers: int, logits: int, width: int, layers: int, members: int) -> None:
        super().__init__()
        self.sizes = [numbers, numbers, logits]
        self.body = MLP(
            inputs,
            sum(self.sizes),
            width,
            layers,
            members=members,
            activation="silu",
            last_gain=0.1,
            initialisation="orthogonal",
        )
        self.line = EnsembleLinear(members, inputs, sum(self.sizes), normalise=False)

    def forward(self, inputs: Tensor) -> Prediction:
        """inputs [B, I], which the members share, or [K, B, I]."""
        mean, spread, logits = (self.body(inputs) + self.line(inputs)).split(self.sizes, dim=-1)
        # An output of 0 gives a standard deviation of about 1.
        log_std = LOWEST_LOG_STD + (HIGHEST_LOG_STD - LOWEST_LOG_STD) * (spread + 1).sigmoid()
        return Prediction(mean, log_std, logits)
