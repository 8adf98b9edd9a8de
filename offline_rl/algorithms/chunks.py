"""Action chunks: a policy chooses several consecutive actions at once, and then takes them in turn."""

import dataclasses
from typing import Annotated, ClassVar

import torch
from pydantic import Field
from torch import Tensor

from offline_rl._core.batch import Batch
from offline_rl._core.errors import OfflineRLError
from offline_rl._core.random import Random
from offline_rl._core.values import Whole
from offline_rl._settings.schema import Settings
from offline_rl.nets import Actor, Spaces
from offline_rl.nets.actors import State


class ChunkSettings(Settings):
    SIZES: ClassVar = ("action_chunk",)

    action_chunk: Annotated[int, Field(ge=1, le=1000), Whole] = 1
    """Continuous actions that the policy chooses at once, and takes in turn before it looks again."""


def check_chunks(settings: ChunkSettings, spaces: Spaces) -> None:
    if settings.action_chunk > 1 and spaces.action_parts:
        raise OfflineRLError("Only actions that are all numbers can be chunked. Set action_chunk=1.")
    if settings.action_chunk > 1 and getattr(settings, "n_step", 1) > 1:
        raise OfflineRLError("With action chunks, a TD target already spans the chunk. Set n_step=1.")


def chunk_spaces(spaces: Spaces, steps: int) -> Spaces:
    return dataclasses.replace(spaces, action_size=steps * spaces.action_size)


def chunk_error(ours: Tensor, target: Tensor, batch: Batch) -> Tensor:
    """The mean squared error, without the actions that lie past an episode's end."""
    if (mask := batch.get("chunk_mask", None)) is None:
        return (ours - target).square().mean()
    return ((ours - target).square().unflatten(-1, (mask.shape[-1], -1)).mean(dim=-1) * mask).sum() / mask.sum()


def chunked(actor: Actor, spaces: Spaces, steps: int) -> Actor:
    return actor if steps == 1 else _ChunkedActor(actor, spaces.action_size, steps)


class _ChunkedActor(Actor):
    def __init__(self, actor: Actor, action_size: int, steps: int) -> None:
        super().__init__()
        self.actor, self.action_size, self.steps = actor, action_size, steps

    def forward(self, *inputs: Tensor) -> Tensor:
        """The whole chunk."""
        return self.actor(*inputs)

    def initial_state(self, count: int) -> State:
        queue = torch.zeros(count, (self.steps - 1) * self.action_size)
        return {"queue": queue, "left": torch.zeros(count, 1, dtype=torch.int64)}

    def step(
        self, observation: Tensor, reward: Tensor, state: State, random: Random, explore: bool
    ) -> tuple[Tensor, State]:
        fresh, _ = self.actor.step(observation, reward, {}, random, explore)
        is_empty, size = state["left"] == 0, self.action_size
        chunk = torch.where(is_empty, fresh, torch.cat([state["queue"], fresh[:, :size]], dim=1))
        return chunk[:, :size], {"queue": chunk[:, size:], "left": torch.where(is_empty, self.steps, state["left"]) - 1}
