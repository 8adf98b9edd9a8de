"""How well `offline-rl eval --offline` ranks and judges policies, against their returns in the environment.

python benchmarks/estimating.py --folder runs/suite --outside FOLDER
"""

import functools
import time
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import plants
from scipy.stats import spearmanr
from suite_data import SUITE, prepare, record
from workbench import FRESH_SEED, Workbench, kept, offline_rl, row, table

from offline_rl._envs.agents import PolicyAgent
from offline_rl._envs.rollout import Rollout
from offline_rl._runs.run import Run
from offline_rl._train.building import saved_policy

# The environment, the episodes behind each true return, and whether the dataset was held out from choosing the method.
DATASETS = {
    "suite/hopper-mix-v0": ("Hopper-v5", 10, False),
    "suite/pendulum-replay-v0": ("Pendulum-v1", 100, False),
    "plants/building-v0": ("Building-v0", 200, False),
    "suite/walker2d-mix-v0": ("Walker2d-v5", 10, True),
    "suite/halfcheetah-mix-v0": ("HalfCheetah-v5", 5, True),
    "plants/clinic-v0": ("Clinic-v0", 2000, True),
}
LOGGERS = {"Building-v0": (plants.thermostat, 200 * plants.Building.STEPS), "Clinic-v0": (plants.doctor, 20_000)}
# Each run keeps four policies. The first is barely trained, and the last trusts its critics far too much.
RUNS = [
    "bc steps=12",
    "bc steps=400",
    "bc steps=1000 best_fraction=0.25",
    "iql steps=2000",
    "cql steps=600 conservative_weight=0 cloning_weight=0.01",
]
# None of those collapses in the clinic. These do, because they are paid to make a treatment long, or short.
MORE_RUNS = {"Clinic-v0": ["cql steps=200 reward_shift=100", "cql steps=200 reward_shift=-100"]}
FAR = 0.1  # Of the range of the true returns.


def true_returns(folder: Path, environment: str, episodes: int) -> dict[str, float]:
    environments = [gym.make(environment) for _ in range(min(episodes, 100))]
    returns = {}
    for run in map(Run.open, sorted(folder.glob("run*"))):
        for policy, step in (saved_policy(run, path) for path in run.saved_policies("all")):
            total = 0.0
            for first in range(FRESH_SEED, FRESH_SEED + episodes, len(environments)):
                rollout = Rollout(environments, PolicyAgent(policy), range(first, first + len(environments)))
                while rollout.running:
                    total += sum(outcome.reward for outcome in rollout.step().values())
            returns[f"{run.path.name} {step}"] = total / episodes
    return returns


def candidates(bench: Workbench, name: str) -> tuple[Path, dict[str, float]]:
    """Their folder, and the true return of each."""
    environment, episodes, _ = DATASETS[name]
    if environment not in LOGGERS:
        prepare(bench, next(dataset for dataset in SUITE if dataset.name == name))
    elif not (bench.folder / "minari" / name).exists():
        record(name, environment, [LOGGERS[environment][0]], LOGGERS[environment][1])
    folder = bench.folder / "estimating" / name.replace("/", "-")
    for number, words in enumerate(RUNS + MORE_RUNS.get(environment, [])):
        path = folder / f"run{number}"
        if not path.exists():
            offline_rl("train", *words.split(), "--dataset", name, "--preset", "auto", "eval_episodes=0", "--out", path)
        elif not Run.open(path).is_finished():
            offline_rl("resume", path)
    return folder, kept(folder / "true.json", functools.partial(true_returns, folder, environment, episodes))


def judged(bench: Workbench, name: str) -> dict[str, Any]:
    folder, true = candidates(bench, name)

    def timed() -> dict[str, Any]:
        began = time.monotonic()
        return offline_rl("eval", folder, "--offline", "--discount", 0.99) | {"seconds": time.monotonic() - began}

    ranking = kept(folder / "ranking.json", timed)
    for policy in ranking["policies"]:
        policy["true"] = true[f"{Path(policy['run']).name} {policy['step']}"]
    return ranking


def main() -> None:
    bench = Workbench(__doc__)
    pending = {name: bench.pool.submit(judged, bench, name) for name in DATASETS if bench.only in name}
    ranks = "Spearman", "Pessimistic", "Fitted Q", "Regret"
    calls = "Worse, called better", "Far worse, no warning", "Far better, called better"
    table("Dataset", "True returns", "Logger: real, in the model", *ranks, *calls, "Seconds")
    for name, future in pending.items():
        policies = future.result()["policies"]
        logger = future.result()["logger"]
        true, verdicts = (np.array([policy[key] for policy in policies]) for key in ("true", "verdict"))
        figures = [
            (policy["expected_return"]["value"], policy["simulated"]["pessimistic"], policy["fitted_q"]["value"])
            for policy in policies
        ]
        gain = (true - logger["real"]["value"]) / np.ptp(true)
        silent = (verdicts != "worse") & np.array([not policy["warnings"] for policy in policies])
        counts = (verdicts == "better", gain < 0), (silent, gain < -FAR), (verdicts == "better", gain > FAR)
        row(
            name.partition("/")[2].removesuffix("-v0") + " (held out)" * DATASETS[name][2],
            f"{true.min():,.4g} to {true.max():,.4g}",
            f"{logger['real']['value']:,.4g}, {logger['simulated']['expected']['value']:,.4g}",
            *(f"{spearmanr(figure, true).statistic:.2f}" for figure in zip(*figures, strict=True)),
            f"{(true.max() - true[0]) / np.ptp(true):.0%}",
            *(f"{(called & among).sum()} of {among.sum()}" for called, among in counts),
            f"{future.result()['seconds']:.0f}",
        )


if __name__ == "__main__":
    main()
