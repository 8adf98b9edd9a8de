"""What a sampler hands to an algorithm."""

from typing import NamedTuple

from torch import Tensor


class Batch(NamedTuple):
    """Transitions in training units: observations normalised, actions in [-1, 1], rewards scaled."""

    observation: Tensor  # [B, S]
    action: Tensor  # [B, A]
    reward: Tensor  # [B]
    next_observation: Tensor  # [B, S]
    continues: Tensor  # [B]; 0 after a termination, 1 otherwise, so that a truncated step still bootstraps
