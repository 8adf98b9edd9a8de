"""Rebuilding a dataset's environment without running anything that the dataset names."""

import contextlib
import dataclasses
import importlib.util
import json
import math
import re
import warnings
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

from offline_rl._core.errors import OfflineRLError, first_line
from offline_rl._core.lists import abbreviated
from offline_rl._envs.packages import NoEnvironment, named_by_dataset, named_by_user, package_of, quieten_mujoco
from offline_rl._envs.wrappers import ExplainedFailures, NoOpStarts, OGBenchTasks, with_wrappers
from offline_rl._schema.manifest import Description, Manifest, Spread
from offline_rl._schema.spaces import SpaceField, choices_of, numeric, without_ones
from offline_rl._schema.specs import Spec, arguments_of, is_atari, is_raw_atari
from offline_rl._settings.schema import DatasetOrEnvSettings, Settings
from offline_rl._store.minari_spaces import described, field_of, leaves
from offline_rl._store.source import BadData
from offline_rl._store.store import fingerprint

STEP_LIMIT_IF_NONE = 10_000
ATARI_FRAMES = 108_000  # The usual half hour of play.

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
        scores_data = dataset.episodes and not recording
        normalisers = re.findall(r"Normalize(?:Observation|Reward)\b", str(spec.get("additional_wrappers")))
        if scores_data and normalisers:
            raise NoEnvironment(
                f"{dataset.dataset_id} does not hold the running statistics of its {normalisers[0]}, so a score would "
                "be wrong. Pass your own environment, with those statistics, to offline_rl.evaluate or train."
            )
        environment = build_environment(spec, render_mode)
        if scores_data and is_raw_atari(spec):
            environment.env = NoOpStarts(environment.env)
    else:
        raise NoEnvironment(f"{dataset.dataset_id} names no environment.")
    with contextlib.ExitStack() as on_failure:
        on_failure.enter_context(environment)
        _require_same_spaces(environment, dataset)
        on_failure.pop_all()
    return environment


def user_environment(given: UserEnvironment) -> ExplainedFailures:
    quieten_mujoco()
    environment = given() if callable(given) else given
    if not isinstance(environment, gym.Env):
        raise OfflineRLError(
            f"The environment is a {type(environment).__name__}. Pass one gymnasium.Env, or a function that builds one."
        )
    name = environment.unwrapped.spec.id if environment.unwrapped.spec else type(environment.unwrapped).__name__
    return ExplainedFailures(environment, name, borrowed=environment is given)


def build_environment(spec: Spec, render_mode: str | None = None) -> ExplainedFailures:
    name = str(spec.get("id"))
    try:
        arguments = {key: value for key, value in (spec.get("kwargs") or {}).items() if key != "render_mode"}
        if render_mode:
            arguments["render_mode"] = render_mode
        with warnings.catch_warnings(action="ignore"):  # Gymnasium warns of old versions, which datasets need.
            registered = named_by_dataset(name, str(spec.get("entry_point") or ""))
            quieten_mujoco(registered.entry_point)
            bare = dataclasses.replace(registered, additional_wrappers=())
            environment = gym.make(bare, max_episode_steps=_limit(spec), disable_env_checker=True, **arguments)
            environment = with_wrappers(environment, spec, registered.additional_wrappers)
    except NoEnvironment:
        raise
    except Exception as error:
        raise NoEnvironment(f"{name} cannot be built here: {first_line(error)}.") from None
    if package_of(str(registered.entry_point)) == "ogbench":
        environment = OGBenchTasks(environment)
    return ExplainedFailures(environment, name)


def why_no_environment(dataset: Manifest) -> str | None:
    try:
        make_environment(dataset).close()
    except NoEnvironment as error:
        return str(error)
    return None


def step_limit(dataset: Manifest) -> int | None:
    """The step at which a scored episode is cut off; None if there is no environment to score in."""
    try:
        return _limit(dataset.scoring_environment) if dataset.scoring_environment else None
    except ValueError:
        return None


def _limit(spec: Spec) -> int:
    limit = spec.get("max_episode_steps")
    if limit in (None, 0, -1, math.inf):
        frameskip: Any = arguments_of(spec).get("frameskip")
        return ATARI_FRAMES // frameskip if is_atari(spec) and frameskip in range(1, 100) else STEP_LIMIT_IF_NONE
    if not isinstance(limit, int | float) or not limit >= 1 or limit % 1:
        raise ValueError(f"its max_episode_steps is {limit!r}, which is no number of steps")
    return int(limit)  # PointMaze's specs say 1000000.0.


