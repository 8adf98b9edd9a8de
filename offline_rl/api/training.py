"""Training, resuming and fine-tuning."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from collections.abc import Sequence
    from os import PathLike

    from offline_rl._train.from_python import TrainedRun

__all__ = ["check_algorithm", "resume", "train"]


def check_algorithm(algorithm: str | type, **settings: object) -> list[str]:
    """The mistakes in an algorithm that would break resuming, CUDA graphs or populations; empty if none is found.

    It makes a few updates on made-up data, with these settings.
    """
    from offline_rl._train.check import check

    return check(algorithm, settings)


def resume(run: str | PathLike[str], *, algorithm: type | None = None, **settings: object) -> TrainedRun:
    """Do what `offline-rl resume` does. `algorithm` is needed only for a class with no file, as in a notebook."""
    from offline_rl._train import from_python

    return from_python.resume(Path(run), settings, algorithm)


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
    from offline_rl._train import from_python

    overrides = settings | ({} if dataset is None else {"dataset": dataset})
    presets = [preset] if isinstance(preset, str) else preset
    return from_python.train(
        algorithm, overrides, presets, Path(config) if config else None, Path(out) if out else None
    )
