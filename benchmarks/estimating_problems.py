"""The problems of `estimating.py`: each is a log, some policies to judge from it, and their true returns."""

import dataclasses
import functools
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import d4rl_data
import numpy as np
import onnxruntime
import plants
from suite_data import SUITE, prepare
from workbench import FRESH_SEED, Workbench, kept

import offline_rl
from offline_rl._envs.agents import PolicyAgent
from offline_rl._envs.make import make_environment
from offline_rl._envs.rollout import Agent, Rollout
from offline_rl._runs.run import Run
from offline_rl._sources.fetch import fetch, has_store
from offline_rl._train.building import saved_policy

# Written out, so that the policies stay the same when a preset changes.
NETWORKS = {"preset": "quick", "hidden_width": 64, "actor_learning_rate": 2e-3, "eval_episodes": 0}
CRITICS = {"critic_layer_norm": True, "bounded_targets": True, "target_update_rate": 0.05}
IQL = CRITICS | {"n_step": 10, "normalize_advantages": True, "inverse_temperature": 1}
CQL = CRITICS | {"n_step": 5, "conservative_weight": 0.3}
CONTINUOUS_CQL = {"proposals": 2, "penalty_fraction": 0.25, "penalty_draws": 1, "initial_entropy_weight": 0.03}
CONTINUOUS_CQL |= {"cloning_weight": 10}
# The first run is barely trained, and the last trusts its critics far too much.
RUNS = {
    "untrained": ("bc", {"steps": 12}),
    "bc": ("bc", {"steps": 400}),
    "best-bc": ("bc", {"steps": 1000, "best_fraction": 0.25}),
    "iql": ("iql", IQL | {"steps": 2000}),
    "rash-cql": ("cql", CQL | {"steps": 600, "conservative_weight": 0, "cloning_weight": 0.01}),
}
PLANT_RUNS = {"cql": ("cql", CQL | {"steps": 2000})}
INVENTORY_RUNS = {
    "greedy-iql": ("iql", IQL | {"steps": 1500, "inverse_temperature": 3}),
    "stacked-iql": ("iql", IQL | {"steps": 2000, "frame_stack": 4}),
}
# No other run collapses in the clinic. These do, because they are paid to make a treatment long, or short.
CLINIC_RUNS = {f"cql{shift:+}": ("cql", CQL | {"steps": 200, "reward_shift": shift}) for shift in (100, -100)}

THERMOSTATS = {f"gain {gain}": plants.Thermostat(gain) for gain in (0.1, 0.2, 0.3, 0.6)}
ORDER_RULES = {f"target {level}": plants.OrderUpTo(lambda _, level=level: level) for level in (80, 105, 130, 160)}
ORDER_RULES["forecast"] = plants.OrderUpTo(lambda observation: plants.forecast_demand(observation) + 15)
REACTOR_RULES: dict[str, plants.Policy] = {f"PI at {kelvin}": plants.PI(kelvin) for kelvin in (322, 329, 332)}
REACTOR_RULES |= {f"feed-forward at {kelvin}": plants.FeedForward(kelvin) for kelvin in (328, 330, 333, 334.5)}
SEPSIS_RULES: dict[str, plants.Policy] = {goal: plants.SolvedSepsis(goal) for goal in ("best", "worst")}
SEPSIS_RULES |= {
    f"always {dose}": lambda observation, dose=dose: dose + 0 * np.int64(observation["x0"]) for dose in (0, 12)
}


@dataclasses.dataclass(frozen=True)
class Problem:
    name: str
    held_out: bool
    """Whether it took no part in choosing the method. The split was fixed before any result."""
    episodes: int
    """Behind each true return."""
    reward_scale: float = 1
    plant: type[plants.Plant] | None = None
    runs: Mapping[str, tuple[str, dict[str, Any]]] = dataclasses.field(default_factory=lambda: RUNS)
    rules: Mapping[str, plants.Policy] = dataclasses.field(default_factory=dict)
    kept: int = 4
    """The policies of each run."""
    dope: str | None = None
    """What the names of DOPE's files for it begin with."""
    noise: str = "normal"

    @property
    def dataset(self) -> str:
        if self.dope:
            return f"bench/{self.name}-v0"
        return f"{'plant' if self.plant else 'suite'}/{self.name}-v0"


