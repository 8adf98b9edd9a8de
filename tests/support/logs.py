"""Importing small logs, and reading back what was stored."""

from pathlib import Path

import numpy as np

from offline_rl._schema import codec as coding
from offline_rl._store.store import Store, column_names, store_path

NAME = "lab/log"
LOGS = Path(__file__).parent.parent / "logs"


def imported(cli, content, *flags):
    """`content` is a path, or what to write to log.csv."""
    if not isinstance(content, Path):
        Path("log.csv").write_bytes(content.encode() if isinstance(content, str) else content)
    path = content if isinstance(content, Path) else "log.csv"
    return cli("import", path, "--name", NAME, "--force", "--json", *flags)


def stored(name=NAME):
    return Store.open(store_path(name))


def column(name):
    return stored().array(f"steps/{name}").squeeze().tolist()


def as_logged(root, name=NAME):
    """Each transition's `observation`, `next/observation` or `action`, as a tuple of the log's own values."""
    store, side = stored(name), f"{root.removeprefix('next/')}s"
    arrays = [np.array(store.array(key)) for key in column_names(f"steps/{root}", getattr(store.manifest, side))]
    if store.manifest.coding:
        columns = getattr(store.manifest.coding, side)
        arrays = list(map(coding.decoded, columns, coding.split(columns, arrays)))
    rows = zip(*(array.reshape(len(array), -1).tolist() for array in arrays), strict=True)
    return [tuple(value for part in row for value in part) for row in rows]


def moves():
    """Each transition's first observed value, before and after, to float32's digits."""
    pairs = zip(as_logged("observation"), as_logged("next/observation"), strict=True)
    return [(round(before[0], 4), round(after[0], 4)) for before, after in pairs]


def counts(result):
    facts = result.json()
    return facts["episodes"], facts["transitions"]


def faults(result):
    return "\n".join(result.json()["faults"])
