"""From algorithms, datasets, seeds and `key=v1,v2` words to the settings of each run."""

import hashlib
import itertools
import json
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from offline_rl._config.errors import OfflineRLError
from offline_rl._config.resolve import known_algorithm, resolve
from offline_rl._config.settings import OPERATIONAL, SETTINGS, Settings, as_text
from offline_rl._runs.folder import short_name

MAX_RUNS = 10_000


class Point(NamedTuple):
    name: str
    settings: Settings


def parse_seeds(text: str) -> list[str]:
    seeds: list[str] = []
    for part in text.replace(" ", "").split(","):
        match = re.fullmatch(r"([0-9]{1,10})-([0-9]{1,10})", part)
        span = range(int(match[1]), int(match[2]) + 1) if match else None
        if not part.isdecimal() and not span:
            raise OfflineRLError(f"{text!r} is not a list of seeds. Write them as in 0-4 or 1,3,10-12.")
        _require_few(len(seeds) + len(span or "1"))
        seeds += map(str, span) if span else [part]
    return seeds


def expand(
    algorithms: Sequence[str], overrides: Mapping[str, Any], presets: Sequence[str], config: Path | None
) -> list[Point]:
    """Every run, validated. A key applies to the algorithms that have it."""
    algorithms = list(dict.fromkeys(map(known_algorithm, algorithms)))
    choices = {key: _choices(key, str(value)) for key, value in overrides.items()}
    points: dict[str, Point] = {}
    for algorithm in algorithms:
        axes = {key: values for key, values in choices.items() if _applies(key, algorithm, algorithms)}
        _require_few(len(points) + math.prod(map(len, axes.values())))
        # Seeds vary fastest, so that runs of equal cost share a job.
        keys = sorted(axes, key=lambda key: key == "seed")
        varying = {key.rpartition(".")[2] for key in keys if len(axes[key]) > 1} - {"seed", "dataset", "env"}
        for values in itertools.product(*(axes[key] for key in keys)):
            settings = resolve(algorithm, dict(zip(keys, values, strict=True)), presets=presets, config=config)
            points.setdefault(identity(settings), Point(_name(settings, varying), settings))
    return list(points.values())


def identity(settings: Settings, ignoring: Sequence[str] = ()) -> str:
    """Equal for two runs that would learn the same thing."""
    return json.dumps(settings.model_dump(exclude={*OPERATIONAL, *ignoring}), sort_keys=True)


def default_folder(points: Sequence[Point]) -> Path:
    """The same for the same grid, whatever its seeds, so that submitting it again finds its runs."""
    configurations = sorted({identity(point.settings, ignoring=["seed"]) for point in points})
    digest = hashlib.sha256("".join(configurations).encode()).hexdigest()[:8]
    return Path("runs") / "-".join(["sweep", *sorted({point.settings.algorithm for point in points}), digest])


def _choices(key: str, text: str) -> list[str]:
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


def _applies(key: str, algorithm: str, algorithms: Sequence[str]) -> bool:
    """A key that no algorithm of the sweep has applies to all, so that it is refused by name."""
    owners = [name for name in algorithms if key in SETTINGS[name].model_fields or key.startswith(f"{name}.")]
    return algorithm in owners or not owners


def _name(settings: Settings, varying: set[str]) -> str:
    parts = [f"{key}={as_text(value)}" for key, value in settings if key in varying]
    stem = "-".join([settings.algorithm, short_name(settings.source), *parts])
    return f"{re.sub(r'[^A-Za-z0-9_.=+-]', '_', stem)[:200]}-seed{settings.seed}"


def _require_few(count: int) -> None:
    if count > MAX_RUNS:
        raise OfflineRLError(f"The sweep is over the limit of {MAX_RUNS:,} runs. Split it into several.")
