"""Noticing where float32, which keeps about seven digits, loses what a large number says."""

from collections.abc import Iterator, Sequence

import numpy as np

from offline_rl._schema.codec import element_labels
from offline_rl._schema.manifest import Description
from offline_rl._store.source import Episode

SMALLEST_AT_RISK = 1e3
MOST_ERROR = 1e-3
"""As a share of a feature's range."""
MOST_MERGED = 0.05
"""The share of the changes from one row to the next that may vanish."""


def extremes(flat: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The least and the greatest of each column of [rows, columns], NaN aside."""
    # NumPy is slow to reduce a few columns of many rows.
    values, axis = (np.ascontiguousarray(flat.T), 1) if flat.shape[1] < 64 else (flat, 0)
    return np.fmin.reduce(values, axis), np.fmax.reduce(values, axis)


class Rounding:
    """Follows one array's elements through its rows."""

    def __init__(self, size: int) -> None:
        self.low, self.high = np.full(size, np.inf), np.full(size, -np.inf)
        self.error, self._changes, self._merged = np.zeros(size), np.zeros(size), np.zeros(size)

    def add(self, values: np.ndarray) -> None:
        flat = values.reshape(len(values), len(self.low))
        low, high = extremes(flat)
        self.low, self.high = np.fmin(self.low, low), np.fmax(self.high, high)
        if flat.dtype == np.float32 or max(-self.low.min(), self.high.max()) < SMALLEST_AT_RISK:
            return
        with np.errstate(all="ignore"):
            rounded = flat.astype(np.float32)
            self.error = np.fmax(self.error, np.fmax.reduce(abs(rounded - flat.astype(np.float64))))
        changed = flat[1:] != flat[:-1]
        self._changes += changed.sum(axis=0)
        self._merged += (changed & (rounded[1:] == rounded[:-1])).sum(axis=0)

    def lost(self) -> np.ndarray:
        """For each element, whether rounding harms it."""
        with np.errstate(all="ignore"):
            size, width = np.maximum(-self.low, self.high), self.high - self.low
            harmed = (self.error > MOST_ERROR * width) | (self._merged > MOST_MERGED * self._changes)
            # A width below this is float64's own noise around a constant.
            return harmed & (size >= SMALLEST_AT_RISK) & (width > 1e-13 * size) & np.isfinite(self.error + width)

    def offsets(self) -> np.ndarray:
        """The whole number in the middle of each element's range, where rounding harms it and that helps."""
        with np.errstate(all="ignore"):
            middle = ((self.low + self.high) / 2).round()
            return np.where(self.lost() & (abs(middle) > self.high - self.low), middle, 0.0)

    def faults(self, names: Sequence[str], cure: str, among: np.ndarray | bool = True) -> Iterator[str]:
        for at in np.flatnonzero(self.lost() & among)[:5]:
            yield (
                f"precision lost in {names[at]}: it runs from {self.low[at]:.12g} to {self.high[at]:.12g}, and "
                f"float32 rounds it by up to {self.error[at]:.3g}; {cure}"
            )


class FieldRounding:
    """Follows the boxes of a source whose values must stay as its environment gives them."""

    CURE = (
        "subtract a constant from it in the environment and the data, or pass the arrays to "
        "offline_rl.import_arrays, which does so and keeps its digits"
    )

    def __init__(self, description: Description) -> None:
        self.description = description
        self.boxes = [
            (root, position, field, Rounding(field.size))
            for root, fields in (("observation", description.observations), ("action", description.actions))
            for position, field in enumerate(fields)
            if field.kind == "box"
        ]

    def add(self, episode: Episode) -> None:
        for root, position, _, rounding in self.boxes:
            values = np.asarray(getattr(episode, f"{root}s")[position])
            if values.dtype != np.float32:
                rounding.add(values.astype(np.float64, copy=False))

    def faults(self) -> Iterator[str]:
        for root, _, field, rounding in self.boxes:
            yield from rounding.faults(element_labels(self.description, root, field), self.CURE)
