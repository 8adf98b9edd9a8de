"""Offline reinforcement learning, from a dataset name to a trained policy.

The names in `__all__` are the whole Python interface. Modules with a leading underscore may change in any release.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from offline_rl._config.errors import OfflineRLError

if TYPE_CHECKING:
    from torchrl.data import TensorDictReplayBuffer

__version__ = "0.1.0"
__all__ = ["OfflineRLError", "load"]


def load(dataset_id: str, *, batch_size: int | None = 256, **options: object) -> TensorDictReplayBuffer:
    """Serve a dataset as a read-only TorchRL replay buffer, fetching it first if needed.

    `options` go to `TensorDictReplayBuffer`: `sampler`, `transform`, `generator`, `prefetch` and so on.
    """
    from offline_rl._data.fetch import fetch
    from offline_rl._replay.buffer import replay_buffer

    return replay_buffer(fetch(dataset_id), batch_size=batch_size, **options)
