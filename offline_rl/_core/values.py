"""Value types shared by settings and profiles, and the wording of their validation errors."""

from collections.abc import Mapping
from decimal import Decimal, InvalidOperation
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from offline_rl._core.errors import OfflineRLError


def _whole_number(value: Any) -> Any:
    """Let `1e6` be an integer."""
    if not isinstance(value, str):
        return value
    try:
        number = Decimal(value)
    except InvalidOperation:
        return value
    is_whole = number.is_finite() and number.adjusted() < 20 and number == number.to_integral_value()
    return int(number) if is_whole else value


def none_word(value: Any) -> Any:
    return None if isinstance(value, str) and value.strip().lower() in ("", "null", "none", "~") else value


def _lower(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


Whole = BeforeValidator(_whole_number)
Nullable = BeforeValidator(none_word)
AnyCase = BeforeValidator(_lower)

Count = Annotated[int, Field(ge=0, le=10**12), Whole]
PositiveCount = Annotated[int, Field(ge=1, le=10**12), Whole]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
OptionalText = Annotated[str | None, Nullable]


class Strict(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)


Model = TypeVar("Model", bound=Strict)


def validated(model: type[Model], values: Mapping[str, Any], origins: Mapping[str, str]) -> Model:
    """Build the model, or name the first wrong value, where it came from and what it means."""
    try:
        return model.model_validate(values)
    except ValidationError as error:
        problems = [(problem["loc"][:1], problem["msg"].removeprefix("Value error, ")) for problem in error.errors()]
    where, first_reason = problems[0]
    if not where:  # A check of several values together.
        raise OfflineRLError(first_reason)
    key = str(where[0])
    reasons = ", or ".join(reason[0].lower() + reason[1:] for place, reason in problems if place == where)
    message = f"{key}={values.get(key)} ({origins.get(key, 'not set')}) is not valid: {reasons}."
    meaning = model.model_fields[key].description if key in model.model_fields else None
    raise OfflineRLError(f"{message} {key}: {meaning}" if meaning else message)


def odd(value: int) -> int:
    if value % 2 == 0:
        raise ValueError("it must be odd")
    return value
