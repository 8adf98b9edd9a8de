"""The compiled update beside the eager one, release 0.1.0, JAX and TorchRL, and what compiling costs.

    python benchmarks/compiling.py --release ../offline-rl-0.1.0

Everything is timed in CPU seconds of one thread. Contenders take turns as in `speed.py`.
"""

import argparse
import os
import resource
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np
from speed import DATASETS, Contender
from torch.utils.flop_counter import FlopCounterMode
from workbench import offline_rl, row, table

from offline_rl import load, train
from offline_rl.nets.linear import IS_RECORDED

DATASET = DATASETS["continuous"]
# What the preset `auto` of release 0.1.0 chose, so that both versions make the same update.
SMALL = "cosine_schedule=true n_step=5 critic_layer_norm=true bounded_targets=true"
SMALL_IQL = f"iql {SMALL} normalize_advantages=true"
SMALL_CQL = (
    f"cql {SMALL} actor_layers=2 critic_layers=2 proposals=2 penalty_fraction=0.25 penalty_draws=1 cloning_weight=30"
)
CASES = {
    "cql-128": f"{SMALL_CQL} hidden_width=128",
    "iql-128": f"{SMALL_IQL} hidden_width=128",
    "cql-64": f"{SMALL_CQL} hidden_width=64",
    "iql-64": f"{SMALL_IQL} hidden_width=64",
    "iql-256": "iql",
    "iql-256-bfloat16": "iql precision=bfloat16",
    "td3bc-64": "td3bc hidden_width=64",
    "bc-64": "bc hidden_width=64",
}


def cpu_seconds_of_start(words: list[str], engine: str) -> float:
    """Of a command that makes ten updates, with the processes that it starts."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    with tempfile.TemporaryDirectory() as folder:
        short = ["steps=10", "eval_episodes=0", f"engine={engine}", "--out", f"{folder}/run"]
        offline_rl("train", *words, "--dataset", DATASET, *short)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def gflop_an_update(algorithm: str, words: list[str]) -> float:
    settings = dict(word.split("=") for word in words)
    IS_RECORDED.set(True)  # The counter does not know oneDNN's product.
    with tempfile.TemporaryDirectory() as folder, FlopCounterMode(display=False) as counter:
        train(algorithm, DATASET, steps=2, eval_episodes=0, out=f"{folder}/run", **settings)
    return counter.get_total_flops() / 2e9


def race(case: str, args: argparse.Namespace, folder: Path) -> None:
    algorithm, *words = CASES[case].split()
    eager, cold, cached = (cpu_seconds_of_start([algorithm, *words], way) for way in ("eager", "compiled", "compiled"))
    variant = " ".join(words)

    def contender(script: str, variant: str, checkout: Path | None = None) -> Contender:
        return Contender(sys.executable, script, [algorithm, variant, "cpu"], 1, folder, checkout)

    contenders = {"compiled": contender("with_offline_rl", f"{variant} engine=compiled")}
    contenders["eager"] = contender("with_offline_rl", variant)
    contenders["products"] = contender("with_products", "")
    if args.release:
        contenders["0.1.0"] = contender("with_offline_rl", variant, args.release)
    if algorithm in ("iql", "cql") and "precision" not in variant:
        contenders["JAX"] = contender("with_jax", variant)
    if case == "iql-256":
        contenders["TorchRL"] = contender("with_torchrl", "eager")
    for one in contenders.values():
        one.rate(args.seconds / 2)
    rounds = [{name: one.rate(args.seconds) for name, one in contenders.items()} for _ in range(args.rounds)]
    for one in contenders.values():
        one.process.communicate()

    def times(name: str) -> str:
        if name not in contenders:
            return ""
        low, middle, high = np.percentile([rates["compiled"] / rates[name] for rates in rounds], [25, 50, 75])
        return f"{middle:.2f} ({low:.2f} to {high:.2f})"

    rate, peak = (statistics.median(rates[name] for rates in rounds) for name in ("compiled", "products"))
    gflop = gflop_an_update(algorithm, words)
    share = statistics.median(gflop * rates["compiled"] / rates["products"] for rates in rounds)
    saved = statistics.median(1 / rates["eager"] - 1 / rates["compiled"] for rates in rounds)
    ratios = map(times, ("0.1.0", "eager", "JAX", "TorchRL"))
    costs = f"{cold - eager:.0f}", f"{cached - eager:.1f}", f"{(cold - eager) / saved:,.0f}"
    row(case, f"{rate:.0f}", *ratios, f"{share:.0%} of {peak:.0f}", *costs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--release", type=lambda text: Path(text).absolute(), help="a checkout of release 0.1.0")
    parser.add_argument("--cases", nargs="+", default=list(CASES), choices=list(CASES))
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--seconds", type=float, default=0.4, help="of each turn")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as name:
        os.environ.update(OFFLINE_RL_HOME=name, OMP_NUM_THREADS="1", CONTENDERS_TIME_CPU="1")
        steps = load(DATASET)[:].flatten_keys("/")
        np.savez(Path(name) / "continuous.npz", **{key: values.numpy() for key, values in steps.items()})
        ratios = ["Times 0.1.0", "Times eager", "Times JAX", "Times TorchRL"]
        table("Case", "Updates a second", *ratios, "Share of GFLOP/s", "Cold, s", "Cached, s", "Updates to repay it")
        for case in args.cases:
            race(case, args, Path(name))


if __name__ == "__main__":
    main()
