"""Fitted Q evaluation (Le, Voloshin and Yue 2019): fresh critics fitted to the Bellman equations of fixed policies.

One network has an output for each policy, and one more for the logging policy. Several are fitted at once, each with
its own start and its own random weights on the episodes, so that their variance shows both the data's chance and the
fit's. Shapes: K members, B rows, P outputs.
"""

import copy
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from offline_rl._core.console import progress
from offline_rl._ope.fitting import descent
from offline_rl._ope.log import ROWS_AT_ONCE, Log
from offline_rl._policy.policy import PolicyModule
from offline_rl._train.monitor import evenly
from offline_rl.nets import Architecture, Network

MEMBERS = 5
STUDENT_T = 2.776  # The 97.5% point, with MEMBERS - 1 degrees of freedom.
WIDTH, LAYERS, BATCH_SIZE, LEARNING_RATE = 64, 2, 128, 3e-3
# The target network goes through about this many horizons' worth of backups. The start then weighs exp(-HORIZONS).
HORIZONS = 8
FASTEST_TARGET_RATE = 0.2
MOST_ROWS, MOST_STARTS = 200_000, 10_000
# Where less than this share of the discount's weight lies past the horizon, values need not depend on the time left.
NEGLIGIBLE = 0.002


class Fit(NamedTuple):
    value: float
    margin: float
    """Half the 95% interval."""
    halfway: float
    """The value after half of the steps."""
    escaped: float
    """The share of backed-up values, at the end, far outside what the logged rewards allow."""


def usual_steps(log: Log) -> int:
    return min(max(round(40 * min(1 / (1 - log.discount), log.horizon)), 1500), 200_000)


