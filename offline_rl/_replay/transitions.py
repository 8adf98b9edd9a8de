"""Batches in training units, holding what an algorithm declared: transitions, windows, sequences and goals."""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from offline_rl._core.batch import BatchSpec, Goals, Rows
from offline_rl._core.random import Random
from offline_rl._policy.scalers import Scalers, image_layout
from offline_rl._replay.columns import Columns
from offline_rl._replay.returns import extreme_rewards, return_scores, returns_to_go, value_limits
from offline_rl._schema.manifest import Manifest, Spread
from offline_rl._schema.spaces import SpaceField
from offline_rl._settings.limits import MeasureLimit, measure_limits_of
from offline_rl._settings.schema import CriticSettings, Settings

# Up to this many numbers, a column is scaled once instead of in every batch.
MOST_PREPARED_VALUES = 2**24
# Small batches are built several at a time, with up to this many observed numbers in all.
MOST_VALUES_AHEAD = 2**18
LIMIT_MARGIN = 0.2
RETURN_FIELDS: tuple[str, ...] = ("return_to_go", "episode_return_to_go")
Moves = dict[int, Tensor]
"""For each image field, how far to shift each row down and across, as [2, rows, 1]."""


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
    measure_limits: tuple[MeasureLimit, ...] = ()

    @classmethod
    def of(cls, settings: Settings, dataset: Manifest, spec: BatchSpec, online: bool = False) -> "BatchOptions":
        limits = measure_limits_of(settings, dataset)
        spec = with_fields_for(settings, spec)
        settings = settings.group(CriticSettings)
        scale = _automatic_scale(dataset.returns) if settings.reward_scale == "auto" else float(settings.reward_scale)
        shift = settings.reward_shift - scale * settings.reward_zero
        n_step = spec.chunk if spec.chunk > 1 else settings.n_step
        bounded = settings.bounded_targets and not online  # New experience may earn what the log never did.
        return cls(settings.discount, scale, shift, n_step, n_step, settings.random_shift, spec, bounded, limits)

    def scaled(self, rewards: Tensor) -> Tensor:
        """Rewards that are stored in float64 are rounded only once they have been shifted."""
        precise = rewards.to(torch.promote_types(rewards.dtype, torch.get_default_dtype()))
        return (precise * self.reward_scale + self.reward_shift).to(torch.get_default_dtype())


def with_fields_for(settings: Settings, spec: BatchSpec) -> BatchSpec:
    """With what the trust region and the limits on measures read, even if a subclass has `needs` of its own."""
    values = dict(settings)
    wanted: dict[Any, Any] = {
        "return_score": values.get("trust_region"),
        "one_step": values.get("measure_limit") or (values.get("trust_region") and values.get("edge_caution")),
    }
    added = [name for name, is_wanted in wanted.items() if is_wanted and name not in spec.fields]
    return dataclasses.replace(spec, fields=(*spec.fields, *added)) if added else spec


def standard_excess(values: Tensor, limit: MeasureLimit) -> Tensor:
    """How far each value lies past what training aims for, over the root mean square of that. 0 where it is unknown.

    Training lands on either side of its aim, so that lies inside the limit, by up to a third of the way to the best.
    """
    excess = ((values - limit.bound) * (1 if limit.is_upper else -1)).nan_to_num()
    size = excess.square().mean().sqrt().clamp(min=1e-300)
    margin = (-excess.min() / size / 3).clamp(0, LIMIT_MARGIN)
    return excess / size + margin


def _automatic_scale(returns: Spread) -> float:
    """1000 over the range of returns. On expert data that range all but vanishes, so their size stands in for it."""
    span = returns.max - returns.min
    size = max(abs(returns.max), abs(returns.min))
    if not size:
        return 1.0
    return 1000 / (span if span >= size / 10 else size)


