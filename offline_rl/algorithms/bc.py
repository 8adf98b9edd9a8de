"""Behaviour cloning: squared error on continuous actions, cross-entropy on discrete ones."""

import dataclasses

from torch.nn.functional import mse_loss, nll_loss

from offline_rl._core.batch import Batch, BatchSpec
from offline_rl._core.random import Random
from offline_rl._settings.limits import ActionLimitSettings
from offline_rl._settings.schema import ActorSettings, OfflineSettings
from offline_rl.algorithms.base import Algorithm, Losses, Metrics, action_errors
from offline_rl.algorithms.shared import (
    ChunkSettings,
    ImageSettings,
    UndiscountedSettings,
    check_chunks,
    chunk_error,
    chunk_spaces,
    chunked,
)
from offline_rl.nets import CategoricalActor, DeterministicActor, Spaces


class BCSettings(
    ActionLimitSettings, UndiscountedSettings, ImageSettings, ChunkSettings, ActorSettings, OfflineSettings
):
    """The defaults are CORL's."""


class BC(Algorithm):
    settings: BCSettings
    actions = ("continuous", "discrete")
    needs = BatchSpec(fields=())
    uses_rewards = False

    def __init__(self, settings: BCSettings, spaces: Spaces) -> None:
        super().__init__(settings, spaces)
        steps = settings.action_chunk
        kind = CategoricalActor if spaces.discrete else DeterministicActor
        self.actor = chunked(kind(chunk_spaces(spaces, steps), self.actor_architecture), spaces, steps)
        if steps > 1:
            self.needs = dataclasses.replace(self.needs, chunk=steps)

    @classmethod
    def check(cls, settings: BCSettings, spaces: Spaces) -> None:
        check_chunks(settings, spaces)

    def losses(self, batch: Batch, noise: Random) -> Losses:
        predicted = self.actor(batch["observation"])
        if self.needs.chunk > 1:
            return {"actor_loss": chunk_error(predicted, batch["action"], batch)}, {}
        loss = nll_loss if self.spaces.discrete else mse_loss
        return {"actor_loss": loss(predicted, batch["action"])}, {}

    def validation_errors(self, batch: Batch, random: Random) -> Metrics:
        if self.needs.chunk > 1:
            return {"action_error": action_errors(self.actor(batch["observation"]), batch["action"])}
        return super().validation_errors(batch, random)
