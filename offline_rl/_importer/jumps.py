"""Steps that are far larger than a log's usual ones, as when a reset has no flag."""

from typing import NamedTuple

import numpy as np

LEAST_STEPS = 8
JUMP_RATIO = 6.0
SURPRISE_RATIO = 20.0
SMOOTH_RATIO = 6.0
MOST_FITTED_INPUTS = 128


class Moves(NamedTuple):
    """Each is [rows, features]."""

    before: np.ndarray
    actions: np.ndarray
    after: np.ndarray

    def where(self, rows: np.ndarray) -> "Moves":
        return Moves(*(part[rows] for part in self))

    def changes(self) -> np.ndarray:
        with np.errstate(all="ignore"):
            return self.after - self.before


class JumpDetector:
    """Fitted to a sample. Only smooth features can show a jump: those whose usual step is small beside their range."""

    def __init__(self, sample: Moves) -> None:
        sample = sample.where(abs(np.hstack(sample)).max(axis=1, initial=0) < 1e30)
        changes = sample.changes()
        self.usual = _usual_size(changes)
        width = np.ptp(sample.before, axis=0) if len(changes) else self.usual
        self.smooth = (self.usual > 0) & (SMOOTH_RATIO * self.usual < width) & (len(changes) >= LEAST_STEPS)

        # A reset may land near where the episode ended. A linear model of the change still tells it from a step.
        self._weights: np.ndarray | None = None
        inputs = np.hstack([sample.before, sample.actions])
        if self.smooth.sum() > 1 and inputs.shape[1] <= min(MOST_FITTED_INPUTS, len(inputs) / 20):
            self._middle = inputs.mean(axis=0)
            self._weights, errors = _fit_robustly(
                self._inputs(sample), changes[:, self.smooth], self.usual[self.smooth]
            )
            self._usual_error = np.maximum(_usual_size(errors), 0.01 * self.usual[self.smooth])

    def find(self, moves: Moves, is_step: np.ndarray) -> np.ndarray:
        """Whether most smooth features jump at once: one alone may be an angle that wraps, or an impact."""
        changes = moves.changes()[:, self.smooth]
        usual = self.usual[self.smooth]
        jumps = _stand_out(abs(changes), JUMP_RATIO * usual, is_step)
        is_long = (abs(changes) > 3 * usual).any(axis=1) & is_step
        if self._weights is not None and is_long.any():
            with np.errstate(all="ignore"):
                errors = abs(changes - self._inputs(moves) @ self._weights)
            jumps |= is_long & _stand_out(errors, SURPRISE_RATIO * self._usual_error, is_step)
        return jumps

    def sizes(self, moves: Moves) -> np.ndarray:
        """Each step's largest change, in usual steps."""
        moving = self.usual > 0
        return np.fmax.reduce(abs(moves.changes())[:, moving] / self.usual[moving], axis=1, initial=0)

    def _inputs(self, moves: Moves) -> np.ndarray:
        centred = np.hstack([moves.before, moves.actions]) - self._middle
        return np.pad(centred, ((0, 0), (0, 1)), constant_values=1)


def _fit_robustly(inputs: np.ndarray, changes: np.ndarray, scales: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Least squares without the fifth of the rows that fit worst. Returns the weights and each row's errors."""
    kept = np.ones(len(inputs), bool)
    for _ in range(3):
        weights = np.linalg.lstsq(inputs[kept].T @ inputs[kept], inputs[kept].T @ changes[kept])[0]
        errors = abs(changes - inputs @ weights)
        misfit = (errors / scales).sum(axis=1)
        kept = misfit <= np.quantile(misfit, 0.8)
    return weights, errors


def _usual_size(changes: np.ndarray) -> np.ndarray:
    return np.quantile(abs(changes), 0.85, axis=0, method="lower") if len(changes) else np.zeros(changes.shape[1])


def _stand_out(sizes: np.ndarray, limits: np.ndarray, is_step: np.ndarray) -> np.ndarray:
    """A fast movement builds up and dies down, so a jump must also be far larger than the steps on either side."""
    sizes = np.where(is_step[:, None], sizes, 0)
    padded = np.pad(sizes, ((1, 1), (0, 0)))
    is_far = (sizes > limits) & (sizes > 4 * np.fmax(padded[:-2], padded[2:]))
    return 2 * is_far.sum(axis=1) > len(limits)
