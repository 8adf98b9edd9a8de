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
from offline_rl._train.device import generator_of
from offline_rl._train.rewinding import State, copy_of, difference, put_back

# Optimisers, libraries and caches set themselves up in the first calls, which a graph must not record.
EAGER_CALLS = 2


@dataclasses.dataclass
class _Graph:
    graph: torch.cuda.CUDAGraph
    inputs: Any
    outputs: Any


class Graphs:
    def __init__(self, device: torch.device, state: State) -> None:
        self.device = device
        self.state = state
        self.enabled = device.type != "cpu"
        # Graphs never run at the same time, and each one's outputs are read at once, so they can share their memory.
        self._pool = torch.cuda.graph_pool_handle() if self.enabled else None
        self._calls: collections.Counter[Hashable] = collections.Counter()
        self._graphs: dict[Hashable, _Graph] = {}

    def run(self, variant: Hashable, seed: int, function: Callable[..., Any], *inputs: Any) -> Any:
        """Call the function, or replay its graph. `seed` is for algorithms that draw from torch's own generator."""
        generator_of(self.device).manual_seed(seed)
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

    def _capture(self, variant: Hashable, seed: int, function: Callable[..., Any], inputs: Any) -> Any:
        """Whether or not it succeeds, the state ends as the eager updates left it."""
        before = copy_of(self.state)
        outputs = function(*inputs)
        after = copy_of(self.state)
        graph = torch.cuda.CUDAGraph()
        try:
            put_back(self.state, before)
            # A failed capture leaves its own stream current, so the outer block puts ours back. Other threads go on.
            with (
                torch.cuda.stream(torch.cuda.current_stream()),
                torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"),
            ):
                static_outputs = function(*inputs)
            generator_of(self.device).manual_seed(seed)
            graph.replay()
            fault = difference(self.state, before, after)
        except Exception as error:
            fault = f"capturing it failed ({first_line(_first_cause(error))})"
        put_back(self.state, after)
        if fault:
            warn(f"The update cannot run as a CUDA graph: {fault}. Training goes on eagerly, which is slower.")
            self.enabled = False
            self._graphs.clear()
        else:
            note_once("The update runs as a CUDA graph.")
            self._graphs[variant] = _Graph(graph, inputs, static_outputs)
        return outputs


def _first_cause(error: BaseException) -> BaseException:
    """Ending a broken capture raises an error of its own, which says only that an earlier one occurred."""
    return error.__context__ if error.__context__ and "previous error" in str(error) else error
