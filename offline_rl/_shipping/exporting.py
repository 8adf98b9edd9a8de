"""A policy as ONNX and as a `torch.export` program, with a card that says how to call them."""

import contextlib
import io
import json
import logging
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from offline_rl._config.errors import OfflineRLError
from offline_rl._config.files import write_atomically, write_json
from offline_rl._nets.heads import CategoricalActor, GaussianActor, SquashedGaussianActor
from offline_rl._policy import PolicyModule, read_policy
from offline_rl._runs.folder import Run

FORMAT = "offline-rl policy"
FORMAT_VERSION = 1
SUFFIXES = (".onnx", ".pt2", ".json")
OPSET = 18
# For each stochastic actor: its further outputs, and how to draw an action from them.
SAMPLING = {
    "gaussian": (["mean", "std"], "clip(mean + std * normal(), low, high)"),
    "squashed_gaussian": (["mean", "std"], "low + (high - low) * (1 + tanh(mean + std * normal())) / 2"),
    "categorical": (["probabilities"], "low + choice(probabilities)"),
}


class _WithDistribution(nn.Module):
    def __init__(self, policy: PolicyModule) -> None:
        super().__init__()
        self.policy = policy

    def forward(self, *arrays: Tensor) -> tuple[Tensor, ...]:
        actor, scaler = self.policy.actor, self.policy.action_scaler
        found, shape = actor(self.policy.observation_scaler(arrays)), (-1, *scaler.field.shape)
        if isinstance(actor, CategoricalActor):
            return scaler.from_unit(found.argmax(dim=-1)), found.exp()
        mean, std = found[0], found[1].exp().expand_as(found[0])
        if isinstance(actor, SquashedGaussianActor):
            return scaler.from_unit(mean.tanh()), mean.reshape(shape), std.reshape(shape)
        assert isinstance(actor, GaussianActor)
        return scaler.from_unit(mean), scaler.from_unit(mean), (std * (scaler.high - scaler.low) / 2).reshape(shape)


def export(run: Run, source: Path, out: Path | None, stochastic: bool) -> dict[str, Any]:
    """Returns the card, with the files' paths."""
    onnx_path, program_path, card_path = _targets(out or run.path / "exported" / "policy")
    policy, step = read_policy(source)
    if stochastic and policy.kind not in SAMPLING:
        raise OfflineRLError(
            f"The policy of {run.path} is {policy.kind}, with no spread to export. Leave out --stochastic."
        )
    card = _card(run, policy, step, stochastic)
    names = [[port["name"] for port in card[side]] for side in ("inputs", "outputs")]
    examples = tuple(torch.zeros(2, *port["shape"][1:], dtype=getattr(torch, port["dtype"])) for port in card["inputs"])
    batch = torch.export.Dim("batch")
    with torch.no_grad(), _quiet():
        module = (_WithDistribution(policy) if stochastic else policy).eval()
        sizes = {"arrays": tuple({0: batch} for _ in examples)}
        program = torch.export.export(module, examples, dynamic_shapes=sizes)
        converted = torch.onnx.export(
            program, input_names=names[0], output_names=names[1], opset_version=OPSET, verbose=False
        )
    assert converted
    model = converted.model_proto
    for port in (*model.graph.input, *model.graph.output):
        port.type.tensor_type.shape.dim[0].dim_param = "batch"
    model.graph.ClearField("value_info")
    # Both would otherwise carry stack traces, with the paths of the machine that made them.
    for node in model.graph.node:
        node.ClearField("metadata_props")
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    torch.export.save(program, saved := io.BytesIO())

    card_path.parent.mkdir(parents=True, exist_ok=True)
    write_json(card_path, card)
    write_atomically(onnx_path, model.SerializeToString())
    write_atomically(program_path, saved.getvalue())
    return card | {"onnx": str(onnx_path), "torch_export": str(program_path), "card": str(card_path)}


def _targets(out: Path) -> list[Path]:
    """An earlier export is replaced, and nothing else."""
    stem = out / "policy" if out.is_dir() else out.with_suffix("") if out.suffix.lower() in SUFFIXES else out
    paths, ours = [Path(f"{stem}{suffix}") for suffix in SUFFIXES], False
    with contextlib.suppress(OSError, ValueError, AttributeError):
        ours = json.loads(paths[-1].read_bytes()).get("format") == FORMAT
    if not ours and (taken := [path for path in paths if path.exists()]):
        raise OfflineRLError(f"{taken[0]} exists, and is not from an earlier export. Choose another --out.")
    return paths


def _card(run: Run, policy: PolicyModule, step: int, stochastic: bool) -> dict[str, Any]:
    dataset, frames, scaler = run.record.dataset, policy.observation_scaler.frames, policy.action_scaler
    inputs = [
        {
            "name": field.label("observation"),
            "dtype": field.dtype,
            "shape": ["batch", *([frames] if frames > 1 else []), *field.shape],
            "columns": dataset.element_names.get("observation"),
        }
        for field in policy.observation_scaler.fields
    ]
    action = {
        "name": "action",
        "dtype": "int64" if scaler.choices else "float32",
        "shape": ["batch", *scaler.field.shape],
        "columns": dataset.element_names.get("action"),
    }
    further, sampling = SAMPLING[policy.kind] if stochastic else ([], None)
    form = {"dtype": "float32"} | ({"shape": ["batch", len(scaler.choices)], "columns": None} if scaler.choices else {})
    return {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "algorithm": run.record.algorithm,
        "run_id": run.record.id,
        "step": step,
        "dataset": dataset.dataset_id,
        "dataset_fingerprint": dataset.fingerprint,
        "frames": frames,
        "inputs": inputs,
        "outputs": [action, *(action | form | {"name": name} for name in further)],
        "low": scaler.low.tolist(),
        "high": scaler.high.tolist(),
        "sampling": sampling,
    }


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The exporters warn of packages that we do not use."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
