"""Prioritised samplers for any TorchRL replay buffer with a one-dimensional storage. None needs compiled code.

Each adds `index` and `priority_weight` to a batch. Minimise `(priority_weight * loss_of_each_row).mean()`.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torchrl.data import PrioritizedSampler, Storage
from torchrl.data.replay_buffers.samplers import Sampler

from offline_rl._core.errors import OfflineRLError
from offline_rl._core.importance import LEAST_SCORE, downsample
from offline_rl._core.tensor_files import load_tensors, save_tensors
from offline_rl._replay.priorities import EXPONENTS, Priorities
from offline_rl.nets.gradient_norms import recorded, squared_norms

__all__ = ["GERSampler", "LaBERSampler", "PERSampler", "gradient_norms"]
_FORMAT_VERSION = 1
_FILE_NAME = "priorities.safetensors"


class _Saved(Sampler):
    def dumps(self, path: str | Path) -> None:
        Path(path).mkdir(parents=True, exist_ok=True)
        save_tensors(Path(path, _FILE_NAME), self.state_dict(), {}, _FORMAT_VERSION)

    def loads(self, path: str | Path) -> None:
        self.load_state_dict(load_tensors(Path(path, _FILE_NAME), _FORMAT_VERSION)[0])

    def _uniforms(self, count: int) -> Tensor:
        return torch.rand(count, dtype=torch.float64, generator=self._rng)


class PERSampler(_Saved):
    """Draws rows by a power of their last score, such as |TD error|. Give scores to the buffer's `update_priority`.

    A row with no score yet has the highest priority so far. `importance_exponent` may be raised as training goes.
    """

    reduction = "max"  # How TorchRL's buffer joins several scores of one row.

    def __init__(
        self, priority_exponent: float = EXPONENTS["per"][0], importance_exponent: float = EXPONENTS["per"][1]
    ) -> None:
        if not (0 <= priority_exponent <= 1 and 0 <= importance_exponent <= 1):
            raise OfflineRLError("priority_exponent and importance_exponent must be from 0 to 1.")
        self._exponent = priority_exponent
        self.importance_exponent = importance_exponent
        self._priorities: Priorities | None = None

    def _for(self, storage: Storage | None) -> Priorities:
        if self._priorities is None:
            if storage is None or storage.ndim != 1:
                raise OfflineRLError("This sampler needs a replay buffer with a one-dimensional storage.")
            self._priorities = Priorities(storage.max_size, self._exponent)
            self._priorities.tree.fill(np.arange(storage.max_size) < len(storage))
        return self._priorities

    def _draw(self, storage: Storage, count: int) -> tuple[np.ndarray, np.ndarray]:
        return self._for(storage).draw(self._uniforms(count).numpy(), _filled(storage), self.importance_exponent)

    def sample(self, storage: Storage, batch_size: int) -> tuple[Tensor, dict[str, Tensor]]:
        rows, weights = self._draw(storage, batch_size)
        return torch.from_numpy(rows), {"priority_weight": torch.from_numpy((weights / weights.max()).astype("f"))}

    def update_priority(self, index: Any, priority: Any, *, storage: Storage | None = None) -> None:
        rows = _flat(index)
        scores = np.abs(_flat(priority)) + LEAST_SCORE
        if len(scores) not in (1, len(rows)) or not np.isfinite(scores).all():
            raise OfflineRLError(f"Give one finite score for each of the {len(rows)} rows, or one for all.")
        self._for(storage).update(rows, scores)

    def mark_update(self, index: Any, *, storage: Storage | None = None) -> None:
        self._for(storage).admit(_flat(index))

    def state_dict(self) -> dict[str, Tensor]:
        state = {"importance_exponent": torch.tensor(self.importance_exponent, dtype=torch.float64)}
        return state | (self._priorities.state() if self._priorities else {})

    def load_state_dict(self, state_dict: dict[str, Tensor]) -> None:
        self.importance_exponent = float(state_dict["importance_exponent"])
        self._priorities = None
        if "leaves" in state_dict:
            self._priorities = Priorities(len(state_dict["leaves"]), self._exponent)
            self._priorities.restore(state_dict)

    def _empty(self) -> None:
        self._priorities = None


# For any other class, a buffer's `update_tensordict_priority` silently does nothing.
PrioritizedSampler.register(PERSampler)


class GERSampler(PERSampler):
    """PER whose scores are the rows' `gradient_norms`, with the exponents that make it the best unbiased sampler."""

    def __init__(
        self, priority_exponent: float = EXPONENTS["ger"][0], importance_exponent: float = EXPONENTS["ger"][1]
    ) -> None:
        super().__init__(priority_exponent, importance_exponent)


