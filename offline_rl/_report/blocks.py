"""What a report is made of, whatever it is written as. Every string is plain text."""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclasses.dataclass
class Heading:
    text: str
    level: int = 2


@dataclasses.dataclass
class Text:
    text: str
    warning: bool = False


@dataclasses.dataclass
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    numbers: Sequence[int] = ()
    """Columns that are set flush right."""
    code: Sequence[int] = ()


@dataclasses.dataclass
class Chart:
    figure: "Figure"
    description: str


Block = Heading | Text | Table | Chart
