"""Scoring a run's saved policy, in its dataset's environment or in another."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gymnasium as gym
from minari.serialization import deserialize_space

from offline_rl._core.console import warn
from offline_rl._core.errors import OfflineRLError
from offline_rl._envs.differences import environment_warnings
from offline_rl._envs.evaluator import Evaluator
from offline_rl._envs.make import NoEnvironment, UserEnvironment, preprocessed, registered_spec, user_environment
from offline_rl._envs.packages import simulator_versions
from offline_rl._inference.logged_values import ValueReader, logged_action
from offline_rl._policy.policy import PolicyModule, arrays_of, as_action
from offline_rl._runs.evaluations import StoredScore
from offline_rl._runs.run import Run
from offline_rl._schema.manifest import Manifest, Reference
from offline_rl._settings.schema import as_text
from offline_rl._store.store import Store, store_path
from offline_rl._train.device import choose_device, choose_threads, configure_torch

DEFAULT_EPISODES = 10


@dataclasses.dataclass(frozen=True)
class Score:
    """What one saved policy earned in an environment."""

    run: Path
    policy: str
    """`last`, `best` or `kept`."""
    step: int
    mean_return: float
    std_return: float
    episodes: int
    seed: int
    """Episode i was reset with `seed + i`."""
    returns: tuple[float, ...] = dataclasses.field(repr=False)
    success_rate: float | None
    """None if the environment's infos have neither `success` nor `is_success`."""
    discounted_return: float
    mean_length: float
    dataset_mean_return: float | None
    """The logged episodes' return, over their first `dataset_return_horizon` steps if that is given."""
    dataset_return_horizon: int | None = dataclasses.field(repr=False)
    normalized_score: float | None
    reference: Reference | None = dataclasses.field(repr=False)
    other_environment: dict[str, Any] | None
    """The `id` and `arguments` of an environment that took the place of the dataset's."""
    changed_settings: dict[str, Any] = dataclasses.field(default_factory=dict)
    video: Path | None = None


def as_stored(score: Score) -> StoredScore:
    other = score.other_environment or {"id": None, "arguments": {}}
    return StoredScore(
        policy=score.policy,
        step=score.step,
        seed=score.seed,
        settings={key: as_text(value) for key, value in score.changed_settings.items()},
        environment=other["id"],
        arguments={key: as_text(value) for key, value in other["arguments"].items()},
        returns=score.returns,
    )


def evaluator_for(
    run: Run, episodes: int | None, seed: int | None, env: str | UserEnvironment | None, arguments: Mapping[str, Any]
) -> tuple[Evaluator, dict[str, Any] | None]:
    """An evaluator, by default of the run's own episodes; and which environment it has, if not the dataset's."""
    dataset = run.record.dataset
    episodes = episodes or run.settings.eval_episodes or DEFAULT_EPISODES
    seed = run.settings.eval_seed if seed is None else seed
    if env is None and not arguments:
        return Evaluator(dataset, episodes, seed), None
    is_recoded = dataset.coding and not dataset.environment
    if not (env is None or isinstance(env, str)):
        if arguments:
            raise OfflineRLError("env_args are for an environment's ID. Build your own environment with them instead.")
        with user_environment(env) as environment:
            other = {"id": environment.name, "arguments": {}}
        if is_recoded:
            return Evaluator(dataset, episodes, seed, _InStoredValues.around(env, dataset)), other
        return Evaluator(dataset, episodes, seed, env), other
    if is_recoded:
        raise OfflineRLError(
            f"The import of {dataset.dataset_id} recoded its values, so its policy does not speak an environment's "
            "units. Import the log with --env, or give `offline_rl.evaluate` an environment that uses the log's values."
        )
    spec = dict(dataset.scoring_environment or {}) if env is None else preprocessed(registered_spec(env), run.settings)
    keywords = dict(arguments)
    if "max_episode_steps" in keywords:
        spec = spec | {"max_episode_steps": keywords.pop("max_episode_steps")}
    spec = spec | {"kwargs": (spec.get("kwargs") or {}) | keywords}
    dataset = dataset.model_copy(update={"environment": spec, "eval_environment": None})
    return Evaluator(dataset, episodes, seed), {"id": spec.get("id"), "arguments": dict(arguments)}


class _InStoredValues(gym.Wrapper):
    """Makes an environment that uses a log's own values, such as its words, look like the imported store."""

    def __init__(self, environment: gym.Env, dataset: Manifest) -> None:
        super().__init__(environment)
        self.dataset = dataset
        self.reader = ValueReader(dataset, "observation")
        self.observation_space = deserialize_space(dataset.observation_space)
        self.action_space = deserialize_space(dataset.action_space)

    @classmethod
    def around(cls, given: UserEnvironment, dataset: Manifest) -> UserEnvironment:
        return (lambda: cls(given(), dataset)) if callable(given) else cls(given, dataset)

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(**options)
        self.reader.reset()
        return as_action(self.reader.read(observation), self.reader.fields), info

    def step(self, action: Any) -> Any:
        rows = [array[None] for array in arrays_of(action, self.dataset.actions)]
        observation, *outcome = self.env.step(logged_action(self.dataset, rows, is_single=True))
        return as_action(self.reader.read(observation), self.reader.fields), *outcome


def score_policy(
    run: Run, path: Path, policy: PolicyModule, step: int, evaluator: Evaluator, other: dict[str, Any] | None = None
) -> Score:
    """`policy` was loaded from `path`, and `other` is what `evaluator_for` gave."""
    attempts = run.attempts.read()
    attempt = attempts[-1] if attempts else {}
    try:
        with configure_torch(choose_device("cpu"), choose_threads(attempt.get("threads", 1))):
            evaluation = evaluator.run(policy)
    except NoEnvironment as error:
        where = "there" if other else "without its environment"
        fix = "--offline needs none; in Python, that is `offline_rl.estimate`."
        raise NoEnvironment(f"Cannot score {run.path} {where}. {error} {fix}") from None
    if not other:
        _warn_of_environment(run, attempt.get("simulators", {}))
    # The data's return and the reference returns say nothing of another environment.
    data_return = None if other else run.data_return
    reference = None if other else run.record.dataset.reference
    mean = float(evaluation.returns.mean())
    return Score(
        run=run.path,
        policy=path.stem if path.stem in ("last", "best") else "kept",
        step=step,
        mean_return=mean,
        std_return=float(evaluation.returns.std()),
        episodes=evaluator.episodes,
        seed=evaluator.seed,
        returns=tuple(evaluation.returns.tolist()),
        success_rate=evaluation.success_rate,
        discounted_return=evaluation.discounted_return(run.settings.discount),
        mean_length=evaluation.mean_length,
        dataset_mean_return=data_return.mean if data_return else None,
        dataset_return_horizon=data_return.horizon if data_return else None,
        normalized_score=reference.score(mean) if reference else None,
        reference=reference,
        other_environment=other,
    )


def _warn_of_environment(run: Run, versions_in_training: dict[str, str]) -> None:
    dataset = run.record.dataset
    for name, version in simulator_versions(dataset).items():
        earlier = versions_in_training.get(name, version)
        if earlier != version:
            warn(f"{run.path} was evaluated with {name} {earlier}, and this is {version}. Scores may differ.")
    if not (dataset.episodes and store_path(dataset.dataset_id).exists()):
        return
    try:
        store = Store.open(store_path(dataset.dataset_id))
    except OfflineRLError:
        return  # Scoring does not need the store.
    if store.manifest.fingerprint == dataset.fingerprint:
        for text in environment_warnings(store):
            warn(text)
