"""Which datasets there are, as far as can be told without a network."""

import functools
import itertools
import re
from collections.abc import Iterable

from offline_rl._core.errors import did_you_mean
from offline_rl._core.paths import bundled, home, minari_home
from offline_rl._schema.dataset_ids import EMBEDDED_ID, id_of_folder, is_id

MAX_NAMESPACE_DEPTH = 5


@functools.cache
def official_ids() -> list[str]:
    ids: list[str] = []
    for line in (bundled("datasets") / "official.txt").read_text().splitlines():
        if not line.startswith("#"):
            alternatives = [part.split(",") for part in re.split(r"[{}]", line)]  # As a shell expands braces.
            ids += map("".join, itertools.product(*alternatives))
    return ids


def stored_ids() -> list[str]:
    return sorted(filter(is_id, [id_of_folder(path.name) for path in home().glob("stores/*")]))


def minari_ids() -> list[str]:
    root = minari_home()
    folders = [data.parent for depth in range(MAX_NAMESPACE_DEPTH) for data in root.glob("*/" * depth + "*/data")]
    return sorted(filter(is_id, [folder.relative_to(root).as_posix() for folder in folders]))


def nearest(dataset_id: str, more: Iterable[str] = ()) -> str:
    """A sentence, with a leading space, that offers the nearest known IDs."""
    known = {*stored_ids(), *minari_ids(), *official_ids(), EMBEDDED_ID, *more}
    return did_you_mean(dataset_id, sorted(known - {dataset_id}), count=3)
