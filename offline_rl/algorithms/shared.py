"""What several algorithms share: groups of settings, and policies that choose a chunk of actions at once."""

import dataclasses
from typing import Annotated, ClassVar

import torch
from pydantic import Field
from torch import Tensor

from offline_rl._core.batch import Batch
from offline_rl._core.errors import OfflineRLError
from offline_rl._core.random import Random
from offline_rl._core.values import Nullable, Whole
from offline_rl._settings.schema import OnlineSettings, Settings
from offline_rl.nets import Actor, Spaces
from offline_rl.nets.actors import State


class UndiscountedSettings(Settings):
    """For an algorithm that only imitates. It has no setting `discount`, and its logged returns use this constant."""

    discount: ClassVar[float] = 0.99  # type: ignore[misc]


class ContinuousSettings(OnlineSettings):
    """For an algorithm with no discrete form, and so with no settings for random choices."""

    epsilon: ClassVar[float] = 0.05  # type: ignore[misc]
    epsilon_env_steps: ClassVar[int] = 0  # type: ignore[misc]


class ImageSettings(Settings):
    image_size: Annotated[Annotated[int, Field(ge=1, le=4096), Whole] | None, Nullable] = None
    """Make images grey, and shrink each side to at most this, before the convolutions; `null` leaves them alone."""


class ChunkSettings(Settings):
    SIZES: ClassVar = ("action_chunk",)

    action_chunk: Annotated[int, Field(ge=1, le=1000), Whole] = 1
    """Continuous actions that the policy chooses at once, and takes in turn before it looks again."""


def check_chunks(settings: ChunkSettings, spaces: Spaces) -> None:
    if settings.action_chunk > 1 and spaces.action_parts:
        raise OfflineRLError("Only actions that are all numbers can be chunked. Set action_chunk=1.")


def chunk_spaces(spaces: Spaces, steps: int) -> Spaces:
    return dataclasses.replace(spaces, action_size=steps * spaces.action_size)


def chunk_error(predicted: Tensor, target: Tensor, batch: Batch) -> Tensor:
    """The mean squared error, without the actions that lie past an episode's end."""
    squares = (predicted - target).square()
    mask = batch.get("chunk_mask", None)
    if mask is None:
        return squares.mean()
    by_step = squares.unflatten(-1, (mask.shape[-1], -1)).mean(dim=-1)
    return (by_step * mask).sum() / mask.sum()


def chunked(actor: Actor, spaces: Spaces, steps: int) -> Actor:
    """A policy that takes the actor's chunk of so many actions one at a time."""
    return actor if steps == 1 else _ChunkedActor(actor, spaces.action_size, steps)


class _ChunkedActor(Actor):
    def __init__(self, actor: Actor, action_size: int, steps: int) -> None:
        super().__init__()
        self.actor = actor
        self.action_size = action_size
        self.steps = steps

    def forward(self, *inputs: Tensor) -> Tensor:
        """The whole chunk."""
        return self.actor(*inputs)

    def initial_state(self, count: int) -> State:
        queue = torch.zeros(count, (self.steps - 1) * self.action_size)
        return {"queue": queue, "left": torch.zeros(count, 1, dtype=torch.int64)}

    def step(
        self, observation: Tensor, reward: Tensor, state: State, random: Random, explore: bool
    ) -> tuple[Tensor, State]:
        size = self.action_size
        fresh, _ = self.actor.step(observation, reward, {}, random, explore)
        is_empty = state["left"] == 0
        chunk = torch.where(is_empty, fresh, torch.cat([state["queue"], fresh[:, :size]], dim=1))
        left = torch.where(is_empty, self.steps, state["left"]) - 1
        return chunk[:, :size], {"queue": chunk[:, size:], "left": left}
