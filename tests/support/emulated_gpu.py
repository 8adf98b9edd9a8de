"""A GPU on the CPU. Its tensors hold values, and it refuses what CUDA refuses. Torch knows it as the device `meta`.

It has CUDA's rules for mixing devices, pinning, copies that do not wait, and graphs. It has neither its speed nor its
rounding, and no bfloat16.
"""

import contextlib
import importlib
import types
from pathlib import Path
from unittest import mock

import torch
from tensordict import MemoryMappedTensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, return_and_correct_aliasing

DEVICE = torch.device("meta")
COPIES = ("copy_", "_to_copy")
INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")
# The host must wait for the device to learn the result, or its size.
WAITING = ("_local_scalar_dense", "nonzero", "masked_select", "equal", "allclose", "_unique2")


def tensors_in(values):
    """Torch's pytrees would do, at several times the cost."""
    tensors = []
    for value in values:
        if isinstance(value, torch.Tensor):
            tensors.append(value)
        elif isinstance(value, list | tuple):
            tensors += tensors_in(value)
    return tensors


def with_tensors(change, value):
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, dict):
        return {key: with_tensors(change, item) for key, item in value.items()}
    return type(value)([with_tensors(change, item) for item in value]) if isinstance(value, list | tuple) else value


class GpuTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, held):
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset(), "dtype": held.dtype}
        return torch.Tensor._make_wrapper_subclass(cls, held.shape, device=DEVICE, **layout)

    def __init__(self, held):
        self.held = held

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return EmulatedGpu.current.run(operation, args, kwargs or {})

    def tolist(self):
        return self.cpu().tolist()

    def new_tensor(self, data, dtype=None):
        return torch.tensor(data, dtype=dtype or self.dtype, device=DEVICE)

    def __repr__(self):
        return f"GpuTensor({self.held})"

    def __format__(self, specification):
        return format(self.held, specification)


class Graph:
    """Replays kernels on the memory that they were captured with. None of the Python around them runs."""

    def __init__(self):
        self.kernels = []
        self.overwritten = []
        self.is_broken = False

    @torch.no_grad()
    def replay(self):
        EmulatedGpu.current.replays += 1
        with _disable_current_modes():
            for operation, args, kwargs, outputs in self.kernels:
                results = tensors_in([operation(*args, **kwargs)])
                for output, result in zip(outputs, results, strict=False):
                    if output is not None:
                        output.copy_(result)


class Event:
    """A copy to the host that does not wait holds zeros until an event after it is waited for."""

    def record(self):
        self.copies = EmulatedGpu.current.copies_under_way
        EmulatedGpu.current.copies_under_way = []

    def synchronize(self):
        for destination, values in self.copies:
            destination.copy_(values)


