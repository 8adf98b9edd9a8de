"""What rollouts in a learned model say of a policy, and the checks of that model."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from offline_rl._ope.behaviour import Behaviour
from offline_rl._ope.dynamics import MEMBERS, MOST_CHECKED_ROWS, Dynamics, fitted_dynamics
from offline_rl._ope.log import Log
from offline_rl._ope.rollouts import Simulator, Traces
from offline_rl._policy.policy import PolicyModule
from offline_rl._runs.estimates import Interval, Simulated
from offline_rl._train.monitor import evenly

STANDARD_ERRORS = 2
TAIL_SHARE = 0.1
# This share of logged episodes may pass for leaving the log, by chance.
FALSE_ALARMS = 0.05
MOST_EXCESS, STEPS_OUTSIDE = 0.05, 5
MOST_CALIBRATION_ROWS = 30_000
CHECKED_STEPS, MOST_CHECKED_STARTS = 10, 512


class ModelEstimator:
    """Policies that it judges share one model and every random number, so their figures differ only because they do."""

    def __init__(self, log: Log, seed: int) -> None:
        self.log, self.model, self.seed = log, fitted_dynamics(log, seed), seed
        self.simulator, self._logged_returns = Simulator(self.model, seed), log.returns()
        self.most_disagreement, self.prediction_error = _most_disagreement(self.model), _prediction_error(self.model)

    def of_policies(self, policies: Sequence[PolicyModule], with_clone: bool = False) -> list[Simulated]:
        """`with_clone` adds a stand-in for the logging policy at the end, whose true return is known."""
        agents = list(map(self.simulator.agent_of, policies))
        agents += [self.simulator.clone(Behaviour(self.log, self.seed, by_episode=True))] if with_clone else []
        return list(map(self.summary, self.simulator.run(agents)))

    def summary(self, traces: Traces) -> Simulated:
        log, episodes, rewards = self.log, self.simulator.episodes, traces.rewards.double()
        returns, time = rewards.sum(dim=1), torch.arange(rewards.shape[1])
        outside = self._outside(traces)
        leaves, left_at = outside.any(dim=1), outside.long().argmax(dim=1)
        at_worst = (rewards * (time < left_at[:, None])).sum(dim=1) + self._worst_rest(log.limits[episodes] - left_at)
        pessimistic = torch.where(leaves, at_worst.minimum(returns), returns)
        return Simulated(
            expected=Interval.around(float(returns.mean()), self._margin(returns)),
            pessimistic=float(pessimistic.mean()),
            bad_tail=float(returns.sort().values[: max(round(TAIL_SHARE * len(returns)), 1)].mean()),
            discounted=float((rewards * log.discount ** time.double()).sum(dim=1).mean()),
            gain=self._gain(returns),
            pessimistic_gain=self._gain(pessimistic),
            leaving_share=float(leaves.double().mean()),
            steps_until_leaving=int(left_at[leaves].median()) + 1 if leaves.any() else None,
        )

    def _outside(self, traces: Traces) -> Tensor:
        """The steps [N, H] from which a rollout stays outside the log's states for a while, or to its end."""
        # A state is held at the edge of the logged range, so a slow drift shows only in the sum of its steps.
        pushed = traces.excess.cumsum(dim=1)
        pushed = pushed - (pushed * (traces.excess == 0)).cummax(dim=1).values
        outside = (traces.disagreement > self.most_disagreement) | (pushed > MOST_EXCESS)
        or_ended = pad(outside | (traces.disagreement == 0), (0, STEPS_OUTSIDE - 1), value=True)
        return outside & or_ended.unfold(1, STEPS_OUTSIDE, 1).all(dim=-1)

    def _worst_rest(self, steps: Tensor) -> Tensor:
        """The lower of ending at once, where episodes can end, and of the lowest logged reward until the horizon."""
        going_on, at_end = self.model.reward_low.tolist()
        if not self.model.can_end:
            return going_on * steps.double()
        # Where going on pays, the worst that really happens is an ending, not a thousand steps of the lowest reward.
        pays = float(self.model.reward_mean[0]) > 0
        return min(at_end, 0) + (0 if pays else going_on) * steps.double()

    def _margin(self, values: Tensor) -> float:
        """From the chance of the episodes, and from how far the members differ beyond that chance."""
        episodes, members = self.simulator.episodes, self.simulator.members.cpu()
        chance = float(values.var(correction=0)) / max(len(episodes.unique()) - 1, 1)
        centred = values
        if len(episodes.unique()) < len(episodes):  # Members that met the same episode are compared on it.
            sums = values.new_zeros(len(self.log.starts)).index_add_(0, episodes, values)
            centred = values - (sums / episodes.bincount().clamp(min=1))[episodes]
        groups = [centred[members == member] for member in range(MEMBERS)]
        between = torch.stack([group.mean() for group in groups]).var() - centred.var() * MEMBERS / len(values)
        return STANDARD_ERRORS * (chance + max(float(between), 0)) ** 0.5

    def _gain(self, values: Tensor) -> Interval:
        """Over the logging policy. A rollout shares its start and its luck with a logged episode, which may help."""
        logged = self._logged_returns
        apart = (self._margin(values) ** 2 + logged_interval(logged).margin ** 2) ** 0.5
        margin = min(self._margin(values - logged[self.simulator.episodes]), apart)
        return Interval.around(float(values.mean() - logged.mean()), margin)


def logged_interval(returns: Tensor) -> Interval:
    error = float(returns.std(correction=0)) / max(len(returns) - 1, 1) ** 0.5
    return Interval.around(float(returns.mean()), STANDARD_ERRORS * error)


@torch.no_grad()
def _most_disagreement(model: Dynamics) -> float:
    """What few logged episodes would reach, going by the rows that the model did not learn from."""
    log, rows = model.log, model.log.fitted_and_checked[1]
    parts = map(model.examples, rows[evenly(len(rows), MOST_CALIBRATION_ROWS)].split(MOST_CHECKED_ROWS))
    found = torch.cat([model.predict(part.inputs, part.level).disagreement() for part in parts])
    return float(found.quantile(1 - FALSE_ALARMS / float(log.lengths.double().mean())))


@torch.no_grad()
def _prediction_error(model: Dynamics) -> float | None:
    """After up to CHECKED_STEPS logged actions from held-out states, over the error of predicting no change."""
    log, states, rows = model.log, model.states, model.log.fitted_and_checked[1]
    rows = rows[evenly(len(rows), MOST_CHECKED_STARTS)]
    last, predicted = (rows + CHECKED_STEPS - 1).minimum(log.columns.last_rows(rows)), states.at(rows)
    first = predicted[:, -1]
    for current in (rows + ahead for ahead in range(CHECKED_STEPS)):
        inputs = model.inputs(states.normalised(predicted), log.batch(current.minimum(last))["action"])
        found = model.predict(inputs, states.level_of(predicted[:, -1]))
        after, _ = states.moved(predicted[:, -1], found.change.mean(dim=0), found.level_logits.mean(dim=0).argmax(-1))
        moved = torch.cat([predicted[:, 1:], after[:, None]], dim=1)
        predicted = torch.where((current <= last).to(log.device)[:, None, None], moved, predicted)
    real = states.normalised(states.after(last))
    ours, unchanged = (float((states.normalised(one) - real).norm()) for one in (predicted[:, -1], first))
    return ours / unchanged if unchanged else None
