"""Policies rolled out in a learned model from the logged first states, and the checks of that model.

Noise is taken from the log, not from a Gaussian: each rollout meets what the model failed to foresee in one logged
episode, step by step (Buesing et al. 2019). So rare events, such as a change of regime, come as often as they really
did, and every policy meets the same ones. Shapes: N rollouts of a policy, H steps.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from offline_rl._core.console import progress
from offline_rl._core.random import Random, Stream
from offline_rl._ope.behaviour import BehaviourModel
from offline_rl._ope.dataset import EvaluationDataset, evenly
from offline_rl._ope.dynamics import MEMBERS, MOST_VALIDATION_ROWS, Dynamics, fit_dynamics
from offline_rl._ope.results import Interval, ModelEstimate
from offline_rl._policy.policy import PolicyModule

ROWS_AT_ONCE = 2048
STANDARD_ERRORS = 2
TAIL_SHARE = 0.1
FALSE_ALARMS = 0.05  # This share of logged episodes may pass for leaving the log, by chance.
MOST_EXCESS = 0.05
STEPS_OUTSIDE = 5
CHECKED_STEPS = 10

Agent = Callable[[Tensor, Tensor, Random], Tensor]
"""From the states [N, frames, D] and the last rewards [N] to actions in training units."""


class Rollouts(NamedTuple):
    """Each is [N, H] for one policy, and 0 once a rollout has ended."""

    rewards: Tensor
    disagreement: Tensor
    excess: Tensor  # How far a step led outside the logged range, as a share of it.


class _Noise(NamedTuple):
    """What was unforeseen in one logged step, for each rollout."""

    error: Tensor  # [N, C]
    log_std: Tensor  # [N, C]
    level_draw: Tensor  # [N, leveled], uniform if the model is right
    end_draw: Tensor  # [N], likewise


class ModelEstimator:
    """Policies that it judges share one model and every random number, so their figures differ only because they do."""

    def __init__(self, data: EvaluationDataset, seed: int) -> None:
        self.data = data
        self.seed = seed
        self.model = fit_dynamics(data, seed)
        self.episodes = _chosen_episodes(data)  # The logged episode of each rollout.
        self.members = torch.arange(len(self.episodes), device=data.device) % MEMBERS
        self.most_disagreement = _most_disagreement(self.model)
        self.prediction_error = _prediction_error(self.model)

    def of_policies(self, policies: Sequence[PolicyModule], with_clone: bool = False) -> list[ModelEstimate]:
        """`with_clone` adds a stand-in for the logging policy at the end, whose true return is known."""
        agents = [self._agent(policy) for policy in policies]
        if with_clone:
            clone = BehaviourModel(self.data, self.seed, by_episode=True)
            normalised = self.model.states.normalised
            agents.append(lambda states, _, random: clone.sample(normalised(states), self.episodes, random))
        return [self._summary(rollouts) for rollouts in self._roll_out(agents)]

    def _agent(self, policy: PolicyModule) -> Agent:
        memory = policy.initial_state(len(self.episodes))

        def act(states: Tensor, rewards: Tensor, random: Random) -> Tensor:
            nonlocal memory
            actions, memory = policy.step(self.model.states.arrays(states[:, -1]), rewards, memory, random)
            return policy.action_scaler.to_unit(actions)

        return act

    @torch.no_grad()
    def _roll_out(self, agents: Sequence[Agent]) -> list[Rollouts]:
        """All agents' rollouts lie end to end, so that the model steps them together."""
        data = self.data
        count = len(self.episodes)
        stream = Stream(self.seed, data.device)
        limits = data.limits[self.episodes].to(data.device)
        horizon = int(limits.max())
        states = self.model.states.at(data.starts[self.episodes]).repeat(len(agents), 1, 1)
        rewards = states.new_zeros(len(states))
        running = torch.ones(len(agents), count, dtype=torch.bool, device=data.device)
        records = states.new_zeros(len(Rollouts._fields), horizon, len(states))
        with progress("rolling out", horizon, "steps") as report:
            for time in range(horizon):
                running &= time < limits
                if not running.any():
                    break
                actions = []
                for index, act in enumerate(agents):
                    if running[index].any():
                        part = slice(index * count, (index + 1) * count)
                        actions.append(act(states[part], rewards[part], stream.at(2 * time))[running[index]])
                noise = self._noise(time, stream.at(2 * time + 1))
                live = running.view(-1).nonzero()[:, 0]
                for rows, action in zip(live.split(ROWS_AT_ONCE), torch.cat(actions).split(ROWS_AT_ONCE), strict=True):
                    after, ended, record = self._step(states[rows], action, rows % count, noise)
                    states[rows] = torch.cat([states[rows, 1:], after[:, None]], dim=1)
                    running.view(-1)[rows] = ~ended
                    rewards[rows] = record[0]
                    records[:, time, rows] = record
                report(time + 1)
        return [Rollouts(*part.mT.cpu()) for part in records.split(count, dim=2)]

    def _noise(self, time: int, random: Random) -> _Noise:
        """Past the end of its episode, a rollout goes on with the rows that follow."""
        rows = self.data.rows
        first = torch.searchsorted(rows, self.data.starts[self.episodes])
        examples = self.model.examples(rows[(first + time) % len(rows)])
        predicted = self.model.predict(examples.inputs, examples.level).of_members(self.members)
        probabilities = predicted.level_logits.softmax(dim=-1)
        upper = probabilities.cumsum(dim=-1).gather(-1, examples.next_level[..., None])[..., 0]
        width = probabilities.gather(-1, examples.next_level[..., None])[..., 0]
        ending, _ = self.model.outcome(examples.outcome_inputs, self.members)
        draw = random.uniform(len(ending))
        end_draw = torch.where(examples.terminated, draw * ending, ending + draw * (1 - ending))
        level_draw = upper - width * random.uniform(*width.shape)
        return _Noise(examples.change - predicted.change, predicted.log_std, level_draw, end_draw)

    def _step(self, states: Tensor, action: Tensor, rollouts: Tensor, noise: _Noise) -> tuple[Tensor, Tensor, Tensor]:
        """The next states, whether they end the episode, and the values of `Rollouts`."""
        model = self.model
        before = states[:, -1]
        members = self.members[rollouts]
        noise = _Noise(*(values[rollouts] for values in noise))
        inputs = model.inputs(model.states.normalised(states), action)
        predictions = model.predict(inputs, model.states.level_of(before))
        predicted = predictions.of_members(members)
        # A step that is easy to predict here gets less of the error than the logged one had.
        change = predicted.change + noise.error * (predicted.log_std - noise.log_std).clamp(max=0.5).exp()
        below = predicted.level_logits.softmax(dim=-1).cumsum(dim=-1) < noise.level_draw[..., None]
        level = below.sum(dim=-1).minimum(model.states.levels.isfinite().sum(dim=-1) - 1)
        after, excess = model.states.advance(before, change, level)
        ending, rewards = model.outcome(model.outcome_inputs(inputs, before, after), members)
        ended = noise.end_draw < ending
        reward = torch.where(ended, rewards[:, 1], rewards[:, 0])
        return after, ended, torch.stack([reward, predictions.disagreement(), excess])

    def _summary(self, rollouts: Rollouts) -> ModelEstimate:
        rewards = rollouts.rewards.double()
        returns = rewards.sum(dim=1)
        time = torch.arange(rewards.shape[1])
        outside = self._outside(rollouts)
        leaves = outside.any(dim=1)
        left_at = outside.long().argmax(dim=1)
        until_then = (rewards * (time < left_at[:, None])).sum(dim=1)
        at_worst = until_then + self._worst_return(self.data.limits[self.episodes] - left_at)
        pessimistic = torch.where(leaves, at_worst.minimum(returns), returns)
        return ModelEstimate(
            expected=Interval.around(float(returns.mean()), self._margin(returns)),
            pessimistic=float(pessimistic.mean()),
            bad_tail=float(returns.sort().values[: max(round(TAIL_SHARE * len(returns)), 1)].mean()),
            discounted=float((rewards * self.data.discount ** time.double()).sum(dim=1).mean()),
            gain=self._gain(returns),
            pessimistic_gain=self._gain(pessimistic),
            leaving_share=float(leaves.double().mean()),
            steps_until_leaving=int(left_at[leaves].median()) + 1 if leaves.any() else None,
        )

    def _outside(self, rollouts: Rollouts) -> Tensor:
        """The steps [N, H] from which a rollout stays outside the log's states for a while, or to its end."""
        # A state is held at the edge of the logged range, so a slow drift shows only in the sum of its steps.
        pushed = rollouts.excess.cumsum(dim=1)
        pushed = pushed - (pushed * (rollouts.excess == 0)).cummax(dim=1).values
        outside = (rollouts.disagreement > self.most_disagreement) | (pushed > MOST_EXCESS)
        or_ended = pad(outside | (rollouts.disagreement == 0), (0, STEPS_OUTSIDE - 1), value=True)
        return outside & or_ended.unfold(1, STEPS_OUTSIDE, 1).all(dim=-1)

    def _worst_return(self, steps: Tensor) -> Tensor:
        """The lowest logged reward for so many steps. If rewards are positive, ending at once is worse than that."""
        going_on, at_end = self.model.reward_low.tolist()
        if not self.model.can_end:
            return going_on * steps.double()
        pays = float(self.model.reward_mean[0]) > 0
        return min(at_end, 0) + (0 if pays else going_on) * steps.double()

    def _margin(self, values: Tensor) -> float:
        """From the chance of the episodes, and from how far the members differ beyond that chance."""
        distinct = len(self.episodes.unique())
        chance = float(values.var(correction=0)) / max(distinct - 1, 1)
        if distinct < len(self.episodes):  # Members that met the same episode are compared on it.
            sums = values.new_zeros(len(self.data.starts)).index_add_(0, self.episodes, values)
            values = values - (sums / self.episodes.bincount().clamp(min=1))[self.episodes]
        means = torch.stack([values[self.members.cpu() == member].mean() for member in range(MEMBERS)])
        between = means.var() - values.var() * MEMBERS / len(values)
        return STANDARD_ERRORS * (chance + max(float(between), 0)) ** 0.5

    def _gain(self, returns: Tensor) -> Interval:
        """Over the logging policy. A rollout shares its start and its luck with a logged episode, which may help."""
        logged = self.data.returns()
        unpaired = math.hypot(self._margin(returns), mean_interval(logged).margin)
        paired = self._margin(returns - logged[self.episodes])
        return Interval.around(float(returns.mean() - logged.mean()), min(paired, unpaired))


