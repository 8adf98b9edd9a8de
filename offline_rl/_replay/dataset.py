"""A store as runs train on it: which episodes they use, and the statistics that they scale observations with.

Both follow from the dataset alone, so that runs can be compared, and neither depends on the units of its values.
"""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from offline_rl._core.random import Stream
from offline_rl._policy.scalers import NO_LIMIT, ActionScaler, ObservationScaler, Scalers
from offline_rl._replay.columns import Columns
from offline_rl._replay.guard import fit_guard
from offline_rl._replay.transitions import BatchOptions, Transitions
from offline_rl._schema.manifest import Manifest
from offline_rl._schema.spaces import choices_of
from offline_rl._settings.schema import OfflineSettings, Settings
from offline_rl._store.store import Store

BLOCK_VALUES = 2**21
MOST_DEVIATIONS = 10
LEGACY_STD_FLOOR = 1e-3


class TrainingData:
    """Runs that hold out the same episodes and scale alike share one."""

    def __init__(self, store: Store, settings: Settings, held_out_count: int, legacy: bool = False) -> None:
        """`legacy` is the run's `legacy_preprocessing`."""
        self.store = store
        columns = Columns.of(store)
        held_out = held_out_mask(store, held_out_count, by_hash=legacy)
        trained_on = _best_mask(store, ~held_out, settings.group(OfflineSettings).best_fraction, by_hash=legacy)
        rows = None if trained_on.all() else torch.from_numpy(rows_of(store, trained_on))
        self.held_out = torch.from_numpy(rows_of(store, held_out)) if held_out.any() else None
        scalers = fit_scalers(
            store.manifest, columns, rows, settings.frame_stack, settings.normalize_observations, legacy
        ).with_past(store.manifest, settings)
        columns.expect_random_access()
        self.transitions = Transitions(columns, scalers, BatchOptions(settings.discount), rows)
        self.guard = fit_guard(self.transitions)


def held_out_mask(store: Store, count: int, among: np.ndarray | None = None, by_hash: bool = False) -> np.ndarray:
    """For each episode, whether it is among the `count` that are kept out of training."""
    order = np.argsort(_shuffling_keys(store, by_hash), kind="stable")
    if among is not None:
        order = order[among[order]]
    held_out = np.zeros(store.manifest.episodes, dtype=bool)
    held_out[order[:count]] = True
    return held_out


def _best_mask(store: Store, among: np.ndarray, fraction: float, by_hash: bool) -> np.ndarray:
    """The fewest episodes with the highest returns that hold this share of the rows. Ties are shuffled."""
    order = np.lexsort((_shuffling_keys(store, by_hash), -store.array("episodes/return")))
    order = order[among[order]]
    rows = store.array("episodes/length")[order].cumsum()
    best = np.zeros_like(among)
    best[order[: rows.searchsorted(fraction * rows[-1]) + 1]] = True
    return best


def _shuffling_keys(store: Store, by_hash: bool) -> np.ndarray:
    """A random number for each episode's position. Exact copies share one, and so stay together."""
    hashes = store.array("episodes/hash")
    if by_hash:
        return hashes
    _, first_copy, kinds = np.unique(hashes, return_index=True, return_inverse=True)
    return Stream(0).at(0).integers(2**62, len(hashes)).numpy()[first_copy[kinds]]


def rows_of(store: Store, episodes: np.ndarray) -> np.ndarray:
    return np.flatnonzero(np.repeat(episodes, store.array("episodes/length")))


def fit_scalers(
    dataset: Manifest,
    columns: Columns | None,
    rows: Tensor | None,
    frames: int = 1,
    normalise: bool = True,
    legacy: bool = False,
) -> Scalers:
    """`rows` None is all of them."""
    scalers = Scalers.unfitted(dataset, frames)
    if scalers.actions.continuous_size:
        _fit_action_bounds(scalers.actions, columns)
    if columns and normalise:
        _fit_brightness(scalers.observations, columns, rows)
        if scalers.observations.size:
            _fit_numbers(scalers.observations, columns, rows, legacy)
    return scalers


