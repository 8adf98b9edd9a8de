"""A policy: an actor with its scalers, from raw observations to actions in the environment's units."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from offline_rl._config.spaces import SpaceField
from offline_rl._nets.heads import ACTORS, Actor
from offline_rl._nets.scalers import ActionScaler, ObservationScaler
from offline_rl._nets.tensor_files import load_tensors, save_tensors

FORMAT_VERSION = 1


class Policy(nn.Module):
    def __init__(self, actor: Actor, observation_scaler: ObservationScaler, action_scaler: ActionScaler) -> None:
        super().__init__()
        self.actor, self.observation_scaler, self.action_scaler = actor, observation_scaler, action_scaler

    def forward(self, *arrays: Tensor) -> Tensor:
        """One [B, *shape] tensor for each observation field -> the deterministic actions."""
        return self.action_scaler.from_unit(self.actor.act(self.observation_scaler(arrays)))

    def stack(self, observations: Sequence[Any]) -> list[Tensor]:
        """Observations as an environment gives them -> the arguments of `forward`."""
        device = self.action_scaler.low.device
        return [
            torch.from_numpy(np.array([field.pick(one) for one in observations], dtype=field.dtype)).to(device)
            for field in self.observation_scaler.fields
        ]

    def card(self, step: int) -> dict[str, Any]:
        """All that is needed, beside the weights, to build it again."""
        return {
            "step": step,
            "actor": next(name for name, kind in ACTORS.items() if isinstance(self.actor, kind)),
            "sizes": self.actor.sizes,
            "observations": [field.model_dump() for field in self.observation_scaler.fields],
            "action": self.action_scaler.field.model_dump(),
        }


def save_policy(path: Path, weights: dict[str, Tensor], card: dict[str, Any]) -> None:
    save_tensors(path, weights, card, FORMAT_VERSION)


def read_policy(path: Path) -> tuple[Policy, int]:
    """The policy, on the CPU, and the update that it was saved at."""
    weights, card = load_tensors(path, FORMAT_VERSION)
    policy = Policy(
        ACTORS[card["actor"]](**card["sizes"]),
        ObservationScaler([SpaceField.model_validate(field) for field in card["observations"]]),
        ActionScaler(SpaceField.model_validate(card["action"])),
    )
    policy.load_state_dict(weights)
    return policy.requires_grad_(False), card["step"]
