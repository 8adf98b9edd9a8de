"""An ensemble of models of a dataset's dynamics, reward and ending.

A state is one row of D raw numbers, of which C are continuous and the others have a few levels. K counts members.
"""

import copy
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import one_hot, softplus

from offline_rl._core.console import progress
from offline_rl._ope.dataset import CosineAdam, EvaluationDataset, evenly, steps_for
from offline_rl.nets import MLP
from offline_rl.nets.actors import chosen
from offline_rl.nets.linear import EnsembleLinear

MEMBERS = 5
BATCH_SIZE = 256
BATCHES_AT_ONCE = 32
FEWEST_STEPS = 1500
MOST_STEPS = 8000
VALIDATIONS = 8
MOST_VALIDATION_ROWS = 4096
MOST_LEVELS = 12  # A number with no more values than this is a mode or a flag. A Gaussian could never make it switch.
MOST_OUTPUTS = 8192
LOWEST_LOG_STD = -5
STAYING_LOGIT = 10  # Scales a learned number, so that it can grow within a short fit.


def why_no_model(data: EvaluationDataset) -> str | None:
    if data.spaces.images:
        return "the model of the dynamics cannot predict images"
    fields = data.scalers.observations.fields
    levels = max([MOST_LEVELS, *(len(values) for field in fields for values in field.categories)])
    if sum(field.size for field in fields) * levels > MOST_OUTPUTS * MOST_LEVELS or levels > MOST_OUTPUTS:
        return "the observation is too large for a model of the dynamics"
    return None


