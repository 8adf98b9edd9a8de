"""The TD loss on rows that a sampler chose, with their importance weights. Each critic has rows of its own.

Candidates are M rows that all critics share, or K blocks of M.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from offline_rl._algorithms.base import CriticAlgorithm, Metrics, backward
from offline_rl._batch import Batch
from offline_rl._importance import LEAST_SCORE, at_most_one, downsample
from offline_rl._nets.gradient_norms import values_and_norms


class TDRows(NamedTuple):
    observation: Tensor  # [1 or K, M, S]
    action: Tensor  # [1 or K, M, ...]
    target: Tensor  # [1 or K, M]

    def for_each(self, critics: int) -> "TDRows":
        return TDRows(*(column.expand(critics, *column.shape[1:]) for column in self))


def td_rows(algorithm: CriticAlgorithm, candidates: Batch, blocks: int, generator: torch.Generator | None) -> TDRows:
    target = algorithm.td_target(candidates, algorithm.draw_noise(candidates, generator))
    return TDRows(
        *(column.unflatten(0, (blocks, -1)) for column in (candidates.observation, candidates.action, target))
    )


@torch.no_grad()
def scores_of(algorithm: CriticAlgorithm, rows: TDRows) -> Tensor:
    """Each critic's TD error, or for GER the norm of its loss's gradient. [K, M]."""
    critics = algorithm.critics
    if algorithm.settings.priority != "ger":
        return algorithm.error_size(critics(rows.observation, rows.action) - rows.target) + LEAST_SCORE
    rows = rows.for_each(critics.members)
    q, norms = values_and_norms(critics, rows.observation, rows.action)
    with torch.enable_grad():
        error = (q - rows.target).requires_grad_()
        (slope,) = torch.autograd.grad(algorithm.error_loss(error).sum(), error)
    return slope.abs() * norms + LEAST_SCORE


def prioritised_backward(
    algorithm: CriticAlgorithm, candidates: Batch, importance: Tensor, generator: torch.Generator | None
) -> tuple[Metrics, Tensor]:
    """Leave the weighted TD loss's gradient on the critics. Returns figures to log, and the candidates' scores."""
    settings, members = algorithm.settings, algorithm.critics.members
    rows = td_rows(algorithm, candidates, len(importance), generator)
    scores = scores_of(algorithm, rows) if settings.sampler != "per" else None
    if scores is not None and settings.downsamples:
        uniforms = scores.new_empty(members, settings.batch_size).uniform_(generator=generator)
        positions, weights = downsample(scores, importance, uniforms, settings.laber_scaling)
        critic = torch.arange(members, device=scores.device)[:, None]
        rows = TDRows(*(column[critic, positions] for column in rows.for_each(members)))
    else:
        weights = at_most_one(importance)
    error = (q := algorithm.critics(rows.observation, rows.action)) - rows.target
    loss = (weights * algorithm.error_loss(error)).sum(dim=0).mean()
    metrics = backward(({"td_loss": loss}, {"q": q.detach().mean(), "importance_weight": weights.mean()}))
    return metrics, algorithm.error_size(error.detach()) + LEAST_SCORE if scores is None else scores
