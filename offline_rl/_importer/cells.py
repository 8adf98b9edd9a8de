"""A column's cells as numbers: amounts as they are, and categories by the order in which they first appear."""

import dataclasses
import functools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offline_rl._importer import numbers
from offline_rl._importer.readers.table import undecodable
from offline_rl._schema.codec import NO_VALUE, code_key
from offline_rl._schema.manifest import Code
from offline_rl._store.source import BadData

MOST_CATEGORIES = 10_000
MOST_GUESSED_CATEGORIES = 1000
MAYBE_MISSING = ("na", "n/a", "null")
"""These are missing among numbers. Among categories they may be North America, or "not applicable"."""
# An amount with a unit or a currency, or a date: a mistake to take for a category.
_AMOUNT = re.compile(r"[^\w]{0,3}\d[\d.,:/ -]*(\s*[^\d\s]{1,6}\d?)?|\d{4}-\d\d-\d\d.*|[A-Z]{3} -?\d[\d.,]*")

Place = Callable[[int], str]
"""Names the row at a position in a chunk."""


@dataclasses.dataclass(frozen=True)
class ValueColumn:
    """What is known of a column so far. An observation and its next observation share one."""

    missing: tuple[str, ...] = ()
    may_be_text: bool = False
    categorical: bool = False
    """Whether the user says that it holds categories."""
    is_text: bool | None = None
    """Whether its values are positions in `spellings`. The first chunk settles that."""
    integers: bool = True
    """Whether the file's own type for it is a whole number."""
    spellings: tuple[str, ...] = ()
    """Each category as it was first written."""
    respellings: tuple[str, ...] = ()
    """Which other spellings were taken for the same category, in words."""

    @functools.cached_property
    def codes(self) -> list[Code]:
        return as_codes(self.spellings)

    def logged(self, values: np.ndarray, convert: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """Values from `read_cells` as the log has them, passed through `convert`. Each category is converted once."""
        if not self.is_text:
            return convert(values)
        kind = object if any(isinstance(code, str) for code in self.codes) else np.float64
        return by_position(convert(np.array([*self.codes, math.nan], kind)), values)


def by_position(choices: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """The choice at each position. A missing position takes the last."""
    return choices[np.nan_to_num(positions, nan=-1).astype(np.int64)]


def as_code(number: float) -> Code:
    return int(number) if number % 1 == 0 else number


def as_codes(spellings: Sequence[str]) -> list[Code]:
    """Categories that are written as numbers become numbers, unless that would merge two, as 250.1 and 250.10."""
    # pandas writes 7 as 7.0 in a column with an empty cell.
    if all(re.fullmatch(r"-?\d+(\.0)?", text) for text in spellings):
        spellings = [text.removesuffix(".0") for text in spellings]
    keys = [code_key(text) for text in spellings]
    if len(set(keys)) < len(set(map(identity, spellings))):
        return list(spellings)
    return [text if isinstance(key, str) else as_code(key) for text, key in zip(spellings, keys, strict=True)]


@functools.lru_cache(2 * MOST_CATEGORIES, typed=True)
def identity(code: Code) -> str:
    """What tells categories apart: the spelling of a number, and a word without its letter case and spacing."""
    key = code_key(code)
    return key if isinstance(key, str) else str(code)


def is_code(word: str, code: Code) -> bool:
    return identity(word) == identity(code) if isinstance(code, str) else code_key(word) == code


def as_cells(values: Any, name: str, encoding: str | None) -> Any:
    """An array of numbers or times as it is, and anything else as an Arrow array of text."""
    is_array = isinstance(values, np.ndarray)
    _require_unpacked(values[0] if is_array else values[0].as_py(), name)
    if not is_array or values.dtype.kind not in "OUS":
        return values
    if values.size != len(values):
        raise BadData(f"{name!r} holds lists of text", "Give each row one word, or a list of numbers.")
    return pa.array([text_of(value, encoding) for value in values.ravel().tolist()], pa.string())


def _require_unpacked(cell: Any, name: str) -> None:
    if isinstance(cell, np.ndarray) and cell.dtype == np.uint8 and cell.ndim == 1:
        cell = cell.tobytes() if cell[:3].tobytes() == b"\xff\xd8\xff" and len(cell) > 100 else None  # A JPEG file.
    if isinstance(cell, bytes) and re.search(rb"[\x00-\x08]", cell):
        raise BadData(f"{name!r} holds binary data, such as a picture's file", "Save it as numbers, or leave it out.")
    if isinstance(cell, str) and cell.startswith("BCJNG"):  # An LZ4 frame, in base 64.
        raise BadData(
            f"{name!r} is packed by RLlib, around a pickle, which is never loaded",
            "Record it again with `output_compress_columns=[]`, or unpack it with RLlib and save plain lists.",
        )


def text_of(value: Any, encoding: str | None = None) -> str:
    if isinstance(value, bytes):
        try:
            return value.decode(encoding or "utf-8-sig")
        except UnicodeError as error:
            raise undecodable(error, encoding) from None
    if isinstance(value, np.ndarray):
        return str(value.tolist())
    return "" if value is None else str(value)


def as_numpy(values: Any) -> np.ndarray:
    """An Arrow array of numbers. Its own `to_numpy` imports pandas, which can take a second."""
    return values.to_numpy(zero_copy_only=False) if values.null_count else np.from_dlpack(values)


def try_cast(cells: Any, kind: Any) -> Any:
    """Text as another Arrow type, or None if a cell is not one. Failing is slow, so the first cell is tried alone."""
    try:
        cells.slice(0, 1).cast(kind)
        return cells.cast(kind)
    except pa.ArrowInvalid:
        return None


def distinct(cells: Any) -> tuple[list[str], np.ndarray]:
    """The values that occur, as stripped text, and each row's position among them."""
    if isinstance(cells, np.ndarray):
        values, positions = np.unique(cells, return_inverse=True)
        return ["" if value != value else str(value).removesuffix(".0") for value in values.tolist()], positions
    coded = (cells.fill_null("") if cells.null_count else cells).dictionary_encode()
    return [text.strip(" \t\r\n\x00\xa0\u200b") for text in coded.dictionary.to_pylist()], as_numpy(coded.indices)


def read_cells(
    column: ValueColumn, name: str, cells: Any, decimal: str, place: Place
) -> tuple[np.ndarray, ValueColumn]:
    """The cells as numbers, with NaN for a missing one; and what is known of the column after them."""
    is_array = isinstance(cells, np.ndarray)
    if is_array and cells.dtype.kind not in "biuf":
        raise BadData(f"{name!r} holds {cells.dtype} values, not numbers", "Name other columns; see --help.")
    if column.is_text is None:
        column = dataclasses.replace(column, is_text=not is_array and _holds_categories(column, cells, decimal))
    if column.integers and not (is_array and cells.dtype.kind in "biu"):
        column = dataclasses.replace(column, integers=False)
    if column.is_text:
        return _read_categories(column, name, cells, place)
    values = cells if is_array else _cast_numbers(cells, decimal)
    if values is None:
        values = _parse_numbers(column, name, cells, decimal, place)
    sentinels = np.array([key for key in map(code_key, column.missing) if isinstance(key, float)])
    if len(sentinels) and values.dtype.kind == "f":
        return np.where(np.isin(values, sentinels.astype(values.dtype)), np.nan, values), column
    if len(sentinels) and values.ndim <= 2:
        return np.where(np.isin(values, sentinels), np.nan, values), column
    return values, column


def _is_named_missing(column: ValueColumn, text: str) -> bool:
    return any(code_key(token) == code_key(text) for token in column.missing)


def _holds_categories(column: ValueColumn, cells: Any, decimal: str) -> bool:
    if not column.may_be_text or (not column.categorical and _cast_numbers(cells, decimal) is not None):
        return False
    texts = [
        text for text in distinct(cells)[0] if text.lower() not in NO_VALUE and not _is_named_missing(column, text)
    ]
    if any(map(numbers.looks_like_vector, texts[:5])):
        return False
    if column.categorical:
        return True
    if any(numbers.looks_like_number(text) or _AMOUNT.fullmatch(text) for text in texts[:200]):
        return False
    return not all(numbers.can_parse(text, decimal or ".") for text in texts)


def _read_categories(column: ValueColumn, name: str, cells: Any, place: Place) -> tuple[np.ndarray, ValueColumn]:
    texts, rows = distinct(cells)
    spellings = list(column.spellings)
    respellings = dict.fromkeys(column.respellings)
    known = {identity(text): position for position, text in enumerate(spellings)}
    positions = np.full(len(texts), np.nan)
    for index, text in enumerate(texts):
        if (text.lower() in NO_VALUE and text.lower() not in MAYBE_MISSING) or _is_named_missing(column, text):
            continue
        position = known.setdefault(identity(text), len(spellings))
        positions[index] = position
        if position == len(spellings):
            spellings.append(text)
        elif text != spellings[position]:
            respellings[f"{text!r} as {spellings[position]!r}"] = None
        if not column.categorical and isinstance(code_key(text), float):
            row = place(int((rows == index).argmax()))
            raise BadData(
                f"{name!r} begins with words such as {spellings[0]!r}, and holds the number {text} on {row}",
                f"If the words mark missing values, pass them to --missing. If all are categories, pass "
                f"`--categorical '{name}'`.",
            )
    limit = MOST_CATEGORIES if column.categorical else MOST_GUESSED_CATEGORIES
    if len(spellings) > limit:
        more = "" if column.categorical else f", or name it in --categorical to allow {MOST_CATEGORIES:,}"
        raise BadData(f"{name!r} is over the limit of {limit:,} categories", f"Leave it out{more}.")
    return positions[rows], dataclasses.replace(column, spellings=tuple(spellings), respellings=tuple(respellings))


def _cast_numbers(cells: Any, decimal: str) -> np.ndarray | None:
    """Arrow's fast way, for plain numbers and missing values. None if there is anything else."""
    if decimal == ",":
        cells = pc.replace_substring(pc.replace_substring(cells, ".", "_"), ",", ".")
    values = try_cast(cells, pa.float64())
    if values is None:
        bare = pc.replace_substring_regex(pc.utf8_trim_whitespace(cells), "^(|NA|N/A|#N/A|null|NULL|None)$", "nan")
        values = try_cast(bare, pa.float64())
    return None if values is None else as_numpy(values)


def _parse_numbers(column: ValueColumn, name: str, cells: Any, decimal: str, place: Place) -> np.ndarray:
    texts, rows = distinct(cells)
    parsed: dict[int, Any] = {}
    size = None  # Of a list; 0 for single numbers.
    for index, text in enumerate(texts):
        if _is_named_missing(column, text):
            continue
        is_list = text[:1] in "[(" and numbers.looks_like_vector(text)
        if not decimal and "," in text and numbers.can_parse(text, ","):
            raise numbers.unclear_comma(f"{text!r} on {place(int((rows == index).argmax()))}")
        try:
            value = numbers.parse_vector(text) if is_list else numbers.parse_number(text, decimal or ".")
        except ValueError:
            cell = f"{place(int((rows == index).argmax()))}, column {name!r} holds {text[:60]!r}"
            raise BadData(f"{cell}, which is not a number", _advice(column, name, text[:60])) from None
        if value != value:
            continue
        length = len(value) if isinstance(value, list) else 0
        if size not in (None, length) or value == []:
            row = place(int((rows == index).argmax()))
            raise BadData(f"{row}, column {name!r} holds a list of another length than the other rows")
        size = length
        parsed[index] = value
    values = np.full((len(texts), size) if size else len(texts), np.nan)
    values[list(parsed)] = list(parsed.values())
    return values[rows]


def _advice(column: ValueColumn, name: str, text: str) -> str:
    if any(map(str.isdigit, text)) and not text.startswith("#"):
        fix = "If it is an amount, write it as a plain number, with no unit and any minus sign in front."
    else:
        fix = f"If it marks a missing value, pass `--missing '{text}'`; otherwise mend that cell."
    if column.may_be_text:
        fix += f" If the whole column holds categories, pass `--categorical '{name}'`."
    return fix
