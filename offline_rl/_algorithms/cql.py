"""Conservative Q-learning, CQL(H), for continuous actions (Kumar, Zhou, Tucker and Levine 2020).

Shapes: B states, K critics, A action dimensions, N proposals from each source, M = 3N, D draws.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from offline_rl._algorithms.base import EVERYTHING, Due, Losses, Metrics, backward, summed
from offline_rl._algorithms.gaussians import squashed_log_density, squashed_sample
from offline_rl._algorithms.sac import SAC
from offline_rl._batch import ABSENT, Batch
from offline_rl._config.settings import CQLSettings
from offline_rl._nets.encoder import Shapes

# On a CPU, this many state-action pairs keep their activations in cache.
CHUNK_PAIRS = 1024
MAX_MULTIPLIER = 1e6
AUTOMATIC_WEIGHT = 10


class Noise(NamedTuple):
    backup: Tensor  # [B, 1, A] normal; [B, N, A] with the max backup
    uniform: Tensor  # [B, N, A] in [-1, 1]
    policy: Tensor  # [2, B, N, A] normal, for the proposals from s and from s'
    actor: Tensor  # [B, A] normal
    resampling: Tensor  # [K, B] in [0, 1)


class CriticRows(NamedTuple):
    """What the critics' loss needs of each state. None of it carries a gradient."""

    observation: Tensor  # [B, S]
    action: Tensor  # [B, A]
    td_target: Tensor  # [B], or absent where a sampler takes the TD term
    proposals: Tensor  # [B, M, A]
    log_density: Tensor  # [B, M]
    floor: Tensor  # [B, M] under each proposal's Q, or absent


def proposal_logits(q_proposed: Tensor, rows: CriticRows, temperature: float) -> Tensor:
    """Importance-weighted terms of the integral of exp(Q / T) over actions. [K, B, M] -> [K, B, M]."""
    return (q_proposed.maximum(rows.floor) if len(rows.floor) else q_proposed) / temperature - rows.log_density


def systematic_draws(probabilities: Tensor, offset: Tensor, count: int) -> Tensor:
    """Indices at even steps along the cumulative sum, so that j comes up `count` * p_j times on average.

    probabilities [K, B, M], offset [K, B] uniform in [0, 1) -> [K, B, count].
    """
    positions = (offset[..., None] + torch.arange(count, device=offset.device)) / count
    # The last boundary is left out: rounding can put it just below a position.
    return torch.searchsorted(probabilities[..., :-1].cumsum(dim=-1), positions, right=True)


