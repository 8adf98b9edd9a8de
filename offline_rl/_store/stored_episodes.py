"""Reading a store back as episodes, one at a time."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from offline_rl._schema.spaces import SpaceField
from offline_rl._store.integrity import require_not_replaced
from offline_rl._store.source import Episode
from offline_rl._store.store import PROPENSITY, STEPS, TEXT, Store, column_names, info_column


def read_episodes(store: Store, numbers: Iterable[int]) -> Iterator[Episode]:
    try:
        yield from _episodes(store, numbers)
    except (OSError, ValueError, IndexError):
        require_not_replaced(store)
        raise
    require_not_replaced(store)


def _episodes(store: Store, numbers: Iterable[int]) -> Iterator[Episode]:
    manifest = store.manifest
    starts, lengths, steps, returns = (store.array(f"episodes/{key}") for key in ("start", "length", "steps", "return"))
    for number in numbers:
        rows = slice(int(starts[number]), int(starts[number] + lengths[number]))
        reward, terminated, truncated = (
            store.read(f"{STEPS}/next/{key}", rows)[:, 0] for key in ("reward", "terminated", "truncated")
        )
        yield Episode(
            f"episode {number} of {manifest.dataset_id}",
            _fields(store, "observation", manifest.observations, rows),
            _fields(store, "action", manifest.actions, rows),
            reward,
            terminated,
            truncated,
            next_observations=[
                _decoded(store, field, store.next_observations(field, np.arange(rows.start, rows.stop)))
                for field in manifest.observations
            ],
            infos={path: _info(store, path, rows) for path in manifest.infos},
            logged=(int(steps[number]), float(returns[number])),
            propensities=store.read(PROPENSITY, rows) if manifest.has_propensities else None,
        )


def _fields(store: Store, root: str, fields: Sequence[SpaceField], rows: slice) -> list[np.ndarray]:
    arrays = [store.read(column, rows) for column in column_names(f"{STEPS}/{root}", fields)]
    return [_decoded(store, field, values) for field, values in zip(fields, arrays, strict=True)]


def _decoded(store: Store, field: SpaceField, values: np.ndarray) -> np.ndarray:
    if field.kind != "text":
        return values
    blob = store.array(TEXT)
    return np.array([blob[start:stop].tobytes().decode() for start, stop in values], dtype=object)


def _info(store: Store, path: tuple[str, ...], rows: slice) -> np.ndarray:
    values, following = store.read(info_column("info", path), rows), info_column("next/info", path)
    return np.concatenate([values, store.read(following, rows)[-1:]]) if following in store.columns else values
