"""A store as a TorchRL replay buffer."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchrl.data import ImmutableDatasetWriter, RandomSampler, TensorDictReplayBuffer, TensorStorage

from offline_rl._core.errors import OfflineRLError
from offline_rl._store.store import CHAIN_STOPS, Store, column_names


class _FrameStorage(TensorStorage):
    """Adds the next images, which the store holds only once."""

    def __init__(self, store: Store) -> None:
        super().__init__(store.steps())
        self._store = store
        self._row_numbers = torch.arange(store.manifest.transitions)

    def get(self, index: Any) -> Any:
        rows = self._row_numbers[index]
        data = super().get(index).copy()
        for field in self._store.manifest.observations:
            if field.kind == "image":
                frames = torch.from_numpy(self._store.next_observations(field, rows.numpy().reshape(-1)))
                (name,) = column_names("next/observation", [field])
                data[tuple(name.split("/"))] = frames.view(*rows.shape, *field.shape)
        return data


class _SequenceSampler(RandomSampler):
    """Every stretch of `length` consecutive steps is as likely as any other."""

    def __init__(self, store: Store, length: int) -> None:
        super().__init__()
        bounds = np.append(0, store.array(CHAIN_STOPS))
        if not isinstance(length, int) or not 1 <= length <= np.diff(bounds).max():
            raise OfflineRLError(
                f"sequence_length={length}, and the longest unbroken episode of {store.manifest.dataset_id} has "
                f"{np.diff(bounds).max()} steps. Choose a whole number from 1 to that."
            )
        counts = (np.diff(bounds) - length + 1).clip(min=0)
        self._totals = torch.tensor(counts.cumsum())
        self._offsets = torch.tensor(bounds[:-1] + counts - counts.cumsum())
        self._steps = torch.arange(length)

    def sample(self, storage: TensorStorage, batch_size: int) -> tuple[Tensor, dict[str, Tensor]]:
        numbers = torch.randint(int(self._totals[-1]), (batch_size,), generator=self._rng)
        starts = numbers + self._offsets[torch.searchsorted(self._totals, numbers, right=True)]
        return starts[:, None] + self._steps, {}


def replay_buffer(store: Store, sequence_length: int | None, **options: object) -> TensorDictReplayBuffer:
    if sequence_length is not None:
        if "sampler" in options:
            raise OfflineRLError("sequence_length brings its own sampler. Leave out one of the two.")
        options["sampler"] = _SequenceSampler(store, sequence_length)
    has_images = any(field.kind == "image" for field in store.manifest.observations)
    storage = _FrameStorage(store) if has_images else TensorStorage(store.steps())
    return TensorDictReplayBuffer(storage=storage, writer=ImmutableDatasetWriter(), **options)