class CQL(SAC):
    CRITIC_START = "orthogonal", 0.01
    settings: CQLSettings

    def __init__(self, settings: CQLSettings, shapes: Shapes, generator: torch.Generator) -> None:
        log_multiplier = nn.Parameter(torch.tensor(0.0), requires_grad=settings.target_gap is not None)
        super().__init__(settings, shapes, generator, [log_multiplier] if log_multiplier.requires_grad else [])
        self.log_multiplier = log_multiplier
        self.weight = AUTOMATIC_WEIGHT if settings.conservative_weight == "auto" else settings.conservative_weight

    def draw_noise(self, batch: Batch, generator: torch.Generator | None) -> Noise:
        (states, action_size), count, empty = batch.action.shape, self.settings.proposals, batch.action.new_empty
        return Noise(
            backup=empty(states, count if self.settings.max_backup else 1, action_size).normal_(generator=generator),
            uniform=empty(states, count, action_size).uniform_(-1, 1, generator=generator),
            policy=empty(2, states, count, action_size).normal_(generator=generator),
            actor=empty(states, action_size).normal_(generator=generator),
            resampling=empty(self.critics.mlp.members, states).uniform_(generator=generator),
        )

    def actor_objective(self, batch: Batch, action: Tensor, mean: Tensor, log_std: Tensor) -> Tensor:
        objective = super().actor_objective(batch, action, mean, log_std)
        if not self.settings.warm_start_steps:
            return objective
        cloning = self.optimiser.steps < self.settings.warm_start_steps
        return torch.where(cloning, squashed_log_density(mean, log_std, batch.action), objective)

    def next_value(self, batch: Batch, noise: Noise, next_policy: tuple[Tensor, Tensor] | None = None) -> Tensor:
        mean, log_std = next_policy or self.actor(batch.next_observation)
        actions, log_density = squashed_sample(mean[:, None], log_std[:, None], noise.backup)
        value, best = self.target_critics.score(batch.next_observation, actions).amin(dim=0).max(dim=-1)
        if self.settings.soft_backup:
            value -= self.log_entropy_weight.exp() * log_density.gather(1, best[:, None]).squeeze(1)
        return value

    def proposal_floor(self, batch: Batch) -> Tensor:
        return ABSENT

    @torch.no_grad()
    def critic_rows(self, batch: Batch, mean: Tensor, log_std: Tensor, noise: Noise, td: bool = True) -> CriticRows:
        """The TD targets and the proposed actions, given the policy at s."""
        next_mean, next_log_std = next_policy = self.actor(batch.next_observation)
        td_target = self.backed_up(batch, self.next_value(batch, noise, next_policy)) if td else ABSENT
        means, log_stds = torch.stack([mean, next_mean]), torch.stack([log_std, next_log_std])
        actions, log_density = squashed_sample(means[:, :, None], log_stds[:, :, None], noise.policy)
        uniform_log_density = torch.full_like(log_density[0], -mean.shape[-1] * math.log(2))
        return CriticRows(
            observation=batch.observation,
            action=batch.action,
            td_target=td_target,
            proposals=torch.cat([noise.uniform, *actions], dim=1),
            log_density=torch.cat([uniform_log_density, *log_density], dim=1),
            floor=self.proposal_floor(batch),
        )

    def exact_values(self, rows: CriticRows) -> tuple[Tensor, Tensor]:
        """Q of the logged action, and the soft maximum of Q over the proposals. Each [K, B]."""
        temperature = self.settings.penalty_temperature
        q = self.critics.score(rows.observation, torch.cat([rows.action[:, None], rows.proposals], dim=1))
        return q[..., 0], temperature * proposal_logits(q[..., 1:], rows, temperature).logsumexp(dim=-1)

    def sampled_values(self, rows: CriticRows, offset: Tensor) -> tuple[Tensor, Tensor]:
        """The same values as `exact_values`, with an unbiased estimate of the soft maximum's gradient.

        That gradient is the softmax-weighted mean of the proposals' gradients, so a few draws from the softmax serve.
        """
        temperature, members = self.settings.penalty_temperature, len(offset)
        with torch.no_grad():
            q_proposed = torch.cat([self.critics.score(c.observation, c.proposals) for c in _chunks(rows)], dim=1)
            logits = proposal_logits(q_proposed, rows, temperature)
            soft_maximum = temperature * logits.logsumexp(dim=-1)
            chosen = systematic_draws(logits.softmax(dim=-1), offset, self.settings.penalty_draws)
            drawn = rows.proposals[None].take_along_dim(chosen[..., None], dim=2)
        logged = rows.action[:, None].expand(members, -1, -1, -1)
        q = self.critics.score(rows.observation, torch.cat([logged, drawn], dim=2))
        q_drawn = q[..., 1:]
        if len(rows.floor):
            q_drawn = q_drawn.maximum(rows.floor[None].take_along_dim(chosen, dim=2))
        q_drawn = q_drawn.mean(dim=-1)
        return q[..., 0], soft_maximum + (q_drawn - q_drawn.detach())

    def critic_losses(self, q: Tensor, soft_maximum: Tensor, td_target: Tensor) -> Losses:
        """The critics' and the Lagrange multiplier's losses. All are means over states."""
        settings, gap = self.settings, soft_maximum - q
        if settings.gap_floor is not None:
            gap = gap.clamp(min=settings.gap_floor)
        mean_gap = gap.mean()
        losses = {"td_loss": (q - td_target).square().sum(dim=0).mean()} if len(td_target) else {}
        figures = {"q": q.detach().mean(), "gap": mean_gap.detach()}
        if settings.target_gap is None:
            losses["conservative_loss"] = self.weight * len(q) * mean_gap
        else:
            multiplier = self.log_multiplier.exp().clamp(max=MAX_MULTIPLIER)
            excess = self.weight * (mean_gap - settings.target_gap)
            losses["conservative_loss"] = multiplier.detach() * len(q) * excess
            losses["multiplier_loss"] = -multiplier * excess.detach()
            figures["multiplier"] = multiplier.detach()
        return losses, figures

    def backward(self, batch: Batch, noise: Noise, due: Due = EVERYTHING) -> Metrics:
        mean, log_std = self.actor(batch.observation)
        rows = self.critic_rows(batch, mean, log_std, noise, due.td)
        metrics = backward(self.actor_losses(batch, mean, log_std, noise.actor))

        # The exact penalty goes forward and back a chunk at a time. Its gradients add up to the whole batch's.
        exact = self.settings.penalty == "exact"
        for chunk in _chunks(rows) if exact else [rows]:
            values = self.exact_values(chunk) if exact else self.sampled_values(chunk, noise.resampling)
            losses, figures = self.critic_losses(*values, chunk.td_target)
            share = len(chunk.action) / len(rows.action)
            (share * summed(losses.values())).backward()
            for name, value in (losses | figures).items():
                metrics[name] = share * value.detach() + metrics.get(name, 0)
        return metrics


def _chunks(rows: CriticRows) -> list[CriticRows]:
    states, proposals = rows.log_density.shape
    count = math.ceil(states * proposals / CHUNK_PAIRS) if rows.log_density.is_cpu else 1
    size = math.ceil(states / count)
    return [CriticRows(*(column[start : start + size] for column in rows)) for start in range(0, states, size)]
