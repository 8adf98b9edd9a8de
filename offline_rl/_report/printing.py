"""Numbers as a report prints them. None but zero itself is printed as zero."""

from offline_rl._core.console import amount
from offline_rl._report.statistics import Estimate

NOTHING = "n/a"


def number(value: float | None) -> str:
    if value is None:
        return NOTHING
    if abs(value) >= 1e9:
        return f"{value:.3g}"
    return f"{value:,.0f}" if abs(value) >= 100 else amount(value)


def rounded(value: float, decimals: int) -> str:
    """To so many decimals, or to one significant digit where that would show none."""
    if abs(value) >= 1e9:
        return number(value)
    return f"{value + 0.0:,.{decimals}f}" if round(value, decimals) or not value else f"{value:.1g}"


def as_precise_as(text: str, value: float) -> str:
    """A spread, to the precision that its mean was printed with."""
    return f"{value:.2g}" if "e" in text else rounded(value, len(text.partition(".")[2]))


def interval(found: Estimate | None) -> str:
    if found is None:
        return NOTHING
    return number(found.value) + ("" if found.low is None else f" [{number(found.low)}, {number(found.high)}]")


def some(items: list[str], most: int = 4) -> str:
    return ", ".join(items[:most]) + (f" and {len(items) - most} more" if len(items) > most else "")
