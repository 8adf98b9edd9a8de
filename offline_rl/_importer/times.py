"""A time column as numbers: seconds for dates and times of day, and other numbers as they are."""

import contextlib
import datetime
import functools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offline_rl._importer.cells import Place, as_numpy, cast, distinct
from offline_rl._importer.numbers import parse_number
from offline_rl._schema.codec import NO_VALUE
from offline_rl._store.source import BadData

_EITHER = ("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%d.%m.%Y", "%d.%m.%y", "%Y-%m", "%a %b %d %Y")
_NAMED = ("%d %b %Y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y", "%b %d %Y", "%d-%b-%Y", "%d-%b-%y")
_DAY_FIRST = (*_EITHER, *_NAMED, "%d/%m/%Y", "%d-%m-%Y", "%d/%m/%y")
_MONTH_FIRST = (*_EITHER, *_NAMED, "%m/%d/%Y", "%m-%d-%Y", "%m/%d/%y")
_DATE_AND_CLOCK = r"^\s*(?P<date>.*?)[ T_,]*(?P<clock>\d{1,2}:\d\d.*)?$"
_CLOCK = re.compile(
    r"(\d+):(\d\d)(?::(\d\d(?:[.,]\d+)?))?\s*(?:([ap])\.?m\.?)?\s*(?:z|utc|gmt)?(?:([+-]\d\d):?(\d\d)?)?"
)
FORMAT_HINT = "Say how it is written, as in `--time-format '%d/%m/%Y %H:%M'`, or name another column with --time."

Kind = Literal["number", "date", "time of day"]


class TimeReader:
    """Gives two readings of each row, with the day first and with the month first, until the dates rule one out."""

    def __init__(self, name: str, form: str | None) -> None:
        self.name, self.form = name, form
        self.kind: Kind | None = None
        self.readings = [0, 1]
        self.example = ""
        self._orders_differ = False
        self._low, self._high = np.full(2, np.inf), np.full(2, -np.inf)

    def read(self, parts: Sequence[Any], may_be_blank: np.ndarray, place: Place) -> np.ndarray:
        """[rows, 2]. Two parts are a date and a time of day."""
        cells = parts[0] if len(parts) == 1 else pc.binary_join_element_wise(*map(_as_text, parts), " ")
        kind, times = self._parsed(cells)
        times = np.broadcast_to(times.reshape(len(times), -1), (len(times), 2))
        self.kind, self.example = self.kind or kind, self.example or str(cells[0])
        unread = (~np.isfinite(times) | (kind != self.kind)) & ~may_be_blank[:, None]
        if not (readings := [reading for reading in self.readings if not unread[:, reading].any()]):
            at = max(int(unread[:, reading].argmax()) for reading in self.readings)
            if str(cells[at]).strip().lower() in (*NO_VALUE, "none", "nat"):
                raise BadData(f"{place(at)}, column {self.name!r} is empty", "Fill in its time, or remove the row.")
            raise BadData(f"{place(at)}, column {self.name!r} holds {str(cells[at])!r}, not a time", FORMAT_HINT)
        self.readings = readings
        if len(readings) == 2 and not np.array_equal(times[:, 0], times[:, 1], equal_nan=True):
            self._orders_differ |= not np.array_equal(*times.argsort(axis=0, kind="stable").T)
        self._low, self._high = np.fmin(self._low, np.fmin.reduce(times)), np.fmax(self._high, np.fmax.reduce(times))
        return times

    def reading(self) -> int:
        """Of two that put the rows in the same order, the one with no leaps of a month between days."""
        if len(self.readings) == 2 and self._orders_differ:
            fault = f"the dates in {self.name!r}, such as {self.example}, may have the day or the month first"
            raise BadData(fault, FORMAT_HINT)
        return min(self.readings, key=lambda reading: self._high[reading] - self._low[reading])

    def _parsed(self, cells: Any) -> tuple[Kind, np.ndarray]:
        if isinstance(cells, np.ndarray) and cells.dtype.kind in "mM":
            is_date = cells.dtype.kind == "M"
            return "date" if is_date else "number", (
                cells - np.datetime64(0, "s") if is_date else cells
            ) / np.timedelta64(1, "s")
        if self.form:
            return "date", _each(_as_text(cells), functools.partial(_date, (self.form,)))
        if isinstance(cells, np.ndarray):
            return "number", cells.astype(np.float64)
        if (plain := cast(cells, pa.float64())) is not None:
            return "number", as_numpy(plain)
        for zone in (None, "UTC"):
            if (plain := cast(cells, pa.timestamp("us", zone))) is not None:
                return "date", as_numpy(plain.cast(pa.int64())) / 1e6
        first = next((text for text in distinct(cells.slice(0, 100))[0] if text), "")
        if math.isfinite(_attempt(_number, first)):
            return "number", _each(cells, _number)
        parts = pc.extract_regex(cells.fill_null(""), _DATE_AND_CLOCK)
        clock = _each(parts.field("clock"), _seconds)
        if _CLOCK.fullmatch(first.lower()):
            return "time of day", _each(cells, lambda text: _seconds(text or "?"))
        days = [_each(parts.field("date"), functools.partial(_date, forms)) for forms in (_DAY_FIRST, _MONTH_FIRST)]
        if np.isnan(times := np.stack(days, axis=1) + clock[:, None]).all():
            return "date", _each(cells, lambda text: _timestamp(datetime.datetime.fromisoformat(text)))
        return "date", times


def _as_text(cells: Any) -> Any:
    if isinstance(cells, np.ndarray) and cells.dtype.kind == "M":
        return pa.array(np.datetime_as_string(cells, "D"))
    return pa.array(cells).cast(pa.string()) if isinstance(cells, np.ndarray) else cells


def _each(cells: Any, parse: Callable[[str], float]) -> np.ndarray:
    texts, positions = distinct(cells)
    return np.array([_attempt(parse, text) for text in texts])[positions]


def _attempt(parse: Callable[[str], float], text: str) -> float:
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
    """A time of day, less its offset from UTC. No text is midnight."""
    if not (match := _CLOCK.fullmatch(text.lower() or "0:00")):
        return math.nan
    hour, minute, second, half, zone_hours, zone_minutes = match.groups("")
    hours = int(hour) % 12 + 12 * (half == "p") if half else int(hour)
    zone = 3600 * int(zone_hours or 0) + 60 * int(zone_minutes or 0) * (-1 if zone_hours.startswith("-") else 1)
    return 3600 * hours + 60 * int(minute) + float(second.replace(",", ".") or 0) - zone


def is_time_of_day(cells: Any) -> bool:
    return not isinstance(cells, np.ndarray) and _CLOCK.fullmatch(str(cells[0]).strip().lower()) is not None
