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
        if self.cut_off_after:
            steps = f"{self.cut_off_after:,.0f}"
            return f"{amount(self.mean)}, in shorter episodes that were cut off after about {steps} steps"
        return amount(self.mean)


def measure(store: "Store", dataset: Manifest) -> DataReturn | None:
    """`dataset` is the store's manifest as the run has it, with the run's environment."""
    import numpy as np

    from offline_rl._envs.make import step_limit

    if not dataset.has_rewards:
        return None
    limit = step_limit(dataset)
    if not limit:
        return DataReturn(mean=dataset.returns.mean)
    starts, rows, steps, terminated, returns = (
        np.array(store.array(f"episodes/{name}")) for name in ("start", "length", "steps", "terminated", "return")
    )
    if (steps > limit).any():
        rewards = store.rewards()
        for episode in np.flatnonzero(steps > limit):
            returns[episode] = rewards[starts[episode] :][: min(limit, rows[episode])].sum(dtype=float)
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
        store = Store.open(store_path(dataset.dataset_id))
        if store.manifest.fingerprint == dataset.fingerprint:
            return measure(store, dataset)
    except OfflineRLError:
        pass
    too_long = dataset.steps / dataset.episodes > (step_limit(dataset) or dataset.steps)
    return None if too_long else DataReturn(mean=dataset.returns.mean)
