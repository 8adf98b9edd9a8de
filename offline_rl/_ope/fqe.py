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
from offline_rl._ope.dataset import ROWS_AT_ONCE, CosineAdam, EvaluationDataset, evenly
from offline_rl._policy.policy import PolicyModule
from offline_rl.nets import Architecture, Network

ARCHITECTURE = Architecture(width=64, layers=2, layer_norm=True)
MEMBERS = 5
STUDENT_T = 2.776  # The 97.5% point, with MEMBERS - 1 degrees of freedom.
BATCH_SIZE = 128
HORIZONS = 8  # The target network goes through this many horizons of backups, so its start weighs exp(-HORIZONS).
FASTEST_TARGET_RATE = 0.2
MOST_ROWS = 200_000
MOST_STARTS = 10_000
# Where less than this share of the discount's weight lies past the horizon, values need not depend on the time left.
NEGLIGIBLE = 0.002


class Fit(NamedTuple):
    value: float
    margin: float  # Half of the 95% interval.
    halfway: float  # The value after half of the steps.
    escaped: float  # The share of the last backed-up values that lie far outside what the logged rewards allow.


def usual_steps(data: EvaluationDataset) -> int:
    return min(max(round(40 * _effective_horizon(data)), 1500), 200_000)


def _effective_horizon(data: EvaluationDataset) -> float:
    return min(1 / (1 - data.discount), data.horizon)


class FittedQ:
    """The discounted return over the log's horizon. `fits` has one for each policy, and then the logging policy's."""

    def __init__(self, data: EvaluationDataset, policies: Sequence[PolicyModule], steps: int, seed: int) -> None:
        self.data = data
        self.policies = policies
        self.sees_time = data.discount**data.horizon > NEGLIGIBLE and not data.terminated.all()
        torch.default_generator.manual_seed(seed)
        extra = data.spaces.action_size + 1
        critics = Network(
            data.spaces, ARCHITECTURE, len(policies) + 1, members=MEMBERS, extra_inputs=extra, last_gain=0.1
        )
        self.critics = critics.to(data.device)
        self.targets = copy.deepcopy(self.critics).requires_grad_(False)
        self.fits = self._fit(steps, torch.Generator().manual_seed(seed))

    def _time_left(self, steps: Tensor) -> Tensor:
        """The share of a whole horizon's discounted weight that so many steps have."""
        data = self.data
        if not self.sees_time:
            return torch.ones(len(steps), device=data.device)
        return (1 - data.discount ** steps.to(data.device)) / (1 - data.discount**data.horizon)

    def _q(self, network: Network, observation: Tensor, actions: Tensor, steps_left: Tensor) -> Tensor:
        """Q of M actions at each state, in the reward's own units. [B, M] or [B, M, A] -> [K, B, M, P]."""
        centre, scale = self.data.value_units
        left = self._time_left(steps_left)[:, None, None]
        if self.data.spaces.discrete:
            actions = 2 * one_hot(actions, self.data.spaces.action_size).to(left.dtype) - 1
        states = torch.cat([network.features(observation)[:, None], 4 * left - 2], dim=-1)
        inputs = torch.cat([states.expand(-1, actions.shape[1], -1), actions], dim=-1)
        outputs = network.body(inputs.flatten(0, 1)).unflatten(1, actions.shape[:2])
        return (centre * left + scale * outputs) * (left > 0)

    def _values(self, observation: Tensor, actions: Tensor, steps_left: Tensor) -> Tensor:
        """Each output at its own policy's action. [K, B, P]."""
        return self._q(self.targets, observation, actions, steps_left).diagonal(dim1=2, dim2=3)

    def _actions(self, rows: Tensor, following: bool) -> Tensor:
        """[B, P] or [B, P, A]. At an episode's end, the logging policy's last action stands in for its next."""
        data = self.data
        logged = data.logged_actions(rows + (following & (rows < data.columns.last_rows(rows))))
        actions = [data.actions_of(policy, rows, following) for policy in self.policies]
        return torch.stack([*actions, logged.to(data.device)], dim=1)

    def _fit(self, steps: int, generator: torch.Generator) -> list[Fit]:
        data = self.data
        _, scale = data.value_units
        lowest, highest = data.value_limits()
        if self.sees_time:
            lowest = min(lowest, 0)
            highest = max(highest, 0)
        used = torch.randperm(len(data.step_row), generator=generator)[:MOST_ROWS].sort().values
        rows = data.step_row[used]
        steps_left = (data.limits[data.step_episode] - data.step_time)[used]
        next_actions = self._actions(rows, following=True)
        weights = data.block_weights(MEMBERS, generator)
        target_rate = min(HORIZONS * _effective_horizon(data) / steps, FASTEST_TARGET_RATE)
        optimiser = CosineAdam(self.critics, rate=3e-3, steps=steps)
        batches = data.random_batches(rows, BATCH_SIZE, generator)
        with progress("fitting Q", steps, "updates") as report:
            for step, (positions, batch) in zip(range(steps), batches, strict=False):
                # A step could have come at any time, and another policy may reach it at another.
                left = steps_left[positions]
                left[::2] = torch.randint(1, data.horizon + 1, left[::2].shape, generator=generator)
                with torch.no_grad():
                    ahead = self._values(batch["next.observation"], next_actions[positions], left - 1)
                    target = batch["next.reward"] + batch["next.discount"] * ahead.clamp(lowest, highest)
                q = self._q(self.critics, batch["observation"], batch["action"][:, None], left)[:, :, 0]
                row_weights = weights[:, data.block[rows[positions]], None]
                optimiser.descend((row_weights * ((q - target) / scale).square()).mean(), step)
                with torch.no_grad():
                    torch._foreach_lerp_([*self.targets.parameters()], [*self.critics.parameters()], target_rate)
                if step == steps // 2:
                    halfway = self._start_values(weights).mean(dim=0)
                report(step + 1)
        excess = (ahead - ahead.clamp(lowest, highest)).abs() * ~batch["next.terminated"]
        escaped = (excess > scale / 2).float().mean(dim=(0, 1))
        values = self._start_values(weights)
        figures = torch.stack([values.mean(dim=0), STUDENT_T * values.std(dim=0), halfway, escaped], dim=1)
        return [Fit(*row) for row in figures.tolist()]

    @torch.no_grad()
    def _start_values(self, weights: Tensor) -> Tensor:
        """The mean value of the episodes' first states. [K, P]."""
        data = self.data
        episodes = evenly(len(data.starts), MOST_STARTS)
        values = []
        for part in episodes.split(BATCH_SIZE):
            rows = data.starts[part]
            values.append(self._values(data.batch(rows)["observation"], self._actions(rows, False), data.limits[part]))
        shares = weights[:, data.block[data.starts[episodes]], None]
        return (torch.cat(values, dim=1).double() * shares).sum(dim=1) / shares.sum(dim=1)

    @torch.no_grad()
    def q(self, output: int, rows: Tensor, actions: Tensor, steps_left: Tensor, following: bool = False) -> Tensor:
        """One output's mean over the members, at the rows' observations or at their next ones. [B], on the CPU."""
        values = [torch.zeros(0)]
        for part in torch.arange(len(rows)).split(ROWS_AT_ONCE):
            observation = self.data.batch(rows[part])["next.observation" if following else "observation"]
            q = self._q(self.targets, observation, actions[part, None], steps_left[part])
            values.append(q[:, :, 0, output].mean(dim=0).cpu())
        return torch.cat(values).double()
