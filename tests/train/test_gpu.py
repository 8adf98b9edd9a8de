"""The tests that need a GPU. `python benchmarks/gpu.py` runs them, with the benchmarks."""

from pathlib import Path

import pytest
import torch

from offline_rl._runs.run import Run
from offline_rl._train import cuda_graphs as graphs
from offline_rl._train import population
from tests.support.commands import TINY, tiny
from tests.support.oracle import FORMS
from tests.support.runs import stopping_at_evaluation

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
LENGTH = ["steps=80", "log_every=80", "keep_policies=1"]


def losses(folder):
    rows = [Run.open(path.parent).metrics.read()[-1] for path in sorted(Path(folder).rglob("run.json"))]
    assert rows
    return {f"{n} {key}": value for n, row in enumerate(rows) for key, value in row.items() if key.endswith("_loss")}


def assert_trains_as_on_the_cpu(cli, *arguments, tolerance=0.02):
    """Both devices draw the same random numbers."""
    cli("train", *arguments, *LENGTH, "device=cpu", "--out", "cpu").ok()
    assert "eagerly" not in cli("train", *arguments, *LENGTH, "device=cuda", "--out", "gpu").ok().err
    assert losses("gpu") == pytest.approx(losses("cpu"), rel=tolerance, abs=tolerance)


@pytest.mark.parametrize(("name", "discrete"), FORMS)
def test_every_algorithm_trains_as_on_the_cpu(cli, name, discrete):
    assert_trains_as_on_the_cpu(cli, *tiny(name, discrete))


@pytest.mark.parametrize("name", ["cql", "iql", "td3bc"])
def test_population_trains_as_on_the_cpu(cli, name):
    assert_trains_as_on_the_cpu(cli, name, *TINY, "--seeds", "0-1", "actor_learning_rate=1e-3,1e-4")


@pytest.mark.parametrize("option", ["sampler=per", "sampler=laber_ger", "precision=tf32", "precision=bfloat16"])
def test_samplers_and_precisions_train_as_on_the_cpu(cli, option):
    assert_trains_as_on_the_cpu(cli, "cql", *TINY, option, tolerance=0.1)


def test_prefetched_data_trains_as_on_the_cpu(cli, monkeypatch):
    monkeypatch.setattr(population, "gpu_memory", lambda _: 2**26)
    assert_trains_as_on_the_cpu(cli, "iql", *TINY, "--seeds", "0-2")


def test_stopped_graphs_end_like_unbroken_eager_updates(cli, monkeypatch):
    command = ["train", "cql", *TINY, "steps=200", "eval_every=100", "device=cuda", "--seeds", "0-2"]
    with stopping_at_evaluation():
        assert cli(*command, "--out", "graphs").code == 143
    cli(*command, "--out", "graphs").ok()
    monkeypatch.setattr(graphs, "cuda_capture", None)
    cli(*command, "--out", "eager").ok()
    assert losses("graphs") == pytest.approx(losses("eager"), rel=1e-3, abs=1e-3)
