"""The options of an import. The command's flags are made from them, so this module imports nothing heavy."""
# ruff: noqa: RUF009

import contextlib
import dataclasses
import io
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, get_args

from offline_rl._core.errors import OfflineRLError, did_you_mean

MAX_CHARACTERS = 2000
"""For a formula, or for one name or wildcard."""
MOST_STEPS_BACK = 100
MOST_MEASURES = 32
SECONDS = {"ms": 1e-3, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400, "w": 604800}

Names = str | tuple[str, ...] | None
"""Column names or wildcards, in a list or joined by commas; or `none`."""
Period = Literal["hour", "day", "week", "month", "year"]
RowLayout = Literal["standard", "arrival", "autoreset", "goal-flags", "one-step"]
Parse = Callable[[Any], Any]
"""Takes text, or a Python value. Raises ValueError with the reason."""
_LAYOUTS = get_args(RowLayout)
_PREV = re.compile(r"(?:^|(?<=,))\s*prev\s*\(((?:[^()]|\([^()]*\))*)\)\s*(?:,|$)", re.IGNORECASE)


def split_names(names: str | Sequence[str] | None) -> Sequence[str]:
    if isinstance(names, str):
        return [name.strip() for name in names.split(",")]
    return names or ()


def _items(value: Any) -> list[Any]:
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def _text(value: Any) -> str:
    if not isinstance(value, str | int | float):
        raise ValueError("give one value, as text")
    if len(str(value)) > MAX_CHARACTERS:
        raise ValueError(f"it is over the limit of {MAX_CHARACTERS:,} characters")
    return str(value)


def _names(value: Any) -> Names:
    names = tuple(map(_text, split_names(value) if isinstance(value, str) else _items(value)))
    return value if isinstance(value, str) else names


def _tokens(value: Any) -> tuple[str, ...]:
    return tuple(token for item in _items(value) for token in split_names(str(item)) if token)


def lag_of(text: str) -> tuple[str, int]:
    """The column and the steps of `prev(COLUMN, N)`."""
    match = _PREV.fullmatch(text)
    column, comma, steps = (match[1] if match else "").partition(",")
    if not column.strip("` ") or (comma and not (steps.strip().isdecimal() and 1 <= int(steps) <= MOST_STEPS_BACK)):
        raise ValueError(f"write prev(COLUMN) or prev(COLUMN, N), with N from 1 to {MOST_STEPS_BACK}")
    return column.strip("` "), int(steps or 1)


def _split_off_lags(names: Any) -> tuple[Any, list[str]]:
    """The plain names, in the form in which they were given; and each `prev()` among them."""
    items = _items(names)
    lags = [f"prev({inner})" for item in items if isinstance(item, str) for inner in _PREV.findall(_text(item))]
    if not lags:
        return names, []
    plain = list(filter(None, (_PREV.sub("", _text(item)).strip(", ") for item in items)))
    return (plain[0] if plain and isinstance(names, str) else plain or None), lags


def _lags(value: Any) -> tuple[str, ...]:
    others, lags = _split_off_lags(value)
    pairs = [lag_of(text) for text in (*lags, *_items(others or []))]
    return tuple(f"prev({column}, {steps})" for column, steps in dict.fromkeys(pairs))


def measure_of(text: str) -> tuple[str, str]:
    """The name and the formula of `NAME: FORMULA`. A formula alone is its own name."""
    match = re.fullmatch(r"\s*(\w[\w -]*?)\s*(?::|=(?!=))(.+)", text, re.DOTALL)
    return (match[1], match[2].strip()) if match else (text.strip(), text.strip())


def _measures(value: Any) -> tuple[str, ...]:
    items = [f"{name}: {formula}" for name, formula in value.items()] if isinstance(value, Mapping) else _items(value)
    texts = tuple(map(_text, items))
    if len({measure_of(text)[0].casefold() for text in texts}) < len(texts):
        raise ValueError("two measures have one name")
    if len(texts) > MOST_MEASURES:
        raise ValueError(f"it is over the limit of {MOST_MEASURES} measures")
    return texts


