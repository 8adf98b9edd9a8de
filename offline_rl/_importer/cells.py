"""A column's cells as numbers: measurements as they are, and categories by the order in which they first appear."""

import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from offline_rl._importer import numbers
from offline_rl._schema.codec import NO_VALUE, code_key
from offline_rl._schema.manifest import Code
from offline_rl._store.source import BadData

MOST_CATEGORIES = 10_000
MOST_GUESSED_CATEGORIES = 1000
# An amount with a unit or a currency, or a date: a mistake to take for a category.
_AMOUNT = re.compile(r"[^\w]{0,3}\d[\d.,:/ -]*(\s*[^\d\s]{1,6}\d?)?|\d{4}-\d\d-\d\d.*|[A-Z]{3} -?\d[\d.,]*")

Place = Callable[[int], str]
"""Names the row at a position in the chunk."""


def cells_of(values: Any, name: str) -> Any:
    """An array of numbers or times as it is, and anything else as an Arrow array of text."""
    if not isinstance(values, np.ndarray) or values.dtype.kind not in "OUS":
        return values
    if values.size != len(values):
        raise BadData(f"{name!r} holds lists of text", "Give each row one word, or a list of numbers.")
    return pa.array([text_of(value) for value in values.ravel().tolist()], pa.string())


def text_of(value: Any) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return "" if value is None else str(value.tolist() if isinstance(value, np.ndarray) else value)


def as_numpy(numbers: Any) -> np.ndarray:
    """An Arrow array of numbers. Its own `to_numpy` imports pandas, which can take a second."""
    return numbers.to_numpy(zero_copy_only=False) if numbers.null_count else np.from_dlpack(numbers)


def cast(cells: Any, kind: Any) -> Any:
    """Text as another Arrow type, or None if a cell is not one. Failing is slow, so the first cell is tried alone."""
    try:
        cells.slice(0, 1).cast(kind)
        return cells.cast(kind)
    except pa.ArrowInvalid:
        return None


def distinct(cells: Any) -> tuple[list[Any], np.ndarray]:
    """The values that occur, in their order, and each row's position among them. Text is stripped."""
    if isinstance(cells, np.ndarray):
        found, positions = np.unique(cells, return_inverse=True)
        return found.tolist(), positions
    coded = (cells.fill_null("") if cells.null_count else cells).dictionary_encode()
    return [text.strip(" \t\r\n\x00\xa0\u200b") for text in coded.dictionary.to_pylist()], as_numpy(coded.indices)


