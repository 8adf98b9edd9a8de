"""From the values that are natural in Python to those that the package works with."""

import os
from collections.abc import Iterable
from pathlib import Path

PathLike = str | os.PathLike[str]


def as_paths(*values: PathLike | Iterable[PathLike]) -> list[Path]:
    """Each value is a path, something that stands for one, such as a run, or a list of those."""
    paths: list[Path] = []
    for value in values:
        paths += [Path(value)] if isinstance(value, str | os.PathLike) else map(Path, value)
    return paths


def optional_path(value: PathLike | None) -> Path | None:
    return Path(value) if value else None
