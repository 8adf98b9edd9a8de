"""Offline reinforcement learning, from a dataset name to a trained policy.

The names in `__all__`, here and in `offline_rl.algorithms`, `offline_rl.nets` and `offline_rl.samplers`, are the whole
Python interface. Anything else may change in any release.
"""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from offline_rl._config.errors import OfflineRLError

if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence
    from os import PathLike

    import pyarrow
    from torchrl.data import TensorDictReplayBuffer

    from offline_rl._export.acting import Policy
    from offline_rl._training.from_python import TrainedRun

__version__ = "0.1.0"
__all__ = [
    "OfflineRLError",
    "check_algorithm",
    "import_arrays",
    "import_log",
    "load",
    "load_policy",
    "results",
    "resume",
    "train",
]


def train(
    algorithm: str | type,
    dataset: str | None = None,
    *,
    out: str | PathLike[str] | None = None,
    preset: str | Sequence[str] = (),
    config: str | PathLike[str] | None = None,
    **settings: object,
) -> TrainedRun:
    """Do what `offline-rl train` does. Returns the run, with its `path`, `settings` and `metrics`.

    `algorithm` is a name, `FILE.py:Class`, `package.module:Class` or the class itself.
    An interrupt saves a checkpoint before it raises KeyboardInterrupt.
    """
    from offline_rl._training import from_python

    overrides = settings | ({} if dataset is None else {"dataset": dataset})
    presets = [preset] if isinstance(preset, str) else preset
    return from_python.train(
        algorithm, overrides, presets, Path(config) if config else None, Path(out) if out else None
    )


def resume(run: str | PathLike[str], *, algorithm: type | None = None, **settings: object) -> TrainedRun:
    """Do what `offline-rl resume` does. `algorithm` is needed only for a class with no file, as in a notebook."""
    from offline_rl._training import from_python

    return from_python.resume(Path(run), settings, algorithm)


def load_policy(
    run: str | PathLike[str],
    policy: str | int = "last",
    *,
    algorithm: type | None = None,
    settings: Mapping[str, object] | None = None,
) -> Policy:
    """A function from raw observations to actions. `policy` is `last`, `best`, or the update that one was kept at.

    `algorithm` is needed only for a class with no file whose actor is its own. `settings` may change those that only
    acting reads, such as `target_return`.
    """
    from offline_rl._export.acting import Policy
    from offline_rl._runs.folder import Run
    from offline_rl._training.building import saved_policy

    opened = Run.open(Path(run))
    module, _ = saved_policy(opened, opened.saved_policy(policy), algorithm, settings)
    return Policy(module, opened.record.dataset.element_names.get("observation", ()), opened.record.dataset)


def check_algorithm(algorithm: str | type, **settings: object) -> list[str]:
    """The mistakes in an algorithm that would break resuming, CUDA graphs or populations; empty if none is found.

    It makes a few updates on made-up data, with these settings.
    """
    from offline_rl._training.checking import check

    return check(algorithm, settings)


def results(*paths: str | PathLike[str], curves: bool = False) -> pyarrow.Table:
    """The runs at or below `paths` as a tidy table: one row a run, with its method, seed, scores and settings.

    With `curves`, there is one row for each run and logged step, with a column for each metric.
    `.to_pandas()` and `polars.from_arrow` take the result. `offline-rl report --data FILE` writes the same table.
    """
    from offline_rl._report.tidy import read_results

    return read_results([Path(path) for path in paths], curves)


def import_log(name: str, log: Any, *, force: bool = False, **choices: Any) -> dict[str, Any]:
    """Store a log as the dataset `name`, as `offline-rl import` does. Returns what `offline-rl import --json` prints.

    `log` is a pandas or Polars DataFrame, an Arrow table, a mapping of columns, a path, or a list of paths. `choices`
    are the command's flags, such as `observation=["room", "mode"]`, `reward="-abs(room - 21)"` or `append=True`.
    """
    from offline_rl._data import importing

    return importing.import_log(name, log, choices, force).summary()


def load(
    dataset_id: str, *, batch_size: int | None = 256, sequence_length: int | None = None, **options: object
) -> TensorDictReplayBuffer:
    """Serve a dataset as a read-only TorchRL replay buffer, fetching it first if needed.

    With `sequence_length`, a batch is [batch_size, sequence_length] consecutive steps, each row from one episode.
    `options` go to `TensorDictReplayBuffer`: `sampler`, `transform`, `generator`, `prefetch` and so on.
    """
    from offline_rl._data.fetch import fetch
    from offline_rl._data.integrity import check_for_training
    from offline_rl._replay.buffer import replay_buffer

    check_for_training(store := fetch(dataset_id))
    return replay_buffer(store, sequence_length, batch_size=batch_size, **options)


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

    Observations may be a mapping of arrays, and `rewards=None` makes a dataset for cloning.
    Returns what `offline-rl import --json` prints.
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
