"""The main job's curve, CQL with its defaults on expert Hopper data, beside that of `--preset auto`.

python benchmarks/main_job.py --folder runs/suite --outside FOLDER
"""

from matplotlib.figure import Figure
from suite_data import SUITE, prepare
from workbench import Workbench, row, table

from offline_rl._runs.run import Run

DATASET = next(dataset for dataset in SUITE if "hopper-expert" in dataset.name)
RUNS = {"The defaults": "cql steps=50000", "--preset auto": "cql --preset auto eval_every=500"}


def main() -> None:
    bench = Workbench(__doc__)
    prepare(bench, DATASET)
    pending = {name: bench.pool.submit(bench.run, DATASET.name, words, 1) for name, words in RUNS.items()}
    figure = Figure(figsize=(7, 2.8), layout="constrained")
    axes = figure.add_subplot(xscale="log", xlabel="Updates", ylabel="Return")
    table("Run", "Updates", "Minutes", "Return at each evaluation")
    for name, future in pending.items():
        run = Run.open(future.result())
        curve = {metrics["step"]: metrics["eval/return"] for metrics in run.metrics.read() if "eval/return" in metrics}
        axes.plot(list(curve), list(curve.values()), marker="o", markersize=3, label=name)
        minutes = run.timing.read()[-1]["seconds"] / 60
        row(name, f"{run.settings.steps:,}", f"{minutes:.1f}", ", ".join(f"{value:.0f}" for value in curve.values()))
    axes.axhline(DATASET.reference, color="grey", linestyle=":", label="The data")
    axes.set_ylim(bottom=0)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(bench.folder / "main-job.png", dpi=110)


if __name__ == "__main__":
    main()
