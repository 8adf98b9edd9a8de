"""The trainer: it takes runs from wherever they are to their last update.

`train` locks the runs. `Trainer` opens their data, builds a learner for each, and sorts those into populations. `Loop`
makes one population's updates, and between them each run's `Monitor` logs, evaluates and saves.
"""

import collections
import contextlib
import contextvars
import math
import shlex
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from offline_rl._core.console import copied_to, note, progress, warn
from offline_rl._core.errors import OfflineRLError, explained, first_line
from offline_rl._core.lists import grouped
from offline_rl._core.process import usable_cores
from offline_rl._core.signals import Stopped, StopRequest, stop_requests
from offline_rl._core.tensor_files import with_prefix
from offline_rl._replay.dataset import TrainingData
from offline_rl._runs.collapse import collapse_of
from offline_rl._runs.rows import Row
from offline_rl._runs.run import DIVERGED, Run
from offline_rl._runs.wandb_logger import logging_to_wandb
from offline_rl._settings.limits import ActionLimitSettings
from offline_rl._settings.populations import MOST_MEMBERS
from offline_rl._settings.schema import OfflineSettings
from offline_rl._store.store import Store
from offline_rl._train import checkpoints, evaluation, start
from offline_rl._train.check import users_mistake
from offline_rl._train.device import choose_device, choose_threads, configure_torch
from offline_rl._train.evaluation_pool import EvaluationPool
from offline_rl._train.learner import Learner, learner_for
from offline_rl._train.lent_environment import is_lent
from offline_rl._train.phases import Preparation
from offline_rl._train.population import Population, Snapshot, populations
from offline_rl._train.requirements import held_out_episodes, store_of
from offline_rl._train.tensorboard_logger import TensorBoardLogger

# Reading a metric waits for the device, so a learner's are checked only this often between rows.
FINITE_CHECK_EVERY = 100
# How many snapshots a GPU may run ahead of the evaluations and checkpoints.
MOST_PENDING = 8
# After TIMED_SECONDS of updates, a run says so if the rest will take longer than LONG_SECONDS.
TIMED_SECONDS = 20
LONG_SECONDS = 3600
Callback = Callable[[Run, Row], object]


def train(*runs: Run, lock_wait: float = 1, most_threads: int | None = None, callback: Callback | None = None) -> None:
    """Train the runs, together where that is faster. `callback` gets each row of metrics once it is written.

    Raises `Stopped` if asked to stop first. If some fail, the others go on, and the error is raised at the end.
    """
    with contextlib.ExitStack() as held:
        locks = {run: held.enter_context(contextlib.ExitStack()) for run in runs}
        for run, lock in locks.items():
            lock.enter_context(run.locked(lock_wait))
            if run.is_finished():
                note(f"{run.path} is already finished.")
        waiting = [run for run in runs if not run.is_finished()]
        stop = held.enter_context(stop_requests([run.cancel_marker for run in waiting]))
        trainer = Trainer(waiting, stop, most_threads, callback)
        while trainer.unfinished():
            try:
                trainer.train()
            except Stopped as stopped:
                # Cancelling one member of a population leaves the others to go on.
                for run in trainer.unfinished():
                    if stop.cause or run.cancel_marker.exists():
                        trainer.drop(run, stopped)
                        locks[run].close()
                if not trainer.unfinished():
                    raise
    for run, error in trainer.failures.items():
        if len(runs) == 1:
            raise error
        raise OfflineRLError(f"{len(trainer.failures)} of {len(runs)} runs failed. {run.path}: {error}")