def registered_spec(name: str) -> Spec:
    """The spec of an environment that the user names, as `Env-v0` or `module:Env-v0`."""
    registered = named_by_user(name)
    try:
        return json.loads(registered.to_json()) | {"id": name}
    except (TypeError, ValueError):  # It holds callables, which the registry will supply again.
        spec = {"id": name, "max_episode_steps": registered.max_episode_steps}
        return spec | ({"entry_point": registered.entry_point} if isinstance(registered.entry_point, str) else {})


def preprocessed(spec: Spec, settings: Settings, training: bool = False) -> Spec:
    """The spec with the wrappers that a run's settings ask for. Atari's rewards are never clipped in evaluation."""
    if not isinstance(settings, DatasetOrEnvSettings) or (settings.action_repeat == 1 and not settings.atari_screen):
        return spec
    wrappers: dict[str, dict[str, Any]] = {}
    if settings.atari_screen:
        if not is_atari(spec):
            raise NoEnvironment(f"{spec['id']} is no Atari game. Set atari_screen=null, or name one, as ALE/Pong-v5.")
        if not importlib.util.find_spec("cv2"):
            raise NoEnvironment("Atari preprocessing needs OpenCV: install the extra offline-rl[atari].")
        every_frame = spec["kwargs"] | {"frameskip": 1, "repeat_action_probability": 0}
        spec = spec | {"kwargs": every_frame, "max_episode_steps": ATARI_FRAMES}
        frames = {"frame_skip": settings.action_repeat, "screen_size": settings.atari_screen}
        colour = {"grayscale_obs": False} if settings.atari_colour else {"grayscale_newaxis": True}
        wrappers["AtariPreprocessing"] = frames | colour
        if training and settings.atari_clip_rewards:
            wrappers["ClipReward"] = {"min_reward": -1, "max_reward": 1}
    elif hasattr(gym.wrappers, "RepeatAction"):
        wrappers["RepeatAction"] = {"num_repeats": settings.action_repeat}
    else:
        raise NoEnvironment(f"Gymnasium {gym.__version__} cannot repeat actions. Upgrade it, or set action_repeat=1.")
    earlier = spec.get("additional_wrappers")
    if earlier is None and gym.spec(str(spec["id"]).rpartition(":")[2]).additional_wrappers:
        raise NoEnvironment(f"The wrappers of {spec['id']} cannot be recorded. Repeat actions in one of its own.")
    added = [{"name": name, "entry_point": f"gymnasium.wrappers:{name}", "kwargs": wrappers[name]} for name in wrappers]
    return spec | {"additional_wrappers": [*(earlier or ()), *added]}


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
    registered = registered_spec(settings.source)
    training = preprocessed(registered, settings, training=True)
    scoring = preprocessed(registered, settings)
    with build_environment(training) as built:
        facts = {"environment": training, "eval_environment": None if scoring == training else scoring}
        description = description_of(built, **facts)
    return Manifest(
        **description.model_dump(),
        episodes=0,
        steps=0,
        transitions=0,
        reward_sum=0,
        dataset_id=settings.source,
        fingerprint=fingerprint(description, {}),
        returns=Spread(mean=0, std=0, min=0, max=0),
    )


def _require_same_spaces(environment: ExplainedFailures, dataset: Manifest) -> None:
    """The environment's observations and actions must mean what the data's do."""
    for root, space, fields in (
        ("observations", environment.observation_space, dataset.observations),
        ("actions", environment.action_space, dataset.actions),
    ):
        parts = dict(leaves(space))
        for field in numeric(fields):
            if field.path not in parts:
                fault = f"no {field.label(root)} as one array, but the data has {field.shape}"
                raise NoEnvironment(f"{environment.name} has {fault}.")
            mismatch = _mismatch(field, parts[field.path], is_action=root == "actions")
            if mismatch:
                raise NoEnvironment(f"{environment.name} has {field.label(root)} {mismatch}.")


def _mismatch(field: SpaceField, space: gym.Space, is_action: bool) -> str | None:
    # A log's columns are a flat vector, which stands for any shape of that size.
    shapes = [] if space.shape is None else [without_ones(space.shape), without_ones([math.prod(space.shape)])]
    if without_ones(field.shape) not in shapes:
        return f"of shape {space.shape}, but the data has {field.shape}"
    if field.kind == "image":
        is_whole = np.dtype(space.dtype).kind in "uib"
        return None if is_whole else "of real numbers, but the data has images of whole numbers"
    simulated = choices_of(field_of(space))
    if simulated == choices_of(field) or (field.kind == "box" and not is_action):
        return None
    return f"with {_worded(simulated)}, but the data has {_worded(choices_of(field))}"


def _worded(choices: list[range]) -> str:
    ranges = abbreviated((f"{values.start} to {values.stop - 1}" for values in choices), 8)
    return f"the choices {ranges}" if choices else "real numbers"