class EmulatedGpu(TorchDispatchMode):
    """Within its block, `device=auto` and `device=cuda` choose it."""

    current = None

    def __init__(self):
        super().__init__()
        self.memory = 2**34
        self.largest_allocation = 2**34
        self.stream = "default"
        self.capturing = None
        self.copies_under_way = []
        self.operations = 0
        self.replays = 0
        self.graphs = []
        self.pools = set()
        self.convolution_flags = set()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        return self.run(operation, args, kwargs or {})

    def run(self, operation, args, kwargs):
        name = operation.overloadpacket.__name__
        tensors = tensors_in([*args, *kwargs.values()])
        reads_device = any(isinstance(tensor, GpuTensor) for tensor in tensors)
        ends_on_device = reads_device if kwargs.get("device") is None else torch.device(kwargs["device"]) == DEVICE
        if not (reads_device or ends_on_device):
            return operation(*args, **kwargs)
        self.operations += 1
        self._require_allowed(name, args, kwargs, tensors, ends_on_device)
        if name == "convolution":
            self.convolution_flags.add((torch.backends.cudnn.deterministic, torch.backends.cudnn.allow_tf32))

        held_args, held_kwargs = with_tensors(lambda tensor: getattr(tensor, "held", tensor), (args, kwargs))
        if "device" in held_kwargs:
            held_kwargs["device"] = torch.device("cpu")
        if self.capturing and operation._schema.is_mutable and torch.Tag.inplace_view not in operation.tags:
            self.capturing.overwritten += [
                (t.held.detach(), t.held.clone()) for t in tensors if isinstance(t, GpuTensor)
            ]
        result = operation(*held_args, **held_kwargs)
        if torch.Tag.inplace_view in operation.tags:
            return return_and_correct_aliasing(operation, args, kwargs, args[0])
        if self.capturing and not operation.is_view:
            self._capture(operation, held_args, held_kwargs, result)

        if not ends_on_device and kwargs.get("non_blocking"):
            self.copies_under_way.append((result, result.clone()))
            return result.zero_()
        if not ends_on_device:
            return result
        originals = {id(getattr(tensor, "held", tensor)): tensor for tensor in tensors if operation._schema.is_mutable}
        return with_tensors(lambda held: originals[id(held)] if id(held) in originals else self._allocate(held), result)

    def _allocate(self, held):
        if held._base is None and held.nbytes > self.largest_allocation:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return GpuTensor(held)

    def _capture(self, operation, args, kwargs, result):
        outputs = [] if operation._schema.is_mutable else tensors_in([result])
        inputs = [leaf.untyped_storage().data_ptr() for leaf in tensors_in(args)]
        outputs = [None if o.untyped_storage().data_ptr() in inputs else o.detach() for o in outputs]
        self.capturing.kernels.append((operation, *with_tensors(torch.Tensor.detach, (args, kwargs)), outputs))

    def _require_allowed(self, name, args, kwargs, tensors, ends_on_device):
        on_host = [tensor for tensor in tensors if not isinstance(tensor, GpuTensor)]
        if any(tensor.is_meta for tensor in on_host):
            raise NotImplementedError(f"{name} got a tensor that was made behind the emulator's back")
        if name in INDEXING:
            may_mix = isinstance(args[0], GpuTensor) and (
                name == "index" or isinstance(args[2], GpuTensor) or not args[2].dim()
            )
        else:
            # A single number may come from the host, unless it is stacked or written to.
            is_written = name.endswith("_") and not name.endswith("__") and any(args[0] is tensor for tensor in on_host)
            may_mix = all(not tensor.dim() for tensor in on_host) and name not in ("stack", "cat") and not is_written
        if on_host and len(on_host) < len(tensors) and name not in COPIES and not may_mix:
            raise RuntimeError(f"Expected all tensors to be on the same device, in {name}")
        if kwargs.get("generator") is not None:
            raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
        for alike in zip(*filter(None, args[:4]), strict=True) if name.startswith("_fused_") else ():
            if len({tuple(s for s, n in zip(t.stride(), t.shape, strict=True) if n > 1) for t in alike}) > 1:
                raise RuntimeError("params, grads, exp_avgs, and exp_avg_sqs must have same dtype, device, and layout")
        uses_mask = name == "index" and any(tensor.dtype == torch.bool for tensor in tensors[1:])
        crosses = not ends_on_device or (on_host and (name in COPIES or any(tensor.dim() for tensor in on_host)))
        if self.capturing and (name in WAITING or uses_mask or crosses):
            self.capturing.is_broken = True
            raise RuntimeError(f"CUDA error: operation not permitted when stream is capturing, in {name}")

    @contextlib.contextmanager
    def _graph(self, graph, pool=None, capture_error_mode=None):
        """As torch's, it changes nothing, and leaves its own stream current if the capture is broken."""
        stream = self.stream
        self.stream = "side"
        self.capturing = graph
        self.pools.add(pool or object())
        try:
            yield
        finally:
            self.capturing = None
            for held, values in reversed(graph.overwritten):
                held.copy_(values)
            graph.overwritten = []
            if graph.is_broken:
                raise RuntimeError("CUDA error: operation failed due to a previous error during capture")
            self.stream = stream
        self.graphs.append(graph)

    @contextlib.contextmanager
    def _on_stream(self, stream):
        before = self.stream
        self.stream = stream
        try:
            yield
        finally:
            self.stream = before

    def _replacements(self):
        def moved_afterwards(make):
            return lambda *args, device=None, **kwargs: (
                make(*args, **kwargs).to(device) if device else make(*args, **kwargs)
            )

        def health_check(optimiser, check=torch.optim.Optimizer._accelerator_graph_capture_health_check):
            stream = types.SimpleNamespace(is_capturing=lambda: bool(self.capturing))
            if isinstance(optimiser.param_groups[0]["params"][0], GpuTensor):
                with mock.patch.multiple(
                    torch.accelerator,
                    current_accelerator=lambda **_: torch.device("cuda"),
                    current_stream=lambda: stream,
                ):
                    check(optimiser)

        yield torch, {"tensor": moved_afterwards(torch.tensor), "as_tensor": moved_afterwards(torch.as_tensor)}
        yield torch.Tensor, {"pin_memory": lambda t: torch.empty_strided(t.shape, t.stride(), dtype=t.dtype).copy_(t)}
        # TensorDict cannot make a tensor of its own class under a dispatch mode.
        yield MemoryMappedTensor, {"from_filename": _disable_current_modes()(MemoryMappedTensor.from_filename)}
        yield torch.optim.Optimizer, {"_accelerator_graph_capture_health_check": health_check}
        for name in ("adam", "sgd"):
            yield (
                importlib.import_module(f"torch.optim.{name}"),
                {"_device_dtype_check_for_fused": lambda *_, **__: None},
            )
        yield importlib.import_module("torch.optim.adam"), {"_get_capturable_supported_devices": lambda **_: ["meta"]}
        yield importlib.import_module("offline_rl._train.device"), {"gpu_device": lambda _: DEVICE}
        cuda = {
            "is_available": lambda: True,
            "device_count": lambda: 1,
            "current_device": lambda: 0,
            "device": contextlib.nullcontext,
            "get_device_capability": lambda _: (8, 0),
            "get_device_name": lambda *_: "emulated GPU",
            "mem_get_info": lambda _: (self.memory, self.memory),
            "default_generators": [torch.default_generator],
            "synchronize": lambda *_: None,
            "is_current_stream_capturing": lambda: bool(self.capturing),
            "current_stream": lambda: self.stream,
            "stream": self._on_stream,
            "graph_pool_handle": object,
            "graph": self._graph,
            "CUDAGraph": Graph,
            "Event": Event,
        }
        yield torch.cuda, cuda

    @contextlib.contextmanager
    def plugged_in(self):
        importlib.import_module("torch._dynamo")  # It must not find a GPU as it is imported.
        with contextlib.ExitStack() as patches:
            patches.enter_context(mock.patch.object(EmulatedGpu, "current", self))
            for owner, attributes in self._replacements():
                patches.enter_context(mock.patch.multiple(owner, **attributes))
            yield patches.enter_context(self)


IN_WORKERS = f"""
import sys
if "offline_rl._launch.worker" in sys.orig_argv:
    sys.path.append({str(Path(__file__).parents[2])!r})
    from tests.support.emulated_gpu import EmulatedGpu
    plugged_in = EmulatedGpu().plugged_in()
    plugged_in.__enter__()
"""


def plug_into_workers(monkeypatch):
    """Gives each worker process of a sweep an emulated GPU of its own."""
    folder = Path("emulator").absolute()
    folder.mkdir()
    (folder / "sitecustomize.py").write_text(IN_WORKERS)
    monkeypatch.setenv("PYTHONPATH", str(folder))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
