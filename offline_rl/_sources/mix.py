"""New datasets from the episodes of others."""

import dataclasses
import math
from collections.abc import Generator, Sequence
from typing import Any

import numpy as np

from offline_rl._core.errors import OfflineRLError
from offline_rl._schema.manifest import Description
from offline_rl._schema.spaces import describe
from offline_rl._store.integrity import require_whole
from offline_rl._store.source import Episode
from offline_rl._store.store import Store
from offline_rl._store.stored_episodes import read_episodes


class MixSource:
    def __init__(self, stores: Sequence[Store], episodes: int | None, best: float | None, seed: int) -> None:
        """From each store: the `best` share by return, then a random number of `episodes` of those."""
        for store in stores:
            require_whole(store)
        rng = np.random.default_rng(seed)
        self.parts = [(store, _chosen(store, episodes, best, rng)) for store in stores]
        parts = [_summary(store, numbers) for store, numbers in self.parts]
        self.expected_steps = sum(part["transitions"] for part in parts)
        origin = {"kind": "mix", "parts": parts, "episodes": episodes, "best": best, "seed": seed}
        self.description = _shared_description(stores, origin)

    def episodes(self) -> Generator[Episode, None, None]:
        for store, numbers in self.parts:
            for episode in read_episodes(store, numbers):
                yield episode if self.description.has_propensities else dataclasses.replace(episode, propensities=None)


def _chosen(store: Store, episodes: int | None, best: float | None, rng: np.random.Generator) -> np.ndarray:
    if best and not store.manifest.has_rewards:
        raise OfflineRLError(f"{store.manifest.dataset_id} has no rewards to rank its episodes by. Leave out --best.")
    returns = store.array("episodes/return")
    numbers = (-returns).argsort(kind="stable")[: math.ceil(round(len(returns) * (best or 1), 6)) or 1]
    if episodes and episodes > len(numbers):
        raise OfflineRLError(f"{store.manifest.dataset_id} offers {len(numbers):,} episodes. Lower --episodes.")
    return np.sort(rng.choice(numbers, episodes, replace=False) if episodes else numbers)


def _summary(store: Store, numbers: np.ndarray) -> dict[str, Any]:
    return {
        "dataset_id": store.manifest.dataset_id,
        "fingerprint": store.manifest.fingerprint,
        "episodes": len(numbers),
        "transitions": int(store.array("episodes/length")[numbers].sum()),
        "mean_return": float(store.array("episodes/return")[numbers].mean()),
    }


def _shared_description(stores: Sequence[Store], origin: dict[str, Any]) -> Description:
    first, *others = (store.manifest for store in stores)
    for other in others:
        if other.coding != first.coding:
            raise OfflineRLError(
                f"{first.dataset_id} and {other.dataset_id} were imported with other codes, offsets or filling, so "
                "one stored number would mean two things. Import their logs together, or use `import --append`."
            )
        if other.has_rewards != first.has_rewards:
            raise OfflineRLError(
                f"Only one of {first.dataset_id} and {other.dataset_id} has rewards, and the other's would pass for 0. "
                "To clone from both, import both with `--reward none`."
            )
        for part in ("observations", "actions"):
            ours, theirs = getattr(first, part), getattr(other, part)
            # A box of observations is never scaled by its bounds, so they may differ.
            free = {"low", "high"} if part == "observations" and all(f.kind == "box" for f in ours) else set()
            if [f.model_dump(exclude=free) for f in ours] != [f.model_dump(exclude=free) for f in theirs]:
                fault = (
                    "bounds" if describe(ours) == describe(theirs) else f"{describe(ours)} against {describe(theirs)}"
                )
                raise OfflineRLError(
                    f"{first.dataset_id} and {other.dataset_id} differ in their {part} ({fault}). "
                    "Mix datasets of one task."
                )
    named = [store.manifest for store in stores if store.manifest.element_names]
    for other in named[1:]:
        if other.element_names != named[0].element_names:
            raise OfflineRLError(f"{named[0].dataset_id} and {other.dataset_id} have other columns. Import them alike.")
    values = {name: getattr(first, name) for name in Description.model_fields}
    # What was dropped or assumed in a source is still so in the mixture.
    notes = list(dict.fromkeys(f"from {one.dataset_id}: {line}" for one in (first, *others) for line in one.notes))
    for names in (["environment", "eval_environment"], ["reference"]):
        if any(getattr(other, name) != values[name] for other in others for name in names):
            values |= dict.fromkeys(names)
            notes.append(f"its sources differ in their {names[0]}, so it has none")
    if len({store.manifest.has_propensities for store in stores}) > 1:
        values["has_propensities"] = False
        notes.append("only some of its sources have propensities, so it has none")
    return Description.model_validate(values | {"source": origin, "notes": notes})
