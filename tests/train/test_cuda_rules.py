"""What CUDA demands of training, where only an emulated GPU can show it."""

import threading
import warnings

import gymnasium as gym
import numpy as np
import pytest
import torch

import offline_rl
from offline_rl import algorithms
from offline_rl._runs.run import Run
from offline_rl._schema.dataset_ids import EMBEDDED_ID
from offline_rl._train import population
from tests.support.datasets import record_random
from tests.support.emulated_gpu import DEVICE

SMALL = {"hidden_width": 8, "batch_size": 4, "eval_episodes": 0, "keep_policies": 1}


def train(algorithm, dataset=EMBEDDED_ID, **settings):
    return offline_rl.train(algorithm, dataset, **SMALL | settings)


def test_emulator_refuses_what_cuda_refuses(emulated_gpu):
    on_device = torch.ones(3, device=DEVICE)
    assert (on_device * torch.tensor(2.0)).tolist() == [2, 2, 2]
    with pytest.raises(RuntimeError, match="same device"):
        on_device + torch.ones(3)
    with pytest.raises(RuntimeError, match="single memory location"):
        torch.ones(1).expand(3).pin_memory()
    with pytest.raises(RuntimeError, match="previous error"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        on_device.sum().item()


def test_emulated_graph_runs_only_when_it_is_replayed(emulated_gpu):
    total = torch.ones(2, device=DEVICE)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        total.add_(2 * total)
    assert total.tolist() == [1, 1]
    graph.replay()
    graph.replay()
    assert total.tolist() == [9, 9]


class Camera(gym.Env):
    """As with OpenGL, it works only in the thread that built it."""

    observation_space = gym.spaces.Box(0, 255, (8, 8, 1), np.uint8)
    action_space = gym.spaces.Discrete(2)

    def __init__(self):
        self.thread = threading.get_ident()

    def reset(self, seed=None, options=None):
        return np.full((8, 8, 1), 9, np.uint8), {}

    def step(self, action):
        return self.reset()[0], float(threading.get_ident() == self.thread), False, False, {}

    def close(self):
        assert threading.get_ident() == self.thread


@pytest.fixture
def pictures(monkeypatch):
    monkeypatch.setitem(
        gym.registry, "Camera-v0", gym.envs.registration.EnvSpec("Camera-v0", Camera, max_episode_steps=3)
    )
    return record_random("Camera-v0", 2)


def test_environment_is_built_stepped_and_closed_in_one_thread(pictures, emulated_gpu):
    run = train("bc", pictures, steps=2, eval_every=1, eval_episodes=1)
    assert [row["eval/return"] for row in run.metrics] == [3, 3]


@pytest.mark.parametrize("precision", ["float32", "tf32"])
def test_convolutions_are_deterministic_and_have_the_chosen_precision(pictures, emulated_gpu, precision):
    train("bc", pictures, steps=1, precision=precision)
    assert emulated_gpu.convolution_flags == {(True, precision == "tf32")}
    assert not torch.backends.cudnn.deterministic


class Reading(algorithms.BC):
    def losses(self, batch, noise):
        losses, metrics = super().losses(batch, noise)
        losses["actor_loss"].item()
        return losses, metrics


class Counting(algorithms.BC):
    calls = 0

    def losses(self, batch, noise):
        self.calls += 1
        losses, _ = super().losses(batch, noise)
        return {"actor_loss": self.calls * losses["actor_loss"]}, {}


def test_failed_capture_restores_the_stream_names_its_cause_and_goes_on_eagerly(emulated_gpu, capfd):
    run = train(Reading, steps=5)
    assert "capturing it failed (CUDA error: operation not permitted when stream is capturing" in capfd.readouterr().err
    assert emulated_gpu.stream == "default"
    assert run.metrics == train("bc", steps=5, device="cpu").metrics


def test_graph_that_differs_from_eager_updates_is_dropped(emulated_gpu, capfd):
    train(Counting, steps=6)
    assert "differs from that of the same updates run eagerly" in capfd.readouterr().err
    assert emulated_gpu.replays == 1


def test_updates_before_the_capture_draw_no_warning(emulated_gpu):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        train("bc", steps=2)
    assert [warning for warning in caught if "capturable" in str(warning.message)] == []


@pytest.mark.slow
def test_graphs_share_one_pool_and_hold_a_limited_number_of_operations(emulated_gpu, monkeypatch):
    monkeypatch.setattr(population, "MOST_OPERATIONS_PER_GRAPH", 400)
    train("td3bc", steps=40, log_every=10)
    assert len(emulated_gpu.graphs) > 1
    assert len(emulated_gpu.pools) == 1
    assert 300 < max(len(graph.kernels) for graph in emulated_gpu.graphs) < 800


def population_sizes(runs):
    return [Run.open(run.path).attempts.read()[-1]["population"] for run in runs]


def test_population_is_sized_to_the_gpus_memory(emulated_gpu):
    emulated_gpu.memory = 2_500_000
    assert population_sizes(train("bc", steps=1, hidden_width=128, seeds=range(4))) == [2] * 4


def test_population_that_runs_out_of_memory_is_split(emulated_gpu, capfd):
    emulated_gpu.largest_allocation = 3 * 512 * 512 * 4  # The largest weights of three members.
    runs = train("bc", steps=2, hidden_width=512, seeds=range(4))
    assert "4 runs do not fit in the GPU's memory" in capfd.readouterr().err
    assert population_sizes(runs) == [2] * 4
    assert [run.step for run in runs] == [2] * 4
