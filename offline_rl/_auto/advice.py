"""What to tell a user of a dataset, and of settings that do not suit it."""

import re
from collections.abc import Sequence
from typing import Any

from offline_rl._auto.survey import survey_of
from offline_rl._core.console import warn
from offline_rl._schema.manifest import Manifest
from offline_rl._settings.registry import entry_of
from offline_rl._settings.resolve import preset_values, resolve
from offline_rl._settings.schema import Settings
from offline_rl._sources.fetch import fetch
from offline_rl._store.store import Store

# Each preset, with the official IDs and the environments that it was published for. Dense mazes are not among them.
_FAMILIES = {
    "maze": ("a maze with sparse rewards", r"(?!.*dense)(D4RL/(ant|point)maze/|(Ant|Point)Maze_)"),
    "adroit": ("Adroit or kitchen data", r"D4RL/(door|hammer|pen|relocate|kitchen)/|AdroitHand|FrankaKitchen"),
    "atari": ("Atari data", r"atari/|ALE/"),
}
_WITH_RECIPES = ("cql", "iql", "bc", "td3bc", "rebrac", "calql")
FAILING_INVERSE_TEMPERATURE = 3


def warn_of_recipe(settings: Settings, dataset: Manifest, automatic: Sequence[str]) -> None:
    if automatic or settings.from_scratch:
        return
    names = [dataset.dataset_id, (dataset.scoring_environment or {}).get("id") or ""]
    for preset, (kind, pattern) in _FAMILIES.items():
        if any(re.match(pattern, name, re.IGNORECASE) for name in names) and _ignores(settings, preset):
            warn(
                f"{dataset.dataset_id} is {kind}, for which {settings.algorithm} has a published recipe other than its "
                f"locomotion defaults. Add --preset {preset} to use it, or --preset auto."
            )
            return
    values = dict(settings)
    is_plain_iql = entry_of(settings).family == "iql" and not values.get("normalize_advantages", True)
    beta = values["inverse_temperature"] if is_plain_iql else 0
    if beta >= FAILING_INVERSE_TEMPERATURE and survey_of(fetch(dataset.dataset_id)).is_narrow:
        warn(
            f"{dataset.dataset_id} looks like the work of one policy. On such data IQL with inverse_temperature="
            f"{beta:g} is known to fail at times: it follows the critics' errors. --preset auto is made to avoid that."
        )


def _ignores(settings: Settings, preset: str) -> bool:
    """Whether the preset would change this algorithm's defaults, and the run has none of those changes."""
    entry = entry_of(settings)
    keys = preset_values(entry, preset)
    if not keys or entry.family not in _WITH_RECIPES:
        return False
    published = dict(resolve(entry, presets=[preset]))
    defaults = dict(resolve(entry))
    changes = [key for key in keys if published[key] != defaults[key]]
    return bool(changes) and all(getattr(settings, key) != published[key] for key in changes)


def variety_facts(store: Store) -> dict[str, Any] | None:
    """How much the actions and the returns vary. That does not foretell what RL gains. None if there are no rewards."""
    if not store.manifest.has_rewards:
        return None
    survey = survey_of(store)
    text = f"given the observation, actions vary {survey.action_variety:.0%} as much as random ones would."
    if survey.return_spread == 0 and survey.usual_reward_share == 1:
        text += " Every episode earns the same, so no action is known to beat another."
    else:
        text += f" Returns vary by {survey.return_spread:.0%} of their size."
    measures = {name: getattr(survey, name) for name in ("action_variety", "predictability", "return_spread")}
    return measures | {"verdict": text}
