"""A store as a TorchRL replay buffer."""

from tensordict import TensorDictBase
from torchrl.data import ImmutableDatasetWriter, TensorDictReplayBuffer, TensorStorage

from offline_rl._data.store import Store


def replay_buffer(store: Store, **options: object) -> TensorDictReplayBuffer:
    steps: TensorDictBase = store.steps()
    return TensorDictReplayBuffer(storage=TensorStorage(steps), writer=ImmutableDatasetWriter(), **options)
