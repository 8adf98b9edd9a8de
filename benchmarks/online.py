"""Fine-tuned Cal-QL and IQL, RLPD and plain SAC, at equal environment steps, with the embedded Hopper dataset.

python benchmarks/online.py --folder runs/online
"""

import collections
from pathlib import Path

from d4rl import described
from workbench import FRESH_SEED, Workbench, offline_rl, row, table

from offline_rl._runs.discovery import find_runs
from offline_rl._runs.methods import read_method

STUDY = Path(__file__).with_suffix(".yaml")
SAC = "sac env=Hopper-v5 --preset quick steps=4000 eval_every=1000 warmup_env_steps=1000 hidden_width=64"


def main() -> None:
    bench = Workbench(__doc__, lambda parser: parser.add_argument("--seeds", default="11-13"))
    folder = bench.folder / "online"
    shared = "--seeds", bench.arguments.seeds, "--local", "--parallel", bench.arguments.parallel
    offline_rl("submit", STUDY, *shared, "--out", folder / "study")
    offline_rl("submit", *SAC.split(), f"eval_seed={FRESH_SEED}", *shared, "--out", folder / "sac")
    offline_rl("report", folder / "study", "--out", folder / "report.html")

    returns = collections.defaultdict(list)
    for run in find_runs([folder]):
        method = read_method(run)
        last = run.metrics.read()[-1]
        returns[method.name if method else "SAC", last.get("env_steps", 0)].append(last["eval/return"])
    table("Method", "Environment steps", "Return")
    for (name, steps), values in returns.items():
        row(name, f"{steps:,}", described(values))


if __name__ == "__main__":
    main()
