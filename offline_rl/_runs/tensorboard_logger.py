"""Copies a run's metrics file to a TensorBoard event file, from a thread, so that no fault of it stops training.

Each start writes the event file anew from the metrics file. So no step is lost or doubled, however the last attempt
ended, and a run that is resumed with TensorBoard turned on gets its whole history.
"""

import contextlib
import contextvars
import datetime
import importlib.util
import threading
import time
from collections.abc import Iterator
from typing import BinaryIO

from offline_rl._core.console import warn
from offline_rl._core.errors import OfflineRLError, first_line
from offline_rl._runs.run import Run

FOLDER_NAME = "tensorboard"
POLL_SECONDS = 5
PATIENCE_SECONDS = 12
_PREFIX = "events.out.tfevents."


def require_tensorboard() -> None:
    """Call before a run with `tensorboard=true` is created or submitted."""
    if not importlib.util.find_spec("tensorboard"):
        raise OfflineRLError(
            "tensorboard=true needs TensorBoard, which is not installed. Run `pip install tensorboard`, "
            "or set tensorboard=false."
        )


@contextlib.contextmanager
def mirrored(run: Run) -> Iterator[None]:
    """Keep the event file up to date while the block runs, if the run asks for it.

    Enter it once the rows past the checkpoint have been dropped from the metrics file.
    """
    if not run.settings.tensorboard:
        yield
        return
    ended = threading.Event()
    # In the caller's context, a warning reaches the run's log too.
    thread = threading.Thread(target=contextvars.copy_context().run, args=(_follow, run, ended), daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join(PATIENCE_SECONDS)
        if thread.is_alive():
            warn(f"TensorBoard's file was not finished in {PATIENCE_SECONDS} s. {run.metrics.path} has every step.")


def _follow(run: Run, ended: threading.Event) -> None:
    try:
        folder = run.path / FOLDER_NAME
        folder.mkdir(exist_ok=True)
        for earlier in folder.glob(f"{_PREFIX}*"):
            earlier.write_bytes(b"")
        # An open TensorBoard moves on to a new file only if the last one still exists, and its name sorts before.
        with (folder / f"{_PREFIX}{time.time():.6f}").open("xb") as file:
            events, last = _EventFile(run, file), False
            while not last:
                last, began = ended.is_set(), time.thread_time()
                events.write_new_rows()
                # The thread shares the interpreter with training, so it takes at most a hundredth of the time.
                ended.wait(max(POLL_SECONDS, 100 * (time.thread_time() - began)))
    except Exception as error:
        warn(f"The TensorBoard mirror stopped ({first_line(error)}). Training goes on, and a resume writes it anew.")


class _EventFile:
    def __init__(self, run: Run, file: BinaryIO) -> None:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from tensorboard.summary.writer.record_writer import RecordWriter

        self.run, self.records, self.written = run, RecordWriter(file), 0
        self.created = datetime.datetime.fromisoformat(run.record.created).timestamp()
        self.records.write(Event(wall_time=self.created, file_version="brain.Event:2").SerializeToString())
        # An open TensorBoard drops what it holds at each start but the first that it sees.
        start = Event(wall_time=self.created, step=0, session_log=SessionLog(status=SessionLog.START))
        self.records.write(start.SerializeToString())

    def write_new_rows(self) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        rows = self.run.metrics.read()[self.written :]
        seconds = {row["step"]: row.get("seconds", 0) for row in self.run.timing.read()} if rows else {}
        latest = max(seconds.values(), default=0)
        for row in rows:
            # TensorBoard's relative time is then the time spent training, without the waits between attempts.
            event = Event(wall_time=self.created + seconds.get(row["step"], latest), step=row["step"])
            for name, value in row.items():
                if name != "step" and isinstance(value, int | float):
                    event.summary.value.add(tag=name, simple_value=value)
            self.records.write(event.SerializeToString())
        self.records.flush()
        self.written += len(rows)
