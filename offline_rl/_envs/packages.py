"""Which code may run to build an environment, and importing it."""

import contextlib
import enum
import functools
import importlib.metadata
import importlib.util
import io
import os
import sys
import types
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec, load_env_creator

from offline_rl._core.console import note, warn
from offline_rl._core.errors import OfflineRLError, did_you_mean, first_line
from offline_rl._schema.manifest import Manifest

ALLOW_VARIABLE = "OFFLINE_RL_ALLOW_CODE"

# Packages that register environments when imported: our extra for each, and what pip calls it.
SIMULATORS = {
    "gymnasium_robotics": ("robotics", "gymnasium-robotics"),
    "minigrid": ("minigrid", "minigrid"),
    "ale_py": ("atari", "ale-py"),
    "minatar": ("minatar", "minatar"),
    "ogbench": ("ogbench", "ogbench"),
}
# Entry points under these modules run on a physics engine that is released apart from them.
_ENGINES = {
    "gymnasium.envs.mujoco": "mujoco",
    "gymnasium_robotics": "mujoco",
    "ogbench": "mujoco",
    "offline_rl._envs.mazes": "mujoco",
    "gymnasium.envs.box2d": "box2d",
}


def _register_mazes() -> None:
    for name, point_steps, ant_steps in (("umaze", 300, 700), ("medium", 600, 1000), ("large", 800, 1000)):
        for key, creator, steps, arguments in (
            (f"Maze2d-{name}-v1", "Maze2d", point_steps, {}),
            (f"Maze2d-{name}-dense-v1", "Maze2d", point_steps, {"dense": True}),
            (f"AntMaze-{name}-v2", "AntMaze", ant_steps, {}),
        ):
            if key not in gym.registry:
                entry_point = f"offline_rl._envs.mazes:{creator}"
                gym.register(key, entry_point, max_episode_steps=steps, kwargs={"name": name} | arguments)


_register_mazes()


class NoEnvironment(OfflineRLError):
    """The environment cannot be built, or does not fit the data."""


def package_of(entry_point: str) -> str:
    return entry_point.partition(":")[0].partition(".")[0]


def is_allowed(entry_point: str) -> bool:
    return any(_is_under(entry_point, module) for module in allowed_modules())


def named_by_user(name: str) -> EnvSpec:
    """The registry's entry for `Env-v0`, or for `module:Env-v0` once that module is imported."""
    module, _, key = name.rpartition(":")
    if module:
        import_or_explain(module)
        if module not in SIMULATORS and not is_allowed(module):
            # Naming a module allows it, for this command and for the jobs that it starts.
            os.environ[ALLOW_VARIABLE] = ",".join([*allowed_modules(), module])
            note(f"Set {ALLOW_VARIABLE}={module} for later commands that need {key}.")
    else:
        _import_until_registered(key, [*filter(importlib.util.find_spec, SIMULATORS), *allowed_modules()])
    if key in gym.registry:
        return gym.registry[key]
    raise NoEnvironment(
        f"{key} is not a registered Gymnasium environment.{did_you_mean(key, gym.registry)} Install its simulator, "
        f"or name the module that registers it, as in my_module:{key}."
    )


def named_by_dataset(name: str, entry_point: str) -> EnvSpec:
    """What runs is the registered entry point. The dataset's own runs only from a package that the user allows."""
    module, _, key = name.rpartition(":")
    package = module or package_of(entry_point)
    if package in SIMULATORS and key not in gym.registry:
        import_or_explain(package)
    if module and is_allowed(module):
        import_or_explain(module)
    _import_until_registered(key, allowed_modules())
    if key in gym.registry and (not module or module in SIMULATORS or is_allowed(module)):
        _repair_robotics()
        return gym.registry[key]
    if name.startswith("object/"):
        raise NoEnvironment("The run was given an environment object. Pass it again as env= in Python.")
    if entry_point and is_allowed(entry_point):
        return EnvSpec(key, entry_point)
    if package in SIMULATORS or package == "gymnasium" or is_allowed(package):
        rest = f" in the installed {package}. Install the version of it that recorded the data."
    elif package:
        rest = f", so its code ({entry_point or module}) is not run. If you trust it, set {ALLOW_VARIABLE}={package}."
    else:
        rest = f". Name the module that registers it in {ALLOW_VARIABLE}."
    raise NoEnvironment(f"{name} is not a registered Gymnasium environment{rest}")


