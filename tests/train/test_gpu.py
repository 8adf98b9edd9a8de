"""Every command that uses a GPU, on the machine's own or else on an emulated one. `benchmarks/gpu.py` runs these."""

from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import _disable_current_modes

from offline_rl._runs.run import Run
from offline_rl._train import cuda_graphs, population
from tests.support.commands import SMALL, TINY, tiny
from tests.support.datasets import record_random
from tests.support.emulated_gpu import plug_into_workers
from tests.support.oracle import FORMS
from tests.support.runs import stopping_at_evaluation

pytestmark = pytest.mark.usefixtures("gpu")
HAS_REAL_GPU = torch.cuda.is_available()
LENGTH = ["steps=11", "log_every=11", "keep_policies=1", "eval_episodes=1"]
AS_A_GRAPH = "The update runs as a CUDA graph."
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def short_graphs(monkeypatch):
    """So that a few updates are enough to capture a graph of several, and to replay it."""
    monkeypatch.setattr(population, "MOST_UPDATES_PER_GRAPH", 2)


def runs_in(folder):
    runs = [Run.open(path.parent) for path in sorted(Path(folder).rglob("run.json"))]
    assert runs
    return runs


def losses(folder):
    rows = [run.metrics.read()[-1] for run in runs_in(folder)]
    return {f"{n} {key}": value for n, row in enumerate(rows) for key, value in row.items() if key.endswith("_loss")}


def assert_trains_as_on_the_cpu(cli, *command, tolerance=0.02):
    """Both devices draw the same random numbers."""
    cli(*command, *LENGTH, "device=cpu", "--out", "cpu").ok()
    assert AS_A_GRAPH in cli(*command, *LENGTH, "device=cuda", "--out", "gpu").ok().err
    assert losses("gpu") == pytest.approx(losses("cpu"), rel=tolerance, abs=tolerance)


def small(name, discrete=False):
    return [word for word in tiny(name, discrete) if not word.startswith("eval_episodes")]


@pytest.mark.parametrize(
    "form", [form if form == ("bc", False) else pytest.param(form, marks=slow) for form in FORMS], ids=str
)
def test_algorithm_trains_as_on_the_cpu(cli, form):
    assert_trains_as_on_the_cpu(cli, "train", *small(*form))


@slow
@pytest.mark.parametrize("name", ["cql", "iql", "td3bc"])
def test_population_trains_as_on_the_cpu(cli, name):
    assert_trains_as_on_the_cpu(cli, "train", *small(name), "--seeds", "0-1", "actor_learning_rate=1e-3,1e-4")


@slow
@pytest.mark.parametrize("option", ["sampler=per", "sampler=laber_ger", "precision=tf32", "precision=bfloat16"])
def test_samplers_and_precisions_train_as_on_the_cpu(cli, option):
    if option.endswith("bfloat16") and not HAS_REAL_GPU:
        pytest.skip("needs a GPU: the emulated one has no bfloat16")
    assert_trains_as_on_the_cpu(cli, "train", *small("cql"), option, tolerance=0.1)


@slow
def test_images_train_as_on_the_cpu(cli):
    data = ["--dataset", record_random("MinAtar/Breakout-v1", 3), "frame_stack=2", "random_shift=1"]
    assert_trains_as_on_the_cpu(cli, "train", "cql", *data, "hidden_width=8", "batch_size=4")


@slow
@pytest.mark.parametrize("seeds", ["0-0", "0-2"])
def test_data_too_large_for_the_gpu_trains_with_bounded_targets(cli, monkeypatch, seeds):
    monkeypatch.setattr(population, "gpu_memory", lambda _: 2**26)
    assert_trains_as_on_the_cpu(cli, "train", *small("iql"), "bounded_targets=true", "n_step=3", "--seeds", seeds)


@slow
def test_fine_tuning_trains_as_on_the_cpu(cli):
    cli("train", *tiny("calql"), "steps=2", "--out", "start").ok()
    assert_trains_as_on_the_cpu(cli, "finetune", "start", "warmup_env_steps=20")


@slow
@pytest.mark.parametrize("words", ["td3bc --seeds 0-2 cosine_schedule=true", "td3bc --seeds 0-0 sampler=per"])
def test_stopped_graphs_resume_to_the_end_of_unbroken_eager_updates(cli, monkeypatch, words):
    command = ["train", *words.split(), *TINY, "steps=22", "eval_every=11", "keep_policies=1", "device=cuda"]
    with stopping_at_evaluation():
        assert cli(*command, "--out", "graphs").code == 143
    assert "Resuming at update" in cli("resume", "graphs").ok().err
    monkeypatch.setattr(cuda_graphs, "EAGER_CALLS", 1000)
    cli(*command, "--out", "eager").ok()
    assert losses("graphs") == pytest.approx(losses("eager"), rel=1e-3 * HAS_REAL_GPU, abs=1e-3 * HAS_REAL_GPU)


@slow
def test_run_from_a_gpu_is_scored_ranked_exported_and_recorded(cli, short_fits):
    dataset = record_random("CartPole-v1", 6)
    trained = cli("train", "iql", "--dataset", dataset, *SMALL, "steps=2", "--out", "run", "--json").json()
    assert runs_in("run")[0].attempts.read()[0]["device"] != "cpu"

    assert cli("eval", "run", "--json").json()["mean_return"] == trained["mean_return"]
    ranking = cli("eval", "run", "--offline", "--policy", "last", "--steps", 2, "--json").json()
    assert len(ranking["policies"]) == 1
    # Exporting uses no GPU, but torch traces on the real `meta` device, and asks a real GPU for its generator.
    with _disable_current_modes(), mock.patch.object(torch.cuda, "is_available", lambda: HAS_REAL_GPU):
        assert Path(cli("export-policy", "run", "--json").json()["onnx"]).is_file()
    assert cli("collect", "--run", "run", "--episodes", 1, "--name", "test/again-v0", "--json").json()["episodes"] == 1


@slow
@pytest.mark.parametrize(
    "command",
    ["submit bc --seeds 0-1 --local --parallel 1", "tune bc --trials 1 --episodes 1 --parallel 1"],
    ids=["submit", "tune"],
)
def test_sweeps_and_searches_train_on_the_gpu(cli, monkeypatch, command):
    if not HAS_REAL_GPU:
        plug_into_workers(monkeypatch)
    dataset = record_random("CartPole-v1", 12)
    cli(*command.split(), "--dataset", dataset, "steps=3", "hidden_width=4", "batch_size=4", "--out", "runs").ok()
    assert "cpu" not in {run.attempts.read()[0]["device"] for run in runs_in("runs")}
    assert all(run.is_finished() for run in runs_in("runs"))