class States:
    """Converts between the dataset's observations, states, and what the networks take and give."""

    def __init__(self, data: EvaluationDataset) -> None:
        self.data = data
        self.scaler = data.scalers.on(data.device).observations
        self.fields = self.scaler.fields
        rows = data.rows[evenly(len(data.rows), 500_000)]
        before = self.at(rows)[:, -1]
        after = self.after(rows)
        seen = torch.cat([before, after])

        values = [column.unique() for column in seen.T]
        is_category = torch.tensor([bool(field.categories) for field in self.fields for _ in range(field.size)])
        has_few = torch.tensor([len(column) for column in values]) <= min(MOST_LEVELS, max(len(rows) // 10, 2))
        has_levels = (is_category | has_few).to(data.device)
        self.leveled = has_levels.nonzero()[:, 0]
        self.continuous = (~has_levels).nonzero()[:, 0]
        # Each such number's levels, in rising order and padded with infinity.
        most_levels = max((len(values[index]) for index in self.leveled), default=1)
        self.levels = seen.new_full((len(self.leveled), most_levels), math.inf)
        for levels, index in zip(self.levels, self.leveled, strict=True):
            levels[: len(values[index])] = values[index]

        self.low, self.high = seen[:, self.continuous].aminmax(dim=0)
        change = (after - before)[:, self.continuous]
        self.change_mean = change.mean(dim=0)
        spread = (change - self.change_mean).square().mean(dim=0).sqrt()
        self.change_std = spread + 1e-6 * (self.high - self.low) + 1e-30

    def at(self, rows: Tensor) -> Tensor:
        """[B, frames, D], the oldest frame first."""
        frames = self.scaler.frames
        return self._joined(self.data.columns.observation(rows, frames)).view(len(rows), frames, -1)

    def after(self, rows: Tensor) -> Tensor:
        """[B, D]."""
        return self._joined(self.data.columns.next_observation(rows, 1))

    def _joined(self, arrays: Sequence[Tensor]) -> Tensor:
        parts = [array.reshape(-1, field.size) for array, field in zip(arrays, self.fields, strict=True)]
        return torch.cat([part.to(torch.get_default_dtype()) for part in parts], dim=1).to(self.data.device)

    def arrays(self, states: Tensor) -> list[Tensor]:
        """[..., D] -> [..., *shape] for each field, as a policy takes them."""
        arrays = []
        for part, field in zip(states.split([field.size for field in self.fields], dim=-1), self.fields, strict=True):
            array = part.reshape(*states.shape[:-1], *field.shape)
            arrays.append(array if field.dtype == "float32" else array.round().to(getattr(torch, field.dtype)))
        return arrays

    def normalised(self, states: Tensor) -> Tensor:
        """[B, D] or [B, frames, D] -> [B, S], as networks take them."""
        return self.scaler.normalise(self.scaler.flatten(self.arrays(states))).view(len(states), -1)

    def change(self, before: Tensor, after: Tensor) -> Tensor:
        """The standardised change of the continuous numbers."""
        return ((after - before)[:, self.continuous] - self.change_mean) / self.change_std

    def level_of(self, states: Tensor) -> Tensor:
        """[B, D] -> [B, leveled]."""
        return (states[:, self.leveled, None] - self.levels).abs().argmin(dim=-1)

    def advance(self, before: Tensor, change: Tensor, level: Tensor) -> tuple[Tensor, Tensor]:
        """The next states, held within the logged range; and how far outside it each would lie, as a share of it."""
        numbers = before[:, self.continuous] + self.change_mean + change * self.change_std
        held = numbers.clamp(self.low, self.high)
        after = torch.empty_like(before)
        after[:, self.continuous] = held
        after[:, self.leveled] = self.levels.T.gather(0, level)
        excess = (numbers - held).abs() / (self.high - self.low)
        return after, torch.cat([excess, excess.new_zeros(len(excess), 1)], dim=1).amax(dim=1)


class Prediction(NamedTuple):
    change: Tensor  # [K, B, C], standardised
    log_std: Tensor  # [K, B, C]
    level_logits: Tensor  # [K, B, leveled, most levels]

    def disagreement(self) -> Tensor:
        """How far the members lie apart, in standard deviations of a step's change. [B]."""
        outputs = torch.cat([self.change, self.level_logits.softmax(dim=-1).flatten(2)], dim=-1)
        numbers = self.change.shape[-1] + self.level_logits.shape[2]
        return ((outputs - outputs.mean(dim=0)).square().sum(dim=(0, 2)) / (numbers * (len(outputs) - 1))).sqrt()

    def of_members(self, members: Tensor) -> "Prediction":
        """For each row, the prediction of the member that `members` [B] names."""
        rows = torch.arange(len(members), device=members.device)
        return Prediction(*(values[members, rows] for values in self))


class Examples(NamedTuple):
    """Logged steps, in the networks' units."""

    inputs: Tensor
    level: Tensor
    change: Tensor
    next_level: Tensor
    outcome_inputs: Tensor
    reward: Tensor
    terminated: Tensor


class Dynamics(nn.Module):
    def __init__(self, data: EvaluationDataset) -> None:
        super().__init__()
        self.data = data
        self.states = States(data)
        self.continuous = len(self.states.continuous)
        levels = self.states.levels

        # Each has an entry for the steps that go on, and one for those that end: a last reward may dwarf the others.
        rewards = data.columns.reward[data.rows].double()
        ends = data.columns.terminated[data.rows]
        groups = [rewards[group] if group.any() else rewards for group in (~ends, ends)]
        self.reward_mean = torch.stack([group.mean() for group in groups]).to(levels)
        self.reward_std = torch.stack([group.std(correction=0) for group in groups]).to(levels)
        self.reward_low = torch.stack([group.min() for group in groups]).to(levels)
        self.reward_high = torch.stack([group.max() for group in groups]).to(levels)
        self.can_end = bool(ends.any())
        self._usual_end_logit = float(ends.double().mean().logit(eps=1e-6))

        inputs = data.spaces.vector_size + data.spaces.action_size
        outputs = 2 * self.continuous + levels.numel()
        width = 128 if len(data.rows) > 20_000 else 48
        self.body = MLP(inputs, outputs, width, 3, members=MEMBERS, activation="silu", last_gain=0.1)
        # Many plants are nearly linear, and a line extrapolates them better than the hidden layers do.
        self.line = EnsembleLinear(MEMBERS, inputs, outputs, normalise=False)
        self.staying = nn.Parameter(torch.zeros(MEMBERS, 1, len(levels), 1))
        # An ending is far easier to tell from the next state than to foresee.
        inputs += self.states.scaler.size + self.continuous
        self.ending = MLP(inputs, 3, min(width, 64), 2, members=MEMBERS, activation="silu", last_gain=0.1)

    def inputs(self, observation: Tensor, action: Tensor) -> Tensor:
        if self.data.spaces.discrete:
            action = one_hot(action, self.data.spaces.action_size).to(observation.dtype)
        return torch.cat([observation, action], dim=-1)

    def outcome_inputs(self, inputs: Tensor, before: Tensor, after: Tensor) -> Tensor:
        return torch.cat([inputs, self.states.normalised(after), self.states.change(before, after)], dim=-1)

    def predict(self, inputs: Tensor, level: Tensor) -> Prediction:
        levels = self.states.levels
        outputs = self.body(inputs) + self.line(inputs)
        change, spread, logits = outputs.split([self.continuous, self.continuous, levels.numel()], dim=-1)
        logits = logits.reshape(*logits.shape[:2], *levels.shape)
        logits = logits + STAYING_LOGIT * self.staying * one_hot(level, levels.shape[1])
        log_std = LOWEST_LOG_STD + (2 - LOWEST_LOG_STD) * spread.sigmoid()
        return Prediction(change, log_std, logits.masked_fill(levels.isinf(), -1e9))

    def outcome(self, inputs: Tensor, members: Tensor) -> tuple[Tensor, Tensor]:
        """By each row's member: the chance of ending [B], and the rewards [B, 2] for going on and for ending."""
        outputs = self.ending(inputs)[members, torch.arange(len(members), device=members.device)]
        rewards = (self.reward_mean + self.reward_std * outputs[:, 1:]).clamp(self.reward_low, self.reward_high)
        return self._end_logit(outputs).sigmoid() * self.can_end, rewards

    def _end_logit(self, outputs: Tensor) -> Tensor:
        return 4 * outputs[..., 0] + self._usual_end_logit  # An ending is often a sharp rule, which needs large logits.

    def examples(self, rows: Tensor) -> Examples:
        batch = self.data.batch(rows)
        before = self.states.at(rows)[:, -1]
        after = self.states.after(rows)
        inputs = self.inputs(batch["observation"], batch["action"])
        return Examples(
            inputs,
            self.states.level_of(before),
            self.states.change(before, after),
            self.states.level_of(after),
            self.outcome_inputs(inputs, before, after),
            batch["next.reward"][:, 0],
            batch["next.terminated"][:, 0],
        )

    def losses(self, examples: Examples) -> tuple[Tensor, Tensor]:
        """For each member and row: what to minimise, and a plain error by which to compare fits. Each [K, B]."""
        predicted = self.predict(examples.inputs, examples.level)
        outcome = self.ending(examples.outcome_inputs)
        squares = (predicted.change - examples.change).square()
        std = predicted.log_std.exp()
        # Weighted by the spread, the likelihood does not give up on steps that are hard (Seitzer et al. 2022).
        likelihood = (std.detach() * (squares / (2 * std.square()) + predicted.log_std)).sum(dim=-1)
        group = examples.terminated.long()
        reward = (examples.reward - self.reward_mean[group]) / self.reward_std[group].clamp(min=1e-30)
        reward_loss = (torch.where(examples.terminated, outcome[..., 2], outcome[..., 1]) - reward).square()
        level_loss = -chosen(predicted.level_logits.log_softmax(dim=-1), examples.next_level).sum(dim=-1)
        end_loss = softplus(torch.where(examples.terminated, -1, 1) * self._end_logit(outcome))
        others = reward_loss + level_loss + end_loss
        return likelihood + others, squares.sum(dim=-1) + others


def fit_dynamics(data: EvaluationDataset, seed: int) -> Dynamics:
    """The model as it was when it did best on the validation rows."""
    generator = torch.Generator().manual_seed(seed)
    torch.default_generator.manual_seed(seed)
    model = Dynamics(data).to(data.device)
    rows, held_out = data.split
    validation = model.examples(held_out[evenly(len(held_out), MOST_VALIDATION_ROWS)])
    steps = steps_for(len(rows), FEWEST_STEPS, MOST_STEPS)
    block_weights = data.block_weights(MEMBERS, generator)
    optimiser = CosineAdam(model, rate=4e-3, steps=steps)
    least_error = math.inf
    best = copy.deepcopy(model.state_dict())
    with progress("fitting the model", steps, "updates") as report:
        for step in range(steps):
            start = step % BATCHES_AT_ONCE * BATCH_SIZE
            if start == 0:
                drawn = rows[torch.randint(len(rows), (BATCHES_AT_ONCE * BATCH_SIZE,), generator=generator)]
                examples = model.examples(drawn)
                weights = block_weights[:, data.block[drawn]]
            part = slice(start, start + BATCH_SIZE)
            losses, _ = model.losses(Examples(*(column[part] for column in examples)))
            optimiser.descend((weights[:, part] * losses).mean(), step)
            if (steps - 1 - step) % (steps // VALIDATIONS) == 0:
                with torch.no_grad():
                    error = float(model.losses(validation)[1].mean())
                if error < 1.02 * least_error:  # Later weights are the less noisy, so they win a near tie.
                    least_error = min(error, least_error)
                    best = copy.deepcopy(model.state_dict())
            report(step + 1)
    model.load_state_dict(best)
    return model.requires_grad_(False)
