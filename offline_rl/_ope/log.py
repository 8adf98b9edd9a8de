"""A dataset as off-policy evaluation sees it: raw rewards, and episodes over one horizon."""

import functools
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from offline_rl._core.batch import Rows
from offline_rl._core.random import Stream
from offline_rl._envs.make import STEP_LIMIT_IF_NONE, step_limit
from offline_rl._policy.policy import PolicyModule
from offline_rl._replay.columns import Columns
from offline_rl._replay.holdout import held_out_mask, rows_of
from offline_rl._replay.returns import extreme_rewards, returns_to_go, value_limits
from offline_rl._replay.transitions import MOST_VALUES_AHEAD, BatchOptions, Transitions
from offline_rl._replay.units import Scalers
from offline_rl._store.store import PROPENSITY, Store

ROWS_AT_ONCE = 1024
# A log with longer episodes than the first, and no known step limit, is judged in stretches of the second.
LONGEST_EPISODE, STRETCH = 5000, 1000
FEWEST_BLOCKS = 20
CHECKED_SHARE = 0.1


class Log:
    """`starts`, `lengths`, `terminated` and `limits` have an entry for each episode, or each stretch of a long one."""

    def __init__(
        self,
        store: Store,
        discount: float,
        frames: int,
        device: torch.device,
        horizon: int | None = None,
        episodes: np.ndarray | None = None,
    ) -> None:
        """`episodes` marks those that may be used. None is all."""
        self.store, self.discount, self.device, self.columns = store, discount, device, Columns.of(store)
        self._used = np.ones(store.manifest.episodes, dtype=bool) if episodes is None else episodes
        self.rows = torch.from_numpy(rows_of(store, self._used))
        self.scalers = Scalers.fitted(store.manifest, self.columns, self.rows, frames)
        self.data, self.spaces = Transitions(self.columns, self.scalers, BatchOptions(discount)), self.scalers.spaces
        starts, lengths, terminated = (
            torch.from_numpy(store.array(f"episodes/{name}")[self._used]) for name in ("start", "length", "terminated")
        )

        limit = None if (limit := step_limit(store.manifest)) == STEP_LIMIT_IF_NONE else limit
        longest = int(lengths.max())
        in_stretches = bool(horizon) or (not limit and longest > LONGEST_EPISODE)
        if limit and terminated.all():
            self.horizon = horizon or limit
        else:
            self.horizon = horizon or (STRETCH if in_stretches else min(longest, limit or longest))
        counts = (lengths - 1) // self.horizon + 1 if in_stretches else torch.ones_like(lengths)
        episode = torch.arange(len(starts)).repeat_interleave(counts)
        skipped = (torch.arange(len(episode)) - (counts.cumsum(0) - counts)[episode]) * self.horizon
        left = lengths[episode] - skipped
        self.starts, self.lengths = starts[episode] + skipped, left.clamp(max=self.horizon)
        self.terminated = terminated[episode] & (left <= self.horizon)
        self.limits = torch.where(self.terminated, self.horizon, self.lengths)
        """The steps that a policy gets: where the log was cut off, no more than the logging policy had."""

        self.block = torch.zeros(self.data.count, dtype=torch.int64)
        """For each row, the unit of resampling: its episode, or with few of those a stretch of rows."""
        self.block[self.rows] = (
            torch.arange(len(starts)).repeat_interleave(lengths)
            if len(starts) >= FEWEST_BLOCKS
            else torch.arange(len(self.rows)) * FEWEST_BLOCKS // len(self.rows)
        )

    @functools.cached_property
    def steps(self) -> tuple[Tensor, Tensor, Tensor]:
        """For each step within the horizon: its episode, its number in that episode, and its row."""
        episode = torch.arange(len(self.starts)).repeat_interleave(self.lengths)
        time = torch.arange(len(episode)) - (self.lengths.cumsum(0) - self.lengths)[episode]
        return episode, time, self.starts[episode] + time

    def returns(self, discount: float = 1) -> Tensor:
        """What the logging policy really earned in each episode."""
        episode, time, rows = self.steps
        rewards = discount ** time.double() * self.columns.reward[rows]
        return torch.zeros(len(self.starts), dtype=torch.float64).index_add_(0, episode, rewards)

    @functools.cached_property
    def fitted_and_checked(self) -> tuple[Tensor, Tensor]:
        """The rows that a model learns from, and those that it is checked on. One row has to serve as both."""
        if (count := int(self._used.sum())) >= FEWEST_BLOCKS // 2:
            held = held_out_mask(self.store, round(CHECKED_SHARE * count), self._used)
            checked = torch.isin(self.rows, torch.from_numpy(rows_of(self.store, held)))
        else:
            checked = self.block[self.rows] % round(1 / CHECKED_SHARE) == 0
        return self.rows if checked.all() else self.rows[~checked], self.rows[checked]

    def block_weights(self, members: int, generator: torch.Generator) -> Tensor:
        """The Bayesian bootstrap: fits with these weights differ as much as fits to other logs would."""
        return torch.empty(members, int(self.block.max()) + 1).exponential_(generator=generator).to(self.device)

    def propensities(self, rows: Tensor) -> Tensor | None:
        if not self.store.manifest.has_propensities:
            return None
        return torch.from_numpy(self.store.array(PROPENSITY)[rows.numpy()]).reshape(-1)

    def batch(self, rows: Tensor) -> Rows:
        return {name: values.to(self.device) for name, values in self.data.batch(rows).items()}

    def random_batches(self, rows: Tensor, size: int, generator: torch.Generator) -> Iterator[tuple[Tensor, Rows]]:
        """Positions in `rows` with their batch, without end. Small ones are built many at a time, which is faster."""
        count = max(min(MOST_VALUES_AHEAD // (size * self.spaces.observation_size), 64), 1)
        while True:
            many = self.batch(rows[positions := torch.randint(len(rows), (count, size), generator=generator)])
            yield from ((positions[n], {name: values[n] for name, values in many.items()}) for n in range(count))

    @functools.cached_property
    def value_units(self) -> tuple[float, float]:
        """A centre and a scale for values, so that fitting goes alike whatever the reward's unit."""
        columns = self.columns
        returns = returns_to_go(columns.reward, columns.terminated, columns.bounds, self.discount)[self.rows].double()
        return float(returns.mean()), max(float(returns.std(correction=0)), float(returns.abs().mean()) / 10) or 1

    @functools.cached_property
    def value_limits(self) -> tuple[float, float]:
        extremes = extreme_rewards(self.columns.reward[self.rows], self.columns.terminated[self.rows])
        lowest, highest = value_limits(*extremes, self.discount).tolist()
        return lowest, highest

    @torch.no_grad()
    def actions_of(self, policy: PolicyModule, rows: Tensor, following: bool = False) -> Tensor:
        """Of a policy without memory, in training units, at the rows' observations or at their next ones."""
        scaler, noise, actions = policy.observation_scaler, Stream(0, self.device), []
        read = self.columns.next_observation if following else self.columns.observation
        for number, part in enumerate(rows.split(ROWS_AT_ONCE)):
            flat = scaler([array.to(self.device) for array in read(part, scaler.frames)])
            action, _ = policy.actor.step(flat, flat.new_zeros(len(flat)), {}, noise.at(number), False)
            actions.append(policy.spaces.snap(flat, action))
        return torch.cat(actions)


def has_memory(policy: PolicyModule) -> bool:
    """Beyond its stack of frames."""
    return bool(policy.actor.initial_state(1))
