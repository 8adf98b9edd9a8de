"""A log's measures in a model's rollouts: by their own formulas where those read only what the model has.

M counts the measures. Each is judged by its mean over the steps.
"""

import contextlib
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from offline_rl._importer.formula import Convert, Formula
from offline_rl._ope.agents import column_names, logged_columns
from offline_rl._ope.dataset import EvaluationDataset, evenly
from offline_rl._ope.dynamics import BATCH, MEMBERS, Dynamics
from offline_rl._ope.fitting import fit
from offline_rl._ope.intervals import FEWEST_EPISODES, PIECES, margin_of_mean
from offline_rl._ope.results import Interval
from offline_rl._store.source import BadData
from offline_rl.nets import MLP

CHECKED_ROWS = 5000
MOST_STEPS = 1000
MOST_WRONG = 0.01
"""The share of a measure's variance that its formula may miss on stored values, which are rounded."""


def logged_measures(data: EvaluationDataset) -> Tensor:
    """[every row, M], with NaN where a measure has no value."""
    return torch.stack(list(data.columns.measures.values()), dim=1)


def logged_means(data: EvaluationDataset) -> list[Interval]:
    values = logged_measures(data)[data.rows]
    _, blocks = data.block[data.rows].unique(return_inverse=True)
    sums, counts = (
        values.new_zeros(int(blocks.max()) + 1, values.shape[1]).index_add_(0, blocks, part)
        for part in (values.nan_to_num(), values.isfinite().double())
    )
    return [Interval.around(*_ratio(*pair)) for pair in zip(sums.T, counts.T, strict=True)]


def simulated_mean(values: Tensor) -> tuple[float, float, float]:
    """From [T, K, N], with NaN for no step: the mean, the margin that chance leaves, and the members' spread."""
    sums, counts = values.double().nan_to_num(), values.isfinite().double()
    spread = (sums.sum(dim=(0, 2)) / counts.sum(dim=(0, 2)).clamp(min=1)).std()
    pieces = 1 if values.shape[2] >= FEWEST_EPISODES else PIECES
    by_piece = (torch.cat([piece.sum(dim=(0, 1)) for piece in part.chunk(pieces)]) for part in (sums, counts))
    return *_ratio(*by_piece), float(spread)


def _ratio(sums: Tensor, counts: Tensor) -> tuple[float, float]:
    """The mean over the steps of independent pieces, and its margin."""
    if not counts.any():
        return 0.0, math.inf
    mean = float(sums.sum() / counts.sum())
    return mean, margin_of_mean(sums - mean * counts) / float(counts.mean())


class MeasureModel:
    """A measure that reads any other column is learned from the step and the state that it leads to."""

    def __init__(self, model: Dynamics, steps: int, seed: int) -> None:
        self.model = model
        data = model.data
        self._logged = logged_measures(data).float()
        self.formulas = [
            self._formula(text, column)
            for text, column in zip(data.store.manifest.measures.values(), self._logged.T, strict=True)
        ]
        if not all(self.formulas):
            self._fit(min(steps, MOST_STEPS), seed)

    def _formula(self, text: str, logged: Tensor) -> Formula | None:
        """It is trusted if it repeats the logged values."""
        data = self.model.data
        manifest = data.store.manifest
        rows = evenly(data.rows[logged[data.rows].isfinite()], CHECKED_ROWS)
        with contextlib.suppress(BadData, KeyError, ValueError):
            names = column_names(manifest, "observation") + column_names(manifest, "action")
            formula = Formula(f"`{text}`" if text in names else text, names)
            actions = [column[rows] for column in data.columns.actions]
            (values,) = self._evaluated([formula], self.model.states.at(rows), actions, self.model.states.after(rows))
            if (values - logged[rows]).square().mean() <= MOST_WRONG * logged[rows].var(correction=0) + 1e-12:
                return formula
        return None

    def _evaluated(
        self, formulas: Sequence[Formula], states: Tensor, actions: Sequence[Tensor], after: Tensor
    ) -> list[Tensor]:
        manifest = self.model.data.store.manifest
        now, following = (
            logged_columns(manifest, "observation", self.model.states.arrays(part)) for part in (states, after)
        )
        now |= logged_columns(manifest, "action", actions)

        def lookup(name: str, is_next: bool, convert: Convert) -> np.ndarray:
            return convert((following if is_next else now)[name])

        return [torch.from_numpy(formula.evaluate(lookup, len(states))).float() for formula in formulas]

    def _inputs(self, inputs: Tensor, after: Tensor) -> Tensor:
        return self.model.ending_inputs(inputs, after, torch.zeros_like(inputs[..., 0]))

    def _fit(self, steps: int, seed: int) -> None:
        data = self.model.data
        known = self._logged[data.rows]
        self._mean = known.nanmean(dim=0).nan_to_num()
        self._std = (known - self._mean).square().nanmean(dim=0).sqrt().nan_to_num().clamp(min=1e-30)
        rows, held_out = data.split

        def squared_error(network: MLP, chosen: Tensor) -> Tensor:
            predicted = network(self._inputs(self.model.logged_inputs(chosen), self.model.states.after(chosen)))
            targets = (self._logged[chosen] - self._mean) / self._std
            return ((predicted - targets.nan_to_num()) * targets.isfinite()).square().mean()

        torch.default_generator.manual_seed(seed)
        size = self.model.examples(rows[:1]).ending_inputs.shape[1]
        self.network = MLP(size, len(self.formulas), 48, 3, members=MEMBERS, activation="silu", last_gain=0.1)
        fit(
            "fitting the measures",
            self.network,
            steps,
            lambda: squared_error(self.network, rows[torch.randint(len(rows), (BATCH,))]),
            lambda network: float(squared_error(network, evenly(held_out, CHECKED_ROWS))),
        )

    def __call__(
        self, states: Tensor, actions: Sequence[Tensor], inputs: Tensor, after: Tensor, running: Tensor
    ) -> Tensor:
        """For one step of the rollouts, [K, N, ...] -> [K, N, M]. `actions` are those of the running ones."""
        values = torch.full((*running.shape, len(self.formulas)), math.nan)
        if not all(self.formulas):
            values[running] = (self._mean + self._std * self.network(self._inputs(inputs, after)))[running]
        exact = {index: formula for index, formula in enumerate(self.formulas) if formula}
        if exact:
            columns = self._evaluated(list(exact.values()), states[running], actions, after[running])
            for index, column in zip(exact, columns, strict=True):
                values[..., index][running] = column
        return values
