"""The policy that `offline_rl.load_policy` returns."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from offline_rl._config.errors import OfflineRLError
from offline_rl._config.spaces import SpaceField
from offline_rl._policy import History, PolicyModule
from offline_rl._training.evaluation import as_action


class Policy:
    """Call it with one raw observation, or with a batch, for actions in the environment's or the log's units.

    An observation is an array, a Dict or Tuple as the environment gives it, or a mapping from the log's column names.
    A policy trained with `frame_stack` remembers single observations until `reset()`; a batch is [rows, frames, ...].
    """

    def __init__(self, module: PolicyModule, columns: Sequence[str]) -> None:
        self._module, self._columns = module, columns
        self._history: History | None = None

    def reset(self) -> None:
        """Call at the start of each episode."""
        self._history = None

    @torch.no_grad()
    def __call__(self, observation: Any) -> Any:
        fields, frames = self._module.observation_scaler.fields, self._module.observation_scaler.frames
        arrays = [self._values(observation, field) for field in fields]
        if single := all(array.shape == field.shape for array, field in zip(arrays, fields, strict=True)):
            if self._history:
                self._history.add(arrays)
            else:
                self._history = History(arrays, frames)
            arrays = [array[None] for array in self._history.seen()]
        for array, field in zip(arrays, fields, strict=True):
            row = (frames, *field.shape) if frames > 1 else field.shape
            if array.shape != (*arrays[0].shape[:1], *row):
                raise OfflineRLError(
                    f"{field.label('observation')} has shape {array.shape}. Pass {field.shape} for one observation, or "
                    f"({', '.join(map(str, ('rows', *row)))}) for a batch."
                )
        actions = self._module(*map(torch.from_numpy, arrays)).numpy()
        return as_action(actions[0, ...]) if single else actions

    def _values(self, observation: Any, field: SpaceField) -> np.ndarray:
        label = field.label("observation")
        try:
            if self._columns and not field.path and hasattr(observation, "keys"):
                values = np.stack([np.asarray(observation[name], dtype=float) for name in self._columns], axis=-1)
            else:
                values = np.asarray(field.pick(observation), dtype=float)
        except (KeyError, IndexError, TypeError, ValueError) as error:
            wanted = ", ".join(self._columns) or label
            raise OfflineRLError(f"Cannot read the observation ({error!r}). Give it numbers for {wanted}.") from None
        with np.errstate(all="ignore"):
            cast = np.array(values, dtype=field.dtype, order="C")
        if not np.isfinite(cast).all() or (field.dtype != "float32" and (cast != values).any()):
            raise OfflineRLError(f"{label} holds a value that is not a finite {field.dtype}. Pass it as it was logged.")
        return cast
