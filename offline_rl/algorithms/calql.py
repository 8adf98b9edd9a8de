"""Calibrated Q-learning (Nakamoto et al. 2023): CQL that pushes no policy action below the logged return."""

import math

import torch
from torch import Tensor

from offline_rl._core.batch import Batch, BatchSpec
from offline_rl.algorithms.cql import CQL


class CalQL(CQL):
    needs = BatchSpec(fields=("next", "return_to_go"))

    def proposal_floor(self, batch: Batch) -> Tensor:
        floor = batch["return_to_go"].expand(-1, self.settings.proposals)
        return torch.cat([torch.full_like(floor, -math.inf), floor, floor], dim=1)
