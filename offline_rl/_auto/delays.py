"""Whether earlier steps tell more of what follows than the observation and the action do. It needs no torch."""

import math

import numpy as np

from offline_rl._schema.codec import element_labels
from offline_rl._store.store import CHAIN_STOPS, STEPS, Store, column_names

ROWS = 6000
FEWEST_ROWS = 300
MOST_STEPS_BACK = 12
MOST_COLUMNS = 40
MOST_CATEGORIES = 32
RANDOM_FEATURES = 96
MOST_CHOSEN = 4
LEAST_SHARE = 0.15
"""Of an outcome's error, that an earlier value must remove."""
LEAST_ERROR = 0.003
"""Of an outcome's variance. An error below this is not worth explaining."""
LEAST_EVIDENCE = 30
"""As a squared t statistic."""


def helpful_lags(store: Store) -> list[str]:
    """The `prev()` to add, by forward selection on the errors of a ridge regression.

    An action that takes effect late is still on its way until then, so each step back to it is named.
    """
    dataset = store.manifest
    fields = (*dataset.observations, *dataset.actions)
    is_plain = all(field.kind not in ("image", "text") for field in fields)
    if "columns" not in dataset.source or not is_plain or sum(field.size for field in fields) > MOST_COLUMNS:
        return []
    random = np.random.default_rng(0)
    rows = np.sort(random.choice(dataset.transitions, min(ROWS, dataset.transitions), replace=False))
    bounds = np.append(0, store.array(CHAIN_STOPS))
    steps_before = rows - bounds[bounds.searchsorted(rows, side="right") - 1]
    longest = min(MOST_STEPS_BACK, int(np.median(steps_before)))
    rows = rows[(steps_before >= longest) & ~store.array(f"{STEPS}/next/terminated")[rows, 0]]
    if not longest or len(rows) < FEWEST_ROWS:
        return []

    observed = _columns(store, "observation", rows)
    chosen = _columns(store, "action", rows)
    earlier: dict[tuple[str, int], np.ndarray] = {}
    for steps in range(1, longest + 1):
        for root in ("observation", "action"):
            earlier |= {(name, steps): values for name, values in _columns(store, root, rows - steps).items()}
    given = [earlier.pop(key) for key in list(earlier) if any(key == (lag.column, lag.steps) for lag in dataset.lags)]
    following = _columns(store, "next/observation", rows)
    outcomes = _standard(np.hstack([*following.values(), store.rewards()[rows, None]]))
    inputs = _standard(np.hstack([*observed.values(), *chosen.values(), *given]))
    hidden = inputs @ random.normal(size=(inputs.shape[1], RANDOM_FEATURES)) / math.sqrt(inputs.shape[1])
    features = np.hstack([inputs, np.maximum(hidden + random.normal(size=RANDOM_FEATURES), 0), np.ones((len(rows), 1))])

    owners = [key for key, values in earlier.items() for _ in values.T]
    both = np.hstack([outcomes, *map(_standard, earlier.values())])
    both -= features @ np.linalg.solve(features.T @ features + 1e-3 * np.eye(features.shape[1]), features.T @ both)
    lags = []
    for index in _selected(*np.hsplit(both, [outcomes.shape[1]])):
        name, steps = owners[index]
        lags += [(name, back) for back in range(1 if name in chosen else steps, steps + 1) if (name, back) in earlier]
    return [f"prev({name})" if steps == 1 else f"prev({name}, {steps})" for name, steps in dict.fromkeys(lags)]


def _selected(errors: np.ndarray, candidates: np.ndarray) -> list[int]:
    selected = []
    for _ in range(MOST_CHOSEN if candidates.size else 0):
        products = np.square(candidates.T @ errors)
        sizes = np.square(candidates).sum(axis=0)[:, None] + 1e-4 * len(errors)
        shares = products / sizes / (np.square(errors).sum(axis=0) + LEAST_ERROR * len(errors))
        evidence = products / (np.square(candidates).T @ np.square(errors) + 1e-30)
        gains = (shares * (evidence > LEAST_EVIDENCE)).max(axis=1)
        if gains.max() < LEAST_SHARE:
            break
        selected.append(int(gains.argmax()))
        direction = candidates[:, selected[-1]] / np.linalg.norm(candidates[:, selected[-1]])
        candidates = candidates - np.outer(direction, direction @ candidates)
        errors = errors - np.outer(direction, direction @ errors)
    return selected


def _columns(store: Store, root: str, rows: np.ndarray) -> dict[str, np.ndarray]:
    """By the log's name: [rows, 1] for a number, and flags for a category."""
    side = root.removeprefix("next/")
    fields = getattr(store.manifest, f"{side}s")
    columns: dict[str, np.ndarray] = {}
    for field, stored in zip(fields, column_names(f"{STEPS}/{root}", fields), strict=True):
        values = store.array(stored)[rows].reshape(-1, field.size).astype(float)
        labels = element_labels(store.manifest, side, field)
        for index, label in enumerate(labels):
            column = values[:, index, None]
            if field.categories:
                column = 1.0 * (column == np.array(field.categories[index][:MOST_CATEGORIES]))
            # An element of an array goes by the array's name.
            name = label if label in store.manifest.source["columns"][side] else label.rpartition("[")[0] or label
            if label.startswith(f"{side}[") and len(store.manifest.source["columns"][side]) == 1:
                (name,) = store.manifest.source["columns"][side]
            columns[name] = np.hstack([columns[name], column]) if name in columns else column
    return columns


def _standard(values: np.ndarray) -> np.ndarray:
    spread = np.where(np.ptp(values, axis=0) > 0, values.std(axis=0), np.inf)
    return ((values - values.mean(axis=0)) / spread).clip(-10, 10)
