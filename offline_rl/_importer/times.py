"""A time column as numbers: seconds for dates and times of day, and other numbers as they are."""

import contextlib
import dataclasses
import datetime
import functools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offline_rl._importer.cells import Place, as_numpy, distinct, try_cast
from offline_rl._importer.numbers import parse_number
from offline_rl._schema.codec import NO_VALUE
from offline_rl._store.source import BadData

_UNAMBIGUOUS = (
    *("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%d.%m.%Y", "%d.%m.%y", "%Y-%m", "%a %b %d %Y"),
    *("%d %b %Y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y", "%b %d %Y", "%d-%b-%Y", "%d-%b-%y"),
)
_DAY_FIRST = (*_UNAMBIGUOUS, "%d/%m/%Y", "%d-%m-%Y", "%d/%m/%y")
_MONTH_FIRST = (*_UNAMBIGUOUS, "%m/%d/%Y", "%m-%d-%Y", "%m/%d/%y")
_DATE_AND_CLOCK = r"^\s*(?P<date>.*?)[ T_,]*(?P<clock>\d{1,2}:\d\d.*)?$"
_CLOCK = re.compile(
    r"(\d+):(\d\d)(?::(\d\d(?:[.,]\d+)?))?\s*(?:([ap])\.?m\.?)?\s*(?:z|utc|gmt)?(?:([+-]\d\d):?(\d\d)?)?"
)
_FORMAT_HINT = "Say how it is written, as in `--time-format '%d/%m/%Y %H:%M'`, or name another column with --time."

TimeKind = Literal["number", "date", "time of day"]


@dataclasses.dataclass(frozen=True)
class TimeColumn:
    """What is known of a time so far. Each row has two readings: with the day first, and with the month first."""

    name: str
    kind: TimeKind | None = None
    readings: tuple[int, ...] = (0, 1)
    """Those that every date so far allows."""
    orders_differ: bool = False
    example: str = ""
    earliest: tuple[float, ...] = (math.inf, math.inf)
    latest: tuple[float, ...] = (-math.inf, -math.inf)

    def reading(self) -> int:
        """Of two that put the rows in the same order, the one with no leaps of a month between days."""
        if len(self.readings) == 2 and self.orders_differ:
            fault = f"the dates in {self.name!r}, such as {self.example}, may have the day or the month first"
            raise BadData(fault, _FORMAT_HINT)
        return min(self.readings, key=lambda reading: self.latest[reading] - self.earliest[reading])


def read_times(
    column: TimeColumn, parts: Sequence[Any], form: str | None, may_be_blank: np.ndarray, place: Place
) -> tuple[np.ndarray, TimeColumn]:
    """Both readings, [rows, 2], and what is known of the column after them. Two parts are a date and a time of day."""
    cells = parts[0] if len(parts) == 1 else pc.binary_join_element_wise(*map(_as_text, parts), " ")
    kind, times = _parse(cells, form)
    times = np.broadcast_to(times.reshape(len(times), -1), (len(times), 2))
    unread = [(~np.isfinite(each) | (column.kind not in (None, kind))) & ~may_be_blank for each in times.T]
    readings = tuple(reading for reading in column.readings if not unread[reading].any())
    if not readings:
        row = max(int(unread[reading].argmax()) for reading in column.readings)
        if str(cells[row]).strip().lower() in (*NO_VALUE, "none", "nat"):
            raise BadData(f"{place(row)}, column {column.name!r} is empty", "Fill in its time, or remove the row.")
        raise BadData(f"{place(row)}, column {column.name!r} holds {str(cells[row])!r}, not a time", _FORMAT_HINT)
    is_ambiguous = len(readings) == 2 and not np.array_equal(times[:, 0], times[:, 1], equal_nan=True)
    orders_differ = is_ambiguous and not np.array_equal(*times.argsort(axis=0, kind="stable").T)
    return times, TimeColumn(
        column.name,
        column.kind or kind,
        readings,
        column.orders_differ or orders_differ,
        column.example or str(cells[0]),
        tuple(np.fmin(column.earliest, list(map(np.fmin.reduce, times.T))).tolist()),
        tuple(np.fmax(column.latest, list(map(np.fmax.reduce, times.T))).tolist()),
    )


