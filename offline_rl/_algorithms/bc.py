"""Behaviour cloning: squared error on continuous actions, cross-entropy on discrete ones."""

import torch
from torch.nn.functional import mse_loss, nll_loss

from offline_rl._algorithms.adam import Adam
from offline_rl._algorithms.base import EVERYTHING, Algorithm, Due, Losses
from offline_rl._batch import Batch
from offline_rl._config.settings import BCSettings
from offline_rl._nets.encoder import Shapes
from offline_rl._nets.heads import Actor, CategoricalActor


class BC(Algorithm):
    def __init__(self, settings: BCSettings, shapes: Shapes, generator: torch.Generator) -> None:
        super().__init__(settings, shapes, generator)
        kind = CategoricalActor if shapes.discrete else Actor
        self.actor = kind(shapes, settings.hidden_width, settings.actor_layers)
        self.actor.initialise(generator, last_gain=0.01)
        self.optimiser = Adam(actor=(self.actor.parameters(), settings.actor_learning_rate))

    def losses(self, batch: Batch, noise: None, due: Due = EVERYTHING) -> Losses:
        if self.actor.shapes.discrete:
            return {"actor_loss": nll_loss(self.actor(batch.observation), batch.action)}, {}
        return {"actor_loss": mse_loss(self.actor.act(batch.observation), batch.action)}, {}
