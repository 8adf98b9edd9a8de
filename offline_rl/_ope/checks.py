"""Tests of a model against its log: whether the past would help it, and whether it responds to actions rightly."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import one_hot, pad

from offline_rl._ope.behaviour import BehaviourModel
from offline_rl._ope.dataset import evenly
from offline_rl._ope.dynamics import Dynamics, Examples, least_squares
from offline_rl._ope.intervals import margin_of_mean
from offline_rl._ope.states import Past, logged_history

LONGEST_LAG = 24
MOST_CANDIDATES = 800
MOST_ROWS = 30_000
MOST_CHOSEN = 16
MOST_DOUBT = 0.5
MOST_MISSED = 0.1
LEAST_GAIN = 0.05  # The share of an outcome's squared error that an earlier feature must remove.
LEAST_EVIDENCE = 30  # As a squared t statistic. Chance reaches it in one of twenty million tries.


def _foreseen(model: Dynamics, examples: Examples, inputs: Tensor) -> Tensor:
    """The ensemble's mean prediction of the numbers and the levels, from these inputs. [B, outcomes]."""
    predicted = model.predict(inputs, examples.level)
    numbers = predicted.mean.mean(dim=0) + model.line(inputs, examples.next_level) / model.number_std
    levels = predicted.logits.softmax(dim=-1).mean(dim=0).flatten(1)
    parts = [numbers * model.known(examples.terminated), levels * examples.moved[:, None]]
    if model.can_end:
        logit, reward = model.ending(torch.cat([inputs, examples.ending_inputs[:, inputs.shape[1] :]], dim=1))
        parts += [logit.sigmoid().mean(dim=0)[:, None], (reward.mean(dim=0) * examples.terminated)[:, None]]
    return torch.cat(parts, dim=1)


def _errors(model: Dynamics, examples: Examples) -> Tensor:
    """What the ensemble failed to foresee. [B, outcomes]."""
    line = model.line(examples.inputs, examples.next_level) / model.number_std
    levels = one_hot(examples.next_level, model.states.levels.shape[1]).flatten(1)
    parts = [(examples.numbers + line) * model.known(examples.terminated), levels * examples.moved[:, None]]
    if model.can_end:
        parts += [examples.terminated[:, None], examples.last_reward[:, None]]
    return torch.cat(parts, dim=1) - _foreseen(model, examples, examples.inputs)


class Response(NamedTuple):
    """How strongly held-out outcomes follow the effect that the model gives to the actions. It should be 1."""

    slope: float
    margin: float

    @property
    def doubt(self) -> float:
        """The share of an action's effect by which the model may be wrong."""
        return min(abs(self.slope - 1) + self.margin, 1)

    @property
    def passes(self) -> bool:
        return self.doubt < MOST_DOUBT


def response_to_actions(model: Dynamics, behaviour: BehaviourModel, seed: int) -> Response:
    """The effect is the change in the prediction when the logging policy draws its actions again."""
    data = model.data
    rows = evenly(data.split[1], MOST_ROWS)
    examples = model.examples(rows)
    generator = torch.Generator().manual_seed(seed)
    size = data.spaces.vector_size

    def redrawn(features: Tensor) -> Tensor:
        observation = features[:, :size]
        return torch.cat([observation, model.states.action_features(behaviour.sample(observation, generator))], dim=1)

    history = logged_history(model.states, rows, model.past.longest)
    exists = history[..., -1] > 0
    if exists.any():
        history[exists] = pad(redrawn(history[exists]), (0, 1), value=1)
    others = model.inputs(redrawn(examples.inputs), history)
    effects = _foreseen(model, examples, examples.inputs) - _foreseen(model, examples, others)
    errors = _errors(model, examples)
    # Each outcome counts by its effect in units of its own error. Two draws differ by twice the variance of one.
    weights = 1 / (errors.square().mean(dim=0) + 1e-4)
    variance = float((effects.square() @ weights).mean()) / 2
    if not variance:
        return Response(0, math.inf)
    products = (errors * effects) @ weights / variance
    return Response(1 + float(products.mean()), margin_of_mean(products))


def _beyond(values: Tensor, inputs: Tensor) -> Tensor:
    """The part of the values that no line through the inputs explains."""
    inputs = torch.cat([inputs, torch.ones(len(inputs), 1)], dim=1).double()
    return values - inputs.float() @ least_squares(inputs, values.double()).float()


def _explained_shares(candidates: Tensor, errors: Tensor) -> Tensor:
    """For each candidate, the largest share of any outcome's squared error that it removes beyond chance."""
    products = (candidates.T @ errors).square()
    sizes = candidates.square().sum(dim=0)[:, None] + 1e-4 * len(errors)
    negligible = 1e-3 * len(errors)  # An error that is already tiny is not worth explaining.
    shares = products / sizes / (errors.square().sum(dim=0) + negligible)
    evidence = products / (candidates.square().T @ errors.square() + 1e-30)
    return (shares * (evidence > LEAST_EVIDENCE)).amax(dim=1)


def misses_an_effect(model: Dynamics) -> bool:
    """Whether the action still explains the model's errors."""
    examples = model.examples(evenly(model.data.rows, MOST_ROWS))
    spaces = model.data.spaces
    observations, actions, _ = examples.inputs.tensor_split(
        [spaces.vector_size, spaces.vector_size + spaces.action_size], dim=1
    )
    shares = _explained_shares(_beyond(actions, observations), _beyond(_errors(model, examples), observations))
    return bool(shares.max() >= MOST_MISSED)


def helpful_past(model: Dynamics) -> Past:
    """The model's past, with the earlier features that explain its errors, found by forward selection."""
    rows = evenly(model.data.rows, MOST_ROWS)
    spaces = model.data.spaces
    width = spaces.vector_size + spaces.action_size
    lags = min(max(MOST_CANDIDATES // width, 1), LONGEST_LAG)
    inputs = model.logged_inputs(rows)
    candidates = _beyond(logged_history(model.states, rows, lags)[..., :-1].flatten(1), inputs)
    errors = _beyond(_errors(model, model.examples(rows)), inputs)
    chosen = []
    for _ in range(MOST_CHOSEN - len(model.past.lags)):
        gain = _explained_shares(candidates, errors)
        if gain.max() < LEAST_GAIN:
            break
        chosen.append(int(gain.argmax()))
        direction = candidates[:, chosen[-1]] / candidates[:, chosen[-1]].norm()
        candidates = candidates - direction.outer(direction @ candidates)
        errors = errors - direction.outer(direction @ errors)
    places = torch.tensor(chosen, dtype=torch.int64)
    return Past(torch.cat([model.past.lags, places // width + 1]), torch.cat([model.past.features, places % width]))
