"""Resolving settings from every layer, which with the presets `auto` and `published` includes the dataset."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from offline_rl._core.console import note_once
from offline_rl._core.errors import OfflineRLError
from offline_rl._runs.migrations import config_layer, is_whole_config
from offline_rl._settings.registry import RegisteredAlgorithm, find_algorithm
from offline_rl._settings.resolve import (
    AUTO,
    BY_AUTO,
    COMMAND_LINE,
    PUBLISHED,
    Layer,
    merge_layers,
    preset_layers,
    preset_values,
)
from offline_rl._settings.schema import Settings, as_text
from offline_rl._sources.fetch import fetch, is_on_this_machine

# Each preset, with the official IDs and the environments that it was published for. Dense mazes are not among them.
_FAMILIES = {
    "maze": r"(?!.*dense)(D4RL/(ant|point)maze/|(Ant|Point)Maze[_-])",
    "adroit": r"D4RL/(door|hammer|pen|relocate|kitchen)/|AdroitHand|FrankaKitchen",
    "atari": r"atari/|ALE/",
}


class Resolved(NamedTuple):
    settings: Settings
    automatic: tuple[str, ...]
    """The settings whose values `auto` chose."""


def resolve_on_data(
    algorithm: str | type | RegisteredAlgorithm,
    overrides: Mapping[str, Any],
    presets: Sequence[str] = (),
    config: Path | None = None,
    given: str = COMMAND_LINE,
    later: Sequence[tuple[str, Mapping[str, Any]]] = (),
    quietly: bool = False,
    listing: bool = False,
    auto_by_default: bool = True,
) -> Resolved:
    """Later layers win: each preset, the config file, the overrides, then `later`, each of which has its origin.

    With no preset, a run on a dataset gets `auto`, unless the config file is a run's and so names every setting.
    A `listing` of settings fetches no dataset that the user did not name.
    """
    entry = find_algorithm(algorithm)
    from_file = config_layer(config, entry)
    users_layers = [from_file, Layer(given, overrides), *map(Layer._make, later)]
    # A mistake in the settings is named before anything is fetched.
    plain, origins = merge_layers(entry, preset_layers(entry, presets) + users_layers)
    names = [name.lower() for name in presets]
    has_data = not plain.from_scratch and ("dataset" in origins or not listing)
    if auto_by_default and has_data and not (names or is_whole_config(from_file.values)):
        names = [_published_recipe(entry, plain) if plain.learns_online else AUTO]
        plain, origins = merge_layers(entry, preset_layers(entry, names) + users_layers)
    if PUBLISHED in names:
        recipe = _published_recipe(entry, plain)
        names = [recipe if name == PUBLISHED else name for name in names]
        plain, origins = merge_layers(entry, preset_layers(entry, names) + users_layers)
    if AUTO not in names:
        return Resolved(plain, ())
    if plain.from_scratch:
        raise OfflineRLError(
            f"The preset auto reads a dataset, and this run of {entry.name} has none. Try --preset quick."
        )
    if plain.learns_online:
        raise OfflineRLError(
            f"The preset auto is for offline runs, and {entry.name} learns online. Train it with --preset rlpd."
        )
    later_origins = {layer.origin for layer in preset_layers(entry, names[names.index(AUTO) + 1 :]) + users_layers}
    fixed = {key: getattr(plain, key) for key, origin in origins.items() if origin in later_origins}
    return _with_auto(entry, plain, names, users_layers, fixed, quietly)


def _with_auto(
    entry: RegisteredAlgorithm,
    plain: Settings,
    presets: Sequence[str],
    users_layers: list[Layer],
    fixed: dict[str, Any],
    quietly: bool,
) -> Resolved:
    from offline_rl._auto.batch_use import batch_use
    from offline_rl._auto.rules import choices_for
    from offline_rl._auto.survey import survey_of

    store = fetch(plain.source)
    choices = choices_for(entry, survey_of(store), fixed, batch_use(plain, store.manifest))
    chosen = {key: value for choice in choices for key, value in choice.values.items()}
    settings, origins = merge_layers(entry, preset_layers(entry, presets, chosen) + users_layers)
    automatic = tuple(key for key in chosen if origins[key] == BY_AUTO)
    lines = [f"The preset auto chose, for {entry.name} on {plain.source}:"]
    for values, reason in choices:
        words = [f"{key}={as_text(getattr(settings, key))}" for key in values if key in automatic]
        if words:
            lines += [f"  {' '.join(words)}", f"      {reason}"]
    if not quietly:
        note_once("\n".join(lines))
    return Resolved(settings, automatic)


def _published_recipe(entry: RegisteredAlgorithm, settings: Settings) -> str:
    """The preset for the data's family. `published` itself adds nothing to the defaults, which are for locomotion."""
    if settings.learns_online and not settings.from_scratch:
        return "rlpd" if preset_values(entry, "rlpd") else PUBLISHED
    family = _family_of(settings.source)
    if not (family or settings.from_scratch) and is_on_this_machine(settings.source):
        environment = fetch(settings.source).manifest.scoring_environment or {}
        family = _family_of(environment.get("id") or "")
    return family if family and preset_values(entry, family) else PUBLISHED


def _family_of(name: str) -> str | None:
    return next((family for family, pattern in _FAMILIES.items() if re.match(pattern, name, re.IGNORECASE)), None)
