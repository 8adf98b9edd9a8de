"""Critics: ensembles of action-value networks."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from offline_rl.nets.actors import Actor, chosen
from offline_rl.nets.mlp import MLP, frozen, only_member
from offline_rl.nets.network import Architecture, Network
from offline_rl.nets.spaces import Spaces

# From this many members of this width, a backward pass through all costs more than sorting the rows.
MANY = 6
WIDE = 128


class Critics(Network):
    """K networks Q(s, a) for continuous actions. `options` are `Network`'s."""

    def __init__(self, spaces: Spaces, architecture: Architecture, members: int = 2, **options: Any) -> None:
        super().__init__(spaces, architecture, 1, members=members, extra_inputs=spaces.action_size, **options)

    def forward(self, observation: Tensor, action: Tensor, *, per_member: bool = False) -> Tensor:
        """observation [B, S], action [B, A] -> [K, B]. With `per_member`, both have a leading K."""
        return self.outputs(observation, self.spaces.snap(observation, action), per_member=per_member).squeeze(-1)

    def lowest(self, observation: Tensor, action: Tensor) -> Tensor:
        """The lowest member's Q, [B], whose gradient reaches the action and not the weights."""
        is_large = self.members >= MANY and self.architecture.width >= WIDE and isinstance(self.body, MLP)
        is_traced = torch._C._are_functorch_transforms_active() or is_in_torch_dispatch_mode()
        if is_traced or not (is_large and action.is_cpu):
            with frozen(self):
                return self(observation, action).min(dim=0).values
        # Only one member has a gradient for a row, so the others need no backward pass.
        inputs = torch.cat([self.features(observation).detach(), self.spaces.snap(observation, action)], dim=-1)
        with torch.no_grad():
            members, order = self.body(inputs)[..., 0].min(dim=0).indices.sort(stable=True)
        used, counts = members.unique_consecutive(return_counts=True)
        parts = []
        for member, rows in zip(used.tolist(), inputs[order].split(counts.tolist()), strict=True):
            with only_member(self.body, member):
                parts.append(self.body(rows)[0, :, 0])
        return torch.cat(parts)[order.argsort()]

    def score(self, observation: Tensor, actions: Tensor) -> Tensor:
        """Several actions at each state: observation [B, S], actions [B, M, A] or [K, B, M, A] -> [K, B, M]."""
        states = self.features(observation)[:, None].expand(*actions.shape[:-1], -1)
        pairs = torch.cat([states, self.spaces.snap(observation[:, None], actions)], dim=-1)
        return self.body(pairs.flatten(-3, -2)).view(-1, *actions.shape[-3:-1])


class DiscreteCritics(Network, Actor):
    """K networks with a value for each choice. As an actor, it takes the legal choice with the highest mean value."""

    def __init__(self, spaces: Spaces, architecture: Architecture, members: int = 1, **options: Any) -> None:
        super().__init__(spaces, architecture, spaces.action_size, members=members, **options)

    def forward(self, observation: Tensor, action: Tensor, *, per_member: bool = False) -> Tensor:
        """observation [B, S], action [B] -> [K, B]. With `per_member`, both have a leading K."""
        return chosen(self.outputs(observation, per_member=per_member), action)

    def values(self, observation: Tensor) -> Tensor:
        """[B, S] -> [K, B, N], with illegal choices far below the others."""
        return self.spaces.legal_only(observation, self.outputs(observation))

    def act(self, observation: Tensor) -> Tensor:
        values = self.values(observation)
        return (values[0] if self.members == 1 else values.mean(dim=0)).argmax(dim=-1)


def critics_for(
    spaces: Spaces, architecture: Architecture, members: int = 2, **options: Any
) -> Critics | DiscreteCritics:
    """Whichever kind suits the actions."""
    kind = DiscreteCritics if spaces.discrete else Critics
    return kind(spaces, architecture, members, **options)
