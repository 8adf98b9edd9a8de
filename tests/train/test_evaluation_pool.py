import contextlib
import os
import signal
from pathlib import Path

import gymnasium as gym
import pytest

import offline_rl
from offline_rl._envs.evaluator import Evaluator
from offline_rl._schema.dataset_ids import EMBEDDED_ID
from offline_rl._train import evaluation_pool, trainer
from tests.support.runs import outcome

pytestmark = pytest.mark.slow
SETTINGS = {"steps": 8, "eval_every": 2, "eval_episodes": 2, "hidden_width": 8, "batch_size": 4, "seeds": range(3)}


@pytest.fixture
def workers(monkeypatch):
    """The processes that have started, as they do here after the first evaluation."""
    started = []

    class Listed(evaluation_pool.Worker):
        def __init__(self, variables):
            super().__init__(variables)
            started.append(self._process)

    monkeypatch.setattr(evaluation_pool, "Worker", Listed)
    monkeypatch.setattr(evaluation_pool, "LEAST_SECONDS_SPENT", 0)
    monkeypatch.setattr(evaluation_pool, "LEAST_SECONDS_LEFT", 1e-9)
    return started


@contextlib.contextmanager
def pool_of(size):
    """Whatever cores the machine has."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(trainer.Loop, "_evaluation_workers", lambda *_: size)
        yield


def outcomes(size, **options):
    with pool_of(size):
        runs = offline_rl.train("iql", EMBEDDED_ID, out=f"with-{size}", **SETTINGS, **options)
    return [outcome(Path(run.path)) for run in runs]


def test_workers_give_the_scores_of_this_process_and_one_that_dies_costs_none(workers, monkeypatch, capfd):
    expected = outcomes(0)
    here = []
    run = Evaluator.run
    monkeypatch.setattr(Evaluator, "run", lambda *given, **options: here.append(1) or run(*given, **options))

    def kill_before_the_last_round(row):
        if (row["step"], row["seed"]) == (6, 2):
            assert len(here) == 3
            os.kill(workers[0].pid, signal.SIGKILL)

    assert outcomes(2, callback=kill_before_the_last_round) == expected
    assert "one failed (its process died)" in capfd.readouterr().err
    assert [worker.returncode for worker in workers] == [-signal.SIGKILL] * 2


def test_environment_that_a_script_changed_is_not_evaluated_in_workers(workers, monkeypatch, capfd):
    hopper = type(gym.make("Hopper-v5").unwrapped)
    monkeypatch.setattr(hopper, "healthy_reward", 5.0)
    assert outcomes(1) == outcomes(0)
    assert "their scores differ" in capfd.readouterr().err


def test_gpu_is_evaluated_in_a_worker_if_a_core_is_spare(workers, gpu, monkeypatch, capfd):
    monkeypatch.setattr(trainer, "usable_cores", lambda: 2)
    runs = offline_rl.train("bc", EMBEDDED_ID, **SETTINGS, device="cuda")
    assert len(workers) == 1
    assert "without workers" not in capfd.readouterr().err
    assert [sum("eval/return" in row for row in run.metrics) for run in runs] == [4] * 3
