"""From algorithms, datasets, seeds and `key=v1,v2` to the settings of each run."""

import itertools
import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from offline_rl._auto.preset import resolve_on_data
from offline_rl._core.console import note, warn
from offline_rl._core.errors import OfflineRLError
from offline_rl._runs.methods import NamedMethod
from offline_rl._runs.run import Run, short_name
from offline_rl._settings.registry import BUILT_IN, RegisteredAlgorithm, find_algorithm
from offline_rl._settings.resolve import AUTO, PUBLISHED, resolve
from offline_rl._settings.schema import OPERATIONAL, Settings, as_text

MAX_RUNS = 10_000


class RunSpec(NamedTuple):
    """A run that a sweep asks for."""

    name: str
    settings: Settings
    method: NamedMethod | None = None
    automatic: tuple[str, ...] = ()
    """The settings whose values the preset `auto` chose."""
    finetuning: Mapping[str, Any] | None = None
    """In a study, the settings of the fine-tuning that follows this run."""
    parent: Run | None = None
    """The run that this one fine-tunes."""
    given: frozenset[str] = frozenset()
    """The settings that it does not inherit from that run."""
    may_extend: bool = True
    """Whether a shorter run with the same settings may be continued in place of a new one."""


def expand(
    algorithms: Sequence[str | type], overrides: Mapping[str, Any], presets: Sequence[str], config: Path | None
) -> list[RunSpec]:
    """Every run of the grid, validated. A key applies to the algorithms that have it."""
    entries = find_algorithms(algorithms)
    choices = {key: choices_of(key, value) for key, value in overrides.items()}
    warn_of_absent_algorithms(overrides, entries)
    specs: dict[str, RunSpec] = {}
    for entry, its_presets in presets_by_algorithm(presets, entries).items():
        # Seeds vary fastest, so that runs of equal cost share a job.
        keys = sorted(applicable(choices, entry, entries), key=lambda key: key == "seed")
        axes = [choices[key] for key in keys]
        require_few_runs(len(specs) + math.prod(map(len, axes)))
        varying = {setting_name(key) for key in keys if len(choices[key]) > 1} - {"seed", "dataset", "env"}
        # A mistake in any value is named before `auto` fetches a dataset.
        first = {key: choices[key][0] for key in keys}
        plain_presets = [preset for preset in its_presets if preset.lower() not in (AUTO, PUBLISHED)]
        for key in keys:
            for value in choices[key][1:]:
                resolve_on_data(entry, first | {key: value}, plain_presets, config, auto_by_default=False)
        for values in itertools.product(*axes):
            given = dict(zip(keys, values, strict=True))
            settings, automatic = resolve_on_data(entry, given, its_presets, config, auto_by_default=not presets)
            parts = [f"{key}={as_text(value)}" for key, value in settings if key in varying]
            name = run_name(settings.algorithm, settings, parts)
            specs.setdefault(identity(settings), RunSpec(name, settings, None, automatic))
    return list(specs.values())


def find_algorithms(algorithms: Iterable[str | type]) -> list[RegisteredAlgorithm]:
    """Each once. Two classes of one name are two algorithms, unless their code is the same."""
    entries: dict[tuple[str, str | None], RegisteredAlgorithm] = {}
    for entry in map(find_algorithm, algorithms):
        first = entries.setdefault((entry.name, entry.code.digest if entry.code else None), entry)
        if first.reference != entry.reference:
            warn(f"{entry.reference} has the same code as {first.reference}, so it is trained once.")
    if not entries:
        raise OfflineRLError("No algorithm is named. Name one or more before the settings, as in `cql iql steps=1000`.")
    return list(entries.values())


def identity(settings: Settings, ignoring: Sequence[str] = ()) -> str:
    """Equal for two runs that would learn the same thing."""
    return json.dumps(settings.model_dump(mode="json", exclude={*OPERATIONAL, *ignoring}), sort_keys=True)


