"""From algorithms, datasets, seeds and `key=v1,v2` words to the settings of each run."""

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
from offline_rl._settings.registry import BUILT_IN, Entry, find_algorithm, known_settings_class
from offline_rl._settings.resolve import resolve
from offline_rl._settings.schema import OPERATIONAL, Settings, as_text

MAX_RUNS = 10_000


class Point(NamedTuple):
    name: str
    settings: Settings
    method: NamedMethod | None = None
    automatic: tuple[str, ...] = ()


def parse_seeds(text: str) -> list[str]:
    seeds: list[str] = []
    for part in text.replace(" ", "").split(","):
        match = re.fullmatch(r"([0-9]{1,10})-([0-9]{1,10})", part)
        span = range(int(match[1]), int(match[2]) + 1) if match else None
        if not part.isdecimal() and not span:
            raise OfflineRLError(f"{text!r} is not a list of seeds. Write them as in 0-4 or 1,3,10-12.")
        require_few(len(seeds) + len(span or "1"))
        seeds += map(str, span) if span else [part]
    return seeds


def expand(
    names: Sequence[str], overrides: Mapping[str, Any], presets: Sequence[str], config: Path | None
) -> list[Point]:
    """Every run, validated. A key applies to the algorithms that have it."""
    algorithms = list(dict.fromkeys(map(find_algorithm, names)))
    choices = {key: choices_of(key, str(value)) for key, value in overrides.items()}
    warn_of_absent_algorithms(overrides, algorithms)
    served = presets_by_algorithm(presets, algorithms)
    points: dict[str, Point] = {}
    for algorithm in algorithms:
        axes = {key: values for key, values in choices.items() if applies(key, algorithm, algorithms)}
        require_few(len(points) + math.prod(map(len, axes.values())))
        # Seeds vary fastest, so that runs of equal cost share a job.
        keys = sorted(axes, key=lambda key: key == "seed")
        varying = {key.rpartition(".")[2] for key in keys if len(axes[key]) > 1} - {"seed", "dataset", "env"}
        for values in itertools.product(*(axes[key] for key in keys)):
            chosen = dict(zip(keys, values, strict=True))
            settings, automatic = resolve_on_data(algorithm, chosen, served[algorithm], config)
            points.setdefault(identity(settings), Point(_name(settings, varying), settings, None, automatic))
    return list(points.values())


def identity(settings: Settings, ignoring: Sequence[str] = ()) -> str:
    """Equal for two runs that would learn the same thing."""
    return json.dumps(settings.model_dump(mode="json", exclude={*OPERATIONAL, *ignoring}), sort_keys=True)


def current_settings(run: Run) -> Settings:
    """A run's settings, with any that were added since it was made. No code that it names is imported."""
    kind = known_settings_class(run.settings)
    return run.settings_as(kind) if kind else run.settings


def presets_by_algorithm(presets: Sequence[str], algorithms: Sequence[Entry]) -> dict[Entry, list[str]]:
    """A preset applies to the algorithms that it has values for. One that serves none is refused."""
    served: dict[Entry, list[str]] = {algorithm: [] for algorithm in algorithms}
    for preset in presets:
        refusals = {}
        for algorithm in served:
            try:
                resolve(algorithm, presets=[preset])
                served[algorithm].append(preset)
            except OfflineRLError as error:
                refusals[algorithm] = error
        if len(refusals) == len(served):
            raise refusals[algorithms[0]]
        for algorithm in refusals:
            note(f"The preset {preset} has no values for {algorithm.name}, which keeps its defaults.")
    return served


def warn_of_absent_algorithms(keys: Iterable[str], algorithms: Sequence[Entry]) -> None:
    for key in keys:
        section = key.partition(".")[0]
        is_used = any(section in one.sections or key in one.settings_class.model_fields for one in algorithms)
        if section in BUILT_IN and not is_used:
            warn(f"{key} has no effect, because the sweep has no {section} runs.")


def choices_of(key: str, text: str) -> list[str]:
    if key == "seed":
        return parse_seeds(text)
    if key.startswith("wandb_"):
        return [text]
    values = [value.strip() for value in text.split(",")]
    if len(values) > 1 and key.rpartition(".")[2] in OPERATIONAL:
        raise OfflineRLError(f"{key} does not change what a run learns, so it cannot be swept. Give it one value.")
    if any(re.fullmatch(r"0\d\d", value) for value in values[1:]):
        raise OfflineRLError(f"{key}={text} is ambiguous: commas separate a sweep's values. Write 1000000 or 1e6.")
    return values


def applies(key: str, algorithm: Entry, algorithms: Sequence[Entry]) -> bool:
    """A key that no algorithm of the sweep has applies to all, so that it is refused by name."""
    owners = [
        one for one in algorithms if key in one.settings_class.model_fields or key.partition(".")[0] in one.sections
    ]
    return algorithm in owners or not owners


def _name(settings: Settings, varying: set[str]) -> str:
    parts = [f"{key}={as_text(value)}" for key, value in settings if key in varying]
    return run_name(settings.algorithm, settings, parts)


def run_name(method: str, settings: Settings, parts: Sequence[str] = ()) -> str:
    stem = "-".join([method, short_name(settings.source), *parts])
    return f"{re.sub(r'[^A-Za-z0-9_.=+-]', '_', stem)[:200]}-seed{settings.seed}"


def require_few(count: int) -> None:
    if count > MAX_RUNS:
        raise OfflineRLError(f"The sweep is over the limit of {MAX_RUNS:,} runs. Split it into several.")
