"""MuZero's tree search (Schrittwieser et al. 2020), from many roots at once.

The trees are NumPy arrays whose last dimension is the root's. Node i is the one that simulation i added.
"""

from collections.abc import Callable

import numpy as np

EXPLORATION, EXPLORATION_BASE = 1.25, 19652
LEAST_RANGE = 0.01
"""Differences in Q that are smaller than this are not blown up to fill [0, 1]."""

Expand = Callable[[np.ndarray, np.ndarray, int], tuple[np.ndarray, np.ndarray, np.ndarray]]
"""From each root's parent node and the slot of its action, and the new node's number: the reward [B] on the way to
that node, its value [B] and its prior [B, K]."""


class Trees:
    """An action whose prior is 0 is never taken."""

    def __init__(
        self, value: np.ndarray, prior: np.ndarray, simulations: int, discount: float, by_siblings: bool
    ) -> None:
        self.simulations, self.discount, self.by_siblings = simulations, discount, by_siblings
        (count, slots), nodes = prior.shape, simulations + 2
        self._roots, self._nowhere = np.arange(count), nodes - 1  # The last node stands for every unvisited child.
        self._children = np.full((nodes, slots, count), self._nowhere)
        self._priors = np.zeros((nodes, slots, count))
        self._rewards, self._values, self._visits = np.zeros((3, nodes, count))
        self._priors[0], self._values[0], self._visits[0] = prior.T, value, 1

    def search(self, expand: Expand) -> tuple[np.ndarray, np.ndarray]:
        """The visits of each root's actions [B, K], and its mean value [B]."""
        roots = self._roots
        for node in range(1, self.simulations + 1):
            best = self._scores(node).argmax(axis=1)
            path, parent = self._descent(best)
            slot = best[parent, roots]
            self._rewards[node], self._values[node], prior = expand(parent, slot, node)
            self._children[parent, slot, roots], self._priors[node], self._visits[node] = node, prior.T, 1
            self._back_up(path, node)
        return self._visits[self._children[0], roots].T, self._values[0]

    def _scores(self, nodes: int) -> np.ndarray:
        """For every action of the first nodes: that is fewer operations than scoring them level by level."""
        children, own = self._children[:nodes] * len(self._roots) + self._roots, self._values[:nodes]
        visits, q = self._visits.take(children), (self._rewards + self.discount * self._values).take(children)
        visited = visits > 0
        tried = visited.sum(axis=1)
        # An action not yet tried counts as the mean of its siblings, or with none as its node's value.
        q = np.where(visited, q, np.where(tried, q.sum(axis=1) / np.maximum(tried, 1), own)[:, None])
        low, high = np.minimum(q.min(axis=1), own)[:, None], np.maximum(q.max(axis=1), own)[:, None]
        if not self.by_siblings:
            low, high = low.min(axis=0), high.max(axis=0)
        count, priors = self._visits[:nodes, None], self._priors[:nodes]
        exploring = np.sqrt(count) * (EXPLORATION + np.log((count + EXPLORATION_BASE + 1) / EXPLORATION_BASE))
        scores = (q - low) / np.maximum(high - low, LEAST_RANGE) + exploring * priors / (1 + visits)
        return np.where(priors > 0, scores, -np.inf)

    def _descent(self, best: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
        """The node at each depth, and the last one. A path that has ended goes on at `_nowhere`."""
        following = np.full(self._values.shape, self._nowhere)
        following[: len(best)] = np.take_along_axis(self._children[: len(best)], best[:, None], axis=1)[:, 0]
        path = [last := np.zeros_like(self._roots)]
        while (on_path := (node := following[path[-1], self._roots]) != self._nowhere).any():
            path.append(node)
            last = np.where(on_path, node, last)
        return path, last

    def _back_up(self, path: list[np.ndarray], leaf: int) -> None:
        nodes = np.stack(path)
        on_path, rewards = nodes != self._nowhere, self._rewards[nodes, self._roots]
        factors, returns = np.where(on_path, self.discount, 1), np.empty(nodes.shape)
        value = self._rewards[leaf] + self.discount * self._values[leaf]
        for depth in reversed(range(len(path))):
            returns[depth], value = value, rewards[depth] + factors[depth] * value
        places = nodes[on_path], on_path.nonzero()[1]
        self._visits[places] += 1
        self._values[places] += (returns[on_path] - self._values[places]) / self._visits[places]
