"""Transitions that an algorithm makes up, as with a learned model."""

import torch
from torch import Tensor, nn

from offline_rl._core.batch import Batch, as_tensordict
from offline_rl._core.errors import OfflineRLError
from offline_rl._core.random import Random
from offline_rl.nets import Spaces


class TransitionBuffer(nn.Module):
    """The newest `capacity` transitions. As an algorithm's attribute, it is saved with the run."""

    rows: Tensor
    added: Tensor
    """How many transitions it has been given."""

    def __init__(self, spaces: Spaces, capacity: int) -> None:
        super().__init__()
        self.discrete = spaces.discrete
        action_size = 1 if spaces.discrete else spaces.action_size
        self.sizes = [spaces.observation_size, action_size, 1, spaces.observation_size, 1]
        self.register_buffer("rows", torch.zeros(capacity, sum(self.sizes)))
        self.register_buffer("added", torch.zeros((), dtype=torch.int64))

    @torch.no_grad()
    def add(
        self, observation: Tensor, action: Tensor, reward: Tensor, next_observation: Tensor, discount: Tensor
    ) -> None:
        """Each has B rows, in a batch's units. `discount` is 0 where an episode terminates."""
        count = len(observation)
        if count > len(self.rows):
            raise OfflineRLError(f"{count:,} transitions do not fit in a buffer of {len(self.rows):,}. Make it larger.")
        parts = observation, action, reward, next_observation, discount
        columns = [part.reshape(count, size).to(self.rows.dtype) for part, size in zip(parts, self.sizes, strict=True)]
        places = (self.added + torch.arange(count, device=self.rows.device)) % len(self.rows)
        self.rows.index_put_((places,), torch.cat(columns, dim=1))
        self.added.add_(count)

    def sample(self, count: int, random: Random) -> Batch:
        """Uniformly, in a batch's layout. Add some transitions first: an empty buffer gives NaN."""
        held = self.added.clamp(1, len(self.rows))
        rows = self.rows[random.integers(2**53, count) % held].where(self.added > 0, torch.nan)
        observation, action, reward, next_observation, discount = rows.split(self.sizes, dim=1)
        return as_tensordict(
            {
                "observation": observation,
                "action": action[:, 0].long() if self.discrete else action,
                "next.observation": next_observation,
                "next.reward": reward,
                "next.terminated": discount == 0,
                "next.discount": discount,
            }
        )
