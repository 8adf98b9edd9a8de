"""Tensors and a JSON record in one safetensors file, with a format version and a checksum. Loading runs no code."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from offline_rl._core.errors import OfflineRLError, check_format_version, first_line
from offline_rl._core.files import write_atomically

_KEY = "offline_rl"


class DamagedFile(OfflineRLError):
    def __init__(self, path: Path, fault: str) -> None:
        super().__init__(f"{path} is damaged ({fault}). Restore it from a copy.")
        self.fault = fault


def save_tensors(path: Path, tensors: Mapping[str, Tensor], record: dict[str, Any], version: int) -> None:
    tensors = {name: tensors[name].detach().cpu().clone(memory_format=torch.contiguous_format) for name in tensors}
    header = {"format_version": version, "record": record, "sha256": _checksum(tensors, record)}
    path.parent.mkdir(exist_ok=True)
    write_atomically(path, safetensors.torch.save(dict(tensors), {_KEY: json.dumps(header, sort_keys=True)}))


def load_tensors(path: Path, version: int) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The record comes with the file's `format_version`, which is at most `version`."""
    try:
        with safetensors.safe_open(path, framework="pt") as file:
            header = json.loads(file.metadata()[_KEY])
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        check_format_version(path, header["format_version"], version)
        if header["sha256"] != _checksum(tensors, header["record"]):
            raise DamagedFile(path, "its checksum does not match")
    except (safetensors.SafetensorError, ValueError, KeyError, TypeError) as error:
        raise DamagedFile(path, first_line(error)) from None
    return tensors, header["record"] | {"format_version": header["format_version"]}


def with_prefix(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors whose names start so, under the rest of their names."""
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def _checksum(tensors: Mapping[str, Tensor], record: dict[str, Any]) -> str:
    digest = hashlib.sha256(json.dumps(record, sort_keys=True).encode())
    for name in sorted(tensors):
        digest.update(name.encode() + tensors[name].reshape(-1).view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()
