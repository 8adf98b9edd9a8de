"""Time and peak memory of converting a Hopper-shaped Minari dataset, beside Minari reading the same file.

python benchmarks/conversion.py --steps 1000000 10000000
"""

import argparse
import os
import subprocess
import sys
import tempfile
import warnings

import gymnasium as gym
import minari
import numpy as np
from minari.data_collector import EpisodeBuffer

EPISODE_STEPS = 920  # As in mujoco/hopper/expert-v0.

# The imports, then the work. The peak is read from /proc, since getrusage's is inherited from the parent.
MEASURE = """
import re, time
{imports}
def megabytes(field): return int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1000
before, start = megabytes("VmRSS"), time.perf_counter()
{work}
print(f"{{time.perf_counter() - start:.1f}} | {{megabytes('VmHWM') - before:.0f}}")
"""
JOBS = {
    "offline-rl: hash, check, convert, read back": (
        "import offline_rl._data.minari_source; from offline_rl._data.fetch import fetch",
        "fetch({id!r})",
    ),
    "Minari: read only": ("import minari, h5py", "for _ in minari.load_dataset({id!r}).iterate_episodes(): pass"),
}


def write_dataset(dataset_id: str, steps: int) -> None:
    rng = np.random.default_rng(0)
    last = np.arange(EPISODE_STEPS) == EPISODE_STEPS - 1
    episode = EpisodeBuffer(
        observations=rng.normal(size=(EPISODE_STEPS + 1, 11)),
        actions=rng.uniform(-1, 1, (EPISODE_STEPS, 3)).astype(np.float32),
        rewards=rng.normal(size=EPISODE_STEPS),
        terminations=last,
        truncations=np.zeros_like(last),
        infos={},
    )
    with warnings.catch_warnings(action="ignore"):
        minari.create_dataset_from_buffers(dataset_id, [episode] * -(-steps // EPISODE_STEPS), gym.make("Hopper-v5"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", nargs="+", type=int, default=[1_000_000, 10_000_000])
    print("| Steps | Job | Seconds | MB above the imports |\n|---|---|---|---|")
    for steps in parser.parse_args().steps:
        with tempfile.TemporaryDirectory() as folder:
            os.environ.update(MINARI_DATASETS_PATH=f"{folder}/minari", OFFLINE_RL_HOME=f"{folder}/home")
            write_dataset(dataset_id := "local/noise-v0", steps)
            for name, (imports, work) in JOBS.items():
                code = MEASURE.format(imports=imports, work=work.format(id=dataset_id))
                result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
                print(f"| {steps:,} | {name} | {result.stdout.splitlines()[-1]} |", flush=True)


if __name__ == "__main__":
    main()
