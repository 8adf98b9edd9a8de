"""Observations and actions as a user has them, in an environment's or a log's own form, and as a store holds them."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from offline_rl._core.errors import OfflineRLError
from offline_rl._importer.numbers import parse_number
from offline_rl._policy.policy import as_action
from offline_rl._schema import codec
from offline_rl._schema.manifest import Description, LoggedColumn
from offline_rl._schema.spaces import SpaceField, describe, numeric
from offline_rl._store.validation import as_stored


class ValueReader:
    """Does to an observation, or to an action, what `import` did to the log.

    To fill missing values forward, it remembers single observations until `reset`.
    """

    def __init__(self, dataset: Description, root: str) -> None:
        """`root` is `observation` or `action`."""
        self.root = root
        self.fields = numeric(getattr(dataset, f"{root}s"))
        self.columns: Sequence[LoggedColumn] = getattr(dataset.coding, f"{root}s", ())
        self.names = [column.name for column in self.columns] or dataset.element_names.get(root, [])
        self.fill_forward = dataset.coding.fill_forward if dataset.coding and root == "observation" else 0
        self.reset()

    def reset(self) -> None:
        self._recent: dict[str, np.ndarray] = {}

    def read(self, value: Any) -> list[np.ndarray]:
        """One array for each field, with whatever axes of rows and frames the value has."""
        arrays = self._recoded(value) if self.columns else [self._plain(value, field) for field in self.fields]
        return [self._checked(array, field) for array, field in zip(arrays, self.fields, strict=True)]

    def read_with_gaps(self, value: Any) -> tuple[list[np.ndarray], np.ndarray]:
        """As `read`, but a value that is missing, not finite or unknown is no error, and nothing is filled forward.

        A valid value stands in for it. The second result says which rows and frames have none such.
        """
        arrays = self._recoded(value, True) if self.columns else [self._plain(value, field) for field in self.fields]
        is_whole: Any = True
        stored = []
        for array, field in zip(arrays, self.fields, strict=True):
            leading = array.shape[: max(array.ndim - len(field.shape), 0)]
            if array.shape != (*leading, *field.shape) or (np.ndim(is_whole) and np.shape(is_whole) != leading):
                return self.read(value), np.array(True)  # Whoever knows the shapes to expect refuses it.
            with np.errstate(all="ignore"):
                is_valid = np.isfinite(array.astype(np.float32))
            if field.categories:
                low, high = (np.array(side).reshape(field.shape) for side in (field.low, field.high))
                is_valid &= (array >= low) & (array <= high)
            is_whole = is_whole & is_valid.reshape(*leading, -1).all(axis=-1)
            stored.append(self._checked(np.where(is_valid, array, low if field.categories else 0), field))
        return stored, np.asarray(is_whole)

    def is_single(self, arrays: Sequence[np.ndarray]) -> bool:
        return all(array.shape == field.shape for array, field in zip(arrays, self.fields, strict=True))

    def require_batch(self, arrays: Sequence[np.ndarray], frames: int = 1) -> None:
        for array, field in zip(arrays, self.fields, strict=True):
            row = (frames, *field.shape) if frames > 1 else field.shape
            if not array.ndim or array.shape != (*arrays[0].shape[:1], *row):
                raise OfflineRLError(
                    f"{field.label(self.root)} has shape {array.shape}. Pass {field.shape} for one {self.root}, or "
                    f"({', '.join(map(str, ('rows', *row)))}) for a batch."
                )

    def _plain(self, value: Any, field: SpaceField) -> np.ndarray:
        try:
            if self.names and not field.path and hasattr(value, "keys") and not _is_one_column(value, self.names):
                stacked = np.stack([np.asarray(value[name], dtype=float) for name in self.names], axis=-1)
                return stacked if field.shape else stacked[..., 0]
            return np.asarray(field.pick(value), dtype=float)
        except (KeyError, IndexError, TypeError, ValueError) as error:
            wanted = ", ".join(self.names) or field.label(self.root)
            raise OfflineRLError(f"Cannot read the {self.root} ({error!r}). Give it numbers for {wanted}.") from None

    def _checked(self, values: np.ndarray, field: SpaceField) -> np.ndarray:
        label = field.label(self.root)
        with np.errstate(all="ignore"):
            cast = np.array(values, dtype=field.dtype, order="C")
        if not np.isfinite(cast).all() or (field.dtype != "float32" and (cast != values).any()):
            raise OfflineRLError(f"{label} holds a value that is not a finite {field.dtype}. Pass it as it was logged.")
        has_choices = field.kind not in ("box", "image") and cast.shape[cast.ndim - len(field.shape) :] == field.shape
        if has_choices and as_stored(cast.reshape(-1, *field.shape), field)[1].any():
            raise OfflineRLError(f"{label} holds a value outside its space, {describe([field], True)}. Check it.")
        return cast

    def _recoded(self, value: Any, with_gaps: bool = False) -> list[np.ndarray]:
        rows = []
        leading_axes = set()
        for column, cells in zip(self.columns, self._cells(value), strict=True):
            numbers = _stored_numbers(column, cells, with_gaps)
            leading = numbers.shape[: max(numbers.ndim - len(column.shape), 0)]
            leading_axes.add(leading)
            numbers = numbers.reshape(-1, *column.shape)
            rows.append(numbers if with_gaps else self._filled(column, numbers, is_single=not leading))
        if len(leading_axes) > 1:
            raise OfflineRLError(f"The {self.root}'s columns differ in their number of rows. Give each the same.")
        arrays = codec.joined(self.columns, rows, self.fields)
        return [array.reshape((*leading, *field.shape)) for array, field in zip(arrays, self.fields, strict=True)]

    def _cells(self, value: Any) -> list[Any]:
        """Each column's cells."""
        if not hasattr(value, "keys") or _is_one_column(value, self.names):
            return self._split(value, self.columns)
        lacking = [name for name in self.names if name not in value]
        if not lacking:
            return [value[name] for name in self.names]
        if not all(field.path and field.path[0] in value for field in self.fields):
            raise OfflineRLError(f"The {self.root} has no {lacking[0]!r}. Give it {', '.join(self.names)}.")
        # These are the store's own keys, as `offline_rl.load` and an environment give them.
        by_field = [
            self._split(field.pick(value), [column for column in self.columns if column.field == position])
            for position, field in enumerate(self.fields)
        ]
        return [by_field[column.field].pop(0) for column in self.columns]

    def _split(self, values: Any, columns: Sequence[LoggedColumn]) -> list[Any]:
        """Each column's cells, from the values of these columns side by side."""
        values = values if hasattr(values, "shape") else np.array(values, dtype=object)
        # One number is stored as a list of one, and may be given so; one category is not.
        is_listed = not columns[0].shape and self.fields[columns[0].field].shape and values.shape[-1:] == (1,)
        if len(columns) == 1 and not is_listed:
            return [values]
        sizes = [math.prod(column.shape) for column in columns]
        if values.shape[-1:] != (sum(sizes),):
            names = ", ".join(self.names)
            raise OfflineRLError(f"The {self.root} has shape {tuple(values.shape)}. Give it {names}, by name.")
        parts = np.split(np.asarray(values), np.cumsum(sizes)[:-1], axis=-1)
        return [part.reshape((*part.shape[:-1], *column.shape)) for part, column in zip(parts, columns, strict=True)]

    def _filled(self, column: LoggedColumn, values: np.ndarray, is_single: bool) -> np.ndarray:
        limit = self.fill_forward
        if is_single and limit and values.dtype.kind == "f":
            recent = np.concatenate([self._recent.get(column.name, values[:0]), values])[-limit - 1 :]
            self._recent[column.name] = recent
            values = codec.filled_forward(recent, np.zeros(len(recent), bool), limit)[-1:]
        if np.isnan(values).any():
            filling = f" Its last value stands in for up to {limit} single observations in a row." if limit else ""
            raise OfflineRLError(f"{column.name!r} is missing, so the policy cannot act.{filling} Give it a value.")
        return values


