"""The run that `offline_rl.train` returns."""

import dataclasses
import os
import signal
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from offline_rl._config.messages import warn_once_each
from offline_rl._config.resolve import resolve
from offline_rl._runs.folder import Run
from offline_rl._training import jobs
from offline_rl._training.stopping import Stopped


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
    algorithm: str, overrides: Mapping[str, Any], presets: Sequence[str], config: Path | None, out: Path | None
) -> TrainedRun:
    warn_once_each()
    # As text, values are read exactly as the command line's are: True is no count, and NumPy's numbers are numbers.
    texts = {key: str(value) for key, value in overrides.items()}
    settings = resolve(algorithm, texts, presets=presets, config=config, given="in the call")
    run = jobs.create_run(settings, out)
    try:
        jobs.train(run)
    except Stopped as stopped:
        raise (KeyboardInterrupt() if stopped.cause == signal.SIGINT else SystemExit(128 + stopped.cause)) from None
    return TrainedRun(run.path.absolute())
