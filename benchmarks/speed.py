"""Updates a second beside TorchRL, d3rlpy and sheeprl: the same arrays and sizes, sampling and logging included.

    python benchmarks/speed.py --d3rlpy-python .venv-d3rlpy/bin/python

Each contender has a process of its own, so that none gains from another's allocator or thread settings. They take
turns, and a ratio is the median over rounds of the ratio within a round.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from workbench import offline_rl

from offline_rl import load

CHECKOUT = Path(__file__).absolute().parent.parent
DATASETS = {"continuous": "builtin/hopper/medium-v0", "discrete": "local/discrete-v0", "pixel": "local/pixel-v0"}
ENVIRONMENTS = {"discrete": "CartPole-v1", "pixel": "MinAtar/Breakout-v1"}
TORCHRL = {"TorchRL, eager": ("with_torchrl", "eager")}
TUNED_TORCHRL = {
    "TorchRL, eager, default Adam": ("with_torchrl", "unfused"),
    "TorchRL, compiled": ("with_torchrl", "compiled"),
}
D3RLPY = {"d3rlpy": ("with_d3rlpy", "")}
OURS = {"offline-rl": ("with_offline_rl", ""), "offline-rl, MKL": ("with_offline_rl", "mkl")}
# Ratios are to the first contender. Neither peer has every algorithm.
CONTENDERS = {
    "cql": TORCHRL | TUNED_TORCHRL | D3RLPY | {"offline-rl, exact": ("with_offline_rl", "penalty=exact")} | OURS,
    "iql": TORCHRL | TUNED_TORCHRL | D3RLPY | OURS,
    **dict.fromkeys(["bc", "td3bc", "sac", "dqn", "discrete-cql", "discrete-bc"], TORCHRL | D3RLPY | OURS),
    "sacn": TORCHRL | D3RLPY | OURS,
    **dict.fromkeys(["discrete-iql", "fql"], TORCHRL | OURS),
    "dreamer": {
        "sheeprl": ("with_sheeprl", ""),
        "TorchRL, eager": ("with_torchrl_dreamer", ""),
        "offline-rl": OURS["offline-rl"],
    },
    **dict.fromkeys(["rebrac", "calql", "pixel-cql", "dt"], D3RLPY | OURS),
}


class Contender:
    def __init__(
        self, python: str, script: str, arguments: list[str], threads: int, folder: Path, checkout: Path | None = None
    ) -> None:
        """Another `checkout` runs its own script in a home of its own, and takes turns as ours do."""
        self.log = Path(tempfile.mkdtemp(dir=folder), "log")
        variables = {"OMP_NUM_THREADS": str(threads), "MKL_NUM_THREADS": str(threads), "PYTHONSAFEPATH": "1"}
        variables["PYTHONPATH"] = os.pathsep.join(map(str, [CHECKOUT / "benchmarks/contenders", checkout or CHECKOUT]))
        if checkout:
            variables["OFFLINE_RL_HOME"] = str(folder / "other-home")
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [python, (checkout or CHECKOUT) / "benchmarks" / "contenders" / f"{script}.py", *arguments],
                cwd=folder,
                env=os.environ | variables,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )

    def rate(self, seconds: float) -> float:
        print(seconds, file=self.process.stdin, flush=True)
        if not (answer := self.process.stdout.readline()):
            sys.exit(self.log.read_text())
        return float(answer)


def race(algorithm: str, threads: int, args: argparse.Namespace, folder: Path) -> None:
    contenders = {}
    variants = {f"offline-rl, {words}": ("with_offline_rl", words) for words in args.variants}
    for name, (script, variant) in (CONTENDERS[algorithm] | variants).items():
        python = {"with_d3rlpy": args.d3rlpy_python, "with_sheeprl": args.sheeprl_python}.get(script, sys.executable)
        if python and name not in args.skip and (args.only is None or name in [*args.only, *variants]):
            contenders[name] = Contender(python, script, [algorithm, variant, args.device], threads, folder)
    for contender in contenders.values():
        contender.rate(args.seconds)  # Start-up and compiling are not timed.
    rounds = [{name: one.rate(args.seconds) for name, one in contenders.items()} for _ in range(args.rounds)]
    baseline = next(iter(contenders))
    for name, contender in contenders.items():
        contender.process.communicate()
        rate = statistics.median(rates[name] for rates in rounds)
        low, middle, high = np.percentile([rates[name] / rates[baseline] for rates in rounds], [25, 50, 75])
        print(f"| {algorithm} | {threads} | {name} | {rate:.1f} | {middle:.2f} | {low:.2f} to {high:.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--d3rlpy-python", type=os.path.abspath, help="d3rlpy pins an old Gymnasium, so it lives apart")
    parser.add_argument("--sheeprl-python", type=os.path.abspath, help="sheeprl lives apart too")
    parser.add_argument("--algorithms", nargs="+", default=list(CONTENDERS), choices=list(CONTENDERS))
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--seconds", type=float, default=1, help="of each turn")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--skip", nargs="+", default=[], metavar="CONTENDER")
    parser.add_argument("--only", nargs="*", metavar="CONTENDER")
    parser.add_argument(
        "--variants", nargs="+", default=[], metavar="WORDS", help="more of ours, such as 'members=16 hidden_width=64'"
    )
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as name:
        os.environ["OFFLINE_RL_HOME"] = name
        needed = {"discrete" if name == "dqn" else name.rpartition("-")[0] or "continuous" for name in args.algorithms}
        for kind, dataset in ((kind, DATASETS[kind]) for kind in needed):
            if kind != "continuous":
                offline_rl("collect", "--env", ENVIRONMENTS[kind], "--steps", 40_000, "--name", dataset)
            steps = load(dataset)[:].flatten_keys("/")
            np.savez(Path(name) / f"{kind}.npz", **{key: values.numpy() for key, values in steps.items()})
        print("| Algorithm | Threads | Contender | Updates a second | Ratio | Its quartiles |\n" + "|---" * 6 + "|")
        for algorithm in args.algorithms:
            for threads in args.threads:
                race(algorithm, threads, args, Path(name))


if __name__ == "__main__":
    main()
