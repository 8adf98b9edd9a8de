"""Batches in training units: frames stacked and shifted, rewards summed over several steps."""

import dataclasses
import math

import torch
from torch import Tensor

from offline_rl._batch import Batch
from offline_rl._config.spaces import SpaceField
from offline_rl._nets.scalers import image_layout
from offline_rl._replay.columns import Columns
from offline_rl._replay.units import Units


@dataclasses.dataclass(frozen=True)
class Recipe:
    discount: float
    n_step: int = 1
    random_shift: int = 0
    needs: tuple[str, ...] = ()


class Transitions:
    """Samplers choose *positions* below `count`, which stand for the rows that may be trained on."""

    def __init__(self, columns: Columns, units: Units, recipe: Recipe, allowed: Tensor | None = None) -> None:
        """`allowed` None is every row."""
        self.columns, self.units, self.recipe, self.allowed = columns, units, recipe, allowed
        self.return_to_go = torch.empty(0)
        if "return_to_go" in recipe.needs:
            self.return_to_go = self._initial_returns()

    def _initial_returns(self) -> Tensor:
        columns = self.columns
        return returns_to_go(
            self.units.rewards(columns.reward), columns.terminated, columns.bounds, self.recipe.discount
        )

    @property
    def count(self) -> int:
        return len(self.columns.reward if self.allowed is None else self.allowed)

    def rows_at(self, positions: Tensor) -> Tensor:
        return positions if self.allowed is None else self.allowed[positions]

    def sample(self, size: int, generator: torch.Generator) -> Batch:
        """Uniformly, with replacement. The generator is a CPU one, so that the rows are the same on any device."""
        return self.batch(self.rows_at(torch.randint(self.count, (size,), generator=generator)), generator)

    def batch(self, rows: Tensor, generator: torch.Generator | None = None) -> Batch:
        """Images are shifted only if there is a generator."""
        columns, units, recipe = self.columns, self.units, self.recipe
        last = rows = rows.to(columns.reward.device, non_blocking=True)
        if recipe.n_step == 1:
            reward = units.rewards(columns.reward.index_select(0, rows))
            continues = (~columns.terminated.index_select(0, rows)).float()
        else:
            last = (rows + recipe.n_step - 1).minimum(columns.last_rows(rows))
            ahead = torch.arange(recipe.n_step, device=rows.device)
            steps = rows[:, None] + ahead
            rewards = units.rewards(columns.reward[steps.minimum(last[:, None])])
            reward = (rewards * (steps <= last[:, None]) * recipe.discount**ahead).sum(dim=1)
            continues = ~columns.terminated[last] * recipe.discount ** (last - rows)

        extras, frames = {}, units.observations.frames
        if "next_action" in recipe.needs:
            known = last < columns.last_rows(last)
            extras = {"next_action": self._actions(last + known), "has_next_action": self._sent(known.float())}
        if "return_to_go" in recipe.needs:
            extras["return_to_go"] = self._sent(self.return_to_go[rows])
        return Batch(
            observation=self._observations(columns.observation(rows, frames), generator),
            action=self._actions(rows),
            reward=self._sent(reward),
            next_observation=self._observations(columns.next_observation(last, frames), generator),
            continues=self._sent(continues),
            **extras,
        )

    def _sent(self, values: Tensor) -> Tensor:
        return values.to(self.units.actions.low.device, non_blocking=True)

    def _actions(self, rows: Tensor) -> Tensor:
        return self.units.actions.to_unit(self._sent(self.columns.action.index_select(0, rows)))

    def _observations(self, arrays: list[Tensor], generator: torch.Generator | None) -> Tensor:
        arrays, most = list(map(self._sent, arrays)), self.recipe.random_shift
        for index, field in self.units.observations.images.items() if generator and most else ():
            moves = torch.randint(-most, most + 1, (2, len(arrays[index]), 1), generator=generator)
            arrays[index] = shifted(arrays[index], field, self._sent(moves))
        return self.units.observations(arrays)


def shifted(images: Tensor, field: SpaceField, moves: Tensor) -> Tensor:
    """Each row's frames moved together by `moves` [2, B, 1], down and across, with the edges repeated."""
    channels_last, height, width = image_layout(field.shape)
    planes = images.reshape(len(images), -1, height, width, field.shape[-1] if channels_last else 1)
    for axis, side, move in ((2, height, moves[0]), (3, width, moves[1])):
        index = (torch.arange(side, device=images.device) + move).clamp(0, side - 1)
        shape = [len(images), 1, 1, 1, 1]
        shape[axis] = side
        planes = planes.gather(axis, index.view(shape).expand_as(planes))
    return planes.view(images.shape)


def returns_to_go(rewards: Tensor, terminated: Tensor, bounds: Tensor, discount: float) -> Tensor:
    """Each row's discounted return to the end of its chain.

    A chain that is cut off with the same reward throughout, as a failure is under sparse rewards, goes on for ever.
    """
    lengths = bounds.diff()
    last = (bounds[1:] - 1).repeat_interleave(lengths)
    remaining = last - torch.arange(len(rewards), device=rewards.device)
    returns = rewards.double()
    # Each pass doubles the number of rewards in every sum.
    for reach in (2**power for power in range(math.ceil(math.log2(int(lengths.max()))))):
        returns[:-reach] += discount**reach * returns[reach:] * (remaining[:-reach] >= reach)
    if discount < 1:
        changes = (rewards != rewards[last]).cumsum(dim=0)
        first = bounds[:-1].repeat_interleave(lengths)
        stuck = (changes[last] == changes[first]) & (rewards[first] == rewards[last]) & ~terminated[last]
        returns = torch.where(stuck, rewards / (1 - discount), returns)
    return returns.float()
