"""Whether settings and a dataset can be trained together, and what to warn of. No torch."""

from offline_rl._config.errors import OfflineRLError
from offline_rl._config.manifest import Manifest
from offline_rl._config.messages import warn
from offline_rl._config.settings import SETTINGS, CQLSettings, OfflineSettings, ScratchSettings, Settings
from offline_rl._config.spaces import describe, numeric
from offline_rl._data.fetch import fetch
from offline_rl._data.store import CHAIN_STOPS, Store

AUTOMATIC_FRACTION = 0.1
FEWEST_TO_HOLD_OUT = 5
MOST_CHOICES = 2**16
MOST_GAPS = 0.1
_CONTINUOUS_CQL = {
    "target_gap": None,
    "gap_floor": None,
    "soft_backup": False,
    "max_backup": False,
    "warm_start_steps": 0,
}


def manifest_of(settings: Settings) -> Manifest:
    if not isinstance(settings, ScratchSettings):
        return fetch(settings.source).manifest
    from offline_rl._data.environment import empty_dataset

    return empty_dataset(settings.env)


def require_trainable(settings: Settings, dataset: Manifest) -> None:
    name, (action, *others) = dataset.dataset_id, dataset.actions
    elsewhere = "Choose another dataset; `offline_rl.load` serves this one to your own code."
    if others or action.path or action.kind not in ("box", "discrete") or action.flat_size > MOST_CHOICES:
        raise OfflineRLError(
            f"{name} has actions {describe(dataset.actions)}, and training needs one Box or one Discrete, of up to "
            f"{MOST_CHOICES:,} values. {elsewhere}"
        )
    if not numeric(dataset.observations):
        raise OfflineRLError(f"{name} observes only text, and training needs numbers or images. {elsewhere}")
    if (kind := "discrete" if action.kind == "discrete" else "continuous") not in settings.ACTIONS:
        able = ", ".join(other for other, model in SETTINGS.items() if kind in model.ACTIONS)
        raise OfflineRLError(f"{name} has {kind} actions, which {settings.algorithm} cannot learn. Use one of {able}.")
    for key, unused in _CONTINUOUS_CQL.items() if kind == "discrete" and isinstance(settings, CQLSettings) else ():
        if getattr(settings, key) != unused:
            raise OfflineRLError(f"{name} has discrete actions, and {key} is for continuous ones. Leave it out.")
    if settings.random_shift and not any(field.kind == "image" for field in dataset.observations):
        raise OfflineRLError(f"random_shift moves images, and {name} has none. Set random_shift=0.")
    if isinstance(settings, ScratchSettings):
        _require_no_data_needed(settings, dataset)
    held_out_episodes(settings, dataset)


def _require_no_data_needed(settings: ScratchSettings, dataset: Manifest) -> None:
    if settings.normalize_observations or settings.reward_scale == "auto":
        raise OfflineRLError(
            f"{settings.algorithm} starts with no data to take statistics from. Set normalize_observations=false, "
            "and a number for reward_scale."
        )
    if None in (*dataset.actions[0].low, *dataset.actions[0].high):
        raise OfflineRLError(f"{settings.env} has actions without bounds. Give its action space finite ones.")


def held_out_episodes(settings: Settings, dataset: Manifest) -> int:
    fraction = settings.validation_fraction if isinstance(settings, OfflineSettings) else 0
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


def warn_of_gaps(settings: Settings, store: Store) -> None:
    """A log whose next observations are measured apart from its observations may have no two rows that join."""
    looks_further = (
        settings.frame_stack > 1 or settings.algorithm in ("rebrac", "calql") or getattr(settings, "n_step", 1) > 1
    )
    gaps = store.columns[CHAIN_STOPS].shape[0] - store.manifest.episodes
    if looks_further and gaps > MOST_GAPS * store.manifest.transitions:
        warn(
            f"{store.manifest.dataset_id}: {gaps:,} of {store.manifest.transitions:,} steps do not start where the one "
            "before ended. Frame stacks, n-step returns, next actions and returns-to-go all stop there. If the rows "
            "are consecutive, import them with `--next-observation none`."
        )
