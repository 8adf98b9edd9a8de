"""Exported programs that take a log's own values, and answer in its own codes.

Torch has no tensors of text. Its program takes and gives a word's position in the card's `codes`, and the ONNX graph is
then given nodes that look the words up.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from offline_rl._export.programs import Port, Program
from offline_rl._schema import codec
from offline_rl._schema.manifest import LoggedColumn, Manifest
from offline_rl._schema.spaces import SpaceField


class _Columns(nn.Module):
    """Some columns of one field, from its element `start` on, as one input or output of this `shape`."""

    offsets: Tensor | None
    table: Tensor

    def __init__(
        self, columns: Sequence[LoggedColumn], field: SpaceField, shape: Sequence[int], start: int = 0
    ) -> None:
        super().__init__()
        self.columns = columns
        self.field = field
        self.shape = shape
        self.start = start
        self.codes = [codes for column in columns for codes in column.codes]
        self.has_words = any(map(codec.has_words, columns))
        offsets = [offset for column in columns for offset in column.offsets or [0.0] * math.prod(column.shape)]
        # Every element's codes, end to end.
        table = [code for codes in self.codes for code in (range(len(codes)) if self.has_words else codes)]
        self.edges = np.cumsum([0, *map(len, self.codes)]).tolist()
        self.is_float64 = any(offsets) or any(isinstance(code, float) for code in table)
        self.register_buffer("offsets", torch.tensor(offsets, dtype=torch.float64) if any(offsets) else None)
        self.register_buffer("table", torch.tensor(table, dtype=torch.float64 if self.is_float64 else torch.int64))

    def port(self, stored: Port, name: str) -> Port:
        leading = stored["shape"][: len(stored["shape"]) - len(self.field.shape)]
        dtype = "float64" if self.is_float64 else stored["dtype"]
        port = {"name": name, "dtype": "string" if self.has_words else dtype, "shape": [*leading, *self.shape]}
        port["columns"] = [column.name for column in self.columns]
        if self.codes:
            port["codes"] = [list(codes) for codes in self.codes]
        return port

    def logged(self, stored: Tensor) -> Tensor:
        leading = stored.shape[: stored.dim() - len(self.field.shape)]
        flat = stored.reshape(*leading, self.field.size)[..., self.start : self.start + math.prod(self.shape)]
        if self.codes:
            flat = self.table[flat + torch.tensor(self.edges[:-1])]
        elif self.offsets is not None:
            flat = flat.double() + self.offsets
        return flat.reshape((*leading, *self.shape))

    def stored(self, logged: Tensor) -> Tensor:
        """A missing value becomes NaN, and an unknown code -1."""
        flat = logged.reshape(*logged.shape[: logged.dim() - len(self.shape)], self.field.size)
        if self.codes:
            positions = []
            for element in range(len(self.codes)):
                matches = (flat[..., element, None] == self.table[self.edges[element] : self.edges[element + 1]]).long()
                positions.append(matches.argmax(-1) + matches.sum(-1) - 1)
            return torch.stack(positions, dim=-1).reshape(logged.shape)
        if self.field.dtype != "float32":
            return logged
        flat = torch.where(self._is_missing(flat), math.nan, flat)
        if self.offsets is not None:
            flat = (flat - self.offsets).float()
        return flat.reshape(logged.shape)

    def _is_missing(self, flat: Tensor) -> Tensor:
        tokens = []  # For each element, what marks it as missing.
        for column in self.columns:
            tokens += [set(map(codec.code_key, column.missing))] * math.prod(column.shape)
        is_missing = flat.isnan()
        for number in sorted(token for token in set().union(*tokens) if isinstance(token, float)):
            sentinels = torch.tensor([number if number in marks else math.nan for marks in tokens], dtype=flat.dtype)
            is_missing = is_missing | (flat == sentinels)
        return is_missing


class Recoding(nn.Module):
    """Between a program's stored values and the log's own. It changes nothing if the import did not."""

    def __init__(self, program: Program, dataset: Manifest) -> None:
        super().__init__()
        self.dataset = dataset
        self.shifts_mean = (program.sampling or "").startswith("clip")  # A Gaussian's mean is in the action's units.
        self.inputs: Any = nn.ModuleList()
        self.outputs: Any = nn.ModuleList()
        for field in dataset.observations if dataset.coding else ():
            self.inputs.append(_Columns(codec.columns_of(dataset, "observation", field), field, field.shape))
        for field in dataset.actions if dataset.coding else ():
            columns = codec.columns_of(dataset, "action", field)
            if field.kind == "box" or len(columns) == 1 or dataset.environment:
                self.outputs.append(_Columns(columns, field, field.shape))
                continue
            start = 0
            for column in columns:
                self.outputs.append(_Columns([column], field, column.shape, start))
                start += math.prod(column.shape)

    def stored_inputs(self, logged: Sequence[Tensor]) -> list[Tensor]:
        stored = [part.stored(array) for part, array in zip(self.inputs, logged, strict=False)]
        return [*stored, *logged[len(stored) :]]

    def logged_inputs(self, stored: Sequence[Tensor]) -> tuple[Tensor, ...]:
        logged = [part.logged(array).contiguous() for part, array in zip(self.inputs, stored, strict=False)]
        return *logged, *stored[len(logged) :]

    def logged_outputs(self, stored: Sequence[Tensor]) -> list[Tensor]:
        if not self.dataset.coding:
            return list(stored)
        actions = [part.logged(stored[part.columns[0].field]) for part in self.outputs]
        others = list(stored[len(self.dataset.actions) :])
        if self.shifts_mean:
            others[0] = self.outputs[0].logged(others[0])
        return actions + others

    def described(self, program: Program) -> Program:
        """The program with the ports that it has in the log's values."""
        dataset = self.dataset
        if not dataset.coding:
            return program
        inputs = list(program.inputs)
        for index, part in enumerate(self.inputs):
            # A log's plain numbers are the input `observation`, whether or not it has categories beside them.
            is_plain = inputs[index]["name"] == "observation/observation" and not dataset.environment
            inputs[index] = part.port(inputs[index], "observation" if is_plain else inputs[index]["name"])
        outputs = []
        for part in self.outputs:
            stored = program.outputs[part.columns[0].field]
            is_named = len(self.outputs) > 1 and not dataset.environment
            outputs.append(part.port(stored, f"action/{part.columns[0].name}" if is_named else stored["name"]))
        others = program.outputs[len(dataset.actions) :]
        if self.shifts_mean:
            others[0] = others[0] | {"dtype": outputs[0]["dtype"]}
        draws_code = program.sampling and "codes" in outputs[0]
        sampling = "codes[0][choice(probabilities)]" if draws_code else program.sampling
        return Program(program.module, inputs, outputs + others, sampling)


