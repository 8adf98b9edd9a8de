"""SAC-N and EDAC (An, Moon, Kim and Song 2021): offline SAC, made cautious by the minimum of many critics."""

from typing import ClassVar

import torch
from torch import Tensor

from offline_rl._core.batch import Batch
from offline_rl._core.errors import OfflineRLError
from offline_rl._core.values import NonNegative
from offline_rl._settings.schema import CriticSettings, OfflineSettings
from offline_rl.algorithms.base import Losses
from offline_rl.algorithms.entropy import EntropySettings
from offline_rl.algorithms.sac import SAC
from offline_rl.nets import Spaces


class SACNSettings(CriticSettings, EntropySettings, OfflineSettings):
    """The defaults are the paper's for HalfCheetah. On Hopper it takes 500 critics, and 50 for EDAC."""

    DEFAULTS: ClassVar = {
        "steps": 3_000_000,
        "critics": 10,
        "actor_layers": 3,
        "critic_layers": 3,
        "normalize_observations": False,
    }


class SACN(SAC):
    settings: SACNSettings  # type: ignore[assignment]


class EDACSettings(SACNSettings):
    diversity_weight: NonNegative = 1
    """Weight of the term that turns the critics' gradients in the action away from one another; the paper's η."""


class EDAC(SACN):
    settings: EDACSettings

    @classmethod
    def check(cls, settings: EDACSettings, spaces: Spaces) -> None:
        if settings.critics == 1:
            raise OfflineRLError("EDAC makes critics differ, so it needs at least two. Raise `critics`.")

    def td_losses(self, batch: Batch, noise: Tensor) -> Losses:
        """One pass through the critics serves the TD loss and their gradients."""
        count = self.critics.members
        observations, actions = (batch[key].expand(count, -1, -1) for key in ("observation", "action"))
        q, pull_back = torch.func.vjp(lambda own: self.critics(observations, own, per_member=True), actions)  # type: ignore[misc]
        (slopes,) = pull_back(torch.ones_like(q))
        directions = slopes / (torch.linalg.vector_norm(slopes, dim=-1, keepdim=True) + 1e-10)
        # The sum over pairs of different critics, without the matrix of all pairs.
        alignment = (directions.sum(dim=0).square().sum() - directions.square().sum()) / q.shape[1]
        losses = {"diversity_loss": self.settings.diversity_weight * alignment / (count - 1)}
        if not self.fits_td_target:
            return losses, {}
        td_loss = self.td_loss(q - self.td_target(batch, noise)).sum(dim=0).mean()
        return losses | {"td_loss": td_loss}, {"q": q.detach().mean()}
