"""What each newer baseline is known for, with `--preset quick` over three seeds.

python benchmarks/baselines.py --folder runs/suite --outside FOLDER
"""

import statistics
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pointmaze
from suite_data import SUITE, prepare
from workbench import FRESH_SEED, Workbench, kept, offline_rl, row, table

import offline_rl as library

SEEDS = "4-6"  # The settings were chosen on seed 10, after a first look at seeds 1 to 3.
MIXED = "suite/halfcheetah-mix-v0"
HOPPER = "suite/hopper-mix-v0"
TWO_MODES = "local/two-modes-v0"
TARGETS = (300, 1000, 2000, 3000)
MODE = 0.6
NEAR = 0.2


def trained(bench: Workbench, dataset: str, method: str, episodes: int) -> list[Path]:
    folder = bench.folder / "baselines" / dataset.replace("/", "-") / method.replace(" ", "_")
    words = "--dataset", dataset, "--preset", "quick", "--seeds", SEEDS, "--out", folder
    protocol = f"eval_episodes={episodes}", f"eval_seed={FRESH_SEED}", "eval_every=1e9"
    results = kept(folder / "results.json", lambda: offline_rl("train", *method.split(), *words, *protocol))
    return [Path(result["run"]) for result in results]


def last(runs: Sequence[Path], metric: str) -> list[float]:
    return [library.results(run, curves=True)[metric].to_pylist()[-1] for run in runs]


def show(data: str, method: str, values: Sequence[float], form: str = ",.0f") -> None:
    row(data, method, format(statistics.mean(values), form), "; ".join(format(value, form) for value in values))


def in_suite(bench: Workbench, name: str) -> str:
    prepare(bench, next(dataset for dataset in SUITE if dataset.name == name))
    return name


def ensembles(bench: Workbench) -> None:
    for method in ("bc", "sacn steps=3000", "edac steps=3000"):
        runs = trained(bench, in_suite(bench, MIXED), method, episodes=10)
        show("Return on halfcheetah-mix", f"`{method}`", last(runs, "eval/return"))


def targets(bench: Workbench) -> None:
    runs = trained(bench, in_suite(bench, HOPPER), "dt steps=10000", episodes=0)
    for target in TARGETS:
        scores = kept(
            runs[0].parent / f"target-{target}.json",
            lambda target=target: offline_rl("eval", *runs, "--episodes", 10, "--set", f"target_return={target}"),
        )
        show(
            "Return on hopper-mix",
            f"`dt steps=10000`, asked for {target:,}",
            [score["mean_return"] for score in scores],
        )


def modes(bench: Workbench) -> None:
    """Episodes of one step. Half of the logged actions are near -0.6 and half near 0.6, and both pay alike."""
    generator = np.random.default_rng(0)
    count = 10_000
    states = generator.normal(size=(count, 2))
    actions = generator.choice([-MODE, MODE], (count, 1)) + generator.normal(0, 0.05, (count, 1))
    steps = {"rewards": 1 - (np.abs(actions[:, 0]) - MODE) ** 2, "terminations": np.ones(count, bool)}
    if TWO_MODES not in [store["dataset_id"] for store in offline_rl("list")]:
        seen = {"observations": states, "next_observations": states}
        library.import_arrays(TWO_MODES, actions=actions, action_bounds=(-1, 1), **seen, **steps)
    for method in ("bc steps=2000", "fql steps=2000"):
        taken = [library.load_policy(run)(states) for run in trained(bench, TWO_MODES, method, episodes=0)]
        for centre in (-MODE, 0, MODE):
            shares = [float(np.mean(np.abs(chosen - centre) < NEAR)) for chosen in taken]
            show(f"Share of actions near {centre}", f"`{method}`", shares, ".0%")


def goals(bench: Workbench) -> None:
    file = bench.folder / f"{pointmaze.NAME}.npz"
    name = f"ogbench/{pointmaze.NAME}"
    if not file.exists():
        pointmaze.record(file)
    if name not in [store["dataset_id"] for store in offline_rl("list")]:
        offline_rl("import", file)
    for method in ("gcbc", "gcbc steps=30000 actor_learning_rate=3e-3", "gciql cloning_weight=0.003"):
        show("Success on PointMaze", f"`{method}`", last(trained(bench, name, method, 250), "eval/success_rate"), ".0%")


def main() -> None:
    bench = Workbench(__doc__)
    table("Measure", "Run", "Mean", "Each seed")
    for part in (ensembles, targets, modes, goals):
        if bench.only in part.__name__:
            part(bench)


if __name__ == "__main__":
    main()