PROBLEMS = [
    Problem("hopper-mix", False, 30, 0.15),
    Problem("pendulum-replay", False, 200, 0.4, kept=2),
    Problem("building", False, 4000, 1.5, plants.Building, rules=THERMOSTATS),
    Problem("inventory", False, 2000, 0.015, plants.Inventory, RUNS | PLANT_RUNS | INVENTORY_RUNS, ORDER_RULES),
    Problem("sepsis", False, 1, 30, plants.Sepsis, RUNS | PLANT_RUNS, SEPSIS_RULES),
    Problem("hopper-medium", False, 60, runs={}, dope="hopper_online"),
    Problem("halfcheetah-medium", False, 10, runs={}, dope="halfcheetah_online"),
    Problem("walker2d-mix", True, 10, 0.12, kept=2),
    Problem("halfcheetah-mix", True, 5, 0.15, kept=2),
    Problem("clinic", True, 40_000, 30, plants.Clinic, RUNS | CLINIC_RUNS),
    Problem("building-series", True, 100, 1.5, plants.BuildingSeries, RUNS | PLANT_RUNS, THERMOSTATS, kept=1),
    Problem("reactor", True, 1000, 0.1, plants.Reactor, RUNS | PLANT_RUNS, REACTOR_RULES, kept=2),
    Problem("walker2d-medium", True, 20, runs={}, dope="walker_online"),
    Problem("maze2d-umaze", True, 200, runs={}, dope="maze2d_umaze_dapg", noise="zero"),
]


@dataclasses.dataclass(frozen=True)
class Candidates:
    runs: list[Path]
    files: list[Path]
    true_returns: dict[str, float]
    """By the policy's name, or by its run's name and its update."""
    logger_return: float


def candidates(bench: Workbench, problem: Problem) -> Candidates:
    _make_dataset(bench, problem)
    folder = bench.folder / "estimating" / problem.name
    folder.mkdir(parents=True, exist_ok=True)
    runs = [_trained(problem, folder / name, *recipe) for name, recipe in problem.runs.items()]
    files = _outside(bench, f"{problem.dope}_*.onnx") if problem.dope else []
    measure = _in_the_plant if problem.plant else _in_the_environment
    truth = kept(folder / "true.json", functools.partial(measure, problem, runs, files))
    return Candidates(runs, files, truth["policies"], truth["logger"])


def _make_dataset(bench: Workbench, problem: Problem) -> None:
    if has_store(problem.dataset):
        return
    if problem.plant:
        plants.import_plant(problem.plant, problem.dataset)
    elif problem.dope:
        d4rl_data.prepare(bench, problem.name)
    else:
        prepare(bench, next(dataset for dataset in SUITE if dataset.name == problem.dataset))


def _outside(bench: Workbench, pattern: str) -> list[Path]:
    files = sorted(bench.arguments.outside.rglob(pattern)) if bench.arguments.outside else []
    return files or sys.exit(f"Pass --outside FOLDER, with {pattern} somewhere below it.")


def _trained(problem: Problem, path: Path, algorithm: str, settings: dict[str, Any]) -> Path:
    if path.exists():
        if not Run.open(path).is_finished():
            offline_rl.resume(path)
        return path
    if algorithm != "bc":
        settings = settings | {"reward_scale": problem.reward_scale}
    if algorithm == "cql":
        settings = CONTINUOUS_CQL | settings
    if problem.plant in (plants.Clinic, plants.Sepsis):
        unused = (*CONTINUOUS_CQL, "actor_learning_rate") if algorithm == "cql" else ()
        settings = {key: value for key, value in (NETWORKS | settings).items() if key not in unused}
    else:
        settings = NETWORKS | settings
    return offline_rl.train(algorithm, problem.dataset, out=path, keep_policies=problem.kept, **settings).path


