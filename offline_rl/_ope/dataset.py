"""A dataset as off-policy evaluation sees it, with raw rewards and one horizon; and how networks are fitted to it."""

import functools
import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn

from offline_rl._core.batch import Rows
from offline_rl._core.random import Stream
from offline_rl._envs.make import STEP_LIMIT_IF_NONE, step_limit
from offline_rl._policy.policy import PolicyModule
from offline_rl._replay.columns import Columns
from offline_rl._replay.dataset import fit_scalers, held_out_mask, rows_of
from offline_rl._replay.returns import extreme_rewards, returns_to_go, value_limits
from offline_rl._replay.transitions import MOST_VALUES_AHEAD, BatchOptions, Transitions
from offline_rl._store.store import PROPENSITY, Store

ROWS_AT_ONCE = 1024
LONGEST_EPISODE = 5000  # A log with longer episodes, and no known step limit, is judged in stretches.
STRETCH = 1000
FEWEST_BLOCKS = 20
VALIDATION_SHARE = 0.1


class EvaluationDataset:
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
        self.store = store
        self.discount = discount
        self.device = device
        self.columns = Columns.of(store)
        self._used = np.ones(store.manifest.episodes, dtype=bool) if episodes is None else episodes
        self.rows = torch.from_numpy(rows_of(store, self._used))
        self.scalers = fit_scalers(store.manifest, self.columns, self.rows, frames)
        self.spaces = self.scalers.spaces
        self.transitions = Transitions(self.columns, self.scalers, BatchOptions(discount))
        starts = torch.from_numpy(store.array("episodes/start")[self._used])
        lengths = torch.from_numpy(store.array("episodes/length")[self._used])
        terminated = torch.from_numpy(store.array("episodes/terminated")[self._used])

        self.horizon, in_stretches = _horizon(store, horizon, int(lengths.max()), bool(terminated.all()))
        stretches = (lengths - 1) // self.horizon + 1 if in_stretches else torch.ones_like(lengths)
        episode, stretch = _enumerated(stretches)
        left = lengths[episode] - stretch * self.horizon
        self.starts = starts[episode] + stretch * self.horizon
        self.lengths = left.clamp(max=self.horizon)
        self.terminated = terminated[episode] & (left <= self.horizon)
        # Where the log was cut off, a policy gets no more steps than the logging policy had.
        self.limits = torch.where(self.terminated, self.horizon, self.lengths)

        # For each step within the horizon: its episode, its number in that episode, and its row.
        self.step_episode, self.step_time = _enumerated(self.lengths)
        self.step_row = self.starts[self.step_episode] + self.step_time

        # A row's block is what the bootstrap resamples: its episode, or with few of those a stretch of rows.
        self.block = torch.zeros(self.transitions.count, dtype=torch.int64)
        if len(starts) >= FEWEST_BLOCKS:
            self.block[self.rows] = torch.repeat_interleave(lengths)
        else:
            self.block[self.rows] = torch.arange(len(self.rows)) * FEWEST_BLOCKS // len(self.rows)

    def returns(self, discount: float = 1) -> Tensor:
        """What the logging policy really earned in each episode."""
        rewards = discount ** self.step_time.double() * self.columns.reward[self.step_row]
        return torch.zeros(len(self.starts), dtype=torch.float64).index_add_(0, self.step_episode, rewards)

    @functools.cached_property
    def split(self) -> tuple[Tensor, Tensor]:
        """The rows that a model is trained on, and those that it is validated on. A single row serves as both."""
        episodes = int(self._used.sum())
        if episodes >= FEWEST_BLOCKS // 2:
            held_out = held_out_mask(self.store, round(VALIDATION_SHARE * episodes), self._used)
            validates = torch.isin(self.rows, torch.from_numpy(rows_of(self.store, held_out)))
        else:
            validates = self.block[self.rows] % round(1 / VALIDATION_SHARE) == 0
        return self.rows if validates.all() else self.rows[~validates], self.rows[validates]

    def block_weights(self, members: int, generator: torch.Generator) -> Tensor:
        """The Bayesian bootstrap: fits with these weights differ as much as fits to other logs would."""
        return torch.empty(members, int(self.block.max()) + 1).exponential_(generator=generator).to(self.device)

    def propensities(self) -> Tensor | None:
        """The logged probability of each step's action."""
        if not self.store.manifest.has_propensities:
            return None
        return torch.from_numpy(self.store.array(PROPENSITY)[self.step_row.numpy()]).reshape(-1)

    def batch(self, rows: Tensor) -> Rows:
        return {name: values.to(self.device) for name, values in self.transitions.batch(rows).items()}

    def random_batches(self, rows: Tensor, size: int, generator: torch.Generator) -> Iterator[tuple[Tensor, Rows]]:
        """Positions in `rows` with their batch, without end. Small ones are built many at a time, which is faster."""
        count = max(min(MOST_VALUES_AHEAD // (size * self.spaces.observation_size), 64), 1)
        while True:
            positions = torch.randint(len(rows), (count, size), generator=generator)
            batches = self.batch(rows[positions])
            for index in range(count):
                yield positions[index], {name: values[index] for name, values in batches.items()}

    @functools.cached_property
    def value_units(self) -> tuple[float, float]:
        """A centre and a scale for values, so that fitting goes alike whatever the reward's unit."""
        columns = self.columns
        returns = returns_to_go(columns.reward, columns.terminated, columns.bounds, self.discount)[self.rows].double()
        scale = max(float(returns.std(correction=0)), float(returns.abs().mean()) / 10)
        return float(returns.mean()), scale or 1

    def value_limits(self) -> list[float]:
        """The lowest and the highest discounted sum that the logged rewards allow."""
        extremes = extreme_rewards(self.columns.reward[self.rows], self.columns.terminated[self.rows])
        return value_limits(*extremes, self.discount).tolist()

    def logged_actions(self, rows: Tensor) -> Tensor:
        return self.scalers.actions.to_unit([column[rows] for column in self.columns.actions])

    @torch.no_grad()
    def actions_of(self, policy: PolicyModule, rows: Tensor, following: bool = False) -> Tensor:
        """What a policy without memory does at the rows' observations, or at their next ones. In training units."""
        scaler = policy.observation_scaler
        noise = Stream(0, self.device)
        read = self.columns.next_observation if following else self.columns.observation
        actions = []
        for number, part in enumerate(rows.split(ROWS_AT_ONCE)):
            flat = scaler([array.to(self.device) for array in read(part, scaler.frames)])
            action, _ = policy.actor.step(flat, flat.new_zeros(len(flat)), {}, noise.at(number), False)
            actions.append(policy.spaces.snap(flat, action))
        return torch.cat(actions)


def _horizon(store: Store, given: int | None, longest: int, all_terminate: bool) -> tuple[int, bool]:
    """The steps that policies are judged over, and whether longer episodes are cut into stretches of so many."""
    limit = step_limit(store.manifest)
    if given:
        return given, True
    if limit and limit != STEP_LIMIT_IF_NONE:
        return limit if all_terminate else min(longest, limit), False
    return (STRETCH, True) if longest > LONGEST_EPISODE else (longest, False)


def _enumerated(sizes: Tensor) -> tuple[Tensor, Tensor]:
    """For groups of these sizes laid end to end: each element's group, and its position in that group."""
    group = torch.repeat_interleave(sizes)
    return group, torch.arange(len(group)) - (sizes.cumsum(0) - sizes)[group]


def evenly(count: int, most: int) -> Tensor:
    """Up to `most` indices, evenly spread from 0 to `count`."""
    return torch.arange(min(count, most)) * count // min(count, most)


def has_memory(policy: PolicyModule) -> bool:
    """Whether it remembers more than its stack of frames."""
    return bool(policy.actor.initial_state(1))


def steps_for(rows: int, fewest: int, most: int) -> int:
    """The updates of a fit. A small log is learned, and then memorised, sooner."""
    return min(max(rows // 25, fewest), most)


class CosineAdam:
    """Adam, at a rate that falls to 0 along a cosine."""

    def __init__(self, module: nn.Module, rate: float, steps: int) -> None:
        self.rate = rate
        self.steps = steps
        self.optimiser = torch.optim.Adam(module.parameters(), rate, fused=True)

    def descend(self, loss: Tensor, step: int) -> None:
        loss.backward()
        self.optimiser.param_groups[0]["lr"] = self.rate * math.cos(math.pi / 2 * step / self.steps) ** 2
        self.optimiser.step()
        self.optimiser.zero_grad()
