"""A policy's file: its weights, and a card from which a built-in actor can be built again with no other code.

A user's policy also stores its actions on some made-up observations. Whatever is loaded must repeat them.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from offline_rl._core.random import Stream
from offline_rl._core.tensor_files import save_tensors
from offline_rl._policy.past import Past
from offline_rl._policy.policy import PolicyModule
from offline_rl._policy.scalers import ActionScaler, ObservationScaler, Scalers
from offline_rl._schema.manifest import Lag
from offline_rl._schema.spaces import SpaceField
from offline_rl.nets import (
    Actor,
    Architecture,
    CategoricalActor,
    DeterministicActor,
    DiscreteCritics,
    GaussianActor,
    Spaces,
    SquashedGaussianActor,
)
from offline_rl.nets.limits import ActionLimits

FORMAT_VERSION = 3
EXPORT_FORMAT = "offline-rl policy"
"""Marks an export's card, and is the key under which the ONNX file holds a copy of it."""
EXPORT_FORMAT_VERSION = 3
CUSTOM = "custom"
PROBE = "probe_actions"
PROBE_ROWS = 32
ACTORS: dict[str, Any] = {
    "deterministic": DeterministicActor,
    "squashed_gaussian": SquashedGaussianActor,
    "gaussian": GaussianActor,
    "categorical": CategoricalActor,
    "greedy": DiscreteCritics,
}
_ARCHITECTURE_KEYS = ("width", "layers", "activation", "layer_norm")
_LOGGER_KEYS = ("width", "layers", "image_size")
_NOT_OF_THE_STRUCTURE = ("_parameters", "_buffers", "_modules", "training", "exploration_noise")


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
    if policy.past:
        card["lags"] = [lag.model_dump() for lag in policy.past.lags]
        card["with_last_action"] = policy.past.with_last_action
    if policy.limits:
        logger = policy.limits.logger
        card["limits"] = {"logger": logger and {key: getattr(logger.architecture, key) for key in _LOGGER_KEYS}}
    if kind_of(actor) == CUSTOM:
        return card
    built_in = card | {"actor": kind_of(actor), "members": actor.members}
    built_in |= {key: getattr(actor.architecture, key) for key in _ARCHITECTURE_KEYS}
    # A user may have put a module, a hook or another activation inside one of our actors.
    return built_in if _structure(built_in_actor(built_in, policy.spaces)) == _structure(actor) else card


def _structure(actor: nn.Module) -> str:
    attributes = [
        (name, type(part), [item for item in vars(part).items() if item[0] not in _NOT_OF_THE_STRUCTURE])
        for name, part in actor.named_modules()
    ]
    return repr([attributes, {name: tensor.shape for name, tensor in weights_of(actor).items()}])


def built_in_actor(card: Mapping[str, Any], spaces: Spaces) -> Actor:
    architecture = Architecture(*(card[key] for key in _ARCHITECTURE_KEYS))
    members = [card["members"]] if card["actor"] == "greedy" else []
    with torch.random.fork_rng(devices=[]):
        return ACTORS[card["actor"]](spaces, architecture, *members)


def scalers_of(card: Mapping[str, Any]) -> Scalers:
    """Without their statistics, which are among the weights."""
    observations = [SpaceField.model_validate(field) for field in card["observations"]]
    actions = [SpaceField.model_validate(field) for field in card["actions"]]
    past = None
    if "lags" in card:
        past = Past(list(map(Lag.model_validate, card["lags"])), card["with_last_action"], observations, actions)
    return Scalers(ObservationScaler(observations, card["frames"]), ActionScaler(actions), past)


def save_policy(path: Path, weights: Mapping[str, Tensor], card: dict[str, Any]) -> None:
    save_tensors(path, weights, card, FORMAT_VERSION)


def policy_with(actor: Actor, card: Mapping[str, Any], weights: Mapping[str, Tensor]) -> PolicyModule:
    scalers = scalers_of(card)
    limits = None
    if "limits" in card:
        logger = card["limits"]["logger"]
        with torch.random.fork_rng(devices=[]):
            limits = ActionLimits(scalers.spaces, logger and Architecture(**logger))
    policy = PolicyModule(actor, scalers, limits)
    load_weights(policy, {name: tensor for name, tensor in weights.items() if name != PROBE})
    return policy.requires_grad_(False).eval()


@torch.no_grad()
def probe_actions(policy: PolicyModule) -> Tensor | None:
    """Its actor's actions on fixed observations, [rows, size]. None if it draws from torch's own generator."""
    stream = Stream(0, policy.device)
    scales = torch.linspace(0.25, 4, PROBE_ROWS, device=policy.device)[:, None]
    observation = scales * stream.at(0).normal(PROBE_ROWS, policy.spaces.observation_size)
    actions = []
    with torch.random.fork_rng(devices=[]):
        for _ in range(2):
            memory = {name: part.to(policy.device) for name, part in policy.actor.initial_state(PROBE_ROWS).items()}
            action, _ = policy.actor.step(observation, torch.zeros_like(scales[:, 0]), memory, stream.at(1), False)
            actions.append(action.reshape(PROBE_ROWS, -1).float().cpu())
    return actions[0] if torch.equal(*actions) else None


def share_of_other_actions(policy: PolicyModule, weights: Mapping[str, Tensor], tolerance: float) -> float:
    """The share of the stored probe's rows in which the policy acts otherwise, by this share of the largest action."""
    actions = probe_actions(policy) if PROBE in weights else None
    if actions is None:
        return float(PROBE in weights)
    errors = (actions - weights[PROBE]).abs().amax(dim=1)
    return (errors > tolerance * weights[PROBE].abs().max()).float().mean().item()


def weights_of(module: nn.Module) -> dict[str, Tensor]:
    """Every parameter and buffer, each once. Unlike `state_dict`, this holds nothing but tensors."""
    return dict(module.named_parameters()) | dict(module.named_buffers())


@torch.no_grad()
def load_weights(module: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """In place, since optimisers and CUDA graphs refer to the tensors. Raises ValueError if they do not fit."""
    live = weights_of(module)
    for name in live.keys() | weights.keys():
        if name not in live or name not in weights or live[name].shape != weights[name].shape:
            raise ValueError(f"the weights {name} do not fit the networks")
    for name, tensor in live.items():
        tensor.copy_(weights[name])
