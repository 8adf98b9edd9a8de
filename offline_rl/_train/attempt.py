"""One start of some runs, whose locks the caller holds: from opening their data to their last update."""

import contextlib
import importlib.metadata
import os
import platform
import time
from collections.abc import Iterator, Sequence

import torch

from offline_rl._core.console import amount, copied_to, note, warn
from offline_rl._core.errors import OfflineRLError
from offline_rl._core.signals import StopRequest
from offline_rl._envs.evaluation import Evaluator
from offline_rl._envs.make import NoEnvironment, environment_warnings, simulator_versions
from offline_rl._runs import data_return
from offline_rl._runs import tensorboard_logger as tensorboard_mirror
from offline_rl._runs import wandb_logger as wandb_mirror
from offline_rl._runs.run import Run
from offline_rl._settings.schema import DatasetOrEnvSettings, as_text
from offline_rl._store.store import Store
from offline_rl._train.building import ignored_settings
from offline_rl._train.compatibility import grouped, why_alone
from offline_rl._train.device import choose_device, choose_threads, tuned
from offline_rl._train.grouping import populations
from offline_rl._train.learner import Learner, TrainingData
from offline_rl._train.loop import Loop
from offline_rl._train.monitor import Monitor
from offline_rl._train.online import env_steps_before
from offline_rl._train.population import Population
from offline_rl._train.requirements import held_out_episodes, store_of, warn_of_faults, warn_of_gaps

LIBRARIES = ("offline-rl", "torch", "tensordict", "torchrl", "minari", "gymnasium", "mujoco", "numpy", "wandb")
CPU = torch.device("cpu")


class Attempt:
    def __init__(
        self, runs: Sequence[Run], stop: StopRequest, most_threads: int | None, failures: dict[Run, OfflineRLError]
    ) -> None:
        """A run that fails by itself is added to `failures`."""
        self.runs, self.stop, self.most_threads, self.failures = runs, stop, most_threads, failures
        self._stores: dict[tuple[str, str], Store | None] = {}

    def unfinished(self) -> list[Run]:
        return [run for run in self.runs if run not in self.failures and not run.is_finished()]

    def train(self) -> None:
        for runs in grouped(self.runs, _data_and_hardware):
            first = runs[0]
            try:
                store, device = self._store(first), choose_device(first.settings.device)
                attempts = first.attempts.read()
            except OfflineRLError as error:
                for run in runs:
                    self._fail(run, error)
                continue
            self.stop.check()
            # The order of a sum depends on the thread count, so a resumed run keeps it where it can.
            wanted = first.settings.threads or (attempts[-1]["threads"] if attempts else None)
            with tuned(device, choose_threads(wanted, self.most_threads), first.settings.precision):
                self._train_on(runs, TrainingData(store, first.settings) if store else None, device)

    def _store(self, run: Run) -> Store | None:
        if (key := (run.record.dataset.dataset_id, run.record.dataset.fingerprint)) not in self._stores:
            self._stores[key] = store = store_of(run)
            if store:
                warn_of_faults(store.manifest)
                for text in environment_warnings(store) if run.settings.eval_episodes or run.is_online else ():
                    warn(text)
        return self._stores[key]

    def _train_on(self, runs: Sequence[Run], data: TrainingData | None, device: torch.device) -> None:
        learners = []
        for run in runs:
            with self._failing_alone(run):
                # A population does the training on a GPU, even of one run, wherever it can.
                on_host = not why_alone(run.settings, run.is_online)
                learner = Learner(run, run.algorithm(), data, CPU if on_host else device)
                if learner.device != device and learner.algorithm.draws_alone:
                    learner = Learner(run, run.algorithm(), data, device)
                learners.append(learner)
        try:
            for group in list(populations(learners, on_gpu=device.type == "cuda")):
                _go_back_in_step([learner.run for learner in group])
                monitors = []
                for learner in group:
                    with self._failing_alone(learner.run):
                        monitors.append(Monitor(learner.run, learner))
                # A run from checkpoint format 1 draws its random numbers in a way that cannot be batched.
                for members in grouped(monitors, lambda m: (m.learner.step, m.learner.has_saved_generators and m)):
                    self._train_group(members, device)
        finally:
            for learner in learners:
                learner.close()

    def _train_group(self, monitors: list[Monitor], device: torch.device) -> None:
        with contextlib.ExitStack() as resources:
            for monitor in monitors:
                with self._failing_alone(monitor.run):
                    self._begin(monitor, device, len(monitors), resources)
            if not (monitors := [monitor for monitor in monitors if monitor.run not in self.failures]):
                return
            learners = [monitor.learner for monitor in monitors]
            trainer: Learner | Population = learners[0]
            if len(learners) > 1 or learners[0].device != device:
                trainer = resources.enter_context(contextlib.closing(Population(learners, device)))
            loop = Loop(trainer, monitors, self.stop, lambda monitor, error: self._fail(monitor.run, error))
            try:
                loop.train()
            except OfflineRLError as error:
                for monitor in monitors:
                    self._fail(monitor.run, error)
            finally:
                for monitor in (monitor for monitor in monitors if monitor.finished):
                    monitor.run.set_status(state="finished", step=monitor.learner.step, reason=None)

    def _begin(self, monitor: Monitor, device: torch.device, members: int, resources: contextlib.ExitStack) -> None:
        run, learner = monitor.run, monitor.learner
        if store := self._store(run):
            warn_of_gaps(learner.settings, learner.algorithm.needs, store)
            if not run.record.data_return:
                run.save_record(data_return=data_return.measure(Store(store.path, run.record.dataset, store.columns)))
        if run.settings.eval_episodes:
            try:
                evaluator = Evaluator(run.record.dataset, run.settings.eval_episodes, run.settings.eval_seed)
                resources.enter_context(evaluator).require_goals(learner.policy)
                monitor.evaluator = evaluator
            except NoEnvironment as error:
                warn(f"{error} Training goes on without evaluation.")
        monitor.label = f"{run.path.name}: " if len(self.runs) > 1 else ""
        _record_attempt(monitor, device, members)
        run.set_status(state="running", step=learner.step, reason=None)
        start = f"Resuming at update {learner.step:,}:" if learner.step else "Training"
        together = f", in a population of {members}" if members > 1 else ""
        note(
            f"{start} {run.settings.algorithm} on {_described(run)} in {run.path}; {device}, "
            f"threads={torch.get_num_threads()}, reward_scale={learner.options.reward_scale:.4g}{together}"
        )
        _note_derived_sizes(learner)
        _note_idle_settings(learner)
        resources.enter_context(wandb_mirror.mirrored(run))
        resources.enter_context(tensorboard_mirror.mirrored(run))

    @contextlib.contextmanager
    def _failing_alone(self, run: Run) -> Iterator[None]:
        try:
            with copied_to(run.log_path):
                yield
        except OfflineRLError as error:
            self._fail(run, error)

    def _fail(self, run: Run, error: OfflineRLError) -> None:
        if self.failures.setdefault(run, error) is error:
            run.set_status(state="failed", reason=str(error))
            if len(self.runs) > 1:
                with copied_to(run.log_path):
                    note(f"{run.path.name}: failed. {error}")


