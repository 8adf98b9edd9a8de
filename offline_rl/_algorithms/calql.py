"""Calibrated Q-learning (Nakamoto et al. 2023): CQL that pushes no policy action below the logged return."""

import math

import torch
from torch import Tensor

from offline_rl._algorithms.cql import CQL
from offline_rl._batch import Batch


class CalQL(CQL):
    needs = ("return_to_go",)

    def proposal_floor(self, batch: Batch) -> Tensor:
        floor = batch.return_to_go[:, None].expand(-1, self.settings.proposals)
        return torch.cat([torch.full_like(floor, -math.inf), floor, floor], dim=1)
