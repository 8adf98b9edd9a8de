"""What a column's values are like, gathered as they are read."""

from collections.abc import Iterator

import numpy as np

from offline_rl._importer.cells import MOST_CATEGORIES, Place
from offline_rl._store.rounding import Rounding

HUGE = 1e12
MOST_NAMED = 5
FLOAT32_MAX = float(np.finfo(np.float32).max)
# What loggers and historians write in place of a reading.
_NINES = (99, 99.9, 999, 999.9, 999.99, 9999, 9999.9, 9999.99, 99999, 999999, 9999999)
SENTINELS = np.array([*_NINES, *(-nines for nines in _NINES), -200, -888, -8888, -32768, -32767, 32767, 65535])


class Tally:
    def __init__(self, size: int, counts_values: bool) -> None:
        self.rounding = Rounding(size)
        self.values: list[set[float]] | None = [set() for _ in range(size)] if counts_values else None
        """Each element's distinct values, until one has too many."""
        self.whole = True
        self.huge: list[str] = []
        self._sentinels: dict[float, str] = {}
        self._low, self._high = np.inf, -np.inf
        """The range of the values that are no sentinels."""

    def add(self, name: str, values: np.ndarray, place: Place) -> None:
        flat = values.reshape(len(values), -1)
        self.rounding.add(flat)
        if self.values is not None:
            for element, known in enumerate(self.values):
                found = np.unique(flat[:, element])
                found = found[np.isfinite(found)]
                self.whole &= not (found % 1).any()
                known.update(found[: MOST_CATEGORIES + 1].tolist())
            if max(map(len, self.values)) > MOST_CATEGORIES:
                self.values = None
        low, high = float(np.fmin.reduce(flat.ravel())), float(np.fmax.reduce(flat.ravel()))
        if max(-low, high) >= HUGE and len(self.huge) < MOST_NAMED:
            self.huge += named_cells(name, values, (abs(values) >= HUGE) & (abs(values) <= FLOAT32_MAX), place)
        if max(-low, high) >= min(_NINES) and (marked := np.isin(flat, SENTINELS.astype(flat.dtype))).any():
            for value in np.unique(flat[marked]).tolist():
                self._sentinels.setdefault(value, place(int((flat == value).any(axis=1).argmax())))
            low, high = (float(pick.reduce(flat[~marked], initial=np.nan)) for pick in (np.fmin, np.fmax))
        self._low, self._high = np.fmin(self._low, low), np.fmax(self._high, high)

    def sentinel_faults(self, name: str) -> Iterator[str]:
        low, high = self._low, self._high
        for value, place in self._sentinels.items():
            if low < high and not low - 3 * (high - low) <= value <= high + 3 * (high - low):
                yield (
                    f"{name!r} holds {value:.7g} (first on {place}), far from its other values, {low:.4g} to "
                    f"{high:.4g}; if that marks a missing value, import again with --missing={value:.7g}"
                )


def named_cells(name: str, values: np.ndarray, where: np.ndarray, place: Place) -> list[str]:
    return [
        f"{place(at[0])}, column {name!r}{at[1:].tolist() or ''} "
        f"{'is empty or NaN' if values[*at] != values[*at] else f'holds {values[*at]}'}"
        for at in np.argwhere(where)[:MOST_NAMED]
    ]
