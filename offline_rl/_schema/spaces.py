"""Observation and action spaces as a flat, ordered list of fields."""

import math
from collections.abc import Sequence
from typing import Any, Literal

from offline_rl._schema.records import Record

Kind = Literal["box", "image", "discrete", "multi_discrete", "multi_binary", "text"]
MOST_COMBINATIONS = 1024
"""Several discrete parts become one discrete action, unless they have more combinations than this."""


class SpaceField(Record):
    """One array in a space. A Box is one field; a Dict or Tuple has one for each leaf."""

    path: tuple[str | int, ...] = ()
    """The Dict keys and Tuple positions that lead to it."""
    kind: Kind
    shape: tuple[int, ...]
    low: tuple[float | None, ...] = ()
    """A bound for each element, None where there is none. Discrete kinds give their first and last value, and
    an image only its brightest."""
    high: tuple[float | None, ...] = ()
    integer: bool = False
    """Whether a box holds whole numbers, which float32 would round."""
    is_action_mask: bool = False
    """Whether this multi_binary observation marks the legal actions with 1. It has an element for each choice of
    each discrete part of the action, in field and element order."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def categories(self) -> list[range]:
        """The values that each element of a discrete field can take; empty for other kinds."""
        if self.kind not in ("discrete", "multi_discrete"):
            return []
        return [range(int(low or 0), int(high or 0) + 1) for low, high in zip(self.low, self.high, strict=True)]

    @property
    def flat_size(self) -> int:
        """Its width as an MLP's input."""
        return sum(map(len, self.categories)) or self.size

    @property
    def dtype(self) -> str:
        """The type that it is stored as."""
        if self.kind == "box" and not self.integer:
            return "float32"
        return {"image": "uint8", "multi_binary": "int8"}.get(self.kind, "int64")

    def label(self, root: str) -> str:
        return "/".join([root, *map(str, self.path)])

    def pick(self, value: Any) -> Any:
        """This field's part of a nested value."""
        for part in self.path:
            value = value[part]
        return value


def numeric(fields: Sequence[SpaceField]) -> list[SpaceField]:
    """The fields that a network sees."""
    return [field for field in fields if field.kind != "text"]


MOST_COMBINATIONS = 1024
"""Several discrete parts become one discrete action, unless they have more combinations than this."""


def without_ones(shape: Sequence[int]) -> list[int]:
    return [length for length in shape if length != 1]


def describe(fields: Sequence[SpaceField], bounds: bool = False) -> str:
    texts = []
    for field in fields:
        text = f"{'/'.join(map(str, field.path))} {field.kind}{list(field.shape) or ''}".strip()
        if field.is_action_mask:
            text += " of legal actions"
        elif bounds and field.low and None not in field.low + field.high:
            text += f" from {min(low or 0 for low in field.low):g} to {max(high or 0 for high in field.high):g}"
        texts.append(text)
    return ", ".join(texts)


def choices_of(field: SpaceField) -> list[range]:
    """The values that each element of an action's field can take; empty if it is continuous."""
    return [range(2)] * field.size if field.kind == "multi_binary" else field.categories


def is_discrete(actions: Sequence[SpaceField]) -> bool:
    counts = [len(choices) for field in actions for choices in choices_of(field)]
    return all(map(choices_of, actions)) and (len(counts) == 1 or math.prod(counts) <= MOST_COMBINATIONS)