def _data_and_hardware(run: Run) -> str:
    keys = ["validation_fraction", "best_fraction", "frame_stack", "normalize_observations"]
    keys += ["device", "threads", "precision"]
    dataset = run.record.dataset
    return repr([dataset.dataset_id, dataset.fingerprint, *(getattr(run.settings, key, None) for key in keys)])


def _go_back_in_step(runs: Sequence[Run]) -> None:
    """A kill while a population is saved leaves some members one checkpoint ahead. Those go back to the one before."""
    saved = {run: [path.name for path in run.checkpoints()] for run in runs}
    newest = {names[-1] for names in saved.values() if names}
    for run, names in saved.items():
        was_member = any(attempt.get("population", 1) > 1 for attempt in run.attempts.read()[-1:])
        if was_member and len(names) > 1 and names[-2] in newest:
            run.checkpoints()[-1].unlink()


def _record_attempt(monitor: Monitor, device: torch.device, members: int) -> None:
    run, step, attempts = monitor.run, monitor.learner.step, monitor.run.attempts.read()
    versions = {"python": platform.python_version()}
    for name in LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    setup = {"device": str(device), "threads": torch.get_num_threads(), "versions": versions, "population": members}
    setup["simulators"] = simulator_versions(run.record.dataset)
    if step and not attempts:
        warn(f"{run.attempts.path} is missing or empty, so the devices and versions of earlier starts are unknown.")
    if step and attempts and (changed := [key for key in setup if attempts[-1].get(key, setup[key]) != setup[key]]):
        warn(f"The {' and '.join(changed)} changed, so the run will not match an uninterrupted one bit for bit.")
    if run.record.dataset.names_another_maze and attempts and "simulators" not in attempts[-1]:
        warn(f"The returns that {run.path} has logged so far are from the wrong maze. Its best policy is chosen anew.")
        monitor.progress.best_return, monitor.progress.best_weights = None, {}
    facts = {"step": step, "time": time.time(), "host": platform.node(), "pid": os.getpid()}
    run.attempts.replace([*attempts, facts | {"reward_scale": monitor.learner.options.reward_scale} | setup])


def _note_derived_sizes(learner: Learner) -> None:
    """The quantities that other libraries take as settings, for an algorithm that may learn either way."""
    if not isinstance(settings := learner.settings, DatasetOrEnvSettings):
        return
    weights = sum(weight.numel() for weight in learner.algorithm.parameters() if weight.requires_grad)
    replayed = settings.batch_size * learner.options.spec.length
    text = f"{weights:,} weights; {settings.steps:,} updates of {replayed:,} replayed steps each"
    if learner.explorer:
        steps = env_steps_before(settings.steps, settings)
        text += (
            f"; {steps:,} agent steps, which are {steps * settings.action_repeat:,} environment steps; "
            f"{replayed * settings.updates_per_env_step:,.6g} replayed steps for each agent step"
        )
    note(f"{text}.")


def _note_idle_settings(learner: Learner) -> None:
    settings, idle = learner.settings, set(learner.run.record.unused)
    if learner.entry.code:
        idle.update(ignored_settings(learner.entry.algorithm, settings, learner.policy.spaces))
    defaults = type(settings).default_values()
    if changed := [
        f"{key}={as_text(value)}" for key, value in sorted(settings) if key in idle and value != defaults.get(key)
    ]:
        note(f"These settings do nothing in this run: {', '.join(changed)}.")


def _described(run: Run) -> str:
    dataset, facts = run.record.dataset, []
    if dataset.episodes:
        earned = f", mean return {amount(dataset.returns.mean)}" if dataset.has_rewards else ""
        facts.append(f"{dataset.transitions:,} transitions{earned}")
    if count := held_out_episodes(run.settings, dataset):
        facts.append(f"{count:,} of {dataset.episodes:,} episodes held out")
    elif not dataset.names_environment:
        facts.append(f"none of its {dataset.episodes:,} episodes held out")
    return f"{dataset.dataset_id} ({', '.join([*facts, 'online'] if run.is_online else facts)})"
