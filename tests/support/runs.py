import contextlib
import itertools
import signal
import time
from pathlib import Path
from unittest import mock

import pytest
import torch

from offline_rl._envs.evaluator import Evaluator
from offline_rl._replay.dataset import TrainingData
from offline_rl._runs.run import Run
from offline_rl._train.building import read_checkpoint, saved_policy
from offline_rl._train.learner import Learner
from offline_rl._train.requirements import held_out_episodes, store_of


def slow_after_the_first(cases):
    """Cases of a test, of which a quick run takes one."""
    first, *others = cases
    as_tuples = (case if isinstance(case, tuple) else (case,) for case in others)
    return [first, *(pytest.param(*case, marks=pytest.mark.slow) for case in as_tuples)]


def read_policy(path):
    """From a file in a run's `policies` folder."""
    return saved_policy(Run.open(path.parents[1]), path)


def outcome(path):
    """Everything that must not depend on whether a run was interrupted."""
    files = {name: (path / name).read_bytes() for name in ("metrics.jsonl", "policies/last.safetensors")}
    files |= {file.name: file.read_bytes() for file in path.glob("policies/*")}
    tensors, _ = read_checkpoint(Run.open(path).checkpoints()[-1])
    return files | {name: tensor.numpy().tobytes() for name, tensor in tensors.items()}


def rows_in(path):
    return (path / "metrics.jsonl").read_bytes().count(b"\n") if (path / "metrics.jsonl").exists() else 0


SLOWING = """
import sys, time
if "offline_rl._launch.worker" in sys.orig_argv:
    def monotonic(real=time.monotonic):
        if sys._getframe(1).f_code.co_name == "advance":
            time.sleep(0.05)
        return real()
    time.monotonic = monotonic
"""


def slowing_folder():
    """On PYTHONPATH, it holds a sweep's workers to ten updates a second."""
    (folder := Path("slowing").absolute()).mkdir(exist_ok=True)
    (folder / "sitecustomize.py").write_text(SLOWING)
    return folder


@contextlib.contextmanager
def stopping_at_evaluation(after=0):
    """A run in this process gets SIGTERM as an evaluation starts, after this many others."""
    evaluate = Evaluator.run
    calls = itertools.count()

    def interrupted(*arguments, **options):
        if next(calls) >= after:
            signal.raise_signal(signal.SIGTERM)
            time.sleep(0.05)  # Python runs the handler in the main thread, and this may be another.
        return evaluate(*arguments, **options)

    with mock.patch.object(Evaluator, "run", interrupted):
        yield


def learner_of(run):
    store = store_of(run)
    held_out = held_out_episodes(run.settings, run.record.dataset)
    return Learner(run, run.algorithm(), store and TrainingData(store, run.settings, held_out), torch.device("cpu"))
