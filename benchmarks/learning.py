"""Whether each algorithm learns: the last policy's return over seeds, on datasets that this script records.

    python benchmarks/learning.py hopper --folder /tmp/learning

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

# Each row of a study is a dataset, and what follows `offline-rl train`.
STUDIES = {
    "hopper": [
        (MEDIUM, "iql --preset quick"),
        (MIXED, "iql --preset quick target_update_rate=0.05 expectile=0.9 inverse_temperature=0.5"),
        (MEDIUM, "cql --preset quick penalty=sampled"),
        (MIXED, "cql --preset quick penalty=sampled"),
        (MEDIUM, "cql --preset quick penalty=exact"),
        (MIXED, "cql --preset quick penalty=exact"),
        (MEDIUM, "iql --preset quick inverse_temperature=3"),
    ],
}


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
    parser.add_argument("study", choices=STUDIES)
    parser.add_argument("--folder", type=Path, required=True)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3], help="the settings were chosen on seed 0")
    parser.add_argument("--parallel", type=int, default=os.cpu_count())
    args = parser.parse_args()
    folder, rows = args.folder.absolute(), STUDIES[args.study]
    os.environ.update(MINARI_DATASETS_PATH=str(folder / "minari"), OFFLINE_RL_HOME=str(folder / "home"))
    for dataset in {dataset for dataset, _ in rows} & RECORDINGS.keys():
        if not (folder / "minari" / dataset).exists():
            subprocess.run(
                [sys.executable, RECORD, dataset, *RECORDINGS[dataset].split()], check=True, stdout=sys.stderr
            )

    print("| Dataset | Its mean return | Arguments | Last policy, mean | Each seed |\n" + "|---" * 5 + "|")
    with ThreadPoolExecutor(args.parallel) as pool:
        pending = [[pool.submit(final_score, folder, *row, seed) for seed in args.seeds] for row in rows]
        for (dataset, arguments), futures in zip(rows, pending, strict=True):
            returns = [future.result()["mean_return"] for future in futures]
            data, each = futures[0].result()["dataset_mean_return"], ", ".join(f"{value:.0f}" for value in returns)
            print(f"| {dataset} | {data:.0f} | `{arguments}` | {statistics.mean(returns):.0f} | {each} |", flush=True)


if __name__ == "__main__":
    main()
