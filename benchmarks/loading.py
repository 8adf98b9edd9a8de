"""Time and peak memory of making a store from Hopper-shaped data, beside other loaders on the same Minari file.

    python benchmarks/loading.py --d3rlpy-python .venv-d3rlpy/bin/python

The peers run on the smallest size only, since they hold everything in memory.
"""

import argparse
import math
import os
import shutil
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import gymnasium as gym
import minari
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
from minari.data_collector import EpisodeBuffer

EPISODE_STEPS = 920  # As in mujoco/hopper/expert-v0.
ID = "local/noise-v0"

# The imports, then the work. The peak is read from /proc, since getrusage's is inherited from the parent.
MEASURE = """
import re, time
{imports}
def megabytes(field): return int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1000
before, start, cpu = megabytes("VmRSS"), time.perf_counter(), time.process_time()
{work}
print(f"{{time.perf_counter() - start:.1f}} | {{time.process_time() - cpu:.1f}} | {{megabytes('VmHWM') - before:.0f}}")
"""
# Every loader here needs torch, so its import counts for none of them.
OURS = "import tensordict; from offline_rl import fetch, import_log"
PLANT = "observation='temp*', action='valve*', reward='-power', cut='day'"
JOBS = {
    "Importing torch and TensorDict": ("from offline_rl import fetch, import_log", "import tensordict"),
    "`fetch`, Minari HDF5": (OURS, f"fetch({ID!r})"),
    "`import`, Parquet": (OURS, "import_log('log', 'log.parquet')"),
    "`import`, CSV": (OURS, "import_log('log', 'log.csv')"),
    "`import`, 100 CSV files": (OURS, "import_log('log', 'parts')"),
    "`import`, a long CSV of as many readings, of ten tags": (OURS, f"import_log('log', 'long.csv', {PLANT})"),
    "`import`, the same readings as a wide CSV": (OURS, f"import_log('log', 'wide.csv', {PLANT})"),
    "`import`, CSV of a fifth as many one-step episodes": (OURS, "import_log('log', 'single.csv')"),
}
PEERS = {
    "Minari, reading only": ("import minari, h5py", f"for _ in minari.load_dataset({ID!r}).iterate_episodes(): pass"),
    "TorchRL": (
        "import minari, h5py; from torchrl.data.datasets import MinariExperienceReplay",
        f"MinariExperienceReplay({ID!r}, 256, root='torchrl', download=False, load_from_local_minari=True)",
    ),
    "d3rlpy": ("import minari, h5py, d3rlpy", f"d3rlpy.datasets.get_minari({ID!r})"),
}


def write_inputs(steps: int) -> None:
    """The same episode over and over: as a Minari dataset, as Parquet and as CSV."""
    rng = np.random.default_rng(0)
    count = math.ceil(steps / EPISODE_STEPS)
    last = np.arange(EPISODE_STEPS) == EPISODE_STEPS - 1
    episode = EpisodeBuffer(
        observations=rng.normal(size=(EPISODE_STEPS + 1, 11)).round(6),
        actions=rng.uniform(-1, 1, (EPISODE_STEPS, 3)).round(6).astype(np.float32),
        rewards=rng.normal(size=EPISODE_STEPS).round(6),
        terminations=last,
        truncations=np.zeros_like(last),
        infos={},
    )
    with warnings.catch_warnings(action="ignore"):
        minari.create_dataset_from_buffers(ID, [episode] * count, gym.make("Hopper-v5"))
    columns = {f"obs_{n}": values for n, values in enumerate(episode.observations[:-1].T)}
    columns |= {f"action_{n}": values for n, values in enumerate(episode.actions.T)}
    table = pa.concat_tables([pa.table(columns | {"reward": episode.rewards, "terminated": last})] * count)
    pa.parquet.write_table(table, "log.parquet")
    pa.csv.write_csv(table, "log.csv")
    Path("parts").mkdir()
    size = math.ceil(len(table) / 100)
    for number in range(100):
        part = table.slice(number * size, size)
        distinct = pa.array(np.round(part["obs_0"].to_numpy() + rng.normal(size=len(part)), 6))  # Or files overlap.
        pa.csv.write_csv(part.set_column(0, "obs_0", distinct), f"parts/{number}.csv")
    singles = table.slice(0, steps // 5).drop_columns("terminated")
    pa.csv.write_csv(singles.append_column("episode", pa.array(np.arange(len(singles)))), "single.csv")


def write_plant(readings: int) -> None:
    """A historian's ten tags, a reading a minute: one tag after another, and side by side."""
    rng = np.random.default_rng(0)
    times = pa.array(np.datetime64("2005-01-01", "s") + 60 * np.arange(readings // 10))
    tags = [*(f"temp{n}" for n in range(7)), "valve0", "valve1", "power"]
    values = {tag: rng.normal(size=len(times)).round(6) for tag in tags}
    pa.csv.write_csv(pa.table({"time": times} | values), "wide.csv")
    parts = [pa.table({"time": times, "tag": pa.repeat(tag, len(times)), "value": values[tag]}) for tag in tags]
    pa.csv.write_csv(pa.concat_tables(parts), "long.csv")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", nargs="+", type=int, default=[1_000_000, 10_000_000])
    parser.add_argument(
        "--d3rlpy-python", type=os.path.abspath, help="of an environment with d3rlpy, minari and MuJoCo"
    )
    parser.add_argument("--no-peers", action="store_true")
    args = parser.parse_args()
    print("| Steps | Job | Seconds | CPU seconds | MB above the imports |\n|---|---|---|---|---|")
    for steps in args.steps:
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            os.environ.update(
                MINARI_DATASETS_PATH=f"{folder}/minari", OFFLINE_RL_HOME=f"{folder}/home", HF_HUB_OFFLINE="1"
            )
            write_inputs(steps)
            write_plant(steps)
            peers = PEERS if steps == min(args.steps) and not args.no_peers else {}
            for name, (imports, work) in (JOBS | peers).items():
                python = args.d3rlpy_python if name == "d3rlpy" else sys.executable
                if python:
                    code = MEASURE.format(imports=imports, work=work)
                    result = subprocess.run([python, "-c", code], capture_output=True, text=True)
                    figures = (result.stderr if result.returncode else result.stdout).splitlines()[-1]
                    print(f"| {steps:,} | {name} | {figures} |", flush=True)
                    shutil.rmtree(Path(folder, "home"), ignore_errors=True)


if __name__ == "__main__":
    main()
