"""One update as a function of tensors, which on a GPU is captured as a CUDA graph."""

from collections.abc import Callable

import torch
from torch import Tensor

from offline_rl._algorithms.base import Algorithm, CriticAlgorithm, Due, Metrics
from offline_rl._algorithms.prioritised import prioritised_backward
from offline_rl._batch import Batch

_COLUMNS = len(Batch._fields)


class Update:
    """Takes a uniform batch, then for a sampler its candidates and their importance. Gives metrics, then scores."""

    def __init__(self, algorithm: Algorithm, due: Due, noise: torch.Generator, device: torch.device) -> None:
        self.algorithm, self.due, self.noise, self.device = algorithm, due, noise, device
        self.names: tuple[str, ...] = ()
        self._run: Callable[..., tuple[Tensor, ...]] = self._eager
        if device.type == "cuda":
            from tensordict.nn import CudaGraphModule

            self._run = CudaGraphModule(self._eager, warmup=3, device=device)

    def __call__(self, *columns: Tensor) -> tuple[Tensor, ...]:
        return self._run(*(columns if self.device.type == "cpu" else (column.to(self.device) for column in columns)))

    def _eager(self, *columns: Tensor) -> tuple[Tensor, ...]:
        metrics: Metrics = {}
        scores: list[Tensor] = []
        if not self.due.td:
            assert isinstance(self.algorithm, CriticAlgorithm)
            metrics, *scores = prioritised_backward(
                self.algorithm, Batch(*columns[_COLUMNS:-1]), columns[-1], self.noise
            )
        metrics |= self.algorithm.update(Batch(*columns[:_COLUMNS]), self.noise, self.due)
        self.names = tuple(metrics)
        return torch.stack(list(metrics.values())), *scores
