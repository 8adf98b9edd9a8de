"""Offline reinforcement learning, from a dataset name to a trained policy.

The names in `__all__` are the whole Python interface. Modules with a leading underscore may change in any release.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal

from offline_rl._config.errors import OfflineRLError

if TYPE_CHECKING:
    from torchrl.data import TensorDictReplayBuffer

__version__ = "0.1.0"
__all__ = ["OfflineRLError", "import_arrays", "load"]


def load(dataset_id: str, *, batch_size: int | None = 256, **options: object) -> TensorDictReplayBuffer:
    """Serve a dataset as a read-only TorchRL replay buffer, fetching it first if needed.

    `options` go to `TensorDictReplayBuffer`: `sampler`, `transform`, `generator`, `prefetch` and so on.
    """
    from offline_rl._data.fetch import fetch
    from offline_rl._replay.buffer import replay_buffer

    return replay_buffer(fetch(dataset_id), batch_size=batch_size, **options)


def import_arrays(
    name: str,
    *,
    observations: Any,
    actions: Any,
    rewards: Any,
    terminations: Any = None,
    truncations: Any = None,
    episode_ids: Any = None,
    next_observations: Any = None,
    action_type: Literal["continuous", "discrete"] | None = None,
    action_bounds: tuple[float, float] | None = None,
    time_limit: int | None = None,
    env: str | None = None,
    drop_invalid: bool = False,
    force: bool = False,
) -> dict[str, Any]:
    """Store arrays with one row for each step as the dataset `name`, as `offline-rl import` does for a file.

    Observations may be a mapping of arrays. Returns what `offline-rl import --json` prints.
    """
    from offline_rl._data import importing
    from offline_rl._data.environment import registered_spec
    from offline_rl._data.tables.source import Options

    arrays = {
        "observation": observations,
        "next_observation": next_observations,
        "action": actions,
        "reward": rewards,
        "terminated": terminations,
        "truncated": truncations,
        "episode": episode_ids,
    }
    options = Options(
        action_type=action_type,
        action_bounds=action_bounds,
        time_limit=time_limit,
        environment=registered_spec(env) if env else None,
        drop_invalid=drop_invalid,
    )
    return importing.import_arrays(name, arrays, options, force).summary()
