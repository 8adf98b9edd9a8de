"""Batches in training units, holding what an algorithm declared: transitions, windows, sequences and goals."""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from offline_rl._core.batch import BatchSpec, Goals, Rows
from offline_rl._core.random import Random
from offline_rl._replay.augmentation import shifted
from offline_rl._replay.columns import Columns
from offline_rl._replay.returns import extreme_rewards, returns_to_go, value_limits
from offline_rl._replay.units import Scalers, reward_scale_of
from offline_rl._schema.manifest import Manifest
from offline_rl._settings.schema import Settings

# Up to this many numbers, a column is scaled once instead of in every batch.
MOST_PREPARED_VALUES = 2**24
# Small batches are built several at a time, with up to this many observed numbers in all.
MOST_VALUES_AHEAD = 2**18


@dataclasses.dataclass(frozen=True)
class BatchOptions:
    """The settings that shape a batch. In a population, the first four may be tensors [members, 1]."""

    discount: Any
    reward_scale: Any = 1
    reward_shift: Any = 0
    n_step: Any = 1
    longest_n_step: int = 1
    random_shift: int = 0
    spec: BatchSpec = dataclasses.field(default_factory=BatchSpec)
    bounded_targets: bool = False

    @classmethod
    def of(cls, settings: Settings, dataset: Manifest, spec: BatchSpec, online: bool = False) -> "BatchOptions":
        shift, n_step = (
            getattr(settings, "reward_shift", 0),
            spec.chunk if spec.chunk > 1 else getattr(settings, "n_step", 1),
        )
        scale = reward_scale_of(settings, dataset)
        # New experience may earn what the log never did.
        bounded = getattr(settings, "bounded_targets", False) and not online
        return cls(settings.discount, scale, shift, n_step, n_step, settings.random_shift, spec, bounded)

    def scaled(self, rewards: Tensor) -> Tensor:
        return rewards.to(torch.get_default_dtype()) * self.reward_scale + self.reward_shift


