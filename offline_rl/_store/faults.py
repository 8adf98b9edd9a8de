"""Faults in a dataset that ruin training without any error. Found once, at conversion, and kept in the manifest."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from offline_rl._schema.codec import element_labels, element_offsets
from offline_rl._schema.manifest import Description
from offline_rl._schema.spaces import SpaceField
from offline_rl._store.rounding import extremes
from offline_rl._store.store import STEPS, column_names

PILED_SHARE = 0.25
WILD_RATIO = 1e4
WILD_SIZE = 1e8
LOOSE_BOUNDS_RATIO = 100

Blocks = Callable[[str], Iterator[np.ndarray]]


def find_faults(description: Description, blocks: Blocks) -> tuple[str, ...]:
    """`blocks` reads a column a part at a time."""
    checks = _observations, _actions, _rewards, _endings, _duplicates
    return tuple(fault for check in checks for fault in check(description, blocks))


def _extremes(blocks: Iterator[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    low, high = np.array(np.inf), np.array(-np.inf)
    for block in blocks:
        least, most = extremes(block.reshape(len(block), -1))
        low, high = np.minimum(low, least), np.maximum(high, most)
    return low, high


def _boxes(root: str, fields: Sequence[SpaceField]) -> list[tuple[SpaceField, str]]:
    pairs = zip(fields, column_names(f"{STEPS}/{root}", fields), strict=True)
    return [(field, column) for field, column in pairs if field.kind == "box"]


def _some(names: list[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")


def _observations(description: Description, blocks: Blocks) -> Iterator[str]:
    ranges: dict[str, tuple[float, float]] = {}
    for field, column in _boxes("observation", description.observations):
        names = element_labels(description, "observation", field)
        ranges |= zip(names, zip(*_extremes(blocks(column)), strict=True), strict=True)
    if constant := [name for name, (low, high) in ranges.items() if low == high]:
        yield f"constant features: {_some(constant)}; check that they were logged"
    if widths := [high - low for low, high in ranges.values() if low < high]:
        usual = sorted(widths)[(len(widths) - 1) // 2]
        wild = [
            f"{name} ({low:.3g} to {high:.3g})"
            for name, (low, high) in ranges.items()
            if high - low > WILD_RATIO * usual or max(-low, high) > WILD_SIZE
        ]
        if wild:
            yield f"wildly scaled features: {_some(wild)}, where most span about {usual:.3g}; look for outliers"


def _actions(description: Description, blocks: Blocks) -> Iterator[str]:
    for field, column in _boxes("action", description.actions):
        low, high = np.array(field.low, dtype=np.float32), np.array(field.high, dtype=np.float32)  # None becomes NaN.
        least, most = _extremes(blocks(column))
        low, high = np.where(np.isnan(low), least, low), np.where(np.isnan(high), most, high)
        rows = outside = piled = 0
        for block in blocks(column):
            flat = np.ascontiguousarray(block.reshape(len(block), -1).T).T  # Reducing over a row is then quick.
            rows += len(flat)
            outside += ((flat < low) | (flat > high)).any(axis=1).sum()
            piled += (((flat == low) | (flat == high)) & (low < high)).any(axis=1).sum()
        if outside:
            yield f"actions outside their bounds in {outside:,} of {rows:,} steps; training clips them"
        if piled > max(PILED_SHARE * rows, 2 * field.size):
            yield f"actions piled on their bounds in {piled / rows:.0%} of steps; a tanh policy can only approach them"
        if (loose := np.flatnonzero((high - low > LOOSE_BOUNDS_RATIO * (most - least)) & (least < most))).size:
            names, at = element_labels(description, "action", field), loose[0]
            offset = element_offsets(description, "action", field)[at]
            yield (
                f"action bounds far wider than the actions in {_some([names[n] for n in loose])}: "
                f"{low[at] + offset:g} to {high[at] + offset:g}, around {least[at] + offset:.4g} to "
                f"{most[at] + offset:.4g}; a policy spans its bounds, and will be too coarse; import the log or the "
                "Minari folder again with `--action-bounds data`, or with the real --action-bounds=LOW,HIGH"
            )
        if (least == most).all() and rows > 1:
            yield "the action never changes, so there is nothing to choose between"


def _rewards(description: Description, blocks: Blocks) -> Iterator[str]:
    if not description.has_rewards:
        return
    (low,), (high,) = _extremes(blocks(f"{STEPS}/next/reward"))
    if low == high:
        yield f"a constant reward of {low:g}; only where episodes terminate can tell actions apart"
    if max(-low, high) > WILD_SIZE:
        yield f"wildly scaled rewards, from {low:.3g} to {high:.3g}; look for outliers, or set reward_scale"


def _endings(description: Description, blocks: Blocks) -> Iterator[str]:
    lengths, terminated = (np.concatenate(list(blocks(f"episodes/{name}"))) for name in ("steps", "terminated"))
    longest = lengths == lengths.max()
    at_limit = lengths.max() == (description.environment or {}).get("max_episode_steps")
    count = (longest & terminated).sum()
    # Flags before an episode's last step, in a log that has truncations too, mark a goal.
    flags = {name: sum(block.sum() for block in blocks(f"{STEPS}/next/{name}")) for name in ("terminated", "truncated")}
    if flags["terminated"] > terminated.sum() and flags["truncated"] >= len(lengths):
        return
    if count > longest.sum() / 2 and lengths.max() >= 10 and (at_limit or count >= max(3, len(lengths) / 10)):
        yield (
            f"time limits recorded as terminations, it seems: {count:,} of {len(lengths):,} episodes terminate at "
            f"exactly {lengths.max():,} steps; if so, import again with --time-limit {lengths.max()}"
        )


def _duplicates(description: Description, blocks: Blocks) -> Iterator[str]:
    hashes = np.concatenate(list(blocks("episodes/hash")))
    hashes.sort()
    # Single steps of a few categories repeat by chance.
    if (repeats := (hashes[1:] == hashes[:-1]).sum()) and (
        all(field.kind in ("box", "image") for field in description.observations)
        or any((block > 1).any() for block in blocks("episodes/length"))
    ):
        yield f"duplicate episodes: {repeats:,} of {len(hashes):,} repeat another exactly"
