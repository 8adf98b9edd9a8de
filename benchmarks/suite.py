"""How good a policy `--preset auto` gives on twelve datasets, beside two baselines.

python benchmarks/suite.py --folder runs/suite --outside FOLDER
"""

import statistics

import numpy as np
from suite_data import SUITE, Dataset, prepare, random_return
from workbench import FRESH_SEED, Workbench, kept, offline_rl, row, table

from offline_rl._report.statistics import estimate, mean

SEEDS, EPISODES, CAP = "1-3", 20, 110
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
    words = *METHODS[method].split(), "--dataset", dataset.name, "--preset", "auto", *protocol
    return kept(folder / "results.json", lambda: offline_rl("train", *words, "--seeds", SEEDS, "--out", folder))


def main() -> None:
    bench = Workbench(__doc__)
    datasets = [dataset for dataset in SUITE if bench.only in dataset.name]
    for dataset in datasets:
        prepare(bench, dataset)
    pending = {(d, method): bench.pool.submit(trained, bench, d, method) for d in datasets for method in METHODS}
    table("Dataset", "0 and 100", *METHODS)
    scores = {}
    for dataset in datasets:
        scale = scale_of(bench, dataset)
        for method in METHODS:
            scores[dataset, method] = [score(run["mean_return"], scale) for run in pending[dataset, method].result()]
        seeds = (scores[dataset, method] for method in METHODS)
        cells = (
            f"{statistics.mean(one):.0f} ± {STUDENT_T * statistics.stdev(one) / len(one) ** 0.5:.0f}" for one in seeds
        )
        name = dataset.name.removeprefix("suite/").removesuffix("-v0") + " (held out)" * dataset.held_out
        row(name, f"{scale[0]:,.0f}, {scale[1]:,.0f}", *cells)
    parts = {"the rules were chosen on": [False], "held out": [True], "all": [False, True]}
    for label, kinds in parts.items():
        if part := [dataset for dataset in datasets if dataset.held_out in kinds]:
            found = (estimate(mean, [np.array(scores[d, method]) for d in part]) for method in METHODS)
            row(f"**Mean, {label}**", "", *(f"**{one.value:.0f}** ({one.low:.0f} to {one.high:.0f})" for one in found))


if __name__ == "__main__":
    main()
