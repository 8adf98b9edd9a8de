"""What evaluation adds to a run of five seeds on an imitated device, which sleeps as long as its updates would take.

    python benchmarks/evaluating.py

The simulator sleeps too, as if each worker had a core of its own: an evaluation spends 1.5 s in it, as in HalfCheetah.
The policy, the workers, the snapshots, the metrics and the checkpoints are real.
"""

import argparse
import contextlib
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import gymnasium as gym
import numpy as np
import torch
from workbench import row, table

import offline_rl
from offline_rl._train import trainer
from offline_rl._train.population import Population

UPDATES_A_SECOND = 2000
SECONDS_AN_EVALUATION = 1.5
EPISODES = 10
EPISODE_LENGTH = 100


class Sleeping(gym.Env):
    observation_space = gym.spaces.Box(-np.inf, np.inf, (11,), np.float64)
    action_space = gym.spaces.Box(-1, 1, (3,), np.float32)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        time.sleep(SECONDS_AN_EVALUATION / EPISODES)  # In one piece, since every sleep overshoots.
        return self.np_random.normal(size=11), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        return self.np_random.normal(size=11), float(action.sum()), False, False, {}


gym.register("Sleeping-v0", f"{__name__}:Sleeping", max_episode_steps=EPISODE_LENGTH)


class ImitatedDevice(Population):
    def __enter__(self) -> "ImitatedDevice":
        super().update(1)
        self.device = torch.device("meta")  # The loop runs ahead of any device that is not the CPU.
        return self

    def update(self, until: int, check_stop: Callable[[], None] = lambda: None) -> None:
        time.sleep((until - self.step) / UPDATES_A_SECOND)
        self.step = until


def seconds_of_run(steps: int, episodes: int, cores: int, out: Path) -> float:
    with (
        mock.patch.object(trainer, "Population", ImitatedDevice),
        mock.patch.object(trainer, "usable_cores", lambda: cores),
    ):
        began = time.monotonic()
        settings = {"steps": steps, "eval_episodes": episodes, "hidden_width": 64, "engine": "eager", "device": "cpu"}
        offline_rl.train("iql", "builtin/hopper/medium-v0", env="Sleeping-v0", seeds=range(5), out=out, **settings)
        return time.monotonic() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=1_000_000)
    parser.add_argument("--cores", type=int, nargs="+", default=[6, 1], help="that the run believes it has")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as name, contextlib.chdir(name):
        os.environ.update(OFFLINE_RL_HOME=name, OFFLINE_RL_ALLOW_CODE="evaluating")
        seconds_of_run(1000, 0, 1, Path("warm-up"))
        alone = seconds_of_run(args.steps, 0, 1, Path("alone"))
        table("Evaluation", "Seconds", "Added")
        row("None", f"{alone:.0f}", "")
        for cores in args.cores:
            seconds = seconds_of_run(args.steps, EPISODES, cores, Path(f"cores-{cores}"))
            row(f"{cores - 1} workers", f"{seconds:.0f}", f"{seconds / alone - 1:.1%}")


if __name__ == "__main__":
    main()
