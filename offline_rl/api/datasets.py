"""Fetching, describing, deriving and removing datasets."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torchrl.data import TensorDictReplayBuffer


__all__ = ["load"]


def load(
    dataset_id: str, *, batch_size: int | None = 256, sequence_length: int | None = None, **options: object
) -> TensorDictReplayBuffer:
    """Serve a dataset as a read-only TorchRL replay buffer, fetching it first if needed.

    With `sequence_length`, a batch is [batch_size, sequence_length] consecutive steps, each row from one episode.
    `options` go to `TensorDictReplayBuffer`: `sampler`, `transform`, `generator`, `prefetch` and so on.
    """
    from offline_rl._replay.buffer import replay_buffer
    from offline_rl._sources.fetch import fetch
    from offline_rl._store.integrity import check_for_training

    check_for_training(store := fetch(dataset_id))
    return replay_buffer(store, sequence_length, batch_size=batch_size, **options)
