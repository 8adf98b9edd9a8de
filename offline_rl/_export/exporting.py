"""A policy as ONNX and as a `torch.export` program, with a card that says how to call them."""

import contextlib
import io
import json
import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from offline_rl._core.console import warn
from offline_rl._core.errors import OfflineRLError, first_line
from offline_rl._core.files import write_all
from offline_rl._export.logged_programs import (
    add_words,
    as_words,
    in_logged_values,
    left_to_the_caller,
    logged_examples,
)
from offline_rl._export.programs import Port, Program, program_of
from offline_rl._policy.policy import PolicyModule
from offline_rl._runs.run import Run
from offline_rl._schema.codec import columns_of, element_offsets
from offline_rl._schema.spaces import choices_of
from offline_rl._train.building import saved_policy

FORMAT = "offline-rl policy"
SUFFIXES = (".onnx", ".pt2", ".json")
OPSET = 18
TRACED_ROWS, CHECKED_ROWS = 2, 9


def export(
    run: Run, source: Path, out: Path | None, stochastic: bool, acting: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Returns the card, with the files' paths."""
    onnx_path, program_path, card_path = _targets(out or run.path / "exported" / "policy")
    policy, step = saved_policy(run, source, acting=acting)
    remarks: dict[str, Any] = {"changed_settings": dict(acting)} if acting else {}
    if stand_in := policy.actor.for_export():
        if acting:
            raise OfflineRLError(f"--set would change nothing in this export. {stand_in[1]}")
        policy.actor, remarks["note"] = stand_in
        warn(f"This export is not the whole policy. {stand_in[1]}")
    with torch.no_grad():
        stored = program_of(policy, run.record.dataset, stochastic)
        program = in_logged_values(stored, run.record.dataset)
        for_tracing, for_checking = (
            logged_examples(program, _examples(policy, stored.inputs, rows)) for rows in (TRACED_ROWS, CHECKED_ROWS)
        )
        traced, model = _traced(program, for_tracing)
        add_words(model, program)
        _require_same_outputs(program, traced, model, for_checking)
    torch.export.save(traced, saved := io.BytesIO())
    card = _card(run, policy, program, step) | remarks
    write_all(
        {
            onnx_path: model.SerializeToString(),
            program_path: saved.getvalue(),
            card_path: json.dumps(card, indent=2) + "\n",
        }
    )
    return card | {"onnx": str(onnx_path), "torch_export": str(program_path), "card": str(card_path)}


def _traced(program: Program, examples: tuple[Tensor, ...]) -> tuple[torch.export.ExportedProgram, Any]:
    names = [[port["name"] for port in side] for side in (program.inputs, program.outputs)]
    batch = torch.export.Dim("batch")
    try:
        with _quiet():
            sizes = {"arrays": tuple({0: batch} for _ in examples)}
            traced = torch.export.export(program.module.eval(), examples, dynamic_shapes=sizes)
            converted = torch.onnx.export(
                traced, input_names=names[0], output_names=names[1], opset_version=OPSET, verbose=False
            )
    except Exception as error:
        raise OfflineRLError(
            f"Torch cannot export this policy ({first_line(error)}). Its actor must not branch on a tensor's value, or "
            "call len() on a batch. `offline_rl.load_policy` runs it as it is."
        ) from error
    assert converted
    model = converted.model_proto
    for port in (*model.graph.input, *model.graph.output):
        port.type.tensor_type.shape.dim[0].dim_param = "batch"
    model.graph.ClearField("value_info")
    # Both would otherwise carry stack traces, with the paths of the machine that made them.
    for node in model.graph.node:
        node.ClearField("metadata_props")
    for node in traced.graph.nodes:
        node.meta.pop("stack_trace", None)
    return traced, model


def _examples(policy: PolicyModule, ports: Sequence[Port], rows: int) -> tuple[Tensor, ...]:
    """Inputs in the range of the data, where the policy's outputs are not saturated."""
    generator, scaler, examples, start = torch.Generator().manual_seed(0), policy.observation_scaler, [], 0
    fields = scaler.fields * (2 if policy.actor.takes_goal else 1)
    for port, field in zip(ports, [*fields, *[None] * len(ports)], strict=False):
        start %= scaler.size or 1
        values = torch.rand(rows, *port["shape"][1:], generator=generator)
        if "initial" in port:
            values = torch.tensor(port["initial"]).expand_as(values)
        elif field and field.kind == "box":
            mean, std = (side[start : start + field.size].view(field.shape) for side in (scaler.mean, scaler.std))
            values = mean + std * (2 * values - 1)
        elif field:
            low, high = (torch.tensor([value or 0 for value in side or (0,)]) for side in (field.low, field.high))
            low, high = (side.view(field.shape) if len(side) > 1 else side[0] for side in (low, high))
            values = (low + values * (high - low)).round()
        start += field.flat_size if field and field.kind != "image" else 0
        examples.append(values.to(getattr(torch, port["dtype"])).contiguous())
    return tuple(examples)


def _require_same_outputs(program: Program, traced: Any, model: Any, examples: tuple[Tensor, ...]) -> None:
    from onnx.reference import ReferenceEvaluator

    def arrays(outputs: Any) -> list[np.ndarray]:
        return [np.asarray(one) for one in (outputs if isinstance(outputs, tuple | list) else [outputs])]

    expected = arrays(program.module(*examples))
    given = {port["name"]: as_words(port, example) for port, example in zip(program.inputs, examples, strict=True)}
    with _quiet():
        found = {"torch.export": traced.module()(*examples), "ONNX": ReferenceEvaluator(model).run(None, given)}
    for kind, outputs in found.items():
        for port, ours, theirs in zip(program.outputs, expected, arrays(outputs), strict=True):
            if not _agree(as_words(port, ours) if kind == "ONNX" else ours, theirs):
                raise OfflineRLError(
                    f"The {kind} program gives another {port['name']} than the policy does, so nothing was written. "
                    "Upgrade torch and onnxscript, or use `offline_rl.load_policy`."
                )


def _agree(ours: np.ndarray, theirs: np.ndarray) -> bool:
    if ours.shape != theirs.shape or ours.dtype.kind != "f":
        return np.array_equal(ours, theirs)
    # A float64 output is a float32 one plus a constant.
    size = np.abs(ours).max() if ours.dtype == np.float32 else np.ptp(ours, axis=0).max()
    return np.allclose(ours, theirs, rtol=0, atol=1e-3 * max(float(size), 1))


def _targets(out: Path) -> list[Path]:
    """An earlier export is replaced, and nothing else."""
    stem = out / "policy" if out.is_dir() else out.with_suffix("") if out.suffix.lower() in SUFFIXES else out
    paths, ours = [Path(f"{stem}{suffix}") for suffix in SUFFIXES], False
    with contextlib.suppress(OSError, ValueError, AttributeError):
        ours = json.loads(paths[-1].read_bytes()).get("format") == FORMAT
    if not ours and (taken := [path for path in paths if path.exists()]):
        raise OfflineRLError(f"{taken[0]} exists, and is not from an earlier export. Choose another --out.")
    return paths


def _card(run: Run, policy: PolicyModule, program: Program, step: int) -> dict[str, Any]:
    dataset, bounds = run.record.dataset, list[tuple[float, float]]()
    continuous = zip(policy.action_scaler.low.tolist(), policy.action_scaler.high.tolist(), strict=True)
    for field in dataset.actions:
        if choices := choices_of(field):
            codes = [codes for column in columns_of(dataset, "action", field) for codes in column.codes] or choices
            numbers: Any = [range(len(one)) if any(isinstance(code, str) for code in one) else one for one in codes]
            bounds += [(float(min(one)), float(max(one))) for one in numbers]
        else:
            pairs = zip(element_offsets(dataset, "action", field), continuous, strict=False)
            bounds += [(low + offset, high + offset) for offset, (low, high) in pairs]
    return {
        "format": FORMAT,
        "format_version": 2 if dataset.coding else 1,
        "algorithm": run.record.algorithm,
        "run_id": run.record.id,
        "step": step,
        "dataset": dataset.dataset_id,
        "dataset_fingerprint": dataset.fingerprint,
        "frames": policy.observation_scaler.frames,
        "inputs": program.inputs,
        "outputs": program.outputs,
        "low": [low for low, _ in bounds],
        "high": [high for _, high in bounds],
        "sampling": program.sampling,
        "caller_must": left_to_the_caller(dataset),
    }


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The exporters warn of packages that we do not use, and some versions print to stdout."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
            yield
    finally:
        logging.disable(before)