def _in_the_plant(problem: Problem, runs: Sequence[Path], _: Sequence[Path]) -> dict[str, Any]:
    kind = problem.plant
    assert kind
    policies = dict(problem.rules)
    for run in map(Run.open, runs):
        for path in run.saved_policies("all"):
            step = saved_policy(run, path)[1]
            policies[f"{run.path.name} {step}"] = _Stacking(run, "last" if path.stem == "last" else step)
    if kind is plants.Sepsis:
        sepsis = plants.Sepsis(1, np.random.default_rng(0))
        states = sepsis.columns_of(np.arange(sepsis.STATES))
        exact = {name: sepsis.survival(np.eye(25)[policy(states)]) for name, policy in policies.items()}
        return {"policies": exact, "logger": sepsis.survival(sepsis.clinicians)}

    def mean_return(policy: plants.Policy | None) -> float:
        """Every policy meets the same chance. A series has a return for each of the episodes that it is cut into."""
        plant = kind(problem.episodes, np.random.default_rng(FRESH_SEED))
        getattr(policy, "reset", lambda: None)()
        total = plants.returns_of(plants.play(plant, policy or plant.logging_policy())).mean()
        getattr(policy, "reset", lambda: None)()
        return float(total) * kind.CHOICES.get("cut", kind.STEPS) / kind.STEPS

    return {"policies": {name: mean_return(policy) for name, policy in policies.items()}, "logger": mean_return(None)}


class _Stacking:
    """A run's policy, for a batch of episodes."""

    def __init__(self, run: Run, which: str | int) -> None:
        self.policy = offline_rl.load_policy(run.path, which)
        self.frames = run.settings.frame_stack
        self.history: list[plants.Columns] = []

    def __call__(self, observation: plants.Columns) -> np.ndarray:
        if self.frames == 1:
            return self.policy(observation)
        self.history = [*self.history[1:], observation] if self.history else [observation] * self.frames
        return self.policy({name: np.stack([frame[name] for frame in self.history], axis=1) for name in observation})


def _in_the_environment(problem: Problem, runs: Sequence[Path], files: Sequence[Path]) -> dict[str, Any]:
    store = fetch(problem.dataset)
    environments = [make_environment(store.manifest) for _ in range(min(problem.episodes, 100))]
    agents: dict[str, Agent] = {file.name: _DopeAgent(file, problem.noise) for file in files}
    for run in map(Run.open, runs):
        for policy, step in (saved_policy(run, path) for path in run.saved_policies("all")):
            agents[f"{run.path.name} {step}"] = PolicyAgent(policy)
    returns = dict.fromkeys(agents, 0.0)
    for name, agent in agents.items():
        for first in range(FRESH_SEED, FRESH_SEED + problem.episodes, len(environments)):
            rollout = Rollout(environments, agent, range(first, first + len(environments)))
            while rollout.running:
                returns[name] += sum(outcome.reward for outcome in rollout.step().values()) / problem.episodes
    logger = store.manifest.returns.mean
    if problem.name.startswith("maze2d"):  # Its log is one long walk, whose episodes are not the environment's.
        logger = float(store.rewards().mean()) * environments[0].spec.max_episode_steps
    return {"policies": returns, "logger": logger}


class _DopeAgent:
    def __init__(self, file: Path, noise: str) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self.session = onnxruntime.InferenceSession(file, options)
        self.noise = float(noise == "normal")

    def start(self, seeds: Sequence[int], infos: Sequence[Mapping[str, Any]]) -> None:
        self.rng = np.random.default_rng(seeds[0])

    def act(self, observations: Mapping[int, Any], rewards: Mapping[int, float]) -> Sequence[Any]:
        rows = np.array(list(observations.values()), np.float32)
        noise = self.noise * self.rng.standard_normal((len(rows), self.session.get_inputs()[1].shape[1]), np.float32)
        return self.session.run(["action"], {"observations": rows, "noise": noise})[0].clip(-1, 1)
