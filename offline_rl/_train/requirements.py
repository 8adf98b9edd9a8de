"""Whether settings and a dataset can be trained together, and what to warn of."""

from typing import TYPE_CHECKING, Any

from offline_rl._core.console import warn
from offline_rl._core.errors import OfflineRLError
from offline_rl._runs.run import Run
from offline_rl._runs.tensorboard_logger import require_tensorboard
from offline_rl._schema.manifest import Manifest
from offline_rl._schema.spaces import choices_of, describe, is_discrete, numeric
from offline_rl._settings.registry import BUILT_IN, entry_of, find_algorithm
from offline_rl._settings.schema import Settings
from offline_rl._sources.fetch import fetch, reopen
from offline_rl._store.integrity import check_for_training
from offline_rl._store.store import CHAIN_STOPS, Store

if TYPE_CHECKING:
    from offline_rl._core.batch import BatchSpec

AUTOMATIC_FRACTION = 0.1
FEWEST_TO_HOLD_OUT = 5
MOST_CHOICES = 2**16
MOST_GAPS = 0.1


def manifest_of(settings: Settings) -> Manifest:
    if not settings.source:
        raise OfflineRLError(f"{settings.algorithm} has nothing to learn from. Add --dataset ID, or --env ID.")
    if not settings.from_scratch:
        return fetch(settings.source).manifest
    from offline_rl._envs.make import empty_dataset

    return empty_dataset(settings)


def origin_of(settings: Settings) -> tuple[Any, ...]:
    """Equal for settings that have the same `manifest_of`."""
    return settings.source, *(getattr(settings, key, None) for key in ("action_repeat", "atari_screen"))


def store_of(run: Run) -> Store | None:
    """The run's dataset, if it still has the content that the run began on. None for a run that starts without."""
    if not (wanted := run.record.dataset).episodes:
        return None
    store = reopen(wanted)
    if store.manifest.fingerprint != wanted.fingerprint:
        raise OfflineRLError(
            f"{run.path} was trained on {wanted.dataset_id} with fingerprint {wanted.fingerprint[:12]}, but its "
            f"content is now {store.manifest.fingerprint[:12]}. Put back the files that the run's run.json lists and "
            "fetch them with --force, or start a new run."
        )
    check_for_training(store)
    return store


def require_device(settings: Settings) -> None:
    if settings.device.startswith("cuda"):
        from offline_rl._train.device import choose_device

        choose_device(settings.device)


def require_trainable(settings: Settings, dataset: Manifest) -> None:
    from offline_rl._replay.units import Scalers
    from offline_rl._train.building import form_for

    name, actions = dataset.dataset_id, dataset.actions
    elsewhere = "Choose another dataset; `offline_rl.load` serves this one to your own code."
    if any(field.kind in ("text", "image") for field in actions) or sum(f.flat_size for f in actions) > MOST_CHOICES:
        raise OfflineRLError(
            f"{name} has actions {describe(actions)}, and training needs numbers and choices, up to "
            f"{MOST_CHOICES:,} in all. {elsewhere}"
        )
    if not numeric(dataset.observations):
        raise OfflineRLError(f"{name} observes only text, and training needs numbers or images. {elsewhere}")
    discrete = is_discrete(actions)
    kind, algorithm = "discrete" if discrete else "continuous", form_for(entry_of(settings).algorithm, discrete)
    if kind not in algorithm.actions:
        able = [other for other in BUILT_IN if kind in form_for(find_algorithm(other).algorithm, discrete).actions]
        raise OfflineRLError(
            f"{name} has {kind} actions, which {settings.algorithm} cannot learn. Use one of {', '.join(able)}."
        )
    if algorithm.uses_rewards and not dataset.has_rewards:
        raise OfflineRLError(
            f"{name} has no rewards, which {settings.algorithm} learns from. Train bc, or import it with --reward."
        )
    if getattr(settings, "best_fraction", 1) < 1 and not dataset.has_rewards:
        raise OfflineRLError(f"{name} has no rewards, so no episode is better than another. Set best_fraction=1.")
    if settings.random_shift and not any(field.kind == "image" for field in dataset.observations):
        raise OfflineRLError(f"random_shift moves images, and {name} has none. Set random_shift=0.")
    if getattr(settings, "sampler", "uniform") != "uniform" and not hasattr(algorithm, "td_target"):
        raise OfflineRLError(f"{settings.algorithm} is no CriticAlgorithm, so no sampler can serve it. Leave it out.")
    if getattr(settings, "bounded_targets", False) and not hasattr(algorithm, "td_target"):
        raise OfflineRLError(
            f"{settings.algorithm} is no CriticAlgorithm, so bounded_targets cannot act. Leave it out."
        )
    if settings.from_scratch:
        _require_no_data_needed(settings, dataset)
    if settings.tensorboard:
        require_tensorboard()
    held_out_episodes(settings, dataset)
    algorithm.check(settings, Scalers.unfitted(dataset, settings.frame_stack).spaces)


def _require_no_data_needed(settings: Settings, dataset: Manifest) -> None:
    if settings.normalize_observations or getattr(settings, "reward_scale", 1) == "auto":
        raise OfflineRLError(
            f"{settings.algorithm} starts with no data to take statistics from. Set normalize_observations=false, "
            "and a number for reward_scale."
        )
    if any(None in (*field.low, *field.high) for field in dataset.actions if not choices_of(field)):
        raise OfflineRLError(f"{settings.source} has actions without bounds. Give its action space finite ones.")


def held_out_episodes(settings: Settings, dataset: Manifest) -> int:
    fraction: Any = getattr(settings, "validation_fraction", 0)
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
    if texts := [field.label("observation") for field in dataset.observations if field.kind == "text"]:
        warn(f"{dataset.dataset_id}: the policy does not see the text in {', '.join(texts)}.")


def warn_of_gaps(settings: Settings, needs: "BatchSpec", store: Store) -> None:
    """A log whose next observations are measured apart from its observations may have no two rows that join."""
    looks_further = settings.frame_stack > 1 or needs.reads_ahead or getattr(settings, "n_step", 1) > 1
    gaps = store.columns[CHAIN_STOPS].shape[0] - store.manifest.episodes
    if looks_further and gaps > MOST_GAPS * store.manifest.transitions:
        warn(
            f"{store.manifest.dataset_id}: {gaps:,} of {store.manifest.transitions:,} steps do not start where the one "
            "before ended. Frame stacks, windows, goals, n-step returns, next actions and returns-to-go all stop "
            "there. If the rows are consecutive, import them with `--next-observation none`."
        )
