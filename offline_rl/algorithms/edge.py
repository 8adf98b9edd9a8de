"""Turning a policy back before it leaves the logged ranges, where its guard would hand back control.

A critic knows nothing past the log's edge, so a slope that leads there never ends. A model of one step says where an
action leads, and what lies in a tail of the batch costs the square of its depth, in lengths of that tail.
"""

import math

import torch
from torch import Tensor, nn

from offline_rl._core.batch import Batch
from offline_rl.nets import Architecture, Network, Spaces, frozen

TAIL_SHARE = 0.05
NARROWEST_TAIL = 0.2  # In standard deviations.
TINY = 1e-6


class Edge(nn.Module):
    def __init__(self, spaces: Spaces, architecture: Architecture) -> None:
        super().__init__()
        self.size = spaces.vector_size
        self.change = Network(spaces, architecture, self.size, extra_inputs=spaces.action_size, last_gain=0.1)

    def after(self, observation: Tensor, action: Tensor) -> Tensor:
        """The next observation's numbers."""
        return observation[:, : self.size] + self.change(observation, action)[0]

    def loss(self, batch: Batch) -> Tensor:
        errors = self.after(batch["observation"], batch["action"]) - batch["after_one_step"][:, : self.size]
        return (errors * batch["goes_on"]).square().mean()

    def slopes(self, batch: Batch, action: Tensor) -> Tensor:
        """The cost's gradient by the action. [B, A]."""
        observation = batch["observation"]
        numbers = observation[:, : self.size]
        count = math.ceil(TAIL_SHARE * len(numbers))
        highest = numbers.topk(count, dim=0).values
        lowest = numbers.topk(count, dim=0, largest=False).values
        narrowest = NARROWEST_TAIL * numbers.std(dim=0, correction=0) + TINY
        upper_tail = highest[0] - highest[-1]
        lower_tail = lowest[-1] - lowest[0]

        def cost(at: Tensor) -> Tensor:
            after = self.after(observation, at)
            # An end at which many rows rest, as a stock does at 0 or a flag at 1, is a wall and no edge.
            above = (after - highest[-1]).relu() * (upper_tail > 0) / upper_tail.maximum(narrowest)
            below = (lowest[-1] - after).relu() * (lower_tail > 0) / lower_tail.maximum(narrowest)
            return (above + below).square().sum() / 2

        with frozen(self):
            return torch.func.grad(cost)(action)
