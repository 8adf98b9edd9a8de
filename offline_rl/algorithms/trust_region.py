"""An actor that improves on the log by a measured distance. The preset `auto` adds it to CQL and IQL.

The actor regresses on the logged actions, each moved uphill on Q. That is the gradient of Q minus a cloning term, as in
TD3+BC (Fujimoto and Gu 2021), with a weight that every update measures anew. `docs/auto.md` gives the reasons.

Shapes: B states, A action dimensions.
"""

from typing import Annotated, Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor, nn

from offline_rl._core.batch import Batch
from offline_rl._core.values import NonNegative, PositiveCount
from offline_rl._settings.schema import Settings
from offline_rl.algorithms.base import Algorithm, Losses
from offline_rl.algorithms.constraints import ConstrainedAlgorithm
from offline_rl.algorithms.edge import Edge
from offline_rl.nets import DeterministicActor, frozen

RAMP_SHARE = 0.1
"""The radius grows from 0 over this share of the run, while the critics are still noise."""
FULL_COVERAGE_GAIN = 6
COVERAGE_POWER = 8
UNIFORM_VARIANCE = 1 / 3
EXPLORING_SHARE = 0.5
"""The policy's own standard deviation, as a share of the log's."""
SCORE_LIMITS = (-1.0, 2.0)
AMPLE_AGREEMENT = 0.5
MOST_BEFORE_TANH = 2.5
TINY = 1e-12


class TrustRegionSettings(Settings):
    FINETUNING: ClassVar = {"return_weighting": 0, "edge_caution": 0}

    trust_region: bool = False
    """Train the actor on the logged actions, moved uphill on Q by a distance that the log's own noise sets."""
    trust_radius: NonNegative = 2
    """With `trust_region`: that distance, in standard deviations of the logged actions given the observation."""
    return_weighting: Annotated[float, Field(ge=0, le=10)] = 0
    """With `trust_region`: weigh each row by exp of this times the standard score of its episode's return."""
    actor_period: PositiveCount = 2
    """With `trust_region`: updates of the critics for each one of the actor."""
    edge_caution: NonNegative = 0
    """With `trust_region`: how strongly actions turn back where they would lead out of the logged ranges."""

    def unused(self, discrete: bool, online: bool) -> set[str]:
        keys = super().unused(discrete, online)
        if discrete:
            keys |= {"trust_region"}
        if discrete or not self.trust_region:
            keys |= {"trust_radius", "return_weighting", "actor_period", "edge_caution"}
        return keys


def coverage(unexplained: Tensor, total: Tensor) -> Tensor:
    """1 if actions are uniform whatever the state, and near 0 if they follow from it or hardly vary.

    Both arguments are variances of the actions, [A]: around the cloned policy, and around their mean.
    """
    variety = (unexplained.mean() / UNIFORM_VARIANCE).clamp(max=1)
    independence = (unexplained.sum() / (total.sum() + TINY)).clamp(max=1)
    return variety * independence


def slopes_at(critics: Any, observation: Tensor, action: Tensor) -> Tensor:
    """Each critic's gradient by the action. [B, S], [B, A] -> [K, B, A]."""
    for_each_critic = action.expand(critics.members, -1, -1)
    with frozen(critics):
        return torch.func.grad(lambda at: critics.score(observation, at[:, :, None]).sum())(for_each_critic)


def agreement(slopes: Tensor, weights: Tensor) -> Tensor:
    """The share of the slopes' mean square that the critics have in common: 1 if all of it, and 0 if they are noise.

    slopes [K, B, A], weights [B, 1] -> [].
    """
    critics = len(slopes)
    if critics == 1:
        return slopes.new_ones(())
    own = (weights * slopes.square()).mean()
    pairs = (critics * (weights * slopes.mean(dim=0).square()).mean() - own) / (critics - 1)
    return pairs / (own + TINY)


def saturation(action: Tensor) -> Tensor:
    """How far the actor is into the flat ends of its tanh, from where no gradient would bring it back."""
    before_tanh = action.clamp(-1 + 1e-6, 1 - 1e-6).atanh()
    return (before_tanh.abs() - MOST_BEFORE_TANH).relu().square().mean()


