"""Policies as the estimators call them: a run's, or a Python function. `onnx_agent.py` has ONNX files.

A policy may come from other data than the dataset that judges it. The two then meet in the log's own values, by name.
"""

import copy
import inspect
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from offline_rl._core.errors import OfflineRLError, first_line
from offline_rl._core.lists import abbreviated
from offline_rl._core.random import Random
from offline_rl._inference.logged_values import ValueReader, with_last_axis
from offline_rl._policy.policy import PolicyModule, as_action
from offline_rl._schema import codec
from offline_rl._schema.manifest import Code, Manifest
from offline_rl._schema.spaces import describe, numeric


class Agent(Protocol):
    """It plays many episodes at once. Observations and actions are as the dataset stores them: one tensor a field."""

    def start(self, count: int, seed: int) -> None: ...

    def act(self, episodes: Tensor, observation: Sequence[Tensor], reward: Tensor, random: Random) -> list[Tensor]:
        """`episodes` numbers those that are still going on, and `reward` is that of their last step."""


def column_names(dataset: Manifest, root: str) -> list[str]:
    """The log's columns behind the `observation` or the `action`. There are none if it was recorded as arrays."""
    if dataset.coding:
        return [column.name for column in getattr(dataset.coding, f"{root}s")]
    return dataset.element_names.get(root, [])


def logged_columns(dataset: Manifest, root: str, stored: Sequence[Tensor]) -> dict[str, np.ndarray]:
    """Each of `column_names`, with the values that the log would have held."""
    arrays = [tensor.numpy() for tensor in stored]
    if not dataset.coding:
        return dict(zip(column_names(dataset, root), arrays[0].reshape(len(arrays[0]), -1).T, strict=False))
    columns = getattr(dataset.coding, f"{root}s")
    parts = codec.split(columns, arrays)
    return {column.name: codec.decoded(column, part) for column, part in zip(columns, parts, strict=True)}


def stored_actions(dataset: Manifest, actions: Any, rows: int, name: str) -> list[Tensor]:
    """From a batch of actions in the log's or the environment's own form."""
    reader = ValueReader(dataset, "action")
    try:
        arrays = with_last_axis(reader.read(actions), reader)
    except OfflineRLError as error:
        raise OfflineRLError(f"{name} gives an action that {dataset.dataset_id} cannot have. {error}") from None
    for array, field in zip(arrays, reader.fields, strict=True):
        if array.shape != (rows, *field.shape):
            raise OfflineRLError(
                f"{name} gives an action of shape {array.shape[1:]}, and {dataset.dataset_id} has "
                f"{describe(dataset.actions)}. Make it give the action itself, as the log has it."
            )
    return list(map(torch.from_numpy, arrays))


def require_columns(name: str, dataset: Manifest, observed: Iterable[str], chosen: Iterable[str]) -> None:
    """A policy may read fewer columns than the dataset has, but it has to choose every action."""
    has = column_names(dataset, "observation")
    lacking = [column for column in observed if column not in has]
    if lacking:
        raise OfflineRLError(
            f"{name} reads {abbreviated(lacking)}, and {dataset.dataset_id} observes {abbreviated(has)}. "
            "Import the log with those columns in --observation."
        )
    actions = column_names(dataset, "action")
    if set(chosen) != set(actions):
        raise OfflineRLError(
            f"{name} chooses {abbreviated(list(chosen))}, and the action of {dataset.dataset_id} is "
            f"{abbreviated(actions)}. Import the log with the same --action."
        )


def require_categories(name: str, dataset: Manifest, known: Mapping[str, Sequence[Sequence[Code]]]) -> None:
    """`known` has the codes that a policy can read, for each element of each of its columns."""
    for column in dataset.coding.observations if dataset.coding else ():
        for logged, readable in zip(column.codes, known.get(column.name, ()), strict=False):
            keys = set(map(codec.code_key, readable))
            new = [code for code in logged if codec.code_key(code) not in keys]
            if new:
                raise OfflineRLError(
                    f"{name} cannot act where {column.name} is {codec.listed_codes(new)}, which is new to it. "
                    "Train it again, or judge it on a log without those rows."
                )


