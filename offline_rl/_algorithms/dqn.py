"""Deep Q-learning (Mnih et al. 2015), with the double backup (van Hasselt, Guez and Silver 2016)."""

import torch
from torch import Tensor
from torch.nn.functional import huber_loss

from offline_rl._algorithms.adam import Adam
from offline_rl._algorithms.base import EVERYTHING, CriticAlgorithm, Due, Losses
from offline_rl._batch import Batch
from offline_rl._config.settings import CriticSettings, DQNSettings
from offline_rl._nets.encoder import Shapes
from offline_rl._nets.heads import Actor, DiscreteCritics


class DQN(CriticAlgorithm):
    critics: DiscreteCritics

    def __init__(self, settings: CriticSettings, shapes: Shapes, generator: torch.Generator) -> None:
        super().__init__(settings, shapes, generator)
        self.double_backup = settings.double_backup if isinstance(settings, DQNSettings) else True
        self.critics = DiscreteCritics(shapes, settings.hidden_width, settings.critic_layers)
        self.critics.initialise(generator)
        self.target_critics = self.target_of(self.critics)
        self.optimiser = Adam(critics=(self.critics.parameters(), settings.critic_learning_rate))

    @property
    def actor(self) -> Actor:  # type: ignore[override]
        return self.critics

    def next_value(self, batch: Batch, noise: None) -> Tensor:
        if self.double_backup:
            return self.target_critics(batch.next_observation, self.critics.act(batch.next_observation))[0]
        return self.target_critics.outputs(batch.next_observation)[0].amax(dim=-1)

    def error_loss(self, error: Tensor) -> Tensor:
        return huber_loss(error, torch.zeros_like(error), reduction="none")

    def error_size(self, error: Tensor) -> Tensor:
        return error.abs().clamp(max=1)

    def losses(self, batch: Batch, noise: None, due: Due = EVERYTHING) -> Losses:
        return self.td_losses(batch, noise, due)
