"""An ensemble of models of a dataset's dynamics, reward and ending. Shapes: K members, B rows, C continuous numbers."""

import copy
import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from offline_rl._core.console import progress
from offline_rl._ope.fitting import descent, steps_for
from offline_rl._ope.log import Log
from offline_rl._ope.states import States
from offline_rl._train.monitor import evenly
from offline_rl.nets import MLP
from offline_rl.nets.actors import chosen
from offline_rl.nets.linear import EnsembleLinear

MEMBERS, BATCH_SIZE, LEARNING_RATE = 5, 256, 4e-3
FEWEST_STEPS, MOST_STEPS, CHECKS = 1500, 8000, 8
# A log with fewer rows than this gets the narrower networks.
MANY_ROWS, NARROW, WIDE = 20_000, 48, 128
MOST_CHECKED_ROWS, BATCHES_AT_ONCE = 4096, 32
LOWEST_LOG_STD = -5
STAYING_LOGIT = 10  # Scales a learned number, so that it can grow within a short fit.


class Prediction(NamedTuple):
    change: Tensor  # [K, B, C], standardised
    log_std: Tensor  # [K, B, C]
    level_logits: Tensor  # [K, B, leveled, most levels]

    def disagreement(self) -> Tensor:
        """How far the members lie apart, in standard deviations of a step's change. [B]."""
        found = torch.cat([self.change, self.level_logits.softmax(dim=-1).flatten(2)], dim=-1)
        count = self.change.shape[-1] + self.level_logits.shape[2]
        return ((found - found.mean(dim=0)).square().sum(dim=(0, 2)) / (count * (len(found) - 1))).sqrt()


class Outcome(NamedTuple):
    end_logit: Tensor
    reward_going_on: Tensor
    reward_at_end: Tensor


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
    def __init__(self, log: Log) -> None:
        super().__init__()
        self.log, self.states = log, States(log)
        self.continuous, levels = len(self.states.continuous), self.states.levels
        rewards, ends = log.columns.reward[log.rows].double(), log.columns.terminated[log.rows]
        # Going on and at an end apart: a final outcome may dwarf all other rewards.
        kinds = [rewards[kind] if kind.any() else rewards for kind in (~ends, ends)]
        self.reward_mean, self.reward_std, self.reward_low, self.reward_high = (
            torch.stack([measure(kind) for kind in kinds]).to(levels)
            for measure in (torch.mean, lambda kind: kind.std(correction=0), torch.min, torch.max)
        )
        self.can_end, share = bool(ends.any()), float(ends.double().mean().clamp(1e-6, 1 - 1e-6))
        self._usual_end_logit = math.log(share / (1 - share))

        inputs, width = log.spaces.vector_size + log.spaces.action_size, WIDE if len(log.rows) > MANY_ROWS else NARROW
        outputs = 2 * self.continuous + levels.numel()
        self.body = MLP(inputs, outputs, width, 3, members=MEMBERS, activation="silu", last_gain=0.1)
        # Many plants are nearly linear, and a line extrapolates them better than the hidden layers do.
        self.line = EnsembleLinear(MEMBERS, inputs, outputs, normalise=False)
        self.staying = nn.Parameter(torch.zeros(MEMBERS, 1, len(levels), 1))
        # An ending is far easier to tell from the next state than to foresee.
        inputs += self.states.scaler.size + self.continuous
        self.ending = MLP(inputs, 3, min(width, 64), 2, members=MEMBERS, activation="silu", last_gain=0.1)

    def inputs(self, observation: Tensor, action: Tensor) -> Tensor:
        if self.log.spaces.discrete:
            action = functional.one_hot(action, self.log.spaces.action_size).to(observation.dtype)
        return torch.cat([observation, action], dim=-1)

    def outcome_inputs(self, inputs: Tensor, before: Tensor, after: Tensor) -> Tensor:
        return torch.cat([inputs, self.states.normalised(after), self.states.change(before, after)], dim=-1)

    def predict(self, inputs: Tensor, level: Tensor) -> Prediction:
        levels, outputs = self.states.levels, self.body(inputs) + self.line(inputs)
        change, raw_std, logits = outputs.split([self.continuous, self.continuous, levels.numel()], dim=-1)
        logits = logits.reshape(*logits.shape[:2], *levels.shape)
        logits = logits + STAYING_LOGIT * self.staying * functional.one_hot(level, levels.shape[1])
        log_std = LOWEST_LOG_STD + (2 - LOWEST_LOG_STD) * raw_std.sigmoid()
        return Prediction(change, log_std, logits.masked_fill(levels.isinf(), -1e9))

    def outcome(self, inputs: Tensor) -> Outcome:
        """inputs [B, I] or [K, B, I] -> each [K, B], with the rewards in the log's units and range."""
        outputs = self.ending(inputs)
        rewards = (self.reward_mean + self.reward_std * outputs[..., 1:]).clamp(self.reward_low, self.reward_high)
        logit = self._end_logit(outputs) if self.can_end else torch.full_like(outputs[..., 0], -math.inf)
        return Outcome(logit, rewards[..., 0], rewards[..., 1])

    def _end_logit(self, outputs: Tensor) -> Tensor:
        return 4 * outputs[..., 0] + self._usual_end_logit  # An ending is often a sharp rule, which needs large logits.

    def examples(self, rows: Tensor) -> Examples:
        states, batch = self.states, self.log.batch(rows)
        before, after = states.at(rows)[:, -1], states.after(rows)
        inputs = self.inputs(batch["observation"], batch["action"])
        return Examples(
            inputs,
            states.level_of(before),
            states.change(before, after),
            states.level_of(after),
            self.outcome_inputs(inputs, before, after),
            batch["next.reward"][:, 0],
            batch["next.terminated"][:, 0],
        )

    def losses(self, examples: Examples) -> tuple[Tensor, Tensor]:
        """For each member and row: what to minimise, and a plain error by which to compare fits. Each [K, B]."""
        found, outputs = self.predict(examples.inputs, examples.level), self.ending(examples.outcome_inputs)
        squares, std, kind = (found.change - examples.change).square(), found.log_std.exp(), examples.terminated.long()
        # Weighted by the spread, the likelihood does not give up on steps that are hard (Seitzer et al. 2022).
        likelihood = (std.detach() * (squares / (2 * std.square()) + found.log_std)).sum(dim=-1)
        reward = (examples.reward - self.reward_mean[kind]) / self.reward_std[kind].clamp(min=1e-30)
        rest = (torch.where(examples.terminated, outputs[..., 2], outputs[..., 1]) - reward).square()
        rest = rest - chosen(found.level_logits.log_softmax(dim=-1), examples.next_level).sum(dim=-1)
        rest = rest + functional.softplus(torch.where(examples.terminated, -1, 1) * self._end_logit(outputs))
        return likelihood + rest, squares.sum(dim=-1) + rest


