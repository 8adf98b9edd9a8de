"""How the environment that scores a policy differs from the one that made its data."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np

from offline_rl._core.errors import OfflineRLError
from offline_rl._envs.make import NoEnvironment, make_environment
from offline_rl._envs.wrappers import MOST_NO_OPS, only_observes
from offline_rl._schema.manifest import Manifest
from offline_rl._schema.specs import STICKY_ACTION_PROBABILITY, Spec, arguments_of, with_sticky_actions
from offline_rl._store.minari_spaces import leaves
from offline_rl._store.store import CHAIN_STOPS, STEPS, Store

FREE_STANDUP = {"ctrl_cost_weight": 0, "impact_cost_weight": 0}
_STANDUP_TIMESTEP = 0.003

EPISODES_REPLAYED = 9
_REACH_WEIGHT = 0.1
# From the hand to the object, given an observation.
_REACH = {
    "AdroitHandDoor-v1": lambda observation: observation[35:38],
    "AdroitHandHammer-v1": lambda observation: observation[33:36] - observation[36:39],
    "AdroitHandRelocate-v1": lambda observation: observation[30:33],
}
_NAIL_HEIGHT = 44
_REACH_SIGNS = {
    -1: "subtracts the distance from the hand to the object, as gymnasium-robotics did up to 1.2.0",
    1: "adds the distance from the hand to the object, as gymnasium-robotics began to in 1.2.1",
}


def environment_warnings(store: Store) -> list[str]:
    """Empty if the environment cannot be built."""
    dataset = store.manifest
    try:
        environment = make_environment(dataset)
    except NoEnvironment:
        return []
    spec = dataset.scoring_environment or {}
    name = str(spec.get("id"))
    warnings = list(_spec_differences(dataset, spec))
    with environment, contextlib.suppress(OfflineRLError):  # Evaluation reports an environment that cannot step.
        if _actions_out_of_bounds(environment, dataset):
            warnings.append(
                f"The action bounds of {dataset.dataset_id} reach beyond those of {name}, which may clip or misread a "
                "policy's actions. Check that both use the same units."
            )
        if f"{STEPS}/next/observation" not in store.columns:  # Only plain vectors have known rewards.
            return warnings
        if name in _REACH:
            warnings += _adroit_reward(environment, name, store)
        if lacks_standup_costs(spec, store.read(f"{STEPS}/next/observation", slice(1000)), store.rewards()[:1000]):
            warnings.append(
                f"The data's reward has no control or impact cost, and {name} charges both. If it is a Minari dataset, "
                f"`offline-rl fetch {dataset.dataset_id} --force` switches them off."
            )
    return warnings


def _spec_differences(dataset: Manifest, spec: Spec) -> Iterator[str]:
    if dataset.names_another_maze:
        yield (
            f"{dataset.dataset_id} names an evaluation maze whose walls differ from those that its data was recorded "
            "in. Policies are scored in the data's maze."
        )
    changed = _changed_settings(dataset.environment or spec, spec)
    if spec == with_sticky_actions(dataset.environment):
        yield (
            f"{dataset.dataset_id} was recorded in a deterministic game. Policies are scored with sticky actions "
            f"({STICKY_ACTION_PROBABILITY}) and up to {MOST_NO_OPS} no-ops at the start, which is harder."
        )
    elif changed:
        yield (
            f"{dataset.dataset_id} asks for evaluation with another {' and '.join(changed)} than it was recorded with, "
            "so scores may not be comparable with the data's returns."
        )


def _changed_settings(recording: Spec, scoring: Spec) -> list[str]:
    if recording.get("id") != scoring.get("id"):
        return ["environment"]
    with contextlib.suppress(AttributeError, TypeError):  # A malformed recording spec does not stop evaluation.
        recorded = arguments_of(recording) | {"list of wrappers": _wrappers(recording)}
        scored = arguments_of(scoring) | {"list of wrappers": _wrappers(scoring)}
        keys = {*recorded, *scored} - {"render_mode", "maze_map"}  # An evaluation's maze marks its own start and goal.
        return [key for key in sorted(keys) if recorded.get(key) != scored.get(key)]
    return []


def _wrappers(spec: Spec) -> list[tuple[str, Any]]:
    """The name and arguments of each wrapper that changes something."""
    acting = [entry for entry in spec.get("additional_wrappers") or [] if not only_observes(entry)]
    return [(str(entry.get("entry_point")).partition(":")[2], entry.get("kwargs")) for entry in acting]


def _actions_out_of_bounds(environment: gym.Env, dataset: Manifest) -> bool:
    """Whether a policy that keeps to the data's bounds can ask for what the environment does not allow."""
    spaces = dict(leaves(environment.action_space))
    for field in dataset.actions:
        if field.kind == "box":
            space = spaces[field.path]
            low, high = np.array([field.low, field.high], dtype=float)  # No bound becomes NaN.
            slack = 1e-6 * (1 + np.abs(high - low))
            if (low < space.low.ravel() - slack).any() or (high > space.high.ravel() + slack).any():
                return True
    return False


def _adroit_reward(environment: gym.Env, name: str, store: Store) -> Iterator[str]:
    """Replay the first step of some episodes, to find the sign of the reach term in the data and in the simulator."""
    hand: Any = environment.unwrapped
    if hand.sparse_reward:
        return
    steps = []
    for row in [0, *store.array(CHAIN_STOPS)[:-1][: EPISODES_REPLAYED - 1]]:
        start, _ = environment.reset(seed=0)
        if name == "AdroitHandHammer-v1":  # Only here does another term depend on where the reset put things.
            nail_height = store.array(f"{STEPS}/observation")[row, _NAIL_HEIGHT]
            hand.model.body_pos[hand.target_body_id, 2] += nail_height - start[_NAIL_HEIGHT]
        replayed, reward, *_ = environment.step(np.array(store.array(f"{STEPS}/action")[row]))
        observations = [store.array(f"{STEPS}/next/observation")[row], replayed]
        reaches = [_REACH_WEIGHT * np.linalg.norm(_REACH[name](observation)) for observation in observations]
        steps.append([store.rewards()[row] - float(reward), *reaches])
    gaps, logged, simulated = np.array(steps).T
    errors = {
        signs: np.median(np.abs(gaps - signs[0] * logged + signs[1] * simulated))
        for signs in itertools.product(_REACH_SIGNS, _REACH_SIGNS)
    }
    logged_sign, simulated_sign = min(errors, key=errors.__getitem__)
    if not min(errors.values()) < np.median(logged) / 2:
        yield (
            f"{name}'s reward changed in gymnasium-robotics 1.2.1, and the data's first steps match neither form, so "
            "its returns may not be comparable with the scores."
        )
    elif logged_sign != simulated_sign:
        yield (
            f"The data's reward {_REACH_SIGNS[logged_sign]}. The installed {name} does the opposite, so scores are not "
            "comparable with the data's returns, and fine-tuning would mix two rewards."
        )


def lacks_standup_costs(spec: Spec | None, next_observations: np.ndarray, rewards: np.ndarray) -> bool:
    """The generator of the official HumanoidStandup sets can switch off both costs, and saves no arguments."""
    if (spec or {}).get("id") != "HumanoidStandup-v5" or arguments_of(spec).keys() & FREE_STANDUP.keys():
        return False
    if next_observations.ndim != 2 or rewards.shape != next_observations.shape[:1]:
        return False
    return np.allclose(rewards, next_observations[:, 0] / _STANDUP_TIMESTEP + 1, rtol=0, atol=1e-3)
