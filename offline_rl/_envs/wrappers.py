"""A dataset's wrappers, each applied exactly once, and the wrappers that we add."""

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
from offline_rl._envs.packages import ALLOW_VARIABLE, NoEnvironment, import_or_explain, is_allowed, package_of
from offline_rl._schema.specs import ON_REGISTERED_WRAPPERS, Spec

MOST_NO_OPS = 30
# These watch an environment without changing it, so they are left out.
_OBSERVERS = {
    "gymnasium": {"RecordVideo", "HumanRendering", "RenderCollection", "RecordEpisodeStatistics"},
    "stable_baselines3": {"Monitor"},
}


def only_observes(wrapper: dict[str, Any]) -> bool:
    entry_point = str(wrapper.get("entry_point"))
    return entry_point.partition(":")[2] in _OBSERVERS.get(package_of(entry_point), ())


def with_wrappers(environment: gym.Env, spec: Spec, registered: Sequence[WrapperSpec]) -> gym.Env:
    """Apply the wrappers that a spec lists, or the registry's if it has no list.

    A wrapper that the registry also has is the user's own code, and the registry supplies its functions.
    """
    wanted = list(spec.get("additional_wrappers") or ())
    if spec.get("additional_wrappers") is None or spec.get(ON_REGISTERED_WRAPPERS):
        wanted = [*map(vars, registered), *wanted]
    # A recording also lists the wrappers that the entry point put on by itself.
    for present in environment.spec.additional_wrappers if environment.spec else ():
        if wanted and wanted[0].get("entry_point") == present.entry_point:
            del wanted[0]
    unused = list(registered)
    for wrapper in wanted:
        if only_observes(wrapper):
            continue
        entry_point = str(wrapper.get("entry_point"))
        arguments = wrapper.get("kwargs")
        twin = next((entry for entry in unused if entry.entry_point == entry_point), None)
        creator: Any = load_env_creator(entry_point) if twin else _trusted_wrapper(entry_point)
        if twin:
            unused.remove(twin)
            functions = {key: value for key, value in (twin.kwargs or {}).items() if callable(value)}
            arguments = (twin.kwargs or {}) if arguments is None else arguments | functions
        _check_arguments(entry_point.partition(":")[2], creator, arguments)
        environment = creator(env=environment, **arguments or {})
    return environment


def _trusted_wrapper(entry_point: str) -> Any:
    module, _, name = entry_point.partition(":")
    if module.startswith("gymnasium.wrappers") and name in gym.wrappers.__all__:
        return getattr(gym.wrappers, name)
    if module == "minigrid.wrappers":
        import_or_explain("minigrid")
        creator = load_env_creator(entry_point)
        if isinstance(creator, type) and issubclass(creator, gym.Wrapper):
            return creator
    if is_allowed(entry_point):
        import_or_explain(module)
        return load_env_creator(entry_point)
    raise NoEnvironment(
        f"The wrapper {entry_point} is not one of Gymnasium's, so it is not run. "
        f"If you trust it, set {ALLOW_VARIABLE}={package_of(entry_point)}."
    )


def _check_arguments(name: str, creator: Any, arguments: dict[str, Any] | None) -> None:
    parameters = inspect.signature(creator).parameters
    if arguments is None and len(parameters) > 1:
        warn(f"The dataset does not record the arguments of its wrapper {name}, so it is built with its defaults.")
    for key, value in (arguments or {}).items():
        takes_function = key == "func" or (key in parameters and "Callable" in str(parameters[key].annotation))
        if takes_function and isinstance(value, str):
            raise NoEnvironment(
                f"The wrapper {name} needs a function as its {key}, and the dataset holds only text, which is never "
                f"run. Register the environment with this wrapper in a module, and name that in {ALLOW_VARIABLE}."
            )


class _Unlisted(gym.Wrapper):
    """A wrapper that does not appear in the environment's spec."""

    @property
    def spec(self) -> Any:  # type: ignore[override]
        return self.env.spec


class NoOpStarts(_Unlisted):
    """An Atari episode begins with up to 30 steps of doing nothing (Mnih et al. 2015), chosen by its seed."""

    def reset(self, **options: Any) -> Any:
        observation, info = self.env.reset(**options)
        for _ in range(self.np_random.integers(MOST_NO_OPS + 1)):
            observation, *_, info = self.env.step(0)
        return observation, info


class OGBenchTasks(_Unlisted):
    """OGBench's protocol: consecutive seeds take its tasks in turn, and only an episode's last step can succeed.

    Its environments draw from NumPy's global generator, so each gets a seeded one of its own in that place.
    """

    def __init__(self, environment: gym.Env) -> None:
        super().__init__(environment)
        self._generator = np.random.MT19937(0)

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
        if not (terminated or truncated):
            info = {key: value for key, value in info.items() if key != "success"}
        return observation, reward, terminated, truncated, info

    @contextlib.contextmanager
    def _own_generator(self) -> Iterator[None]:
        with contextlib.ExitStack() as restore:
            restore.callback(mtrand.set_bit_generator, mtrand.get_bit_generator())
            mtrand.set_bit_generator(self._generator)
            yield


class ExplainedFailures(_Unlisted):
    """An error inside a simulator is no bug of ours, so it gets a message in place of a traceback."""

    def __init__(self, environment: gym.Env, name: str, borrowed: bool = False) -> None:
        super().__init__(environment)
        self.name = name
        self._borrowed = borrowed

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

    def close(self) -> None:
        if not self._borrowed:
            self.env.close()

    def _failure(self, method: str, error: Exception) -> OfflineRLError:
        return OfflineRLError(
            f"{self.name} failed in {method}() with {type(error).__name__}: {first_line(error)}. "
            "OFFLINE_RL_TRACEBACK=1 shows where."
        )
