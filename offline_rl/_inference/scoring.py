"""Scoring a run's saved policy, in its dataset's environment or in another."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from offline_rl._core.console import warn
from offline_rl._core.errors import OfflineRLError, first_line
from offline_rl._runs.run import Run
from offline_rl._schema.manifest import Manifest

DEFAULT_EPISODES = 10
MOST_EPISODES = 100_000


@dataclasses.dataclass(frozen=True)
class Protocol:
    episodes: int
    seed: int
    dataset: Manifest
    """The run's, with the environment to score in."""
    elsewhere: dict[str, Any] | None = None
    """The ID and the arguments of an environment that the user chose."""
    acting: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """Changes to the settings that only acting reads."""


def protocol_of(
    run: Run, episodes: int | None, seed: int | None, env: str | None = None, arguments: Sequence[str] = ()
) -> Protocol:
    """By default the run's own evaluation episodes, which reproduces its logged score."""
    if (episodes or 0) > MOST_EPISODES:
        raise OfflineRLError(f"{episodes:,} episodes are over the limit of {MOST_EPISODES:,}. Ask for fewer.")
    count, dataset = episodes or run.settings.eval_episodes or DEFAULT_EPISODES, run.record.dataset
    protocol = Protocol(count, run.settings.eval_seed if seed is None else seed, dataset)
    if not (env or arguments):
        return protocol
    from offline_rl._envs.make import preprocessed, registered_spec

    if dataset.coding:
        raise OfflineRLError(
            f"The import of {dataset.dataset_id} recoded its values, so its policy does not speak an environment's "
            "units. Import the log with --env, or call `offline_rl.load_policy` in a loop of your own."
        )
    spec = preprocessed(registered_spec(env), run.settings) if env else dataset.scoring_environment or {}
    options = _environment_arguments(arguments)
    keywords = {key: value for key, value in options.items() if key != "max_episode_steps"}
    spec = spec | {"kwargs": (spec.get("kwargs") or {}) | keywords}
    spec |= {key: value for key, value in options.items() if key == "max_episode_steps"}
    other = dataset.model_copy(update={"environment": spec, "eval_environment": None})
    return dataclasses.replace(protocol, dataset=other, elsewhere={"id": spec.get("id"), "arguments": options})


def _environment_arguments(words: Sequence[str]) -> dict[str, Any]:
    """A value is JSON where it reads as such, in any letter case for true, false and null, and text otherwise."""
    options: dict[str, Any] = {}
    for word in words:
        key, equals, text = word.partition("=")
        if not (key and equals) or key in options:
            fault = f"{key} is given twice" if equals and key else f"{word!r} is not an argument"
            raise OfflineRLError(f"{fault}. Write each once, as in --env-arg g=5.")
        words_of_json = {"true": "true", "false": "false", "null": "null", "none": "null"}
        try:
            options[key] = json.loads(words_of_json.get(text.lower(), text))
        except (ValueError, RecursionError) as error:
            if text.startswith(("[", "{")):
                raise OfflineRLError(
                    f"The value of {key} is not valid JSON ({first_line(error)}). Correct it."
                ) from None
            options[key] = text
    return options


def score(run: Run, path: Path, protocol: Protocol) -> dict[str, Any]:
    from offline_rl._envs.evaluation import Evaluator
    from offline_rl._envs.make import NoEnvironment
    from offline_rl._train.building import saved_policy
    from offline_rl._train.device import choose_device, choose_threads, tuned

    attempts = run.attempts.read()
    try:
        evaluator = Evaluator(protocol.dataset, protocol.episodes, protocol.seed)
    except NoEnvironment as error:
        where = "there" if protocol.elsewhere else "without its environment"
        raise OfflineRLError(f"Cannot score {run.path} {where}. {error} --offline needs none.") from None
    if not protocol.elsewhere:
        _warn_of_environment(run, attempts[-1].get("simulators", {}) if attempts else {})
    with evaluator, tuned(choose_device("cpu"), choose_threads(attempts[-1]["threads"] if attempts else 1)):
        policy, step = saved_policy(run, path, acting=protocol.acting)
        evaluation = evaluator.run(policy)
    # The data's return and the reference returns say nothing of another environment.
    data, reference = (None, None) if protocol.elsewhere else (run.data_return, run.record.dataset.reference)
    mean = float(evaluation.returns.mean())
    return {
        "run": str(run.path),
        "policy": path.stem if path.stem in ("last", "best") else "kept",
        "step": step,
        "episodes": protocol.episodes,
        "seed": protocol.seed,
        "other_environment": protocol.elsewhere,
        "changed_settings": dict(protocol.acting),
        "mean_return": mean,
        "std_return": float(evaluation.returns.std()),
        "returns": evaluation.returns.tolist(),
        "success_rate": evaluation.success_rate,
        "discounted_return": evaluation.discounted_return(run.settings.discount),
        "mean_length": evaluation.mean_length,
        "dataset_mean_return": data and data.mean,
        "dataset_return_horizon": data and data.horizon,
        "normalized_score": reference.score(mean) if reference else None,
        "reference": reference.model_dump() if reference else None,
    }


def _warn_of_environment(run: Run, trained_with: dict[str, str]) -> None:
    from offline_rl._envs.make import environment_warnings, simulator_versions
    from offline_rl._store.store import Store, store_path

    dataset = run.record.dataset
    for name, version in simulator_versions(dataset).items():
        if trained_with.get(name, version) != version:
            warn(
                f"{run.path} was evaluated with {name} {trained_with[name]}, and this is {version}. Scores may differ."
            )
    if dataset.episodes and (path := store_path(dataset.dataset_id)).exists():
        try:
            store = Store.open(path)
        except OfflineRLError:
            return  # Scoring does not need the store.
        for text in environment_warnings(store) if store.manifest.fingerprint == dataset.fingerprint else ():
            warn(text)
