"""Limits on a continuous action: on its change in a step, and on its distance from the logging policy's."""

import torch
from torch import Tensor, nn

from offline_rl.nets.actors import DeterministicActor
from offline_rl.nets.network import Architecture
from offline_rl.nets.spaces import Spaces

WHOLE_RANGE = 2.0


class ActionLimits(nn.Module):
    change: Tensor
    distance: Tensor
    """Both are in half-ranges, for each amount of the action."""

    def __init__(self, spaces: Spaces, logger_architecture: Architecture | None) -> None:
        """With an architecture it limits the distance, from a clone of the logging policy."""
        super().__init__()
        self.spaces = spaces
        self.amounts = spaces.action_size - sum(spaces.action_parts)
        self.logger = DeterministicActor(spaces, logger_architecture) if logger_architecture else None
        self.register_buffer("change", torch.full((self.amounts,), WHOLE_RANGE))
        self.register_buffer("distance", torch.full((self.amounts,), WHOLE_RANGE))

    def cloned(self, observation: Tensor) -> Tensor:
        """The logging policy's mean action. Given the last action, it would follow a policy wherever that went."""
        assert self.logger
        start = self.spaces.last_action_start
        if start is not None:
            places = torch.arange(observation.shape[-1], device=observation.device)
            observation = torch.where((places < start) | (places > start + self.amounts), observation, 0)
        return self.logger(observation)

    def forward(self, observation: Tensor, action: Tensor) -> Tensor:
        """The nearest action that is allowed. observation [..., S], action [..., A].

        The logging policy is held to the limit on change too, so some action always meets both limits.
        """
        amounts = action[..., : self.amounts]
        if self.logger:
            logged = self.within_change(observation, self.cloned(observation).detach()[..., : self.amounts])
            amounts = amounts.maximum(logged - self.distance).minimum(logged + self.distance)
        amounts = self.within_change(observation, amounts)
        return torch.cat([amounts, action[..., self.amounts :]], dim=-1) if self.spaces.action_parts else amounts

    def within_change(self, observation: Tensor, amounts: Tensor) -> Tensor:
        start = self.spaces.last_action_start
        if start is None:
            return amounts
        last = observation[..., start : start + self.amounts]
        is_known = observation[..., start + self.amounts, None] > 0.5
        return torch.where(is_known, amounts.maximum(last - self.change).minimum(last + self.change), amounts)