def is_time_of_day(cells: Any) -> bool:
    return not isinstance(cells, np.ndarray) and _CLOCK.fullmatch(str(cells[0]).strip().lower()) is not None


def _parse(cells: Any, form: str | None) -> tuple[TimeKind, np.ndarray]:
    numpy_kind = cells.dtype.kind if isinstance(cells, np.ndarray) else None
    if numpy_kind == "M":
        return "date", (cells - np.datetime64(0, "s")) / np.timedelta64(1, "s")
    if numpy_kind == "m":
        return "number", cells / np.timedelta64(1, "s")
    if form:
        return "date", _parse_each(_as_text(cells), functools.partial(_date, [form]))
    if numpy_kind:
        return "number", cells.astype(np.float64)
    plain = try_cast(cells, pa.float64())
    if plain is not None:
        return "number", as_numpy(plain)
    for zone in (None, "UTC"):
        moments = try_cast(cells, pa.timestamp("us", zone))
        if moments is not None:
            return "date", as_numpy(moments.cast(pa.int64())) / 1e6

    first = next(filter(None, distinct(cells.slice(0, 100))[0]), "")
    if math.isfinite(_or_nan(_number, first)):
        return "number", _parse_each(cells, _number)
    if _CLOCK.fullmatch(first.lower()):
        return "time of day", _parse_each(cells, _seconds)
    parts = pc.extract_regex(cells.fill_null(""), _DATE_AND_CLOCK)
    days = [_parse_each(parts.field("date"), functools.partial(_date, forms)) for forms in (_DAY_FIRST, _MONTH_FIRST)]
    seconds = _parse_each(parts.field("clock"), lambda text: _seconds(text or "0:00"))
    times = np.stack(days, axis=1) + seconds[:, None]
    if np.isnan(times).all():
        return "date", _parse_each(cells, lambda text: _timestamp(datetime.datetime.fromisoformat(text)))
    return "date", times


def _as_text(cells: Any) -> Any:
    if not isinstance(cells, np.ndarray):
        return cells
    return pa.array(np.datetime_as_string(cells, "D") if cells.dtype.kind == "M" else cells).cast(pa.string())


def _parse_each(cells: Any, parse: Callable[[str], float]) -> np.ndarray:
    texts, positions = distinct(cells)
    return np.array([_or_nan(parse, text) for text in texts])[positions]


def _or_nan(parse: Callable[[str], float], text: str) -> float:
    try:
        return parse(text)
    except (ValueError, re.error):
        return math.nan


def _number(text: str) -> float:
    return parse_number(text, "," if "," in text and "." not in text else ".")


def _timestamp(moment: datetime.datetime) -> float:
    return moment.replace(tzinfo=moment.tzinfo or datetime.UTC).timestamp()


def _date(forms: Sequence[str], text: str) -> float:
    for form in forms:
        with contextlib.suppress(ValueError):
            return _timestamp(datetime.datetime.strptime(text, form))
    return math.nan


@functools.lru_cache(2**11)
def _seconds(text: str) -> float:
    """A time of day, less its offset from UTC."""
    match = _CLOCK.fullmatch(text.lower())
    if not match:
        return math.nan
    hour, minute, second, half, zone_hours, zone_minutes = match.groups("")
    hours = int(hour) % 12 + 12 * (half == "p") if half else int(hour)
    zone_sign = -1 if zone_hours.startswith("-") else 1
    zone = 3600 * int(zone_hours or 0) + 60 * int(zone_minutes or 0) * zone_sign
    return 3600 * hours + 60 * int(minute) + float(second.replace(",", ".") or 0) - zone
