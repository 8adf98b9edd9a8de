"""What the values of a log's measured columns are like: their precision, and those that look like no measurement."""

from collections.abc import Iterable, Iterator

import numpy as np

from offline_rl._importer.cells import MOST_CATEGORIES
from offline_rl._importer.columns import columns_of
from offline_rl._importer.rows import MOST_NAMED, RowFile, as_matrix, name_cells
from offline_rl._store.rounding import Rounding

HUGE = 1e12
FLOAT32_MAX = np.float64(np.finfo(np.float32).max)
# What loggers and historians write in place of a reading.
_NINES = (99, 99.9, 999, 999.9, 999.99, 9999, 9999.9, 9999.99, 99999, 999999, 9999999)
SENTINELS = np.array([*_NINES, *(-nines for nines in _NINES), -200, -888, -8888, -32768, -32767, 32767, 65535])


class ColumnSurvey:
    def __init__(self, rows: RowFile, name: str) -> None:
        self.rows = rows
        self.name = name
        self.rounding = Rounding(rows.size(name))
        self.huge_cells: list[str] = []
        self._sentinels: dict[float, str] = {}
        """Where each first occurs."""
        self._low = np.inf
        self._high = -np.inf
        """The range of the values that are no sentinels."""

    def add(self, records: np.ndarray) -> None:
        def place(index: int) -> str:
            return self.rows.place(records["row"][index])

        values = np.ascontiguousarray(records["values"][self.name])
        self.rounding.add(values)
        ordinary = values.ravel()
        largest = np.fmax.reduce(abs(ordinary))
        if largest >= HUGE and len(self.huge_cells) < MOST_NAMED:
            self.huge_cells += name_cells(
                self.name, values, (abs(values) >= HUGE) & (abs(values) <= FLOAT32_MAX), place
            )
        if largest >= min(_NINES):
            is_sentinel = np.isin(values, SENTINELS.astype(values.dtype))
            for value in np.unique(values[is_sentinel]).tolist():
                self._sentinels.setdefault(value, place(np.argwhere(values == value)[0, 0]))
            ordinary = values[~is_sentinel]
        self._low = np.fmin.reduce(ordinary, initial=self._low)
        self._high = np.fmax.reduce(ordinary, initial=self._high)

    def sentinel_faults(self) -> Iterator[str]:
        margin = 3 * (float(self._high) - float(self._low))
        for value, place in self._sentinels.items():
            if margin > 0 and not self._low - margin <= value <= self._high + margin:
                yield (
                    f"{self.name!r} holds {value:.7g} (first on {place}), far from its other values, {self._low:.4g} "
                    f"to {self._high:.4g}; if that marks a missing value, import again with --missing={value:.7g}"
                )


def survey_columns(rows: RowFile) -> dict[str, ColumnSurvey]:
    surveys = {
        name: ColumnSurvey(rows, name)
        for name in columns_of(rows.roles, "observation", "action", "reward")
        if np.dtype(rows.formats[name][0]).kind == "f" and not rows.columns[name].is_text and rows.size(name)
    }
    for block in rows.blocks():
        for survey in surveys.values():
            survey.add(block)
    return surveys


def distinct_values(arrays: Iterable[np.ndarray], size: int) -> list[set[float]] | None:
    """The values that each of a column's elements takes, NaN aside. None if one takes too many for categories."""
    elements: list[set[float]] = [set() for _ in range(size)]
    for array in arrays:
        for known, values in zip(elements, array.reshape(-1, size).T, strict=True):
            known.update(np.unique(values[np.isfinite(values)]).tolist())
            if len(known) > MOST_CATEGORIES:
                return None
    return elements


def copied_action_faults(rows: RowFile) -> Iterator[str]:
    """A logger may write the measured position where the command belongs."""
    names = [
        name for name in columns_of(rows.roles, "observation", "action") if np.dtype(rows.formats[name][0]).kind == "f"
    ]
    observed = [name for name in names if name in rows.roles["observation"] and not rows.columns[name].is_text]
    if not set(rows.roles["action"]) <= set(names) or rows.size(*observed) > 4096 or len(rows) < 8:
        return

    def matrices(records: np.ndarray) -> list[np.ndarray]:
        sides = (rows.roles["action"], observed)
        return [as_matrix([records["values"][name] for name in side], len(records)) for side in sides]

    actions, observations = matrices(rows.records(slice(64)))
    twins = [(observations == action[:, None]).all(axis=0) for action in actions.T]
    if not all(twin.any() for twin in twins):
        return
    places = [twin.argmax() for twin in twins]
    if all(np.array_equal(actions, observations[:, places]) for actions, observations in map(matrices, rows.blocks())):
        yield (
            f"the action equals the observation in all {len(rows):,} rows, so a policy would learn to stand still; "
            "log the command that was sent, or the position that followed"
        )
