"""Keeping a measure's mean within a limit, with cost critics and a Lagrange multiplier (Le, Voloshin and Yue 2019).

A batch's `excess` is how far each of the L limited measures lies past its bound. A limit holds if that has a mean of 0
or less in the policy's own episodes.
"""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from offline_rl._core.batch import Batch
from offline_rl._settings.limits import MeasureLimitSettings, parse_measure_limits
from offline_rl.algorithms.base import CriticAlgorithm, Losses
from offline_rl.nets import Spaces, critics_for

MULTIPLIER_GAIN = 10
"""How far a multiplier would rise over a run in which the excess was 1 throughout."""
MOST_MULTIPLIER = 5


class Constraints(nn.Module):
    multipliers: Tensor
    """The weight of each limit's excess against the reward, [L], where both are brought to one size."""

    def __init__(self, algorithm: CriticAlgorithm, limits: int) -> None:
        super().__init__()
        self.critics = nn.ModuleList(
            critics_for(algorithm.spaces, algorithm.critic_architecture) for _ in range(limits)
        )
        self.target_critics = algorithm.target_of(self.critics)
        self.register_buffer("multipliers", torch.zeros(limits))

    def values(self, observation: Tensor, action: Tensor, of_targets: bool = False) -> Tensor:
        """The discounted excess to come. [K, B, L]."""
        ensembles = self.target_critics if of_targets else self.critics
        return torch.stack([critics(observation, action) for critics in ensembles], dim=-1)

    def losses(self, algorithm: CriticAlgorithm, batch: Batch) -> Losses:
        """Backups are of one step, since longer ones would count the logging policy's excess as the policy's."""
        observation = batch["observation"]
        following = batch["after_one_step"]
        logged = self.values(observation, batch["action"])
        with torch.no_grad():
            next_value = self.values(following, algorithm.limited_action(following), of_targets=True).mean(dim=0)
            target = batch["excess"] + algorithm.settings.discount * batch["goes_on"] * next_value
            # The performance difference lemma (Kakade and Langford 2002) needs no level of the values, which is slow
            # to settle: the policy's mean is the log's, plus its mean advantage.
            advantage = self.values(observation, algorithm.limited_action(observation)) - logged
            excess = batch["excess"].mean(dim=0) + advantage.mean(dim=1).amax(dim=0)
            raised = self.multipliers + MULTIPLIER_GAIN / algorithm.settings.steps * excess.clamp(-1, 1)
            self.multipliers.copy_(raised.clamp(0, MOST_MULTIPLIER))
        metrics = {"excess": excess.amax(), "excess_multiplier": self.multipliers.amax()}
        return {"excess_td_loss": (logged - target).square().mean()}, metrics

    @torch.no_grad()
    def penalised(self, algorithm: CriticAlgorithm, batch: Batch, advantage: Tensor) -> Tensor:
        """The logged actions' advantage [B], less that in excess."""
        observation = batch["observation"]
        own = self.values(observation, algorithm.limited_action(observation))
        excess = (self.values(observation, batch["action"]) - own).mean(dim=0)
        standard = excess / excess.std(dim=0, correction=0).clamp(min=1e-12)
        return advantage - advantage.std(correction=0) * (standard * self.multipliers).sum(dim=-1)


class ConstrainedAlgorithm(CriticAlgorithm):
    """An algorithm whose actor obeys `measure_limit`."""

    def __init__(self, settings: MeasureLimitSettings, spaces: Spaces) -> None:
        super().__init__(settings, spaces)
        limits = parse_measure_limits(settings.measure_limit)
        self.measure_constraints = Constraints(self, len(limits)) if limits else None

    def _losses_of_limits(self, batch: Batch) -> Iterator[Losses]:
        yield from super()._losses_of_limits(batch)
        if self.measure_constraints:
            yield self.measure_constraints.losses(self, batch)
