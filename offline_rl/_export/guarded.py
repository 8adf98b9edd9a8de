"""The whole of an exported program: the log's coding, the check of its inputs, the policy and the guard."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from offline_rl._export.logged_values import Recoding
from offline_rl._export.programs import Program
from offline_rl._policy.guard import Guard
from offline_rl._policy.policy import LAST_ACTION, where_rows
from offline_rl._schema.codec import NO_CHOICE
from offline_rl._schema.spaces import SpaceField

IN_SUPPORT = "in_support"


def guarded(stored: Program, recoding: Recoding, guard: Guard, frames: int) -> Program:
    logged = recoding.described(stored)
    port = {"name": IN_SUPPORT, "dtype": "bool", "shape": ["batch"], "columns": None}
    return Program(_Guarded(logged, recoding, guard, frames), logged.inputs, [*logged.outputs, port], logged.sampling)


class _Guarded(nn.Module):
    """Runtimes differ in what a clip or an argmax makes of NaN, so none reaches the policy."""

    def __init__(self, program: Program, recoding: Recoding, guard: Guard, frames: int) -> None:
        super().__init__()
        self.policy = program.module
        self.recoding = recoding
        self.guard = guard
        self.frames = frames
        self.may_be_nan = [port["name"] == f"state/{LAST_ACTION}" for port in program.inputs]
        self.is_state = [port["name"].startswith("next_state/") for port in program.outputs]

    def forward(self, *logged: Tensor) -> tuple[Tensor, ...]:
        fields = self.guard.scaler.fields
        arrays = self.recoding.stored_inputs(logged)
        is_seen = torch.ones_like(arrays[0].reshape(arrays[0].shape[0], -1)[:, 0], dtype=torch.bool)
        for index, array in enumerate(arrays):
            is_valid = _valid_values(array, fields[index] if index < len(fields) else None)
            if is_valid is not None and not self.may_be_nan[index]:
                is_seen = is_seen & _in_every_place(is_valid)
                arrays[index] = torch.where(is_valid, array, 0)

        outputs = self.recoding.logged_outputs(self.policy(is_seen, *arrays))
        has_action = is_seen
        for output in _all_but(outputs, self.is_state):
            has_action = has_action & _in_every_place(output.isfinite()) if output.is_floating_point() else has_action
        for index, output in enumerate(outputs):
            if not self.is_state[index]:
                outputs[index] = where_rows(has_action, output, math.nan if output.is_floating_point() else NO_CHOICE)
        return *outputs, has_action & self.guard(arrays[: len(fields)], self.frames)


def _valid_values(array: Tensor, field: SpaceField | None) -> Tensor | None:
    """None if every value of its type is."""
    if field and field.categories:
        low, high = (torch.tensor(side).long().view(field.shape) for side in (field.low, field.high))
        return (array >= low) & (array <= high)
    return array.isfinite() if array.is_floating_point() else None


def _in_every_place(flags: Tensor) -> Tensor:
    """[B, ...] -> [B]."""
    return flags.flatten(1).all(dim=1) if flags.dim() > 1 else flags


def _all_but(outputs: Sequence[Tensor], left_out: Sequence[bool]) -> list[Tensor]:
    return [output for output, is_left_out in zip(outputs, left_out, strict=True) if not is_left_out]
