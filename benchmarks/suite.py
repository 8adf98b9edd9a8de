"""How good a policy the defaults give on twelve small datasets, beside two baselines.

python benchmarks/suite.py --folder runs/suite --outside FOLDER
"""

import statistics

import numpy as np
from suite_data import SUITE, Dataset, prepare, random_return
from workbench import FRESH_SEED, Workbench, kept, offline_rl, row, table

from offline_rl._report.statistics import estimate, mean

SEEDS = "1-3"
EPISODES = 20
CAP = 110
METHODS = {"BC": "bc", "BC, best quarter": "bc best_fraction=0.25", "CQL": "cql", "IQL": "iql"}
STUDENT_T = 4.303  # The 97.5% point, with two degrees of freedom.


def scale_of(bench: Workbench, dataset: Dataset) -> tuple[float, float]:
    """The returns that score 0 and 100."""
    return kept(bench.folder / f"random-{dataset.environment}.json", lambda: random_return(dataset)), dataset.reference


def score(episode_return: float, scale: tuple[float, float]) -> float:
    return min(100 * (episode_return - scale[0]) / (scale[1] - scale[0]), CAP)


def trained(bench: Workbench, dataset: Dataset, method: str) -> list[dict]:
    """Evaluating only at the end changes nothing that a run learns."""
    folder = bench.folder / "suite" / dataset.name.replace("/", "-") / METHODS[method].replace(" ", "_")
    protocol = f"eval_episodes={EPISODES}", f"eval_seed={FRESH_SEED}", "eval_every=1e9"
    words = *METHODS[method].split(), "--dataset", dataset.name, *protocol
    return kept(folder / "results.json", lambda: offline_rl("train", *words, "--seeds", SEEDS, "--out", folder))


def over_seeds(scores: list[float]) -> str:
    return f"{statistics.mean(scores):.0f} ± {STUDENT_T * statistics.stdev(scores) / len(scores) ** 0.5:.0f}"


def over_datasets(scores: list[list[float]]) -> str:
    overall = estimate(mean, [np.array(seeds) for seeds in scores])
    return f"**{overall.value:.0f}** ({overall.low:.0f} to {overall.high:.0f})"


def main() -> None:
    bench = Workbench(__doc__)
    cells = [(d, method) for d in SUITE for method in METHODS if bench.only in f"{d.name} {method}"]
    datasets, methods = (list(dict.fromkeys(cell[side] for cell in cells)) for side in (0, 1))
    for dataset in datasets:
        prepare(bench, dataset)
    pending = {cell: bench.pool.submit(trained, bench, *cell) for cell in cells}
    table("Dataset", "0 and 100", *methods)
    scores = {}
    for dataset in datasets:
        scale = scale_of(bench, dataset)
        for method in (method for method in methods if (dataset, method) in pending):
            scores[dataset, method] = [score(run["mean_return"], scale) for run in pending[dataset, method].result()]
        texts = (over_seeds(scores[dataset, method]) if (dataset, method) in scores else "" for method in methods)
        name = dataset.name.removeprefix("suite/").removesuffix("-v0") + " (held out)" * dataset.held_out
        row(name, f"{scale[0]:,.0f}, {scale[1]:,.0f}", *texts)
    parts = {"the rules were chosen on": [False], "held out": [True], "all": [False, True]}
    for label, kinds in parts.items():
        part = [dataset for dataset in datasets if dataset.held_out in kinds]
        by_method = [[scores[d, method] for d in part if (d, method) in scores] for method in methods]
        if part:
            row(f"**Mean, {label}**", "", *(over_datasets(column) if column else "" for column in by_method))


if __name__ == "__main__":
    main()
