"""Conservative Q-learning, CQL(H) (Kumar, Zhou, Tucker and Levine 2020), and Cal-QL (Nakamoto et al. 2023).

Shapes: B states, P of them penalised, K critics, A action dimensions, N proposals from each source, M = 3N, D draws.
"""

import math
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

import torch
from pydantic import Field
from torch import Tensor, nn

from offline_rl._core.batch import Batch, BatchSpec
from offline_rl._core.errors import OfflineRLError
from offline_rl._core.random import Random
from offline_rl._core.values import AnyCase, Count, NonNegative, Nullable, Positive, Whole
from offline_rl._settings.limits import ActionLimitSettings, MeasureLimitSettings
from offline_rl._settings.schema import Auto, CriticSettings, OfflineSettings
from offline_rl.algorithms.base import Losses, Metrics, action_errors, backup
from offline_rl.algorithms.constraints import ConstrainedAlgorithm
from offline_rl.algorithms.dqn import DQN
from offline_rl.algorithms.sac import EntropySettings, soft_actor_losses
from offline_rl.algorithms.shared import ContinuousSettings, ImageSettings
from offline_rl.algorithms.trust_region import TrustRegion, TrustRegionSettings
from offline_rl.nets import Critics, Spaces, SquashedGaussianActor, frozen
from offline_rl.nets.actors import chosen
from offline_rl.nets.distributions import squashed_log_density, squashed_sample

# On a CPU, this many state-action pairs keep their activations in cache.
CHUNK_PAIRS = 1024
MAX_MULTIPLIER = 1e6
OWN_ACTOR_ONLY = ("cloning_weight", "warm_start_steps", "soft_backup")
CONTINUOUS_ONLY = ("target_gap", "gap_floor", "soft_backup", "max_backup", "warm_start_steps")


class CQLSettings(
    ActionLimitSettings,
    MeasureLimitSettings,
    TrustRegionSettings,
    ImageSettings,
    CriticSettings,
    EntropySettings,
    OfflineSettings,
):
    """The defaults are CORL's locomotion recipe."""

    DEFAULTS: ClassVar = {"actor_layers": 3, "critic_layers": 3, "actor_learning_rate": 3e-5}
    FINETUNING: ClassVar = TrustRegionSettings.FINETUNING | {"warm_start_steps": 0}

    conservative_weight: Annotated[NonNegative | Auto, AnyCase] = "auto"
    """Weight of the conservative penalty against the TD loss (the paper's alpha); `auto` is 10, or 1 if discrete."""
    proposals: Annotated[int, Field(ge=1, le=1000), Whole] = 10
    """Actions drawn for each state from each of three sources: uniform, the policy at s and the policy at s'."""
    penalty: Annotated[Literal["sampled", "exact"], AnyCase] = "sampled"
    """`exact` back-propagates through every proposal; `sampled` through a few, with the same mean gradient."""
    penalty_draws: Annotated[int, Field(ge=1, le=1000), Whole] = 2
    """Proposals that the sampled penalty back-propagates through, for each state and critic."""
    penalty_fraction: Annotated[float, Field(gt=0, le=1)] = 1
    """Share of each batch whose proposals are scored. Less is faster, with the same mean gradient and more noise."""
    penalty_temperature: Positive = 1
    """Temperature of the penalty's log-sum-exp, in units of Q."""
    target_gap: Annotated[float | None, Nullable] = None
    """Gap, in units of Q, that a Lagrange multiplier on the penalty aims for; `null` keeps the weight fixed."""
    gap_floor: Annotated[float | None, Nullable] = None
    """Lower limit on each state's gap, in units of Q; `null` is none."""
    soft_backup: bool = False
    """Subtract the entropy term from the TD target, as SAC does."""
    max_backup: bool = False
    """Back up the best of `proposals` policy actions instead of one."""
    cloning_weight: Annotated[Positive | None, Nullable] = None
    """Weight, in units of Q, of the mean squared distance to the logged action in the actor's loss; `null` is none."""
    warm_start_steps: Count = 0
    """Updates at the start in which the actor clones the logged actions."""
    huber_loss: bool = True
    """With discrete actions: fit Q by the Huber loss, which tends to the median return, and not by half the square."""

    def unused(self, discrete: bool, online: bool) -> set[str]:
        keys = super().unused(discrete, online)
        if discrete:
            keys |= {"actor_layers", "actor_layer_norm", "actor_learning_rate", "initial_entropy_weight"}
            keys |= {"proposals", "penalty", "penalty_fraction", "cloning_weight"}
        elif self.trust_region:
            keys |= {"initial_entropy_weight"}
        if not discrete:
            keys |= {"huber_loss"}
        if discrete or self.penalty == "exact":
            keys |= {"penalty_draws"}
        return keys


