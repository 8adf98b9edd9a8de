"""What `offline-rl tune` reaches on the four of the suite's datasets where IQL's `auto` is worst.

python benchmarks/tuning.py --folder runs/suite --outside FOLDER
"""

import statistics
import time

from suite import scale_of, score
from suite_data import SUITE, Dataset, prepare
from workbench import Workbench, kept, offline_rl, row, table

TRIALS = {"door-human": 24, "hopper-late": 8, "walker2d-mediocre": 8, "walker2d-mix": 8}
COMMAND = "tune iql --seed 10 --parallel 1"


def tuned(bench: Workbench, dataset: Dataset, trials: int) -> dict:
    prepare(bench, dataset)
    folder = bench.folder / "tuning" / dataset.name.replace("/", "-")
    began = time.monotonic()

    def search() -> dict:
        result = offline_rl(*COMMAND.split(), "--trials", trials, "--dataset", dataset.name, "--out", folder)
        return result | {"seconds": time.monotonic() - began}

    return kept(folder / "result.json", search)


def main() -> None:
    bench = Workbench(__doc__)
    pending = {
        dataset: bench.pool.submit(tuned, bench, dataset, trials)
        for name, trials in TRIALS.items()
        for dataset in SUITE
        if name in dataset.name and bench.only in dataset.name
    }
    scored = "Winning trial", "`auto`", "BC", "BC, best quarter", "The answer", "Its named run"
    table("Dataset", "Trials", *scored, "Episodes", "Minutes")
    for dataset, future in pending.items():
        result = future.result()
        scale = scale_of(bench, dataset)
        seeds = {
            candidate["name"]: [score(run["score"], scale) for run in candidate["runs"]]
            for candidate in result["confirmation"]
        }
        winner, *_, plain, of_best = seeds.values()
        answer = seeds[result["best"]]
        row(
            dataset.name.removeprefix("suite/").removesuffix("-v0"),
            len(result["trials"]),
            *(f"{statistics.mean(scores):.0f}" for scores in (winner, seeds["trial 1"], plain, of_best, answer)),
            f"{max(answer):.0f}",
            result["environment_episodes"],
            f"{result['seconds'] / 60:.1f}",
        )


if __name__ == "__main__":
    main()
