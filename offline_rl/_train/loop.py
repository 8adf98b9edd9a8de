"""The one training loop: update, log, evaluate, save. It drives one run, or a population of them."""

import collections
import contextlib
import contextvars
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from offline_rl._core.console import copied_to, progress, warn
from offline_rl._core.errors import OfflineRLError
from offline_rl._core.signals import Stopped, StopRequest
from offline_rl._train import checkpoints
from offline_rl._train.learner import Learner
from offline_rl._train.monitor import Monitor
from offline_rl._train.population import Population, Snapshot

# Reading a metric waits for the device, so a learner's are checked only this often between rows.
FINITE_CHECK_EVERY = 100
# How many snapshots a GPU may run ahead of the evaluations and checkpoints.
MOST_PENDING = 8
# After this many seconds of updates, a run says so if the rest will take longer than LONG_SECONDS.
TIMED_SECONDS, LONG_SECONDS = 20, 3600


class Loop:
    def __init__(
        self,
        trainer: Learner | Population,
        monitors: Sequence[Monitor],
        stop: StopRequest,
        on_failure: Callable[[Monitor, OfflineRLError], None],
    ) -> None:
        """`on_failure` hears of a run that cannot go on, as when it diverges. The others do."""
        self.trainer, self.monitors, self.stop, self.on_failure = trainer, monitors, stop, on_failure
        self.settings = monitors[0].settings
        self.failures: set[Monitor] = set()
        in_background = isinstance(trainer, Population) and trainer.runs_ahead
        self._worker = ThreadPoolExecutor(1) if in_background else None
        self._pending: collections.deque[Future[None]] = collections.deque()
        self._halted = False
        self._saved_at, self._next_event = time.monotonic(), self._event_after(trainer.step)

    def train(self) -> None:
        """Run to the last step, or until every run has failed. On a stop request, save and raise `Stopped`."""
        trainer, steps = self.trainer, self.settings.steps
        with self._worker or contextlib.nullcontext():
            try:
                with progress("training", steps, "updates", start=trainer.step) as report:
                    self._observe(save=False)  # A stop can fall between an update and the end of its evaluation.
                    timed_from: tuple[float, int] | None = time.monotonic(), trainer.step
                    while trainer.step < steps and len(self.failures) < len(self.monitors):
                        self.stop.check()
                        self.advance()
                        report(trainer.step)
                        if timed_from and (seconds := time.monotonic() - timed_from[0]) >= TIMED_SECONDS:
                            self._tell_if_long(seconds / (trainer.step - timed_from[1]))
                            timed_from = None
                self._wait(0)
            except Stopped:
                self._wait(0)
                self._observe(save=True)
                self._wait(0)
                raise

    def _tell_if_long(self, seconds_an_update: float) -> None:
        if (seconds := (self.settings.steps - self.trainer.step) * seconds_an_update) < LONG_SECONDS:
            return
        run = self.monitors[0].run
        short_way = "--preset auto" if run.suits_auto else "--preset quick"
        if run.record.parent or run.record.automatic:
            short_way = "a lower --steps"
        warn(
            f"At this speed {self.settings.steps:,} updates take about {seconds / 3600:,.1f} more hours on this "
            f"machine. For a result in minutes, start a run with {short_way}. Ctrl-C saves this one for `resume`."
        )

    def advance(self) -> None:
        """One update, or on a GPU one graph of them, and whatever falls due after it."""
        self.trainer.update(self._next_event, self.stop.check)
        step, settings = self.trainer.step, self.settings
        save = time.monotonic() - self._saved_at >= settings.checkpoint_seconds or step % settings.checkpoint_every == 0
        if save or step == self._next_event:
            self._observe(save)
            self._next_event = self._event_after(step)

    def _event_after(self, step: int) -> int:
        settings = self.settings
        periods = [settings.log_every, settings.eval_every, settings.checkpoint_every]
        periods += [FINITE_CHECK_EVERY] if isinstance(self.trainer, Learner) else []
        next_kept = -(-(step * settings.keep_policies // settings.steps + 1) * settings.steps // settings.keep_policies)
        return min(settings.steps, next_kept, *((step // period + 1) * period for period in periods))

    def _observe(self, save: bool) -> None:
        trainer, snapshot = self.trainer, None
        if isinstance(trainer, Population):
            snapshot = trainer.snapshot()
            if trainer.step % self.settings.log_every == 0:
                trainer.updater.means.clear()
        if save:
            self._saved_at = time.monotonic()
        if not self._worker:
            self._attend(trainer.step, snapshot, save)
            return
        self._wait(MOST_PENDING)
        self._pending.append(
            self._worker.submit(contextvars.copy_context().run, self._attend, trainer.step, snapshot, save)
        )

    def _wait(self, most_pending: int) -> None:
        """Raises whatever the worker met."""
        while self._pending and (len(self._pending) > most_pending or self._pending[0].done()):
            self._pending.popleft().result()

    def _attend(self, step: int, snapshot: Snapshot | None, save: bool) -> None:
        """Do what is due at this step for every run."""
        if self._halted:
            return
        self._halted = True  # Unless all goes well, later snapshots must not be written.
        if snapshot:
            snapshot.hand_to([monitor.learner for monitor in self.monitors])
        # The last checkpoint comes before the last row, which a longer run would not have. So the run can be extended.
        if is_last := step == self.settings.steps:
            self._save()
        try:
            self._for_each(lambda monitor: monitor.observe(self.stop.check))
        except Stopped:
            if not is_last:
                self._save()
            raise
        if save and not is_last:
            self._save()
        self._halted = False

    def _save(self) -> None:
        # Old checkpoints go only when every member has a new one, so that a population can always resume in step.
        self._for_each(Monitor.save)
        self._for_each(lambda monitor: checkpoints.delete_old(monitor.run))

    def _for_each(self, action: Callable[[Monitor], None]) -> None:
        for monitor in self.monitors:
            if monitor not in self.failures and not monitor.finished:
                try:
                    with copied_to(monitor.run.log_path):
                        action(monitor)
                except OfflineRLError as error:
                    self.failures.add(monitor)
                    self.on_failure(monitor, error)
