"""An environment object of the user's. While a call lasts it is registered with Gymnasium, so a run can name it."""

import contextlib
import hashlib
import numbers
import pickle
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec

from offline_rl._core.errors import OfflineRLError
from offline_rl._schema.manifest import Manifest

NAMESPACE = "object/"
_lent: set[str] = set()


class _StandIn(gym.Env):
    """Not a wrapper, since Gymnasium would then change the user's object, and closing would close it."""

    def __init__(self, environment: gym.Env) -> None:
        self.observation_space = environment.observation_space
        self.action_space = environment.action_space
        vars(self).update(reset=environment.reset, step=environment.step)


@contextlib.contextmanager
def lend(environment: gym.Env, name: str | None = None) -> Iterator[str]:
    """Yields its ID: the usual one if `gym.make` builds the same from that, and otherwise one in `NAMESPACE`."""
    if not isinstance(environment, gym.Env):
        raise OfflineRLError(f"env is a {type(environment).__name__}. Pass one gymnasium.Env, or its ID.")
    name = name or _name_of(environment)
    limit = environment.spec.max_episode_steps if environment.spec else None
    registered = gym.registry.get(name)
    gym.registry[name] = EnvSpec(name, lambda **_: _StandIn(environment), max_episode_steps=limit)
    _lent.add(name)
    try:
        yield name
    finally:
        _lent.discard(name)
        del gym.registry[name]
        gym.registry.update({name: registered} if registered else {})


def environment_id(dataset: Manifest) -> str:
    return str((dataset.scoring_environment or {}).get("id") or "")


def is_lent(dataset: Manifest) -> bool:
    return environment_id(dataset) in _lent


def require_lent(dataset: Manifest) -> None:
    if environment_id(dataset).startswith(NAMESPACE) and not is_lent(dataset):
        raise OfflineRLError("This run was given an environment object. Go on in Python, and pass it again as `env=`.")


def _name_of(environment: gym.Env) -> str:
    fingerprint = _fingerprint(environment)
    if environment.spec and environment.spec.id in gym.registry:
        with contextlib.suppress(Exception), gym.make(environment.spec.id) as usual:
            if _fingerprint(usual) == fingerprint:
                return environment.spec.id
    return f"{NAMESPACE}{type(environment.unwrapped).__name__}-{fingerprint}"


def _fingerprint(environment: Any) -> str:
    """Of its wrappers and the values that it holds after a reset, so that runs in different ones are never pooled."""
    environment.reset(seed=0)
    digest = hashlib.sha256(repr(environment.spec and environment.spec.max_episode_steps).encode())
    layers = [environment]
    while isinstance(layers[-1], gym.Wrapper):
        layers.append(layers[-1].env)
    for layer in layers:
        if not isinstance(layer, gym.wrappers.PassiveEnvChecker | gym.wrappers.OrderEnforcing):
            digest.update(type(layer).__name__.encode())
            for value in vars(layer).values():
                if isinstance(value, numbers.Number | str | np.ndarray) or type(value).__name__ == "MjModel":
                    digest.update(pickle.dumps(value))
    return digest.hexdigest()[:8]