class FittedQ:
    """The discounted return over the log's horizon. `fits` has one for each policy, and then the logging policy's."""

    def __init__(self, log: Log, policies: Sequence[PolicyModule], steps: int, seed: int) -> None:
        self.log, self.policies, self.outputs = log, policies, len(policies) + 1
        self.timed = log.discount**log.horizon > NEGLIGIBLE and bool((~log.terminated).any())
        torch.default_generator.manual_seed(seed)
        architecture, extra = Architecture(WIDTH, LAYERS, layer_norm=True), log.spaces.action_size + 1
        self.critics = Network(
            log.spaces, architecture, self.outputs, members=MEMBERS, extra_inputs=extra, last_gain=0.1
        )
        self.targets = copy.deepcopy(self.critics.to(log.device)).requires_grad_(False)
        self.fits = self._fitted(steps, torch.Generator().manual_seed(seed))

    def _time_left(self, steps: Tensor) -> Tensor:
        """The share of a whole horizon's discounted weight that so many steps have."""
        discount, steps = self.log.discount, steps.to(self.log.device)
        return (
            (1 - discount**steps) / (1 - discount**self.log.horizon)
            if self.timed
            else torch.ones(len(steps), device=steps.device)
        )

    def _q(self, network: Network, observation: Tensor, actions: Tensor, steps_left: Tensor) -> Tensor:
        """Of M actions at each state, [B, M] or [B, M, A] -> [K, B, M, P], in the reward's own units."""
        spaces, (centre, scale), left = (
            self.log.spaces,
            self.log.value_units,
            self._time_left(steps_left)[:, None, None],
        )
        actions = 2 * one_hot(actions, spaces.action_size).to(left.dtype) - 1 if spaces.discrete else actions
        states = torch.cat([network.features(observation)[:, None], 4 * left - 2], dim=-1).expand(
            -1, actions.shape[1], -1
        )
        outputs = network.body(torch.cat([states, actions], dim=-1).flatten(0, 1)).unflatten(1, actions.shape[:2])
        return (centre * left + scale * outputs) * (left > 0)

    def _own_q(self, observation: Tensor, actions: Tensor, steps_left: Tensor) -> Tensor:
        """Each output at its own policy's action. [K, B, P]."""
        return self._q(self.targets, observation, actions, steps_left).diagonal(dim1=2, dim2=3)

    def _actions(self, rows: Tensor, following: bool) -> Tensor:
        """[B, P] or [B, P, A]. Where a chain ends, the logging policy's last action stands in for its next."""
        log = self.log
        logged = rows + (following & (rows < log.columns.last_rows(rows)))
        actions = log.scalers.actions.to_unit([column[logged] for column in log.columns.actions]).to(log.device)
        return torch.stack([*(log.actions_of(policy, rows, following) for policy in self.policies), actions], dim=1)

    def _fitted(self, steps: int, generator: torch.Generator) -> list[Fit]:
        log, (_, scale), (lowest, highest) = self.log, self.log.value_units, self.log.value_limits
        lowest, highest = (min(lowest, 0), max(highest, 0)) if self.timed else (lowest, highest)
        episode, time, rows = log.steps
        used = torch.randperm(len(rows), generator=generator)[:MOST_ROWS].sort().values
        rows, logged_left = rows[used], (log.limits[episode] - time)[used]
        next_actions, weights = self._actions(rows, following=True), log.block_weights(MEMBERS, generator)
        rate = min(HORIZONS * min(1 / (1 - log.discount), log.horizon) / steps, FASTEST_TARGET_RATE)
        descend, batches = descent(self.critics, LEARNING_RATE, steps), log.random_batches(rows, BATCH_SIZE, generator)
        following, trained = (list[Tensor](network.parameters()) for network in (self.targets, self.critics))
        with progress("fitting Q", steps, "updates") as report:
            for step, (positions, batch) in zip(range(steps), batches, strict=False):
                # A step could have come at any time, and another policy may reach it at another.
                left = logged_left[positions]
                left[::2] = torch.randint(1, log.horizon + 1, left[::2].shape, generator=generator)
                with torch.no_grad():
                    ahead = self._own_q(batch["next.observation"], next_actions[positions], left - 1)
                    target = batch["next.reward"] + batch["next.discount"] * ahead.clamp(lowest, highest)
                q = self._q(self.critics, batch["observation"], batch["action"][:, None], left)[:, :, 0]
                descend((weights[:, log.block[rows[positions]], None] * ((q - target) / scale).square()).mean(), step)
                with torch.no_grad():
                    torch._foreach_lerp_(following, trained, rate)
                if step == steps // 2:
                    halfway = self._start_values(weights).mean(dim=0)
                report(step + 1)
        outside = ((ahead - ahead.clamp(lowest, highest)).abs() * ~batch["next.terminated"] > scale / 2).float()
        found = self._start_values(weights)
        columns = found.mean(dim=0), STUDENT_T * found.std(dim=0), halfway, outside.mean(dim=(0, 1))
        return [Fit(*values) for values in zip(*(column.tolist() for column in columns), strict=True)]

    @torch.no_grad()
    def _start_values(self, weights: Tensor) -> Tensor:
        """[K, P]."""
        log, episodes = self.log, evenly(len(self.log.starts), MOST_STARTS)
        parts = ((log.starts[part], log.limits[part]) for part in episodes.split(BATCH_SIZE))
        values = [self._own_q(log.batch(rows)["observation"], self._actions(rows, False), left) for rows, left in parts]
        shares = weights[:, log.block[log.starts[episodes]], None]
        return (torch.cat(values, dim=1).double() * shares).sum(dim=1) / shares.sum(dim=1)

    @torch.no_grad()
    def q(self, output: int, rows: Tensor, actions: Tensor, steps_left: Tensor, following: bool = False) -> Tensor:
        """One output's mean over the members, at the rows' observations or at their next ones. [B], on the CPU."""
        found = [torch.zeros(0)]
        for part, action, left in zip(*(one.split(ROWS_AT_ONCE) for one in (rows, actions, steps_left)), strict=True):
            observation = self.log.batch(part)["next.observation" if following else "observation"]
            found.append(self._q(self.targets, observation, action[:, None], left)[:, :, 0, output].mean(dim=0).cpu())
        return torch.cat(found).double()
