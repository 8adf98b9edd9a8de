"""ReBRAC (Tarasov, Kurenkov, Nikulin and Kolesnikov 2023): TD3 with a cloning penalty in the backup too."""

from torch import Tensor

from offline_rl._algorithms.base import Losses
from offline_rl._algorithms.td3bc import TD3, scaled_mean
from offline_rl._batch import Batch
from offline_rl._config.settings import ReBRACSettings


class ReBRAC(TD3):
    LAYER_NORM = True
    needs = ("next_action",)
    settings: ReBRACSettings

    def next_value(self, batch: Batch, noise: Tensor) -> Tensor:
        action = self.backup_action(batch, noise)
        distance = batch.has_next_action * (action - batch.next_action).square().sum(dim=-1)
        q = self.target_critics(batch.next_observation, action).amin(dim=0)
        return q - self.settings.critic_cloning_weight * distance

    def actor_losses(self, batch: Batch) -> Losses:
        action = self.actor.act(batch.observation)
        q = self.critics(batch.observation, action, frozen=True).min(dim=0).values
        distance = (action - batch.action).square().sum(dim=-1).mean()
        loss = self.settings.actor_cloning_weight * distance - scaled_mean(q)
        return {"actor_loss": loss}, {"cloning": distance.detach()}
