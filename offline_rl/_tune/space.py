"""What a search may vary. Each range lies around the value that `auto` chose, unless the user gives one."""

import dataclasses
import functools
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

from offline_rl._auto.preset import Resolved, resolve_on_data
from offline_rl._auto.weighting import MILD
from offline_rl._core.console import warn
from offline_rl._core.errors import OfflineRLError
from offline_rl._launch.grid import applicable, choices_of, setting_name, warn_of_absent_algorithms
from offline_rl._schema.spaces import is_discrete
from offline_rl._settings.registry import RegisteredAlgorithm
from offline_rl._settings.resolve import AUTO, resolve
from offline_rl._sources.fetch import fetch

Range = CategoricalDistribution | FloatDistribution | IntDistribution
BEST_FRACTION = 0.25
# How far each setting may move from its first value, as a factor either way.
_FACTORS = {
    "trust_radius": 6,
    "return_weighting": 4,
    "inverse_temperature": 4,
    "conservative_weight": 10,
    "cloning_weight": 10,
    "value_weight": 10,
    "actor_cloning_weight": 10,
    "target_update_rate": 4,
    "reward_scale": 4,
    "actor_learning_rate": 3,
}
_HIGHEST = {"target_update_rate": 1, "return_weighting": 10}
USUAL_MOVE = 1 / 4
"""A trial moves a setting by this share of its range."""
# Twice the right radius can already fall off a cliff, so it is approached in smaller moves.
_MOVES = {"trust_radius": 1 / 8}
# The first trials move these, in this order, after any that the user gave a range for.
_MOST_TELLING = (
    "trust_radius",
    "cloning_weight",
    "value_weight",
    "actor_cloning_weight",
    "discount",
    "return_weighting",
    "conservative_weight",
    "inverse_temperature",
    "n_step",
    "expectile",
    "best_fraction",
)
_NOT_SEARCHED = ("dataset", "seed", "steps", "algorithm", "validation_fraction")
_SET_BY_THE_SEARCH = ("seed", "eval_episodes", "eval_seed", "eval_every", "keep_policies")


@dataclasses.dataclass(frozen=True)
class Space:
    """The settings to search for one algorithm."""

    entry: RegisteredAlgorithm
    has_namesake: bool
    start: Resolved
    given_ranges: dict[str, Range]

    @property
    def name(self) -> str:
        """Unique within a search."""
        code = self.entry.code
        return f"{self.entry.name}@{code.digest[:8]}" if code and self.has_namesake else self.entry.name

    @functools.cached_property
    def ranges(self) -> dict[str, Range]:
        return _usual_ranges(self.start) | self.given_ranges

    def first_values(self) -> dict[str, Any]:
        """Those of `auto` or, where the user's range leaves one out, a value from that range."""
        return {key: _nearest(allowed, getattr(self.start.settings, key)) for key, allowed in self.ranges.items()}

    def moves(self, values: Mapping[str, Any]) -> list[tuple[str, Any]]:
        """Changes of one setting each from `values`, with the likeliest to matter first."""
        given = [key for key in self.given_ranges if key != "best_fraction"]
        keys = dict.fromkeys(key for key in (*given, *_MOST_TELLING, *self.ranges) if key in self.ranges)
        return [
            (key, value)
            for key in keys
            for value in _neighbours(self.ranges[key], values[key], _MOVES.get(key, USUAL_MOVE))
        ]

    def described_ranges(self) -> list[str]:
        return [f"{key}={_described(allowed)}" for key, allowed in self.ranges.items()]

    def at(self, values: Mapping[str, Any], steps: int) -> Resolved:
        """The settings of a trial."""
        changes = {key: self._rounded(key, value) for key, value in values.items()} | {"steps": steps}
        settings = resolve(self.entry, changes, base=self.start.settings.model_dump())
        return Resolved(settings, tuple(key for key in self.start.automatic if key not in changes))

    def _rounded(self, key: str, value: Any) -> Any:
        """Digits past four make a config file hard to read. They stay if the user's own range needs them."""
        short = float(f"{value:.4g}") if isinstance(value, float) else value
        is_allowed = key not in self.given_ranges or _nearest(self.given_ranges[key], short) == short
        return short if is_allowed else value


def make_spaces(
    entries: Sequence[RegisteredAlgorithm], overrides: Mapping[str, Any], config: Path | None
) -> list[Space]:
    """An override fixes a setting, or gives the choices (`a,b`) or the range (`low..high`) to search."""
    for name in map(setting_name, overrides):
        if name in _SET_BY_THE_SEARCH:
            raise OfflineRLError(f"tune sets {name} itself. Leave it out; --seed and --episodes change the protocol.")
    warn_of_absent_algorithms(overrides, entries)
    names = [entry.name for entry in entries]
    return [
        _make_space(entry, names.count(entry.name) > 1, applicable(overrides, entry, entries), config)
        for entry in entries
    ]


