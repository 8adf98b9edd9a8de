"""Training the phases that come before a run's own updates, and then relabelling its dataset.

A phase is kept under the home, by a hash of all that decides it. So it resumes, and runs that share it train it once.
"""

import contextlib
import functools
import hashlib
import json
import math
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch
from filelock import Timeout

from offline_rl._core.console import note, note_once, progress
from offline_rl._core.errors import OfflineRLError
from offline_rl._core.lists import grouped
from offline_rl._core.locks import file_lock
from offline_rl._core.paths import phases_folder
from offline_rl._core.signals import Stopped
from offline_rl._core.tensor_files import DamagedFile, save_tensors, with_prefix
from offline_rl._policy.files import load_weights
from offline_rl._replay.dataset import TrainingData
from offline_rl._runs.run import DIVERGED
from offline_rl._settings.engines import engine_for
from offline_rl._settings.registry import RegisteredAlgorithm
from offline_rl._train.building import CHECKPOINT_VERSION, build_algorithm, data_files_read, read_checkpoint
from offline_rl._train.learner import Learner, learner_for
from offline_rl._train.population import Population, populations
from offline_rl._train.relabelling import Labels, relabel
from offline_rl.algorithms.base import Algorithm

LOCK_POLL_SECONDS = 0.5


class Preparation:
    """Takes learners on the same data to where their first update, or their checkpoint, can follow."""

    def __init__(self, data: TrainingData, device: torch.device, check_stop: Callable[[], None]) -> None:
        self.data = data
        self.device = device
        self.check_stop = check_stop

    def prepare_runs(self, learners: Sequence[Learner]) -> None:
        """A checkpoint holds its phases' weights, and a run keeps its labels, so neither is made twice."""
        new = [learner for learner in learners if not (learner.run.checkpoints() or learner.run.record.parent)]
        self._load_phases(new)
        for learner in learners:
            path = learner.run.labels_path
            if learner in new and learner.algorithm.relabels:
                self._labels_of(learner).save(path)
            if learner.algorithm.relabels and not path.exists():
                raise DamagedFile(path, "it is missing")
            learner.meet_data(Labels.load(path) if learner.algorithm.relabels else None)

    def _labels_of(self, learner: Learner) -> Labels:
        return relabel(learner.algorithm, self.data.transitions, learner.seeds.acting)

    def _load_phases(self, owners: Sequence[Learner]) -> None:
        wanted = [(owner, phase) for owner in owners for phase in owner.algorithm._phases]
        with contextlib.ExitStack() as held:
            learners = [held.enter_context(contextlib.closing(self._learner(*pair))) for pair in wanted]
            paths = {learner: self._path_of(learner) for learner in learners}
            if learners:
                self._load_phases(learners)
            for learner in learners:
                learner.meet_data(self._labels_of(learner) if learner.algorithm.relabels else None)
            for alike in grouped(learners, lambda learner: learner.entry.algorithm):
                self._train({paths[learner]: learner for learner in alike})
            for (owner, phase), learner in zip(wanted, learners, strict=True):
                tensors, record = read_checkpoint(paths[learner])
                _hand_over(with_prefix("algorithm.", tensors), phase, owner.algorithm)
                _log(learner, record["step"], record["metrics"])

    def _learner(self, owner: Learner, phase: Algorithm) -> Learner:
        kind = type(phase)
        is_ours = kind.__module__.startswith("offline_rl.")
        entry = RegisteredAlgorithm(kind.__name__, kind, type(phase.settings), None if is_ours else owner.entry.loaded)
        learner = learner_for(owner.run, entry, self.data, self.device, phase.settings)
        learner.engine.name = engine_for(phase.settings, owner.run.record.dataset, on_gpu=self.device.type != "cpu")
        return learner

    def _path_of(self, learner: Learner) -> Path:
        entry = learner.entry
        record = learner.run.record
        with data_files_read() as inputs:
            build_algorithm(entry.algorithm, learner.settings, learner.policy.spaces)
        code = [_our_source(), torch.__version__, entry.algorithm.__qualname__, entry.code and entry.code.digest]
        store = self.data.store.manifest.model_dump(mode="json")
        data = [store, record.dataset.names_environment, repr(learner.policy.spaces), sorted(inputs.values())]
        hardware = [self.device.type, learner.engine.name, torch.get_num_threads()]
        text = json.dumps([code, data, hardware, learner.settings.decisive()], sort_keys=True)
        return phases_folder() / f"{hashlib.sha256(text.encode()).hexdigest()[:32]}.safetensors"

    def _train(self, learners: dict[Path, Learner]) -> None:
        with contextlib.ExitStack() as held:
            for path in sorted(learners):  # In one order, so that two processes cannot wait for each other.
                held.enter_context(self._locked(path))
            for path, learner in learners.items():
                with contextlib.suppress(FileNotFoundError, DamagedFile):
                    learner.restore(*read_checkpoint(path))
            paths = {learner: path for path, learner in learners.items() if learner.step < learner.settings.steps}
            for in_step in grouped(paths, lambda learner: learner.step):
                for group in populations(in_step, self.device):
                    self._train_together({learner: paths[learner] for learner in group})

    @contextlib.contextmanager
    def _locked(self, path: Path) -> Iterator[None]:
        lock = file_lock(path.with_suffix(".lock"))
        while not lock.is_locked:
            try:
                lock.acquire(timeout=LOCK_POLL_SECONDS)
            except Timeout:
                note_once("Another process is training a phase that this run shares. Waiting for it.")
                self.check_stop()
        try:
            yield
        finally:
            lock.release()

    def _train_together(self, paths: dict[Learner, Path]) -> None:
        members = list(paths)
        first = members[0]
        steps = first.settings.steps
        note(f"Training the phase {first.entry.name}, from update {first.step:,} to {steps:,}.")
        with contextlib.ExitStack() as held:
            trainer: Learner | Population = first
            if len(members) > 1 or first.device != self.device:
                trainer = held.enter_context(Population(members, self.device, first.engine.name))
            report = held.enter_context(progress(first.entry.name, steps, "updates", first.step))
            saved_at = time.monotonic()
            try:
                while trainer.step < steps:
                    self.check_stop()
                    trainer.update(steps, self.check_stop)
                    report(trainer.step)
                    if trainer.step == steps or time.monotonic() - saved_at > first.settings.checkpoint_seconds:
                        _save(trainer, paths)
                        saved_at = time.monotonic()
            except Stopped:
                _save(trainer, paths)
                raise


