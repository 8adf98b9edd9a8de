"""Discrete actions on EpiCare (Hargrave, Spaeth and Grosenick 2024), a clinical simulator with a published table.

python benchmarks/treatments.py --folder runs/epicare

It needs the package of Grosenick-Lab-Cornell/EpiCare, and `pip install gym==0.23.1`.
"""

import argparse
import statistics
from typing import Any

import numpy as np
from d4rl import described
from workbench import FRESH_SEED, Workbench, kept, row, table

import offline_rl

DATASET = "bench/epicare-v0"
LOGGED_EPISODES = 131_072
SCORED_EPISODES = 2000
VISITS = 8
REMISSION = 64


class Patient:
    """The observation is the last eight visits' symptoms, and the last treatment."""

    def __init__(self) -> None:
        from epicare.envs import EpiCare

        self.clinic = EpiCare(seed=1, patient_modifiers=False)

    def reset(self) -> np.ndarray:
        self.symptoms = np.zeros((VISITS, self.clinic.n_symptoms))
        return self._observe(self.clinic.reset(), None)

    def step(self, treatment: int) -> tuple[np.ndarray, float, bool]:
        symptoms, reward, done, _ = self.clinic.step(treatment)
        return self._observe(symptoms, treatment), reward, done

    def _observe(self, symptoms: np.ndarray, treatment: int | None) -> np.ndarray:
        self.symptoms = np.vstack([symptoms, self.symptoms[:-1]])
        return np.append(self.symptoms, np.arange(self.clinic.n_treatments) == treatment).astype(np.float32)


def played(patient: Patient, policy: Any, episodes: int, seed: int) -> list[tuple]:
    np.random.seed(seed)  # The simulator draws from NumPy's own generator.
    steps = []
    for _ in range(episodes):
        observation = patient.reset()
        done = False
        while not done:
            treatment = int(policy(observation))
            following, reward, done = patient.step(treatment)
            steps.append((observation, treatment, reward, done, following))
            observation = following
    return steps


def record(patient: Patient) -> None:
    from epicare.policies import ClinicalTrial

    steps = played(patient, ClinicalTrial(patient.clinic).get_treatment, LOGGED_EPISODES, seed=0)
    names = "observations", "actions", "rewards", "terminations", "next_observations"
    columns: dict[str, Any] = dict(zip(names, map(np.array, zip(*steps, strict=True)), strict=True))
    offline_rl.import_arrays(DATASET, action_type="discrete", **columns)


def scored(bench: Workbench, patient: Patient, method: str, seed: int) -> float:
    algorithm, *words = method.split()
    run = bench.folder / "epicare" / "_".join(method.split()) / f"seed{seed}"

    def trained() -> float:
        if run.exists():
            offline_rl.resume(run)
        else:
            offline_rl.train(algorithm, DATASET, out=run, seed=seed, **dict(word.split("=") for word in words))
        steps = played(patient, offline_rl.load_policy(run), SCORED_EPISODES, FRESH_SEED)
        return statistics.fsum(step[2] for step in steps) / SCORED_EPISODES

    return 100 / REMISSION * kept(run.with_suffix(".json"), trained)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--seeds", type=int, nargs="+", default=[11, 12, 13])
    parser.add_argument("--methods", nargs="+", default=["cql", "iql"], help="such as 'cql discount=0'")


def main() -> None:
    bench = Workbench(__doc__, add_arguments)
    patient = Patient()
    if not bench.has_store(DATASET):
        record(patient)
    table("Method", "Score")
    for method in bench.arguments.methods:
        row(method, described([scored(bench, patient, method, seed) for seed in bench.arguments.seeds]))


if __name__ == "__main__":
    main()