def _make_space(
    entry: RegisteredAlgorithm, has_namesake: bool, overrides: Mapping[str, Any], config: Path | None
) -> Space:
    choices = {key: choices_of(key, _range_ends(key, given) or given) for key, given in overrides.items()}
    fixed = {key: values[0] for key, values in choices.items() if len(values) == 1}
    searched = [key for key in choices if key not in fixed]
    for key in searched:
        section = key.rpartition(".")[0]
        if setting_name(key) in _NOT_SEARCHED:
            raise OfflineRLError(f"tune cannot search over {key}. Give it one value.")
        if section and section not in entry.sections:
            raise OfflineRLError(f"{key} is for {section}, which is not being tuned. Name it, or leave that out.")
    start = resolve_on_data(entry, fixed, [AUTO], config)
    base = start.settings.model_dump()
    defaults = entry.settings_class.default_values()
    replaced = [key for key in _SET_BY_THE_SEARCH if key not in start.automatic and base[key] != defaults[key]]
    if replaced:
        warn(f"tune sets {', '.join(replaced)} itself, in place of what {config} gives.")

    ranges: dict[str, Range] = {}
    # A sharp weighting already drops the weak episodes, and was chosen for the returns of the whole log.
    keeps_all = base.get("best_fraction") == 1 and base.get("return_weighting", 0) <= MILD
    if keeps_all and "best_fraction" not in map(setting_name, overrides):
        ranges["best_fraction"] = CategoricalDistribution([BEST_FRACTION, 1.0])
    for key in searched:
        name = setting_name(key)
        values = [getattr(resolve(entry, {key: choice}, base=base), name) for choice in choices[key]]
        is_range = _range_ends(key, overrides[key])
        ranges[name] = _between(key, *values) if is_range else CategoricalDistribution(list(dict.fromkeys(values)))
    return Space(entry, has_namesake, start, ranges)


def _range_ends(key: str, given: Any) -> tuple[str, ...]:
    is_free_text = key == "dataset" or key.startswith("wandb_")
    match = re.fullmatch(r"\s*(.+?)\s*\.\.\s*(.+?)\s*", given) if isinstance(given, str) else None
    return match.groups() if match and not is_free_text else ()


def _between(key: str, low: Any, high: Any) -> Range:
    if not {type(low), type(high)} <= {int, float} or low >= high:
        raise OfflineRLError(f"The range of {key} needs two numbers, the lower first. Write it as in {key}=0.1..10.")
    distribution = IntDistribution if type(low) is int else FloatDistribution
    return distribution(low, high, log=0 < 10 * low <= high)


def _usual_ranges(start: Resolved) -> dict[str, Range]:
    """Only for settings that `auto` chose: the user has fixed any others."""
    settings = start.settings
    unused = settings.unused(is_discrete(fetch(settings.source).manifest.actions), online=False)
    values = {key: getattr(settings, key) for key in start.automatic if key not in unused}
    ranges: dict[str, Range] = {}
    for key, factor in _FACTORS.items():
        value = values.get(key)
        if isinstance(value, float) and value > 0:
            highest = min(value * factor, _HIGHEST.get(key, math.inf))
            ranges[key] = FloatDistribution(value / factor, highest, log=True)
    if "discount" in values:
        horizons = (factor / (1 - values["discount"]) for factor in (0.5, 1, 2))
        ranges["discount"] = CategoricalDistribution([round(1 - 1 / max(horizon, 1), 6) for horizon in horizons])
    if "n_step" in values:
        ranges["n_step"] = CategoricalDistribution(sorted({1, 3, 5, 10, 20, values["n_step"]}))
    if "expectile" in values:
        ranges["expectile"] = FloatDistribution(0.5, 0.9)
    return ranges


def _nearest(allowed: Range, value: Any) -> Any:
    if isinstance(allowed, CategoricalDistribution):
        return value if value in allowed.choices else allowed.choices[0]
    return min(max(value, allowed.low), allowed.high) if type(value) in (int, float) else allowed.low


def _neighbours(allowed: Range, value: Any, share: float) -> list[Any]:
    """The other choices, or the values that `share` of the range above and below."""
    if isinstance(allowed, CategoricalDistribution):
        place = allowed.choices.index(value)
        by_distance = sorted(enumerate(allowed.choices), key=lambda choice: abs(choice[0] - place))
        return [choice for _, choice in by_distance[1:]]
    if allowed.log:
        factor = (allowed.high / allowed.low) ** share
        above, below = value * factor, value / factor
    else:
        distance = (allowed.high - allowed.low) * share
        above, below = value + distance, value - distance
    if isinstance(allowed, IntDistribution):
        above, below = math.ceil(above), math.floor(below)
    within = min(above, allowed.high), max(below, allowed.low)
    return [other for other in within if not math.isclose(other, value)]


def _described(allowed: Range) -> str:
    if isinstance(allowed, CategoricalDistribution):
        return ",".join(map(str, allowed.choices))
    return f"{allowed.low:g}..{allowed.high:g}"
