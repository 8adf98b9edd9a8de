"""Whether each algorithm learns: the last policy's return over seeds, on datasets that this script records.

    python benchmarks/learning.py --folder runs/learning

It goes on from where it stopped when given the same folder.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

RECORD = Path(__file__).absolute().parent.parent / "datasets" / "record.py"
MEDIUM, MIXED = "local/hopper/medium-v0", "local/hopper/mixed-v0"
RECORDINGS = {MEDIUM: "medium", MIXED: "weak strong"}

FAR_SIGHTED = "critic_learning_rate=3e-4 target_update_rate=0.05 expectile=0.9 inverse_temperature=2 max_weight=1"

# A dataset, what follows `offline-rl train`, and seeds on which those settings were not chosen.
ROWS = [
    (MEDIUM, "cql --preset quick penalty=sampled", range(1, 4)),
    (MEDIUM, "cql --preset quick penalty=exact", range(1, 4)),
    (MIXED, "cql --preset quick penalty=sampled", range(1, 4)),
    (MIXED, "cql --preset quick penalty=exact", range(1, 4)),
    (MEDIUM, "iql --preset quick", range(5, 10)),
    (MIXED, f"iql --preset quick {FAR_SIGHTED}", range(5, 15)),
    (MEDIUM, "iql --preset quick inverse_temperature=3", range(5, 8)),
]


def offline_rl(*arguments: object) -> dict:
    command = [sys.executable, "-m", "offline_rl", *map(str, arguments), "--json"]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stderr)
    return json.loads(result.stdout)


def final_score(folder: Path, dataset: str, arguments: str, seed: int) -> dict:
    run = folder / "runs" / f"{dataset} {arguments}".replace("/", "-").replace(" ", "_") / f"seed{seed}"
    if run.exists():
        offline_rl("resume", run)
    else:
        offline_rl("train", *arguments.split(), "--dataset", dataset, "--seed", seed, "--out", run, "threads=1")
    return offline_rl("eval", run, "--episodes", 20, "--seed", 2_000_000)  # Not the episodes seen in training.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--folder", type=Path, required=True)
    parser.add_argument("--parallel", type=int, default=os.cpu_count())
    args = parser.parse_args()
    folder = args.folder.absolute()
    os.environ.update(MINARI_DATASETS_PATH=str(folder / "minari"), OFFLINE_RL_HOME=str(folder / "home"))
    for dataset in RECORDINGS:
        if not (folder / "minari" / dataset).exists():
            subprocess.run(
                [sys.executable, RECORD, dataset, *RECORDINGS[dataset].split()], check=True, stdout=sys.stderr
            )

    print("| Dataset | Its mean return | Arguments | Last policy, mean | Each seed |\n" + "|---" * 5 + "|")
    with ThreadPoolExecutor(args.parallel) as pool:
        pending = [
            [pool.submit(final_score, folder, data, words, seed) for seed in seeds] for data, words, seeds in ROWS
        ]
        for (dataset, arguments, _), futures in zip(ROWS, pending, strict=True):
            returns = [future.result()["mean_return"] for future in futures]
            data, each = futures[0].result()["dataset_mean_return"], ", ".join(f"{value:.0f}" for value in returns)
            print(f"| {dataset} | {data:.0f} | `{arguments}` | {statistics.mean(returns):.0f} | {each} |", flush=True)


if __name__ == "__main__":
    main()
