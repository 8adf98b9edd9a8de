"""The preset `auto`: resolving settings once the dataset has been read."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from offline_rl._core.console import note_once
from offline_rl._settings.registry import Entry, find_algorithm
from offline_rl._settings.resolve import AUTO, BY_AUTO, COMMAND_LINE, traced
from offline_rl._settings.schema import Settings, as_text


class Resolved(NamedTuple):
    settings: Settings
    automatic: tuple[str, ...]
    """The settings whose values `auto` chose."""


def resolve_on_data(
    algorithm: str | type | Entry,
    overrides: Mapping[str, Any],
    presets: Sequence[str] = (),
    config: Path | None = None,
    given: str = COMMAND_LINE,
    later: Sequence[tuple[str, Mapping[str, Any]]] = (),
    quietly: bool = False,
) -> Resolved:
    """As `resolve`, but with `auto` among the presets it fetches the dataset. `later` layers have an origin each."""
    entry = find_algorithm(algorithm)

    def layered(automatic: Mapping[str, Any]) -> Resolved:
        settings, origins = traced(entry, overrides, presets, config, None, given, automatic)
        kept = [key for key in automatic if origins[key] == BY_AUTO]
        for origin, values in later:
            settings, origins = traced(entry, values, base=settings.model_dump(), given=origin)
            kept = [key for key in kept if origins[key] != origin]
        return Resolved(settings, tuple(kept))

    plain = layered({})  # A mistake in the settings is named before anything is fetched.
    if AUTO not in map(str.lower, presets):
        return plain
    from offline_rl._auto.rules import choices_for
    from offline_rl._auto.survey import survey_of
    from offline_rl._sources.fetch import fetch

    choices = choices_for(entry, survey_of(fetch(plain.settings.source)))
    resolved = layered({key: value for choice in choices for key, value in choice.values.items()})
    lines = [f"The preset auto chose, for {entry.name} on {plain.settings.source}:"]
    for values, reason in choices:
        if words := [f"{key}={as_text(value)}" for key, value in values.items() if key in resolved.automatic]:
            lines += [f"  {' '.join(words)}", f"      {reason}"]
    if not quietly:
        note_once("\n".join(lines))
    return resolved
