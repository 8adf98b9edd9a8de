"""What `offline-rl tune` reaches on four of the suite's datasets, among them the three where IQL's `auto` is worst.

python benchmarks/tuning.py --folder runs/suite --outside FOLDER
"""

import statistics
import time

from suite import scale_of, score
from suite_data import SUITE, Dataset, prepare
from workbench import Workbench, kept, offline_rl, row, table

NAMES = "door-human", "walker2d-mediocre", "walker2d-mix", "pendulum-random"
COMMAND = "tune iql --trials 8 --seed 10 --parallel 1"


def tuned(bench: Workbench, dataset: Dataset) -> dict:
    prepare(bench, dataset)
    folder, began = bench.folder / "tuning" / dataset.name.replace("/", "-"), time.monotonic()

    def search() -> dict:
        found = offline_rl(*COMMAND.split(), "--dataset", dataset.name, "--out", folder)
        return found | {"seconds": time.monotonic() - began}

    return kept(folder / "result.json", search)


def main() -> None:
    bench = Workbench(__doc__)
    datasets = [one for name in NAMES for one in SUITE if name in one.name and bench.only in one.name]
    pending = {dataset: bench.pool.submit(tuned, bench, dataset) for dataset in datasets}
    table(
        "Dataset", "The winning trial", "BC", "BC, best quarter", "The answer", "Its named run", "Episodes", "Minutes"
    )
    for dataset, future in pending.items():
        found, scale = future.result(), scale_of(bench, dataset)
        seeds = {one["name"]: [score(run["score"], scale) for run in one["runs"]] for one in found["confirmation"]}
        means = (f"{statistics.mean(scores):.0f}" for scores in [*seeds.values(), seeds[found["best"]]])
        spent = found["environment_episodes"], f"{found['seconds'] / 60:.1f}"
        row(dataset.name.removeprefix("suite/").removesuffix("-v0"), *means, f"{max(seeds[found['best']]):.0f}", *spent)


if __name__ == "__main__":
    main()
