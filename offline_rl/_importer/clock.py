"""A log's clock or step counter: its usual step, its gaps, and where it is set back."""

import dataclasses
import re

import numpy as np

from offline_rl._importer.options import SECONDS, Period, flag
from offline_rl._importer.times import TimeColumn, TimeKind
from offline_rl._store.source import BadData

HOUR = 3600
DAY = 86400
_NUMPY_UNITS = {"hour": "h", "day": "D", "month": "M", "year": "Y"}


@dataclasses.dataclass(frozen=True)
class Clock:
    role: str
    name: str
    kind: TimeKind | None
    reading: int
    start: float
    usual_step: float
    is_whole: bool
    is_counter: bool
    is_regular: bool
    repeats: bool
    """Whether a time occurs twice under one label."""
    tie_share: float
    """The share of the rows that have the time of the row before."""
    long_step: float
    """The 90th percentile of the steps."""
    max_gap: float | None
    may_be_set_back: bool = True

    def times(self, records: np.ndarray) -> np.ndarray:
        return records[self.role][:, self.reading]

    def is_past_start(self, records: np.ndarray) -> np.ndarray:
        return self.times(records) >= self.start + (self.usual_step or np.inf)

    def steps(self, records: np.ndarray) -> np.ndarray:
        """The time that really passed from each row to the next."""
        return np.diff(self.times(records)) + self.is_set_back(records) * (HOUR if self.kind == "date" else DAY)

    def is_set_back(self, records: np.ndarray) -> np.ndarray:
        """Between which rows a time of day passes midnight, or a local clock leaves summer time."""
        times = self.times(records)
        steps = np.diff(times)
        if self.may_be_set_back and self.kind == "time of day":
            return steps < -DAY / 2
        set_back = np.zeros(len(steps), bool)
        if self.may_be_set_back and self.kind == "date" and self.usual_step <= HOUR:
            if self.is_regular:
                set_back = (steps <= 0) & (abs(steps + HOUR - self.usual_step) < self.usual_step / 2)
            else:
                set_back = (steps > -HOUR) & (steps < 0)
            set_back[set_back] = self.is_change_night(times[1:][set_back])
        return set_back

    def is_change_night(self, times: np.ndarray) -> np.ndarray:
        """Clocks go back early on a Sunday, in the autumn of either hemisphere."""
        months = times.astype("datetime64[s]").astype("datetime64[M]").astype(int) % 12 + 1
        is_sunday = (times // DAY + 3) % 7 == 6
        return is_sunday & (times % DAY <= 4 * HOUR) & np.isin(months, (3, 4, 9, 10, 11)) & (self.kind == "date")

    def gaps(self, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """In which steps rows are surely missing, and in which they may be."""
        if self.max_gap is not None:
            return steps > self.max_gap, steps > self.max_gap
        if not self.is_regular:
            return steps > 30 * self.long_step, steps > 3 * self.long_step
        is_long = steps > 1.5 * self.usual_step
        if self.is_counter or len(steps) <= 3:
            return is_long, is_long
        # Four equal steps in a row are a slower rate of logging.
        equal = abs(np.diff(steps)) < 0.25 * self.usual_step
        is_slower_rate = np.convolve(equal[:-2] & equal[1:-1] & equal[2:], np.ones(4)) > 0
        return is_long & ~is_slower_rate, is_long

    def periods(self, records: np.ndarray, period: Period) -> np.ndarray:
        """The number of the hour, day, week, month or year that each row is in."""
        # Numbers are dates if they count seconds, or thousandths and so on, since 1970.
        scales = (
            [1] if self.kind == "date" else [scale for scale in (1, 1e3, 1e6, 1e9) if 3e8 < self.start / scale < 5e9]
        )
        if not scales:
            fix = "Cut by length, as in --cut 96."
            raise BadData(f"`--cut {period}` needs dates, and {self.name!r} holds none", fix)
        seconds = self.times(records) // scales[0]
        if period == "week":
            return (seconds // DAY + 3) // 7
        return seconds.astype("datetime64[s]").astype(f"datetime64[{_NUMPY_UNITS[period]}]")

    def describe(self, span: float) -> str:
        if self.kind == "number":
            return f"{span:.6g}"
        unit = next((unit for unit in ("d", "h", "min") if span >= SECONDS[unit]), "s")
        return f"{span / SECONDS[unit]:.4g} {unit}"


def measure_clock(role: str, column: TimeColumn, sample: np.ndarray, max_gap: str | None) -> Clock:
    reading = column.reading()
    times = sample[role][:, reading]
    labels = sample["episode"]
    logged_steps = np.diff(times)[np.diff(labels) == 0]
    order = np.lexsort((times, labels))
    sorted_steps = np.diff(times[order])[np.diff(labels[order]) == 0]
    # Times that start again with each episode say nothing once they are sorted together.
    mostly_rises = (logged_steps < 0).sum() * 4 <= (logged_steps > 0).sum()
    steps = logged_steps[logged_steps > 0] if mostly_rises else sorted_steps[sorted_steps > 0]
    usual_step, long_step = np.quantile(steps, [0.5, 0.9], method="lower").tolist() if len(steps) else (0.0, np.inf)
    is_counter = usual_step == 1 and not (steps % 1).any()
    return Clock(
        role,
        column.name,
        column.kind,
        reading,
        start=float(np.fmin.reduce(times)),
        usual_step=usual_step,
        is_whole=not np.nan_to_num(times % 1).any(),
        is_counter=is_counter,
        is_regular=is_counter or (usual_step > 0 and _keeps_a_beat(steps / usual_step)),
        repeats=bool((sorted_steps == 0).any()),
        tie_share=float((logged_steps == 0).mean()) if len(logged_steps) else 0.0,
        long_step=long_step,
        max_gap=None if max_gap is None else duration("max_gap", max_gap, column),
    )


def _keeps_a_beat(beats: np.ndarray) -> bool:
    """Whether most steps take one beat, and nearly all of the others a whole number of beats or a long pause."""
    on_the_beat = (abs(beats - beats.round()) < 0.25) & (beats > 0.5)
    return bool((abs(beats - 1) < 0.25).mean() >= 0.6 and (on_the_beat | (beats > 5)).mean() >= 0.98)


def duration(option: str, text: str, column: TimeColumn) -> float:
    if text == "none":
        return np.inf
    number, unit = re.findall(r"([\d.]+)\s*(\w*)", text)[0]
    if bool(unit) == (column.kind == "number"):
        form = "a number in its own units" if unit else "a unit, as in 90s, 15min, 2h or 3d"
        raise BadData(f"{flag(option)} {text} does not fit {column.name!r}", f"Give it {form}.")
    return float(number) * SECONDS.get(unit, 1)
