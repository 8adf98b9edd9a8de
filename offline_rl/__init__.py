"""Offline reinforcement learning, from a dataset name to a trained policy.

The names in `__all__`, here and in `offline_rl.samplers`, are the whole Python interface. Modules with a leading
underscore may change in any release.
"""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from offline_rl._config.errors import OfflineRLError

if TYPE_CHECKING:
    from collections.abc import Sequence
    from os import PathLike

    from torchrl.data import TensorDictReplayBuffer

    from offline_rl._shipping.acting import Policy
    from offline_rl._shipping.trained import TrainedRun

__version__ = "0.1.0"
__all__ = ["OfflineRLError", "import_arrays", "load", "load_policy", "train"]


def train(
    algorithm: str,
    dataset: str | None = None,
    *,
    out: str | PathLike[str] | None = None,
    preset: str | Sequence[str] = (),
    config: str | PathLike[str] | None = None,
    **settings: object,
) -> TrainedRun:
    """Do what `offline-rl train` does. Returns the run, with its `path`, `settings` and `metrics`.

    An interrupt saves a checkpoint before it raises KeyboardInterrupt.
    """
    from offline_rl._shipping import trained

    overrides = settings | ({} if dataset is None else {"dataset": dataset})
    presets = [preset] if isinstance(preset, str) else preset
    return trained.train(algorithm, overrides, presets, Path(config) if config else None, Path(out) if out else None)


def load_policy(run: str | PathLike[str], policy: str | int = "last") -> Policy:
    """A function from raw observations to actions. `policy` is `last`, `best`, or the update that one was kept at."""
    from offline_rl._policy import read_policy
    from offline_rl._runs.folder import Run
    from offline_rl._shipping.acting import Policy

    opened = Run.open(Path(run))
    module, _ = read_policy(opened.saved_policy(policy))
    return Policy(module, opened.record.dataset.element_names.get("observation", ()))


def load(
    dataset_id: str, *, batch_size: int | None = 256, sequence_length: int | None = None, **options: object
) -> TensorDictReplayBuffer:
    """Serve a dataset as a read-only TorchRL replay buffer, fetching it first if needed.

    With `sequence_length`, a batch is [batch_size, sequence_length] consecutive steps, each row from one episode.
    `options` go to `TensorDictReplayBuffer`: `sampler`, `transform`, `generator`, `prefetch` and so on.
    """
    from offline_rl._data.fetch import fetch
    from offline_rl._replay.buffer import replay_buffer

    return replay_buffer(fetch(dataset_id), sequence_length, batch_size=batch_size, **options)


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