def fitted_dynamics(log: Log, seed: int) -> Dynamics:
    """As it was when it did best on the episodes that it is checked on."""
    generator = torch.Generator().manual_seed(seed)
    torch.default_generator.manual_seed(seed)
    model, (rows, checked) = Dynamics(log).to(log.device), log.fitted_and_checked
    steps, weights = steps_for(len(rows), FEWEST_STEPS, MOST_STEPS), log.block_weights(MEMBERS, generator)
    descend, checks = (
        descent(model, LEARNING_RATE, steps),
        model.examples(checked[evenly(len(checked), MOST_CHECKED_ROWS)]),
    )
    least, best = math.inf, copy.deepcopy(model.state_dict())
    with progress("fitting the model", steps, "updates") as report:
        for step in range(steps):
            if (place := step % BATCHES_AT_ONCE) == 0:
                drawn = rows[torch.randint(len(rows), (BATCHES_AT_ONCE * BATCH_SIZE,), generator=generator)]
                many, shares = model.examples(drawn), weights[:, log.block[drawn]]
            part = slice(place * BATCH_SIZE, (place + 1) * BATCH_SIZE)
            descend((shares[:, part] * model.losses(Examples(*(column[part] for column in many)))[0]).mean(), step)
            if (steps - 1 - step) % (steps // CHECKS) == 0:
                with torch.no_grad():
                    error = float(model.losses(checks)[1].mean())
                # Later weights are the less noisy, so they win a near tie.
                if error < 1.02 * least:
                    least, best = min(error, least), copy.deepcopy(model.state_dict())
            report(step + 1)
    model.load_state_dict(best)
    return model.requires_grad_(False)