def mean_interval(returns: Tensor) -> Interval:
    error = float(returns.std(correction=0)) / max(len(returns) - 1, 1) ** 0.5
    return Interval.around(float(returns.mean()), STANDARD_ERRORS * error)


def _chosen_episodes(data: EvaluationDataset) -> Tensor:
    """Every episode equally often, or where there are too many, an even spread from the worst to the best."""
    wanted = min(max(40_000 // data.horizon, 100), 2000)
    order = data.returns().argsort(stable=True)
    if len(order) > 1.5 * wanted:
        return order[evenly(len(order), wanted) + len(order) // wanted // 2]
    return order.repeat_interleave(min(math.ceil(wanted / len(order)), 10))


@torch.no_grad()
def _most_disagreement(model: Dynamics) -> float:
    """The disagreement that few logged episodes would reach, going by the validation rows."""
    _, rows = model.data.split
    parts = map(model.examples, rows[evenly(len(rows), 30_000)].split(MOST_VALIDATION_ROWS))
    disagreement = torch.cat([model.predict(part.inputs, part.level).disagreement() for part in parts])
    return float(disagreement.quantile(1 - FALSE_ALARMS / float(model.data.lengths.double().mean())))


@torch.no_grad()
def _prediction_error(model: Dynamics) -> float | None:
    """The error after up to CHECKED_STEPS logged actions from validation rows, over that of predicting no change."""
    data = model.data
    states = model.states
    _, rows = data.split
    rows = rows[evenly(len(rows), 512)]
    last = (rows + CHECKED_STEPS - 1).minimum(data.columns.last_rows(rows))
    stack = states.at(rows)
    first = stack[:, -1]
    for ahead in range(CHECKED_STEPS):
        inputs = model.inputs(states.normalised(stack), data.batch((rows + ahead).minimum(last))["action"])
        predicted = model.predict(inputs, states.level_of(stack[:, -1]))
        level = predicted.level_logits.mean(dim=0).argmax(-1)
        after, _ = states.advance(stack[:, -1], predicted.change.mean(dim=0), level)
        goes_on = (rows + ahead <= last).to(data.device)
        stack = torch.where(goes_on[:, None, None], torch.cat([stack[:, 1:], after[:, None]], dim=1), stack)
    real = states.normalised(states.after(last))
    error = float((states.normalised(stack[:, -1]) - real).norm())
    change = float((states.normalised(first) - real).norm())
    return error / change if change else None
