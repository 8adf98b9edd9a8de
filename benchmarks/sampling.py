"""Uniform, PER, GER and LaBER on five seeds, by updates and by wall time.

    python benchmarks/sampling.py --folder runs/learning

Samplers take turns, seed by seed. Run it on an idle machine: the seconds are wall time, evaluation included.
"""

import json
from pathlib import Path

import numpy as np
from workbench import Workbench, row, table

SAMPLERS = ["uniform", "per", "ger", "laber", "laber_per", "laber_ger"]
SEEDS = range(1, 6)
SMALL = "--preset quick batch_size=64 hidden_width=64 log_every=500 eval_episodes=5"
# What to run, and the return that counts as solved.
TASKS = {
    "Pendulum, SAC": (f"sac --env Pendulum-v1 {SMALL} steps=8000", -250),
    "Acrobot, DQN": (f"dqn --env Acrobot-v1 {SMALL} steps=15000 target_update_rate=0.02", -150),
}


def figures(run: Path, solved: float) -> list[float]:
    """The mean over evaluations, the last one, the updates and seconds until solved, and all the seconds."""
    metrics, timing = ([json.loads(line) for line in (run / f"{name}.jsonl").open()] for name in ("metrics", "timing"))
    returns = {one["step"]: one["eval/return"] for one in metrics if "eval/return" in one}
    seconds = {one["step"]: one["seconds"] for one in timing}
    first = next((step for step, value in returns.items() if value >= solved), np.inf)
    return [
        np.mean([*returns.values()]),
        returns[max(returns)],
        first,
        seconds.get(first, np.inf),
        seconds[max(seconds)],
    ]


def main() -> None:
    bench = Workbench(__doc__)
    table(
        "Task",
        "Sampler",
        "Mean over training",
        "Last",
        "Updates until solved",
        "Seconds until solved",
        "Seconds in all",
    )
    for task, (arguments, solved) in ((name, one) for name, one in TASKS.items() if bench.only in name):
        runs = {
            (sampler, seed): bench.pool.submit(bench.run, None, f"{arguments} sampler={sampler}", seed)
            for seed in SEEDS
            for sampler in SAMPLERS
        }
        for sampler in SAMPLERS:
            found = np.array([figures(runs[sampler, seed].result(), solved) for seed in SEEDS])
            means = (f"{values.mean():.0f} ± {values.std(ddof=1) / len(values) ** 0.5:.0f}" for values in found.T[:2])
            updates, *seconds = np.median(found[:, 2:], axis=0)
            span = f"{updates:.0f} ({found[:, 2].min():.0f} to {found[:, 2].max():.0f})"
            row(task, sampler, *means, span, *(f"{value:.1f}" for value in seconds))


if __name__ == "__main__":
    main()
