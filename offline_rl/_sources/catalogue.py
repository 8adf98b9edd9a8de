"""Which datasets there are, as far as can be told without a network."""

import functools
import itertools
import re

from offline_rl._core.errors import did_you_mean
from offline_rl._core.paths import bundled, home, minari_home
from offline_rl._schema.dataset_ids import EMBEDDED_ID, id_of_folder, is_id

MAX_NAMESPACE_DEPTH = 5


def expand_braces(pattern: str) -> list[str]:
    return list(map("".join, itertools.product(*(part.split(",") for part in re.split(r"[{}]", pattern)))))


@functools.cache
def official_ids() -> list[str]:
    lines = (bundled("datasets") / "official.txt").read_text().splitlines()
    return [name for line in lines if line and not line.startswith("#") for name in expand_braces(line)]


def stored_ids() -> list[str]:
    return sorted(name for path in home().glob("stores/*") if is_id(name := id_of_folder(path.name)))


def minari_ids() -> list[str]:
    folders = (f for depth in range(1, MAX_NAMESPACE_DEPTH + 1) for f in minari_home().glob("*/" * depth + "data"))
    return sorted(name for folder in folders if is_id(name := folder.parent.relative_to(minari_home()).as_posix()))


def nearest(dataset_id: str, more: list[str] | None = None) -> str:
    """A sentence, with a leading space, that offers the nearest known IDs."""
    known = {*stored_ids(), *minari_ids(), *official_ids(), EMBEDDED_ID, *(more or [])}
    return did_you_mean(dataset_id, sorted(known - {dataset_id}), count=3)
