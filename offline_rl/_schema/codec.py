"""From a log's own values to stored ones, and back. `import` and a trained policy both go through these functions."""

import contextlib
import math
import re
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np

from offline_rl._core.errors import OfflineRLError
from offline_rl._core.lists import abbreviated
from offline_rl._schema.manifest import Code, Coding, Description, LoggedColumn
from offline_rl._schema.spaces import SpaceField

NO_VALUE = ("", "na", "n/a", "#n/a", "nan", "null", "\\n")
"""These are missing in any column. `none` is not, since it is a common name for doing nothing."""
NO_CHOICE = -(2**63)
"""Stands for a whole number where a policy gives no action, as NaN does for an amount. No table has such an index."""
_INVISIBLE = re.compile(r"\x1b\[[\d;]*m|[\x00\u200b\ufeff]")


def code_key(value: Any) -> str | float:
    """What two spellings of one code share: `7` and `7.0`, or `Auto` and `AUTO`. Single letters keep their case."""
    if isinstance(value, bool | np.bool_):
        return str(value).lower()
    text = " ".join(_INVISIBLE.sub("", unicodedata.normalize("NFKC", str(value))).split())
    with contextlib.suppress(ValueError):
        if math.isfinite(float(text)):
            return float(text)
    return text.casefold().removesuffix(".") if len(text) > 1 else text


def has_words(column: LoggedColumn) -> bool:
    return any(isinstance(code, str) for codes in column.codes for code in codes)


def encoded(column: LoggedColumn, values: np.ndarray, allow_unknown: bool = False) -> np.ndarray:
    """Logged numbers, or logged codes, as stored ones: [rows, *shape]. NaN stays NaN, as an allowed unknown does."""
    if column.offsets:
        return values.astype(np.float64) - np.reshape(column.offsets, column.shape)
    if not column.codes:
        return values
    flat = values.reshape(len(values), len(column.codes))
    parts = [
        _positions(column.name, codes, flat[:, element], allow_unknown) for element, codes in enumerate(column.codes)
    ]
    return np.stack(parts, axis=1).reshape(values.shape)


def _positions(name: str, codes: Sequence[Code], values: np.ndarray, allow_unknown: bool) -> np.ndarray:
    """The exact spelling comes first, because `250.1` and `250.10` may be two codes."""
    by_spelling = {code: position for position, code in enumerate(codes) if isinstance(code, str)}
    by_key: dict[str | float, list[int]] = {}
    for position, code in enumerate(codes):
        by_key.setdefault(code_key(code), []).append(position)

    def position_of(value: Any) -> float:
        if value != value:
            return math.nan
        spelling = str(value).strip()
        matches = [by_spelling[spelling]] if spelling in by_spelling else by_key.get(code_key(value), [])
        if len(matches) != 1 and allow_unknown:
            return math.nan
        if len(matches) != 1:
            fix = f"Give it one of {listed_codes(codes)}."
            raise OfflineRLError(f"{name!r} holds {code_key(value)!r}, which the log never did. {fix}")
        return matches[0]

    if values.dtype == object:
        return np.array([position_of(value) for value in values])
    distinct, inverse = np.unique(values, return_inverse=True)
    return np.array([position_of(value) for value in distinct])[inverse]


def decoded(column: LoggedColumn, stored: np.ndarray) -> np.ndarray:
    """Stored values as the log would have written them: [rows, *shape]."""
    if column.offsets:
        return stored.astype(np.float64) + np.reshape(column.offsets, column.shape)
    if not column.codes:
        return stored
    flat = stored.reshape(len(stored), len(column.codes))
    dtype = object if has_words(column) else None
    parts = [np.array(codes, dtype)[flat[:, element]] for element, codes in enumerate(column.codes)]
    return np.stack(parts, axis=1).reshape(stored.shape)


def joined(
    columns: Sequence[LoggedColumn], arrays: Sequence[np.ndarray], fields: Sequence[SpaceField]
) -> list[np.ndarray]:
    """One array for each column -> one for each field."""
    parts: list[list[np.ndarray]] = [[] for _ in fields]
    for column, array in zip(columns, arrays, strict=True):
        parts[column.field].append(array.reshape(len(array), math.prod(column.shape)))
    return [np.hstack(part).reshape(-1, *field.shape) for part, field in zip(parts, fields, strict=True)]


def split(columns: Sequence[LoggedColumn], arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    """One array for each field -> one for each column."""
    remaining = [array.reshape(len(array), -1) for array in arrays]
    parts = []
    for column in columns:
        part, remaining[column.field] = np.hsplit(remaining[column.field], [math.prod(column.shape)])
        parts.append(part.reshape(-1, *column.shape))
    return parts


def filled_forward(values: np.ndarray, first: np.ndarray, limit: int) -> np.ndarray:
    """Each NaN takes its last known value, if that is at most `limit` rows back and no `first` row lies between."""
    rows = np.arange(len(values)).reshape(-1, *[1] * (values.ndim - 1))
    is_source = ~np.isnan(values) | first.reshape(rows.shape)
    sources = np.maximum.accumulate(np.where(is_source, rows, 0))
    return np.where(rows - sources <= limit, np.take_along_axis(values, sources, axis=0), values)


def resized(picture: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """A uint8 picture, [height, width, 3], at the height and width of `shape`."""
    from PIL import Image

    return np.asarray(Image.fromarray(picture).resize((shape[1], shape[0]), Image.Resampling.BILINEAR))


def columns_of(description: Description, root: str, field: SpaceField) -> list[LoggedColumn]:
    """The log's columns behind a field of the `observation` or the `action`; none if its values are as logged."""
    if not description.coding:
        return []
    position = getattr(description, f"{root}s").index(field)
    return [column for column in getattr(description.coding, f"{root}s") if column.field == position]


def element_labels(description: Description, root: str, field: SpaceField) -> list[str]:
    """A name for each of a field's elements, for messages."""
    names = []
    for column in columns_of(description, root, field):
        names += [f"{column.name}[{n}]" if column.shape else column.name for n in range(math.prod(column.shape))]
    names = names or description.element_names.get(root, [])
    return names if len(names) == field.size else [f"{field.label(root)}[{n}]" for n in range(field.size)]


def element_offsets(description: Description, root: str, field: SpaceField) -> list[float]:
    offsets: list[float] = []
    for column in columns_of(description, root, field):
        offsets += column.offsets or [0.0] * math.prod(column.shape)
    return offsets or [0.0] * field.size


def listed_codes(codes: Sequence[Code]) -> str:
    return abbreviated(map(repr, codes), 12)


def explained(coding: Coding) -> tuple[str, ...]:
    """What was done to the log's values, in words."""
    lines = []
    for column in (*coding.observations, *coding.actions):
        if column.codes:
            lines.append(f"{column.name!r} is one of {'; '.join(map(listed_codes, column.codes))}")
        if column.offsets:
            offsets = ", ".join(f"{offset:.15g}" for offset in column.offsets)
            lines.append(f"{column.name!r} is stored less {offsets}, so that float32 keeps its digits")
        if column.resized:
            lines.append(f"{column.name!r} is scaled to {column.shape[0]} by {column.shape[1]}")
    tokens = dict.fromkeys(token for column in coding.observations for token in column.missing)
    if tokens:
        lines.append(f"a missing value is written as {listed_codes(list(tokens))}")
    if coding.fill_forward:
        lines.append(f"missing observations take their last value, at most {coding.fill_forward} in a row")
    return tuple(lines)
