"""Importing a user's own log."""

import os
from pathlib import Path
from typing import Any, Literal

from offline_rl._importer import importing
from offline_rl._importer.options import ImportOptions
from offline_rl.api.datasets import Dataset

__all__ = ["ImportOptions", "import_arrays", "import_log"]


def import_log(
    name: str | Dataset | None,
    log: Any,
    *,
    force: bool = False,
    append: bool = False,
    yes: bool = False,
    config: str | os.PathLike[str] | None = None,
    **choices: Any,
) -> Dataset:
    """Store a log as the dataset `name`, as `offline-rl import` does.

    `log` is a pandas or Polars DataFrame, an Arrow table, a mapping of columns, a path, or a list of paths. `choices`
    are the fields of `ImportOptions`, such as `observation=["room", "mode"]` or `reward="-abs(room - 21)"`.
    `append` adds to the store of that name, and `force` replaces it; `yes` allows that even where the store may be the
    only copy of its data. `config` is an import file, which supplies choices, and `name` and `log` if those are None.
    """
    store = importing.import_log(
        str(name or ""), log, choices, config=Path(config) if config else None, append=append, force=force, yes=yes
    )
    return Dataset.of(store)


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
    yes: bool = False,
) -> Dataset:
    """Store arrays with one row for each step as the dataset `name`. This is `import_log` with the columns named.

    Observations may be a mapping of arrays, and `rewards=None` makes a dataset for cloning.
    """
    columns = {
        "observation": observations,
        "next_observation": next_observations,
        "action": actions,
        "reward": rewards,
        "terminated": terminations,
        "truncated": truncations,
        "episode": episode_ids,
    }
    return import_log(
        name,
        columns,
        reward="none" if rewards is None else None,
        action_type=action_type,
        action_bounds=action_bounds,
        time_limit=time_limit,
        env=env,
        drop_invalid=drop_invalid,
        force=force,
        yes=yes,
    )