class CellReader:
    """Reads one column, and its next-observation column with it. The first chunk shows whether it holds categories."""

    def __init__(self, missing: Sequence[str], may_be_text: bool, categorical: bool) -> None:
        self.missing, self.may_be_text, self.categorical = tuple(missing), may_be_text, categorical
        self._missing = {code_key(token) for token in missing}
        self.is_text: bool | None = None
        self.integers = True
        """Whether the file's own type for it is a whole number."""
        self.codes: list[Code] = []
        self._positions: dict[str | float, int] = {}
        self._spellings: set[str] = set()
        self.respelled: list[str] = []

    def read(self, name: str, cells: Any, decimal: str, place: Place) -> np.ndarray:
        is_array = isinstance(cells, np.ndarray)
        if is_array and cells.dtype.kind not in "biuf":
            raise BadData(f"{name!r} holds {cells.dtype} values, not numbers", "Name other columns; see --help.")
        if self.is_text is None:
            self.is_text = not is_array and self._holds_categories(cells, decimal)
        self.integers &= is_array and cells.dtype.kind in "biu"
        if self.is_text:
            return self._categories(name, cells, place)
        values = cells if is_array else self._numbers(name, cells, decimal, place)
        if sentinels := [token for token in self._missing if isinstance(token, float)]:
            if values.dtype.kind == "f":
                return np.where(np.isin(values, np.array(sentinels, values.dtype)), np.nan, values)
            if values.ndim <= 2:
                return np.where(np.isin(values, sentinels), np.nan, values)
        return values

    def logged(self, values: np.ndarray, convert: Callable[[np.ndarray], np.ndarray] = np.asarray) -> np.ndarray:
        """What `read` gave, as the log has it, passed through `convert`. Each category is converted once."""
        if not self.is_text:
            return convert(values)
        kind = object if any(isinstance(code, str) for code in self.codes) else np.float64
        return convert(np.array([*self.codes, math.nan], kind))[np.nan_to_num(values, nan=-1).astype(np.int64)]

    def _holds_categories(self, cells: Any, decimal: str) -> bool:
        texts = [text for text in distinct(cells)[0] if not self._is_missing(text)]
        if not self.may_be_text or any(map(numbers.looks_like_vector, texts[:5])):
            return False
        if self.categorical:
            return True
        if any(numbers.looks_like_number(text) or _AMOUNT.fullmatch(text) for text in texts[:200]):
            return False
        return not all(numbers.is_number_or_flag(text, decimal) for text in texts)

    def _is_missing(self, text: Any) -> bool:
        return str(text).lower() in NO_VALUE or (bool(self._missing) and code_key(text) in self._missing)

    def _categories(self, name: str, cells: Any, place: Place) -> np.ndarray:
        values, positions = distinct(cells)
        found = np.full(len(values), np.nan)
        for at, value in enumerate(values):
            if self._is_missing(value):
                continue
            key = code_key(value)
            if key not in self._positions:
                if isinstance(key, float) and not self.categorical:
                    raise BadData(
                        f"{name!r} begins with words such as {self.codes[0]!r}, and holds the number {value} on "
                        f"{place(int((positions == at).argmax()))}",
                        f"If the words mark missing values, pass them to --missing. If all are categories, pass "
                        f"`--categorical '{name}'`.",
                    )
                self._positions[key] = len(self.codes)
                self.codes.append(value if isinstance(key, str) else as_code(key))
            elif isinstance(key, str) and value not in self._spellings:
                self.respelled.append(f"{value!r} as {self.codes[self._positions[key]]!r}")
            self._spellings.add(value)
            found[at] = self._positions[key]
            if len(self.codes) > (limit := MOST_CATEGORIES if self.categorical else MOST_GUESSED_CATEGORIES):
                more = "" if self.categorical else f", or name it in --categorical to allow {MOST_CATEGORIES:,}"
                raise BadData(f"{name!r} is over the limit of {limit:,} categories", f"Leave it out{more}.")
        return found[positions]

    def _numbers(self, name: str, cells: Any, decimal: str, place: Place) -> np.ndarray:
        if decimal == "." and (plain := cast(cells, pa.float64())) is not None:
            return as_numpy(plain)
        texts, positions = distinct(cells)
        parsed: list[Any] = []
        shape: tuple[int, ...] | None = None
        for at, text in enumerate(texts):
            try:
                value = self._number(text, decimal)
            except ValueError:
                cell = f"{place(int((positions == at).argmax()))}, column {name!r} holds {text[:60]!r}"
                raise BadData(f"{cell}, which is not a number", self._advice(name, text[:60])) from None
            if value == value:
                shape = np.shape(value) if shape is None else shape
                if isinstance(value, list) != bool(shape) or (shape and len(value) != shape[0]):
                    row = place(int((positions == at).argmax()))
                    raise BadData(f"{row}, column {name!r} holds a list of another length than the rows before it")
            parsed.append(value)
        if shape:
            parsed = [value if isinstance(value, list) else [math.nan] * shape[0] for value in parsed]
        return np.array(parsed, dtype=np.float64)[positions]

    def _advice(self, name: str, text: str) -> str:
        if any(map(str.isdigit, text)) and not text.startswith("#"):
            fix = "If it is an amount, write it as a plain number, with no unit and any minus sign in front."
        else:
            fix = f"If it marks a missing value, pass `--missing '{text}'`; otherwise mend that cell."
        return fix + f" If the whole column holds categories, pass `--categorical '{name}'`." * self.may_be_text

    def _number(self, text: str, decimal: str) -> Any:
        if self._missing and code_key(text) in self._missing:
            return math.nan
        if text[:1] in "[(" and numbers.looks_like_vector(text):
            return numbers.parse_vector(text)
        return numbers.parse_number(text, decimal)


def as_code(number: float) -> Code:
    return int(number) if number % 1 == 0 else number