def import_or_explain(module: str) -> None:
    try:
        # Some simulators print notices, and stdout is for results alone.
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            imported = importlib.import_module(module)
            if module == "minatar" and "MinAtar/Breakout-v1" not in gym.registry:
                importlib.import_module("minatar.gym").register_envs()  # It counts on a hook that Gymnasium dropped.
            if module == "ale_py":  # Its banner would be printed for every environment.
                imported.ALEInterface.setLoggerMode(imported.LoggerMode.Error)
    except (Exception, SystemExit) as error:
        if not (isinstance(error, ModuleNotFoundError) and _is_under(module, error.name or "")):
            cause = f"{type(error).__name__}: {first_line(error)}"
            message = f"Importing {module} failed with {cause}. `python -c 'import {module}'` shows where."
        elif module in SIMULATORS:
            extra, distribution = SIMULATORS[module]
            message = f"The environment needs {distribution}: install the extra offline-rl[{extra}]."
        else:
            message = f"There is no module {module}. Install it, or add its folder to PYTHONPATH."
        raise NoEnvironment(message) from None


def simulator_versions(dataset: Manifest) -> dict[str, str]:
    """The installed packages that the dataset's environments depend on, by the names that pip gives them."""
    names = []
    for spec in filter(None, (dataset.environment, dataset.scoring_environment)):
        entry_point = str(spec.get("entry_point") or spec.get("id"))
        names += ["gymnasium", *(engine for module, engine in _ENGINES.items() if _is_under(entry_point, module))]
        package = package_of(entry_point)
        if package in SIMULATORS:
            names.append(SIMULATORS[package][1])
        elif package != "gymnasium":
            names += importlib.metadata.packages_distributions().get(package, [])
    versions = {}
    for name in names:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions


def quieten_mujoco(entry_point: object = None) -> None:
    """MuJoCo would print each warning for every environment, and append it to MUJOCO_LOG.TXT in the current folder."""
    if isinstance(entry_point, str):
        load_env_creator(entry_point)  # This imports MuJoCo, if the environment uses it.
    mujoco = sys.modules.get("mujoco")
    if mujoco and not mujoco.get_mju_user_warning():
        mujoco.set_mju_user_warning(lambda text: _warn_of_mujoco(text.partition(" Time = ")[0]))


@functools.cache
def _warn_of_mujoco(text: str) -> None:
    if "is deprecated" not in text:  # Those concern Gymnasium's model files, which users cannot change.
        warn(f"MuJoCo: {text}")


def allowed_modules() -> list[str]:
    return os.environ.get(ALLOW_VARIABLE, "").replace(",", " ").split()


def _is_under(entry_point: str, module: str) -> bool:
    return f"{entry_point.partition(':')[0]}.".startswith(f"{module}.")


def _import_until_registered(key: str, modules: list[str]) -> None:
    """An import that fails matters only if no other module registers the environment."""
    failures = []
    for module in modules:
        if key not in gym.registry:
            try:
                import_or_explain(module)
            except NoEnvironment as error:
                failures.append(str(error))
    if failures and key not in gym.registry:
        raise NoEnvironment(" ".join([f"{key} is not a registered Gymnasium environment.", *failures]))


def _repair_robotics() -> None:
    """Let gymnasium-robotics read joints on MuJoCo 4, which FrankaKitchen and Fetch need.

    It looks for a NumPy integer in a tuple of MuJoCo's enums, which no longer compare equal to one.
    """
    if "gymnasium_robotics" not in sys.modules:
        return
    utilities: Any = importlib.import_module("gymnasium_robotics.utils.mujoco_utils")
    joints = utilities.mujoco.mjtJoint
    if np.int32(int(joints.mjJNT_HINGE)) not in (joints.mjJNT_HINGE,):
        numbers = {name: int(member) for name, member in joints.__members__.items()}
        repaired = {"mjtJoint": enum.IntEnum("mjtJoint", numbers)}
        utilities.mujoco = types.SimpleNamespace(**vars(utilities.mujoco) | repaired)
