"""Exported programs that take a log's own values, and answer in its own codes.

Torch has no tensors of text. Its program takes and gives a word's position in the card's `codes`, and the ONNX graph is
then given nodes that look the words up. A program cannot raise an error of its own, so it refuses an unknown code or a
missing value by reading past the end of a table, which both runtimes report.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from offline_rl._export.programs import Port, Program
from offline_rl._schema import codec as coding
from offline_rl._schema.manifest import Code, LoggedColumn, Manifest
from offline_rl._schema.spaces import SpaceField


class _Part(nn.Module):
    """Some columns of one field, as one input or output."""

    offsets: Tensor
    table: Tensor

    def __init__(
        self, columns: Sequence[LoggedColumn], field: SpaceField, shape: Sequence[int], start: int = 0
    ) -> None:
        super().__init__()
        self.columns, self.field, self.shape, self.start = columns, field, tuple(shape), start
        self.codes = [codes for column in columns for codes in column.codes]
        self.has_words = any(map(coding.has_words, columns))
        offsets = [offset for c in columns for offset in c.offsets or [0.0] * math.prod(c.shape)]
        self.is_wide = any(offsets) or (
            not self.has_words and any(isinstance(c, float) for one in self.codes for c in one)
        )
        self.register_buffer("offsets", torch.tensor(offsets, dtype=torch.float64) if any(offsets) else None)
        numbers = [range(len(codes)) if self.has_words else codes for codes in self.codes]
        flat = [code for codes in numbers for code in codes]
        self.register_buffer("table", torch.tensor(flat, dtype=torch.float64 if self.is_wide else torch.int64))
        self.edges = np.cumsum([0, *map(len, self.codes)]).tolist()

    def port(self, stored: Port, name: str) -> Port:
        frames = stored["shape"][: len(stored["shape"]) - len(self.field.shape)]
        port = {
            "name": name,
            "dtype": "string" if self.has_words else "float64" if self.is_wide else stored["dtype"],
            "shape": [*frames, *self.shape],
            "columns": [column.name for column in self.columns],
        }
        return port | ({"codes": [list(codes) for codes in self.codes]} if self.codes else {})

    def logged(self, stored: Tensor) -> Tensor:
        lead = stored.shape[: stored.dim() - len(self.field.shape)]
        flat = stored.reshape(*lead, self.field.size)[..., self.start : self.start + math.prod(self.shape)]
        if self.codes:
            flat = self.table[flat + torch.tensor(self.edges[:-1])]
        elif self.offsets is not None:
            flat = flat.double() + self.offsets
        return flat.reshape((*lead, *self.shape))

    def stored(self, logged: Tensor, checks_missing: bool) -> Tensor:
        flat = logged.reshape(*logged.shape[: logged.dim() - len(self.shape)], self.field.size)
        if self.codes:
            positions = []
            for element, codes in enumerate(self.codes):
                matches = (flat[..., element, None] == self.table[self.edges[element] : self.edges[element + 1]]).long()
                positions.append(torch.arange(len(codes))[matches.argmax(-1) + len(codes) * (1 - matches.sum(-1))])
            return torch.stack(positions, dim=-1).reshape(logged.shape)
        if self.field.kind != "box":
            return logged
        if checks_missing:
            flat = flat + torch.zeros(1, dtype=flat.dtype)[self._is_missing(flat).long()]
        return (flat if self.offsets is None else (flat - self.offsets).float()).reshape(logged.shape)

    def _is_missing(self, flat: Tensor) -> Tensor:
        found = flat.isnan()
        keys = [set(map(coding.code_key, c.missing)) for c in self.columns for _ in range(math.prod(c.shape))]
        for sentinel in sorted({key for known in keys for key in known if isinstance(key, float)}):
            values = torch.tensor([sentinel if sentinel in known else math.nan for known in keys], dtype=flat.dtype)
            found = found | (flat == values)
        return found


class _InLoggedValues(nn.Module):
    def __init__(self, program: Program, dataset: Manifest) -> None:
        super().__init__()
        log = dataset.coding
        assert log
        self.inner, self.action_count = program.module, len(dataset.actions)
        self.checks_missing = bool(log.fill_forward) or any(column.missing for column in log.observations)
        self.inputs = nn.ModuleList(
            _Part(coding.columns_of(dataset, "observation", field), field, field.shape)
            for field in dataset.observations
        )
        self.outputs, self.sources = nn.ModuleList(), list[int]()
        for position, field in enumerate(dataset.actions):
            columns, start = coding.columns_of(dataset, "action", field), 0
            is_whole = field.kind == "box" or len(columns) == 1 or bool(dataset.environment)
            for part in [columns] if is_whole else [[column] for column in columns]:
                self.outputs.append(_Part(part, field, field.shape if is_whole else part[0].shape, start))
                self.sources.append(position)
                start += math.prod(part[0].shape)
        # A Gaussian's mean is in the action's units.
        self.shifts_mean = program.sampling is not None and program.sampling.startswith("clip")

    def forward(self, *arrays: Tensor) -> Tensor | tuple[Tensor, ...]:
        parts: Any = self.inputs
        stored = [part.stored(array, self.checks_missing) for part, array in zip(parts, arrays, strict=False)]
        found = self.inner(*stored, *arrays[len(stored) :])
        found, parts = found if isinstance(found, tuple) else (found,), self.outputs
        actions = [part.logged(found[source]) for part, source in zip(parts, self.sources, strict=True)]
        others = list(found[self.action_count :])
        if self.shifts_mean:
            others[0] = parts[0].logged(others[0])
        return (*actions, *others) if len(actions) + len(others) > 1 else actions[0]


def in_logged_values(program: Program, dataset: Manifest) -> Program:
    if not dataset.coding:
        return program
    module: Any = _InLoggedValues(program, dataset)
    # A log's plain numbers are the input `observation`, whether or not it has categories beside them.
    names = {} if dataset.environment else {"observation/observation": "observation"}
    pairs = zip(module.inputs, program.inputs, strict=False)
    inputs = [part.port(port, names.get(port["name"], port["name"])) for part, port in pairs]
    outputs = []
    for part, source in zip(module.outputs, module.sources, strict=True):
        is_named = len(module.outputs) > 1 and not dataset.environment
        port = program.outputs[source]
        outputs.append(part.port(port, f"action/{part.columns[0].name}" if is_named else port["name"]))
    others = program.outputs[module.action_count :]
    if module.shifts_mean:
        others[0] = others[0] | {"dtype": outputs[0]["dtype"]}
    sampling = "codes[0][choice(probabilities)]" if program.sampling and "codes" in outputs[0] else program.sampling
    return dataclasses.replace(
        program,
        module=module,
        inputs=inputs + program.inputs[len(inputs) :],
        outputs=outputs + others,
        sampling=sampling,
    )


def logged_examples(program: Program, stored: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Inputs for `in_logged_values`, from those of the program within it."""
    parts: Any = program.module.inputs if isinstance(program.module, _InLoggedValues) else []
    logged = [part.logged(example).contiguous() for part, example in zip(parts, stored, strict=False)]
    return (*logged, *stored[len(logged) :])


