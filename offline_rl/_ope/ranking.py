"""From the runs, files and functions that a user names to a ranking for each dataset."""

import collections
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from offline_rl._core.console import note
from offline_rl._core.errors import OfflineRLError
from offline_rl._core.random import Stream
from offline_rl._ope import results
from offline_rl._ope.agents import Agent, FunctionAgent, ModuleAgent
from offline_rl._ope.dataset import EvaluationDataset, evenly
from offline_rl._ope.estimator import Estimator
from offline_rl._ope.onnx_agent import OnnxAgent
from offline_rl._ope.results import RankedPolicy, Ranking
from offline_rl._runs.run import Run
from offline_rl._settings.limits import MeasureLimit, limits_by_formula, measure_limits_of, measure_limits_on
from offline_rl._sources.fetch import fetch, reopen
from offline_rl._store.integrity import check_for_training
from offline_rl._store.store import Store
from offline_rl._train.building import saved_policy
from offline_rl._train.device import CPU, choose_threads, configure_torch

Outsider = Path | Callable[..., Any]
"""A policy that no run holds: an ONNX file, or a function."""


class Candidate(NamedTuple):
    name: str
    agent: Agent
    run: Run | None = None
    step: int | None = None
    limits: tuple[MeasureLimit, ...] = ()


def stores_for(runs: Sequence[Run], dataset: str | None, has_outsiders: bool) -> list[tuple[Store, Sequence[Run]]]:
    """Each store that judges, with its runs."""
    groups = collections.defaultdict(list)
    for run in runs:
        if not (dataset or run.record.dataset.episodes):
            raise OfflineRLError(
                f"{run.path} learned online, so it has no dataset to judge it. Name one with --dataset."
            )
        groups[run.record.dataset.dataset_id].append(run)
    if has_outsiders and not dataset and len(groups) != 1:
        raise OfflineRLError("An ONNX file or a function needs a dataset to judge it. Name one with --dataset.")
    if dataset:
        return [(fetch(dataset), runs)]
    return [(reopen(group[0].record.dataset), group) for group in groups.values()]


def kept_policies(runs: Sequence[Run], which: str, algorithm: type | None, store: Store) -> Iterator[Candidate]:
    for run in runs:
        trained_on = run.record.dataset
        if trained_on.dataset_id == store.manifest.dataset_id and trained_on.fingerprint != store.manifest.fingerprint:
            note(f"{trained_on.dataset_id} has changed since {run.path} began. It is judged on the present content.")
        for path in run.saved_policies(which):
            policy, step = saved_policy(run, path, algorithm)
            agent = ModuleAgent(str(run.path), policy, trained_on, store.manifest)
            yield Candidate(f"{run.path} at update {step:,}", agent, run, step, limits_of(run))


def limits_of(run: Run) -> tuple[MeasureLimit, ...]:
    return limits_by_formula(measure_limits_of(run.settings, run.record.dataset), run.record.dataset)


def outside_policies(outsiders: Sequence[tuple[str, Outsider]], noise: str | None, store: Store) -> list[Candidate]:
    candidates = []
    for name, source in outsiders:
        if isinstance(source, Path):
            agent = OnnxAgent(source, store.manifest, noise or "normal")
            candidates.append(Candidate(name, agent, limits=agent.limits))
        else:
            candidates.append(Candidate(name, FunctionAgent(name, source, store.manifest)))
    if noise and not any(isinstance(one.agent, OnnxAgent) and one.agent.takes_noise for one in candidates):
        raise OfflineRLError("--noise feeds an ONNX file's input named noise, and no policy has one. Leave it out.")
    return candidates


def rank(
    store: Store,
    candidates: Sequence[Candidate],
    steps: int | None,
    horizon: int | None,
    seed: int,
    limit: str | None = None,
) -> Ranking:
    """The estimate of a run's policy is also kept in that run. `limit` holds for all, beside their own."""
    shared = limits_by_formula(measure_limits_on(limit, store.manifest), store.manifest)
    dataset_id = store.manifest.dataset_id
    if not store.manifest.has_rewards:
        raise OfflineRLError(f"{dataset_id} has no rewards to estimate. Import it with --reward.")
    check_for_training(store)
    note(f"Judging {len(candidates)} {'policy' if len(candidates) == 1 else 'policies'} on {dataset_id}")
    with configure_torch(CPU, choose_threads(None)):
        data = EvaluationDataset(store, horizon)
        for candidate in candidates:  # A policy that cannot act is refused before the first fit.
            _try_out(candidate.agent, data)
        estimator = Estimator(data, seed, steps)
        judged = [(one, estimator.estimate(one.agent, one.step, one.limits + shared)) for one in candidates]
    judged.sort(key=lambda pair: results.ranking_key(pair[1]))

    ranked = []
    for place, (candidate, estimate) in enumerate(judged, start=1):
        if candidate.run:
            results.save_estimate(candidate.run, estimate)
        run = candidate.run.path if candidate.run else None
        ranked.append(RankedPolicy(name=candidate.name, rank=place, run=run, **vars(estimate)))
    conclusion = results.conclusion([(policy.name, policy) for policy in ranked])
    return Ranking(dataset_id, conclusion, tuple(ranked), estimator.logger, estimator.notes)


@torch.no_grad()
def _try_out(agent: Agent, data: EvaluationDataset) -> None:
    rows = evenly(data.rows, 64)
    agent.start(len(rows), 0)
    agent.act(torch.arange(len(rows)), data.observations(rows), torch.zeros(len(rows)), Stream(0).at(0))
