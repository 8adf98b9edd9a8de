"""Training and resuming from Python, and the run that those calls return."""

import contextlib
import dataclasses
import os
import signal
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from offline_rl._auto.preset import resolve_on_data
from offline_rl._core.console import warn_once_each
from offline_rl._core.signals import Stopped
from offline_rl._runs.run import Run
from offline_rl._train import jobs


@dataclasses.dataclass(frozen=True)
class TrainedRun:
    """A run's folder. It serves wherever a path does."""

    path: Path

    def __fspath__(self) -> str:
        return os.fspath(self.path)

    def __str__(self) -> str:
        return str(self.path)

    @property
    def settings(self) -> dict[str, Any]:
        return Run.open(self.path).settings.model_dump()

    @property
    def metrics(self) -> list[dict[str, float]]:
        """One row for each logged update, ready for `pandas.DataFrame`."""
        return Run.open(self.path).metrics.read()


def train(
    algorithm: str | type, overrides: Mapping[str, Any], presets: Sequence[str], config: Path | None, out: Path | None
) -> TrainedRun:
    with _as_a_command():
        settings, automatic = resolve_on_data(algorithm, _as_text(overrides), presets, config, given="in the call")
        jobs.train(run := jobs.create_run(settings, out, automatic))
    return TrainedRun(run.path.absolute())


def resume(path: Path, overrides: Mapping[str, Any], algorithm: type | None) -> TrainedRun:
    from offline_rl._train.building import algorithm_of

    with _as_a_command():
        run = Run.open(path)
        jobs.resume([run], _as_text(overrides), algorithm_of(run, algorithm))
    return TrainedRun(run.path.absolute())


def _as_text(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """As text, values are read exactly as the command line's are: True is no count, and NumPy's numbers are numbers."""
    return {key: value if isinstance(value, list | tuple | dict) else str(value) for key, value in overrides.items()}


@contextlib.contextmanager
def _as_a_command() -> Iterator[None]:
    warn_once_each()
    try:
        yield
    except Stopped as stopped:
        raise (KeyboardInterrupt() if stopped.cause == signal.SIGINT else SystemExit(128 + stopped.cause)) from None
