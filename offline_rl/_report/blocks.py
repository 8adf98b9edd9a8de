"""What a report is made of, whatever its format, and how it prints numbers. Every string is plain text."""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING

from offline_rl._core.console import amount

if TYPE_CHECKING:
    from matplotlib.figure import Figure

NOTHING = "n/a"


@dataclasses.dataclass
class Heading:
    text: str
    level: int = 2


@dataclasses.dataclass
class Text:
    text: str
    warning: bool = False


@dataclasses.dataclass
class Value:
    """A number in a table, with its standard deviation or interval in smaller type."""

    text: str
    spread: str = ""
    bold: bool = False
    italic: bool = False


@dataclasses.dataclass
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[str | Value]]
    number_columns: Sequence[int] = ()
    code_columns: Sequence[int] = ()
    summary_rows: int = 0
    """How many of the last rows sum up the others, and stand below a rule."""
    caption: str = ""


@dataclasses.dataclass
class Chart:
    figure: "Figure"
    description: str
    narrow: "Figure | None" = None
    """The same figure, laid out for a phone."""


@dataclasses.dataclass
class SideBySide:
    charts: Sequence[Chart]


Block = Heading | Text | Table | Chart | SideBySide


def number(value: float | None) -> str:
    if value is None:
        return NOTHING
    if abs(value) >= 1e9:
        return f"{value:.3g}"
    return f"{value:,.0f}" if abs(value) >= 100 else amount(value)


def rounded(value: float, decimals: int = 1) -> str:
    """Only zero itself is printed as zero: a value that would round to it keeps one significant digit."""
    if abs(value) >= 1e9:
        return number(value)
    if value and not round(value, decimals):
        return f"{value:.1g}"
    return f"{value + 0.0:,.{decimals}f}"  # Adding zero drops the sign of -0.0.


def as_precise_as(mean_text: str, spread: float) -> str:
    if "e" in mean_text:
        return f"{spread:.2g}"
    return rounded(spread, len(mean_text.partition(".")[2]))


def interval(value: float | None, low: float | None, high: float | None) -> str:
    return number(value) if low is None else f"{number(value)} [{number(low)}, {number(high)}]"
