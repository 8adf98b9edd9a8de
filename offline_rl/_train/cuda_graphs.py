"""Updates as CUDA graphs. Each graph is checked against the same updates run eagerly, before it is trusted."""

import collections
import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from offline_rl._core.console import note_once, warn
from offline_rl._core.errors import first_line

# Optimisers, libraries and caches set themselves up in the first calls, which a graph must not record.
EAGER_CALLS = 2
# Some GPU kernels add in no fixed order, and Adam turns a tiny gradient's last bits into a whole step. So a tensor may
# differ by this share of how far the updates moved it. A value that a graph froze by mistake differs by far more.
TOLERANCE = 0.05


@dataclasses.dataclass
class _Graph:
    graph: torch.cuda.CUDAGraph
    inputs: Any
    outputs: Any


class Graphs:
    """`state` gives every tensor that updates change."""

    def __init__(self, device: torch.device, state: Callable[[], dict[str, Tensor]]) -> None:
        self.device = device
        self.state = state
        self.enabled = device.type != "cpu"
        # Graphs never run at the same time, and each one's outputs are read at once, so they can share their memory.
        self._pool = torch.cuda.graph_pool_handle() if self.enabled else None
        self._calls: collections.Counter[Hashable] = collections.Counter()
        self._graphs: dict[Hashable, _Graph] = {}

    def run(self, variant: Hashable, seed: int, function: Callable[..., Any], *inputs: Any) -> Any:
        """Call the function, or replay its graph. `seed` is for algorithms that draw from torch's own generator."""
        self._reseed(seed)
        if self.device.type == "cpu":
            return function(*inputs)
        captured = self._graphs.get(variant)
        if captured:
            for static, given in zip(tree_leaves(captured.inputs), tree_leaves(inputs), strict=True):
                static.copy_(given, non_blocking=True)
            captured.graph.replay()
            return captured.outputs
        inputs = tree_map_only(Tensor, lambda tensor: tensor.to(self.device, non_blocking=True), inputs)
        self._calls[variant] += 1
        if self.enabled and self._calls[variant] > EAGER_CALLS:
            return self._capture(variant, seed, function, tree_map_only(Tensor, torch.clone, inputs))
        return function(*inputs)

    def _reseed(self, seed: int) -> None:
        on_cpu = self.device.type == "cpu"
        generator = torch.default_generator if on_cpu else torch.cuda.default_generators[torch.cuda.current_device()]
        generator.manual_seed(seed)

    def _capture(self, variant: Hashable, seed: int, function: Callable[..., Any], inputs: Any) -> Any:
        """Whether or not it succeeds, the state ends as the eager updates left it."""
        before = self._copy()
        outputs = function(*inputs)
        after = self._copy()
        graph = torch.cuda.CUDAGraph()
        try:
            self._put_back(before)
            # A failed capture leaves its own stream current, so the outer block puts ours back. Other threads go on.
            with (
                torch.cuda.stream(torch.cuda.current_stream()),
                torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"),
            ):
                static_outputs = function(*inputs)
            self._reseed(seed)
            graph.replay()
            fault = self._difference(before, after)
        except Exception as error:
            fault = f"capturing it failed ({first_line(_first_cause(error))})"
        self._put_back(after)
        if fault:
            warn(f"The update cannot run as a CUDA graph: {fault}. Training goes on eagerly, which is slower.")
            self.enabled = False
            self._graphs.clear()
        else:
            note_once("The update runs as a CUDA graph.")
            self._graphs[variant] = _Graph(graph, inputs, static_outputs)
        return outputs

    def _copy(self) -> dict[str, Tensor]:
        return {name: tensor.detach().clone() for name, tensor in self.state().items()}

    @torch.no_grad()
    def _put_back(self, saved: dict[str, Tensor]) -> None:
        for name, tensor in self.state().items():
            tensor.copy_(saved[name])
            tensor.grad = None

    def _difference(self, before: dict[str, Tensor], eager: dict[str, Tensor]) -> str | None:
        for name, tensor in self.state().items():
            # A diverged member of a population is NaN either way.
            replayed, expected, start = (
                values.detach().double().nan_to_num(0, 0, 0) for values in (tensor, eager[name], before[name])
            )
            if (replayed - expected).norm() > TOLERANCE * (expected - start).norm() + 1e-6 * expected.norm():
                return f"its {name} differs from that of the same updates run eagerly"
        return None


def _first_cause(error: BaseException) -> BaseException:
    """Ending a broken capture raises an error of its own, which says only that an earlier one occurred."""
    return error.__context__ if error.__context__ and "previous error" in str(error) else error
