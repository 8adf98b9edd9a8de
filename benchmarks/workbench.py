"""What the benchmarks of learning share: a folder that they can go on in, recorded datasets, and runs."""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from offline_rl._core.files import write_json
from offline_rl._core.locks import file_lock

RECORD = Path(__file__).absolute().parent.parent / "datasets" / "record.py"
MEDIUM = "local/hopper/medium-v0"
MIXED = "local/hopper/mixed-v0"
CARTPOLE = "local/cartpole-v0"
BREAKOUT = "local/breakout-v0"
PENDULUM = "local/pendulum-v0"
HOPPER_POLICIES = {MEDIUM: "medium", MIXED: "weak strong"}
MINATAR = "batch_size=32 hidden_width=128 critic_layers=1 n_step=3"
# Each of these datasets is all that an online run with seed 0 saw.
REPLAYS = {
    CARTPOLE: "dqn --env CartPole-v1 --preset quick steps=15000 batch_size=64 n_step=5 target_update_rate=0.02",
    PENDULUM: "sac --env Pendulum-v1 --preset quick steps=8000 batch_size=64 hidden_width=64",
    BREAKOUT: f"dqn --env MinAtar/Breakout-v1 steps=40000 {MINATAR} critic_learning_rate=5e-4 "
    "updates_per_env_step=0.5 epsilon=0.1 epsilon_env_steps=20000",
}
FRESH_SEED = 2_000_000  # Not the episodes seen in training.


def offline_rl(*arguments: object) -> Any:
    command = [sys.executable, "-m", "offline_rl", *map(str, arguments), "--json"]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stderr)
    return json.loads(result.stdout)


def kept(path: Path, work: Callable[[], Any]) -> Any:
    """The result of some work, which is done only once."""
    if not path.exists():
        write_json(path, work())
    return json.loads(path.read_text())


def table(*header: str) -> None:
    row(*header)
    print("|---" * len(header) + "|")


def row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


class Workbench:
    def __init__(self, description: str | None, add_arguments: Callable[[Any], None] = lambda _: None) -> None:
        parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
        parser.add_argument("--folder", type=Path, required=True, help="the same one goes on from where it stopped")
        parser.add_argument("--parallel", type=int, default=os.cpu_count())
        parser.add_argument("--only", default="", metavar="TEXT", help="rows that hold this text")
        parser.add_argument("--outside", type=Path, metavar="FOLDER", help="holds the files that others published")
        add_arguments(parser)
        self.arguments = args = parser.parse_args()
        self.folder = args.folder.absolute()
        self.only = args.only
        self.pool = ThreadPoolExecutor(args.parallel)
        os.environ["MINARI_DATASETS_PATH"], os.environ["OFFLINE_RL_HOME"] = (
            str(self.folder / n) for n in ("minari", "home")
        )
        os.environ["OMP_NUM_THREADS"] = "1"

    def has_store(self, dataset_id: str) -> bool:
        return (self.folder / "home/stores" / dataset_id.replace("/", "+")).exists()

    def outside(self, name: str) -> Path:
        """A file that others published."""
        matches = sorted(self.arguments.outside.rglob(name)) if self.arguments.outside else []
        return matches[0] if matches else sys.exit(f"Pass --outside FOLDER, with {name} somewhere below it.")

    def dataset(self, name: str) -> str:
        with file_lock(self.folder / "locks" / name):
            if name in REPLAYS and name not in [store["dataset_id"] for store in offline_rl("list")]:
                offline_rl("collect", "--replay", self.run(None, REPLAYS[name], seed=0), "--name", name)
            elif name in HOPPER_POLICIES and not (self.folder / "minari" / name).exists():
                subprocess.run(
                    [sys.executable, RECORD, name, *HOPPER_POLICIES[name].split()], check=True, stdout=sys.stderr
                )
        return name

    def run(self, dataset: str | None, arguments: str, seed: int) -> Path:
        """`arguments` follow `offline-rl train`; any after ` + ` go to `offline-rl finetune` on that run."""
        name = f"{dataset or 'online'} {arguments}".replace("/", "-").replace(" ", "_")
        path = self.folder / "runs" / name / f"seed{seed}"
        (first, plus, second) = arguments.partition(" + ")
        with file_lock(self.folder / "locks" / f"{name}-{seed}"):
            if path.exists():
                offline_rl("resume", path)
            elif plus:
                offline_rl("finetune", self.run(dataset, first, seed), *second.split(), "--out", path)
            else:
                source = ["--dataset", self.dataset(dataset)] if dataset else []
                preset = [] if "--preset" in first else ["--preset", "published"]
                offline_rl("train", *first.split(), *preset, *source, "--seed", seed, "--out", path)
        return path
