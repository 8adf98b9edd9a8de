"""Which of a log's columns each `prev()` names."""

import math
from typing import Literal

from offline_rl._importer.columns import expand
from offline_rl._importer.options import lag_of
from offline_rl._importer.readers.table import listed
from offline_rl._importer.spaces import Encoder
from offline_rl._schema.manifest import Lag
from offline_rl._store.source import BadData

_ROOTS: tuple[Literal["observation", "action"], ...] = ("observation", "action")


def find_lags(texts: tuple[str, ...], encoder: Encoder) -> tuple[Lag, ...]:
    """A policy can remember only what it has seen or done."""
    known = {}
    for root in _ROOTS:
        fields = getattr(encoder.description, f"{root}s")
        starts = [0] * len(fields)
        for column in getattr(encoder.coding, f"{root}s"):
            start = starts[column.field]
            starts[column.field] += math.prod(column.shape)
            if fields[column.field].kind != "image":
                elements = start, starts[column.field]
                known[column.name] = Lag(column=column.name, steps=1, root=root, field=column.field, elements=elements)
    lags = []
    for wanted, steps in map(lag_of, texts):
        names = expand(wanted, list(known))
        if not names:
            raise BadData(
                f"prev() names {wanted!r}, and a policy can remember only {listed(list(known))}",
                "If it is a number or a word that is known when the policy acts, add it to --observation.",
            )
        lags += [known[name].model_copy(update={"steps": steps}) for name in names]
    return tuple(dict.fromkeys(lags))