class Trainer:
    """The caller holds the runs' locks."""

    def __init__(
        self, runs: Sequence[Run], stop: StopRequest, most_threads: int | None, callback: Callback | None
    ) -> None:
        self.runs = list(runs)
        self.stop = stop
        self.most_threads = most_threads
        self.callback = callback
        self.most_members = MOST_MEMBERS
        self.failures: dict[Run, Exception] = {}

    def unfinished(self) -> list[Run]:
        return [run for run in self.runs if run not in self.failures and not run.is_finished()]

    def train(self) -> None:
        """One pass over the unfinished runs. A population that did not fit in memory is left for the next."""
        with self.attending(self.unfinished()):
            for runs in grouped(self.unfinished(), _data_and_hardware):
                with self.attending(runs):
                    self._train_on_same_data(runs)

    @contextlib.contextmanager
    def attending(self, runs: Sequence[Run]) -> Iterator[None]:
        """The one place where runs fail. A user's error ends only these runs, and any other is raised again."""
        with copied_to(runs[0].log_path) if len(runs) == 1 else contextlib.nullcontext():
            try:
                yield
            except Exception as raised:
                error = users_mistake(raised) or raised
                for run in runs:
                    if run not in self.failures and not run.is_finished():
                        self._record_failure(run, error)
                if not isinstance(error, OfflineRLError):
                    raise

    def _record_failure(self, run: Run, error: Exception) -> None:
        self.failures[run] = error
        with contextlib.suppress(OSError):
            run.set_status(state="failed", reason=explained(error) or first_line(error))
        if len(self.runs) > 1 and isinstance(error, OfflineRLError):
            with copied_to(run.log_path):
                note(f"{run.path.name}: failed. {error}")

    def drop(self, run: Run, stopped: Stopped) -> None:
        self.runs.remove(run)
        self.stop.markers.remove(run.cancel_marker)
        run.set_status(state="stopped", reason=stopped.cause.name)
        with copied_to(run.log_path):
            note(
                f"Stopped at update {run.status().step:,}. Go on with `offline-rl resume {shlex.quote(str(run.path))}`."
            )

    def _train_on_same_data(self, runs: Sequence[Run]) -> None:
        first = runs[0]
        store = store_of(first)
        device = choose_device(first.settings.device)
        start.warn_of_data(first, store)
        self.stop.check()
        # The order of a sum depends on the thread count, so a resumed run keeps it where it can.
        attempts = first.attempts.read()
        threads = choose_threads(
            first.settings.threads or (attempts[-1]["threads"] if attempts else None), self.most_threads
        )
        with configure_torch(device, threads, first.settings.precision), contextlib.ExitStack() as held:
            held_out = held_out_episodes(first.settings, first.record.dataset)
            data = TrainingData(store, first.settings, held_out, first.record.legacy_preprocessing) if store else None
            learners = []
            for run in runs:
                with self.attending([run]):
                    entry = run.algorithm()
                    start.require_same_inputs(run)
                    learners.append(held.enter_context(contextlib.closing(learner_for(run, entry, data, device))))
                    learners[-1].engine.name = start.engine_of(run, device)
            learners = self._prepared(learners, data, device) if data else learners
            for group in populations(learners, device, self.most_members):
                checkpoints.bring_in_step([learner.run for learner in group])
                monitors = []
                for learner in group:
                    with self.attending([learner.run]):
                        monitors.append(Monitor(learner, checkpoints.load(learner), self))
                for members in grouped(monitors, lambda monitor: (monitor.learner.step, monitor.learner.engine.name)):
                    if len(members) <= self.most_members:
                        self._train_together(members, store, device)

    def _prepared(self, learners: Sequence[Learner], data: TrainingData, device: torch.device) -> list[Learner]:
        """Those whose phases and labels could be made."""
        waiting = [learner for learner in learners if learner.needs_preparing]
        for alike in grouped(waiting, lambda learner: learner.entry):
            with self.attending([learner.run for learner in alike]):
                for learner in alike:
                    learner.run.set_status(state="running", reason=None)
                Preparation(data, device, self.stop.check).prepare_runs(alike)
        return [learner for learner in learners if learner.run not in self.failures]

    def _train_together(self, monitors: Sequence["Monitor"], store: Store | None, device: torch.device) -> None:
        with contextlib.ExitStack() as held, self.attending([monitor.run for monitor in monitors]):
            for monitor in monitors:
                with self.attending([monitor.run]):
                    checkpoints.rewind(monitor.learner, monitor.progress)
                    start.begin(monitor.learner, monitor.progress, store, device, len(monitors))
                    monitor.open(held)
            monitors = [monitor for monitor in monitors if monitor.is_active]
            learners = [monitor.learner for monitor in monitors]
            try:
                if len(learners) == 1 and learners[0].device == device:
                    Loop(learners[0], monitors, self).train()
                elif learners:
                    with Population(learners, device, learners[0].engine.name) as population:
                        Loop(population, monitors, self).train()
            except torch.OutOfMemoryError:
                if len(learners) == 1:
                    raise
                self.most_members = math.ceil(len(learners) / 2)
                note(
                    f"{len(learners)} runs do not fit in the GPU's memory, so they go on {self.most_members} at a time."
                )


