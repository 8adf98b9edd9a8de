"""A dataset as off-policy evaluation sees it: the stretches that policies are judged over, and rows to fit models to.

A stretch is usually an episode. Episodes that carry on from one another, as the days of one series do, are joined
first, and what is too long to simulate is then cut.
"""

import functools

import numpy as np
import torch
from torch import Tensor

from offline_rl._envs.make import STEP_LIMIT_IF_NONE, step_limit
from offline_rl._replay.columns import Columns
from offline_rl._replay.dataset import fit_scalers, rows_of
from offline_rl._store.store import PROPENSITY, Store

LONGEST_STRETCH = 20_000
LARGE_LOG = 100_000  # Rows. Its models take longer to fit, which leaves less time for rollouts.
LONGEST_STRETCH_IF_LARGE = 4000
FEWEST_BLOCKS = 20
VALIDATION_SHARE = 0.1


class EvaluationDataset:
    """`starts`, `lengths`, `limits`, `terminated` and `returns` have an entry for each stretch."""

    starts: Tensor
    lengths: Tensor
    """In stored transitions."""
    limits: Tensor
    """The steps that a policy gets. Where the log was cut off, those are the steps that the logging policy had."""
    terminated: Tensor
    returns: Tensor

    def __init__(self, store: Store, horizon: int | None = None, episodes: np.ndarray | None = None) -> None:
        """`episodes` marks those that models may be fitted to. Unless the log is a series, no other is judged over."""
        self.store = store
        self.columns = Columns.of(store)
        used = np.ones(store.manifest.episodes, dtype=bool) if episodes is None else episodes
        self.rows = torch.from_numpy(rows_of(store, used))
        self.scalers = fit_scalers(store.manifest, self.columns, self.rows)
        self.spaces = self.scalers.spaces

        starts = self._of_episodes("start")
        lengths = self._of_episodes("length")
        carries_on = _carries_on(self.columns, starts, self._of_episodes("terminated"))
        self.is_series = bool(carries_on.any())
        bounds = self.columns.bounds
        self._bounds = bounds[~torch.isin(bounds, starts[carries_on])]
        self._lay_out_stretches(horizon, carries_on, torch.from_numpy(used) | self.is_series)

        # A row's block is what is resampled and held out: its episode, or with few of those a run of rows.
        self.block = torch.zeros(store.manifest.transitions, dtype=torch.int64)
        if used.sum() >= FEWEST_BLOCKS:
            self.block[self.rows] = torch.repeat_interleave(lengths[used])
        else:
            self.block[self.rows] = torch.arange(len(self.rows)) * min(FEWEST_BLOCKS, len(self.rows)) // len(self.rows)
        self.blocks = int(self.block.max()) + 1

    def _of_episodes(self, name: str) -> Tensor:
        return torch.tensor(self.store.array(f"episodes/{name}"))

    def _lay_out_stretches(self, given: int | None, carries_on: Tensor, judged: Tensor) -> None:
        episode_starts = self._of_episodes("start")
        series = (~carries_on).cumsum(dim=0) - 1
        is_judged = judged[~carries_on]

        def of_series(name: str) -> Tensor:
            return series.bincount(self._of_episodes(name).double())[is_judged]

        starts = episode_starts[~carries_on][is_judged]
        lengths = of_series("length").long()
        # A step whose next observation is unknown is no transition, but it counts in the return.
        steps = of_series("steps").long()
        terminated = of_series("terminated") > 0
        reward_sums = torch.cat([torch.zeros(1), self.columns.reward.double().cumsum(dim=0)])
        unstored_rewards = of_series("return") - (reward_sums[starts + lengths] - reward_sums[starts])

        limit = step_limit(self.store.manifest)
        limit = None if limit == STEP_LIMIT_IF_NONE else limit
        longest = int(steps.max())
        most = LONGEST_STRETCH if self.store.manifest.transitions <= LARGE_LOG else LONGEST_STRETCH_IF_LARGE
        if given:
            self.horizon = given
        elif limit:
            self.horizon = limit if terminated.all() else min(longest, limit)
        else:
            self.horizon = min(longest, most)

        whole, number = enumerated((lengths - 1) // self.horizon + 1)
        self.starts = starts[whole] + number * self.horizon
        if limit and self.is_series and not given:
            # The start of a logged episode is more like the environment's reset than any other row is.
            nearest = episode_starts[torch.searchsorted(episode_starts, self.starts, right=True) - 1]
            self.starts = torch.where(self.starts - nearest < self.horizon, nearest, self.starts)
        passed = self.starts - starts[whole]
        self.lengths = (lengths[whole] - passed).clamp(max=self.horizon)
        reaches_end = steps[whole] - passed <= self.horizon
        self.terminated = terminated[whole] & reaches_end
        self.limits = torch.where(reaches_end & ~self.terminated, steps[whole] - passed, self.horizon)
        stored_rewards = reward_sums[self.starts + self.lengths] - reward_sums[self.starts]
        self.returns = stored_rewards + reaches_end * unstored_rewards[whole]
        # Unless a horizon is set, returns are reported for each logged episode, however those were joined or cut.
        self.episodes = len(self.starts) if given or limit else int(judged.sum())

    @property
    def per_episode(self) -> float:
        """What turns a mean over the stretches into a mean over the episodes."""
        return len(self.starts) / self.episodes

    @functools.cached_property
    def split(self) -> tuple[Tensor, Tensor]:
        """The rows that a model is trained on, and those that it is validated on. A single row serves as both."""
        order = torch.randperm(self.blocks, generator=torch.Generator().manual_seed(0))
        validates = order[self.block[self.rows]] < VALIDATION_SHARE * self.blocks
        return self.rows if validates.all() else self.rows[~validates], self.rows[validates]

    def first_rows(self, rows: Tensor) -> Tensor:
        """The first of the unbroken rows that lead to each."""
        return self._bounds[torch.searchsorted(self._bounds, rows.contiguous(), right=True) - 1]

    def observations(self, rows: Tensor) -> list[Tensor]:
        return self.columns.observation(rows, 1)

    def flat_observations(self, rows: Tensor) -> Tensor:
        """In training units."""
        return self.scalers.observations(self.observations(rows))

    def actions(self, rows: Tensor) -> Tensor:
        """In training units."""
        return self.scalers.actions.to_unit([column[rows] for column in self.columns.actions])

    def propensities(self, rows: Tensor) -> Tensor:
        return torch.from_numpy(self.store.array(PROPENSITY)[rows.numpy()]).reshape(-1).double()


def _carries_on(columns: Columns, starts: Tensor, terminated: Tensor) -> Tensor:
    """For each episode, whether it begins at the observation at which the one before it was cut off."""
    carries_on = torch.zeros(len(starts), dtype=torch.bool)
    (followers,) = (~terminated[:-1]).nonzero(as_tuple=True)
    followers = followers + 1
    if not len(followers):
        return carries_on
    cut_at = columns.next_observation(starts[followers] - 1, 1)

    def begin_there(episodes: Tensor) -> Tensor:
        pairs = zip(cut_at, columns.observation(starts[episodes], 1), strict=True)
        return torch.stack([(end == start).reshape(len(end), -1).all(dim=1) for end, start in pairs]).all(dim=0)

    matches = begin_there(followers)
    # Where there are few states, an episode may end by chance in the state in which the next begins.
    misses_by_chance = (~begin_there(followers - 1)).sum()
    if (~matches).sum() < misses_by_chance / 2:
        carries_on[followers] = matches
    return carries_on


def enumerated(sizes: Tensor) -> tuple[Tensor, Tensor]:
    """For groups of these sizes laid end to end: each element's group, and its position in that group."""
    group = torch.repeat_interleave(sizes)
    return group, torch.arange(len(group)) - (sizes.cumsum(0) - sizes)[group]


def evenly(values: Tensor, most: int) -> Tensor:
    """Up to `most` of the values, evenly spread."""
    count = min(len(values), most)
    return values[(2 * torch.arange(count) + 1) * len(values) // (2 * count)]