class Transitions:
    """Samplers choose *positions* below `count`, which stand for the rows that may be trained on."""

    def __init__(
        self,
        columns: Columns,
        scalers: Scalers,
        options: BatchOptions,
        allowed: Tensor | None = None,
        running_weight: Tensor | None = None,
    ) -> None:
        """`allowed` None is every row. `running_weight` sums the positions' weights, if they have any."""
        self.columns = columns
        self.scalers = scalers
        self.options = options
        self.allowed = allowed
        self.running_weight = running_weight
        self._prepared: dict[Any, Any] = {}

    def with_options(self, options: BatchOptions) -> "Transitions":
        """The same data, not copied, for a run with other settings."""
        other = copy.copy(self)
        other.options = options
        return other

    def on(self, device: torch.device) -> "Transitions":
        choice = (None if tensor is None else tensor.to(device) for tensor in (self.allowed, self.running_weight))
        return Transitions(self.columns.on(device), self.scalers.on(device), self.options, *choice)

    @property
    def count(self) -> int:
        return len(self.columns.reward if self.allowed is None else self.allowed)

    def rows_at(self, positions: Tensor) -> Tensor:
        return positions if self.allowed is None else self.allowed[positions]

    def positions_of(self, rows: Tensor) -> Tensor:
        return rows if self.allowed is None else torch.searchsorted(self.allowed, rows.contiguous())

    def sample(self, size: int, random: Random) -> Rows:
        """With replacement, and uniformly unless the rows have weights."""
        if self.running_weight is None:
            positions = random.integers(self.count, size)
        else:
            positions = torch.searchsorted(self.running_weight, random.precise_uniform(size) * self.running_weight[-1])
        return self.batch(self.rows_at(positions), random)

    def batch(self, rows: Tensor, random: Random | None = None) -> Rows:
        """rows [B], or [members, B] in a population. Without `random`, images are not shifted."""
        spec = self.options.spec
        if spec.goals and not random:
            random = Random(torch.zeros(rows.shape[:-1], dtype=torch.int64, device=rows.device))
        moves = self._moves(rows.shape[-1], random)
        next_moves = self._moves(rows.shape[-1], random)
        if spec.sequence:
            return self._sequences(rows, spec.sequence, moves)
        if not spec.window:
            return self._steps(rows, moves, next_moves, random)
        steps, mask = self._ahead(rows, spec.window)
        batch = {"mask": mask.flatten(-2)} | self._steps(steps.flatten(-2), moves, next_moves, random)
        return {name: values.unflatten(rows.dim() - 1, steps.shape[-2:]) for name, values in batch.items()}

    def _ahead(self, rows: Tensor, length: int) -> tuple[Tensor, Tensor]:
        """Each row and those after it, with its chain's last one repeated; and which of them are no repeats."""
        steps = rows[..., None] + torch.arange(length, device=rows.device)
        last = self.columns.last_rows(rows)[..., None]
        return steps.minimum(last), steps <= last

    def _steps(self, rows: Tensor, moves: Moves, next_moves: Moves, random: Random | None) -> Rows:
        spec = self.options.spec
        batch = {"observation": self._observations(rows, moves)}
        if spec.chunk > 1:
            steps, batch["chunk_mask"] = self._ahead(rows, spec.chunk)
            batch["action"] = self._actions(steps).flatten(rows.dim())
        else:
            batch["action"] = self._actions(rows)
        if spec.notes:
            batch["row"] = rows
        if "reward" in spec.fields:
            batch["reward"] = self._rewards(rows)[..., None]
        if {"next", "done", "next_action"} & set(spec.fields):
            batch |= self._outcomes(rows, next_moves)
        for name in RETURN_FIELDS:
            if name in spec.fields:
                batch[name] = self.columns.take(self._returns(name), rows)[..., None]
        if "return_score" in spec.fields:
            batch["return_score"] = self._return_scores(rows)[..., None]
        if self.options.measure_limits:
            batch["excess"] = self._excess(rows)
        if "one_step" in spec.fields:
            batch["after_one_step"] = self._observations(rows, next_moves, following=True)
            batch["goes_on"] = ~self.columns.take(self.columns.terminated, rows)[..., None]
        if "step_count" in spec.fields:
            batch["step_count"] = (rows - self.columns.first_rows(rows))[..., None]
        for name, goals in spec.goals.items():
            assert random
            chosen = self._goal_rows(rows, goals, random)
            batch[name] = self._observations(chosen, moves)
            batch[f"{name}_reached"] = (chosen == rows)[..., None]
            if "done" in spec.fields:
                lies_ahead = (chosen >= rows) & (chosen <= self.columns.last_rows(rows))
                batch[f"{name}_distance"] = torch.where(lies_ahead, chosen - rows, -1)[..., None]
        return batch

    def _sequences(self, first: Tensor, length: int, moves: Moves) -> Rows:
        """A step gives the observation that it led to. One that begins an episode gives its own observation before."""
        columns = self.columns
        slots = torch.arange(length, device=first.device)
        steps = self.rows_at((self.positions_of(first)[..., None] + slots) % self.count)
        begins = ((steps == columns.first_rows(steps)) | (steps != steps.roll(1, dims=-1) + 1)) & (slots > 0)
        arrival_slots = slots + begins.cumsum(dim=-1)
        step_of_slot = torch.searchsorted(arrival_slots, slots.expand_as(steps).contiguous())
        rows = steps.gather(-1, step_of_slot).flatten(-2)
        arrives = (arrival_slots.gather(-1, step_of_slot) == slots).flatten(-2)

        after = self._observations(rows, moves, following=True)
        action = self._actions(rows)
        batch = {
            "observation": torch.where(arrives[..., None], after, self._observations(rows, moves)),
            "action": action * (arrives[..., None] if action.is_floating_point() else arrives),
        }
        scalars = {
            "reward": self._rewards(rows) * arrives,
            "terminated": columns.take(columns.terminated, rows) & arrives,
            "is_first": ~arrives | (slots == 0).expand_as(steps).flatten(-2),
            "is_last": (rows == columns.last_rows(rows)) & arrives,
        }
        batch |= {name: values[..., None] for name, values in scalars.items()}
        return {name: values.unflatten(rows.dim() - 1, steps.shape[-2:]) for name, values in batch.items()}

    def _outcomes(self, rows: Tensor, moves: Moves) -> Rows:
        """What follows from each row's action, over up to `n_step` steps."""
        options = self.options
        if options.longest_n_step > 1:
            last = (rows + (options.n_step - 1)).minimum(self.columns.last_rows(rows))
            ahead = torch.arange(options.longest_n_step, device=rows.device).view(-1, *[1] * rows.dim())
            rewards = self._rewards((rows + ahead).minimum(last))
            reward = (rewards * (rows + ahead <= last) * options.discount**ahead).sum(dim=0)
            discount = options.discount ** (last - rows + 1)
        else:
            last = rows
            reward = self._rewards(rows)
            discount = options.discount
        terminated = self.columns.take(self.columns.terminated, last)
        scalars = {"next.reward": reward, "next.terminated": terminated, "next.discount": ~terminated * discount}
        batch = {"next.observation": self._observations(last, moves, following=True)}
        if options.bounded_targets:
            batch["next.value_limits"] = self._value_limits().expand(*rows.shape, 2)
        if "done" in options.spec.fields:
            done = last == self.columns.last_rows(last)
            scalars |= {"next.done": done, "next.truncated": done & ~terminated, "steps_to_next_obs": last - rows + 1}
        if "next_action" in options.spec.fields:
            scalars["next.has_action"] = last != self.columns.last_rows(last)
            batch["next.action"] = self._actions(last + scalars["next.has_action"])
        return batch | {name: values[..., None] for name, values in scalars.items()}

    def _value_limits(self) -> Tensor:
        """[1, 2], or [members, 1, 2] where a population's options differ."""
        if "extreme_rewards" not in self._prepared:
            self._prepared["extreme_rewards"] = extreme_rewards(self.columns.reward, self.columns.terminated)
        rewards, ends = self._prepared["extreme_rewards"]
        return value_limits(self.options.scaled(rewards), ends, self.options.discount)[..., None, :]

    def _goal_rows(self, rows: Tensor, goals: Goals, random: Random) -> Tensor:
        last = self.columns.last_rows(rows)
        kind = random.uniform(rows.shape[-1])
        distance = random.uniform(rows.shape[-1])
        if goals.geometric:
            rate = (torch.zeros_like(distance) + self.options.discount).log().clamp(max=-1e-9)
            ahead = ((-distance).log1p() / rate).long()
        else:
            ahead = (distance * (last - rows)).long()
        future = (rows + 1 + ahead).minimum(last)
        anywhere = self.rows_at(random.integers(self.count, rows.shape[-1]))
        return torch.where(kind < goals.current, rows, torch.where(kind < 1 - goals.random, future, anywhere))

    def _returns(self, name: str) -> Tensor:
        """For every row. `episode_return_to_go` is the plain sum of the raw rewards."""
        options = self.options
        key = (name, options.discount, options.reward_scale, options.reward_shift) if name == "return_to_go" else name
        if key not in self._prepared:
            self._prepared[key] = self.returns_of(
                name, self.columns.reward, self.columns.terminated, self.columns.bounds
            )
        return self._prepared[key]

    def returns_of(self, name: str, rewards: Tensor, terminated: Tensor, bounds: Tensor) -> Tensor:
        if name == "return_to_go":
            return returns_to_go(self.options.scaled(rewards), terminated, bounds, self.options.discount)
        return returns_to_go(rewards, terminated, bounds, discount=1)

    def _return_scores(self, rows: Tensor) -> Tensor:
        """New experience counts as average."""
        columns = self.columns
        if columns.capacity:
            return torch.zeros(rows.shape, device=rows.device)
        if "return_score" not in self._prepared:
            on_host = (column.cpu() for column in (columns.reward, columns.terminated, columns.bounds))
            self._prepared["return_score"] = return_scores(*on_host).to(rows.device)
        return columns.take(self._prepared["return_score"], rows)

    def _excess(self, rows: Tensor) -> Tensor:
        """[..., limits]."""
        limits = self.options.measure_limits
        if limits not in self._prepared:
            columns = [standard_excess(self.columns.measures[limit.name], limit) for limit in limits]
            self._prepared[limits] = torch.stack(columns, dim=1).to(torch.get_default_dtype())
        return self.columns.take(self._prepared[limits], rows)

    def _history(self, rows: Tensor, following: bool) -> Tensor:
        """The steps before each row's observation, or before its next one. [B] -> [B, steps, F]."""
        past = self.scalers.past
        assert past
        earlier = rows[:, None] + following - torch.arange(1, past.steps + 1, device=rows.device)
        first = self.columns.first_rows(rows)[:, None]
        exists = (earlier >= first).flatten()
        earlier = earlier.maximum(first).flatten()
        scaler = self.scalers.observations
        action = self.scalers.actions.features([self.columns.take(column, earlier) for column in self.columns.actions])
        numbers = scaler.normalise(scaler.flatten(self.columns.observation(earlier, 1))) if scaler.size else action
        return past.remembered(numbers, exists, action, exists).unflatten(0, (-1, past.steps))

    def _rewards(self, rows: Tensor) -> Tensor:
        return self.options.scaled(self.columns.take(self.columns.reward, rows))

    def _actions(self, rows: Tensor) -> Tensor:
        def read(flat: Tensor) -> Tensor:
            return self.scalers.actions.to_unit([self.columns.take(column, flat) for column in self.columns.actions])

        return self._selected("action", read, rows, 1 if self.scalers.actions.discrete else self.scalers.actions.size)

    def _observations(self, rows: Tensor, moves: Moves, following: bool = False) -> Tensor:
        scaler = self.scalers.observations
        past = self.scalers.past

        def read(flat: Tensor) -> Tensor:
            arrays = (self.columns.next_observation if following else self.columns.observation)(flat, scaler.frames)
            for index, move in moves.items():
                arrays[index] = shifted(arrays[index], scaler.images[index], move)
            return past(scaler(arrays), self._history(flat, following)) if past else scaler(arrays)

        width = past.steps * past.width if past else scaler.size * scaler.frames
        return self._selected(following, read, rows, None if scaler.images else width)

    def _selected(self, key: Any, read: Callable[[Tensor], Tensor], rows: Tensor, width: int | None) -> Tensor:
        """`read` of these rows, taken from a column that is prepared once if it is small and never changes."""
        if key not in self._prepared:
            total = len(self.columns.reward)
            if self.columns.capacity or not width or total * width > MOST_PREPARED_VALUES:
                return read(rows) if rows.dim() == 1 else read(rows.reshape(-1)).unflatten(0, rows.shape)
            self._prepared[key] = read(torch.arange(total, device=rows.device))
        return self.columns.take(self._prepared[key], rows)

    def _moves(self, size: int, random: Random | None) -> Moves:
        """The steps of a window or a sequence move together."""
        most = self.options.random_shift
        moves = {}
        if random and most:
            for index in self.scalers.observations.images:
                move = (random.integers(2 * most + 1, 2, size) - most).movedim(-2, 0).reshape(2, -1, 1)
                moves[index] = move.repeat_interleave(self.options.spec.length, dim=1)
        return moves


def shifted(images: Tensor, field: SpaceField, moves: Tensor) -> Tensor:
    """Each row's frames moved together by `moves` [2, B, 1], down and across, with the edges repeated.

    From Kostrikov, Yarats and Fergus 2021.
    """
    channels_last, height, width = image_layout(field.shape)
    planes = images.reshape(len(images), -1, height, width, field.shape[-1] if channels_last else 1)
    for axis, side, move in ((2, height, moves[0]), (3, width, moves[1])):
        index = (torch.arange(side, device=images.device) + move).clamp(0, side - 1)
        shape = [len(images), 1, 1, 1, 1]
        shape[axis] = side
        planes = planes.gather(axis, index.view(shape).expand_as(planes))
    return planes.view(images.shape)
