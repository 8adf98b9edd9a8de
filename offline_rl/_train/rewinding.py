"""Making the same update twice, to check a fast way against the eager one."""

import pickle
import random
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from offline_rl._core.lists import grouped
from offline_rl._policy.files import weights_of

# Two ways add in different orders, and Adam turns a tiny gradient's last bits into a whole step. So a network may
# differ by this share of how far the updates moved it. A value that was frozen by mistake differs by far more.
TOLERANCE = 0.05
_LIBRARIES = ("offline_rl.", "torch.", "builtins")
State = Callable[[], dict[str, Tensor]]
"""Gives every tensor that updates change."""


def copy_of(state: State) -> dict[str, Tensor]:
    return {name: tensor.detach().clone() for name, tensor in state().items()}


@torch.no_grad()
def put_back(state: State, saved: Mapping[str, Tensor]) -> None:
    """A running sum that began since then goes back to zero."""
    for name, tensor in state().items():
        tensor.copy_(saved[name] if name in saved else torch.zeros_like(tensor))
        tensor.grad = None


def difference(
    state: State, before: Mapping[str, Tensor], eager: Mapping[str, Tensor], tolerance: float = TOLERANCE
) -> str | None:
    """Says which part is not where the eager updates took it from `before`; None if all are."""
    now = state()
    for names in grouped(now, _part_of):
        # A diverged member of a population is NaN either way.
        actual, expected, start = (
            torch.cat([side.get(name, 0 * now[name]).detach().double().flatten() for name in names]).nan_to_num(0, 0, 0)
            for side in (now, eager, before)
        )
        if (actual - expected).norm() > tolerance * (expected - start).norm() + 1e-6 * expected.norm():
            return f"its {_part_of(names[0])} differs from that of the same updates run eagerly"
    return None


def _part_of(name: str) -> str:
    """A whole network, such as `algorithm.actor`, or one of its moments, such as `optimiser.actor/exp_avg`."""
    path, slash, moment = name.partition("/")
    return ".".join(path.split(".")[:2]) + slash + moment


def global_generators() -> dict[str, Any]:
    """Neither a checkpoint nor a graph holds these."""
    return {"Python's `random`": random.getstate(), "NumPy's generator": pickle.dumps(np.random.get_state())}


def plain_attributes(algorithm: nn.Module) -> dict[str, str]:
    """Those of every module, and the numbers in a user's classes and their files, as text."""

    def described(value: Any) -> str:
        if isinstance(value, Tensor):
            return "" if id(value) in saved else repr(value.flatten()[:1000].tolist())
        if isinstance(value, np.random.Generator | torch.Generator | random.Random):
            return repr(value.get_state().tolist() if isinstance(value, torch.Generator) else pickle.dumps(value))
        return repr(value) if isinstance(value, int | float | str | np.ndarray | np.generic) else ""

    saved = set(map(id, weights_of(algorithm).values()))
    attributes = {
        f"{path}.{name}".lstrip("."): "".join(map(described, tree_leaves(value)))
        for path, module in algorithm.named_modules()
        if not type(module).__module__.startswith(("torch", "tensordict"))
        for name, value in vars(module).items()
        if name not in ("_update_number", "_target_period", "_parameters", "_buffers")
    }
    users_classes = [kind for kind in type(algorithm).__mro__ if not kind.__module__.startswith(_LIBRARIES)]
    for kind in users_classes:
        shared = vars(sys.modules.get(kind.__module__, kind)) | vars(kind)
        attributes = {key: repr(value) for key, value in shared.items() if isinstance(value, int | float)} | attributes
    return attributes
