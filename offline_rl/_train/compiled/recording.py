"""Recording the operations of one real update, as a program that has no Python left in it.

`make_fx` would take seconds at every start, which a cached run should not wait for.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.fx.node import map_aggregate
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from offline_rl._train.compiled.rewrites import REWRITES, WITH_TENSORS
from offline_rl.nets.linear import IS_RECORDED

aten = torch.ops.aten
# The compiler may lay out a result otherwise than torch did, so that only a copy can have the new shape.
_VIEWS = ("aten.view.default", "aten._unsafe_view.default")
_READS_VALUES = "it reads a tensor's value, as `.item()`, `if` and indexing by a mask do"


class CannotCompile(Exception):
    """Its text says why."""


@dataclasses.dataclass(frozen=True)
class Variable:
    name: str


class Argument(NamedTuple):
    variable: Variable
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


class Step(NamedTuple):
    result: Variable
    operation: str
    args: Any
    kwargs: Any


class Program(NamedTuple):
    """It holds no weight, seed or real-valued setting: those are among its arguments, which are all contiguous."""

    arguments: list[Argument]
    steps: list[Step]
    results: list[Variable]

    def as_graph(self) -> fx.GraphModule:
        graph = fx.Graph()
        nodes = {argument.variable: graph.placeholder(argument.variable.name) for argument in self.arguments}

        def with_nodes(values: Any) -> Any:
            return map_aggregate(values, lambda value: nodes[value] if isinstance(value, Variable) else value)

        for result, name, args, kwargs in self.steps:
            if name in _VIEWS:
                name = "aten.reshape.default"
            function = operator.getitem if name == "getitem" else functools.reduce(getattr, name.split("."), torch.ops)
            nodes[result] = graph.call_function(function, with_nodes(args), with_nodes(kwargs))  # type: ignore[arg-type]
        graph.output(with_nodes(tuple(self.results)))
        return fx.GraphModule({}, graph)


def record(update: Callable[[], Tensor | None], inputs: Sequence[Tensor]) -> tuple[Program, list[Tensor]]:
    """Make the update. Returns its program, and the arguments that follow `inputs` in every call.

    Those are the memory of any other tensor that it meets, such as a weight, and its Python numbers.
    """
    recorder = _Recorder(inputs)
    token = IS_RECORDED.set(True)
    try:
        with _WithoutLists(), recorder:
            result = update()
    finally:
        IS_RECORDED.reset(token)
    results = [] if result is None else [recorder.variable_of(result)]
    for dtype, numbers in recorder.numbers.items():
        recorder.arguments[_numbers_of(dtype)] = torch.tensor(numbers, dtype=dtype, device=inputs[0].device)
    arguments = [
        Argument(key, tuple(value.shape), value.dtype, value.device) for key, value in recorder.arguments.items()
    ]
    return Program(arguments, recorder.steps, results), list(recorder.arguments.values())[len(inputs) :]


def _numbers_of(dtype: torch.dtype) -> Variable:
    return Variable(f"numbers{dtype.itemsize}")


class _WithoutLists(TorchFunctionMode):
    """These read values without an operation that the recorder would see."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (Tensor.tolist, Tensor.numpy, Tensor.__array__):
            raise CannotCompile(_READS_VALUES)
        return function(*args, **kwargs or {})


class _Recorder(TorchDispatchMode):
    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.arguments: dict[Variable, Tensor] = {}
        self.numbers: dict[torch.dtype, list[float]] = {}
        self.steps: list[Step] = []
        self._variables = WeakIdKeyDictionary()
        self._memories: dict[tuple[int, torch.dtype], Variable] = {}
        for tensor in inputs:
            self._variables[tensor] = self._argument(tensor)

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if operation in REWRITES:
            with self:
                result = REWRITES[operation](*args, **kwargs)
            if result is not NotImplemented:
                return result
        if _reads_values(operation, args):
            raise CannotCompile(_READS_VALUES)
        result = operation(*args, **kwargs)
        if operation.namespace == "profiler":
            return result
        if operation in WITH_TENSORS and float in map(type, args):
            dtype = result.dtype if result.is_floating_point() else torch.result_type(args[0], 1.0)
            if dtype in (torch.float32, torch.float64):
                args = [self._number(value, dtype) if isinstance(value, int | float) else value for value in args]
                operation = WITH_TENSORS[operation]
        variable = self._step(operation, *args, **kwargs)
        if isinstance(result, Tensor):
            self._variables[result] = variable
        for position, part in enumerate(result) if isinstance(result, list | tuple) else ():
            if isinstance(part, Tensor):
                self._variables[part] = self._step("getitem", variable, position)
        return result

    def _step(self, operation: Any, /, *args: Any, **kwargs: Any) -> Variable:
        values = map_aggregate((args, kwargs), self.variable_of)
        self.steps.append(Step(Variable(f"step{len(self.steps)}"), str(operation), *values))
        return self.steps[-1].result

    def _argument(self, tensor: Tensor) -> Variable:
        variable = Variable(f"argument{len(self.arguments)}")
        self.arguments[variable] = tensor
        return variable

    def _number(self, value: float, dtype: torch.dtype) -> Variable:
        numbers = self.numbers.setdefault(dtype, [])
        numbers.append(value)
        return self._step(aten.select.int, _numbers_of(dtype), 0, len(numbers) - 1)

    def variable_of(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if value not in self._variables:
            self._variables[value] = self._view_of_memory(value)
        return self._variables[value]

    def _view_of_memory(self, tensor: Tensor) -> Variable:
        """Tensors that share their memory share one argument, so that a change to one is seen in the other."""
        storage = tensor.untyped_storage()
        key = storage._cdata, tensor.dtype
        is_whole = tensor.is_contiguous() and tensor.nbytes == storage.nbytes()
        if key not in self._memories:
            self._memories[key] = self._argument(tensor.detach() if is_whole else tensor.new_empty(0).set_(storage))
        memory = self._memories[key]
        # Inductor would copy a whole buffer to change a few of its rows through a view.
        if is_whole and self.arguments[memory].shape == tensor.shape:
            return memory
        if self.arguments[memory].dim() != 1:
            memory = self._step(aten.view.default, memory, [-1])
        start = tensor.storage_offset()
        if not tensor.is_contiguous():
            return self._step(aten.as_strided.default, memory, list(tensor.shape), list(tensor.stride()), start)
        if tensor.nbytes < storage.nbytes():
            memory = self._step(aten.slice.Tensor, memory, 0, start, start + tensor.numel())
        return self._step(aten.view.default, memory, list(tensor.shape))


def _reads_values(operation: Any, args: Any) -> bool:
    if operation is aten.index.Tensor:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operation.tags))