def uphill_steps(slopes: Tensor, noise: Tensor, weights: Tensor) -> Tensor:
    """Steepest ascent in units of each dimension's `noise` [A]. Steps are shorter where Q is flatter than usual.

    None has a root mean square above one such unit, since Q is steepest where the critics know least.
    slopes [B, A], weights [B, 1] with a mean of 1 -> [B, A].
    """
    scaled = slopes * noise
    squares = scaled.square().mean(dim=1, keepdim=True)
    size = squares.maximum((weights * squares).mean()).sqrt()
    return noise * scaled / (size + TINY)


class TrustRegion(nn.Module):
    """Clones the log beside the actor, only to measure how much of each action is noise."""

    def __init__(self, algorithm: Algorithm) -> None:
        super().__init__()
        self.clone = DeterministicActor(algorithm.spaces, algorithm.actor_architecture)
        is_cautious = algorithm.settings.group(TrustRegionSettings).edge_caution and algorithm.spaces.vector_size
        self.edge = Edge(algorithm.spaces, algorithm.actor_architecture) if is_cautious else None

    def losses(
        self, algorithm: ConstrainedAlgorithm, batch: Batch, action: Tensor, log_std: Tensor, weights: Tensor
    ) -> Losses:
        """`action` [B, A] and `log_std` are the actor's, and `weights` [B] the algorithm's own for each row."""
        settings: TrustRegionSettings = algorithm.settings  # type: ignore[assignment]
        observation = batch["observation"]
        logged = batch["action"]
        # The limits keep every state in training, and keep a few lucky episodes from being all of it.
        scores = batch["return_score"].squeeze(-1).clamp(*SCORE_LIMITS)
        preference = (settings.return_weighting * scores).exp()
        preference = preference / preference.mean()
        weights = weights * preference
        weights = (weights / weights.mean().clamp(min=TINY))[:, None]

        unexplained = (weights * (self.clone(observation) - logged).square()).mean(dim=0)
        taken = algorithm.limited(observation, action.detach())
        slopes = slopes_at(algorithm.critics, observation, taken)
        edge_slopes = self.edge.slopes(batch, taken) if self.edge else None
        constraints = algorithm.measure_constraints
        excess_slopes = (
            [slopes_at(critics, observation, taken) for critics in constraints.critics] if constraints else []
        )
        with torch.no_grad():
            noise = unexplained.sqrt()
            total = (weights * (logged - (weights * logged).mean(dim=0)).square()).mean(dim=0)
            # Where every action was tried in every state, the critics can be followed anywhere.
            radius = settings.trust_radius * (1 + FULL_COVERAGE_GAIN * coverage(unexplained, total) ** COVERAGE_POWER)
            radius = radius * (algorithm.updates / (RAMP_SHARE * settings.steps)).clamp(max=1)
            agreed = agreement(slopes * noise, weights)
            radius = radius * (agreed / AMPLE_AGREEMENT).clamp(0, 1)
            steps = uphill_steps(slopes.mean(dim=0), noise, weights)
            if edge_slopes is not None:
                steps = steps - settings.edge_caution * edge_slopes * noise.square()
            if constraints:
                away = torch.stack([uphill_steps(each.mean(dim=0), noise, weights) for each in excess_slopes], dim=-1)
                steps = steps - (away * constraints.multipliers).sum(dim=-1)
            if self.edge or constraints:
                steps = steps / (steps / (noise + TINY)).square().mean(dim=1, keepdim=True).sqrt().clamp(min=1)
            # The best episodes have the least to gain and the most to lose, so their actions move least.
            target = logged + radius * steps / preference[:, None].clamp(min=1)
            exploring_std = (EXPLORING_SHARE * noise).clamp(min=0.01)

        losses = {
            "actor_loss": (weights * (action - target).square()).mean(),
            # The mean and the deviation may share hidden layers, which the mean needs more.
            "deviation_loss": 1e-3 * (log_std - exploring_std.log()).square().mean(),
            "saturation_loss": saturation(action),
            "clone_loss": unexplained.mean(),
        }
        if self.edge:
            losses["edge_loss"] = self.edge.loss(batch)
        cloning = (action.detach() - logged).square().mean()
        return losses, {"trust_radius": radius, "critic_agreement": agreed, "cloning": cloning}
