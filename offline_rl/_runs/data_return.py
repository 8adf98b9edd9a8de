"""The return of a run's data, in a form that can be set beside the run's evaluations."""

from typing import TYPE_CHECKING

from offline_rl._core.console import amount
from offline_rl._core.errors import OfflineRLError
from offline_rl._schema.manifest import Manifest, Record

if TYPE_CHECKING:
    from offline_rl._store.store import Store


class DataReturn(Record):
    """The data's mean return, over no more steps than an evaluation episode may take."""

    mean: float
    horizon: int | None = None
    """That number of steps, if some logged episode is longer."""
    cut_off_after: float | None = None
    """The logged episodes' mean length, if most were truncated before an evaluation's would be."""

    def __str__(self) -> str:
        if self.horizon:
            return f"{amount(self.mean)} over the same first {self.horizon:,} steps"
        shorter = f", in shorter episodes that were cut off after about {self.cut_off_after or 0:,.0f} steps"
        return amount(self.mean) + (shorter if self.cut_off_after else "")


def measure(store: "Store") -> DataReturn | None:
    import numpy as np

    from offline_rl._envs.make import step_limit

    dataset = store.manifest
    if not dataset.has_rewards:
        return None
    if not (limit := step_limit(dataset)):
        return DataReturn(mean=dataset.returns.mean)
    starts, rows, steps, terminated, returns = (
        np.array(store.array(f"episodes/{name}")) for name in ("start", "length", "steps", "terminated", "return")
    )
    if len(longer := np.flatnonzero(steps > limit)):
        rewards = store.array("steps/next/reward")
        returns[longer] = [rewards[starts[n] : starts[n] + min(limit, rows[n])].sum(dtype=float) for n in longer]
        return DataReturn(mean=returns.mean(), horizon=limit)
    # One step short is a last row whose next observation was not logged.
    cut_off = np.mean((steps < limit - 1) & ~terminated) > 0.5
    return DataReturn(mean=dataset.returns.mean, cut_off_after=steps.mean() if cut_off else None)


def recovered(dataset: Manifest) -> DataReturn | None:
    """For a run that did not record it: from the store, or from the totals where those are surely comparable."""
    if not (dataset.episodes and dataset.has_rewards):
        return None
    from offline_rl._envs.make import step_limit
    from offline_rl._store.store import Store, store_path

    try:
        if (store := Store.open(store_path(dataset.dataset_id))).manifest.fingerprint == dataset.fingerprint:
            return measure(Store(store.path, dataset, store.columns))
    except OfflineRLError:
        pass
    too_long = dataset.steps / dataset.episodes > (step_limit(dataset) or dataset.steps)
    return None if too_long else DataReturn(mean=dataset.returns.mean)
