"""The policy that `offline_rl.load_policy` returns."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from offline_rl._core.errors import OfflineRLError
from offline_rl._core.random import Stream
from offline_rl._inference.logged_values import LoggedValues
from offline_rl._policy.policy import PolicyModule, as_action
from offline_rl._schema.manifest import Description
from offline_rl._schema.spaces import SpaceField, describe
from offline_rl._store.validation import as_stored


class Policy:
    """Call it with one raw observation, or with a batch, for actions in the environment's or the log's units.

    An observation is an array, a Dict or Tuple as the environment gives it, or a mapping from the log's column names.
    A policy with memory, with `frame_stack`, or whose log was filled forward, remembers single observations until
    `reset()`. With `frame_stack`, a batch is [rows, frames, ...]. `reward` is that of the last step, for a policy that
    uses it.
    """

    def __init__(self, module: PolicyModule, columns: Sequence[str], dataset: Description | None = None) -> None:
        self._module, self._columns = module, columns
        self._log = LoggedValues(dataset.coding, dataset.observations) if dataset and dataset.coding else None
        self._acts_in_environment = bool(dataset and dataset.environment)
        self._stream, self._calls = Stream(0), 0
        self.reset()

    def reset(self, goal: Any = None) -> None:
        """Call at the start of each episode. `goal` is the observation to reach, for a policy that takes one."""
        module = self._module
        self._state, self._lacks_goal = module.initial_state(1), module.actor.takes_goal and goal is None
        if goal is not None:
            if not module.actor.takes_goal:
                raise OfflineRLError("This policy takes no goal apart from its observation. Call reset() with none.")
            arrays, fields = self._arrays(goal), module.observation_scaler.fields
            if (shapes := [field.shape for field in fields]) != [array.shape for array in arrays]:
                raise OfflineRLError(f"A goal is one observation. Give it the shape {', '.join(map(str, shapes))}.")
            self._state = module.with_goal(self._state, [torch.from_numpy(array)[None] for array in arrays])
        if self._log:
            self._log.reset()

    def _arrays(self, observation: Any) -> list[np.ndarray]:
        fields = self._module.observation_scaler.fields
        found = self._log.stored(observation) if self._log else [self._values(observation, field) for field in fields]
        return list(map(_checked, found, fields))

    @torch.no_grad()
    def __call__(self, observation: Any, reward: float = 0) -> Any:
        module, random = self._module, self._stream.at(self._calls)
        fields, frames = module.observation_scaler.fields, module.observation_scaler.frames
        if self._lacks_goal:
            raise OfflineRLError("This policy needs a goal. Call reset(goal=OBSERVATION) first.")
        arrays = self._arrays(observation)
        self._calls += 1
        if all(array.shape == field.shape for array, field in zip(arrays, fields, strict=True)):
            rows = [torch.from_numpy(array)[None] for array in arrays]
            actions, self._state = module.step(rows, torch.tensor([float(reward)]), self._state, random)
            return self._action(actions, is_single=True)
        for array, field in zip(arrays, fields, strict=True):
            row = (frames, *field.shape) if frames > 1 else field.shape
            if array.shape != (*arrays[0].shape[:1], *row):
                raise OfflineRLError(
                    f"{field.label('observation')} has shape {array.shape}. Pass {field.shape} for one observation, or "
                    f"({', '.join(map(str, ('rows', *row)))}) for a batch."
                )
        if module.actor.initial_state(1):
            raise OfflineRLError("This policy has memory, so it takes one observation at a time, in their order.")
        flat = module.observation_scaler(list(map(torch.from_numpy, arrays)))
        action, _ = module.actor.step(flat, torch.zeros(len(flat)), {}, random, False)
        return self._action(module.in_raw_units(flat, action), is_single=False)

    def _action(self, actions: Sequence[torch.Tensor], is_single: bool) -> Any:
        arrays, fields = [action.numpy() for action in actions], self._module.action_scaler.fields
        if self._log and not self._acts_in_environment:
            return self._log.action(arrays, fields, is_single)
        return as_action([array[0, ...] for array in arrays] if is_single else arrays, fields)

    def _values(self, observation: Any, field: SpaceField) -> np.ndarray:
        try:
            if self._columns and not field.path and hasattr(observation, "keys"):
                return np.stack([np.asarray(observation[name], dtype=float) for name in self._columns], axis=-1)
            return np.asarray(field.pick(observation), dtype=float)
        except (KeyError, IndexError, TypeError, ValueError) as error:
            wanted = ", ".join(self._columns) or field.label("observation")
            raise OfflineRLError(f"Cannot read the observation ({error!r}). Give it numbers for {wanted}.") from None


def _checked(values: np.ndarray, field: SpaceField) -> np.ndarray:
    label = field.label("observation")
    with np.errstate(all="ignore"):
        cast = np.array(values, dtype=field.dtype, order="C")
    if not np.isfinite(cast).all() or (field.dtype != "float32" and (cast != values).any()):
        raise OfflineRLError(f"{label} holds a value that is not a finite {field.dtype}. Pass it as it was logged.")
    has_choices = field.kind not in ("box", "image") and cast.shape[cast.ndim - len(field.shape) :] == field.shape
    if has_choices and as_stored(cast.reshape(-1, *field.shape), field)[1].any():
        raise OfflineRLError(f"{label} holds a value outside its space, {describe([field], True)}. Check it.")
    return cast
