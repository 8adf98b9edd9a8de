"""The suite's twelve datasets: where each comes from, and which returns score 0 and 100 on it.

`--outside` names a folder with files that others published. docs/benchmarks/scores.md says where.
"""

import subprocess
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import gymnasium as gym
import h5py
import minari
import numpy as np
from minari.data_collector import EpisodeBuffer
from workbench import RECORD, Workbench, offline_rl

STEPS = 200_000
FIRST_SEED = 100_000
Policy = Callable[[np.ndarray, np.random.Generator], np.ndarray]


class Dataset(NamedTuple):
    name: str
    environment: str
    reference: float
    """The return that scores 100. A random policy's scores 0."""
    source: str
    """`snapshots TASK ITERATIONS`, `recorded POLICIES`, `random`, `file NAME` or `embedded`."""


SUITE = [
    Dataset("builtin/hopper/medium-v0", "Hopper-v5", 1151, "embedded"),
    Dataset("suite/hopper-expert-v0", "Hopper-v5", 3385, "snapshots hopper 500"),
    Dataset("suite/walker2d-mediocre-v0", "Walker2d-v5", 1188, "snapshots walker2d 40"),
    Dataset("suite/hopper-mix-v0", "Hopper-v5", 2984, "snapshots hopper 0 20 40 100"),
    Dataset("suite/walker2d-mix-v0", "Walker2d-v5", 4085, "snapshots walker2d 20 40 60 160"),
    Dataset("suite/halfcheetah-mix-v0", "HalfCheetah-v5", 3627, "snapshots halfcheetah 0 40 160 500"),
    Dataset("suite/hopper-late-v0", "Hopper-v5", 1707, "recorded weak strong"),
    Dataset("suite/pendulum-replay-v0", "Pendulum-v1", -150, "file pendulum_v1.1.0.h5"),
    Dataset("suite/pendulum-random-v0", "Pendulum-v1", -150, "random"),
    Dataset("suite/cartpole-replay-v0", "CartPole-v1", 500, "file cartpole_v1.1.0.h5"),
    Dataset("suite/cartpole-random-v0", "CartPole-v1", 500, "random"),
    Dataset("suite/door-human-v0", "AdroitHandDoor-v1", 174, "file human-v2"),
]


def prepare(bench: Workbench, dataset: Dataset) -> None:
    kind, *words = dataset.source.split()
    if kind == "embedded" or bench.has_store(dataset.name):
        return
    if kind == "random":
        offline_rl("collect", "--env", dataset.environment, "--steps", STEPS // 2, "--name", dataset.name)
    elif kind == "file":
        path = bench.outside(words[0])
        offline_rl("import", path, "--name", dataset.name, *([] if path.is_dir() else ["--env", dataset.environment]))
    else:
        if not (bench.folder / "minari" / dataset.name).exists() and kind == "recorded":
            subprocess.run([sys.executable, RECORD, dataset.name, *words], check=True, stdout=sys.stderr)
        elif not (bench.folder / "minari" / dataset.name).exists():
            file = bench.outside(f"{words[0]}.h5")
            record(dataset.name, dataset.environment, [_snapshot(file, int(n)) for n in words[1:]], STEPS)
        offline_rl("fetch", dataset.name)


def random_return(dataset: Dataset, episodes: int = 20) -> float:
    if dataset.environment.startswith("Adroit"):
        import gymnasium_robotics  # noqa: F401  It registers the environment.
    environment = gym.make(dataset.environment)
    environment.action_space.seed(0)
    played = [_episode(environment, lambda *_: environment.action_space.sample(), seed) for seed in range(episodes)]
    return float(np.mean([episode.rewards.sum() for episode in played]))


def record(name: str, environment_id: str, policies: list[Policy], steps: int) -> None:
    """A Minari dataset of whole episodes, in which the policies share the steps equally."""
    environment = gym.make(environment_id)
    episodes = []
    for policy in policies:
        left = steps / len(policies)
        while left > 0:
            episodes.append(_episode(environment, policy, FIRST_SEED + len(episodes)))
            left -= len(episodes[-1].rewards)
    with warnings.catch_warnings(action="ignore"):  # Minari warns of each optional field left empty.
        minari.create_dataset_from_buffers(name, episodes, env=environment)


def _snapshot(path: Path, iteration: int) -> Policy:
    """A Gaussian policy after so many TRPO iterations: standardised inputs, then two tanh layers."""
    with h5py.File(path) as file:
        saved = file[f"snapshots/iter{iteration:07}/GaussianPolicy"]
        mean, square = (saved[f"obsnorm/Standardizer/{key}_1_D"][0] for key in ("mean", "meansq"))
        names = "hidden/FeedforwardNet/layer_0", "hidden/FeedforwardNet/layer_2", "out"
        *hidden, last = [(saved[f"{name}/AffineLayer/W"][:], saved[f"{name}/AffineLayer/b"][0]) for name in names]
        noise = np.exp(saved["logstdevs_1_Da"][0])
    std = np.sqrt(np.maximum(square - mean**2, 0)) + 1e-6

    def act(observation: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        values = (observation - mean) / std
        for weight, bias in hidden:
            values = np.tanh(values @ weight + bias)
        return (values @ last[0] + last[1] + noise * rng.standard_normal(len(noise))).clip(-1, 1).astype(np.float32)

    return act


def _episode(environment: gym.Env, policy: Policy, seed: int) -> EpisodeBuffer:
    rng = np.random.default_rng(seed)
    observations = [environment.reset(seed=seed)[0]]
    rows = []
    while not rows or not any(rows[-1][2:]):
        action = policy(observations[-1], rng)
        observation, *outcome, _ = environment.step(action)
        observations.append(observation)
        rows.append((action, *outcome))
    names = ("actions", "rewards", "terminations", "truncations")
    columns = map(np.array, zip(*rows, strict=True))
    return EpisodeBuffer(seed=seed, observations=np.array(observations), **dict(zip(names, columns, strict=True)))
