"""Noticing where float32, which keeps about seven digits, loses what a large number says."""

from collections.abc import Iterator, Sequence

import numpy as np

SMALLEST_AT_RISK = 1e3
MOST_ERROR = 1e-3
"""As a share of a feature's range."""
MOST_MERGED = 0.05
"""The share of the changes from one row to the next that may vanish."""


def extremes(flat: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The least and the greatest of each column of [rows, columns], NaN aside."""
    if flat.shape[1] < 64:
        flat = np.asfortranarray(flat)  # NumPy is otherwise slow to reduce a few columns of many rows.
    return np.fmin.reduce(flat), np.fmax.reduce(flat)


class Rounding:
    """Follows one array's elements through its rows."""

    def __init__(self, size: int) -> None:
        self.low = np.full(size, np.inf)
        self.high = np.full(size, -np.inf)
        self.error = np.zeros(size)
        self._changes = np.zeros(size)
        self._merged = np.zeros(size)

    @np.errstate(all="ignore")
    def add(self, values: np.ndarray) -> None:
        flat = values.reshape(len(values), len(self.low))
        low, high = extremes(flat)
        self.low = np.fmin(self.low, low)
        self.high = np.fmax(self.high, high)
        if flat.dtype == np.float32 or max(-self.low.min(), self.high.max()) < SMALLEST_AT_RISK:
            return
        rounded = flat.astype(np.float32)
        self.error = np.fmax(self.error, np.fmax.reduce(abs(rounded - flat.astype(np.float64))))
        changed = flat[1:] != flat[:-1]
        self._changes += changed.sum(axis=0)
        self._merged += (changed & (rounded[1:] == rounded[:-1])).sum(axis=0)

    @np.errstate(all="ignore")
    def lost(self) -> np.ndarray:
        """For each element, whether rounding harms it."""
        size = np.maximum(-self.low, self.high)
        width = self.high - self.low
        harmed = (self.error > MOST_ERROR * width) | (self._merged > MOST_MERGED * self._changes)
        varies = width > 1e-13 * size  # Less is float64's own noise around a constant.
        return harmed & varies & (size >= SMALLEST_AT_RISK) & np.isfinite(self.error + width)

    @np.errstate(all="ignore")
    def offsets(self) -> np.ndarray:
        """The whole number in the middle of each element's range, where rounding harms it and that helps."""
        middle = ((self.low + self.high) / 2).round()
        return np.where(self.lost() & (abs(middle) > self.high - self.low), middle, 0.0)

    def faults(self, names: Sequence[str], cure: str, among: np.ndarray | bool = True) -> Iterator[str]:
        for at in np.flatnonzero(self.lost() & among)[:5]:
            yield (
                f"precision lost in {names[at]}: it runs from {self.low[at]:.12g} to {self.high[at]:.12g}, and "
                f"float32 rounds it by up to {self.error[at]:.3g}; {cure}"
            )
