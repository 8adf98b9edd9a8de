"""An algorithm joined to its data and its random streams: all that decides the next update."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from offline_rl._algorithms import ALGORITHMS
from offline_rl._batch import Batch
from offline_rl._config.settings import Settings
from offline_rl._data.store import Store
from offline_rl._policy import Policy
from offline_rl._replay.transitions import Transitions
from offline_rl._training.hardware import fits_on


class Learner:
    def __init__(self, settings: Settings, store: Store, device: torch.device) -> None:
        self.settings, self.device = settings, device
        self.data = Transitions(store, settings)
        self.data.deliver_to(device, resident=fits_on(device, self.data.bytes))
        weights_seed, rows_seed, self._noise_seed = np.random.SeedSequence(settings.seed).generate_state(3).tolist()
        sizes = self.data.observation_scaler.size, self.data.action_scaler.field.size
        generator = torch.Generator().manual_seed(weights_seed)
        self.algorithm = ALGORITHMS[settings.algorithm](settings, *sizes, generator).to(device)
        self.policy = Policy(self.algorithm.actor, self.data.observation_scaler, self.data.action_scaler)

        self._rows = torch.Generator().manual_seed(rows_seed)
        # A CUDA graph advances the device's default generator on each replay, and no other.
        self._noise = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.Generator()
        self._noise.manual_seed(self._noise_seed)
        self._update: Callable[..., Tensor] = self._eager_update
        if device.type == "cuda":
            from tensordict.nn import CudaGraphModule

            self._update = CudaGraphModule(self._eager_update, warmup=3, device=device)

        self.step = 0
        self._names: list[str] = []
        self._sums = torch.zeros((), dtype=torch.float64, device=device)
        self._count = 0

    def update(self) -> None:
        self._sums = self._sums + self._update(*self.data.sample(self.settings.batch_size, self._rows)).double()
        self._count += 1
        self.step += 1

    def _eager_update(self, *columns: Tensor) -> Tensor:
        metrics = self.algorithm.update(Batch(*columns), self._noise)
        self._names = list(metrics)
        return torch.stack(list(metrics.values()))

    def take_means(self) -> dict[str, float]:
        """Each metric's mean over the updates since the last call."""
        means = dict(zip(self._names, (self._sums / self._count).tolist(), strict=True))
        self._sums, self._count = self._sums.new_zeros(()), 0
        return means

    def non_finite(self, weights: bool) -> str | None:
        """The name of a metric that is no longer finite, or with `weights` of such a tensor; None if all is well."""
        tensors = dict(zip(self._names, self._sums.view(-1), strict=False))
        if weights:
            tensors |= self.algorithm.state_dict()
        return next((name for name, tensor in tensors.items() if not tensor.isfinite().all()), None)

    def state(self) -> tuple[dict[str, Tensor], dict[str, object]]:
        tensors = self.algorithm.state_dict(prefix="algorithm.") | {
            "rows": self._rows.get_state(),
            f"noise.{self.device.type}": self._noise.get_state(),
            "sums": self._sums,
        }
        return tensors, {"step": self.step, "metric_names": self._names, "metric_count": self._count}

    def restore(self, tensors: dict[str, Tensor], record: dict) -> None:
        self.algorithm.load_state_dict(below("algorithm.", tensors))
        self.step, self._names, self._count = record["step"], record["metric_names"], record["metric_count"]
        self._sums = tensors["sums"].to(self.device)
        self._rows.set_state(tensors["rows"])
        if (noise := tensors.get(f"noise.{self.device.type}")) is not None:
            self._noise.set_state(noise)
        else:  # Saved on another kind of device, whose generator is another algorithm.
            self._noise.manual_seed(self._noise_seed + self.step)


def below(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
