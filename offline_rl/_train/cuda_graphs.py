"""Updates as CUDA graphs. Each graph is checked against the same updates run eagerly, before it is trusted."""

import collections
import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from offline_rl._core.console import warn
from offline_rl._core.errors import first_line

# Optimisers, libraries and caches set themselves up in the first calls, which a graph must not record.
EAGER_CALLS = 2
# Some GPU kernels add in no fixed order, and Adam turns a tiny gradient's last bits into a whole step. So a tensor may
# differ by this share of how far the updates moved it. A value that a graph froze by mistake differs by far more.
TOLERANCE = 0.05


def cuda_capture(function: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
    """Record the function without running it. Returns what replays it, and the tensors that each replay fills."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):  # Evaluation goes on in another thread.
        outputs = function()
    return graph.replay, outputs


@dataclasses.dataclass
class _Graph:
    replay: Callable[[], None]
    inputs: Any
    outputs: Any


class Graphs:
    """`state` gives every tensor that updates change."""

    def __init__(self, device: torch.device, state: Callable[[], dict[str, Tensor]]) -> None:
        self.device, self.state = device, state
        self.capture = cuda_capture if device.type == "cuda" else None
        self._calls: collections.Counter[Hashable] = collections.Counter()
        self._graphs: dict[Hashable, _Graph] = {}

    def run(self, variant: Hashable, seed: int, function: Callable[..., Any], *inputs: Any) -> Any:
        """Call the function, or replay its graph. `seed` is for algorithms that draw from torch's own generator."""
        self._reseed(seed)
        if graph := self._graphs.get(variant):
            for static, given in zip(tree_leaves(graph.inputs), tree_leaves(inputs), strict=True):
                if isinstance(given, Tensor):
                    static.copy_(given, non_blocking=True)
            graph.replay()
            return graph.outputs
        if self.device.type != "cpu":
            inputs = tree_map_only(Tensor, lambda tensor: tensor.to(self.device, non_blocking=True), inputs)
        if self.capture:
            self._calls[variant] += 1
            if self._calls[variant] > EAGER_CALLS:
                return self._capture(variant, seed, function, tree_map_only(Tensor, torch.clone, inputs))
        return function(*inputs)

    def _reseed(self, seed: int) -> None:
        on_gpu = self.device.type == "cuda"
        (torch.cuda.default_generators[self.device.index] if on_gpu else torch.default_generator).manual_seed(seed)

    def _capture(self, variant: Hashable, seed: int, function: Callable[..., Any], inputs: Any) -> Any:
        """Either way, the state ends as the eager updates left it."""
        assert self.capture
        before = self._copy()
        outputs = function(*inputs)
        after = self._copy()
        try:
            self._put_back(before)
            replay, static_outputs = self.capture(lambda: function(*inputs))
            self._put_back(before)
            self._reseed(seed)
            replay()
            fault = self._difference(before, after)
        except Exception as error:
            fault = f"capturing it failed ({first_line(error)})"
        self._put_back(after)
        if fault:
            warn(f"The update cannot run as a CUDA graph: {fault}. Training goes on eagerly, which is slower.")
            self.capture, self._graphs = None, {}
        else:
            self._graphs[variant] = _Graph(replay, inputs, static_outputs)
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
            found, expected, start = (
                one.detach().double().nan_to_num(0, 0, 0) for one in (tensor, eager[name], before[name])
            )
            if (found - expected).norm() > TOLERANCE * (expected - start).norm() + 1e-6 * expected.norm():
                return f"its {name} differs from that of the same updates run eagerly"
        return None
