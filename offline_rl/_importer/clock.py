"""A log's clock or step counter: its usual step, its gaps, and where it is set back."""

import re

import numpy as np

from offline_rl._importer.options import SECONDS, Period
from offline_rl._importer.times import TimeReader
from offline_rl._store.source import BadData

HOUR, DAY = 3600, 86400
_UNITS = {"hour": "h", "day": "D", "month": "M", "year": "Y"}


class Clock:
    def __init__(self, role: str, reader: TimeReader, sample: np.ndarray, max_gap: str | None = None) -> None:
        self.role, self.name, self.kind, self._reading = role, reader.name, reader.kind, reader.reading()
        self.may_be_set_back = True
        times = self.times(sample)
        self.first = float(np.fmin.reduce(times))
        self.whole = not np.nan_to_num(times % 1).any()

        same = np.diff(sample["episode"]) == 0
        order = np.lexsort((times, sample["episode"]))
        in_order = np.diff(times[order])[np.diff(sample["episode"][order]) == 0]
        self.repeats = bool((in_order == 0).any())
        """Whether a time occurs twice under one label."""
        ticks = np.diff(times)[same]
        self.tie_share = float((ticks == 0).mean()) if len(ticks) else 0.0
        # Times that start again with each episode say nothing once they are sorted together.
        ticks = ticks[ticks > 0] if (ticks < 0).sum() * 4 <= (ticks > 0).sum() else in_order[in_order > 0]
        self.usual = float(np.quantile(ticks, 0.5, method="lower")) if len(ticks) else 0.0
        self.is_counter = self.usual == 1 and not (ticks % 1).any()

        ratios = ticks / (self.usual or 1)
        on_the_beat = (abs(ratios - ratios.round()) < 0.25) & (ratios > 0.5)
        self.is_regular = self.is_counter or bool(
            len(ticks) and (abs(ratios - 1) < 0.25).mean() >= 0.6 and (on_the_beat | (ratios > 5)).mean() >= 0.98
        )
        long = float(np.quantile(ticks, 0.9, method="lower")) if len(ticks) else np.inf
        self.suspect, self.limit = (1.5 * self.usual,) * 2 if self.is_regular else (3 * long, 30 * long)
        self._limit_is_given = max_gap is not None
        if max_gap is not None:
            self.suspect = self.limit = self._duration(max_gap)

    def times(self, records: np.ndarray) -> np.ndarray:
        return records[self.role][:, self._reading]

    def is_past_start(self, records: np.ndarray) -> np.ndarray:
        return self.times(records) >= self.first + (self.usual or np.inf)

    def ticks(self, records: np.ndarray) -> np.ndarray:
        """From each row to the next, as it really passed."""
        ticks = np.diff(self.times(records))
        return ticks + self.set_back(records) * (HOUR if self.kind == "date" else DAY)

    def set_back(self, records: np.ndarray) -> np.ndarray:
        """Where a time of day passes midnight, or a local clock leaves summer time."""
        times = self.times(records)
        ticks, found = np.diff(times), np.zeros(len(times) - 1, bool)
        if self.may_be_set_back and self.kind == "time of day":
            return ticks < -DAY / 2
        if self.may_be_set_back and self.kind == "date" and self.usual <= HOUR:
            fits = abs(ticks + HOUR - self.usual) < self.usual / 2 if self.is_regular else (ticks > -HOUR) & (ticks < 0)
            at = np.flatnonzero(fits & (ticks <= 0))
            found[at] = self.on_change_night(times[at + 1])
        return found

    def on_change_night(self, times: np.ndarray) -> np.ndarray:
        """Clocks go back early on a Sunday, in the autumn of either hemisphere."""
        months = times.astype("datetime64[s]").astype("datetime64[M]").astype(int) % 12 + 1
        is_sunday = (times // DAY + 3) % 7 == 6
        return is_sunday & (times % DAY <= 4 * HOUR) & np.isin(months, (3, 4, 9, 10, 11)) & (self.kind == "date")

    def gaps(self, ticks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where rows are surely missing, and where else they may be."""
        sure = ticks > self.limit
        if self.is_regular and not self.is_counter and not self._limit_is_given and len(ticks) > 3:
            # Four equal steps in a row are a slower rate of logging.
            equal = abs(np.diff(ticks)) < 0.25 * self.usual
            sure &= np.convolve(equal[:-2] & equal[1:-1] & equal[2:], np.ones(4)) == 0
        return sure, (ticks > self.suspect) & ~sure

    def periods(self, records: np.ndarray, period: Period) -> np.ndarray:
        """The number of the hour, day, week, month or year that each row is in."""
        times = self.times(records)
        scale = next((s for s in (1, 1e3, 1e6, 1e9) if self.kind == "number" and 3e8 < self.first / s < 5e9), 1)
        if self.kind != "date" and not 3e8 < self.first / scale < 5e9:
            raise BadData(
                f"`--cut {period}` needs dates, and {self.name!r} holds none", "Cut by length, as in --cut 96."
            )
        if period == "week":
            return (times / scale // DAY + 3) // 7
        return (times // scale).astype("datetime64[s]").astype(f"datetime64[{_UNITS[period]}]")

    def span(self, amount: float) -> str:
        if self.kind == "number":
            return f"{amount:.6g}"
        unit = next((unit for unit in ("d", "h", "min") if amount >= SECONDS[unit]), "s")
        return f"{amount / SECONDS[unit]:.4g} {unit}"

    def _duration(self, text: str) -> float:
        if text == "none":
            return np.inf
        number, unit = re.findall(r"([\d.]+)\s*(\w*)", text)[0]
        if bool(unit) == (self.kind == "number"):
            form = "a number in its own units" if unit else "a unit, as in 90s, 15min, 2h or 3d"
            raise BadData(f"--max-gap {text} does not fit {self.name!r}", f"Give it {form}.")
        return float(number) * SECONDS.get(unit, 1)
