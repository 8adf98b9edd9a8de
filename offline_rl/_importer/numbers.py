"""Numbers as people and spreadsheets write them."""

import math
import re
import unicodedata
from collections.abc import Iterable

from offline_rl._store.source import BadData

_WORDS = {
    **dict.fromkeys(("true", "t", "yes", "y", "wahr", "vrai", "verdadero"), 1.0),
    **dict.fromkeys(("false", "f", "no", "n", "falsch", "faux", "falso"), 0.0),
    **dict.fromkeys(("", "na", "n/a", "#n/a", "null", "none", "-", "?", "\\n"), math.nan),
}
_TYPOGRAPHY = str.maketrans({"\u2212": "-", "\u2013": "-", "\u2019": "'", "\u200b": None})
OTHER_MARK = {".": ",", ",": "."}


def _pattern(decimal: str) -> re.Pattern[str]:
    whole = rf"\d*|[1-9]\d{{0,2}}(?:[{OTHER_MARK[decimal]} ']\d{{3}})+"
    number = rf"(?=[{decimal}]?\d)(?:{whole})(?:[{decimal}]\d*)?(?:e[+-]?\d+)?"
    return re.compile(rf"[+-]?(?:{number}|nan|inf|infinity)")


_PATTERNS = {decimal: _pattern(decimal) for decimal in OTHER_MARK}


def _normalised(cell: str) -> str:
    return unicodedata.normalize("NFKC", cell).translate(_TYPOGRAPHY).strip().lower()


def parse_number(cell: str, decimal: str) -> float:
    """A number, a flag as 0 or 1, or NaN for a missing value. Raises ValueError for anything else."""
    text = _normalised(cell)
    if _PATTERNS[decimal].fullmatch(text):
        ungrouped = re.sub(f"[ '{OTHER_MARK[decimal]}]", "", text)
        return float(ungrouped.replace(",", "."))
    if text not in _WORDS:
        raise ValueError(cell)
    return _WORDS[text]


def can_parse(cell: str, decimal: str) -> bool:
    text = _normalised(cell)
    return text in _WORDS or _PATTERNS[decimal].fullmatch(text) is not None


def looks_like_number(cell: str) -> bool:
    return any(pattern.fullmatch(_normalised(cell)) for pattern in _PATTERNS.values())


def looks_like_vector(cell: str) -> bool:
    return re.fullmatch(r"\[.*\]|\(.*,.*\)", cell.strip(), re.DOTALL) is not None


def parse_vector(cell: str) -> list[float]:
    """A cell such as `[1, 2]` or `[1. 2.]`, which is how pandas and NumPy write an array."""
    return [parse_number(part, ".") for part in re.findall(r"[^\s,;\[\]()]+", cell)]


def decimal_mark(cells: Iterable[tuple[int, str]]) -> str:
    """The mark that these cells, each with its line, use. `1,234` alone could be either, and is not guessed.

    Empty if no cell has a mark.
    """
    proof: dict[str, str] = {}
    doubt = None
    for line, cell in cells:
        if "," not in cell and ("." in proof or "." not in cell):
            continue
        marks = [mark for mark, pattern in _PATTERNS.items() if pattern.fullmatch(_normalised(cell))]
        if len(marks) == 1:
            proof.setdefault(marks[0], f"{cell!r} on line {line}")
        elif marks and "," in cell:
            doubt = doubt or f"{cell!r} on line {line}"
    if len(proof) == 2:
        raise BadData(f"it mixes decimal marks: {proof['.']}, and {proof[',']}", "Use one mark throughout.")
    if doubt and not proof:
        raise unclear_comma(doubt)
    return next(iter(proof), "")


def unclear_comma(cell: str) -> BadData:
    return BadData(f"the comma in {cell} may mark decimals or thousands", "Pass `--decimal ,` or `--decimal .`.")
