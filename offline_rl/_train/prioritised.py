"""The TD loss on rows that a sampler chose, with their importance weights. Each critic has rows of its own.

The candidates are M rows that all critics share, or a block of M for each of the K critics.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from offline_rl._core.batch import Rows, as_tensordict
from offline_rl._core.importance import LEAST_SCORE, at_most_one, downsample
from offline_rl._core.random import Random
from offline_rl.algorithms.base import CriticAlgorithm, Losses
from offline_rl.nets.gradient_norms import values_and_norms


class TDRows(NamedTuple):
    observation: Tensor  # [1 or K, M, S]
    action: Tensor  # [1 or K, M, ...]
    target: Tensor  # [1 or K, M]

    def for_each(self, critics: int) -> "TDRows":
        return TDRows(*(column.expand(critics, *column.shape[1:]) for column in self))


def td_rows(algorithm: CriticAlgorithm, candidates: Rows, blocks: int, random: Random) -> TDRows:
    batch = as_tensordict(candidates)
    columns = batch["observation"], batch["action"], algorithm.td_target(batch, algorithm._noise_for(batch, random))
    return TDRows(*(column.unflatten(0, (blocks, -1)) for column in columns))


def _q(algorithm: CriticAlgorithm, rows: TDRows) -> Tensor:
    if len(rows.action) == 1:
        return algorithm.critics(rows.observation[0], rows.action[0])
    return algorithm.critics(rows.observation, rows.action, per_member=True)


@torch.no_grad()
def scores_of(algorithm: CriticAlgorithm, rows: TDRows) -> Tensor:
    """Each critic's TD error, or for GER the norm of its loss's gradient. [K, M]."""
    if algorithm.settings.priority != "ger":
        return algorithm.td_priority(_q(algorithm, rows) - rows.target) + LEAST_SCORE
    rows = rows.for_each(algorithm.critics.members)
    q, norms = values_and_norms(algorithm.critics, rows.observation, rows.action)
    with torch.enable_grad():
        error = (q - rows.target).requires_grad_()
        (slope,) = torch.autograd.grad(algorithm.td_loss(error).sum(), error)
    return slope.abs() * norms + LEAST_SCORE


def prioritised_losses(algorithm: CriticAlgorithm, candidates: Rows, random: Random) -> tuple[Losses, Tensor]:
    """The weighted TD loss, and the candidates' scores. Their entry `importance` is [1 or K, M]."""
    settings = algorithm.settings
    members = algorithm.critics.members
    importance = candidates["importance"]
    batch = {name: values for name, values in candidates.items() if name != "importance"}
    rows = td_rows(algorithm, batch, len(importance), random)
    scores = scores_of(algorithm, rows) if settings.sampler != "per" else None
    if scores is not None and settings.downsamples:
        uniforms = random.uniform(members, settings.batch_size)
        positions, weights = downsample(scores, importance, uniforms, settings.laber_scaling)
        critic = torch.arange(members, device=scores.device)[:, None]
        rows = TDRows(*(column[critic, positions] for column in rows.for_each(members)))
    else:
        weights = at_most_one(importance)
    q = _q(algorithm, rows)
    error = q - rows.target
    loss = (weights * algorithm.td_loss(error)).sum(dim=0).mean()
    if scores is None:
        scores = algorithm.td_priority(error.detach()) + LEAST_SCORE
    return ({"td_loss": loss}, {"q": q.detach().mean(), "importance_weight": weights.mean()}), scores
