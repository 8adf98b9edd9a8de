"""An ONNX file as a policy. Our exports say in their card what they take; any other file has to fit beyond doubt."""

import contextlib
import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from offline_rl._core.console import note_once
from offline_rl._core.errors import OfflineRLError, check_format_version, first_line
from offline_rl._core.lists import abbreviated
from offline_rl._core.random import Random
from offline_rl._ope.agents import (
    column_names,
    logged_columns,
    logged_fields,
    require_categories,
    require_columns,
    stored_actions,
)
from offline_rl._policy.files import EXPORT_FORMAT, EXPORT_FORMAT_VERSION
from offline_rl._policy.policy import as_action
from offline_rl._schema import codec
from offline_rl._schema.manifest import Manifest
from offline_rl._schema.spaces import numeric, without_ones
from offline_rl._settings.limits import parse_measure_limits

NOISE = "noise"
_DTYPES = {"float": "float32", "double": "float64", "string": "object"}
Port = dict[str, Any]
"""An input, with its `name`, `dtype` and `shape`, and whatever else a card says of it."""


class OnnxAgent:
    def __init__(self, path: Path, dataset: Manifest, noise: str) -> None:
        """`noise` is what an input of that name is given: `normal` or `zero`."""
        self.name = str(path)
        self.dataset = dataset
        self.noise = noise
        self.session = _session(path)
        card = _card(path, self.session)
        described = {port["name"]: port for port in card.get("inputs", ())}
        self.ports = [described.get(value.name, {}) | _port(value) for value in self.session.get_inputs()]
        self.takes_noise = any(port["name"] == NOISE for port in self.ports)
        self.limits = parse_measure_limits(";".join(card.get("limits", {}).get("measures", ())))
        self.frames = card.get("frames", 1)
        self.observed = [port for port in self.ports if not self._is_further(port)]
        self._bind_observations(has_card=bool(card))
        self.outputs = [value.name for value in self.session.get_outputs()]
        self._bind_actions(card.get("outputs", ()))
        # A file may have been written for one row at a time.
        self.rows_at_once = next((port["shape"][0] for port in self.ports if port["shape"][0]), None)

    def _is_further(self, port: Port) -> bool:
        kind = port["name"].partition("/")[0]
        if kind == "goal":
            raise OfflineRLError(f"{self.name} needs a goal, and a log names none. Score it in an environment.")
        if port["name"] in ("reward", NOISE) or "initial" in port or "distribution" in port:
            if None in port["shape"][1:]:
                raise OfflineRLError(f"The input {port['name']} of {self.name} has no fixed size. Export it with one.")
            return True
        if "/" in port["name"] and kind in ("state", NOISE):
            raise OfflineRLError(
                f"Only the card of {self.name} says what {port['name']} takes. Put it beside the file."
            )
        return False

    def _bind_observations(self, has_card: bool) -> None:
        """Give each port the `columns` or the `field` that feeds it."""
        dataset = self.dataset
        names = column_names(dataset, "observation")
        fields = numeric(dataset.observations)
        labels = [field.label("observation").replace("observation/observation", "observation") for field in fields]
        inputs = [port["name"].replace("observation/observation", "observation") for port in self.observed]
        sizes = dict.fromkeys(names, 1)
        if dataset.coding:
            sizes = {column.name: math.prod(column.shape) for column in dataset.coding.observations}

        if inputs and names and all(port.get("columns") for port in self.observed):
            read = [name for port in self.observed for name in port["columns"]]
            require_columns(self.name, dataset, read, column_names(dataset, "action"))
            require_categories(
                self.name, dataset, {port["columns"][0]: port.get("codes", ()) for port in self.observed}
            )
            shapes = [[sum(sizes[name] for name in port["columns"])] for port in self.observed]
        elif sorted(inputs) == sorted(labels) or (len(inputs) == len(fields) == 1 and inputs[0] not in names):
            for port, name in zip(self.observed, inputs, strict=True):
                port["columns"] = None
                port["field"] = labels.index(name) if name in labels else 0
            shapes = [list(fields[port["field"]].shape) for port in self.observed]
            if not has_card and len(names) > 1:
                note_once(f"{self.name} does not name its columns. It is given {self._layout(labels)}.")
        elif inputs and set(inputs) <= set(names):
            for port in self.observed:
                port["columns"] = [port["name"]]
            shapes = [[sizes[name]] for name in inputs]
        else:
            raise self._mismatch(labels)

        for port, shape in zip(self.observed, shapes, strict=True):
            given = port["shape"][1 + (self.frames > 1) :]
            wanted = shape if None in given else without_ones(shape)
            if port["columns"] and None not in given:
                given = [math.prod(given)]
            given = given if None in given else without_ones(given)
            if len(given) != len(wanted) or any(
                size not in (None, other) for size, other in zip(given, wanted, strict=True)
            ):
                raise self._mismatch(labels)
            if None in port["shape"][1:]:
                port["shape"] = [port["shape"][0], *shape]

    def _layout(self, labels: Sequence[str]) -> str:
        parts = []
        for label, field in zip(labels, numeric(self.dataset.observations), strict=True):
            text = f"{label} [{', '.join(map(str, ['batch', *field.shape]))}]"
            if column_names(self.dataset, "observation"):
                text += f" of {abbreviated(codec.element_labels(self.dataset, 'observation', field), 12)}"
            parts.append(text)
        return "; ".join(parts)

    def _mismatch(self, labels: Sequence[str]) -> OfflineRLError:
        shapes = {port["name"]: ", ".join(str(size or "any") for size in port["shape"]) for port in self.ports}
        takes = "; ".join(f"{name} [{shape}]" for name, shape in shapes.items())
        return OfflineRLError(
            f"{self.name} takes {takes or 'nothing'}, and {self.dataset.dataset_id} gives {self._layout(labels)}. "
            "Put an export's card beside it, or call it from a function, and name that as FILE.py:function."
        )

    def _bind_actions(self, described: Sequence[Port]) -> None:
        """`actions` has the outputs that make up the action, each with its columns if the card names them."""
        names = column_names(self.dataset, "action")
        ports = [port for port in described if port["name"].partition("/")[0] == "action"]
        self.columns = {port["name"]: port["columns"] for port in ports if names and port.get("columns")}
        labels = [field.label("action") for field in self.dataset.actions]
        if not self.columns and names and {f"action/{name}" for name in names} <= set(self.outputs):
            self.columns = {f"action/{name}": [name] for name in names}
        if self.columns:
            require_columns(self.name, self.dataset, (), [name for part in self.columns.values() for name in part])
            return
        if len(labels) == 1 and labels[0] not in self.outputs:
            labels = self.outputs if len(self.outputs) == 1 else ["actions"]
        if not set(labels) <= set(self.outputs):
            raise OfflineRLError(
                f"{self.name} has the outputs {abbreviated(self.outputs)}, so it is not clear which is the action. "
                "Call it from a function of your own, and name that as FILE.py:function."
            )
        self.action_outputs = labels

    def start(self, count: int, seed: int) -> None:
        self.memory = {}
        self.stacks: dict[str, np.ndarray] = {}
        for port in self.ports:
            if "initial" in port:
                initial = np.array(port["initial"], port["dtype"])
                self.memory[port["name"]] = np.broadcast_to(initial, (count, *port["shape"][1:])).copy()

    def act(self, episodes: Tensor, observation: Sequence[Tensor], reward: Tensor, random: Random) -> list[Tensor]:
        live = episodes.numpy()
        try:
            feed = self._observations(live, observation)
            for port in self.ports:
                if port["name"] not in feed:
                    feed[port["name"]] = self._further(port, live, reward, random).astype(port["dtype"])
            outputs = self._run(feed, len(live))
        except Exception as error:  # ONNX Runtime's errors share no other base.
            raise OfflineRLError(
                f"{self.name} fails on the observations of {self.dataset.dataset_id} ({first_line(error)}). Check that "
                "it was made for this task."
            ) from None
        for name, values in self.memory.items():
            values[live] = outputs[f"next_{name}"]
        return stored_actions(self.dataset, self._action(outputs), len(live), self.name)

    def _observations(self, live: np.ndarray, observation: Sequence[Tensor]) -> dict[str, np.ndarray]:
        by_name = bool(self.observed[0]["columns"])
        columns = logged_columns(self.dataset, "observation", observation) if by_name else {}
        fields = [] if by_name else logged_fields(self.dataset, observation)
        feed = {}
        for port in self.observed:
            name = port["name"]
            parts = [columns[column] for column in port["columns"]] if by_name else [fields[port["field"]]]
            values = np.hstack([part.reshape(len(live), -1) for part in parts]).astype(port["dtype"])
            if self.frames > 1:
                if name not in self.stacks:  # An episode's first frame stands in for those before it.
                    self.stacks[name] = values[:, None].repeat(self.frames, axis=1)
                values = np.concatenate([self.stacks[name][live, 1:], values[:, None]], axis=1)
                self.stacks[name][live] = values
            feed[name] = values.reshape(len(live), *port["shape"][1:])
        return feed

    def _further(self, port: Port, live: np.ndarray, reward: Tensor, random: Random) -> np.ndarray:
        shape = (len(live), *port["shape"][1:])
        if "initial" in port:
            return self.memory[port["name"]][live]
        if port["name"] == "reward":
            return reward.numpy().reshape(shape)
        if port["name"] == NOISE and self.noise == "zero":
            return np.zeros(shape)
        return (random.uniform(*shape) if port.get("distribution") == "uniform" else random.normal(*shape)).numpy()

    def _run(self, feed: dict[str, np.ndarray], rows: int) -> dict[str, np.ndarray]:
        size = self.rows_at_once
        if not size:
            return dict(zip(self.outputs, self.session.run(None, feed), strict=True))
        batches = (np.arange(math.ceil(rows / size) * size) % rows).reshape(-1, size)
        results = [self.session.run(None, {name: values[batch] for name, values in feed.items()}) for batch in batches]
        joined = [np.concatenate(list(map(np.atleast_1d, parts)))[:rows] for parts in zip(*results, strict=True)]
        return dict(zip(self.outputs, joined, strict=True))

    def _action(self, outputs: dict[str, np.ndarray]) -> Any:
        if not self.columns:
            arrays = [outputs[name] for name in self.action_outputs]
            return as_action(arrays, self.dataset.actions) if len(arrays) > 1 else arrays[0]
        shapes = {column.name: column.shape for column in self.dataset.coding.actions} if self.dataset.coding else {}
        action = {}
        for output, names in self.columns.items():
            values = outputs[output].reshape(len(outputs[output]), -1)
            edges = np.cumsum([math.prod(shapes.get(name, ())) for name in names])
            for name, part in zip(names, np.hsplit(values, edges[:-1]), strict=True):
                action[name] = part[:, 0] if part.shape[1] == 1 and not shapes.get(name) else part
        return action


