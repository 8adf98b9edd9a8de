"""From the values that are natural in Python to those that the package works with."""

import os
from collections.abc import Iterable, Mapping
from numbers import Integral
from pathlib import Path
from typing import Any

from offline_rl._core.errors import OfflineRLError
from offline_rl._core.yaml_files import normal_key

PathLike = str | os.PathLike[str]


def as_paths(*values: PathLike | Iterable[PathLike]) -> list[Path]:
    """Each value is a path, something that stands for one, such as a run, or a list of those."""
    paths: list[Path] = []
    for value in values:
        paths += [Path(value)] if isinstance(value, str | os.PathLike) else map(Path, value)
    return paths


def optional_path(value: PathLike | None) -> Path | None:
    return Path(value) if value else None


def as_list(value: Any) -> list[Any]:
    """One name, path or class, or several."""
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def merged_settings(*sources: Mapping[str, Any] | None, **shorthands: Any) -> dict[str, Any]:
    """Settings that may be given in several ways, but each only once. A shorthand that is None was not given."""
    merged = {key: value for key, value in shorthands.items() if value is not None}
    for source in filter(None, sources):
        for key, value in source.items():
            if normal_key(key) in merged:
                raise OfflineRLError(f"{key} is set twice. Keep one.")
            merged[normal_key(key)] = value
    return merged


def require_counts(**counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None and not (isinstance(count, Integral) and count >= 1):
            raise OfflineRLError(f"{name}={count!r} is not valid. Pass a whole number, 1 or more.")
