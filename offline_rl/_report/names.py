"""The author's choice of methods, and their display names, which may hold maths between dollar signs."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Self

from pylatexenc.latex2text import LatexNodes2Text

from offline_rl._core.errors import OfflineRLError, did_you_mean
from offline_rl._core.lists import abbreviated
from offline_rl._report.methods import Method

_RENAMING = " as "
_MATHS = re.compile(r"(?<!\\)(\$.+?(?<!\\)\$)")


class DisplayName(str):
    """Plain text wherever a string will do. LaTeX tables take its `parts`, of which every second one is maths."""

    written: str
    parts: list[str]

    def __new__(cls, written: str) -> Self:
        parts = _MATHS.split(written)
        parts[::2] = [text.replace(r"\$", "$") for text in parts[::2]]
        plain = list(parts)
        plain[1::2] = map(LatexNodes2Text().latex_to_text, parts[1::2])
        name = super().__new__(cls, "".join(plain))
        name.written = written
        name.parts = parts
        return name

    def __getnewargs__(self) -> tuple[str]:
        """A copy made from the plain text would take its dollar signs for maths."""
        return (self.written,)


def chosen_methods(methods: Sequence[Method], wanted: Iterable[str] | Mapping[str, str]) -> list[Method]:
    """Those with the wanted labels, in that order. `LABEL as NAME`, or a mapping, also renames them."""
    by_label = {method.label: method for method in methods}
    pairs = wanted.items() if isinstance(wanted, Mapping) else (_label_and_name(text, by_label) for text in wanted)
    chosen: list[Method] = []
    for label, name in pairs:
        if label not in by_label:
            raise OfflineRLError(
                f"These runs have no method {label!r}.{did_you_mean(label, by_label)} "
                f"Choose from {abbreviated(list(map(repr, by_label)), 20)}."
            )
        method = by_label[label]
        if name is not None:
            method.label = DisplayName(name.strip())
        if not method.label:
            raise OfflineRLError(f"The new name of {label!r} is empty. Write one, as in '{label} as Ours'.")
        if any(other is method or other.label == method.label for other in chosen):
            raise OfflineRLError(f"{method.label!r} is among the methods twice. Give each once, with its own name.")
        chosen.append(method)
    return chosen


def _label_and_name(text: str, labels: Mapping[str, Method]) -> tuple[str, str | None]:
    """A label may itself hold the word `as`."""
    if text in labels:
        return text, None
    renamed = [label for label in labels if text.startswith(label + _RENAMING)]
    if not renamed:
        return text.partition(_RENAMING)[0], None
    label = max(renamed, key=len)
    return label, text.removeprefix(label + _RENAMING)
