"""EfficientZero's Atari recipe on real Pong, for a few updates: killed, and then resumed.

python benchmarks/pong.py --folder runs/pong
"""

import os
import subprocess
import sys
import time
from pathlib import Path

from workbench import Workbench

from offline_rl._runs.run import Run

UPDATES = 4
KILLED_AFTER = 2
TRAIN = f"train efficientzero --env ALE/Pong-v5 --preset atari steps={UPDATES} log_every=1 checkpoint_every=1"
# With no warm-up, the first eight episodes are played by the search.
BRIEF = "warmup_env_steps=0 eval_episodes=0"


def attempt(words: str, run: Path, kill_at: int | None = None) -> None:
    start = time.monotonic()
    process = subprocess.Popen([sys.executable, "-m", "offline_rl", *words.split(), str(run)], stdout=sys.stderr)
    while kill_at and not (run / "checkpoints" / f"step-{kill_at:09}.safetensors").exists():
        if process.poll() is not None:
            sys.exit(process.returncode)
        time.sleep(1)
    if kill_at:
        time.sleep(5)  # Into the next update.
        process.kill()
    _, status, usage = os.wait4(process.pid, 0)
    print(
        f"{words.split()[0]} {run.name}: exit {os.waitstatus_to_exitcode(status)} after {time.monotonic() - start:.0f} "
        f"s, with a peak of {usage.ru_maxrss / 2**20:.1f} GiB",
        flush=True,
    )


def main() -> None:
    run = Workbench(__doc__).folder / "pong" / "broken"
    if not run.exists():
        attempt(f"{TRAIN} {BRIEF} --out", run, KILLED_AFTER)
        attempt("resume", run)
    print(*Run.open(run).metrics.read(), sep="\n")


if __name__ == "__main__":
    main()