def as_words(port: Port, values: Any) -> np.ndarray:
    """What the ONNX graph takes or gives, from what the torch program does."""
    if port["dtype"] != "string":
        return np.asarray(values)
    return np.array([str(code) for code in port["codes"][0]], dtype=object)[np.asarray(values)]


def add_words(model: Any, program: Program) -> None:
    """Make the ONNX graph's inputs and outputs of words take and give text."""
    from onnx import TensorProto, helper

    graph = model.graph
    for port, value in zip(program.inputs + program.outputs, [*graph.input, *graph.output], strict=True):
        if port["dtype"] != "string":
            continue
        name = port["name"]
        inner = f"{name}:position"
        for node in graph.node:
            node.input[:] = [inner if wire == name else wire for wire in node.input]
            node.output[:] = [inner if wire == name else wire for wire in node.output]
        value.type.tensor_type.elem_type = TensorProto.STRING
        words = [str(code) for code in port["codes"][0]]
        positions = list(range(len(words)))
        if port in program.inputs:
            table: dict[str, Any] = {"keys_strings": words, "values_int64s": positions, "default_int64": -1}
            graph.node.insert(0, helper.make_node("LabelEncoder", [name], [inner], domain="ai.onnx.ml", **table))
        else:
            table = {"keys_int64s": positions, "values_strings": words, "default_string": ""}
            graph.node.append(helper.make_node("LabelEncoder", [inner], [name], domain="ai.onnx.ml", **table))
    if any(node.domain == "ai.onnx.ml" for node in graph.node):
        model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 2))


def left_to_the_caller(dataset: Manifest) -> list[str]:
    """What `import` did to the log, and the programs cannot."""
    coding = dataset.coding
    if not coding:
        return []
    lines = []
    if any(map(codec.has_words, (*coding.observations, *coding.actions))):
        lines.append(
            "Spell each word exactly as in `codes`. The torch program holds no text: where a dtype is string, it takes "
            "and gives the word's position in `codes`, as int64."
        )
    if coding.fill_forward:
        lines.append(
            "In place of a missing value, the import took the column's last value, for up to "
            f"{coding.fill_forward} steps in a row. The programs do not: pass that value, or hand back control."
        )
    tokens = list(dict.fromkeys(token for column in coding.observations for token in column.missing))
    if tokens:
        lines.append(
            f"The log marks a missing value as {codec.listed_codes(tokens)}. The programs give no action for one."
        )
    for column in coding.observations:
        if column.resized:
            height, width, *_ = column.shape
            lines.append(f"Scale {column.name} to {height} by {width} pixels, with Pillow's bilinear filter.")
    return lines
