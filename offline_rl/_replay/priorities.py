"""Prioritised replay (Schaul, Quan, Antonoglou and Silver 2016): rows drawn by a power of their last score."""

import math

import numpy as np
import torch
from torch import Tensor

# Each kind's priority exponent, and its importance exponent at the start, as published.
EXPONENTS = {"per": (0.6, 0.4), "ger": (1.0, 1.0)}
_LARGEST = 1e30
# A wide tree has few levels, and each level costs a handful of NumPy calls however wide it is.
FAN_OUT = 16
MOST_ROOTS = 4096
_RUNNING_SUM = np.triu(np.ones((FAN_OUT, FAN_OUT + 1)), k=1)


class SumTree:
    """Priorities that can be drawn in proportion, a batch at a time, with no compiled code.

    Every sum is recomputed from its parts, so none drifts, and the leaves are the whole state.
    """

    def __init__(self, size: int) -> None:
        depth = 0
        while size > MOST_ROOTS * FAN_OUT**depth:
            depth += 1
        roots = math.ceil(size / FAN_OUT**depth)
        self._levels = [np.zeros(roots * FAN_OUT**level) for level in range(depth + 1)]
        self._children = [level.reshape(-1, FAN_OUT) for level in self._levels[1:]]
        self.leaves = self._levels[-1][:size]

    def __reduce__(self) -> tuple[type["SumTree"], tuple[int], np.ndarray]:
        """A plain copy would part the views from the arrays that they look into."""
        return SumTree, (len(self.leaves),), self.leaves

    def __setstate__(self, leaves: np.ndarray) -> None:
        self.fill(leaves)

    def set(self, positions: np.ndarray, values: np.ndarray | float) -> None:
        """Of two values for one position, the later stays."""
        self.leaves[positions] = values
        for level, children in zip(self._levels[-2::-1], self._children[::-1], strict=True):
            positions = positions // FAN_OUT
            # Unlike a matrix product, einsum adds each row up in the same order whatever the other rows are.
            level[positions] = np.einsum("ij->i", children.take(positions, axis=0))

    def fill(self, values: np.ndarray) -> None:
        self.leaves[:] = values
        for level, children in zip(self._levels[-2::-1], self._children[::-1], strict=True):
            level[:] = np.einsum("ij->i", children)

    def draw(self, uniforms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A position for each number in [0, 1), and its probability. A priority of 0 is never drawn."""
        running = self._levels[0].cumsum()
        total = running[-1]
        # A value held just under its node's sum cannot be carried by rounding into the empty leaves after it.
        remainder = np.minimum(uniforms * total, np.nextafter(total, 0))
        positions = running.searchsorted(remainder, side="right")
        remainder = np.maximum(remainder - (running[positions] - self._levels[0][positions]), 0)
        starts = np.arange(0, len(uniforms) * (FAN_OUT + 1), FAN_OUT + 1)
        for children in self._children:
            running = children.take(positions, axis=0) @ _RUNNING_SUM
            remainder = np.minimum(remainder, running[:, -1] * (1 - 1e-14))
            child = (running > remainder[:, None]).argmax(axis=1) - 1
            remainder -= running.take(starts + child)
            positions = positions * FAN_OUT + child
        return positions, self.leaves[positions] / total


class Priorities:
    def __init__(self, size: int, exponent: float) -> None:
        self.tree = SumTree(size)
        self.exponent = exponent
        self.highest = 1.0

    def update(self, positions: np.ndarray, scores: np.ndarray) -> None:
        # fmin turns NaN into a number too, so that a diverging run lives to say so.
        values = np.fmin(scores, _LARGEST, dtype=np.float64) ** self.exponent
        self.highest = max(self.highest, float(values.max()))
        self.tree.set(positions, values)

    def admit(self, positions: np.ndarray) -> None:
        """New rows get the highest priority so far, so that they are soon seen."""
        self.tree.set(positions, self.highest)

    def draw(self, uniforms: np.ndarray, count: int, importance_exponent: float) -> tuple[np.ndarray, np.ndarray]:
        """Positions, and weights that at an exponent of 1 undo the bias against drawing `count` rows uniformly."""
        positions, probabilities = self.tree.draw(uniforms)
        return positions, (count * probabilities) ** -importance_exponent

    def state(self) -> dict[str, Tensor]:
        return {"leaves": torch.tensor(self.tree.leaves), "highest": torch.tensor(self.highest, dtype=torch.float64)}

    def restore(self, state: dict[str, Tensor]) -> None:
        leaves = state["leaves"].numpy()  # An online run that was extended has room for more.
        self.tree.fill(np.pad(leaves, (0, len(self.tree.leaves) - len(leaves))))
        self.highest = float(state["highest"])
