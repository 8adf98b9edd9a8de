"""Running means of metrics. Tensors stay on their device until they are asked for."""

import collections
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


class Means:
    """Not every update gives every metric, so sums are kept for each set of names."""

    def __init__(self) -> None:
        self._sums: dict[tuple[str, ...], Tensor] = {}
        self._counts: collections.Counter[tuple[str, ...]] = collections.Counter()

    def add(self, names: tuple[str, ...], values: Tensor) -> None:
        self._sums[names] = values.double() + self._sums.get(names, 0)
        self._counts[names] += 1

    def take(self) -> dict[str, float]:
        """Each metric's mean since the last call."""
        sums: dict[str, list[tuple[float, int]]] = collections.defaultdict(list)
        for names in sorted(self._sums):
            for name, total in zip(names, self._sums[names].tolist(), strict=True):
                sums[name].append((total, self._counts[names]))
        self._sums, self._counts = {}, collections.Counter()
        return {name: sum(total for total, _ in parts) / sum(n for _, n in parts) for name, parts in sums.items()}

    def totals(self) -> list[tuple[str, Tensor]]:
        return [pair for names, sums in self._sums.items() for pair in zip(names, sums, strict=True)]

    def state(self) -> list[Any]:
        return [[names, sums.tolist(), self._counts[names]] for names, sums in sorted(self._sums.items())]

    def restore(self, state: Sequence[Any], device: torch.device) -> None:
        for names, sums, count in state:
            self._sums[tuple(names)] = torch.tensor(sums, dtype=torch.float64, device=device)
            self._counts[tuple(names)] = count
