"""How well `offline-rl eval --offline` ranks policies, against their discounted returns in the environment.

python benchmarks/estimating.py --folder runs/learning
"""

import json

import numpy as np
from scipy.stats import spearmanr
from workbench import CARTPOLE, FRESH_SEED, MIXED, PENDULUM, Workbench, offline_rl, row, table

SMALL = "--preset quick batch_size=64 hidden_width=64"
# Short runs, so that the four policies which each keeps range from poor to good.
RUNS = {
    PENDULUM: [
        f"td3bc {SMALL} steps=4000 value_weight=10 target_update_rate=0.02",
        f"iql {SMALL} steps=3000",
        f"cql {SMALL} steps=3000",
    ],
    CARTPOLE: [f"bc {SMALL} steps=8", f"iql {SMALL} steps=40", f"cql {SMALL} steps=200 conservative_weight=0.1"],
    MIXED: [
        f"bc {SMALL} steps=400",
        "iql --preset quick steps=2000",
        "rebrac --preset quick actor_cloning_weight=0.05 target_update_rate=0.05 n_step=10",
    ],
}


def judged(bench: Workbench, dataset: str, arguments: str) -> list[tuple[float, float, float, float, bool]]:
    """For each policy: its estimate and interval, its true value, and whether it drew a warning."""
    run = bench.run(dataset, arguments, seed=1)
    if not (run / "estimates.json").exists():
        offline_rl("eval", run, "--offline")
    scores = offline_rl("eval", run, "--policy", "all", "--episodes", 100, "--seed", FRESH_SEED)
    true = {score["step"]: score["discounted_return"] for score in scores}
    estimates = json.loads((run / "estimates.json").read_text())["estimates"]
    return [(one["estimate"], one["low"], one["high"], true[one["step"]], bool(one["warnings"])) for one in estimates]


def main() -> None:
    bench = Workbench(__doc__)
    pending = {
        data: [bench.pool.submit(judged, bench, data, words) for words in RUNS[data]]
        for data in RUNS
        if bench.only in data
    }
    table(
        "Dataset", "Policies", "True values", "Spearman", "Regret", "Median error", "Inside the interval", "Warned of"
    )
    for dataset, futures in pending.items():
        estimate, low, high, true, warned = np.array([one for future in futures for one in future.result()]).T
        regret = true.max() - true[estimate.argmax()]
        row(
            dataset,
            len(true),
            f"{true.min():.0f} to {true.max():.0f}",
            f"{spearmanr(estimate, true).statistic:.2f}",
            f"{regret:.1f}, {regret / np.ptp(true):.0%} of the range",
            f"{np.median(estimate - true):+.0f}",
            ((low <= true) & (true <= high)).sum(),
            int(warned.sum()),
        )


if __name__ == "__main__":
    main()
