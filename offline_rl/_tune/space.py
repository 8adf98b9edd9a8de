"""What a search may vary. Each range lies around the value that `auto` chose, unless the user gives one."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import optuna
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

from offline_rl._auto.preset import Resolved, resolve_on_data
from offline_rl._core.console import warn
from offline_rl._core.errors import OfflineRLError
from offline_rl._launch.grid import applies, choices_of
from offline_rl._schema.spaces import is_discrete
from offline_rl._settings.registry import Entry
from offline_rl._settings.resolve import AUTO, resolve
from offline_rl._settings.schema import Settings
from offline_rl._sources.fetch import fetch

Parameters = dict[str, Any]
"""A trial's values, as `ALGORITHM.key`, and its `algorithm`."""
Range = CategoricalDistribution | FloatDistribution | IntDistribution
BEST_FRACTION = 0.25
# How far each setting may move from its first value, as a factor either way.
_FACTORS = {
    "inverse_temperature": 4,
    "conservative_weight": 10,
    "cloning_weight": 10,
    "value_weight": 10,
    "actor_cloning_weight": 10,
    "target_update_rate": 4,
    "reward_scale": 4,
    "actor_learning_rate": 3,
}
_N_STEPS = (1, 3, 5, 10, 20)
_NOT_SEARCHED = ("dataset", "seed", "steps", "algorithm", "validation_fraction")
PROTOCOL = ("seed", "eval_episodes", "eval_seed", "eval_every", "keep_policies")
"""The settings that a search gives its runs itself."""
_RANGE = re.compile(r"\s*(.+?)\s*\.\.\s*(.+?)\s*")


@dataclasses.dataclass(frozen=True)
class Space:
    """Of one algorithm."""

    entry: Entry
    start: Resolved
    ranges: dict[str, Range]

    def first_values(self) -> Parameters:
        """Those of `auto`, or where the user's range leaves one out, a value from that range."""
        values = {key: _nearest(one, getattr(self.start.settings, key)) for key, one in self.ranges.items()}
        return {"algorithm": self.entry.name} | {f"{self.entry.name}.{key}": value for key, value in values.items()}

    def described_ranges(self) -> list[str]:
        return [
            f"{key}={','.join(map(str, one.choices))}"
            if isinstance(one, CategoricalDistribution)
            else f"{key}={one.low:g}..{one.high:g}"
            for key, one in self.ranges.items()
        ]

    def suggest(self, trial: optuna.Trial) -> None:
        for key, one in self.ranges.items():
            name = f"{self.entry.name}.{key}"
            if isinstance(one, CategoricalDistribution):
                trial.suggest_categorical(name, one.choices)
            elif isinstance(one, IntDistribution):
                trial.suggest_int(name, one.low, one.high, log=one.log)
            else:
                trial.suggest_float(name, one.low, one.high, log=one.log)

    def settings(self, parameters: Parameters, **changes: object) -> Settings:
        chosen = {key: _rounded(parameters[f"{self.entry.name}.{key}"]) for key in self.ranges}
        return resolve(self.entry, chosen | changes, base=self.start.settings.model_dump())


def spaces_of(entries: Sequence[Entry], words: Mapping[str, Any], config: Path | None) -> dict[str, Space]:
    """A word fixes a setting, or gives the choices (`a,b`) or the range (`low..high`) to search."""
    for key in (key.rpartition(".")[2] for key in words):
        if key in PROTOCOL:
            raise OfflineRLError(f"tune sets {key} itself. Leave it out; --seed and --episodes change the protocol.")
    spaces = {}
    for entry in entries:
        own = {key: str(text) for key, text in words.items() if applies(key, entry, entries)}
        options = {key: _options(key, text) for key, text in own.items()}
        fixed = {key: values[0] for key, values in options.items() if len(values) == 1}
        start = resolve_on_data(entry, fixed, [AUTO], config)
        ranges, defaults = _usual_ranges(start), entry.settings_class.default_values()
        if getattr(start.settings, "best_fraction", 0) == 1 and not any(key.endswith("best_fraction") for key in own):
            ranges["best_fraction"] = CategoricalDistribution([BEST_FRACTION, 1.0])
        if lost := [k for k in PROTOCOL if k not in start.automatic and getattr(start.settings, k) != defaults[k]]:
            warn(f"tune sets {', '.join(lost)} itself, in place of what {config} gives.")
        for key in (key for key in options if key not in fixed):
            name, base = key.rpartition(".")[2], start.settings.model_dump()
            if (section := key.rpartition(".")[0]) and section not in entry.sections:
                raise OfflineRLError(f"{key} is for {section}, which is not being tuned. Name it, or leave that out.")
            values = [getattr(resolve(entry, {key: text}, base=base), name) for text in options[key]]
            ranges[name] = _given_range(key, values, is_range=bool(_RANGE.fullmatch(own[key])))
        spaces[entry.name] = Space(entry, start, ranges)
    return spaces


def _options(key: str, text: str) -> list[str]:
    ends = not key.startswith("wandb_") and key != "dataset" and _RANGE.fullmatch(text)
    values = choices_of(key, ",".join(ends.groups()) if ends else text)
    if len(values) > 1 and key.rpartition(".")[2] in _NOT_SEARCHED:
        raise OfflineRLError(f"tune cannot search over {key}. Give it one value.")
    return values


def _given_range(key: str, values: list[Any], is_range: bool) -> Range:
    if not is_range:
        return CategoricalDistribution(list(dict.fromkeys(values)))
    low, high = values[0], values[-1]
    if len(values) != 2 or not {type(low), type(high)} <= {int, float} or low >= high:
        raise OfflineRLError(f"The range of {key} needs two numbers, the lower first. Write it as in {key}=0.1..10.")
    return (IntDistribution if type(low) is int else FloatDistribution)(low, high, log=0 < 10 * low <= high)


def _usual_ranges(start: Resolved) -> dict[str, Range]:
    """Only for settings that `auto` chose: the user has fixed any others."""
    settings = start.settings
    idle = settings.unused(is_discrete(fetch(settings.source).manifest.actions), online=False)
    values = {key: getattr(settings, key) for key in start.automatic if key not in idle}
    ranges: dict[str, Range] = {}
    for key, factor in _FACTORS.items():
        if isinstance(value := values.get(key), float) and value > 0:
            highest = min(value * factor, 1) if key == "target_update_rate" else value * factor
            ranges[key] = FloatDistribution(value / factor, highest, log=True)
    if "discount" in values:
        horizons = (factor / (1 - values["discount"]) for factor in (0.5, 1, 2))
        ranges["discount"] = CategoricalDistribution([round(1 - 1 / max(horizon, 1), 6) for horizon in horizons])
    if "n_step" in values:
        ranges["n_step"] = CategoricalDistribution(sorted({*_N_STEPS, values["n_step"]}))
    if "expectile" in values:
        ranges["expectile"] = FloatDistribution(0.5, 0.9)
    return ranges


def _nearest(distribution: Range, value: Any) -> Any:
    if isinstance(distribution, CategoricalDistribution):
        return value if value in distribution.choices else distribution.choices[0]
    return min(max(value, distribution.low), distribution.high) if type(value) in (int, float) else distribution.low


def _rounded(value: Any) -> Any:
    """Digits past these mean nothing, and make a config file hard to read."""
    return float(f"{value:.4g}") if isinstance(value, float) else value