def with_last_axis(arrays: list[np.ndarray], reader: ValueReader) -> list[np.ndarray]:
    """A field of one number may be given as [rows] or as [rows, 1]."""
    return [
        array.reshape(-1, *field.shape) if field.size == 1 and array.shape[1:] in ((), (1,)) else array
        for array, field in zip(arrays, reader.fields, strict=True)
    ]


def _is_one_column(value: Any, names: Sequence[str]) -> bool:
    """A pandas Series has keys, but one that holds the only column's rows is no mapping of columns."""
    return len(names) == 1 and getattr(value, "ndim", None) == 1 and names[0] not in value


def _stored_numbers(column: LoggedColumn, cells: Any, with_gaps: bool) -> np.ndarray:
    """A column's cells as stored numbers, with NaN for a missing one; `with_gaps`, for an unreadable one too."""
    cells = np.asarray(cells)
    if cells.dtype == object and cells.ndim == 1 and len(cells) and np.ndim(cells[0]):  # A DataFrame's column of lists.
        cells = np.array(cells.tolist())
    if column.resized and cells.ndim >= 3 and cells.shape[-3:] != column.shape and cells.dtype == np.uint8:
        pictures = [codec.resized(picture, column.shape) for picture in cells.reshape(-1, *cells.shape[-3:])]
        cells = np.reshape(pictures, (*cells.shape[:-3], *column.shape))
    if cells.shape[max(cells.ndim - len(column.shape), 0) :] != column.shape:
        raise OfflineRLError(f"{column.name!r} has shape {cells.shape}. Give it {column.shape} for each row.")
    if cells.dtype == np.uint8 and len(column.shape) > 1:
        return cells
    missing = {codec.code_key(token) for token in column.missing}
    if codec.has_words(column):
        # `NA` may be one of the log's categories.
        missing |= {*codec.NO_VALUE, "<na>"} - {codec.code_key(code) for codes in column.codes for code in codes}
        words = [math.nan if cell is None or codec.code_key(cell) in missing else cell for cell in cells.flat]
        values = np.array(words, object)
    elif cells.dtype.kind in "biuf":
        sentinels = np.array([token for token in missing if isinstance(token, float)])
        is_missing = np.isin(cells, sentinels.astype(cells.dtype) if cells.dtype.kind == "f" else sentinels)
        values = np.where(is_missing, np.nan, cells.astype(np.float64))
    else:
        values = np.array([_number(column, cell, missing, with_gaps) for cell in cells.flat], np.float64)
    stored = codec.encoded(column, values.reshape(-1, *column.shape), allow_unknown=with_gaps)
    return stored.astype(np.float64).reshape(cells.shape)