class ModuleAgent:
    """A policy that offline-rl trained."""

    def __init__(self, name: str, policy: PolicyModule, trained_on: Manifest, dataset: Manifest) -> None:
        if policy.actor.takes_goal:
            raise OfflineRLError(f"{name} needs a goal, and a log names none. Score it in an environment.")
        self.name = name
        self.policy = policy
        self.trained_on = trained_on
        self.dataset = dataset
        self.translates = self.require_match(name, trained_on, dataset)
        if self.translates:
            columns = trained_on.coding.observations if trained_on.coding else ()
            require_categories(name, dataset, {column.name: column.codes for column in columns})

    @staticmethod
    def require_match(name: str, trained_on: Manifest, dataset: Manifest) -> bool:
        """Returns whether the two store their values differently, and so must meet by name."""
        has_names = all(column_names(one, root) for one in (trained_on, dataset) for root in ("observation", "action"))
        if has_names and _layout(trained_on, names=True) != _layout(dataset, names=True):
            require_columns(name, dataset, column_names(trained_on, "observation"), column_names(trained_on, "action"))
            return True
        if _layout(trained_on) != _layout(dataset) or len({_task(trained_on), _task(dataset)} - {None}) > 1:
            raise OfflineRLError(
                f"{name} was trained on {_described(trained_on)}, which does not match {_described(dataset)}. "
                "Judge it on data of the same task."
            )
        return False

    def start(self, count: int, seed: int) -> None:
        self.memory = {name: values.clone() for name, values in self.policy.initial_state(count).items()}

    def act(self, episodes: Tensor, observation: Sequence[Tensor], reward: Tensor, random: Random) -> list[Tensor]:
        if self.translates:
            reader = ValueReader(self.trained_on, "observation")
            arrays = reader.read(logged_columns(self.dataset, "observation", observation))
            observation = list(map(torch.from_numpy, with_last_axis(arrays, reader)))
        memory = {name: values[episodes] for name, values in self.memory.items()}
        actions, memory = self.policy.step(observation, reward, memory, random)
        for name, values in memory.items():
            self.memory[name][episodes] = values
        if not all(action.isfinite().all() for action in actions):
            raise OfflineRLError(f"{self.name} gives actions that are not finite. Its run diverged: leave it out.")
        if not self.translates:
            return actions
        logged = logged_columns(self.trained_on, "action", actions)
        return stored_actions(self.dataset, logged, len(episodes), self.name)


def _layout(dataset: Manifest, names: bool = False) -> list[Any]:
    """Equal for datasets whose stored values mean the same."""
    fields = (*numeric(dataset.observations), *dataset.actions)
    layout: list[Any] = [(field.path, field.kind, field.shape, field.categories) for field in fields]
    columns = (*dataset.coding.observations, *dataset.coding.actions) if dataset.coding else ()
    layout += [(column.name, column.codes, column.offsets) for column in columns if column.codes or column.offsets]
    return [*layout, column_names(dataset, "observation"), column_names(dataset, "action")] if names else layout


def _task(dataset: Manifest) -> str | None:
    """The environment's name without its version."""
    name = (dataset.environment or {}).get("id")
    return str(name).rsplit("-v", 1)[0].rpartition(":")[2] if name else None


def _described(dataset: Manifest) -> str:
    task = f"{_task(dataset)}, with " if _task(dataset) else ""
    spaces = f"observations {describe(dataset.observations)} and actions {describe(dataset.actions)}"
    return f"{dataset.dataset_id} ({task}{spaces})"