class DiscreteCQL(DQN):
    """Double DQN, with the penalty summed over every choice."""

    settings: CQLSettings  # type: ignore[assignment]

    @classmethod
    def check(cls, settings: CQLSettings, spaces: Spaces) -> None:
        if settings.measure_limit:
            raise OfflineRLError("With discrete actions, CQL has no actor that could obey measure_limit. Train iql.")
        for key in CONTINUOUS_ONLY:
            if getattr(settings, key) != type(settings).model_fields[key].default:
                raise OfflineRLError(f"The actions are discrete, and {key} is for continuous ones. Leave it out.")

    def td_loss(self, error: Tensor) -> Tensor:
        return super().td_loss(error) if self.settings.huber_loss else error.square() / 2

    def td_priority(self, error: Tensor) -> Tensor:
        return super().td_priority(error) if self.settings.huber_loss else error.abs()

    def losses(self, batch: Batch, noise: Random) -> Losses:
        weight = 1 if isinstance(self.settings.conservative_weight, str) else self.settings.conservative_weight
        temperature = self.settings.penalty_temperature
        values = self.critics.values(batch["observation"])
        q = chosen(values, batch["action"])
        gap = (temperature * (values / temperature).logsumexp(dim=-1) - q).mean()
        losses = {}
        if self.fits_td_target:
            losses["td_loss"] = self.td_loss(q - self.td_target(batch, noise)).sum(dim=0).mean()
        losses["conservative_loss"] = weight * len(q) * gap
        return losses, {"q": q.detach().mean(), "gap": gap.detach()}


class Noise(NamedTuple):
    backup: Tensor  # [B, 1, A] normal; [B, N, A] with the max backup
    uniform: Tensor  # [P, N, A] in [-1, 1]
    policy: Tensor  # [2, P, N, A] normal, for the proposals from s and from s'
    actor: Tensor  # [B, A] normal
    resampling: Tensor  # [K, P] in [0, 1)


class CriticRows(NamedTuple):
    """What the critics' loss needs of each state. None of it carries a gradient."""

    observation: Tensor  # [B, S]
    action: Tensor  # [B, A]
    td_target: Tensor | None  # [B]; None where a sampler trains the TD term
    proposals: Tensor  # [P, M, A], for the first P states
    log_density: Tensor  # [P, M]
    floor: Tensor | None  # [P, M], under each proposal's Q

    def part(self, start: int, stop: int | None) -> "CriticRows":
        columns: list[Any] = [None if column is None else column[start:stop] for column in self]
        return CriticRows(*columns)

    def chunks(self) -> list["CriticRows"]:
        states, proposals = self.log_density.shape
        count = math.ceil(states * proposals / CHUNK_PAIRS) if self.log_density.is_cpu else 1
        size = math.ceil(states / count)
        return [self.part(start, min(start + size, states)) for start in range(0, states, size)]


def proposal_logits(q_proposed: Tensor, rows: CriticRows, temperature: float) -> Tensor:
    """Importance-weighted terms of the integral of exp(Q / T) over actions. [K, B, M] -> [K, B, M]."""
    if rows.floor is not None:
        q_proposed = q_proposed.maximum(rows.floor)
    return q_proposed / temperature - rows.log_density


def systematic_draws(probabilities: Tensor, offset: Tensor, count: int) -> Tensor:
    """Indices at even steps along the cumulative sum, so that j comes up `count` * p_j times on average.

    probabilities [K, B, M], offset [K, B] uniform in [0, 1) -> [K, B, count].
    """
    positions = (offset[..., None] + torch.arange(count, device=offset.device)) / count
    # The last boundary is left out: rounding can put it just below a position.
    return torch.searchsorted(probabilities[..., :-1].cumsum(dim=-1), positions, right=True)


