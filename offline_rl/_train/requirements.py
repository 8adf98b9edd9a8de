"""Whether settings and a dataset can be trained together, and what to warn of. Torch is imported only on demand."""

import importlib.util
from typing import Any

from offline_rl._core.console import warn
from offline_rl._core.errors import OfflineRLError
from offline_rl._envs.make import empty_dataset, make_environment, registered_spec, why_no_environment
from offline_rl._runs.run import Run
from offline_rl._schema.manifest import Manifest
from offline_rl._schema.spaces import choices_of, describe, is_discrete, numeric
from offline_rl._settings.limits import amounts_of, measure_limits_of
from offline_rl._settings.registry import BUILT_IN, entry_of, find_algorithm
from offline_rl._settings.schema import CriticSettings, DatasetOrEnvSettings, OfflineSettings, Settings
from offline_rl._sources.fetch import fetch, reopen
from offline_rl._store.integrity import check_for_training
from offline_rl._store.store import Store
from offline_rl._train.lent_environment import is_lent

AUTOMATIC_FRACTION = 0.1
FEWEST_TO_HOLD_OUT = 5
MOST_CHOICES = 2**16


def manifest_of(settings: Settings) -> Manifest:
    """What a run records of its data and its environment. It fetches the dataset."""
    if not settings.source:
        raise OfflineRLError(f"{settings.algorithm} has nothing to learn from. Add --dataset ID, or --env ID.")
    if settings.from_scratch:
        return empty_dataset(settings)
    dataset = fetch(settings.source).manifest
    name = settings.group(OfflineSettings).eval_env
    if name:
        # Reference scores belong to the dataset's own environment.
        dataset = dataset.model_copy(update={"eval_environment": registered_spec(name), "reference": None})
        make_environment(dataset).close()
    return dataset


def origin_of(settings: Settings) -> tuple[Any, ...]:
    """Equal for settings that have the same `manifest_of`."""
    sources = settings.group(DatasetOrEnvSettings)
    atari = sources.atari_screen, sources.atari_colour, sources.atari_clip_rewards
    return settings.source, sources.eval_env, sources.action_repeat, atari


def store_of(run: Run) -> Store | None:
    """The run's dataset, if it still has the content that the run began on. None for a run that starts without."""
    wanted = run.record.dataset
    if not wanted.episodes:
        return None
    store = reopen(wanted)
    if store.manifest.fingerprint != wanted.fingerprint:
        raise OfflineRLError(
            f"{run.path} was trained on {wanted.dataset_id} with fingerprint {wanted.fingerprint[:12]}, but its "
            f"content is now {store.manifest.fingerprint[:12]}. Put back the files that the run's run.json lists and "
            "fetch them with --force, or start a new run."
        )
    for limit in measure_limits_of(run.settings, wanted):
        if store.manifest.measures.get(limit.name) != wanted.measures[limit.name]:
            raise OfflineRLError(
                f"{run.path} limits `{limit.name}: {wanted.measures[limit.name]}`, which {wanted.dataset_id} no longer "
                "has. Import it with that --measure again, or start a new run."
            )
    check_for_training(store)
    return store


def require_device(settings: Settings) -> None:
    if settings.device.startswith("cuda"):
        from offline_rl._train.device import choose_device

        choose_device(settings.device)


def require_tensorboard(settings: Settings) -> None:
    if settings.tensorboard and not importlib.util.find_spec("tensorboard"):
        raise OfflineRLError(
            "tensorboard=true needs TensorBoard, which is not installed. Run `pip install tensorboard`, "
            "or set tensorboard=false."
        )


def require_trainable(settings: Settings, dataset: Manifest, online: bool = False) -> None:
    """`online` is for fine-tuning, which its settings do not show."""
    from offline_rl._policy.scalers import Scalers
    from offline_rl.algorithms.base import CriticAlgorithm, form_for, overrides_relabelling

    _require_usable_spaces(dataset)
    name = dataset.dataset_id
    discrete = is_discrete(dataset.actions)
    kind = "discrete" if discrete else "continuous"
    algorithm = form_for(entry_of(settings).algorithm, discrete)
    if kind not in algorithm.actions:
        able = [other for other in BUILT_IN if kind in form_for(find_algorithm(other).algorithm, discrete).actions]
        raise OfflineRLError(
            f"{name} has {kind} actions, which {settings.algorithm} cannot learn. Use one of {', '.join(able)}."
        )
    if overrides_relabelling(algorithm) and (online or settings.learns_online):
        raise OfflineRLError(
            f"{settings.algorithm} relabels its dataset, and new experience would lack those labels. Train it offline."
        )
    if algorithm.uses_rewards and not dataset.has_rewards:
        raise OfflineRLError(
            f"{name} has no rewards, which {settings.algorithm} learns from. Train bc, or import it with --reward."
        )
    if settings.group(OfflineSettings).best_fraction < 1 and not dataset.has_rewards:
        raise OfflineRLError(f"{name} has no rewards, so no episode is better than another. Set best_fraction=1.")
    if settings.random_shift and not any(field.kind == "image" for field in dataset.observations):
        raise OfflineRLError(f"random_shift moves images, and {name} has none. Set random_shift=0.")
    for key in ("sampler", "bounded_targets"):
        if key in _changed_backups(settings) and not issubclass(algorithm, CriticAlgorithm):
            raise OfflineRLError(f"{settings.algorithm} is no CriticAlgorithm, so {key} cannot act. Leave it out.")
    if settings.from_scratch:
        _require_no_data_needed(settings, dataset)
    elif settings.learns_online:
        _require_environment(settings, dataset)
    require_tensorboard(settings)
    held_out_episodes(settings, dataset)
    scalers = Scalers.unfitted(dataset, settings.frame_stack).with_past(dataset, settings)
    _require_sound_limits(settings, dataset, has_past=bool(scalers.past))
    algorithm.check(settings, scalers.spaces)
    _require_logged_rewards(settings, dataset)


