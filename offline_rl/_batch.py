"""What a sampler hands to an algorithm."""

from typing import NamedTuple

import torch
from torch import Tensor

ABSENT = torch.empty(0)


class Batch(NamedTuple):
    """Transitions in training units: observations flat and normalised, actions in [-1, 1] or from 0, rewards scaled.

    The TD target is always `reward + discount * continues * V(next_observation)`, over one step or several.
    """

    observation: Tensor  # [B, S]
    action: Tensor  # [B, A], or [B] if discrete
    reward: Tensor  # [B]
    next_observation: Tensor  # [B, S]
    continues: Tensor  # [B]; 0 after a termination, else discount ** (steps - 1), so that a truncated step bootstraps
    # Only for an algorithm that `needs` them:
    next_action: Tensor = ABSENT  # [B, A]
    has_next_action: Tensor = ABSENT  # [B]
    return_to_go: Tensor = ABSENT  # [B]; -inf while the episode is still going on