class Transitions:
    """Samplers choose *positions* below `count`, which stand for the rows that may be trained on."""

    def __init__(
        self, columns: Columns, scalers: Scalers, options: BatchOptions, allowed: Tensor | None = None
    ) -> None:
        """`allowed` None is every row."""
        self.columns, self.scalers, self.options, self.allowed = columns, scalers, options, allowed
        self._prepared: dict[Any, Any] = {}

    def with_options(self, options: BatchOptions) -> "Transitions":
        """The same data, not copied, for a run with other settings."""
        other = copy.copy(self)
        other.options = options
        return other

    def on(self, device: torch.device) -> "Transitions":
        allowed = None if self.allowed is None else self.allowed.to(device)
        return Transitions(self.columns.on(device), self.scalers.on(device), self.options, allowed)

    @property
    def count(self) -> int:
        return len(self.columns.reward if self.allowed is None else self.allowed)

    def rows_at(self, positions: Tensor) -> Tensor:
        return positions if self.allowed is None else self.allowed[positions]

    def positions_of(self, rows: Tensor) -> Tensor:
        return rows if self.allowed is None else torch.searchsorted(self.allowed, rows.contiguous())

    def sample(self, size: int, random: Random) -> Rows:
        """Uniformly, with replacement."""
        return self.batch(self.rows_at(random.integers(self.count, size)), random)

    def batch(self, rows: Tensor, random: Random | None = None) -> Rows:
        """rows [B], or [members, B] in a population. Without `random`, images are not shifted."""
        spec, columns, size = self.options.spec, self.columns, rows.shape[-1]
        if spec.goals and not random:
            random = Random(torch.zeros(rows.shape[:-1], dtype=torch.int64, device=rows.device))
        moves = [self._moves(size, spec.length, random) for _ in range(2)]
        if spec.sequence:
            return self._sequences(rows, spec.sequence, moves[0])
        found: Rows = {}
        if spec.window:
            steps, last = rows[..., None] + torch.arange(spec.window, device=rows.device), columns.last_rows(rows)
            found["mask"], rows = (steps <= last[..., None]).flatten(-2), steps.minimum(last[..., None]).flatten(-2)
        found |= {"observation": self._observations(rows, False, moves[0]), "action": self._actions(rows)}
        if spec.chunk > 1:
            ahead, last = rows[..., None] + torch.arange(spec.chunk, device=rows.device), columns.last_rows(rows)
            found["action"] = self._actions(ahead.minimum(last[..., None])).flatten(rows.dim())
            found["chunk_mask"] = ahead <= last[..., None]
        if spec.notes:
            found["row"] = rows
        if "reward" in spec.fields:
            found["reward"] = self.options.scaled(columns.take(columns.reward, rows))[..., None]
        if {"next", "done", "next_action"} & set(spec.fields):
            found |= self._outcomes(rows, moves[1])
        for name in ("return_to_go", "episode_return_to_go"):
            if name in spec.fields:
                found[name] = columns.take(self._returns(name), rows)[..., None]
        if "step_count" in spec.fields:
            found["step_count"] = (rows - columns.first_rows(rows))[..., None]
        for name, goals in spec.goals.items():
            assert random
            chosen = self._goal_rows(rows, goals, random)
            found |= {name: self._observations(chosen, False, moves[0]), f"{name}_reached": (chosen == rows)[..., None]}
            if "done" in spec.fields:
                lies_ahead = (chosen >= rows) & (chosen <= columns.last_rows(rows))
                found[f"{name}_distance"] = torch.where(lies_ahead, chosen - rows, -1)[..., None]
        if spec.window:
            return {name: values.unflatten(rows.dim() - 1, (size, spec.window)) for name, values in found.items()}
        return found

    def _sequences(self, first: Tensor, length: int, moves: dict[int, Tensor]) -> Rows:
        """A step gives the observation that it led to. One that begins an episode gives its own observation before."""
        columns, slots = self.columns, torch.arange(length, device=first.device)
        steps = self.rows_at((self.positions_of(first)[..., None] + slots) % self.count)
        begins = ((steps == columns.first_rows(steps)) | (steps != steps.roll(1, dims=-1) + 1)) & (slots > 0)
        arrivals = slots + begins.cumsum(dim=-1)
        which = torch.searchsorted(arrivals, slots.expand_as(steps).contiguous())
        rows, arrives = steps.gather(-1, which).flatten(-2), (arrivals.gather(-1, which) == slots).flatten(-2)

        before, after = (self._observations(rows, following, moves) for following in (False, True))
        action = self._actions(rows)
        scalars = {
            "reward": self.options.scaled(columns.take(columns.reward, rows)) * arrives,
            "terminated": columns.take(columns.terminated, rows) & arrives,
            "is_first": ~arrives | (slots == 0).expand_as(steps).flatten(-2),
            "is_last": (rows == columns.last_rows(rows)) & arrives,
        }
        found = {
            "observation": torch.where(arrives[..., None], after, before),
            "action": action * (arrives[..., None] if action.is_floating_point() else arrives),
        }
        found |= {name: values[..., None] for name, values in scalars.items()}
        return {name: values.unflatten(rows.dim() - 1, steps.shape[-2:]) for name, values in found.items()}

    def _outcomes(self, rows: Tensor, moves: dict[int, Tensor]) -> Rows:
        """What follows from each row's action, over up to `n_step` steps."""
        columns, options, last = self.columns, self.options, rows
        reward, discount = options.scaled(columns.take(columns.reward, rows)), options.discount
        if options.longest_n_step > 1:
            last = (rows + (options.n_step - 1)).minimum(columns.last_rows(rows))
            ahead = torch.arange(options.longest_n_step, device=rows.device).view(-1, *[1] * rows.dim())
            rewards = options.scaled(columns.take(columns.reward, (rows + ahead).minimum(last)))
            reward = (rewards * (rows + ahead <= last) * discount**ahead).sum(dim=0)
            discount = discount ** (last - rows + 1)
        terminated = columns.take(columns.terminated, last)
        scalars = {"next.reward": reward, "next.terminated": terminated, "next.discount": ~terminated * discount}
        found = {"next.observation": self._observations(last, True, moves)}
        if options.bounded_targets:
            found["next.value_limits"] = self._value_limits().expand(*rows.shape, 2)
        if {"done", "next_action"} & set(options.spec.fields):
            done = last == columns.last_rows(last)
            if "done" in options.spec.fields:
                scalars |= {"next.done": done, "next.truncated": done & ~terminated}
                scalars["steps_to_next_obs"] = last - rows + 1
            if "next_action" in options.spec.fields:
                found["next.action"], scalars["next.has_action"] = self._actions(last + ~done), ~done
        return found | {name: values[..., None] for name, values in scalars.items()}

    def _value_limits(self) -> Tensor:
        """[1, 2], or [members, 1, 2] where a population's options differ."""
        if "extreme_rewards" not in self._prepared:
            self._prepared["extreme_rewards"] = extreme_rewards(self.columns.reward, self.columns.terminated)
        rewards, ends = self._prepared["extreme_rewards"]
        return value_limits(self.options.scaled(rewards), ends, self.options.discount)[..., None, :]

    def _goal_rows(self, rows: Tensor, goals: Goals, random: Random) -> Tensor:
        size, last = rows.shape[-1], self.columns.last_rows(rows)
        kind, distance = random.uniform(size), random.uniform(size)
        if goals.geometric:
            rate = (torch.zeros_like(distance) + self.options.discount).log().clamp(max=-1e-9)
            ahead = ((-distance).log1p() / rate).long()
        else:
            ahead = (distance * (last - rows)).long()
        future, anywhere = (rows + 1 + ahead).minimum(last), self.rows_at(random.integers(self.count, size))
        return torch.where(kind < goals.current, rows, torch.where(kind < 1 - goals.random, future, anywhere))

    def _returns(self, name: str) -> Tensor:
        """For every row. `episode_return_to_go` is the plain sum of the raw rewards."""
        columns, options = self.columns, self.options
        key = (name, options.discount, options.reward_scale, options.reward_shift) if name == "return_to_go" else name
        if key not in self._prepared:
            self._prepared[key] = self.returns_of(name, columns.reward, columns.terminated, columns.bounds)
        return self._prepared[key]

    def returns_of(self, name: str, rewards: Tensor, terminated: Tensor, bounds: Tensor) -> Tensor:
        if name == "return_to_go":
            return returns_to_go(self.options.scaled(rewards), terminated, bounds, self.options.discount)
        return returns_to_go(rewards, terminated, bounds, discount=1)

    def _actions(self, rows: Tensor) -> Tensor:
        def read(flat: Tensor) -> Tensor:
            return self.scalers.actions.to_unit([self.columns.take(column, flat) for column in self.columns.actions])

        return self._selected("action", read, rows, 1 if self.scalers.actions.discrete else self.scalers.actions.size)

    def _observations(self, rows: Tensor, following: bool, moves: dict[int, Tensor]) -> Tensor:
        scaler = self.scalers.observations

        def read(flat: Tensor) -> Tensor:
            arrays = (self.columns.next_observation if following else self.columns.observation)(flat, scaler.frames)
            for index, move in moves.items():
                arrays[index] = shifted(arrays[index], scaler.images[index], move)
            return scaler(arrays)

        return self._selected(following, read, rows, None if scaler.images else scaler.size * scaler.frames)

    def _selected(self, key: Any, read: Callable[[Tensor], Tensor], rows: Tensor, width: int | None) -> Tensor:
        """`read` of these rows, taken from a column that is prepared once if it is small and never changes."""
        if key not in self._prepared:
            total = len(self.columns.reward)
            if self.columns.capacity or not width or total * width > MOST_PREPARED_VALUES:
                return read(rows) if rows.dim() == 1 else read(rows.reshape(-1)).unflatten(0, rows.shape)
            self._prepared[key] = read(torch.arange(total, device=rows.device))
        return self.columns.take(self._prepared[key], rows)

    def _moves(self, size: int, window: int, random: Random | None) -> dict[int, Tensor]:
        """For each image, how far to shift each row, as [2, rows, 1]. A window's steps move together."""
        if not (random and (most := self.options.random_shift)):
            return {}
        draws = {index: random.integers(2 * most + 1, 2, size) - most for index in self.scalers.observations.images}
        return {i: one.movedim(-2, 0).reshape(2, -1, 1).repeat_interleave(window, dim=1) for i, one in draws.items()}
