"""Whether CQL's cheaper penalties score as well as the exact one, over eight seeds.

python benchmarks/penalties.py --folder runs/learning
"""

import numpy as np
from scipy import stats
from workbench import FRESH_SEED, MEDIUM, Workbench, offline_rl, row, table

SEEDS = "1-8"
NARROW = "hidden_width=64"  # So that a CPU gains from training the seeds as a population.
VARIANTS = ["penalty=sampled", "penalty_fraction=0.5", "penalty=exact"]


def main() -> None:
    bench = Workbench(__doc__)

    def returns(variant: str) -> np.ndarray:
        # Only the last policy is scored, on episodes that no setting was chosen on.
        scoring = ["eval_every=1e6", "eval_episodes=20", f"eval_seed={FRESH_SEED}"]
        source = ["--dataset", bench.dataset(MEDIUM), "--out", bench.folder / "penalties" / variant]
        results = offline_rl("train", "cql", "--preset", "quick", "--seeds", SEEDS, NARROW, variant, *scoring, *source)
        return np.array([result["mean_return"] for result in results])

    by_variant = dict(zip(VARIANTS, bench.pool.map(returns, VARIANTS), strict=True))
    table("Setting", "Mean ± standard error", "Less the exact penalty's, with Welch's 95% interval", "Each seed")
    for variant, scores in by_variant.items():
        low, high = stats.ttest_ind(scores, by_variant["penalty=exact"], equal_var=False).confidence_interval()
        difference = "" if variant == "penalty=exact" else f"{(low + high) / 2:+.0f} ({low:+.0f} to {high:+.0f})"
        each = ", ".join(f"{score:.0f}" for score in scores)
        row(f"`{variant}`", f"{scores.mean():,.0f} ± {stats.sem(scores):.0f}", difference, each)


if __name__ == "__main__":
    main()
