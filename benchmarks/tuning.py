"""What `offline-rl tune` adds to `auto`, on the four regenerated D4RL datasets where CQL scores least.

python benchmarks/tuning.py --folder runs/d4rl --outside FOLDER
"""

import argparse
import time

from d4rl import described
from d4rl_data import prepare, task_of
from workbench import Workbench, kept, offline_rl, row, table

DATASETS = ["halfcheetah-random", "halfcheetah-medium", "walker2d-early", "walker2d-medium"]


def tuned(bench: Workbench, name: str) -> dict:
    dataset_id = prepare(bench, name)
    folder = bench.folder / "tuning" / name
    began = time.monotonic()

    def search() -> dict:
        words = "--trials", bench.arguments.trials, "--seed", 20, "--parallel", bench.arguments.parallel
        result = offline_rl("tune", "cql", "--dataset", dataset_id, *words, "--out", folder)
        return result | {"seconds": time.monotonic() - began}

    return kept(folder.with_suffix(".json"), search)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--trials", type=int, default=12)
    parser.add_argument("--datasets", nargs="+", default=DATASETS)


def main() -> None:
    bench = Workbench(__doc__, add_arguments)
    table("Dataset", "Trials", "`auto`", "The search's winner", "Its name", "The answer", "Minutes")
    for name in bench.arguments.datasets:
        result = tuned(bench, name)
        task = task_of(name)
        scores = {
            candidate["name"]: [
                100 * (run["score"] - task.zero) / (task.hundred - task.zero) for run in candidate["runs"]
            ]
            for candidate in result["confirmation"]
        }
        winner = next(iter(scores))
        figures = described(scores["trial 1"]), described(scores[winner])
        row(name, len(result["trials"]), *figures, winner, result["best"], f"{result['seconds'] / 60:.0f}")


if __name__ == "__main__":
    main()
