"""Rebuilding a dataset's environment without running anything that the dataset names."""

import contextlib
import dataclasses
import importlib.util
import json
import math
import warnings
from collections.abc import Callable
from typing import Any

import gymnasium as gym

from offline_rl._core.errors import OfflineRLError, first_line
from offline_rl._envs.matching import actions_out_of_bounds, require_same_spaces
from offline_rl._envs.packages import (
    NoEnvironment,
    named_by_dataset,
    named_by_user,
    package_of,
    versions_behind,
)
from offline_rl._envs.rewards import changed_reward
from offline_rl._envs.wrappers import ExplainedFailures, OGBenchTasks, only_observes, wrapped
from offline_rl._schema.manifest import Description, Manifest, Spread
from offline_rl._settings.schema import Settings
from offline_rl._store.minari_spaces import described
from offline_rl._store.source import BadData
from offline_rl._store.store import Store, fingerprint

STEP_LIMIT_IF_NONE = 10_000
ATARI_FRAMES = 108_000  # The usual half hour of play.
# These learn statistics as they run, and a dataset does not save them.
_ADAPTIVE_WRAPPERS = {"NormalizeObservation", "NormalizeReward"}


UserEnvironment = gym.Env | Callable[[], gym.Env]


def make_environment(
    dataset: Manifest, render_mode: str | None = None, recording: bool = False, given: UserEnvironment | None = None
) -> gym.Env:
    """The environment to evaluate in, or with `recording` the one whose rewards and endings are like the data's.

    `given` takes the place of both. Closing the result leaves an environment object of the user's open.
    """
    spec = (recording and dataset.environment) or dataset.scoring_environment
    if given is not None:
        environment = user_environment(given)
    elif spec:
        environment = build_environment(spec, render_mode)
    else:
        raise NoEnvironment(f"{dataset.dataset_id} names no environment.")
    try:
        require_same_spaces(environment, environment.name, dataset)
    except NoEnvironment:
        environment.close()
        raise
    return environment


def user_environment(given: UserEnvironment) -> ExplainedFailures:
    environment = given() if callable(given) else given
    if not isinstance(environment, gym.Env):
        raise OfflineRLError(
            f"The environment is a {type(environment).__name__}. Pass one gymnasium.Env, or a function that builds one."
        )
    name = environment.unwrapped.spec.id if environment.unwrapped.spec else type(environment.unwrapped).__name__
    return ExplainedFailures(environment, name, borrowed=environment is given)


def build_environment(spec: dict[str, Any], render_mode: str | None = None) -> ExplainedFailures:
    name = str(spec.get("id"))
    try:
        options = _options(spec) | ({"render_mode": render_mode} if render_mode else {})
        with warnings.catch_warnings(action="ignore"):  # Gymnasium warns of old versions, which datasets need.
            registered = named_by_dataset(name, str(spec.get("entry_point") or ""))
            bare = dataclasses.replace(registered, additional_wrappers=())
            environment = gym.make(bare, max_episode_steps=_limit(spec), disable_env_checker=True, **options)
            environment = wrapped(environment, spec.get("additional_wrappers"), registered.additional_wrappers)
    except NoEnvironment:
        raise
    except Exception as error:
        raise NoEnvironment(f"{name} cannot be built here: {first_line(error)}.") from None
    is_ogbench = package_of(str(registered.entry_point)) == "ogbench"
    return ExplainedFailures(OGBenchTasks(environment) if is_ogbench else environment, name)


def registered_spec(name: str) -> dict[str, Any]:
    """The spec of an environment that the user names, as `Env-v0` or `module:Env-v0`."""
    registered = named_by_user(name)
    try:
        return json.loads(registered.to_json()) | {"id": name}
    except (TypeError, ValueError):  # It holds callables, which the registry will supply again.
        spec = {"id": name, "max_episode_steps": registered.max_episode_steps}
        return spec | ({"entry_point": registered.entry_point} if isinstance(registered.entry_point, str) else {})


def preprocessed(spec: dict[str, Any], settings: Settings, training: bool = False) -> dict[str, Any]:
    """The spec with the wrappers that a run's settings ask for. Atari's rewards are clipped only in training."""
    if not (values := _preprocessing(settings)):
        return spec
    repeat, screen = values
    wrappers: dict[str, dict[str, Any]] = {"RepeatAction": {"num_repeats": repeat}}
    if screen:
        if not str(spec.get("entry_point")).startswith("ale_py"):
            raise NoEnvironment(f"{spec['id']} is no Atari game. Set atari_screen=null, or name one, as ALE/Pong-v5.")
        if not importlib.util.find_spec("cv2"):
            raise NoEnvironment("Atari preprocessing needs OpenCV: install the extra offline-rl[atari].")
        plain = {"frameskip": 1, "repeat_action_probability": 0}
        spec = spec | {"kwargs": spec["kwargs"] | plain, "max_episode_steps": ATARI_FRAMES}
        wrappers = {"AtariPreprocessing": {"frame_skip": repeat, "screen_size": screen, "grayscale_newaxis": True}}
        wrappers |= {"ClipReward": {"min_reward": -1, "max_reward": 1}} if training else {}
    elif not hasattr(gym.wrappers, "RepeatAction"):
        raise NoEnvironment(f"Gymnasium {gym.__version__} cannot repeat actions. Upgrade it, or set action_repeat=1.")
    added = [{"name": one, "entry_point": f"gymnasium.wrappers:{one}", "kwargs": wrappers[one]} for one in wrappers]
    earlier = spec.get("additional_wrappers")
    if earlier is None and gym.spec(str(spec["id"]).rpartition(":")[2]).additional_wrappers:
        raise NoEnvironment(f"The wrappers of {spec['id']} cannot be recorded. Repeat actions in one of its own.")
    return spec | {"additional_wrappers": [*(earlier or ()), *added]}


