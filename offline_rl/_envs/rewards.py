"""Rewards that differ between a dataset and an environment of the same ID, found from the data itself."""

import itertools
from typing import Any

import gymnasium as gym
import numpy as np

from offline_rl._store.store import CHAIN_STOPS, STEPS, Store

EPISODES_REPLAYED = 9
_REACH_WEIGHT = 0.1
# From the hand to the object, given an observation.
_REACH = {
    "AdroitHandDoor-v1": lambda observation: observation[35:38],
    "AdroitHandHammer-v1": lambda observation: observation[33:36] - observation[36:39],
    "AdroitHandRelocate-v1": lambda observation: observation[30:33],
}
_NAIL_HEIGHT = 44
_SIGNS = {
    -1: "subtracts the distance from the hand to the object, as gymnasium-robotics did up to 1.2.0",
    1: "adds the distance from the hand to the object, as gymnasium-robotics began to in 1.2.1",
}


def changed_reward(environment: gym.Env, name: str, store: Store) -> str | None:
    if f"{STEPS}/observation" not in store.columns:
        return None
    if name in _REACH and not getattr(environment.unwrapped, "sparse_reward", True):
        return _adroit(environment, name, store)
    return _humanoid_standup(environment, store) if name == "HumanoidStandup-v5" else None


def _adroit(environment: gym.Env, name: str, store: Store) -> str | None:
    if (signs := adroit_signs(environment, name, store)) is None:
        return (
            f"{name}'s reward changed in gymnasium-robotics 1.2.1, and the data's first steps match neither form, so "
            "its returns may not be comparable with the scores."
        )
    if signs[0] == signs[1]:
        return None
    return (
        f"The data's reward {_SIGNS[signs[0]]}. The installed {name} does the opposite, so scores are not comparable "
        "with the data's returns, and fine-tuning would mix two rewards."
    )


def adroit_signs(environment: gym.Env, name: str, store: Store) -> tuple[int, int] | None:
    """The sign of the reach term in the data's reward and in the environment's, from replaying first steps."""
    steps = []
    for row in [0, *store.array(CHAIN_STOPS)[:-1][: EPISODES_REPLAYED - 1]]:
        before, action, after, reward = (
            store.array(f"{STEPS}/{column}")[row]
            for column in ("observation", "action", "next/observation", "next/reward")
        )
        start, _ = environment.reset(seed=0)
        if name == "AdroitHandHammer-v1":  # Only here does another term depend on where the reset put things.
            hammer: Any = environment.unwrapped
            hammer.model.body_pos[hammer.target_body_id, 2] += before[_NAIL_HEIGHT] - start[_NAIL_HEIGHT]
        replayed, earned, *_ = environment.step(np.array(action))
        reaches = (_REACH_WEIGHT * np.linalg.norm(_REACH[name](one)) for one in (after, replayed))
        steps.append((reward.item() - float(earned), *reaches))
    gaps, logged, simulated = np.array(steps).T
    errors = {
        (a, b): np.median(np.abs(gaps - a * logged + b * simulated)) for a, b in itertools.product(_SIGNS, _SIGNS)
    }
    best = min(errors, key=errors.__getitem__)
    return best if errors[best] < np.median(logged) / 2 else None


def _humanoid_standup(environment: gym.Env, store: Store) -> str | None:
    """The generator of the official sets can switch off both costs, and saves no arguments."""
    humanoid: Any = environment.unwrapped
    heights, rewards = (store.read(f"{STEPS}/next/{key}", slice(1000))[:, 0] for key in ("observation", "reward"))
    if humanoid._ctrl_cost_weight and np.allclose(
        rewards, heights / humanoid.model.opt.timestep + 1, rtol=0, atol=1e-3
    ):
        return (
            "The data's reward has no control or impact cost, but HumanoidStandup-v5 as the dataset describes it "
            "charges both. Scores are lower than the same behaviour's return in the data."
        )
    return None