def as_words(port: Port, values: Any) -> np.ndarray:
    """What the ONNX graph takes or gives, from what the torch program does."""
    if port["dtype"] != "string":
        return np.asarray(values)
    return np.array(_words(port), dtype=object)[np.asarray(values)]


def _words(port: Port) -> list[str]:
    codes: list[Code] = port["codes"][0]
    return list(map(str, codes))


def add_words(model: Any, program: Program) -> None:
    """Make the ONNX graph's inputs and outputs of words take and give text."""
    from onnx import TensorProto, helper

    graph = model.graph
    for ports, values in ((program.inputs, graph.input), (program.outputs, graph.output)):
        for port, value in zip(ports, values, strict=True):
            if port["dtype"] != "string":
                continue
            name, words, inner = port["name"], _words(port), f"{port['name']}:position"
            for names in (names for node in graph.node for names in (node.input, node.output)):
                names[:] = [inner if one == name else one for one in names]
            value.type.tensor_type.elem_type = TensorProto.STRING
            positions = list(range(len(words)))
            if ports is program.inputs:
                table: dict[str, Any] = {"keys_strings": words, "values_int64s": positions, "default_int64": -1}
                graph.node.insert(0, helper.make_node("LabelEncoder", [name], [inner], domain="ai.onnx.ml", **table))
            else:
                table = {"keys_int64s": positions, "values_strings": words}
                graph.node.append(helper.make_node("LabelEncoder", [inner], [name], domain="ai.onnx.ml", **table))
    if any(node.domain == "ai.onnx.ml" for node in graph.node):
        model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 2))


def left_to_the_caller(dataset: Manifest) -> list[str]:
    """What `import` did to the log, and the programs cannot."""
    if not (log := dataset.coding):
        return []
    lines = []
    if any(map(coding.has_words, (*log.observations, *log.actions))):
        lines.append(
            "Spell each word exactly as in `codes`. The torch program holds no text: where a dtype is string, it takes "
            "and gives the word's position in `codes`, as int64."
        )
    if log.fill_forward:
        lines.append(
            f"In place of a missing value, pass the column's last value in this episode, for up to {log.fill_forward} "
            "steps in a row. The programs keep no earlier observations."
        )
    if tokens := dict.fromkeys(token for column in log.observations for token in column.missing):
        lines.append(f"The log marks a missing value as {coding.listed_codes(list(tokens))}. The programs fail on one.")
    return lines + [
        f"Scale {c.name} to {c.shape[0]} by {c.shape[1]} pixels, with Pillow's bilinear filter."
        for c in log.observations
        if c.resized
    ]