def _require_sound_limits(settings: Settings, dataset: Manifest, has_past: bool) -> None:
    for key in ("max_action_change", "max_action_distance"):
        amounts_of(settings, key, dataset)
    measure_limits_of(settings, dataset)
    cause = "prev()" if dataset.lags else "max_action_change"
    if has_past and settings.frame_stack > 1:
        raise OfflineRLError(f"{cause} and frame_stack cannot both give the past. Use prev() for all of it.")
    if has_past and entry_of(settings).family in ("gcbc", "gciql"):
        raise OfflineRLError(f"A goal is one observation, and has no past. Import {dataset.dataset_id} without prev().")


def _require_usable_spaces(dataset: Manifest) -> None:
    elsewhere = "Choose another dataset; `offline_rl.load` serves this one to your own code."
    actions = dataset.actions
    if any(field.kind in ("text", "image") for field in actions) or sum(f.flat_size for f in actions) > MOST_CHOICES:
        raise OfflineRLError(
            f"{dataset.dataset_id} has actions {describe(actions)}, and training needs numbers and choices, up to "
            f"{MOST_CHOICES:,} in all. {elsewhere}"
        )
    if not numeric(dataset.observations):
        raise OfflineRLError(
            f"{dataset.dataset_id} observes only text, and training needs numbers or images. {elsewhere}"
        )


def _changed_backups(settings: Settings) -> list[str]:
    plain = {"sampler": "uniform", "bounded_targets": False, "n_step": 1}
    return [key for key, value in settings.group(CriticSettings) if value != plain.get(key, value)]


def _require_logged_rewards(settings: Settings, dataset: Manifest) -> None:
    from offline_rl._auto.batch_use import batch_use

    rewards = batch_use(settings, dataset)
    keys = [key for key in _changed_backups(settings) if key != "sampler" or rewards.replaced_before_td_target]
    values = dict(settings)
    if values.get("trust_region") and rewards.skips_trust_region:
        raise OfflineRLError(
            f"{settings.algorithm} trains its actor in its own way, with no trust_region. Leave it out."
        )
    keys += ["return_weighting"] if values.get("trust_region") and values["return_weighting"] else []
    keys += ["return_to_go"] if rewards.keeps_logged_returns else []
    if rewards.replaced and keys:
        fix = "Replace that too." if keys[0] == "return_to_go" else "Leave it out."
        raise OfflineRLError(
            f"{settings.algorithm} replaces the batch's rewards, but {keys[0]} works from the logged ones. {fix} "
            "Or give the new rewards in `relabel_episode`."
        )


def _require_environment(settings: Settings, dataset: Manifest) -> None:
    reason = "An observation with prev() cannot be explored." if dataset.lags else why_no_environment(dataset)
    if reason:
        raise OfflineRLError(f"{settings.algorithm} learns in the dataset's environment. {reason} Train cql or iql.")


def _require_no_data_needed(settings: Settings, dataset: Manifest) -> None:
    if settings.normalize_observations or settings.group(CriticSettings).reward_scale == "auto":
        raise OfflineRLError(
            f"{settings.algorithm} starts with no data to take statistics from. Set normalize_observations=false, "
            "and a number for reward_scale."
        )
    if settings.group(DatasetOrEnvSettings).environments > 1 and is_lent(dataset):
        raise OfflineRLError("An environment object plays one episode at a time. Set environments=1, or pass an ID.")
    if any(None in (*field.low, *field.high) for field in dataset.actions if not choices_of(field)):
        raise OfflineRLError(f"{settings.source} has actions without bounds. Give its action space finite ones.")


def held_out_episodes(settings: Settings, dataset: Manifest) -> int:
    fraction: Any = settings.group(OfflineSettings).validation_fraction
    if fraction == "auto":
        wanted = not dataset.names_environment and dataset.episodes >= FEWEST_TO_HOLD_OUT
        fraction = AUTOMATIC_FRACTION if wanted else 0
    if fraction and dataset.episodes < 2:
        raise OfflineRLError(
            f"{dataset.dataset_id} is one episode, so none can be held out. Set validation_fraction=0, or import it "
            "with a column that marks episodes."
        )
    return min(max(round(fraction * dataset.episodes), 1), dataset.episodes - 1) if fraction else 0


def warn_of_faults(dataset: Manifest) -> None:
    for fault in dataset.faults + tuple(line for line in dataset.notes if "NaN" in line):
        warn(f"{dataset.dataset_id}: {fault}.")
    texts = [field.label("observation") for field in dataset.observations if field.kind == "text"]
    if texts:
        warn(f"{dataset.dataset_id}: the policy does not see the text in {', '.join(texts)}.")
