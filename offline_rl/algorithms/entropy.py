"""The losses of an actor with a learned entropy bonus (Haarnoja et al. 2018), which several algorithms share."""

from torch import Tensor

from offline_rl._core.values import Positive
from offline_rl._settings.schema import ActorSettings
from offline_rl.algorithms.base import Losses


class EntropySettings(ActorSettings):
    initial_entropy_weight: Positive = 1
    """Weight of the actor's entropy bonus at the start; it is then learned."""


def soft_actor_losses(objective: Tensor, log_density: Tensor, log_weight: Tensor, action_size: int) -> Losses:
    """The actor raises `objective` [B] plus its entropy, whose weight is steered towards an entropy of -action_size."""
    weight, entropy = log_weight.detach().exp(), -log_density.mean()
    losses = {
        "actor_loss": -weight * entropy - objective.mean(),
        "entropy_weight_loss": log_weight * (entropy.detach() + action_size),
    }
    return losses, {"entropy": entropy.detach(), "entropy_weight": weight}