def _one_of(*words: str) -> Parse:
    def parse(value: Any) -> str:
        word = str(value).strip().lower()
        if word not in words:
            raise ValueError(f"give {' or '.join(map(repr, words))}")
        return word

    return parse


def _switch(value: Any) -> bool:
    return _one_of("true", "false", "yes", "no", "on", "off", "1", "0")(value) in ("true", "yes", "on", "1")


def _count(value: Any) -> int:
    with contextlib.suppress(ValueError, TypeError):
        if 1 <= float(value) < 1e15 and float(value).is_integer():
            return int(float(value))
    raise ValueError("give a whole number, 1 or more")


def _cut(value: Any) -> int | str:
    return _one_of(*get_args(Period))(value) if str(value).strip().isalpha() else _count(value)


def _bounds(value: Any) -> tuple[float, float] | str:
    if isinstance(value, str) and value == "data":
        return value
    try:
        low, high = map(float, split_names(value) if isinstance(value, str) else value)
    except (ValueError, TypeError):
        raise ValueError("it is not a pair of bounds; write them as in --action-bounds=-2,2") from None
    if not -1e38 < low < high < 1e38:
        raise ValueError("the bounds are not a range; give finite ones, low first")
    return low, high


def _size(value: Any) -> tuple[int, ...]:
    sides = tuple(map(_count, re.split("[xX,]", value) if isinstance(value, str) else _items(value)))
    if len(sides) != 2 or max(sides) > 4096:
        raise ValueError("give a height and a width of up to 4096, as in 96x128")
    return sides


def _duration(value: Any) -> str:
    text = _text(value).lower()
    if not re.fullmatch(rf"none|\d+(\.\d*)?\s*({'|'.join(SECONDS)})?", text):
        raise ValueError("write it as 90s, 15min, 2h or 3d, as a number in the time column's units, or as none")
    return text


def _encoding(value: Any) -> str:
    try:
        return io.TextIOWrapper(io.BytesIO(), _text(value)).encoding
    except LookupError:
        raise ValueError("it is no text encoding; write it as utf-8, cp1252 or utf-16") from None


def _option(parse: Parse, metavar: str | None, description: str, default: Any = None) -> Any:
    return dataclasses.field(default=default, metadata={"parse": parse, "metavar": metavar, "help": description})


