"""A time column as numbers. It only puts rows in order, so any reading that gives the same order will do."""

import contextlib
import datetime
import functools
from collections.abc import Callable

import numpy as np

from offline_rl._data.episodes import BadData
from offline_rl._data.tables.numbers import parse_number

_DATES = ("%Y/%m/%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d-%m-%Y", "%m-%d-%Y", "%d %b %Y", "%b %d, %Y")
_CLOCKS = ("%H:%M:%S", "%H:%M:%S.%f", "%H:%M", "%I:%M:%S %p", "%I:%M %p")
_FORMATS = (*_DATES, *_CLOCKS, *(f"{date} {clock}" for date in _DATES for clock in _CLOCKS))
_FIX = "Write dates as in 2024-03-14 09:00:00, or pass `--time none` if the rows are already in order."


def _number(text: str) -> float:
    return parse_number(text, "," if "," in text and "." not in text else ".")


def _date(form: str | None, text: str) -> float:
    moment = datetime.datetime.strptime(text, form) if form else datetime.datetime.fromisoformat(text)
    return moment.replace(tzinfo=moment.tzinfo or datetime.UTC).timestamp()


class TimeReader:
    """The first chunk decides how the column is written."""

    def __init__(self, name: str, row_word: str) -> None:
        self.name, self.row_word = name, row_word
        self.parsers: list[Callable[[str], float]] = [
            _number,
            *(functools.partial(_date, f) for f in (None, *_FORMATS)),
        ]

    def read(self, values: np.ndarray, rows: np.ndarray) -> np.ndarray:
        with contextlib.suppress(ValueError, TypeError):
            if np.isfinite(times := values.astype(np.float64)).all():
                return times
        readings = [(parser, _prefix(parser, values)) for parser in self.parsers]
        if not (whole := [(parser, times) for parser, times in readings if len(times) == len(values)]):
            at = max(len(times) for _, times in readings)
            raise BadData(
                f"{self.row_word} {rows[at]}, column {self.name!r} holds {str(values[at])!r}, not a time", _FIX
            )
        if len({times.argsort(kind="stable").tobytes() for _, times in whole}) > 1:
            raise BadData(f"the dates in {self.name!r}, such as {values[0]}, may have the day or the month first", _FIX)
        self.parsers = [whole[0][0]]
        return whole[0][1]


def _prefix(parser: Callable[[str], float], values: np.ndarray) -> np.ndarray:
    """The times up to the first value that the parser cannot read."""
    times = []
    with contextlib.suppress(ValueError):
        for value in values:
            if not np.isfinite(time := parser(str(value))):
                break
            times.append(time)
    return np.array(times)
