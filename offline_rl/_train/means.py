"""Running means of metrics. The sums stay on their device, and change in place so that a CUDA graph can add to them."""

import collections
import json
from collections.abc import Mapping

import torch
from torch import Tensor


class Means:
    """Not every update gives every metric, so there is a row of sums for each set of names. Its last is the count."""

    def __init__(self) -> None:
        self._sums: dict[tuple[str, ...], Tensor] = {}
        self._one: Tensor | None = None

    def add(self, metrics: Mapping[str, Tensor]) -> None:
        """Each value is one number, or in a population one for each member."""
        names, values = tuple(metrics), list(metrics.values())
        if self._one is None:
            self._one = torch.ones_like(values[0])
        row = torch.stack([*values, self._one], dim=-1)
        if names not in self._sums:
            self._sums[names] = torch.zeros_like(row, dtype=torch.float64)
        self._sums[names].add_(row)

    def read(self) -> dict[str, float]:
        """Each metric's mean since the last `clear`."""
        totals: dict[str, list[tuple[float, float]]] = collections.defaultdict(list)
        for names in sorted(self._sums):
            *sums, count = self._sums[names].tolist()
            for name, total in zip(names, sums, strict=True) if count else ():
                totals[name].append((total, count))
        return {name: sum(total for total, _ in parts) / sum(n for _, n in parts) for name, parts in totals.items()}

    def clear(self) -> None:
        for sums in self._sums.values():
            sums.zero_()

    def state(self) -> dict[str, Tensor]:
        return {json.dumps(names): sums for names, sums in self._sums.items()}

    def restore(self, state: Mapping[str, Tensor], device: torch.device) -> None:
        self._sums = {tuple(json.loads(names)): sums.to(device, copy=True) for names, sums in state.items()}
