"""A policy as ONNX and as a `torch.export` program, with a card that says how to call them."""

import contextlib
import dataclasses
import io
import json
import logging
import math
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from offline_rl._core.console import warn
from offline_rl._core.errors import OfflineRLError, first_line
from offline_rl._core.files import write_all
from offline_rl._export.guarded import guarded
from offline_rl._export.logged_values import Recoding, add_words, as_words, left_to_the_caller
from offline_rl._export.programs import Port, Program, program_of
from offline_rl._policy.files import EXPORT_FORMAT, EXPORT_FORMAT_VERSION
from offline_rl._policy.guard import guard_card
from offline_rl._policy.policy import PolicyModule
from offline_rl._runs.run import Run
from offline_rl._schema.codec import columns_of, element_offsets
from offline_rl._schema.manifest import Manifest
from offline_rl._schema.spaces import choices_of
from offline_rl._settings.limits import limits_card
from offline_rl._train.building import saved_guard

SUFFIXES = (".onnx", ".pt2", ".json")
OPSET = 18
TRACED_ROWS = 2
CHECKED_ROWS = 9
CHECKED_STEPS = 3


@dataclasses.dataclass(frozen=True)
class ExportedPolicy:
    """The files of an export."""

    onnx: Path
    torch_export: Path
    card: Path
    step: int
    score: dict[str, Any] | None
    """With `network_only`, what the exported network earns, or is estimated to."""
    details: dict[str, Any] = dataclasses.field(repr=False)
    """What the card holds, such as `inputs` and `outputs`."""


def export_paths(out: Path) -> list[Path]:
    """The three files for `out`, which is a folder or a file's name. Only an earlier export may be replaced."""
    if out.is_dir():
        out = out / "policy"
    elif out.suffix.lower() in SUFFIXES:
        out = out.with_suffix("")
    paths = [Path(f"{out}{suffix}") for suffix in SUFFIXES]
    with contextlib.suppress(OSError, ValueError, AttributeError):
        if json.loads(paths[-1].read_bytes()).get("format") == EXPORT_FORMAT:
            return paths
    for path in paths:
        if path.exists():
            raise OfflineRLError(f"{path} exists, and is not from an earlier export. Choose another --out.")
    return paths


@torch.no_grad()
def convert(
    run: Run, policy: PolicyModule, step: int, stochastic: bool, verdict: dict[str, Any] | None = None
) -> tuple[bytes, bytes, dict[str, Any]]:
    """The ONNX graph, the torch program and the card. Both programs are checked to act as the policy does."""
    dataset = run.record.dataset
    stored = program_of(policy, dataset, stochastic)
    recoding = Recoding(stored, dataset)
    guard = saved_guard(run)
    if not guard.is_fitted:
        warn(f"{run.path} has no log to compare inputs with, so `in_support` says only whether they are finite.")
    program = guarded(stored, recoding, guard, policy.observation_scaler.frames)
    generator = torch.Generator().manual_seed(0)

    def examples(rows: int) -> tuple[Tensor, ...]:
        return recoding.logged_inputs(_examples(policy, stored.inputs, rows, generator))

    traced, model = _trace(program, examples(TRACED_ROWS))
    add_words(model, program)
    low, high = _action_bounds(policy, dataset)
    steps = 1 if policy.is_plain else CHECKED_STEPS
    least_size = min(float(np.subtract(high, low).max()), 1)
    _require_same_outputs(program, traced, model, [examples(CHECKED_ROWS) for _ in range(steps)], least_size)
    saved = io.BytesIO()
    torch.export.save(traced, saved)
    card = {
        "format": EXPORT_FORMAT,
        "format_version": EXPORT_FORMAT_VERSION,
        "algorithm": run.record.algorithm,
        "run_id": run.record.id,
        "step": step,
        "dataset": dataset.dataset_id,
        "dataset_fingerprint": dataset.fingerprint,
        "frames": policy.observation_scaler.frames,
        "inputs": program.inputs,
        "outputs": program.outputs,
        "low": low,
        "high": high,
        "sampling": program.sampling,
        "caller_must": left_to_the_caller(dataset),
        "guard": guard_card(guard, dataset),
        "limits": limits_card(run.settings, dataset),
        "remembers": list(map(str, dataset.lags)),
        "verdict": verdict,
    }
    model.metadata_props.add(key=EXPORT_FORMAT, value=json.dumps(card))
    return model.SerializeToString(), saved.getvalue(), card


def write_export(paths: Sequence[Path], graph: bytes, program: bytes, card: dict[str, Any]) -> ExportedPolicy:
    graph_path, program_path, card_path = paths
    write_all({graph_path: graph, program_path: program, card_path: json.dumps(card, indent=2) + "\n"})
    return ExportedPolicy(graph_path, program_path, card_path, card["step"], card.get("score"), card)