def run_name(method: str, settings: Settings, parts: Sequence[str] = ()) -> str:
    stem = "-".join([method, short_name(settings.source), *parts])
    return f"{re.sub(r'[^A-Za-z0-9_.=+-]', '_', stem)[:200]}-seed{settings.seed}"


def setting_name(key: str) -> str:
    """`cql.proposals` is the setting `proposals`."""
    return key.rpartition(".")[2]


def choices_of(key: str, given: Any) -> list[Any]:
    """The values of one axis, from text with commas, a list, a range or a single value."""
    if isinstance(given, str):
        values = _split(key, given)
    elif isinstance(given, Iterable) and not isinstance(given, Mapping):
        values = list(itertools.islice(given, MAX_RUNS + 1))
    else:
        values = [given]
    if not values:
        raise OfflineRLError(f"{key} has no values. Give it one or more.")
    if len(values) > 1 and setting_name(key) in OPERATIONAL:
        raise OfflineRLError(f"{key} does not change what a run learns, so it cannot be swept. Give it one value.")
    return list(map(str, values)) if key in ("dataset", "seed") else values


def _split(key: str, text: str) -> list[str]:
    if key == "seed":
        return parse_seeds(text)
    if key.startswith("wandb_"):
        return [text]
    values = [value.strip() for value in text.split(",")]
    if any(re.fullmatch(r"0\d\d", value) for value in values[1:]):
        raise OfflineRLError(f"{key}={text} is ambiguous: commas separate a sweep's values. Write 1000000 or 1e6.")
    return values


def parse_seeds(text: str) -> list[str]:
    seeds: list[str] = []
    for part in text.replace(" ", "").split(","):
        match = re.fullmatch(r"([0-9]{1,10})(?:-([0-9]{1,10}))?", part)
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else None
        if not span:
            raise OfflineRLError(f"{text!r} is not a list of seeds. Write them as in 0-4 or 1,3,10-12.")
        require_few_runs(len(seeds) + len(span))
        seeds += map(str, span)
    return seeds


def applicable(
    values: Mapping[str, Any], entry: RegisteredAlgorithm, entries: Sequence[RegisteredAlgorithm]
) -> dict[str, Any]:
    """The values for one algorithm of several. A key that none has goes to all, so that it is refused by name."""
    return {
        key: value
        for key, value in values.items()
        if _has_key(entry, key) or not any(_has_key(other, key) for other in entries)
    }


def _has_key(entry: RegisteredAlgorithm, key: str) -> bool:
    return key in entry.settings_class.model_fields or key.partition(".")[0] in entry.sections


def warn_of_absent_algorithms(keys: Iterable[str], entries: Sequence[RegisteredAlgorithm]) -> None:
    for key in keys:
        section = key.partition(".")[0]
        if section in BUILT_IN and not any(_has_key(entry, key) for entry in entries):
            warn(f"{key} has no effect, because the sweep has no {section} runs.")


def presets_by_algorithm(
    presets: Sequence[str], entries: Sequence[RegisteredAlgorithm]
) -> dict[RegisteredAlgorithm, list[str]]:
    """A preset applies to the algorithms that it has values for. One that serves none is refused."""
    served: dict[RegisteredAlgorithm, list[str]] = {entry: [] for entry in entries}
    for preset in presets:
        refusals = {}
        for entry in entries:
            try:
                resolve(entry, presets=[preset])
                served[entry].append(preset)
            except OfflineRLError as error:
                refusals[entry] = error
        if len(refusals) == len(entries):
            raise refusals[entries[0]]
        for entry in refusals:
            note(f"The preset {preset} has no values for {entry.name}, which keeps its defaults.")
    return served


def require_few_runs(count: int) -> None:
    if count > MAX_RUNS:
        raise OfflineRLError(f"The sweep is over the limit of {MAX_RUNS:,} runs. Split it into several.")
