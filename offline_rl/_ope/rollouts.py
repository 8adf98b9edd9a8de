"""Policies rolled out in a learned model, from the logged first states.

Chance is taken from the log, not from a bell curve: each rollout meets what the model failed to foresee in one logged
episode, step by step (Buesing et al. 2019). So rare events, such as a change of regime, come as often as they really
did, and every policy meets the same ones. Shapes: P policies, N rollouts of each, H steps.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from offline_rl._core.console import progress
from offline_rl._core.random import Random, Stream
from offline_rl._ope.behaviour import Behaviour
from offline_rl._ope.dynamics import MEMBERS, Dynamics, Prediction
from offline_rl._ope.log import Log
from offline_rl._policy.policy import PolicyModule
from offline_rl._train.monitor import evenly

STEPS_A_POLICY, FEWEST_ROLLOUTS, MOST_ROLLOUTS = 40_000, 100, 2000
MOST_REPEATS = 10
ROWS_AT_ONCE = 2048

Agent = Callable[[Tensor, Tensor, Random], Tensor]
"""From the states [N, frames, D] and the last rewards [N] to actions in training units."""


class Traces(NamedTuple):
    """Each is [N, H] for one policy, and 0 once a rollout has ended."""

    rewards: Tensor
    disagreement: Tensor
    excess: Tensor
    """How far a step led outside the logged range, as a share of it."""


class _Chance(NamedTuple):
    """What was unforeseen in one logged step, for each rollout."""

    error: Tensor  # [N, C]
    log_std: Tensor  # [N, C]
    level_draw: Tensor  # [N, leveled], uniform if the model is right
    end_draw: Tensor  # [N], likewise


class Simulator:
    def __init__(self, model: Dynamics, seed: int) -> None:
        self.model, self.log, self.seed = model, model.log, seed
        self.episodes = _chosen_episodes(model.log)
        """The logged episode of each rollout."""
        self.members = torch.arange(len(self.episodes), device=self.log.device) % MEMBERS
        self._first = torch.searchsorted(self.log.rows, self.log.starts[self.episodes])

    def agent_of(self, policy: PolicyModule) -> Agent:
        memory = policy.initial_state(len(self.episodes))

        def act(states: Tensor, rewards: Tensor, random: Random) -> Tensor:
            nonlocal memory
            actions, memory = policy.step(self.model.states.arrays(states[:, -1]), rewards, memory, random)
            return policy.action_scaler.to_unit(actions)

        return act

    def clone(self, behaviour: Behaviour) -> Agent:
        return lambda states, _, random: behaviour.sample(self.model.states.normalised(states), self.episodes, random)

    @torch.no_grad()
    def run(self, agents: Sequence[Agent]) -> list[Traces]:
        log, count, noise = self.log, len(self.episodes), Stream(self.seed, self.log.device)
        limits, starts = log.limits[self.episodes].to(log.device), self.model.states.at(log.starts[self.episodes])
        states, horizon = starts.repeat(len(agents), 1, 1), int(limits.max())
        rewards, running = (
            states.new_zeros(len(states)),
            torch.ones(len(agents), count, dtype=torch.bool, device=log.device),
        )
        traces = states.new_zeros(len(Traces._fields), horizon, len(states))
        with progress("rolling out", horizon, "steps") as report:
            for time in range(horizon):
                if not (running := running & (time < limits)).any():
                    break
                own = zip(agents, states.split(count), rewards.split(count), running, strict=True)
                actions = torch.cat([act(x, r, noise.at(2 * time))[on] for act, x, r, on in own if on.any()])
                chance, (live,) = self._chance(time, noise.at(2 * time + 1)), running.view(-1).nonzero(as_tuple=True)
                for rows, action in zip(live.split(ROWS_AT_ONCE), actions.split(ROWS_AT_ONCE), strict=True):
                    after, ended, found = self._step(states[rows], action, rows % count, chance)
                    states[rows] = torch.cat([states[rows, 1:], after[:, None]], dim=1)
                    running.view(-1)[rows], rewards[rows], traces[:, time, rows] = ~ended, found[0], found
                report(time + 1)
        return [Traces(*part.mT.cpu()) for part in traces.split(count, dim=2)]

    def _chance(self, time: int, random: Random) -> _Chance:
        """Past the end of its episode, a rollout goes on with the rows that follow."""
        examples = self.model.examples(self.log.rows[(self._first + time) % len(self.log.rows)])
        found = _of_members(self.model.predict(examples.inputs, examples.level), self.members)
        probabilities, logged = found.level_logits.softmax(dim=-1), examples.next_level[..., None]
        upper, width = (one.gather(-1, logged)[..., 0] for one in (probabilities.cumsum(dim=-1), probabilities))
        ending = self._outcome(examples.outcome_inputs, self.members)[0].sigmoid()
        draw = random.uniform(len(ending))
        return _Chance(
            examples.change - found.change,
            found.log_std,
            upper - width * random.uniform(*width.shape),
            torch.where(examples.terminated, draw * ending, ending + draw * (1 - ending)),
        )

    def _step(self, states: Tensor, action: Tensor, rollouts: Tensor, chance: _Chance) -> tuple[Tensor, Tensor, Tensor]:
        """The next states, whether they end the episode, and the values of `Traces`."""
        model, before, members = self.model, states[:, -1], self.members[rollouts]
        error, log_std, level_draw, end_draw = (one[rollouts] for one in chance)
        inputs = model.inputs(model.states.normalised(states), action)
        every = model.predict(inputs, model.states.level_of(before))
        found = _of_members(every, members)
        # A step that is easy to predict here gets less of the error than the logged one had.
        change = found.change + error * (found.log_std - log_std).clamp(max=0.5).exp()
        below = found.level_logits.softmax(dim=-1).cumsum(dim=-1) < level_draw[..., None]
        level = below.sum(dim=-1).minimum(model.states.levels.isfinite().sum(dim=-1) - 1)
        after, excess = model.states.moved(before, change, level)
        end_logit, going_on, at_end = self._outcome(model.outcome_inputs(inputs, before, after), members)
        ended = end_draw < end_logit.sigmoid()
        return after, ended, torch.stack([torch.where(ended, at_end, going_on), every.disagreement(), excess])

    def _outcome(self, inputs: Tensor, members: Tensor) -> list[Tensor]:
        rows = torch.arange(len(members), device=members.device)
        return [one[members, rows] for one in self.model.outcome(inputs)]


def _of_members(prediction: Prediction, members: Tensor) -> Prediction:
    rows = torch.arange(len(members), device=members.device)
    return Prediction(*(one[members, rows] for one in prediction))


def _chosen_episodes(log: Log) -> Tensor:
    """Every episode equally often, or where there are too many, an even spread from the worst to the best."""
    wanted = min(max(STEPS_A_POLICY // log.horizon, FEWEST_ROLLOUTS), MOST_ROLLOUTS)
    order, count = log.returns().argsort(stable=True), len(log.starts)
    if count > 1.5 * wanted:
        return order[evenly(count, wanted) + count // wanted // 2]
    return order.repeat_interleave(min(-(-wanted // count), MOST_REPEATS))
