"""Copies a run's metrics to TensorBoard. No fault of it stops training."""

import contextlib
import datetime
from collections.abc import Iterator
from typing import Any, Self

from offline_rl._core.console import warn
from offline_rl._core.errors import first_line
from offline_rl._runs.rows import Row
from offline_rl._runs.run import Run


class TensorBoardLogger:
    """Each start writes a new event file from the metrics file, so that no step is lost or doubled."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self._writer: Any = None
        self._created = datetime.datetime.fromisoformat(run.record.created).timestamp()

    def __enter__(self) -> Self:
        from torch.utils.tensorboard import SummaryWriter

        folder = self.run.path / "tensorboard"
        with self._surviving_faults():
            # An open TensorBoard moves on to a new file only if the last one still exists. The purge clears its view.
            for earlier in folder.glob("events.out.tfevents.*"):
                earlier.write_bytes(b"")
            self._writer = SummaryWriter(str(folder), purge_step=0, flush_secs=5)
        seconds = {row["step"]: row.get("seconds", 0) for row in self.run.timing.read()}
        for row in self.run.metrics.read():
            self.log(row, seconds.get(row["step"], 0))
        return self

    def log(self, row: Row, seconds: float) -> None:
        """`seconds` is the time spent training, without the waits between starts."""
        with self._surviving_faults():
            for name in row.keys() - {"step"} if self._writer else ():
                self._writer.add_scalar(name, row[name], row["step"], self._created + seconds)

    def __exit__(self, *_: object) -> None:
        if self._writer:
            with self._surviving_faults():
                self._writer.close()

    @contextlib.contextmanager
    def _surviving_faults(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._writer = None
            warn(
                f"The TensorBoard mirror stopped ({first_line(error)}). Training goes on, and a resume writes it anew."
            )
