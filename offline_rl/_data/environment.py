"""Rebuilding a dataset's environment without running anything that the dataset names."""

import contextlib
import importlib
import io
import json
import os
import warnings
from typing import Any, cast

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec, load_env_creator

from offline_rl._config.errors import OfflineRLError, did_you_mean, first_line
from offline_rl._config.manifest import Manifest, Spread
from offline_rl._config.spaces import numeric
from offline_rl._data.space_fields import described
from offline_rl._data.store import fingerprint

STEP_LIMIT_IF_NONE = 10_000
ALLOW_VARIABLE = "OFFLINE_RL_ALLOW_CODE"

# Packages that register environments when imported: our extra for each, and what pip calls it.
_SIMULATORS = {
    "gymnasium_robotics": ("robotics", "gymnasium-robotics"),
    "minigrid": ("minigrid", "minigrid"),
    "ale_py": ("atari", "ale-py"),
    "minatar": ("minatar", "minatar"),
}
# These watch an environment without changing it.
_OBSERVERS = {"RecordVideo", "HumanRendering", "RenderCollection", "RecordEpisodeStatistics"}


class NoEnvironment(OfflineRLError):
    pass


def make_environment(dataset: Manifest, render_mode: str | None = None, recording: bool = False) -> gym.Env:
    """The one to evaluate in, or with `recording` the one whose rewards and endings are like the data's."""
    spec = (recording and dataset.environment) or dataset.scoring_environment
    if not spec:
        raise NoEnvironment(f"{dataset.dataset_id} names no environment.")
    environment = build_environment(spec, render_mode)
    _require_same_spaces(environment, str(spec.get("id")), dataset)
    return environment


def build_environment(spec: dict[str, Any], render_mode: str | None = None) -> gym.Env:
    name = str(spec.get("id"))
    try:
        options = {key: value for key, value in (spec.get("kwargs") or {}).items() if key != "render_mode"}
        options |= {"render_mode": render_mode} if render_mode else {}
        with warnings.catch_warnings(action="ignore"):  # Gymnasium warns of old versions, which datasets need.
            limit = spec.get("max_episode_steps") or STEP_LIMIT_IF_NONE
            trusted = _trusted_spec(name, str(spec.get("entry_point")))
            environment = gym.make(trusted, max_episode_steps=limit, disable_env_checker=True, **options)
            for wrapper in spec.get("additional_wrappers") or []:
                environment = _wrapped(environment, wrapper)
    except NoEnvironment:
        raise
    except Exception as error:
        raise NoEnvironment(f"{name} cannot be built here: {first_line(error)}.") from None
    return environment


def registered_spec(name: str) -> dict[str, Any]:
    """The spec of an environment that the user names."""
    for package in (*_SIMULATORS, *_allowed_packages()):
        if name not in gym.registry:
            _imported(package)
    if name not in gym.registry:
        raise NoEnvironment(
            f"{name} is not a registered Gymnasium environment.{did_you_mean(name, gym.registry)} Install its "
            f"simulator, or name the package that registers it in {ALLOW_VARIABLE}."
        )
    try:
        return json.loads(gym.registry[name].to_json())
    except (TypeError, ValueError):  # It holds callables, which the registry will supply again.
        return {"id": name, "max_episode_steps": gym.registry[name].max_episode_steps}


def empty_dataset(name: str) -> Manifest:
    """What a run that learns from scratch records in place of a dataset: the environment and its spaces."""
    spec = registered_spec(name)
    with build_environment(spec) as environment:
        description = described(environment.observation_space, environment.action_space, environment=spec)
    return Manifest(
        **description.model_dump(),
        episodes=0,
        steps=0,
        transitions=0,
        reward_sum=0,
        dataset_id=name,
        fingerprint=fingerprint(description, {}),
        returns=Spread(mean=0, std=0, min=0, max=0),
    )


def why_no_environment(dataset: Manifest) -> str | None:
    try:
        make_environment(dataset).close()
    except NoEnvironment as error:
        return str(error)
    return None


def _allowed_packages() -> list[str]:
    return os.environ.get(ALLOW_VARIABLE, "").replace(",", " ").split()


def _package_of(entry_point: str) -> str:
    return entry_point.partition(":")[0].partition(".")[0]


def _imported(package: str) -> bool:
    try:
        with (
            contextlib.redirect_stdout(io.StringIO()),
            contextlib.redirect_stderr(io.StringIO()),
        ):  # Some print notices.
            importlib.import_module(package)
            if package == "minatar" and "MinAtar/Breakout-v1" not in gym.registry:
                importlib.import_module("minatar.gym").register_envs()  # It counts on a hook that Gymnasium dropped.
    except ImportError:
        return False
    return True


def _trusted_spec(name: str, entry_point: str) -> EnvSpec:
    """What runs is the registered entry point. The dataset's own runs only from a package that the user allows."""
    package = _package_of(entry_point)
    if name not in gym.registry and package in _SIMULATORS and not _imported(package):
        extra, distribution = _SIMULATORS[package]
        raise NoEnvironment(f"{name} needs {distribution}: install the extra offline-rl[{extra}].")
    for allowed in _allowed_packages() if name not in gym.registry else []:
        _imported(allowed)
    if name in gym.registry:
        return gym.registry[name]
    if package in _allowed_packages():
        return EnvSpec(name, entry_point)
    raise NoEnvironment(
        f"{name} is not a registered Gymnasium environment, so its code ({entry_point}) is not run. "
        f"If you trust it, set {ALLOW_VARIABLE}={package}."
    )


def _wrapped(environment: gym.Env, wrapper: dict[str, Any]) -> gym.Env:
    entry_point, options = str(wrapper.get("entry_point")), wrapper.get("kwargs") or {}
    module, _, name = entry_point.partition(":")
    if module.startswith("gymnasium.wrappers") and name in gym.wrappers.__all__:
        return environment if name in _OBSERVERS else getattr(gym.wrappers, name)(environment, **options)
    if _package_of(entry_point) in _allowed_packages():
        return cast(gym.Env, load_env_creator(entry_point)(env=environment, **options))
    raise NoEnvironment(
        f"The wrapper {entry_point} is not one of Gymnasium's, so it is not run. "
        f"If you trust it, set {ALLOW_VARIABLE}={_package_of(entry_point)}."
    )


def _require_same_spaces(environment: gym.Env, name: str, dataset: Manifest) -> None:
    for root, space, fields in (
        ("observations", environment.observation_space, dataset.observations),
        ("actions", environment.action_space, dataset.actions),
    ):
        for field in numeric(fields):
            try:
                shape = field.pick(space).shape
            except (KeyError, IndexError, TypeError):
                shape = None
            if shape is None or np.prod(shape) != field.size:
                raise NoEnvironment(f"{name} has {field.label(root)} of shape {shape}, but the data has {field.shape}.")
