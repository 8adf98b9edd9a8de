"""The modules that an export traces, and the inputs and outputs that its card lists for them."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from offline_rl._core.errors import OfflineRLError
from offline_rl._core.random import Random
from offline_rl._policy.files import kind_of
from offline_rl._policy.policy import HISTORY, LAST_ACTION, PolicyModule
from offline_rl._schema.codec import element_labels, element_offsets
from offline_rl._schema.manifest import Manifest
from offline_rl._schema.spaces import choices_of
from offline_rl.nets.actors import GOAL

Port = dict[str, Any]
"""An input or an output, as the card lists it."""
# For each stochastic actor: its further outputs, and how to draw an action from them.
SAMPLING = {
    "gaussian": (["mean", "std"], "clip(mean + std * normal(), low, high)"),
    "squashed_gaussian": (["mean", "std"], "low + (high - low) * (1 + tanh(mean + std * normal())) / 2"),
    "categorical": (["probabilities"], "low + choice(probabilities)"),
}


@dataclasses.dataclass(frozen=True)
class Program:
    module: nn.Module
    inputs: list[Port]
    outputs: list[Port]
    sampling: str | None = None


def program_of(policy: PolicyModule, dataset: Manifest, stochastic: bool) -> Program:
    """A program that takes and gives values as the store holds them. Its module first takes which rows were seen."""
    frames = policy.observation_scaler.frames
    inputs = []
    for field in policy.observation_scaler.fields:
        shape = (frames, *field.shape) if frames > 1 else field.shape
        inputs.append(_port(field.label("observation"), field.dtype, shape, dataset.element_names.get("observation")))
    outputs = []
    for field in policy.action_scaler.fields:
        dtype = "int64" if choices_of(field) else "float32"
        outputs.append(_port(field.label("action"), dtype, field.shape, dataset.element_names.get("action")))
    if stochastic:
        return _with_distribution(policy, inputs, outputs)
    if policy.is_plain:
        return Program(_Plain(policy), inputs, outputs)
    if policy.actor.takes_goal and dataset.coding:
        raise OfflineRLError("An export cannot recode a goal as the import did. Use `offline_rl.load_policy`.")
    return _with_state(policy, dataset, inputs, outputs)


def _port(name: str, dtype: str, shape: Sequence[int], columns: list[str] | None = None) -> Port:
    return {"name": name, "dtype": dtype, "shape": ["batch", *shape], "columns": columns}


def _with_distribution(policy: PolicyModule, inputs: list[Port], outputs: list[Port]) -> Program:
    kind = kind_of(policy.actor)
    actions = policy.action_scaler
    if policy.limits or policy.past:
        raise OfflineRLError("A drawn action would escape the policy's limits and memory. Leave out --stochastic.")
    if kind not in SAMPLING:
        raise OfflineRLError(f"The policy is {kind}, with no distribution to export. Leave out --stochastic.")
    if len(actions.fields) > 1 or len(actions.parts) > actions.discrete:
        raise OfflineRLError("The policy has an action of several parts. Leave out --stochastic.")
    names, sampling = SAMPLING[kind]
    port = _port("", "float32", [actions.size]) if actions.discrete else outputs[0]
    return Program(_WithDistribution(policy), inputs, outputs + [port | {"name": name} for name in names], sampling)


class _Plain(nn.Module):
    def __init__(self, policy: PolicyModule) -> None:
        super().__init__()
        self.policy = policy

    def forward(self, is_seen: Tensor, *arrays: Tensor) -> tuple[Tensor, ...]:
        actions = self.policy(*arrays)
        return actions if isinstance(actions, tuple) else (actions,)


class _WithDistribution(_Plain):
    def forward(self, is_seen: Tensor, *arrays: Tensor) -> tuple[Tensor, ...]:
        scaler = self.policy.action_scaler
        action = self.policy(*arrays)
        distribution = self.policy.actor(self.policy.observation_scaler(arrays))
        kind = kind_of(self.policy.actor)
        if kind == "categorical":
            return action, distribution.exp()
        mean, log_std = distribution
        std = log_std.exp().expand_as(mean)
        if kind == "gaussian":
            (mean,) = scaler.from_unit(mean)
            std = std * (scaler.high - scaler.low) / 2
        return action, mean.reshape(action.shape), std.reshape(action.shape)


def _with_state(policy: PolicyModule, dataset: Manifest, inputs: list[Port], outputs: list[Port]) -> Program:
    module = _WithState(
        policy, [offset for field in dataset.actions for offset in element_offsets(dataset, "action", field)]
    )
    if policy.actor.takes_goal:
        inputs += [port | {"name": port["name"].replace("observation", GOAL, 1)} for port in inputs]
    if not policy.actor.is_plain:
        inputs.append(_port("reward", "float32", ()))
    for key, (first,) in module.first_state.items():
        name = key.removeprefix("actor.")
        port = _port("", str(first.dtype).removeprefix("torch."), first.shape)
        initial: Any = first.flatten()[0].item() if len(first.unique()) == 1 else first.tolist()
        if key == LAST_ACTION:
            port["columns"] = [label for field in dataset.actions for label in element_labels(dataset, "action", field)]
            port["dtype"] = "float32" if module.offsets is None else "float64"
            initial = None  # JSON has no NaN, and NumPy reads this as one.
        inputs.append(port | {"name": f"state/{name}", "initial": initial})
        outputs.append(port | {"name": f"next_state/{name}"})
    for number, (distribution, shape) in enumerate(module.draws):
        inputs.append(_port(f"noise/{number}", "float32", shape) | {"distribution": distribution})
    return Program(module, inputs, outputs)


class GivenRandom(Random):
    """Serves tensors that the caller drew. With none, it notes which are asked for."""

    def __init__(self, given: list[Tensor] | None) -> None:
        self.given = given
        self.asked: list[tuple[str, tuple[int, ...]]] = []

    def _next(self, distribution: str, shape: tuple[int, ...]) -> Tensor:
        if self.given is not None:
            return self.given.pop(0)
        self.asked.append((distribution, shape))
        return torch.full(shape, 0.5)

    def normal(self, *shape: int) -> Tensor:
        return self._next("normal", shape)

    def uniform(self, *shape: int, low: float = 0, high: float = 1) -> Tensor:
        return low + (high - low) * self._next("uniform", shape)

    def integers(self, count: int, *shape: int) -> Tensor:
        return (count * self.uniform(*shape)).long().clamp(max=count - 1)


class _WithState(nn.Module):
    """From the observation, any goal, the last reward, the state and any noise, to the action and the next state."""

    offsets: Tensor | None

    def __init__(self, policy: PolicyModule, action_offsets: Sequence[float]) -> None:
        super().__init__()
        self.policy = policy
        kept = ("actor.", LAST_ACTION, HISTORY)  # The caller stacks the frames.
        self.first_state = {key: first for key, first in policy.initial_state(1).items() if key.startswith(kept)}
        if policy.actor.takes_goal:
            del self.first_state[f"actor.{GOAL}"]
        has_offsets = policy.past and any(action_offsets)
        self.register_buffer("offsets", torch.tensor(action_offsets, dtype=torch.float64) if has_offsets else None)
        random = GivenRandom(None)
        rows = 7
        flat = torch.zeros(rows, policy.spaces.observation_size)
        policy.actor.step(flat, torch.zeros(rows), policy.actor.initial_state(rows), random, False)
        if any(shape[:1] != (rows,) for _, shape in random.asked):
            raise OfflineRLError("The policy draws noise whose first dimension is not the batch. Draw it per row.")
        self.draws = [(distribution, shape[1:]) for distribution, shape in random.asked]

    def forward(self, is_seen: Tensor, *arrays: Tensor) -> tuple[Tensor, ...]:
        policy = self.policy
        scaler = policy.observation_scaler
        given = iter(arrays)
        flat = scaler([next(given) for _ in scaler.fields])
        state = {f"actor.{GOAL}": scaler([next(given) for _ in scaler.fields])} if policy.actor.takes_goal else {}
        reward = torch.zeros_like(flat[:, 0]) if policy.actor.is_plain else next(given)
        state |= {key: next(given) for key in self.first_state}
        if self.offsets is not None:
            state[LAST_ACTION] = (state[LAST_ACTION] - self.offsets).float()
        flat = policy.with_past(flat, state)
        actions, state = policy.decide(flat, reward, state, GivenRandom(list(given)), is_seen=is_seen)
        if self.offsets is not None:
            state[LAST_ACTION] = state[LAST_ACTION].double() + self.offsets
        return *actions, *(state[key] for key in self.first_state)