class FunctionAgent:
    """Calls Python code with one observation at a time.

    Episodes are played side by side, so each gets its own instance of a class, or its own copy of an object that has
    `reset()`. Anything else is shared by them, and must not remember.
    """

    def __init__(self, name: str, function: Callable[..., Any], dataset: Manifest) -> None:
        self.name = name
        self.function = function
        self.dataset = dataset
        self.remembers = inspect.isclass(function) or hasattr(function, "reset")
        self.names = column_names(dataset, "observation")
        is_one_array = len(self.names) == 1 and dataset.coding and dataset.coding.observations[0].shape
        self.takes_columns = bool(self.names and not dataset.environment and not is_one_array)

    def start(self, count: int, seed: int) -> None:
        self.rng = np.random.default_rng(seed)
        self.functions = [self._guarded(self._for_one_episode) for _ in range(count)]
        try:
            self.takes_rng = "rng" in inspect.signature(self.functions[0]).parameters
        except (TypeError, ValueError):  # Some compiled functions have no signature.
            self.takes_rng = False
        self.is_checked = self.remembers

    def _for_one_episode(self) -> Any:
        if not self.remembers:
            return self.function
        function: Any = self.function() if inspect.isclass(self.function) else copy.deepcopy(self.function)
        if hasattr(function, "reset"):
            function.reset()
        return function

    def act(self, episodes: Tensor, observation: Sequence[Tensor], reward: Tensor, random: Random) -> list[Tensor]:
        if not self.is_checked:
            self.is_checked = True
            self._require_no_memory(episodes, observation)
        return self._actions(episodes, observation, self.rng)

    def _actions(self, episodes: Tensor, observation: Sequence[Tensor], rng: np.random.Generator) -> list[Tensor]:
        keywords = {"rng": rng} if self.takes_rng else {}
        pairs = zip(episodes.tolist(), self._one_by_one(observation), strict=True)
        actions = self._guarded(lambda: _stacked([self.functions[number](row, **keywords) for number, row in pairs]))
        if any(isinstance(part, int) for field in self.dataset.actions for part in field.path[:1]):
            actions = tuple(map(_stacked, actions.T.tolist())) if isinstance(actions, np.ndarray) else actions
        return stored_actions(self.dataset, actions, len(episodes), self.name)

    def _require_no_memory(self, episodes: Tensor, observation: Sequence[Tensor]) -> None:
        first, second = (self._actions(episodes, observation, np.random.default_rng(0)) for _ in range(2))
        if not all(map(torch.equal, first, second)):
            raise OfflineRLError(
                f"{self.name} gives another action when it sees the same observation again, and episodes are played "
                "side by side. If it remembers, make it a class with __call__, and each episode gets its own instance. "
                "If it draws random numbers, give it a parameter `rng`, and draw them from that NumPy generator."
            )

    def _one_by_one(self, observation: Sequence[Tensor]) -> list[Any]:
        if self.takes_columns:
            columns = logged_columns(self.dataset, "observation", observation)
            cells = [values.tolist() if values.ndim == 1 else values.copy() for values in columns.values()]
            return [dict(zip(columns, row, strict=True)) for row in zip(*cells, strict=True)]
        fields = numeric(self.dataset.observations)
        arrays = [array.copy() for array in logged_fields(self.dataset, observation)]
        if not fields[0].path:
            return list(arrays[0])
        return [as_action([array[row, ...] for array in arrays], fields) for row in range(len(arrays[0]))]

    def _guarded(self, call: Callable[[], Any]) -> Any:
        try:
            return call()
        except (Exception, SystemExit) as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            where = "" if frame.filename == __file__ else f" ({frame.filename}, line {frame.lineno})"
            given = (
                f"a dict of {abbreviated(self.names)}" if self.takes_columns else describe(self.dataset.observations)
            )
            raise OfflineRLError(
                f"{self.name} failed with {type(error).__name__}: {first_line(error)}{where}. It is given one "
                f"observation, {given}, and has to return one action."
            ) from error


def logged_fields(dataset: Manifest, observation: Sequence[Tensor]) -> list[np.ndarray]:
    """Each field of the observation, with the values that the log would have held."""
    if not dataset.coding:
        return [tensor.numpy() for tensor in observation]
    columns = logged_columns(dataset, "observation", observation)
    return codec.joined(dataset.coding.observations, list(columns.values()), dataset.observations)


def _stacked(actions: Sequence[Any]) -> Any:
    """Single actions as a batch."""
    first = actions[0]
    if isinstance(first, Mapping):
        return {key: _stacked([action[key] for action in actions]) for key in first}
    if isinstance(first, tuple | list) and any(isinstance(part, str) or np.ndim(part) for part in first):
        return _as_objects(actions)
    return np.array(actions)


def _as_objects(actions: Sequence[Any]) -> np.ndarray:
    table = np.empty((len(actions), len(actions[0])), dtype=object)
    for row, action in enumerate(actions):
        for column, part in enumerate(action):
            table[row, column] = part
    return table
