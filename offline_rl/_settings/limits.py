"""Limits on a policy's actions and on a log's measures, as settings, and what they mean on one dataset."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, NamedTuple

from pydantic import AfterValidator, BeforeValidator, Field

from offline_rl._core.errors import OfflineRLError
from offline_rl._core.lists import abbreviated
from offline_rl._core.values import Nullable, Positive
from offline_rl._schema.codec import element_labels
from offline_rl._schema.manifest import Manifest
from offline_rl._schema.spaces import choices_of
from offline_rl._settings.schema import Settings

_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
MOST_CHARACTERS = 4000


class MeasureLimit(NamedTuple):
    """A bound on a measure's mean over the steps."""

    name: str
    is_upper: bool
    bound: float

    def __str__(self) -> str:
        return f"{self.name} {'<=' if self.is_upper else '>='} {self.bound:.12g}"


def parse_measure_limits(text: str | None) -> tuple[MeasureLimit, ...]:
    """Raises ValueError. A measure's name may be a formula, so the last comparison is the limit."""
    limits = []
    for part in re.split(r";", text) if text else ():
        match = re.fullmatch(rf"\s*(.*\S)\s*([<>])=?\s*({_NUMBER})\s*(%?)\s*", part)
        if not match or not math.isfinite(float(match[3])):
            raise ValueError("write it as in hot<=0.01 or fill>=95%, with a semicolon between several")
        limits.append(MeasureLimit(match[1], match[2] == "<", float(match[3]) / (100 if match[4] else 1)))
    return tuple(limits)


def measure_named(name: str, measures: Mapping[str, str]) -> str | None:
    """The measure that has this name or this formula, in any spacing and letter case. In brackets it is a formula."""

    def plain(text: str) -> str:
        return "".join(text.split()).casefold().strip("()")

    named = [key for key in measures if plain(key) == plain(name) and not name.startswith("(")]
    return next(iter(named or [key for key, formula in measures.items() if plain(formula) == plain(name)]), None)


def measure_limits_on(text: str | None, dataset: Manifest) -> tuple[MeasureLimit, ...]:
    """With the dataset's own name for each measure."""
    try:
        parsed = parse_measure_limits(text)
    except ValueError as error:
        raise OfflineRLError(f"{text!r} is not a limit: {error}.") from None
    limits = []
    for limit in parsed:
        name = measure_named(limit.name, dataset.measures)
        if not name:
            has = f"has only {abbreviated(list(dataset.measures))}" if dataset.measures else "has none"
            raise OfflineRLError(
                f"There is a limit on the measure {limit.name!r}, and {dataset.dataset_id} {has}. Import it again, "
                "with `--measure 'NAME: FORMULA' --force`."
            )
        limits.append(limit._replace(name=name))
    return tuple(limits)


def _by_column(text: str) -> dict[str, float]:
    amounts = {}
    for part in text.split(";"):
        match = re.fullmatch(rf"\s*(.*\S)\s*:\s*({_NUMBER})\s*", part)
        if not match or not 0 < float(match[2]) < math.inf or match[1] in amounts:
            raise ValueError("text should name each column once, with an amount above 0, as in heat:5;fan:1")
        amounts[match[1]] = float(match[2])
    return amounts


def _checked_by(parse: Any) -> AfterValidator:
    return AfterValidator(lambda text: parse(text) and text)


def _as_one_text(value: Any) -> Any:
    """From a mapping of columns, or a list of limits."""
    if isinstance(value, Mapping):
        return ";".join(f"{name}:{amount}" for name, amount in value.items())
    return ";".join(map(str, value)) if isinstance(value, list | tuple) else value


_Text = Annotated[str, Field(max_length=MOST_CHARACTERS)]
_Joined = BeforeValidator(_as_one_text)
Amounts = Annotated[Positive | Annotated[_Text, _checked_by(_by_column)] | None, Nullable, _Joined]


class ActionLimitSettings(Settings):
    max_action_change: Amounts = None
    """The most that an action may change in a step, in its own units: one number, or as in `heat:5;fan:1`."""
    max_action_distance: Amounts = None
    """The most that an action may differ from what the logging policy would do, written in the same way."""


class MeasureLimitSettings(Settings):
    measure_limit: Annotated[Annotated[_Text, _checked_by(parse_measure_limits)] | None, Nullable, _Joined] = None
    """A bound on the mean of a measure that the import named, as in `hot<=0.01`. Semicolons separate several."""


def measure_limits_of(settings: Settings, dataset: Manifest) -> tuple[MeasureLimit, ...]:
    return measure_limits_on(settings.group(MeasureLimitSettings).measure_limit, dataset)


def amount_names(dataset: Manifest) -> list[str]:
    """A name for each continuous element of the action."""
    fields = [field for field in dataset.actions if not choices_of(field)]
    return [name for field in fields for name in element_labels(dataset, "action", field)]


def amounts_of(settings: Settings, key: str, dataset: Manifest) -> Sequence[float]:
    """The setting's limit for each of `amount_names`, which is infinite where there is none."""
    value = getattr(settings.group(ActionLimitSettings), key)
    names = amount_names(dataset)
    if value is not None and not names:
        raise OfflineRLError(
            f"{key} limits amounts, and the actions of {dataset.dataset_id} are choices. Leave it out."
        )
    if not isinstance(value, str):
        return [value or math.inf] * len(names)
    amounts = _by_column(value)
    for name in amounts:
        if name not in names:
            raise OfflineRLError(f"{key} names {name!r}, which is no action. Choose from {abbreviated(names, 12)}.")
    return [amounts.get(name, math.inf) for name in names]


def limits_card(settings: Settings, dataset: Manifest) -> dict[str, Any]:
    """A run's limits, for an export's card."""
    card: dict[str, Any] = {}
    for key in ("max_action_change", "max_action_distance"):
        pairs = zip(amount_names(dataset), amounts_of(settings, key, dataset), strict=True)
        card[key] = {name: amount for name, amount in pairs if math.isfinite(amount)}
    return card | {"measures": list(map(str, limits_by_formula(measure_limits_of(settings, dataset), dataset)))}


def limits_by_formula(limits: Sequence[MeasureLimit], dataset: Manifest) -> tuple[MeasureLimit, ...]:
    """Other data may use a measure's name for another formula."""
    return tuple(limit._replace(name=f"({dataset.measures[limit.name]})") for limit in limits)
