"""Observations as a log wrote them, for a policy in Python; and its actions in the log's own codes."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from offline_rl._core.errors import OfflineRLError
from offline_rl._importer import numbers
from offline_rl._schema import codec as coding
from offline_rl._schema.manifest import Coding, LoggedColumn
from offline_rl._schema.spaces import SpaceField


class LoggedValues:
    """Does to each observation what `import` did to the log. To fill forward, it remembers single observations."""

    def __init__(self, log: Coding, fields: Sequence[SpaceField]) -> None:
        self.log, self.fields = log, fields
        self.reset()

    def reset(self) -> None:
        self._recent: dict[str, np.ndarray] = {}

    def stored(self, observation: Any) -> list[np.ndarray]:
        """One array for each field, with whatever axes of rows and frames the observation has."""
        columns = self.log.observations
        arrays = [_numbers(column, cells) for column, cells in zip(columns, self._cells(observation), strict=True)]
        leads = {a.shape[: max(a.ndim - len(c.shape), 0)] for a, c in zip(arrays, columns, strict=True)}
        if len(leads) > 1:
            raise OfflineRLError("The observation's columns differ in their number of rows. Give each the same.")
        (lead,) = leads
        rows = [
            self._known(c, a.reshape(-1, *c.shape), is_single=not lead) for c, a in zip(columns, arrays, strict=True)
        ]
        joined = coding.joined(columns, rows, self.fields)
        return [array.reshape((*lead, *field.shape)) for array, field in zip(joined, self.fields, strict=True)]

    def action(self, arrays: Sequence[np.ndarray], fields: Sequence[SpaceField], is_single: bool) -> Any:
        """From [rows, *shape] for each field. An action of several columns with a discrete one is a dict of them."""
        columns = self.log.actions
        values = list(map(coding.decoded, columns, coding.split(columns, arrays)))
        if len(fields) == 1 and (fields[0].kind == "box" or len(columns) == 1):
            (whole,) = coding.joined(columns, values, fields)
            return _first(whole) if is_single else whole
        return {c.name: _first(v) if is_single else v for c, v in zip(columns, values, strict=True)}

    def _cells(self, observation: Any) -> list[Any]:
        columns = self.log.observations
        if hasattr(observation, "keys"):
            if all(column.name in observation for column in columns):
                return [observation[column.name] for column in columns]
            # The store's own keys, as `offline_rl.load` and an environment give them.
            if all(field.path and field.path[0] in observation for field in self.fields):
                parts = [self._split(field.pick(observation), n) for n, field in enumerate(self.fields)]
                return [parts[column.field].pop(0) for column in columns]
            lacking = next(column.name for column in columns if column.name not in observation)
            raise OfflineRLError(f"The observation has no {lacking!r}. Give it {self._names}.")
        return self._split(observation, None)

    def _split(self, values: Any, field: int | None) -> list[Any]:
        """The columns of one field, or all of them, from their values side by side."""
        columns = [column for column in self.log.observations if field in (None, column.field)]
        values = values if hasattr(values, "shape") else np.array(values, dtype=object)
        # One number is stored as a list of one, and may be given so; one category is not.
        if len(columns) == 1 and (columns[0].shape or not self.fields[columns[0].field].shape or not values.ndim):
            return [values]
        sizes = [math.prod(column.shape) for column in columns]
        if values.shape[-1:] != (sum(sizes),):
            raise OfflineRLError(f"The observation has shape {tuple(values.shape)}. Give it {self._names}, by name.")
        parts = np.split(np.asarray(values), np.cumsum(sizes)[:-1], axis=-1)
        return [part.reshape((*part.shape[:-1], *column.shape)) for part, column in zip(parts, columns, strict=True)]

    def _known(self, column: LoggedColumn, values: np.ndarray, is_single: bool) -> np.ndarray:
        if is_single and (limit := self.log.fill_forward) and values.dtype.kind == "f":
            recent = np.concatenate([self._recent.get(column.name, values[:0]), values])[-limit - 1 :]
            self._recent[column.name] = recent
            values = coding.filled_forward(recent, np.zeros(len(recent), bool), limit)[-1:]
        if np.isnan(values).any():
            filled = (
                f" Its last value stands in for up to {self.log.fill_forward} single observations in a row."
                if self.log.fill_forward
                else ""
            )
            raise OfflineRLError(f"{column.name!r} is missing, so the policy cannot act.{filled} Give it a value.")
        return values

    @property
    def _names(self) -> str:
        return ", ".join(column.name for column in self.log.observations)


def _first(values: np.ndarray) -> Any:
    return values[:1].tolist()[0] if values.ndim == 1 else values[0]


def _numbers(column: LoggedColumn, cells: Any) -> np.ndarray:
    """A column's cells as stored numbers, with NaN for a missing one."""
    cells = np.asarray(cells)
    if cells.dtype == object and cells.ndim == 1 and len(cells) and np.ndim(cells[0]):  # A DataFrame's column of lists.
        cells = np.array(cells.tolist())
    if column.resized and cells.ndim >= 3 and cells.shape[-3:] != column.shape and cells.dtype == np.uint8:
        pictures = [coding.resized(picture, column.shape) for picture in cells.reshape(-1, *cells.shape[-3:])]
        cells = np.reshape(pictures, (*cells.shape[:-3], *column.shape))
    if cells.shape[max(cells.ndim - len(column.shape), 0) :] != column.shape:
        raise OfflineRLError(f"{column.name!r} has shape {cells.shape}. Give it {column.shape} for each observation.")
    if cells.dtype == np.uint8 and len(column.shape) > 1:
        return cells
    missing = {coding.code_key(token) for token in column.missing}
    if cells.dtype.kind in "biuf" and not coding.has_words(column):
        sentinels = np.array([token for token in missing if isinstance(token, float)])
        is_missing = np.isin(cells, sentinels.astype(cells.dtype) if cells.dtype.kind == "f" else sentinels)
        values = np.where(is_missing, np.nan, cells.astype(np.float64))
    else:
        parsed = [_cell(column, cell, missing) for cell in cells.ravel().tolist()]
        values = np.array(parsed, object if coding.has_words(column) else np.float64)
    return coding.encoded(column, values.reshape(-1, *column.shape)).astype(np.float64).reshape(cells.shape)


def _cell(column: LoggedColumn, cell: Any, missing: set[str | float]) -> Any:
    text = str(cell).strip()
    if cell is None or text.lower() in (*coding.NO_VALUE, "<na>") or coding.code_key(cell) in missing:
        return math.nan
    if coding.has_words(column):
        return cell
    try:
        if "," in text:  # It could mark decimals or thousands.
            raise ValueError(text)
        return numbers.parse_number(text, ".")
    except ValueError:
        raise OfflineRLError(f"{column.name!r} holds {text!r}, which is not a plain number. Give it one.") from None
