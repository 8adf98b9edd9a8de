"""Putting a dataset's wrappers on its environment, each exactly once."""

import contextlib
import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import WrapperSpec, load_env_creator
from numpy.random import mtrand

from offline_rl._core.console import warn
from offline_rl._core.errors import OfflineRLError, first_line
from offline_rl._envs.packages import (
    ALLOW_VARIABLE,
    NoEnvironment,
    import_or_explain,
    is_allowed,
    package_of,
)

# These watch an environment without changing it, so they are left out.
_OBSERVERS = {
    "gymnasium": {"RecordVideo", "HumanRendering", "RenderCollection", "RecordEpisodeStatistics"},
    "stable_baselines3": {"Monitor"},
}


def only_observes(entry_point: str) -> bool:
    return entry_point.partition(":")[2] in _OBSERVERS.get(package_of(entry_point), ())


def wrapped(environment: gym.Env, listed: list[dict[str, Any]] | None, registered: Sequence[WrapperSpec]) -> gym.Env:
    """Apply the wrappers that a dataset lists, or the registry's if it has no list.

    A wrapper that the registry also has is the user's own code, and the registry supplies its functions.
    """
    unused = list(registered)
    wanted = [vars(wrapper) for wrapper in registered] if listed is None else list(listed)
    # A recording also lists the wrappers that the entry point put on by itself.
    for present in environment.spec.additional_wrappers if environment.spec else ():
        if wanted and wanted[0].get("entry_point") == present.entry_point:
            del wanted[0]
    for wrapper in wanted:
        entry_point, options = str(wrapper.get("entry_point")), wrapper.get("kwargs")
        if only_observes(entry_point):
            continue
        creator: Any
        if twin := next((one for one in unused if one.entry_point == entry_point), None):
            unused.remove(twin)
            creator, own = load_env_creator(entry_point), twin.kwargs or {}
            options = own if options is None else options | {k: v for k, v in own.items() if callable(v)}
        else:
            creator = _creator(entry_point)
        environment = creator(env=environment, **_checked(entry_point, creator, options))
    return environment


def _creator(entry_point: str) -> Any:
    module, _, name = entry_point.partition(":")
    if module.startswith("gymnasium.wrappers") and name in gym.wrappers.__all__:
        return getattr(gym.wrappers, name)
    if module == "minigrid.wrappers":
        import_or_explain("minigrid")
        found = load_env_creator(entry_point)
        if isinstance(found, type) and issubclass(found, gym.Wrapper):
            return found
    if is_allowed(entry_point):
        import_or_explain(module)
        return load_env_creator(entry_point)
    raise NoEnvironment(
        f"The wrapper {entry_point} is not one of Gymnasium's, so it is not run. "
        f"If you trust it, set {ALLOW_VARIABLE}={package_of(entry_point)}."
    )


def _checked(entry_point: str, creator: Any, options: dict[str, Any] | None) -> dict[str, Any]:
    name, parameters = entry_point.partition(":")[2], inspect.signature(creator).parameters
    if options is None and len(parameters) > 1:
        warn(f"The dataset does not record the arguments of its wrapper {name}, so it is built with its defaults.")
    for key, value in (options or {}).items():
        takes_function = key == "func" or (key in parameters and "Callable" in str(parameters[key].annotation))
        if takes_function and isinstance(value, str):
            raise NoEnvironment(
                f"The wrapper {name} needs a function as its {key}, and the dataset holds only text, which is never "
                f"run. Register the environment with this wrapper in a module, and name that in {ALLOW_VARIABLE}."
            )
    return options or {}


class OGBenchTasks(gym.Wrapper):
    """OGBench's protocol: consecutive seeds take its tasks in turn, and only an episode's last step can succeed.

    Its environments draw from NumPy's global generator, so each gets a seeded one of its own in that place.
    """

    def __init__(self, environment: gym.Env) -> None:
        super().__init__(environment)
        self._generator = np.random.MT19937(0)

    @property
    def spec(self) -> Any:  # type: ignore[override]
        return self.env.spec

    @contextlib.contextmanager
    def _own_generator(self) -> Iterator[None]:
        before = mtrand.get_bit_generator()
        mtrand.set_bit_generator(self._generator)
        try:
            yield
        finally:
            mtrand.set_bit_generator(before)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        if seed is not None:
            self._generator = np.random.MT19937(seed)
            self.env.action_space.seed(seed)
            options = {"task_id": seed % self.get_wrapper_attr("num_tasks") + 1} | (options or {})
        with self._own_generator():
            return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> Any:
        with self._own_generator():
            observation, reward, terminated, truncated, info = self.env.step(action)
        info = info if terminated or truncated else {key: value for key, value in info.items() if key != "success"}
        return observation, reward, terminated, truncated, info


class ExplainedFailures(gym.Wrapper):
    """An error inside a simulator is no bug of ours, so it gets a message in place of a traceback."""

    def __init__(self, environment: gym.Env, name: str, borrowed: bool = False) -> None:
        super().__init__(environment)
        self.name = name
        self._borrowed = borrowed

    def close(self) -> None:
        if not self._borrowed:
            self.env.close()

    @property
    def spec(self) -> Any:  # type: ignore[override]
        return self.env.spec

    def reset(self, **options: Any) -> Any:
        try:
            return self.env.reset(**options)
        except Exception as error:
            raise self._failure("reset", error) from error

    def step(self, action: Any) -> Any:
        try:
            return self.env.step(action)
        except Exception as error:
            raise self._failure("step", error) from error

    def _failure(self, method: str, error: Exception) -> OfflineRLError:
        return OfflineRLError(
            f"{self.name} failed in {method}() with {type(error).__name__}: {first_line(error)}. "
            "OFFLINE_RL_TRACEBACK=1 shows where."
        )