def _data_and_hardware(run: Run) -> str:
    settings = run.settings.group(OfflineSettings)
    keys = {
        "validation_fraction",
        "best_fraction",
        "frame_stack",
        "normalize_observations",
        "device",
        "threads",
        "precision",
    }
    dataset = run.record.dataset
    shared = dataset.dataset_id, dataset.fingerprint, dataset.names_environment, run.record.legacy_preprocessing
    remembers = run.settings.group(ActionLimitSettings).max_action_change is not None
    return repr([shared, remembers, [value for key, value in settings if key in keys]])


class Loop:
    """Makes the updates of one learner or population, and stops wherever something is due."""

    def __init__(self, learner: Learner | Population, monitors: Sequence["Monitor"], trainer: Trainer) -> None:
        self.learner = learner
        self.monitors = monitors
        self.trainer = trainer
        self.settings = monitors[0].settings
        # A GPU goes on while another thread attends to its snapshots. The user's own environment stays in this one.
        runs_ahead = learner.device != monitors[0].learner.device and not monitors[0].shares_environment
        self._worker = ThreadPoolExecutor(1) if runs_ahead else None
        self._evaluations = EvaluationPool(self._evaluation_workers(runs_ahead), len(monitors))
        self._pending: collections.deque[Future[None]] = collections.deque()
        self._halted = False
        self._engine = learner.engine.name
        self._seconds_updating = 0.0
        self._saved_at = time.monotonic()
        self._next_event = self._event_after(learner.step)

    def _evaluation_workers(self, runs_ahead: bool) -> int:
        """Beside a GPU, they get every core but the one that feeds it. On a CPU, they get the cores that trained."""
        members = len(self.monitors)
        if runs_ahead:
            return min(members, (self.trainer.most_threads or usable_cores()) - 1)
        count = min(members, torch.get_num_threads())
        return count if count > 1 and not self.monitors[0].shares_environment else 0

    def train(self) -> None:
        """Run to the last step, or until every run has failed. On a stop request, save and raise `Stopped`."""
        learner = self.learner
        first_step = learner.step
        with self._evaluations, self._worker or contextlib.nullcontext():
            try:
                with progress("training", self.settings.steps, "updates", first_step, self.seconds) as report:
                    self._observe(save=False)  # A stop can fall between an update and the end of its evaluation.
                    is_timed = False
                    while learner.step < self.settings.steps and any(monitor.is_active for monitor in self.monitors):
                        self.trainer.stop.check()
                        self.advance()
                        report(learner.step)
                        if not is_timed and self.seconds() >= TIMED_SECONDS:
                            self._warn_if_long(self.seconds() / (learner.step - first_step))
                            is_timed = True
                self._wait(0)
            except Stopped:
                self._wait(0)
                self._observe(save=True)
                self._wait(0)
                raise

    def seconds(self) -> float:
        """The time that the updates have taken, without compiling, evaluating and saving."""
        return self._seconds_updating - self.learner.engine.seconds_preparing

    def advance(self) -> None:
        """One update, or on a GPU one graph of them, and whatever falls due after it."""
        began = time.monotonic()
        self.learner.update(self._next_event, self.trainer.stop.check)
        ended = time.monotonic()
        self._seconds_updating += ended - began
        if self.learner.engine.name != self._engine:
            self._engine = self.learner.engine.name
            self._for_each(lambda monitor: start.record_engine(monitor.run, self._engine))
        step = self.learner.step
        is_overdue = ended - self._saved_at >= self.settings.checkpoint_seconds
        if is_overdue or step == self._next_event:
            self._observe(save=is_overdue or step % self.settings.checkpoint_every == 0)
            self._next_event = self._event_after(step)

    def _event_after(self, step: int) -> int:
        settings = self.settings
        periods = [settings.log_every, settings.eval_every, settings.checkpoint_every]
        if isinstance(self.learner, Learner):
            periods.append(FINITE_CHECK_EVERY)
        kept_so_far = step * settings.keep_policies // settings.steps
        next_kept = math.ceil((kept_so_far + 1) * settings.steps / settings.keep_policies)
        return min(settings.steps, next_kept, *((step // period + 1) * period for period in periods))

    def _observe(self, save: bool) -> None:
        step = self.learner.step
        snapshot = None
        if isinstance(self.learner, Population):
            began = time.monotonic()
            snapshot = self.learner.snapshot()
            self._seconds_updating += time.monotonic() - began  # A GPU ends its updates only now.
            if step % self.settings.log_every == 0:
                self.learner.updater.means.clear()
            self._begin_evaluations(snapshot)
        if save:
            self._saved_at = time.monotonic()
        if self._worker:
            self._wait(MOST_PENDING)
            self._pending.append(
                self._worker.submit(contextvars.copy_context().run, self._attend, step, self.seconds(), snapshot, save)
            )
        else:
            self._attend(step, self.seconds(), snapshot, save)

    def _begin_evaluations(self, snapshot: Snapshot) -> None:
        for member, monitor in enumerate(self.monitors):
            if monitor.is_active and monitor.evaluates_at(snapshot.step):
                weights = with_prefix("algorithm.", snapshot.of_member(member, len(self.monitors)))
                self._evaluations.begin(monitor.learner, snapshot.step, weights)

    def _wait(self, most_pending: int) -> None:
        """Raises whatever the worker met."""
        while self._pending and (len(self._pending) > most_pending or self._pending[0].done()):
            self._pending.popleft().result()

    def _attend(self, step: int, seconds: float, snapshot: Snapshot | None, save: bool) -> None:
        """Do what is due at this step for every run."""
        if self._halted:
            return
        self._halted = True  # Unless all goes well, later snapshots must not be written.
        if snapshot:
            self._begin_evaluations(snapshot)  # Workers may have started since it was taken.
            snapshot.hand_to([monitor.learner for monitor in self.monitors])
        # The last checkpoint comes before the last row, which a longer run would not have. So the run can be extended.
        is_last = step == self.settings.steps
        if is_last:
            self._save()
        try:
            self._for_each(lambda monitor: monitor.observe(seconds, self._evaluations))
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

    def _for_each(self, action: Callable[["Monitor"], None]) -> None:
        for monitor in self.monitors:
            if monitor.is_active:
                with self.trainer.attending([monitor.run]):
                    action(monitor)

    def _warn_if_long(self, seconds_an_update: float) -> None:
        seconds = (self.settings.steps - self.learner.step) * seconds_an_update
        run = self.monitors[0].run
        short_way = "--preset quick" if run.is_online else "--preset auto"
        if run.record.parent or run.record.automatic:
            short_way = "a lower --steps"
        if seconds >= LONG_SECONDS:
            warn(
                f"At this speed {self.settings.steps:,} updates take about {seconds / 3600:,.1f} more hours on this "
                f"machine. For a result in minutes, start a run with {short_way}. Ctrl-C saves this one for `resume`."
            )


class Monitor:
    """What happens to one run between updates: rows of metrics, evaluations, kept policies and checkpoints."""

    def __init__(self, learner: Learner, progress: checkpoints.Progress, trainer: Trainer) -> None:
        self.learner = learner
        self.progress = progress
        self.trainer = trainer
        self.run = learner.run
        self.settings = learner.run.settings
        self.shares_environment = is_lent(self.run.record.dataset)
        self._evaluates = self._finished = self._collapsed = False
        self._tensorboard: TensorBoardLogger | None = None
        self._saved_step = self._timed_step = learner.step

    def open(self, held: contextlib.ExitStack) -> None:
        """Start its clocks and its loggers, which `held` ends."""
        self._evaluates = evaluation.can_evaluate(self.learner)
        held.enter_context(logging_to_wandb(self.run))
        if self.settings.tensorboard:
            self._tensorboard = held.enter_context(TensorBoardLogger(self.run))
        self._timed_at = 0.0
        self._started_at = time.monotonic() - self.progress.seconds

    @property
    def is_active(self) -> bool:
        return not self._finished and self.run not in self.trainer.failures

    def evaluates_at(self, step: int) -> bool:
        is_due = step == self.settings.steps or step % self.settings.eval_every == 0
        return self._evaluates and is_due and step != self.progress.last_row_step

    def observe(self, seconds_updating: float, evaluations: EvaluationPool) -> None:
        """Write whatever is due at the learner's step."""
        step = self.learner.step
        settings = self.settings
        is_last = step == settings.steps
        self._require_finite(weights=False)
        kept_so_far = step * settings.keep_policies // settings.steps
        if step and not is_last and kept_so_far > (step - 1) * settings.keep_policies // settings.steps:
            checkpoints.keep_policy(self.learner, step)
        logs = is_last or step % settings.log_every == 0
        if self.evaluates_at(step) or (logs and step != self.progress.last_row_step):
            self._write_row(logs, seconds_updating, evaluations)
        if is_last:
            evaluation.save_model_predictions(self.learner, self._evaluates, self.trainer.stop.check)
            self.run.metrics.seal()
            checkpoints.save_policies(self.learner, self.progress)
            self.run.set_status(state="finished", step=step, reason=None)
            self._finished = True

    def _write_row(self, logs: bool, seconds_updating: float, evaluations: EvaluationPool) -> None:
        learner = self.learner
        evaluates = self.evaluates_at(learner.step)
        self._require_finite(weights=evaluates)
        rate = (learner.step - self._timed_step) / max(seconds_updating - self._timed_at, 1e-9)
        scores = self._evaluate(evaluations) if evaluates else {}
        row: Row = {"step": learner.step}
        if learner.explorer:
            row["env_steps"] = learner.explorer.buffer.rows
        if logs:
            row |= {f"train/{name}": mean for name, mean in learner.updater.means.read().items()}
            row |= evaluation.validation_errors(learner)
            learner.updater.means.clear()
        row |= scores
        self.run.metrics.append(row)
        self.progress.last_row_step = learner.step

        seconds = time.monotonic() - self._started_at
        self.run.timing.append(
            {"step": learner.step, "seconds": round(seconds, 3), "updates_per_second": round(rate, 3)}
        )
        latest = {"latest_return": scores["eval/return"]} if scores else {}
        self.run.set_status(step=learner.step, updates_per_second=rate or None, **latest)
        self._warn_of_collapse()
        if self._tensorboard:
            self._tensorboard.log(row, seconds)
        if self.trainer.callback:
            self.trainer.callback(self.run, row)
        self._timed_step = learner.step
        self._timed_at = seconds_updating

    def _evaluate(self, evaluations: EvaluationPool) -> Row:
        if self.learner.explorer and self.shares_environment:
            self.learner.explorer.leave_episode()
        scores = evaluations.scores(self.learner, self.trainer.stop.check)
        label = f"{self.run.path.name}: " if len(self.trainer.runs) > 1 else ""
        note(f"{label}update {self.learner.step:,}: {evaluation.summary(scores, self.run.record.dataset)}")
        mean_return = scores["eval/return"]
        if math.isfinite(mean_return) and (
            self.progress.best_return is None or mean_return > self.progress.best_return
        ):
            self.progress.best_step = self.learner.step
            self.progress.best_return = mean_return
            self.progress.best_weights = checkpoints.policy_weights(self.learner)
        return scores

    def _warn_of_collapse(self) -> None:
        step = self.learner.step
        is_due = step % self.settings.eval_every == 0 or step == self.settings.steps
        collapse = collapse_of(self.run) if is_due and not self._collapsed else None
        if collapse:
            self._collapsed = True
            warn(f"{self.run.path} has collapsed: {collapse}")

    def save(self) -> None:
        self._require_finite(weights=True)
        self.progress.seconds = time.monotonic() - self._started_at
        checkpoints.save(self.learner, self.progress)
        self.run.set_status(step=self.learner.step)
        self._saved_step = self.learner.step

    def _require_finite(self, weights: bool) -> None:
        updater = self.learner.updater
        names = [name for name, mean in updater.means.read().items() if not math.isfinite(mean)]
        if weights:
            names += [name for name, tensor in updater.state().items() if not tensor.isfinite().all()]
        if names:
            raise OfflineRLError(
                f"{DIVERGED}: {names[0]} is not finite by update {self.learner.step:,}. The last good "
                f"checkpoint, {self.run.checkpoint_path(self._saved_step)}, is kept. Try lower learning rates or "
                "reward_scale."
            )
