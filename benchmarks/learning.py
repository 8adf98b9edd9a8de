"""Whether each algorithm learns: the last policy's return over seeds, on datasets that this script records.

python benchmarks/learning.py --folder runs/learning
"""

import statistics

from workbench import (
    BREAKOUT,
    CARTPOLE,
    FRESH_SEED,
    MEDIUM,
    MINATAR,
    MIXED,
    PENDULUM,
    REPLAYS,
    Workbench,
    offline_rl,
    row,
    table,
)

FAR_SIGHTED = "critic_learning_rate=3e-4 target_update_rate=0.05 expectile=0.9 inverse_temperature=2 max_weight=1"
THREE = range(1, 4)

# A dataset, the arguments of a run, and seeds on which those settings were not chosen.
ROWS = [
    *((data, f"cql --preset quick penalty={kind}", THREE) for data in (MEDIUM, MIXED) for kind in ("sampled", "exact")),
    (MEDIUM, "iql --preset quick", range(5, 10)),
    (MIXED, f"iql --preset quick {FAR_SIGHTED}", range(5, 15)),
    (MEDIUM, "iql --preset quick inverse_temperature=3", range(5, 8)),
    *(
        (data, f"{name} --preset quick", THREE)
        for data in (MEDIUM, MIXED)
        for name in ("bc", "td3bc", "rebrac", "calql")
    ),
    (MIXED, "rebrac --preset quick actor_cloning_weight=0.05 target_update_rate=0.05 n_step=10", THREE),
    (MIXED, "td3bc --preset quick + steps=15000 value_weight=20 target_update_rate=0.05", THREE),
    (MIXED, "rebrac --preset quick + steps=12000 actor_cloning_weight=0.01 target_update_rate=0.05", THREE),
    *((CARTPOLE, f"{name} --preset quick batch_size=64", THREE) for name in ("cql", "iql", "bc")),
    (BREAKOUT, f"cql steps=10000 {MINATAR} conservative_weight=0.1", THREE),
    (BREAKOUT, "bc steps=10000 batch_size=32 hidden_width=128 actor_layers=1", THREE),
    *((None, REPLAYS[name], THREE) for name in (CARTPOLE, PENDULUM, BREAKOUT)),
]


def main() -> None:
    bench = Workbench(__doc__)

    def score(dataset: str | None, arguments: str, seed: int) -> dict:
        return offline_rl("eval", bench.run(dataset, arguments, seed), "--episodes", 20, "--seed", FRESH_SEED)

    rows = [case for case in ROWS if bench.only in f"{case[0]} {case[1]}"]
    pending = [[bench.pool.submit(score, data, words, seed) for seed in seeds] for data, words, seeds in rows]
    table("Dataset", "Its mean return", "Arguments", "Last policy, mean", "Each seed")
    for (dataset, arguments, _), futures in zip(rows, pending, strict=True):
        returns = [future.result()["mean_return"] for future in futures]
        data = futures[0].result()["dataset_mean_return"]
        each = ", ".join(f"{value:.1f}" for value in returns)
        row(
            dataset or "online",
            f"{data:.1f}" if dataset else "",
            f"`{arguments}`",
            f"{statistics.mean(returns):.1f}",
            each,
        )


if __name__ == "__main__":
    main()
