"""Whether a user's algorithm replaces the batch's rewards, or the loss of the built-in actor.

Multi-step returns, bounds on values and a sampler's rows are all made from the logged rewards, and would be wrong with
others. A trust region that the user's losses never reach would be ignored.
"""

import contextlib
import dataclasses
from typing import Any

import torch

from offline_rl._core.batch import Rows, as_tensordict
from offline_rl._core.random import Stream
from offline_rl._replay.columns import Columns
from offline_rl._replay.dataset import fit_scalers
from offline_rl._replay.transitions import BatchOptions, Transitions
from offline_rl._schema.manifest import Manifest
from offline_rl._schema.spaces import is_discrete
from offline_rl._settings.registry import entry_of
from offline_rl._settings.schema import Settings
from offline_rl._sources.fetch import fetch
from offline_rl.algorithms.base import CriticAlgorithm, annotated, form_for
from offline_rl.algorithms.trust_region import TrustRegionSettings

FITTED_ROWS = 4096


@dataclasses.dataclass
class BatchUse:
    replaced: bool = False
    replaced_before_td_target: bool = False
    """A sampler calls `td_target` on rows of its own, so it would miss these."""
    keeps_logged_returns: bool = False
    """Whether the batch's `return_to_go` still sums the logged rewards."""
    skips_trust_region: bool = False


def batch_use(settings: Settings, dataset: Manifest) -> BatchUse:
    """Found by one update's losses on steps that all terminate, where a TD target is the reward alone."""
    entry = entry_of(settings)
    use = BatchUse()
    if not (entry.code and dataset.episodes):
        return use
    use.skips_trust_region = isinstance(settings, TrustRegionSettings) and not is_discrete(dataset.actions)
    # Any mistake in the algorithm is for training to name.
    with contextlib.suppress(Exception), torch.random.fork_rng(devices=[]), torch.no_grad():
        columns = Columns.of(fetch(dataset.dataset_id))
        rows = Stream(2).at(0).integers(dataset.transitions, FITTED_ROWS)
        scalers = fit_scalers(dataset, columns, rows, settings.frame_stack, settings.normalize_observations)
        scalers = scalers.with_past(dataset, settings)
        changes = {"sampler": "uniform", "trust_region": True}
        probed = settings.model_copy(update={key: value for key, value in changes.items() if hasattr(settings, key)})
        algorithm = form_for(entry.algorithm, scalers.spaces.discrete)(probed, scalers.spaces)
        if isinstance(algorithm, CriticAlgorithm):
            data = Transitions(columns, scalers, BatchOptions.of(probed, dataset, algorithm.needs))
            _watch_losses(algorithm, data.sample(settings.batch_size, Stream(0).at(0)), use)
    return use


def _watch_losses(algorithm: CriticAlgorithm, rows: Rows, use: BatchUse) -> None:
    random = Stream(1).at(0)
    rewards = 10 * random.normal(*rows["next.reward"].shape)
    rows |= {"next.reward": rewards.clone(), "next.discount": 0 * rewards, "next.terminated": rewards.isfinite()}
    returns = rows.get("return_to_go", rewards).clone()
    td_target = algorithm.td_target
    next_value = algorithm.next_value

    def watched_next_value(batch: Any, *arguments: Any, **options: Any) -> torch.Tensor:
        """Every backup passes through here, whether or not it calls `td_target`."""
        if batch["next", "reward"].shape == rewards.shape and not torch.equal(batch["next", "reward"], rewards):
            use.replaced = use.replaced_before_td_target = True
        use.keeps_logged_returns |= "return_to_go" in rows and torch.equal(batch["return_to_go"], returns)
        return next_value(batch, *arguments, **options)

    def watched_td_target(batch: Any, noise: Any) -> torch.Tensor:
        target = td_target(batch, noise)
        use.replaced |= bool(((target - batch["next", "reward"][..., 0]).abs() > 1e-4).any())
        return target

    vars(algorithm).update(next_value=watched_next_value, td_target=watched_td_target)
    batch = as_tensordict(annotated(algorithm, rows, random))
    use.replaced = use.replaced_before_td_target = not torch.equal(batch["next", "reward"], rewards)
    with torch.enable_grad():
        losses = algorithm.losses(batch, algorithm._noise_for(batch, random))
        parts = [losses] if isinstance(losses, tuple) else list(losses)
    use.skips_trust_region &= not any("clone_loss" in part[0] for part in parts)