def _blocks(scaler: ObservationScaler, columns: Columns, rows: Tensor | None) -> Iterator[list[Tensor]]:
    size = max(BLOCK_VALUES // sum(field.flat_size for field in scaler.fields), 1)
    for start in range(0, len(columns.reward if rows is None else rows), size):
        block = slice(start, start + size)
        yield [column[block if rows is None else rows[block]] for column in columns.observations]


def _fit_numbers(scaler: ObservationScaler, columns: Columns, rows: Tensor | None, legacy: bool) -> None:
    count = len(columns.reward if rows is None else rows)
    total = torch.zeros(scaler.size, dtype=torch.float64)
    low = total + math.inf
    high = total - math.inf
    for values in map(scaler.flatten, _blocks(scaler, columns, rows)):
        total = total + values.double().sum(dim=0)
        low = low.minimum(values.amin(dim=0))
        high = high.maximum(values.amax(dim=0))
    mean = total / count

    # A second pass, since a sum of squares loses a small variance around a large mean.
    squares = torch.zeros_like(total)
    two_valued = torch.ones(scaler.size, dtype=torch.bool)
    for values in map(scaler.flatten, _blocks(scaler, columns, rows)):
        squares += (values.double() - mean).square().sum(dim=0)
        two_valued &= ((values == low) | (values == high)).all(dim=0)
    std = (squares / count).sqrt()

    if legacy:
        scaler.mean[:] = mean
        scaler.std[:] = std + LEGACY_STD_FLOOR
    else:
        # A flag becomes 0 or 1, however rare it is. A feature that varies by no more than its rounding is ignored.
        constant = high - low <= 2 * torch.finfo(torch.float32).eps * mean.abs()
        scaler.mean[:] = torch.where(two_valued, low, mean)
        scaler.std[:] = torch.where(two_valued, high - low, std).masked_fill(constant, 1)
        scaler.limit[:] = MOST_DEVIATIONS * ~constant
        _scale_goals_alike(scaler)
    for field, span in scaler.spans():
        # Networks read the flags for legal actions back from the observation.
        if field.is_action_mask or (field.categories and not legacy):
            scaler.mean[span] = 0
            scaler.std[span] = 1
            scaler.limit[span] = NO_LIMIT


def _scale_goals_alike(scaler: ObservationScaler) -> None:
    """A log may have one goal throughout, and the policy must still see another as the place that it is."""
    spans = {field.path: span for field, span in scaler.spans()}
    achieved = spans.get(("achieved_goal",))
    desired = spans.get(("desired_goal",))
    if achieved and desired and scaler.mean[achieved].shape == scaler.mean[desired].shape:
        scaler.mean[desired] = scaler.mean[achieved]
        scaler.std[desired] = scaler.std[achieved]
        scaler.limit[desired] = NO_LIMIT


def _fit_brightness(scaler: ObservationScaler, columns: Columns, rows: Tensor | None) -> None:
    for number, index in enumerate(scaler.images):
        scaler.brightest[number] = 1
        for arrays in _blocks(scaler, columns, rows):
            scaler.brightest[number].clamp_(min=int(arrays[index].max()))
            if scaler.brightest[number] == scaler.fields[index].high[0]:
                break


def _fit_action_bounds(scaler: ActionScaler, columns: Columns | None) -> None:
    """The space's bounds; where it has none, the furthest logged action."""
    fields = [field for field in scaler.fields if not choices_of(field)]
    for bound, side, furthest in ((scaler.low, "low", torch.amin), (scaler.high, "high", torch.amax)):
        declared = [value for field in fields for value in getattr(field, side)]
        bound.copy_(torch.tensor([math.nan if value is None else value for value in declared]))
        if columns and None in declared:
            bound.copy_(torch.where(bound.isnan(), furthest(scaler.continuous(columns.actions), dim=0), bound))
