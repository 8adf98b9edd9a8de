"""New datasets from the episodes of others."""

import math
from collections.abc import Generator, Sequence
from typing import Any

import numpy as np

from offline_rl._core.errors import OfflineRLError
from offline_rl._schema.manifest import Description, Manifest
from offline_rl._schema.spaces import describe
from offline_rl._store.integrity import require_whole
from offline_rl._store.source import Notes, Transitions
from offline_rl._store.store import Store


class MixSource:
    def __init__(self, stores: Sequence[Store], episodes: int | None, best: float | None, seed: int) -> None:
        """From each store: the `best` share by return, then a random number of `episodes` of those."""
        for store in stores:
            _require_alike(stores[0].manifest, store.manifest)
            require_whole(store)
        generator = np.random.default_rng(seed)
        self.parts = [(store, _chosen_episodes(store, episodes, best, generator)) for store in stores]
        parts = [_summary(store, numbers) for store, numbers in self.parts]
        origin = {"kind": "mix", "parts": parts, "episodes": episodes, "best": best, "seed": seed}
        self.description = _shared_description([store.manifest for store in stores], origin)
        self.expected_steps = sum(part["transitions"] for part in parts)
        self.files: dict[str, str] = {}

    def transitions(self, notes: Notes) -> Generator[Transitions, None, None]:
        for store, numbers in self.parts:
            for fault in store.manifest.source.get("faults", ()):
                notes.add_fault(f"from {store.manifest.dataset_id}: {fault}")
            yield from store.transitions(numbers)


def _chosen_episodes(store: Store, count: int | None, best: float | None, generator: np.random.Generator) -> np.ndarray:
    if best and not store.manifest.has_rewards:
        raise OfflineRLError(f"{store.manifest.dataset_id} has no rewards to rank its episodes by. Leave out --best.")
    returns = store.array("episodes/return")
    kept = max(math.ceil(round(len(returns) * (best or 1), 6)), 1)
    numbers = (-returns).argsort(kind="stable")[:kept]
    if count and count > kept:
        raise OfflineRLError(f"{store.manifest.dataset_id} offers {kept:,} episodes. Lower --episodes.")
    return np.sort(generator.choice(numbers, count, replace=False) if count else numbers)


def _summary(store: Store, numbers: np.ndarray) -> dict[str, Any]:
    return {
        "dataset_id": store.manifest.dataset_id,
        "fingerprint": store.manifest.fingerprint,
        "episodes": len(numbers),
        "transitions": int(store.array("episodes/length")[numbers].sum()),
        "mean_return": float(store.array("episodes/return")[numbers].mean()),
    }


def _require_alike(first: Manifest, other: Manifest) -> None:
    both = f"{first.dataset_id} and {other.dataset_id}"
    if other.coding != first.coding:
        raise OfflineRLError(
            f"{both} were imported with other codes, offsets or filling, so one stored number would mean two things. "
            "Import their logs together, or use `import --append`."
        )
    if other.lags != first.lags:
        raise OfflineRLError(f"{both} differ in the prev() of their observations. Import them alike.")
    if other.has_rewards != first.has_rewards:
        raise OfflineRLError(
            f"Only one of {both} has rewards, and the other's would pass for 0. To clone from both, import both with "
            "`--reward none`."
        )
    for part in ("observations", "actions"):
        ours = getattr(first, part)
        theirs = getattr(other, part)
        # A box of observations is never scaled by its bounds, so they may differ.
        free = {"low", "high"} if part == "observations" and all(field.kind == "box" for field in ours) else set()
        if [field.model_dump(exclude=free) for field in ours] != [field.model_dump(exclude=free) for field in theirs]:
            fault = "bounds" if describe(ours) == describe(theirs) else f"{describe(ours)} against {describe(theirs)}"
            raise OfflineRLError(f"{both} differ in their {part} ({fault}). Mix datasets of one task.")


def _shared_description(sources: Sequence[Manifest], origin: dict[str, Any]) -> Description:
    named = [source for source in sources if source.element_names]
    for other in named:
        if other.element_names != named[0].element_names:
            raise OfflineRLError(f"{named[0].dataset_id} and {other.dataset_id} have other columns. Import them alike.")
    values = {name: getattr(sources[0], name) for name in Description.model_fields}
    # What was dropped or assumed in a source is still so in the mixture.
    notes = list(dict.fromkeys(f"from {source.dataset_id}: {line}" for source in sources for line in source.notes))
    for names in (["environment", "eval_environment"], ["reference"]):
        if any(getattr(source, name) != values[name] for source in sources for name in names):
            values |= dict.fromkeys(names)
            notes.append(f"its sources differ in their {names[0]}, so it has none")
    if len({source.has_propensities for source in sources}) > 1:
        values["has_propensities"] = False
        notes.append("only some of its sources have propensities, so it has none")
    if any(source.measures != values["measures"] for source in sources):
        values["measures"] = {}
        notes.append("its sources differ in their measures, so it has none")
    return Description.model_validate(values | {"source": origin, "notes": notes})
