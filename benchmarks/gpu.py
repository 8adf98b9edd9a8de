"""Every GPU test and benchmark, within ten minutes, as one table to send to us.

    python benchmarks/gpu.py

It needs the `dev` extra. `--device cpu --seconds 0.1` tries the script itself on a machine without a GPU.
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path

import torch
from workbench import row, table

CHECKOUT = Path(__file__).absolute().parent.parent
TIME_LIMIT = 570
TESTS_TIME_LIMIT = 270
VARIANTS = {
    "cql": ["members=8", "members=8 precision=tf32", "members=8 precision=bfloat16", "members=8 penalty_fraction=0.5"],
    "iql": ["members=8", "members=16"],
    "td3bc": ["members=8"],
}


def output_of(arguments: list[str], seconds: float) -> tuple[bool, list[str]]:
    """Whether the command ended well, and what it printed."""
    try:
        result = subprocess.run(
            [sys.executable, *arguments], cwd=CHECKOUT, capture_output=True, text=True, timeout=max(seconds, 1)
        )
    except subprocess.TimeoutExpired:
        return False, ["out of time"]
    return not result.returncode, (result.stdout + (result.stderr if result.returncode else "")).splitlines()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--seconds", default="1", help="of each turn")
    parser.add_argument("--algorithms", nargs="+", default=list(VARIANTS), choices=list(VARIANTS))
    args = parser.parse_args()
    deadline = time.monotonic() + TIME_LIMIT
    if args.device != "cpu" and not torch.cuda.is_available():
        sys.exit("Torch sees no GPU here. `offline-rl doctor` says why.")

    table("What", "Result", "Times eager TorchRL")
    row("Device", "CPU" if args.device == "cpu" else torch.cuda.get_device_name(args.device), "")
    row("Torch, CUDA", f"{torch.__version__}, {torch.version.cuda}", "")
    all_well, lines = output_of(
        ["-m", "pytest", "-q", "-n0", "-m", "", "--tb=line", "-rf", "tests/train/test_gpu.py"], TESTS_TIME_LIMIT
    )
    for line in [*(line for line in lines if line.startswith("FAILED")), lines[-1]]:
        row("Tests", line.replace("|", "/"), "")
    for algorithm in args.algorithms:
        options = ["--device", args.device, "--threads", "1", "--rounds", "3", "--seconds", args.seconds]
        options += ["--only", "TorchRL, eager", "offline-rl", "--variants", *VARIANTS[algorithm]]
        well, lines = output_of(
            ["benchmarks/speed.py", "--algorithms", algorithm, *options], deadline - time.monotonic()
        )
        all_well &= well
        for cells in (line.split(" | ") for line in lines[2:] if well):
            row(f"{algorithm}: {cells[2]}", f"{cells[3]} seed-updates a second", cells[4])
        if not well:
            row(algorithm, f"failed: {lines[-1]}", "")
    sys.exit(not all_well)


if __name__ == "__main__":
    main()
