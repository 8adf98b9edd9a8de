"""Ranking the saved policies of several runs. Torch is imported only after the checks."""

import collections
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from offline_rl._core.console import note
from offline_rl._core.errors import OfflineRLError
from offline_rl._runs.estimates import conclusion, rank_of, ranked_by, save_estimate
from offline_rl._runs.run import Run
from offline_rl._train.requirements import store_of


def rank(
    runs: Sequence[Run], which: str, discount: float | None, steps: int | None, seed: int, horizon: int | None
) -> list[dict[str, Any]]:
    """A ranking for each dataset, best first."""
    groups: dict[str, list[Run]] = collections.defaultdict(list)
    for run in runs:
        if not run.record.dataset.episodes:
            raise OfflineRLError(
                f"{run.path} learned online, so it has no dataset to be judged on. Leave out --offline."
            )
        if not run.record.dataset.has_rewards:
            raise OfflineRLError(
                f"{run.record.dataset.dataset_id} has no rewards to estimate. Import it with --reward."
            )
        groups[run.record.dataset.fingerprint].append(run)
    plans = [
        (_discount(group, discount), [(run, path) for run in group for path in run.saved_policies(which)])
        for group in groups.values()
    ]
    return [_ranking(policies, group_discount, steps, seed, horizon) for group_discount, policies in plans]


def _discount(runs: Sequence[Run], given: float | None) -> float:
    using = [run for run in runs if "discount" not in run.record.unused] or runs
    discount, *others = sorted({run.settings.discount for run in using} if given is None else {given})
    if others:
        raise OfflineRLError(f"These runs have discounts of {discount} and {others[-1]}. Choose one with --discount.")
    if not 0 <= discount < 1:
        raise OfflineRLError(f"An estimate needs a discount from 0 to below 1, not {discount}. Pass --discount 0.99.")
    return discount


def _ranking(
    files: Sequence[tuple[Run, Path]], discount: float, steps: int | None, seed: int, horizon: int | None
) -> dict[str, Any]:
    store = store_of(files[0][0])
    assert store

    from offline_rl._ope.estimating import Estimator
    from offline_rl._ope.log import Log
    from offline_rl._train.building import saved_policy
    from offline_rl._train.device import choose_device, choose_threads, tuned

    policies = {(run, step): policy for run, path in files for policy, step in [saved_policy(run, path)]}
    if aimed := [run for (run, _), policy in policies.items() if policy.actor.takes_goal]:
        raise OfflineRLError(
            f"{aimed[0].path} needs a goal, and a log's rewards name none. Score it in an environment."
        )
    note(f"Judging {len(policies)} {'policy' if len(policies) == 1 else 'policies'} on {store.manifest.dataset_id}")
    with tuned(device := choose_device("auto"), choose_threads(None)):
        log = Log(store, discount, max(run.settings.frame_stack for run, _ in files), device, horizon)
        estimates = Estimator(log, seed, steps).estimates([(policy, step) for (_, step), policy in policies.items()])
    intervals, shared = ranked_by(estimates), {"discount", "logged_return", "notes", "logger"}
    rows = []
    for (run, _), one, interval in sorted(zip(policies, estimates, intervals, strict=True), key=lambda x: -x[2].value):
        save_estimate(run, one)
        rows.append({"rank": rank_of(interval, intervals), "run": str(run.path), **one.model_dump(exclude=shared)})
    facts = {"dataset": store.manifest.dataset_id, **estimates[0].model_dump(include=shared)}
    return facts | {"verdict": conclusion(estimates), "policies": rows}
