"""Evaluating the members of a population all at once, in worker processes.

A worker builds the algorithm and the environment anew, so it may lack something that this process has, such as an
environment that a script registered. It is therefore trusted only once it has repeated an evaluation of this process
exactly. Where an evaluation ran then makes no difference to a run.
"""

import contextlib
import queue
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path

import torch
from torch import Tensor

from offline_rl._core.console import note
from offline_rl._core.errors import first_line
from offline_rl._policy.files import load_weights, weights_of
from offline_rl._policy.policy import PolicyModule
from offline_rl._policy.scalers import Scalers
from offline_rl._replay.transitions import BatchOptions
from offline_rl._runs.rows import Row
from offline_rl._runs.run import Run
from offline_rl._train import evaluation
from offline_rl._train.building import build_algorithm
from offline_rl._train.device import CPU, configure_torch
from offline_rl._train.learner import Learner
from offline_rl._train.workers import POLL_SECONDS, Worker

# Workers take seconds to start. So they do once evaluating has taken this long, and if this much of it is left.
LEAST_SECONDS_SPENT = 2
LEAST_SECONDS_LEFT = 20


class EvaluationPool(contextlib.AbstractContextManager["EvaluationPool"]):
    """With a `size` of 0, every evaluation runs in this process."""

    def __init__(self, size: int = 0, members: int = 1) -> None:
        self._size = size
        self._members = members
        self._seconds_spent = 0.0
        self._workers: list[Worker] = []
        self._idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
        self._threads = ThreadPoolExecutor(max(size, 1))
        self._trials: list[tuple[Future[Row], Row]] = []
        self._begun: dict[tuple[Learner, int], Future[Row]] = {}

    def __exit__(self, *_: object) -> None:
        self._close_workers()
        self._threads.shutdown(cancel_futures=True)

    def begin(self, learner: Learner, step: int, weights: Mapping[str, Tensor]) -> None:
        """Start on an evaluation that `scores` will be asked for, perhaps by another thread. It does not wait."""
        if self._workers and (learner, step) not in self._begun:
            self._begun[learner, step] = self._submit(learner, weights)

    def scores(self, learner: Learner, check_stop: Callable[[], None]) -> Row:
        begun = self._begun.pop((learner, learner.step), None)
        if begun:
            self._check_trials(check_stop)
        scores = self._result(begun, check_stop) if begun and self._workers else None
        if scores:
            return scores
        began = time.monotonic()
        scores = evaluation.evaluate(evaluation.Subject.of(learner), check_stop)
        seconds = time.monotonic() - began
        self._seconds_spent += seconds
        rounds_left = (learner.settings.steps - learner.step) / learner.settings.eval_every
        pays = (
            self._seconds_spent >= LEAST_SECONDS_SPENT and seconds * rounds_left * self._members >= LEAST_SECONDS_LEFT
        )
        if pays and self._size and not self._workers:
            self._start(learner, scores)
        return scores

    def _start(self, learner: Learner, scores: Row) -> None:
        note(f"Evaluations move to {self._size} worker {'process' if self._size == 1 else 'processes'}.")
        for _ in range(self._size):
            # A worker has this process's count of threads, to round as it does. They must not spin while they wait.
            self._workers.append(Worker({"OMP_WAIT_POLICY": "PASSIVE"}))
            self._idle.put(self._workers[-1])
        self._trials = [(self._submit(learner, weights_of(learner.algorithm)), scores) for _ in self._workers]

    def _check_trials(self, check_stop: Callable[[], None]) -> None:
        while self._trials and self._workers:
            trial, expected = self._trials.pop()
            scores = self._result(trial, check_stop)
            if scores and repr(scores) != repr(expected):  # NaN is not equal to itself.
                self._give_up("their scores differ from its own")

    def _submit(self, learner: Learner, weights: Mapping[str, Tensor]) -> Future[Row]:
        weights = {name: tensor.detach().clone() for name, tensor in weights.items()}
        arguments = learner.run.path.absolute(), learner.scalers, learner.options, weights, torch.get_num_threads()

        def in_idle_worker() -> Row:
            worker = self._idle.get()
            try:
                return worker.call(_evaluate, *arguments)
            finally:
                self._idle.put(worker)

        return self._threads.submit(in_idle_worker)

    def _result(self, future: Future[Row], check_stop: Callable[[], None]) -> Row | None:
        """None if the worker failed. If the fault is the run's own, this process then meets it too."""
        while not wait([future], POLL_SECONDS).done:
            check_stop()
        try:
            return future.result()
        except Exception as error:
            self._give_up(f"one failed ({first_line(error)})")
            return None

    def _give_up(self, cause: str) -> None:
        note(f"Evaluations go on in this process, without workers, because {cause}.")
        self._close_workers()

    def _close_workers(self) -> None:
        self._size = 0
        while self._workers:
            self._workers.pop().close()


def _evaluate(path: Path, scalers: Scalers, options: BatchOptions, weights: dict[str, Tensor], threads: int) -> Row:
    """Runs in a worker."""
    run = Run.open(path)
    entry = run.algorithm()
    settings = run.settings_as(entry.settings_class)
    with configure_torch(CPU, threads):
        algorithm = build_algorithm(entry.algorithm, settings, scalers.spaces)
        load_weights(algorithm, weights)
        policy = PolicyModule(algorithm.actor, scalers, algorithm.action_limits)
        subject = evaluation.Subject(settings, run.record.dataset, algorithm, policy, options)
        return evaluation.evaluate(subject, check_stop=lambda: None)
