"""How good a policy the defaults give on twelve small datasets, beside two baselines.

python benchmarks/suite.py --folder runs/suite --outside FOLDER
"""

import argparse
import functools

from d4rl import METHODS, USUAL_METHODS, described
from suite_data import SUITE, Dataset, prepare, random_return
from workbench import FRESH_SEED, Workbench, kept, offline_rl, row, table

EPISODES = 20


def scale_of(bench: Workbench, dataset: Dataset) -> tuple[float, float]:
    """The returns that score 0 and 100."""
    return kept(bench.folder / f"random-{dataset.environment}.json", lambda: random_return(dataset)), dataset.reference


def score(episode_return: float, scale: tuple[float, float]) -> float:
    return 100 * (episode_return - scale[0]) / (scale[1] - scale[0])


def trained(bench: Workbench, dataset: Dataset, method: str) -> list[dict]:
    """Evaluating only at the end changes nothing that a run learns."""
    folder = bench.folder / "suite" / dataset.name.replace("/", "-") / METHODS[method].replace(" ", "_")
    protocol = f"eval_episodes={EPISODES}", f"eval_seed={FRESH_SEED}", "eval_every=1e9"
    words = *METHODS[method].split(), "--dataset", dataset.name, *protocol

    def of_seed(seed: int) -> dict:
        run = folder / f"seed{seed}"
        command = ("resume", run) if run.exists() else ("train", *words, "--seed", seed, "--out", run)
        return kept(run.with_suffix(".json"), lambda: offline_rl(*command))

    return list(map(of_seed, bench.arguments.seeds))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--seeds", type=int, nargs="+", default=[11, 12, 13])
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=USUAL_METHODS)


def main() -> None:
    bench = Workbench(__doc__, add_arguments)
    methods = bench.arguments.methods
    table("Dataset", "0 and 100", *methods)
    for dataset in (dataset for dataset in SUITE if bench.only in dataset.name):
        prepare(bench, dataset)
        scale = scale_of(bench, dataset)
        results = bench.pool.map(functools.partial(trained, bench, dataset), methods)
        texts = [described([score(run["mean_return"], scale) for run in runs]) for runs in results]
        row(dataset.name.removeprefix("suite/").removesuffix("-v0"), f"{scale[0]:,.0f}, {scale[1]:,.0f}", *texts)


if __name__ == "__main__":
    main()