def _save(trainer: Learner | Population, paths: dict[Learner, Path]) -> None:
    """The metrics are means since the last save."""
    if isinstance(trainer, Population):
        trainer.snapshot().hand_to(list(paths))
    for learner, path in paths.items():
        tensors, record = learner.state()
        metrics = learner.updater.means.read()
        weights = with_prefix("algorithm.", tensors).values()
        if not (all(map(math.isfinite, metrics.values())) and all(weight.isfinite().all() for weight in weights)):
            raise OfflineRLError(
                f"{DIVERGED}: the phase {learner.entry.name} is not finite by update {learner.step:,}. Try a lower "
                "learning rate."
            )
        kept = {name: tensor for name, tensor in tensors.items() if not name.startswith("means.")}
        save_tensors(path, kept, record | {"metrics": metrics}, CHECKPOINT_VERSION)
        if metrics and learner.step < learner.settings.steps:
            _log(learner, learner.step, metrics)
    trainer.updater.means.clear()


def _log(learner: Learner, step: int, metrics: dict[str, float]) -> None:
    rows = learner.run.phases
    rows.replace([*rows.read(), {"phase": learner.entry.name, "step": step} | metrics])


def _hand_over(weights: dict[str, torch.Tensor], phase: Algorithm, owner: Algorithm) -> None:
    """A target that follows one of the phase's networks was copied before those had been trained."""
    load_weights(phase, weights)
    trained = set(phase.parameters())
    for target, network in owner._target_pairs:
        if trained & set(network.parameters()):
            target.load_state_dict(network.state_dict())


@functools.cache
def _our_source() -> str:
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()
