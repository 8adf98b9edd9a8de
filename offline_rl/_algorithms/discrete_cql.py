"""Conservative Q-learning for discrete actions: double DQN, with the penalty summed over every choice."""

from offline_rl._algorithms.base import EVERYTHING, Due, Losses
from offline_rl._algorithms.dqn import DQN
from offline_rl._batch import Batch
from offline_rl._config.settings import CQLSettings
from offline_rl._nets.heads import chosen

AUTOMATIC_WEIGHT = 1


class DiscreteCQL(DQN):
    settings: CQLSettings

    def losses(self, batch: Batch, noise: None, due: Due = EVERYTHING) -> Losses:
        weight, temperature = self.settings.conservative_weight, self.settings.penalty_temperature
        q = chosen(values := self.critics.outputs(batch.observation), batch.action)
        gap = (temperature * (values / temperature).logsumexp(dim=-1) - q).mean()
        losses = {"td_loss": self.error_loss(q - self.td_target(batch, noise)).mean()} if due.td else {}
        losses["conservative_loss"] = (AUTOMATIC_WEIGHT if weight == "auto" else weight) * gap
        return losses, {"q": q.detach().mean(), "gap": gap.detach()}