def _trace(program: Program, examples: tuple[Tensor, ...]) -> tuple[torch.export.ExportedProgram, Any]:
    inputs = [port["name"] for port in program.inputs]
    outputs = [port["name"] for port in program.outputs]
    batch = torch.export.Dim("batch")
    sizes = {"logged": tuple({0: batch} for _ in examples)}
    try:
        with _quiet():
            traced = torch.export.export(program.module.eval(), examples, dynamic_shapes=sizes)
            onnx = torch.onnx.export(traced, input_names=inputs, output_names=outputs, opset_version=OPSET)
    except Exception as error:
        raise OfflineRLError(
            f"Torch cannot export this policy ({first_line(error)}). Its actor must not branch on a tensor's value, or "
            "call len() on a batch. `offline_rl.load_policy` runs it as it is."
        ) from error
    assert onnx
    model = onnx.model_proto
    for port in (*model.graph.input, *model.graph.output):
        port.type.tensor_type.shape.dim[0].dim_param = "batch"
    model.graph.ClearField("value_info")
    # Both would otherwise carry stack traces, with the paths of the machine that made them.
    for node in model.graph.node:
        node.ClearField("metadata_props")
    for node in traced.graph.nodes:
        node.meta.pop("stack_trace", None)
    return traced, model


def _examples(policy: PolicyModule, ports: Sequence[Port], rows: int, generator: torch.Generator) -> list[Tensor]:
    """Inputs in the range of the data, where the policy's outputs are not saturated."""
    scaler = policy.observation_scaler
    ranges = []
    start = 0
    for field in scaler.fields:
        if field.kind == "box":
            mean = scaler.mean[start : start + field.size].view(field.shape)
            std = scaler.std[start : start + field.size].view(field.shape)
            ranges.append((mean - std, mean + std))
        else:
            low = torch.tensor([value or 0 for value in field.low or (0,)])
            high = torch.tensor([value or 0 for value in field.high or (1,)])
            ranges.append((low.view(field.shape), high.view(field.shape)) if len(low) > 1 else (low[0], high[0]))
        start += 0 if field.kind == "image" else field.flat_size
    if policy.actor.takes_goal:
        ranges *= 2

    examples = []
    for index, port in enumerate(ports):
        values = torch.rand(rows, *port["shape"][1:], generator=generator)
        if "initial" in port:
            values = torch.tensor(math.nan if port["initial"] is None else port["initial"]).expand_as(values)
        elif index < len(ranges):
            low, high = ranges[index]
            values = low + values * (high - low)
        dtype = getattr(torch, port["dtype"])
        examples.append((values if dtype.is_floating_point else values.double().round()).to(dtype).contiguous())
    return examples


def _require_same_outputs(
    program: Program, traced: Any, model: Any, steps: list[tuple[Tensor, ...]], least_size: float
) -> None:
    """A state is carried from step to step, since tracing would freeze whatever an actor remembers by other means."""
    from onnx.reference import ReferenceEvaluator

    previous: dict[str, Tensor] = {}
    for examples in steps:
        pairs = list(zip(program.inputs, examples, strict=True))
        inputs = {port["name"]: previous.get(f"next_{port['name']}", example) for port, example in pairs}
        with _quiet():
            by_torch = traced.module()(*inputs.values())
            feed = {port["name"]: as_words(port, inputs[port["name"]]) for port in program.inputs}
            by_onnx: Any = ReferenceEvaluator(model).run(None, feed)
        expected = program.module(*inputs.values())
        for port, wanted, of_torch, of_onnx in zip(program.outputs, expected, by_torch, by_onnx, strict=True):
            torch_agrees = _agree(np.asarray(wanted), np.asarray(of_torch), least_size)
            if not (torch_agrees and _agree(as_words(port, wanted), np.asarray(of_onnx), least_size)):
                kind = "ONNX" if torch_agrees else "torch.export"
                raise OfflineRLError(
                    f"The {kind} program gives another {port['name']} than the policy does, so nothing was written. "
                    "An actor must keep its memory in `state`, and take its noise from `random`. If it does, upgrade "
                    "torch and onnxscript, or use `offline_rl.load_policy`."
                )
            previous[port["name"]] = wanted


def _agree(expected: np.ndarray, actual: np.ndarray, least_size: float) -> bool:
    if expected.shape != actual.shape or expected.dtype.kind != "f":
        return np.array_equal(expected, actual)
    # A float64 output is a float32 one plus a constant.
    size = np.abs(expected).max() if expected.dtype == np.float32 else np.ptp(expected, axis=0).max()
    return np.allclose(expected, actual, rtol=0, atol=1e-3 * max(float(size), least_size))


def _action_bounds(policy: PolicyModule, dataset: Manifest) -> tuple[list[float], list[float]]:
    """For each element of the action, in the log's units. A word counts as its position."""
    bounds = []
    continuous = zip(policy.action_scaler.low.tolist(), policy.action_scaler.high.tolist(), strict=True)
    for field in dataset.actions:
        if not choices_of(field):
            for offset, (low, high) in zip(element_offsets(dataset, "action", field), continuous, strict=False):
                bounds.append((low + offset, high + offset))
        logged = [codes for column in columns_of(dataset, "action", field) for codes in column.codes]
        for codes in logged or choices_of(field):
            numbers: Any = range(len(codes)) if any(isinstance(code, str) for code in codes) else codes
            bounds.append((float(min(numbers)), float(max(numbers))))
    return [low for low, _ in bounds], [high for _, high in bounds]


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The exporters warn of packages that we do not use, and print to stdout."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
            yield
    finally:
        logging.disable(before)
