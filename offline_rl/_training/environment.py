"""Rebuilding a dataset's environment without running anything that the dataset names."""

import importlib
import warnings
from typing import Any

import gymnasium as gym
import numpy as np

from offline_rl._config.errors import OfflineRLError, first_line
from offline_rl._config.manifest import Manifest

STEP_LIMIT_IF_NONE = 10_000

# Packages that register environments when imported, and what pip calls them.
_SIMULATORS = {"gymnasium_robotics": "gymnasium-robotics", "minigrid": "minigrid", "ale_py": "ale-py"}
# These watch an environment without changing it.
_OBSERVERS = {"RecordVideo", "HumanRendering", "RenderCollection", "RecordEpisodeStatistics"}


class NoEnvironment(OfflineRLError):
    pass


def make_environment(dataset: Manifest) -> gym.Env:
    spec = dataset.eval_environment or dataset.environment
    if not spec:
        raise NoEnvironment(f"{dataset.dataset_id} names no environment.")
    name = str(spec.get("id"))
    try:
        _require_registered(name, str(spec.get("entry_point")))
        options = {key: value for key, value in (spec.get("kwargs") or {}).items() if key != "render_mode"}
        with warnings.catch_warnings(action="ignore"):  # Gymnasium warns of old versions, which datasets need.
            limit = spec.get("max_episode_steps") or STEP_LIMIT_IF_NONE
            environment = gym.make(name, max_episode_steps=limit, disable_env_checker=True, **options)
            for wrapper in spec.get("additional_wrappers") or []:
                environment = _wrapped(environment, wrapper)
        _require_same_spaces(environment, name, dataset)
    except NoEnvironment:
        raise
    except Exception as error:
        raise NoEnvironment(f"{name} cannot be built here: {first_line(error)}.") from None
    return environment


def why_no_environment(dataset: Manifest) -> str | None:
    try:
        make_environment(dataset).close()
    except NoEnvironment as error:
        return str(error)
    return None


def _require_registered(name: str, entry_point: str) -> None:
    """The dataset's entry point only picks one of the known simulators. What runs is the registered one."""
    package = entry_point.partition(":")[0].partition(".")[0]
    if name not in gym.registry and package in _SIMULATORS:
        try:
            importlib.import_module(package)
        except ImportError:
            raise NoEnvironment(f"{name} needs a simulator: `pip install {_SIMULATORS[package]}`.") from None
    if name not in gym.registry:
        raise NoEnvironment(
            f"{name} is not a registered Gymnasium environment, so its code ({entry_point}) is not run."
        )


def _wrapped(environment: gym.Env, wrapper: dict[str, Any]) -> gym.Env:
    module, _, name = str(wrapper.get("entry_point")).partition(":")
    if not module.startswith("gymnasium.wrappers") or name not in gym.wrappers.__all__:
        raise NoEnvironment(f"The wrapper {module}:{name} is not one of Gymnasium's, so it is not run.")
    return (
        environment if name in _OBSERVERS else getattr(gym.wrappers, name)(environment, **wrapper.get("kwargs") or {})
    )


def _require_same_spaces(environment: gym.Env, name: str, dataset: Manifest) -> None:
    for root, space, fields in (
        ("observations", environment.observation_space, dataset.observations),
        ("actions", environment.action_space, dataset.actions),
    ):
        for field in fields:
            try:
                shape = field.pick(space).shape
            except (KeyError, IndexError, TypeError):
                shape = None
            if shape is None or np.prod(shape) != field.size:
                raise NoEnvironment(f"{name} has {field.label(root)} of shape {shape}, but the data has {field.shape}.")
