"""Importing a user's own log."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    pass

__all__ = ["import_arrays", "import_log"]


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
    from offline_rl._envs.make import registered_spec
    from offline_rl._importer import importing
    from offline_rl._importer.source import Options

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


def import_log(name: str, log: Any, *, force: bool = False, **choices: Any) -> dict[str, Any]:
    """Store a log as the dataset `name`, as `offline-rl import` does. Returns what `offline-rl import --json` prints.

    `log` is a pandas or Polars DataFrame, an Arrow table, a mapping of columns, a path, or a list of paths. `choices`
    are the command's flags, such as `observation=["room", "mode"]`, `reward="-abs(room - 21)"` or `append=True`.
    """
    from offline_rl._importer import importing

    return importing.import_log(name, log, choices, force).summary()
