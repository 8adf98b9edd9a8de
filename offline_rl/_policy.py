"""A policy: an actor with its scalers, from raw observations to actions in the environment's units."""

import collections
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from offline_rl._config.spaces import SpaceField
from offline_rl._nets.heads import ACTORS, Actor
from offline_rl._nets.scalers import ActionScaler, ObservationScaler, shapes_of
from offline_rl._nets.tensor_files import load_tensors, save_tensors

FORMAT_VERSION = 1


class History:
    """An episode's newest observations, as an array for each field. Its first stands in for those before it."""

    def __init__(self, first: list[np.ndarray], frames: int) -> None:
        self.frames = collections.deque([first] * frames, maxlen=frames)

    def add(self, arrays: list[np.ndarray]) -> None:
        self.frames.append(arrays)

    @property
    def newest(self) -> list[np.ndarray]:
        return self.frames[-1]

    def seen(self) -> list[np.ndarray]:
        """What the policy takes, for each field."""
        return self.newest if len(self.frames) == 1 else list(map(np.stack, zip(*self.frames, strict=True)))


class PolicyModule(nn.Module):
    def __init__(self, actor: Actor, observation_scaler: ObservationScaler, action_scaler: ActionScaler) -> None:
        super().__init__()
        self.actor, self.observation_scaler, self.action_scaler = actor, observation_scaler, action_scaler

    def forward(self, *arrays: Tensor) -> Tensor:
        """One [B, *shape] or [B, frames, *shape] tensor for each observation field -> the deterministic actions."""
        return self.action_scaler.from_unit(self.actor.act(self.observation_scaler(arrays)))

    def arrays_of(self, observation: Any) -> list[np.ndarray]:
        """A copy of each field of an observation, as an environment gives it."""
        fields = self.observation_scaler.fields
        return [np.array(field.pick(observation), dtype=field.dtype).reshape(field.shape) for field in fields]

    def new_history(self, first: Any) -> History:
        return History(self.arrays_of(first), self.observation_scaler.frames)

    def stack(self, histories: Sequence[History]) -> list[Tensor]:
        """The arguments of `forward`."""
        fields = zip(*(history.seen() for history in histories), strict=True)
        return [torch.from_numpy(np.array(arrays)).to(self.action_scaler.low.device) for arrays in fields]

    @property
    def kind(self) -> str:
        return next(name for name, kind in ACTORS.items() if type(self.actor) is kind)

    def card(self, step: int) -> dict[str, Any]:
        """All that is needed, beside the weights, to build it again."""
        return {
            "step": step,
            "actor": self.kind,
            "width": self.actor.width,
            "layers": self.actor.layers,
            "frames": self.observation_scaler.frames,
            "observations": [field.model_dump() for field in self.observation_scaler.fields],
            "action": self.action_scaler.field.model_dump(),
        }


def save_policy(path: Path, weights: dict[str, Tensor], card: dict[str, Any]) -> None:
    save_tensors(path, weights, card, FORMAT_VERSION)


def read_policy(path: Path) -> tuple[PolicyModule, int]:
    """The policy, on the CPU, and the update that it was saved at."""
    weights, card = load_tensors(path, FORMAT_VERSION)
    observations = ObservationScaler([SpaceField.model_validate(one) for one in card["observations"]], card["frames"])
    actions = ActionScaler(SpaceField.model_validate(card["action"]))
    actor = ACTORS[card["actor"]](shapes_of(observations, actions), card["width"], card["layers"])
    policy = PolicyModule(actor, observations, actions)
    policy.load_state_dict(weights)
    return policy.requires_grad_(False), card["step"]