def _number(column: LoggedColumn, cell: Any, missing: set[str | float], with_gaps: bool) -> float:
    text = str(cell).strip()
    if cell is None or text.lower() in (*codec.NO_VALUE, "<na>") or codec.code_key(cell) in missing:
        return math.nan
    try:
        if "," in text:  # It could mark decimals or thousands.
            raise ValueError(text)
        return parse_number(text, ".")
    except ValueError:
        if with_gaps:
            return math.nan
        raise OfflineRLError(f"{column.name!r} holds {text!r}, which is not a plain number. Give it one.") from None


def logged_action(dataset: Description, arrays: Sequence[np.ndarray], is_single: bool) -> Any:
    """From [rows, *shape] for each field to the environment's form or, without one, to the log's own codes."""
    fields = dataset.actions
    if dataset.environment or not dataset.coding:
        return as_action([array[0, ...] for array in arrays] if is_single else arrays, fields)

    def rows_or_one(values: np.ndarray) -> Any:
        if not is_single:
            return values
        return values.tolist()[0] if values.ndim == 1 else values[0]

    columns = dataset.coding.actions
    decoded = list(map(codec.decoded, columns, codec.split(columns, arrays)))
    if len(fields) == 1 and (fields[0].kind == "box" or len(columns) == 1):
        return rows_or_one(codec.joined(columns, decoded, fields)[0])
    return {column.name: rows_or_one(values) for column, values in zip(columns, decoded, strict=True)}


def without_action(action: Any, is_seen: np.ndarray) -> Any:
    """What `logged_action` gave, with no plausible value in the rows whose observation was not seen."""
    if is_seen.all():
        return action
    if isinstance(action, dict):
        return {key: without_action(part, is_seen) for key, part in action.items()}
    if isinstance(action, tuple):
        return tuple(without_action(part, is_seen) for part in action)
    values = np.array(action, dtype=object if isinstance(action, str) else None)
    values[~is_seen] = {"f": math.nan, "i": codec.NO_CHOICE}.get(values.dtype.kind, "")
    return values if isinstance(action, np.ndarray) else values.item()