class CQL(ConstrainedAlgorithm):
    settings: CQLSettings
    critics: Critics
    discrete_form = DiscreteCQL

    def __init__(self, settings: CQLSettings, spaces: Spaces) -> None:
        super().__init__(settings, spaces)
        self.actor = SquashedGaussianActor(spaces, self.actor_architecture)
        self.critics = Critics(
            spaces, self.critic_architecture, self.critic_count(), initialisation="orthogonal", last_gain=0.01
        )
        self.target_critics = self.target_of(self.critics)
        self.log_entropy_weight = nn.Parameter(torch.tensor(math.log(settings.initial_entropy_weight)))
        self.penalty_fraction = settings.penalty_fraction
        self.log_multiplier = nn.Parameter(torch.tensor(0.0))
        self.trust_region = TrustRegion(self) if settings.trust_region else None

    @classmethod
    def check(cls, settings: CQLSettings, spaces: Spaces) -> None:
        if settings.measure_limit and not settings.trust_region:
            raise OfflineRLError("CQL's own actor does not obey measure_limit. Set trust_region=true, or train iql.")
        for key in OWN_ACTOR_ONLY:
            if settings.trust_region and getattr(settings, key):
                raise OfflineRLError(f"{key} is for CQL's own actor, which trust_region replaces. Leave one out.")

    def actor_parameters(self) -> list[nn.Parameter]:
        return [*self.actor.parameters(), self.log_entropy_weight]

    def draw_noise(self, batch: Batch, random: Random) -> Noise:
        states, action_size = batch["action"].shape
        count = self.settings.proposals
        penalised = math.ceil(self.penalty_fraction * states)
        return Noise(
            backup=random.normal(states, count if self.settings.max_backup else 1, action_size),
            uniform=random.uniform(penalised, count, action_size, low=-1, high=1),
            policy=random.normal(2, penalised, count, action_size),
            actor=random.normal(states, action_size),
            resampling=random.uniform(self.critics.members, penalised),
        )

    def losses(self, batch: Batch, noise: Noise) -> Iterator[Losses]:
        mean, log_std = self.actor(batch["observation"])
        rows = self.critic_rows(batch, mean, log_std, noise)
        yield self.actor_losses(batch, mean, log_std, noise.actor)

        states = len(rows.action)
        penalised = len(rows.proposals)
        exact = self.settings.penalty == "exact"
        # The exact penalty goes forward and back a chunk at a time. Its gradients add up to the whole batch's.
        for part in rows.chunks() if exact else [rows.part(0, penalised)]:
            q, soft_maximum = self.exact_values(part) if exact else self.sampled_values(part, noise.resampling)
            losses, metrics = self.penalty_losses(q, soft_maximum)
            share = len(part.action) / penalised
            if share < 1:
                losses = {name: share * loss for name, loss in losses.items()}
                metrics = {name: share * metric for name, metric in metrics.items()}
            yield losses | self.td_part(q, part, states), metrics
        if penalised < states and self.fits_td_target:
            rest = rows.part(penalised, None)
            yield self.td_part(self.critics(rest.observation, rest.action), rest, states), {}

    def td_part(self, q: Tensor, rows: CriticRows, states: int) -> Metrics:
        """These rows' share of the TD loss of a batch with so many states."""
        return {} if rows.td_target is None else {"td_loss": self.td_loss(q - rows.td_target).sum() / states}

    def actor_losses(self, batch: Batch, mean: Tensor, log_std: Tensor, noise: Tensor) -> Losses:
        if self.trust_region:
            if not self.every(self.settings.actor_period):
                return {}, {}
            return self.trust_region.losses(self, batch, mean.tanh(), log_std, torch.ones_like(mean[:, 0]))
        action, log_density = squashed_sample(mean, log_std, noise)
        with frozen(self.critics):
            objective = self.critics(batch["observation"], self.limited(batch["observation"], action)).min(dim=0).values
        if self.settings.warm_start_steps:
            cloning = self.updates < self.settings.warm_start_steps
            objective = torch.where(cloning, squashed_log_density(mean, log_std, batch["action"]), objective)
        if self.settings.cloning_weight is not None:
            objective = objective - self.settings.cloning_weight * action_errors(mean.tanh(), batch["action"])
        return soft_actor_losses(objective, log_density, self.log_entropy_weight, self.spaces.action_size)

    def next_value(self, batch: Batch, noise: Noise, next_policy: tuple[Tensor, Tensor] | None = None) -> Tensor:
        following = batch["next", "observation"]
        mean, log_std = next_policy or self.actor(following)
        actions, log_density = squashed_sample(mean[:, None], log_std[:, None], noise.backup)
        actions = self.limited(following[:, None], actions)
        value, best = self.target_critics.score(following, actions).amin(dim=0).max(dim=-1)
        if self.settings.soft_backup:
            value = value - self.log_entropy_weight.exp() * log_density.gather(1, best[:, None]).squeeze(1)
        return value

    def proposal_floor(self, batch: Batch) -> Tensor | None:
        """Values [B, M] that the penalty pushes no proposal below. Cal-QL has them."""
        return None

    @torch.no_grad()
    def critic_rows(self, batch: Batch, mean: Tensor, log_std: Tensor, noise: Noise) -> CriticRows:
        """The TD targets and the proposed actions, given the policy at s."""
        next_policy = self.actor(batch["next", "observation"])
        next_mean, next_log_std = next_policy
        penalised = len(noise.uniform)
        floor = self.proposal_floor(batch)
        means = torch.stack([mean, next_mean])[:, :penalised, None]
        log_stds = torch.stack([log_std, next_log_std])[:, :penalised, None]
        actions, log_density = squashed_sample(means, log_stds, noise.policy)
        uniform_log_density = torch.full_like(log_density[0], -mean.shape[-1] * math.log(2))
        return CriticRows(
            observation=batch["observation"],
            action=batch["action"],
            proposals=torch.cat([noise.uniform, *actions], dim=1),
            log_density=torch.cat([uniform_log_density, *log_density], dim=1),
            td_target=self._td_target(batch, noise, next_policy) if self.fits_td_target else None,
            floor=None if floor is None else floor[:penalised],
        )

    def _td_target(self, batch: Batch, noise: Noise, next_policy: tuple[Tensor, Tensor]) -> Tensor:
        """Reuses the policy at s', unless a subclass has a backup of its own."""
        if type(self).td_target is CQL.td_target and type(self).next_value is CQL.next_value:
            return backup(batch, self.next_value(batch, noise, next_policy))
        return self.td_target(batch, noise)

    def exact_values(self, rows: CriticRows) -> tuple[Tensor, Tensor]:
        """Q of the logged action, and the soft maximum of Q over the proposals. Each [K, B]."""
        temperature = self.settings.penalty_temperature
        q = self.critics.score(rows.observation, torch.cat([rows.action[:, None], rows.proposals], dim=1))
        return q[..., 0], temperature * proposal_logits(q[..., 1:], rows, temperature).logsumexp(dim=-1)

    def sampled_values(self, rows: CriticRows, offset: Tensor) -> tuple[Tensor, Tensor]:
        """The same values as `exact_values`, with an unbiased estimate of the soft maximum's gradient.

        That gradient is the softmax-weighted mean of the proposals' gradients, so a few draws from the softmax serve.
        """
        temperature = self.settings.penalty_temperature
        with torch.no_grad():
            q_proposed = [self.critics.score(chunk.observation, chunk.proposals) for chunk in rows.chunks()]
            logits = proposal_logits(torch.cat(q_proposed, dim=1), rows, temperature)
            soft_maximum = temperature * logits.logsumexp(dim=-1)
            draws = systematic_draws(logits.softmax(dim=-1), offset, self.settings.penalty_draws)
            drawn = rows.proposals[None].take_along_dim(draws[..., None], dim=2)
        logged = rows.action[:, None].expand(len(offset), -1, -1, -1)
        q = self.critics.score(rows.observation, torch.cat([logged, drawn], dim=2))
        q_drawn = q[..., 1:]
        if rows.floor is not None:
            q_drawn = q_drawn.maximum(rows.floor[None].take_along_dim(draws, dim=2))
        q_drawn = q_drawn.mean(dim=-1)
        return q[..., 0], soft_maximum + (q_drawn - q_drawn.detach())

    def penalty_losses(self, q: Tensor, soft_maximum: Tensor) -> Losses:
        """The conservative penalty, and the Lagrange multiplier's loss. Both are means over states."""
        settings = self.settings
        gap = soft_maximum - q
        weight = 10 if isinstance(settings.conservative_weight, str) else settings.conservative_weight
        if settings.gap_floor is not None:
            gap = gap.clamp(min=settings.gap_floor)
        mean_gap = gap.mean()
        losses: Metrics = {}
        metrics = {"q": q.detach().mean(), "gap": mean_gap.detach()}
        if settings.target_gap is None:
            losses["conservative_loss"] = weight * len(q) * mean_gap
        else:
            multiplier = self.log_multiplier.exp().clamp(max=MAX_MULTIPLIER)
            excess = weight * (mean_gap - settings.target_gap)
            losses["conservative_loss"] = multiplier.detach() * len(q) * excess
            losses["multiplier_loss"] = -multiplier * excess.detach()
            metrics["multiplier"] = multiplier.detach()
        return losses, metrics


class CalQLSettings(ContinuousSettings, CQLSettings):
    """The defaults are CQL's, since Cal-QL has no published recipe for locomotion."""


class CalQL(CQL):
    """CQL that pushes no action of the policy below the logged return."""

    settings: CalQLSettings
    needs = BatchSpec(fields=("next", "return_to_go"))

    def proposal_floor(self, batch: Batch) -> Tensor:
        floor = batch["return_to_go"].expand(-1, self.settings.proposals)
        return torch.cat([torch.full_like(floor, -math.inf), floor, floor], dim=1)
