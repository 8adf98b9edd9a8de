"""Resolving settings from every layer, which with the preset `auto` includes the dataset."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from offline_rl._core.console import note_once
from offline_rl._runs.migrations import config_layer
from offline_rl._settings.registry import RegisteredAlgorithm, find_algorithm
from offline_rl._settings.resolve import AUTO, BY_AUTO, COMMAND_LINE, Layer, merge_layers, preset_layers
from offline_rl._settings.schema import Settings, as_text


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
) -> Resolved:
    """Later layers win: each preset, the config file, the overrides, then `later`, each of which has its origin."""
    entry = find_algorithm(algorithm)
    users_layers = [config_layer(config, entry), Layer(given, overrides), *map(Layer._make, later)]
    # A mistake in the settings is named before anything is fetched.
    plain, _ = merge_layers(entry, preset_layers(entry, presets) + users_layers)
    if AUTO not in map(str.lower, presets):
        return Resolved(plain, ())
    from offline_rl._auto.rewards import reward_use
    from offline_rl._auto.rules import choices_for
    from offline_rl._auto.survey import survey_of
    from offline_rl._sources.fetch import fetch

    store = fetch(plain.source)
    choices = choices_for(entry, survey_of(store), reward_use(plain, store.manifest).replaced)
    chosen = {key: value for choice in choices for key, value in choice.values.items()}
    settings, origins = merge_layers(entry, preset_layers(entry, presets, chosen) + users_layers)
    automatic = tuple(key for key in chosen if origins[key] == BY_AUTO)
    lines = [f"The preset auto chose, for {entry.name} on {plain.source}:"]
    for values, reason in choices:
        words = [f"{key}={as_text(value)}" for key, value in values.items() if key in automatic]
        if words:
            lines += [f"  {' '.join(words)}", f"      {reason}"]
    if not quietly:
        note_once("\n".join(lines))
    return Resolved(settings, automatic)
