"""Faults in a dataset that ruin training without any error. Found once, at conversion, and kept in the manifest."""

import statistics
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from offline_rl._core.lists import abbreviated
from offline_rl._schema.codec import element_labels, element_offsets
from offline_rl._schema.manifest import Description
from offline_rl._schema.spaces import SpaceField
from offline_rl._store.rounding import extremes
from offline_rl._store.store import STEPS, column_names

PILED_SHARE = 0.25
LONGEST_BY_CHANCE = 9
WILD_RATIO = 1e4
WILD_SIZE = 1e8
LOOSE_BOUNDS_RATIO = 100

Blocks = Callable[[str], Iterator[np.ndarray]]
"""Reads a column, a part at a time."""


def find_faults(description: Description, blocks: Blocks, reward_column: str) -> tuple[str, ...]:
    faults = list(_observation_faults(description, blocks))
    for field, column in _boxes("action", description.actions):
        faults += _action_faults(description, field, column, blocks)
    if description.has_rewards:
        faults += _reward_faults(blocks(reward_column))
    return (*faults, *_time_limit_faults(description, blocks), *_duplicate_faults(description, blocks))


def _observation_faults(description: Description, blocks: Blocks) -> Iterator[str]:
    ranges: list[tuple[str, float, float]] = []
    for field, column in _boxes("observation", description.observations):
        ranges += zip(element_labels(description, "observation", field), *_range(blocks(column)), strict=True)
    constant = [name for name, low, high in ranges if low == high]
    if constant:
        yield f"constant features: {abbreviated(constant)}; check that they were logged"
    if len(constant) == len(ranges):
        return
    usual = statistics.median_low(high - low for _, low, high in ranges if low < high)
    wild = [
        f"{name} ({low:.3g} to {high:.3g})"
        for name, low, high in ranges
        if high - low > WILD_RATIO * usual or max(-low, high) > WILD_SIZE
    ]
    if wild:
        yield f"wildly scaled features: {abbreviated(wild)}, where most span about {usual:.3g}; look for outliers"


def _action_faults(description: Description, field: SpaceField, column: str, blocks: Blocks) -> Iterator[str]:
    least, most = _range(blocks(column))
    bounds = np.array([field.low, field.high], dtype=np.float32)  # None becomes NaN.
    low, high = np.where(np.isnan(bounds), [least, most], bounds)
    rows = outside = piled = 0
    for block in blocks(column):
        flat = np.asfortranarray(block.reshape(len(block), -1))  # Reducing over a row is then quick.
        rows += len(flat)
        outside += ((flat < low) | (flat > high)).any(axis=1).sum()
        piled += (((flat == low) | (flat == high)) & (low < high)).any(axis=1).sum()
    if outside:
        yield f"actions outside their bounds in {outside:,} of {rows:,} steps; training clips them"
    if piled > max(PILED_SHARE * rows, 2 * field.size):
        yield f"actions piled on their bounds in {piled / rows:.0%} of steps; a tanh policy can only approach them"
    loose = np.flatnonzero((high - low > LOOSE_BOUNDS_RATIO * (most - least)) & (least < most))
    if loose.size:
        names = element_labels(description, "action", field)
        first = loose[0]
        offset = element_offsets(description, "action", field)[first]
        yield (
            f"action bounds far wider than the actions in {abbreviated(names[element] for element in loose)}: "
            f"{low[first] + offset:g} to {high[first] + offset:g}, around {least[first] + offset:.4g} to "
            f"{most[first] + offset:.4g}; a policy spans its bounds, and will be too coarse; import the log or the "
            "Minari folder again with `--action-bounds data`, or with the real --action-bounds=LOW,HIGH"
        )
    if (least == most).all() and rows > 1:
        yield "the action never changes, so there is nothing to choose between"


def _reward_faults(blocks: Iterator[np.ndarray]) -> Iterator[str]:
    (low,), (high,) = _range(blocks)
    if low == high:
        yield f"a constant reward of {low:g}; only where episodes terminate can tell actions apart"
    if max(-low, high) > WILD_SIZE:
        yield f"wildly scaled rewards, from {low:.3g} to {high:.3g}; look for outliers, or set reward_scale"


def _time_limit_faults(description: Description, blocks: Blocks) -> Iterator[str]:
    lengths = np.concatenate(list(blocks("episodes/steps")))
    terminated = np.concatenate(list(blocks("episodes/terminated")))
    terminations = sum(block.sum() for block in blocks(f"{STEPS}/next/terminated"))
    truncations = sum(block.sum() for block in blocks(f"{STEPS}/next/truncated"))
    # Terminations before an episode's last step, in a log that has truncations too, mark a goal.
    if terminations > terminated.sum() and truncations >= len(lengths):
        return
    longest = lengths.max()
    suspects = terminated[lengths == longest].sum()
    is_limit = longest == (description.environment or {}).get("max_episode_steps")
    is_common = suspects >= max(3, len(lengths) / 10)
    if longest >= 10 and suspects > (lengths == longest).sum() / 2 and (is_limit or is_common):
        yield (
            f"time limits recorded as terminations, it seems: {suspects:,} of {len(lengths):,} episodes terminate at "
            f"exactly {longest:,} steps; if so, import again with --time-limit {longest}"
        )


def _duplicate_faults(description: Description, blocks: Blocks) -> Iterator[str]:
    hashes = np.concatenate(list(blocks("episodes/hash")))
    lengths = np.concatenate(list(blocks("episodes/length")))
    _, firsts, counts = np.unique(hashes, return_index=True, return_counts=True)
    repeats = len(hashes) - len(firsts)
    # Where states recur, the shortest episodes repeat by chance, and so do single steps of a few categories.
    has_categories = any(field.kind not in ("box", "image") for field in description.observations)
    shortest_suspect = max(min(np.median(lengths), LONGEST_BY_CHANCE + 1), 2 if has_categories else 1)
    if (lengths[firsts[counts > 1]] >= shortest_suspect).any():
        yield f"duplicate episodes: {repeats:,} of {len(hashes):,} repeat another exactly"


def _range(blocks: Iterator[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    low = np.array(np.inf)
    high = np.array(-np.inf)
    for block in blocks:
        least, most = extremes(block.reshape(len(block), -1))
        low = np.minimum(low, least)
        high = np.maximum(high, most)
    return low, high


def _boxes(root: str, fields: Sequence[SpaceField]) -> list[tuple[SpaceField, str]]:
    pairs = zip(fields, column_names(f"{STEPS}/{root}", fields), strict=True)
    return [(field, column) for field, column in pairs if field.kind == "box"]
