"""What Dreamer and EfficientZero learn with `--preset quick`, online, offline and from images.

python benchmarks/models.py --folder runs/models
"""

from pathlib import Path

from suite_data import SUITE, prepare
from workbench import FRESH_SEED, Workbench, kept, offline_rl, row, table

from offline_rl._runs.run import Run

RANDOM_CARTPOLE = "suite/cartpole-random-v0"
BREAKOUT = "MinAtar/Breakout-v1"
PROTOCOL = f"eval_episodes=20 eval_seed={FRESH_SEED} eval_every=1e9 dreamer.sample_actions=false"
SEEDS = (1, 2, 3)  # The presets were chosen on seed 10.
LATER_SEEDS = (4, 5, 6)  # For the rows whose settings changed after the first seeds had been seen.
SHORT = "sequence_length=8 batch_size=32 imagination_starts=2"  # Cheaper, and enough for these tasks.
CASES = {
    "dreamer --env CartPole-v1": (11, 12, 13),
    f"dreamer --env Pendulum-v1 steps=1500 {SHORT}": SEEDS,
    f"dreamer --dataset {RANDOM_CARTPOLE} steps=1500 {SHORT}": SEEDS,
    f"dreamer --env {BREAKOUT} steps=2000 updates_per_env_step=0.125 latent_classes=8 {SHORT}": SEEDS[:1],
    "efficientzero --env CartPole-v1 steps=4000 updates_per_env_step=0.125 environments=4": LATER_SEEDS,
    "efficientzero --env Pendulum-v1 steps=6000 discount=0.99 n_step=5 environments=4 value_limit=1000": (7, 8, 9),
    f"efficientzero --dataset {RANDOM_CARTPOLE} steps=1000": LATER_SEEDS,
    f"efficientzero --env {BREAKOUT} steps=2000 updates_per_env_step=0.125": SEEDS[:1],
}


def trained(bench: Workbench, case: str, seed: int) -> tuple[float, float]:
    """The last policy's return, and the run's minutes."""
    path: Path = bench.run(None, f"{case} --preset quick {PROTOCOL}", seed)
    run = Run.open(path)
    return run.metrics.read()[-1]["eval/return"], run.timing.read()[-1]["seconds"] / 60


def main() -> None:
    bench = Workbench(__doc__)
    prepare(bench, next(dataset for dataset in SUITE if dataset.name == RANDOM_CARTPOLE))
    cases = {case: seeds for case, seeds in CASES.items() if bench.only in case}
    pending = {case: [bench.pool.submit(trained, bench, case, seed) for seed in cases[case]] for case in cases}
    table("`offline-rl train ... --preset quick`", "Return of each seed", "Minutes a run")
    for case, futures in pending.items():
        returns, minutes = zip(*(future.result() for future in futures), strict=True)
        row(f"`{case}`", ", ".join(f"{value:.4g}" for value in returns), f"{max(minutes):.0f}")
    words = "collect", "--env", BREAKOUT, "--episodes", 200, "--name", "local/breakout-random-v0"
    at_random = kept(bench.folder / "breakout.json", lambda: offline_rl(*words))["returns"]["mean"]
    row("A random policy on Breakout, over 200 episodes", f"{at_random:.2f}", "")


if __name__ == "__main__":
    main()
