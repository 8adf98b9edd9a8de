"""Conservative Q-learning for discrete actions: double DQN, with the penalty summed over every choice."""

from typing import Any

from offline_rl._core.batch import Batch
from offline_rl._core.errors import OfflineRLError
from offline_rl._core.random import Random
from offline_rl.algorithms.base import Losses
from offline_rl.algorithms.dqn import DQN
from offline_rl.nets import Spaces
from offline_rl.nets.actors import chosen

AUTOMATIC_WEIGHT = 1
CONTINUOUS_ONLY = ("target_gap", "gap_floor", "soft_backup", "max_backup", "warm_start_steps")


class DiscreteCQL(DQN):
    settings: Any  # CQL's.

    @classmethod
    def check(cls, settings: Any, spaces: Spaces) -> None:
        for key in CONTINUOUS_ONLY:
            if getattr(settings, key) != type(settings).model_fields[key].default:
                raise OfflineRLError(f"The actions are discrete, and {key} is for continuous ones. Leave it out.")

    def losses(self, batch: Batch, noise: Random) -> Losses:
        weight, temperature = self.settings.conservative_weight, self.settings.penalty_temperature
        q = chosen(values := self.critics.values(batch["observation"]), batch["action"])
        gap = (temperature * (values / temperature).logsumexp(dim=-1) - q).mean()
        losses = {}
        if self.fits_td_target:
            losses["td_loss"] = self.td_loss(q - self.td_target(batch, noise)).sum(dim=0).mean()
        losses["conservative_loss"] = (AUTOMATIC_WEIGHT if isinstance(weight, str) else weight) * len(q) * gap
        return losses, {"q": q.detach().mean(), "gap": gap.detach()}
