"""A policy's file: its weights, and a card from which a built-in actor can be built again with no other code."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from offline_rl._core.tensor_files import load_tensors, save_tensors
from offline_rl._policy.policy import PolicyModule
from offline_rl._policy.scalers import ActionScaler, ObservationScaler, spaces_of
from offline_rl._schema.spaces import SpaceField
from offline_rl.nets import (
    MLP,
    Actor,
    Architecture,
    CategoricalActor,
    DeterministicActor,
    DiscreteCritics,
    GaussianActor,
    Spaces,
    SquashedGaussianActor,
)

FORMAT_VERSION = 2
CUSTOM = "custom"
_KNOWN_PACKAGES = {"offline_rl.nets", "torch.nn.modules"}
ACTORS: dict[str, Any] = {
    "deterministic": DeterministicActor,
    "squashed_gaussian": SquashedGaussianActor,
    "gaussian": GaussianActor,
    "categorical": CategoricalActor,
    "greedy": DiscreteCritics,
}


def kind_of(actor: Actor) -> str:
    return next((name for name, kind in ACTORS.items() if type(actor) is kind), CUSTOM)


def card_of(policy: PolicyModule, step: int) -> dict[str, Any]:
    actor: Any = policy.actor
    card = {
        "step": step,
        "actor": CUSTOM,
        "frames": policy.observation_scaler.frames,
        "observations": [field.model_dump() for field in policy.observation_scaler.fields],
        "actions": [field.model_dump() for field in policy.action_scaler.fields],
    }
    if _is_built_in(actor, policy.spaces):
        shape = {key: getattr(actor.architecture, key) for key in ("width", "layers", "activation", "layer_norm")}
        card |= {"actor": kind_of(actor), "members": actor.members} | shape
    return card


def _is_built_in(actor: Any, spaces: Spaces) -> bool:
    """A user may also have put a module of their own inside one of our actors."""
    if kind_of(actor) == CUSTOM or actor.spaces != spaces or actor.architecture.body or actor.architecture.encoder:
        return False
    kinds = {type(part).__module__.rpartition(".")[0] for part in actor.modules()}
    expected = {"body", "encoder"} if spaces.images else {"body"}
    return type(actor.body) is MLP and set(dict(actor.named_children())) == expected and kinds <= _KNOWN_PACKAGES


def _built_in(kind: str, spaces: Spaces, architecture: Architecture, members: int) -> Actor:
    return ACTORS[kind](spaces, architecture, *([members] if kind == "greedy" else []))


def save_policy(path: Path, weights: Mapping[str, Tensor], card: dict[str, Any]) -> None:
    save_tensors(path, weights, card, FORMAT_VERSION)


def read_policy(path: Path, custom_actor: Callable[[Spaces], Actor] | None = None) -> tuple[PolicyModule, int]:
    """The policy, on the CPU, and the update that it was saved at. `custom_actor` is called only if it is needed."""
    weights, card = load_tensors(path, FORMAT_VERSION)
    if card["format_version"] == 1:
        weights = renamed_from_format_1(weights)
        card |= {"actions": [card["action"]], "activation": "relu", "layer_norm": False, "members": 1}
    observations = ObservationScaler([SpaceField.model_validate(one) for one in card["observations"]], card["frames"])
    actions = ActionScaler([SpaceField.model_validate(one) for one in card["actions"]])
    spaces = spaces_of(observations, actions)
    with torch.random.fork_rng(devices=[]):
        if card["actor"] != CUSTOM:
            architecture = Architecture(card["width"], card["layers"], card["activation"], card["layer_norm"])
            actor = _built_in(card["actor"], spaces, architecture, card["members"])
        else:
            assert custom_actor
            actor = custom_actor(spaces)
    policy = PolicyModule(actor, observations, actions)
    load_weights(policy, weights)
    return policy.requires_grad_(False).eval(), card["step"]


def weights_of(module: torch.nn.Module) -> dict[str, Tensor]:
    """Every parameter and buffer, each once. Unlike `state_dict`, this holds nothing but tensors."""
    return dict(module.named_parameters()) | dict(module.named_buffers())


@torch.no_grad()
def load_weights(module: torch.nn.Module, weights: Mapping[str, Tensor]) -> None:
    """In place, since optimisers and CUDA graphs refer to the tensors. Raises ValueError if they do not fit."""
    own = weights_of(module)
    for name in own.keys() | weights.keys():
        if name not in own or name not in weights or own[name].shape != weights[name].shape:
            raise ValueError(f"the weights {name} do not fit the networks")
    for name, tensor in own.items():
        tensor.copy_(weights[name])


def renamed_from_format_1(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Format 1 numbered an MLP's tensors itself, and kept a normalisation with the layer before it."""
    renamed = {}
    for name, tensor in weights.items():
        if match := re.fullmatch(r"(.*)mlp\.(weight|bias|gain|offset)(\d+)", name):
            network, kind, layer = match[1], match[2], int(match[3])
            name = f"{network}body.layers.{layer + (kind in ('gain', 'offset'))}.{kind}"
            tensor = tensor.reshape(len(tensor), 1, -1) if kind == "bias" else tensor
        renamed[name] = tensor
    return renamed
