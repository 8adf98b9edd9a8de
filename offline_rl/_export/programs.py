"""The modules that an export traces, and the inputs and outputs that its card lists for them."""

import dataclasses
from typing import Any

import torch
from torch import Tensor, nn

from offline_rl._core.errors import OfflineRLError
from offline_rl._core.random import Random
from offline_rl._policy.files import kind_of
from offline_rl._policy.policy import PolicyModule
from offline_rl._schema.manifest import Manifest
from offline_rl._schema.spaces import choices_of
from offline_rl.nets.actors import GOAL

Port = dict[str, Any]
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
    frames, actions = policy.observation_scaler.frames, policy.action_scaler
    stack = [frames] if frames > 1 else []
    inputs = [
        _port(field.label("observation"), field.dtype, [*stack, *field.shape], dataset.element_names.get("observation"))
        for field in policy.observation_scaler.fields
    ]
    outputs = [
        _port(f.label("action"), "int64" if choices_of(f) else "float32", f.shape, dataset.element_names.get("action"))
        for f in actions.fields
    ]
    if stochastic:
        return _with_distribution(policy, inputs, outputs)
    if policy.actor.is_plain:
        return Program(policy, inputs, outputs)
    module = _WithState(policy)
    if policy.actor.takes_goal and dataset.coding:
        raise OfflineRLError("An export cannot recode a goal as the import did. Use `offline_rl.load_policy`.")
    goals = [
        port | {"name": port["name"].replace("observation", GOAL, 1)} for port in inputs if policy.actor.takes_goal
    ]
    state = [
        _port(f"state/{name}", str(one.dtype).removeprefix("torch."), one.shape[1:]) | {"initial": _initial(one[0])}
        for name, one in module.first_state.items()
    ]
    noise = [
        _port(f"noise/{n}", "float32", shape) | {"distribution": kind} for n, (kind, shape) in enumerate(module.draws)
    ]
    following = [_port(f"next_{port['name']}", port["dtype"], port["shape"][1:]) for port in state]
    return Program(module, [*inputs, *goals, _port("reward", "float32", ()), *state, *noise], [*outputs, *following])


def _port(name: str, dtype: str, shape: Any, columns: list[str] | None = None) -> Port:
    return {"name": name, "dtype": dtype, "shape": ["batch", *shape], "columns": columns}


def _initial(values: Tensor) -> Any:
    """One number where all are equal."""
    return values.flatten()[0].item() if len(values.unique()) == 1 else values.tolist()


def _with_distribution(policy: PolicyModule, inputs: list[Port], outputs: list[Port]) -> Program:
    kind, actions = kind_of(policy.actor), policy.action_scaler
    if kind not in SAMPLING or len(actions.fields) > 1 or len(actions.parts) > actions.discrete:
        fault = (
            f"is {kind}, with no distribution to export" if kind not in SAMPLING else "has an action of several parts"
        )
        raise OfflineRLError(f"The policy {fault}. Leave out --stochastic.")
    names, sampling = SAMPLING[kind]
    form = {"dtype": "float32"} | ({"shape": ["batch", actions.size], "columns": None} if actions.discrete else {})
    further = [outputs[0] | form | {"name": name} for name in names]
    return Program(_WithDistribution(policy), inputs, [*outputs, *further], sampling)


class _WithDistribution(nn.Module):
    def __init__(self, policy: PolicyModule) -> None:
        super().__init__()
        self.policy, self.kind = policy, kind_of(policy.actor)

    def forward(self, *arrays: Tensor) -> tuple[Tensor, ...]:
        scaler = self.policy.action_scaler
        found, shape = self.policy.actor(self.policy.observation_scaler(arrays)), (-1, *scaler.fields[0].shape)
        if self.kind == "categorical":
            return *scaler.from_unit(found.argmax(dim=-1)), found.exp()
        mean, std = found[0], found[1].exp().expand_as(found[0])
        if self.kind == "squashed_gaussian":
            return *scaler.from_unit(mean.tanh()), mean.reshape(shape), std.reshape(shape)
        return *scaler.from_unit(mean), *scaler.from_unit(mean), (std * (scaler.high - scaler.low) / 2).reshape(shape)


class _GivenRandom(Random):
    """Serves tensors that the caller drew. With none, it notes which are asked for."""

    def __init__(self, given: list[Tensor] | None) -> None:
        self.given, self.asked = given, list[tuple[str, tuple[int, ...]]]()

    def _next(self, kind: str, shape: tuple[int, ...]) -> Tensor:
        if self.given is not None:
            return self.given.pop(0)
        self.asked.append((kind, shape))
        return torch.full(shape, 0.5)

    def normal(self, *shape: int) -> Tensor:
        return self._next("normal", shape)

    def uniform(self, *shape: int, low: float = 0, high: float = 1) -> Tensor:
        return low + (high - low) * self._next("uniform", shape)

    def integers(self, count: int, *shape: int) -> Tensor:
        return (count * self.uniform(*shape)).long().clamp(max=count - 1)


class _WithState(nn.Module):
    """From the observation, any goal, the last reward, the state and any noise, to the action and next state."""

    _ROWS = 7

    def __init__(self, policy: PolicyModule) -> None:
        super().__init__()
        self.policy, self.first_state = policy, policy.actor.initial_state(1)
        if policy.actor.takes_goal:
            del self.first_state[GOAL]
        random, rows = _GivenRandom(None), self._ROWS
        flat = torch.zeros(rows, policy.spaces.observation_size)
        policy.actor.step(flat, torch.zeros(rows), policy.actor.initial_state(rows), random, False)
        if any(shape[:1] != (rows,) for _, shape in random.asked):
            raise OfflineRLError("The policy draws noise whose first dimension is not the batch. Draw it per row.")
        self.draws = [(kind, shape[1:]) for kind, shape in random.asked]

    def forward(self, *arrays: Tensor) -> tuple[Tensor, ...]:
        count, names = len(self.policy.observation_scaler.fields), list(self.first_state)
        flat, state, rest = self.policy.observation_scaler(arrays[:count]), {}, arrays[count:]
        if self.policy.actor.takes_goal:
            state[GOAL], rest = self.policy.observation_scaler(rest[:count]), rest[count:]
        reward, *others = rest
        state, random = state | dict(zip(names, others, strict=False)), _GivenRandom(others[len(names) :])
        action, state = self.policy.actor.step(flat, reward, state, random, False)
        return *self.policy.in_raw_units(flat, action), *(state[name].clone() for name in names)