def _preprocessing(settings: Settings) -> tuple[int, int | None] | None:
    """A user's own algorithm may have a setting of one of these names, but hardly of both."""
    values: Any = tuple(getattr(settings, key, ...) for key in ("action_repeat", "atari_screen"))
    return None if ... in values or values == (1, None) else values


def description_of(built: gym.Env, /, **facts: Any) -> Description:
    """Of the data that an environment gives. Among the facts is its spec, as `environment`."""
    try:
        return described(built.observation_space, built.action_space, **facts)
    except BadData as fault:
        raise OfflineRLError(
            f"Cannot store what {facts['environment']['id']} gives: {fault}. Register it with a wrapper that keeps "
            "only Box, Discrete, MultiDiscrete, MultiBinary and Text spaces, and name that as --env module:Env-v0."
        ) from None


def empty_dataset(settings: Settings) -> Manifest:
    """What a run that learns from scratch records in place of a dataset: the environment and its spaces."""
    registered = registered_spec(name := settings.source)
    spec, scoring = (preprocessed(registered, settings, training) for training in (True, False))
    specs = {"environment": spec, "eval_environment": None if scoring == spec else scoring}
    with build_environment(spec) as environment:
        description = description_of(environment, **specs)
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


def step_limit(dataset: Manifest) -> int | None:
    """The step at which a scored episode is cut off; None if there is no environment to score in."""
    with contextlib.suppress(ValueError):
        return _limit(dataset.scoring_environment) if dataset.scoring_environment else None
    return None


def simulator_versions(dataset: Manifest) -> dict[str, str]:
    """The installed packages that the dataset's environment depends on, by the names that pip gives them."""
    specs = filter(None, (dataset.environment, dataset.scoring_environment))
    return {name: version for spec in specs for name, version in versions_behind(spec).items()}


def environment_warnings(store: Store) -> list[str]:
    """How the scoring environment differs from the one that made the data. Empty if it cannot be built."""
    dataset = store.manifest
    try:
        environment = make_environment(dataset)
    except NoEnvironment:
        return []
    spec, found = dataset.scoring_environment or {}, []
    name = str(spec.get("id"))
    if dataset.names_another_maze:
        found.append(
            f"{dataset.dataset_id} names an evaluation maze whose walls differ from those that its data was recorded "
            "in. Policies are scored in the data's maze."
        )
    if changed := _changed_settings(dataset.environment or spec, spec):
        found.append(
            f"{dataset.dataset_id} asks for evaluation with another {' and '.join(changed)} than it was recorded with, "
            "so scores may not be comparable with the data's returns."
        )
    if adaptive := sorted(_ADAPTIVE_WRAPPERS.intersection(wrapper for wrapper, _ in _wrappers(spec))):
        found.append(
            f"{dataset.dataset_id} does not hold the running statistics of its {' and '.join(adaptive)}. They start "
            "afresh in each evaluation, so values there are not scaled as the data's are."
        )
    with environment, contextlib.suppress(OfflineRLError):  # Evaluation reports an environment that cannot step.
        if actions_out_of_bounds(environment, dataset):
            found.append(
                f"The action bounds of {dataset.dataset_id} reach beyond those of {name}, which may clip or misread a "
                "policy's actions. Check that both use the same units."
            )
        found += filter(None, [changed_reward(environment, name, store)])
    return found


def _options(spec: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in (spec.get("kwargs") or {}).items() if key != "render_mode"}


def _wrappers(spec: dict[str, Any]) -> list[tuple[str, Any]]:
    """The name and arguments of each wrapper that changes something."""
    listed = [(str(one.get("entry_point")), one.get("kwargs")) for one in spec.get("additional_wrappers") or []]
    return [(entry.partition(":")[2], options) for entry, options in listed if not only_observes(entry)]


def _limit(spec: dict[str, Any]) -> int:
    limit = spec.get("max_episode_steps")
    if limit in (None, 0, -1, math.inf):
        return STEP_LIMIT_IF_NONE
    if not isinstance(limit, int | float) or not limit >= 1 or limit % 1:
        raise ValueError(f"its max_episode_steps is {limit!r}, which is no number of steps")
    return int(limit)  # PointMaze's specs say 1000000.0.


def _changed_settings(recording: dict[str, Any], scoring: dict[str, Any]) -> list[str]:
    """The maze is left out, because an evaluation's marks its own start and goal."""
    if recording.get("id") != scoring.get("id"):
        return ["environment"]
    with contextlib.suppress(AttributeError, TypeError):  # A malformed recording spec does not stop evaluation.
        recorded, scored = (_options(spec) | {"list of wrappers": _wrappers(spec)} for spec in (recording, scoring))
        return [key for key in sorted({*recorded, *scored} - {"maze_map"}) if recorded.get(key) != scored.get(key)]
    return []