@dataclasses.dataclass(frozen=True)
class ImportOptions:
    """The keywords of `import_log`, which are also the flags of `offline-rl import` and the keys of an import file."""

    observation: Names = _option(_names, "COLUMNS", "Names, wildcards or prev(COLUMN, N), joined by commas.")
    action: Names = _option(_names, "COLUMNS", "Names or wildcards, joined by commas.")
    next_observation: Names = _option(_names, "COLUMNS", "`none` uses the following row.")
    reward: str | None = _option(_text, "COLUMN", "A column, a formula such as '-abs(room - 21)', or none.")
    terminated: str | None = _option(_text, "COLUMN", "True where the task itself ended; or a formula.")
    truncated: str | None = _option(_text, "COLUMN", "True where the episode was cut off; or a formula.")
    episode: Names = _option(_names, "COLUMNS", "The episode's label.")
    time: Names = _option(_names, "COLUMNS", "Orders the rows, and shows gaps.")
    action_mask: Names = _option(_names, "COLUMNS", "1 for each action that was legal.")
    next_action_mask: Names = _option(_names, "COLUMNS", "The same, after the step.")
    propensity: str | None = _option(_text, "COLUMN", "The logged action's probability, or a formula.")
    categorical: Names = _option(_names, "COLUMNS", "Columns whose numbers are categories.")
    missing: tuple[str, ...] = _option(
        _tokens, "TOKENS", "What marks a missing value; COLUMN=TOKEN for one column.", ()
    )
    fill_forward: int | None = _option(_count, "N", "A missing observation keeps its last value for N rows.")
    action_type: str | None = _option(_one_of("continuous", "discrete"), "TYPE", "continuous or discrete.")
    action_bounds: tuple[float, float] | str | None = _option(
        _bounds, "LOW,HIGH", "Or `data`, the default without --env."
    )
    action_codes: tuple[str, ...] = _option(
        _tokens, "CODES", "Every choice of a discrete action, in its mask's order.", ()
    )
    row_layout: RowLayout | None = _option(_one_of(*_LAYOUTS), "LAYOUT", f"What a row holds: {', '.join(_LAYOUTS)}.")
    ends: str | None = _option(_one_of("terminal", "truncated"), "KIND", "How episodes end: terminal or truncated.")
    time_limit: int | None = _option(_count, "N", "Episodes this long were cut off.")
    cut: int | Period | None = _option(_cut, "LENGTH", "Cut into N steps, or by hour, day, week, month or year.")
    max_gap: str | None = _option(_duration, "TIME", "The longest step, such as 2h, or none.")
    split_at_jumps: bool = _option(_switch, None, "Take a jump in the observation for a reset.", False)
    step: str | None = _option(_duration, "TIME", "Join readings into one row for each step, such as 1min.")
    hold: str | None = _option(_duration, "TIME", "In joining, how long a reading stays valid, such as 10min.")
    tag: str | None = _option(_text, "COLUMN", "In a long table, the column that names what was measured.")
    value: str | None = _option(_text, "COLUMN", "In a long table, the column of the readings.")
    good_quality: tuple[str, ...] = _option(_tokens, "CODES", "In a long table, the qualities to keep; or all.", ())
    columns: tuple[str, ...] = _option(_tokens, "NAMES", "Each column's name in turn, if there is no header.", ())
    time_axis: str | None = _option(_one_of("0", "1", "none"), "AXIS", "In arrays of several series: 0, 1 or none.")
    split: str | None = _option(_text, "NAME", "Take only this part of a file, such as train.")
    time_format: str | None = _option(_text, "FORMAT", "How dates are written, such as '%d/%m/%Y %H:%M'.")
    decimal: str | None = _option(_one_of(".", ","), ".|,", "A CSV file's decimal mark.")
    encoding: str | None = _option(_encoding, "NAME", "The text's encoding, such as cp1252, if it is not UTF-8.")
    sheet: str | None = _option(_text, "NAME", "A spreadsheet's sheet, or a database's table.")
    image_size: tuple[int, int] | None = _option(_size, "HxW", "Scale a LeRobot dataset's cameras, as to 96x128.")
    env: str | None = _option(_text, "ID", "A Gymnasium environment to evaluate in.")
    d4rl: str | None = _option(_text, "NAME", "Which official D4RL file it is, or none.")
    infos: bool = _option(_switch, None, "Keep the numeric infos too.", False)
    drop_invalid: bool = _option(_switch, None, "Leave out transitions with NaN or infinity.", False)
    measure: tuple[str, ...] = _option(_measures, "NAME:FORMULA", "To judge and limit, as 'hot: T > 332'.", ())
    past: tuple[str, ...] = _option(_lags, "prev(COLUMN,N)", "The same as naming it in --observation.", ())


def parse_options(choices: Mapping[str, Any]) -> ImportOptions:
    parsers = {field.name: field.metadata["parse"] for field in dataclasses.fields(ImportOptions)}
    parsed = {}
    past: list[str] = []
    for key, value in choices.items():
        if key not in parsers:
            hint = did_you_mean(key[:100], parsers)
            raise OfflineRLError(f"{key[:100]!r} is not a choice of an import.{hint} See `offline-rl import --help`.")
        try:
            plain, lags = _split_off_lags(value) if key == "observation" else (value, [])
            past += _lags(lags)
            if plain is not None:
                parsed[key] = parsers[key](plain)
        except ValueError as error:
            raise OfflineRLError(f"{flag(key)} {value!r:.100} is not valid: {error}.") from None
    parsed["past"] = _lags([*past, *parsed.get("past", ())])
    return ImportOptions(**parsed)


def choices_of(options: ImportOptions) -> dict[str, Any]:
    """The options that differ from the defaults, as JSON would hold them."""
    changed = {key: value for key, value in vars(options).items() if value != getattr(ImportOptions, key)}
    return {key: list(value) if isinstance(value, tuple) else value for key, value in changed.items()}


def flag(key: str) -> str:
    return f"--{key.replace('_', '-')}"