def _session(path: Path) -> Any:
    try:
        import onnxruntime
    except ImportError:
        raise OfflineRLError(f"Judging {path} needs ONNX Runtime. Run `pip install onnxruntime`.") from None
    if not path.is_file():
        raise OfflineRLError(f"There is no file {path}. Check the path.")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 4  # Its errors are raised too.
    try:
        return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    except Exception as error:
        raise OfflineRLError(f"ONNX Runtime cannot read {path} ({first_line(error)}). Export it again.") from None


def _port(value: Any) -> Port:
    dtype = value.type.removeprefix("tensor(").removesuffix(")")
    shape = [size if isinstance(size, int) and size > 0 else None for size in value.shape]
    return {"name": value.name, "dtype": _DTYPES.get(dtype, dtype), "shape": shape or [None]}


def _card(path: Path, session: Any) -> dict[str, Any]:
    """The card within the file, or else the one beside it. Empty if there is none."""
    beside = path.with_suffix(".json")
    text = session.get_modelmeta().custom_metadata_map.get(EXPORT_FORMAT)
    card = {}
    with contextlib.suppress(FileNotFoundError, ValueError):  # Another program's file may have that name.
        card = json.loads(text or beside.read_bytes())
    if not (isinstance(card, dict) and card.get("format") == EXPORT_FORMAT):
        return {}
    check_format_version(path if text else beside, card.get("format_version"), EXPORT_FORMAT_VERSION)
    with contextlib.suppress(KeyError, TypeError):
        listed = [(port["name"], port["shape"][1:]) for port in (*card["inputs"], *card["outputs"])]
        if listed == [(value.name, value.shape[1:]) for value in (*session.get_inputs(), *session.get_outputs())]:
            return card
    raise OfflineRLError(
        f"{beside} is not the card of {path}: their inputs or outputs differ. Export the policy again."
    )
