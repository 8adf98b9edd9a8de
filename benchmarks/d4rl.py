"""What `train cql` and `train iql` score with no setting, on twelve regenerated D4RL datasets.

python benchmarks/d4rl.py --folder runs/d4rl --outside FOLDER
"""

import argparse
import resource
import statistics
from typing import NamedTuple

from d4rl_data import prepare, task_of
from workbench import FRESH_SEED, Workbench, kept, offline_rl, row, table

METHODS = {
    "BC": "bc",
    "BC, best quarter": "bc best_fraction=0.25",
    "CQL": "cql",
    "IQL": "iql",
    "IDQL": "idql",
    "MOBILE": "mobile",
}
USUAL_METHODS = ["BC", "BC, best quarter", "CQL", "IQL"]


class Dataset(NamedTuple):
    name: str
    published: tuple[int, int, int]
    """CQL, IQL and ReBRAC on D4RL's own file, after a million updates and tuned for it."""
    held_out: bool = False


DATASETS = [
    Dataset("hopper-medium", (59, 68, 102)),
    Dataset("hopper-early", (95, 97, 95)),
    Dataset("walker2d-medium", (81, 81, 86)),
    Dataset("halfcheetah-random", (31, 20, 30)),
    Dataset("halfcheetah-medium", (47, 48, 64)),
    Dataset("maze2d-umaze", (-9, 42, 107)),
    Dataset("maze2d-large", (24, 62, 78)),
    Dataset("hopper-medium-expert", (99, 107, 110), held_out=True),
    Dataset("walker2d-early", (73, 82, 84), held_out=True),
    Dataset("walker2d-medium-expert", (110, 112, 112), held_out=True),
    Dataset("halfcheetah-medium-expert", (96, 95, 104), held_out=True),
    Dataset("maze2d-medium", (86, 35, 105), held_out=True),
]
GROUPS = {
    "those that the method was chosen on": lambda dataset: not dataset.held_out,
    "held out": lambda dataset: dataset.held_out,
    "locomotion": lambda dataset: not dataset.name.startswith("maze"),
    "all": lambda _: True,
}


def scored(bench: Workbench, dataset: Dataset, method: str, seed: int) -> float:
    """Evaluating only at the end changes nothing that a run learns."""
    task = task_of(dataset.name)
    words = [*METHODS[method].split(), *bench.arguments.settings]
    folder = bench.folder / "d4rl" / dataset.name / "_".join(words) / f"seed{seed}"
    protocol = f"eval_episodes={task.episodes}", f"eval_seed={FRESH_SEED}", "eval_every=1e9", "threads=1"

    def trained() -> dict:
        if folder.exists():
            return offline_rl("resume", folder)
        dataset_id = prepare(bench, dataset.name)
        return offline_rl("train", *words, "--dataset", dataset_id, *protocol, "--seed", seed, "--out", folder)

    result = kept(folder.with_suffix(".json"), trained)
    return 100 * (result["mean_return"] - task.zero) / (task.hundred - task.zero)


def described(scores: list[float]) -> str:
    each_seed = f" ({', '.join(f'{score:.0f}' for score in scores)})" if len(scores) > 1 else ""
    return f"{statistics.mean(scores):.0f}{each_seed}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--seeds", type=int, nargs="+", default=[11, 12, 13])
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=USUAL_METHODS)
    parser.add_argument("--no-held-out", action="store_true", help="for choosing a method, which must not see them")
    parser.add_argument("--settings", nargs="+", default=[], metavar="KEY=VALUE", help="such as steps=120000")


def main() -> None:
    bench = Workbench(__doc__, add_arguments)
    arguments = bench.arguments
    datasets = [one for one in DATASETS if bench.only in one.name and not (one.held_out and arguments.no_held_out)]
    cells = [(dataset, method) for dataset in datasets for method in arguments.methods]
    pending = {
        (cell, seed): bench.pool.submit(scored, bench, *cell, seed) for seed in arguments.seeds for cell in cells
    }
    scores = {cell: [pending[cell, seed].result() for seed in arguments.seeds] for cell in cells}

    table("Dataset", *arguments.methods, "Published CQL", "IQL", "ReBRAC")
    for dataset in datasets:
        ours = (described(scores[dataset, method]) for method in arguments.methods)
        row(dataset.name + " (held out)" * dataset.held_out, *ours, *dataset.published)
    for label, belongs in GROUPS.items():
        group = list(filter(belongs, datasets))
        if group:
            columns = [[statistics.mean(scores[dataset, method]) for dataset in group] for method in arguments.methods]
            columns += zip(*(dataset.published for dataset in group), strict=True)
            row(f"**Mean of {len(group)}: {label}**", *(f"**{statistics.mean(column):.0f}**" for column in columns))
    print(f"\nThis command's runs took {resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime / 60:.0f} CPU minutes.")


if __name__ == "__main__":
    main()
