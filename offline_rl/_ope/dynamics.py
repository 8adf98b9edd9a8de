"""An ensemble of models of a dataset's dynamics, reward and ending. K counts its members.

A step's numbers are the change of the continuous part of the state, and then the reward. A least-squares line predicts
them first, and the networks learn what it leaves, so a plant that is nearly linear is modelled almost exactly.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import one_hot, softplus

from offline_rl._ope.dataset import EvaluationDataset, evenly
from offline_rl._ope.fitting import fit
from offline_rl._ope.states import Past, Range, States, logged_history
from offline_rl.nets import MLP
from offline_rl.nets.actors import chosen
from offline_rl.nets.dynamics import DynamicsEnsemble, Prediction

MEMBERS = 5
LAYERS = 4
BATCH = 512
BATCHES_AT_ONCE = 16
FEWEST_STEPS = 300
MOST_STEPS = 3000
MOST_VALUES = 2**21  # Of the inputs that the line is fitted to. Validation takes a tenth as many.
RIDGE = 1e-7
END_LOGIT_GAIN = 4  # An ending is often a sharp rule, which needs large logits.


class Examples(NamedTuple):
    """Logged steps."""

    inputs: Tensor
    level: Tensor
    next_level: Tensor
    numbers: Tensor
    """What the line leaves, standardised."""
    moved: Tensor
    """Whether the next state is known."""
    ending_inputs: Tensor
    terminated: Tensor
    last_reward: Tensor
    """Standardised. It counts only where the step terminated."""


class Networks(nn.Module):
    def __init__(self, step: DynamicsEnsemble, ending: MLP) -> None:
        super().__init__()
        self.step = step
        self.ending = ending


class Dynamics(nn.Module):
    def __init__(self, states: States, past: Past) -> None:
        super().__init__()
        data = states.data
        self.data = data
        self.states = states
        self.past = past

        ends = data.columns.terminated[data.rows]
        self.can_end = bool(ends.any())
        self._usual_end_logit = float(ends.double().mean().logit(eps=1e-6))
        last_rows = evenly(data.rows[ends], 10_000) if self.can_end else data.rows[:1]
        # A log that has no observation after a termination stores the one before in its place.
        self.sees_last_state = (states.at(last_rows) == states.after(last_rows)).all(dim=1).float().mean() < 0.9
        self._final_rows = (data.starts + data.lengths - 1)[data.terminated & (data.lengths == data.horizon)]

        # A last reward may dwarf the others, so it is predicted apart from them.
        rewards = data.columns.reward[data.rows]
        self.reward_range = Range.of(rewards[~ends if not ends.all() else ends, None].float())
        last_rewards = rewards[ends if self.can_end else ~ends].float()
        self._last_reward_std, self._last_reward_mean = torch.std_mean(last_rewards, correction=0)
        self._last_reward_range = last_rewards.aminmax()

        self._fit_line(data.split[0])
        examples = self.examples(data.rows[:1])
        width = 96 if len(data.rows) > 100_000 else 48
        sizes = examples.inputs.shape[1], examples.numbers.shape[1], states.levels.numel()
        step = DynamicsEnsemble(*sizes, width, LAYERS, MEMBERS)
        inputs = examples.ending_inputs.shape[1]
        ending = MLP(inputs, 2, 32, 2, members=MEMBERS, activation="silu", last_gain=0.1)
        self.networks = Networks(step, ending)

    @property
    def rows_at_once(self) -> int:
        spaces = self.data.spaces
        return max(MOST_VALUES // (spaces.vector_size + spaces.action_size), 10_000)

    def _fit_line(self, rows: Tensor) -> None:
        goes_on = ~self.data.columns.terminated[rows]
        rows = evenly(rows[goes_on] if goes_on.any() else rows, self.rows_at_once)
        level = self.states.level_of(self.states.at(rows))
        next_level = self.states.level_of(self.states.after(rows))
        inputs = self._line_inputs(self.logged_inputs(rows), next_level).double()
        numbers = self._logged_numbers(rows).double()
        self._number_mean = numbers.mean(dim=0).float()
        self._line = least_squares(inputs, numbers - self._number_mean).float()
        left = numbers - self._number_mean - inputs @ self._line.double()
        self.number_std = (left.square().mean(dim=0).sqrt() + 1e-4 * numbers.std(dim=0, correction=0) + 1e-30).float()

        # How often each level follows each other one. The networks then learn only what else that depends on.
        columns, most = self.states.levels.shape
        pairs = (torch.arange(columns) * most + level) * most + next_level
        counts = pairs.flatten().bincount(minlength=columns * most * most).view(columns, most, most)
        self._usual_logits = (counts + 0.01 / most).log().masked_fill(self.states.levels[:, None].isinf(), -1e9)

    def _line_inputs(self, inputs: Tensor, next_level: Tensor) -> Tensor:
        """The next levels are among them, so that a number can jump when a mode switches."""
        levels = one_hot(next_level, self.states.levels.shape[1]).flatten(-2)
        return torch.cat([inputs, levels, torch.ones_like(inputs[..., :1])], dim=-1)

    def line(self, inputs: Tensor, next_level: Tensor) -> Tensor:
        return self._number_mean + self._line_inputs(inputs, next_level) @ self._line

    def logged_inputs(self, rows: Tensor) -> Tensor:
        history = logged_history(self.states, rows, self.past.longest)
        return self.inputs(self.states.logged_features(rows), history)

    def inputs(self, features: Tensor, history: Tensor) -> Tensor:
        return torch.cat([features, self.past.inputs(history)], dim=-1) if len(self.past.lags) else features

    def _logged_numbers(self, rows: Tensor) -> Tensor:
        change = (self.states.after(rows) - self.states.at(rows))[:, self.states.continuous]
        return torch.cat([change, self.data.columns.reward[rows, None].float()], dim=1)

    def ending_inputs(self, inputs: Tensor, after: Tensor, is_final: Tensor) -> Tensor:
        """An ending is far easier to tell from the next state than to foresee. `is_final` marks the horizon."""
        following = [self.states.normalised(after)] if self.sees_last_state else []
        return torch.cat([inputs, *following, is_final[..., None].float()], dim=-1)

    def predict(self, inputs: Tensor, level: Tensor, networks: Networks | None = None) -> Prediction:
        """Its logits are [K, B, leveled, most levels]."""
        predicted = (networks or self.networks).step(inputs)
        usual = self._usual_logits[torch.arange(level.shape[-1]), level]
        logits = predicted.logits.reshape(*predicted.logits.shape[:2], *self.states.levels.shape)
        return predicted._replace(logits=logits + usual)

    def ending(self, inputs: Tensor, networks: Networks | None = None) -> tuple[Tensor, Tensor]:
        """The logit of ending, and the standardised reward for it. Each is [K, B]."""
        logit, reward = (networks or self.networks).ending(inputs).unbind(dim=-1)
        return END_LOGIT_GAIN * logit + self._usual_end_logit, reward

    def last_reward(self, standardised: Tensor) -> Tensor:
        return (self._last_reward_mean + self._last_reward_std * standardised).clamp(*self._last_reward_range)

    def examples(self, rows: Tensor) -> Examples:
        inputs = self.logged_inputs(rows)
        after = self.states.after(rows)
        next_level = self.states.level_of(after)
        terminated = self.data.columns.terminated[rows]
        numbers = self._logged_numbers(rows)
        return Examples(
            inputs=inputs,
            level=self.states.level_of(self.states.at(rows)),
            next_level=next_level,
            numbers=(numbers - self.line(inputs, next_level)) / self.number_std * self.known(terminated),
            moved=~terminated | self.sees_last_state,
            ending_inputs=self.ending_inputs(inputs, after, torch.isin(rows, self._final_rows)),
            terminated=terminated,
            last_reward=(numbers[:, -1] - self._last_reward_mean) / self._last_reward_std.clamp(min=1e-30) * terminated,
        )

    def known(self, terminated: Tensor) -> Tensor:
        """Which of each step's numbers the networks learn from. [B, C + 1]."""
        moved = (~terminated | self.sees_last_state)[:, None].expand(-1, len(self.states.continuous))
        return torch.cat([moved, ~terminated[:, None]], dim=1)

    def _losses(self, examples: Examples, networks: Networks) -> tuple[Prediction, Tensor]:
        """The prediction, and the losses [K, B] of the levels and of the ending."""
        predicted = self.predict(examples.inputs, examples.level, networks)
        losses = -chosen(predicted.logits.log_softmax(dim=-1), examples.next_level).sum(dim=-1) * examples.moved
        if self.can_end:
            logit, reward = self.ending(examples.ending_inputs, networks)
            losses = losses + softplus(torch.where(examples.terminated, -logit, logit))
            losses = losses + examples.terminated * (reward - examples.last_reward).square() / 2
        return predicted, losses

    def fit(self, steps: int, generator: torch.Generator) -> None:
        rows, held_out = self.data.split
        validation = self.examples(evenly(held_out, self.rows_at_once // 10))
        batches = self._batches(rows, generator)

        def loss() -> Tensor:
            examples, weights = next(batches)
            predicted, others = self._losses(examples, self.networks)
            likelihood = (predicted.gaussian_loss(examples.numbers) * self.known(examples.terminated)).sum(dim=-1)
            return (weights * (likelihood + others)).mean()

        def error(networks: Networks) -> float:
            """The likelihood at the best constant spread. A few overconfident rows would swamp the true one."""
            predicted, others = self._losses(validation, networks)
            squares = ((predicted.mean - validation.numbers) * self.known(validation.terminated)).square()
            return float((squares.mean(dim=(0, 1)) + 1e-4).log().sum() / 2 + others.mean())

        fit("fitting the model", self.networks, steps, loss, error)

    def _batches(self, rows: Tensor, generator: torch.Generator) -> Iterator[tuple[Examples, Tensor]]:
        """With a weight for each member and row: the Bayesian bootstrap, so members differ as other logs' would."""
        block_weights = torch.empty(MEMBERS, self.data.blocks).exponential_(generator=generator)
        while True:
            drawn = rows[torch.randint(len(rows), (BATCHES_AT_ONCE * BATCH,), generator=generator)]
            columns = (column.split(BATCH) for column in self.examples(drawn))
            weights = block_weights[:, self.data.block[drawn]].split(BATCH, dim=1)
            yield from zip(map(Examples._make, zip(*columns, strict=True)), weights, strict=True)


def least_squares(inputs: Tensor, targets: Tensor) -> Tensor:
    gram = inputs.T @ inputs + RIDGE * len(inputs) * torch.eye(inputs.shape[1])
    return torch.linalg.solve(gram, inputs.T @ targets)


def usual_steps(data: EvaluationDataset) -> int:
    """The updates of a fit. A small log is learned, and then memorised, sooner."""
    return min(max(math.ceil(5 * math.sqrt(len(data.rows))), FEWEST_STEPS), MOST_STEPS)


def fit_dynamics(states: States, past: Past, steps: int, seed: int) -> Dynamics:
    torch.default_generator.manual_seed(seed)
    model = Dynamics(states, past)
    model.fit(steps, torch.Generator().manual_seed(seed))
    return model