class LaBERSampler(_Saved):
    """Draws `factor` batches, scores them afresh with `score(data)`, and keeps one batch in proportion.

    The large batch is uniform, or comes from `over`, whose priorities then take the fresh scores. `score` sees rows
    as they are stored, before the buffer's transforms.
    """

    def __init__(
        self,
        score: Callable[[Any], Tensor],
        *,
        factor: int = 4,
        scaling: Literal["mean", "lazy", "max"] = "mean",
        over: PERSampler | None = None,
    ) -> None:
        if factor < 1 or scaling not in ("mean", "lazy", "max"):
            raise OfflineRLError("factor must be at least 1, and scaling one of mean, lazy and max.")
        self._score = score
        self._factor = factor
        self._scaling = scaling
        self._over = over

    def sample(self, storage: Storage, batch_size: int) -> tuple[Tensor, dict[str, Tensor]]:
        count = self._factor * batch_size
        if self._over:
            self._over._rng = self._rng
            rows, importance = map(torch.from_numpy, self._over._draw(storage, count))
        else:
            rows = torch.randint(_filled(storage), (count,), generator=self._rng)
            importance = torch.ones(count)
        scores = self._score(storage.get(rows)).detach().reshape(-1).abs().cpu().double()
        if len(scores) != count or not scores.isfinite().all():
            raise OfflineRLError(f"`score` must give one finite number for each of the {count} rows that it is passed.")
        if self._over:
            self._over.update_priority(rows, scores, storage=storage)
        kept, weights = downsample(scores + LEAST_SCORE, importance, self._uniforms(batch_size), self._scaling)
        return rows[kept], {"priority_weight": weights.float()}

    def mark_update(self, index: Any, *, storage: Storage | None = None) -> None:
        if self._over:
            self._over.mark_update(index, storage=storage)

    def state_dict(self) -> dict[str, Tensor]:
        return self._over.state_dict() if self._over else {}

    def load_state_dict(self, state_dict: dict[str, Tensor]) -> None:
        if self._over:
            self._over.load_state_dict(state_dict)

    def _empty(self) -> None:
        if self._over:
            self._over._empty()


def gradient_norms(network: nn.Module, losses: Callable[[], Tensor]) -> Tensor:
    """For `losses()`, one for each row, the norm of each one's gradient in the network's weights.

    Every weight must be in a `Linear` or `Conv2d` layer that runs once, on a batch of rows, with gradients on.
    """
    with torch.enable_grad(), recorded(network) as calls:
        each = losses()
        calls = [call for call in calls if call[2].requires_grad]
        covered = [id(weight) for layer, *_ in calls for weight in layer.parameters()]
        trained = [id(weight) for weight in network.parameters() if weight.requires_grad]
        if sorted(covered) != sorted(trained) or not all(_is_plain(layer, inputs) for layer, inputs, _ in calls):
            raise OfflineRLError(
                "gradient_norms needs every weight in a Linear or plain Conv2d layer that runs once on a batch of "
                "rows. Compute the TD target under torch.no_grad(), or use torch.func for this network."
            )
        return squared_norms(calls, each.sum()).sqrt()


def _is_plain(layer: Any, inputs: Tensor) -> bool:
    if isinstance(layer, nn.Linear):
        return inputs.ndim == 2
    return layer.groups == 1 and layer.padding_mode == "zeros" and not isinstance(layer.padding, str)


def _filled(storage: Storage) -> int:
    if not len(storage):
        raise OfflineRLError("The replay buffer is empty. Add rows before sampling.")
    return len(storage)


def _flat(values: Any) -> np.ndarray:
    return (values.numpy(force=True) if isinstance(values, Tensor) else np.asarray(values)).reshape(-1)
