"""Trying an algorithm on made-up data, to find mistakes that break resuming, CUDA graphs or populations."""

import contextlib
import copy
import pickle
import random
import traceback
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from offline_rl._core.errors import first_line
from offline_rl._core.random import Stream
from offline_rl._policy.files import weights_of
from offline_rl._policy.scalers import ActionScaler, ObservationScaler
from offline_rl._replay.columns import Columns
from offline_rl._replay.sampling import Pool, RememberingSampler, UniformSampler
from offline_rl._replay.transitions import BatchOptions, Transitions
from offline_rl._replay.units import Scalers
from offline_rl._schema.spaces import SpaceField
from offline_rl._settings.registry import Entry, find_algorithm
from offline_rl._settings.resolve import resolve
from offline_rl._settings.schema import Settings
from offline_rl._train.building import build_algorithm, form_for
from offline_rl._train.stacking import places_of_weights, substituted
from offline_rl._train.updater import Updater
from offline_rl.algorithms import DataSummary

# No two sizes are equal, so that a transposed dimension cannot pass.
OBSERVATIONS, ACTIONS, BATCH_SIZE, EPISODES, EPISODE_STEPS = 5, 3, 11, 4, 30
UPDATES = 4
CPU, FAKE_DEVICE = torch.device("cpu"), torch.device("meta")


def check(algorithm: str | type, overrides: Mapping[str, Any]) -> list[str]:
    entry = find_algorithm(algorithm)
    settings = resolve(entry, {"batch_size": BATCH_SIZE} | dict(overrides), given="in the call")
    found: list[str] = []
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"):
        for discrete in (False, True):
            if ("discrete" if discrete else "continuous") in form_for(entry.algorithm, discrete).actions:
                found += _mistakes(entry, settings, discrete)
    return list(dict.fromkeys(found))


class Trial:
    """An algorithm with made-up episodes to train on."""

    def __init__(self, entry: Entry, settings: Settings, discrete: bool, device: torch.device = CPU) -> None:
        generator, rows = torch.Generator().manual_seed(0), EPISODES * EPISODE_STEPS
        seen, following = torch.randn(2, rows, OBSERVATIONS, generator=generator)
        taken = torch.rand(rows, ACTIONS, generator=generator) * 2 - 1
        field = SpaceField(kind="box", shape=(ACTIONS,), low=(-1,) * ACTIONS, high=(1,) * ACTIONS)
        if discrete:
            taken, field = taken.argmax(dim=1), SpaceField(kind="discrete", shape=(), low=(0,), high=(ACTIONS - 1,))
        ends, bounds = torch.arange(1, rows + 1) % (2 * EPISODE_STEPS) == 0, torch.arange(0, rows + 1, EPISODE_STEPS)
        columns = Columns([seen], [following], [False], [taken], torch.randn(rows, generator=generator), ends, bounds)
        observations = ObservationScaler([SpaceField(kind="box", shape=(OBSERVATIONS,))], settings.frame_stack)
        scalers = Scalers(observations, ActionScaler([field]))

        self.algorithm = build_algorithm(entry.algorithm, settings, scalers.spaces)
        with torch.no_grad():
            self.algorithm.fit_to_data(DataSummary(-1, 1, observations.mean, observations.std))
        # `annotate_batch` reads values, which the fake device lacks.
        preparing = self.algorithm if device == CPU else copy.deepcopy(self.algorithm)
        self._preparer = Updater(preparing, Stream(1))
        self.algorithm.to(device)
        needs = self.algorithm.needs
        n_step = needs.chunk if needs.chunk > 1 else getattr(settings, "n_step", 1)
        options = BatchOptions(settings.discount, n_step=n_step, longest_n_step=n_step, spec=needs)
        self.data, self.device = Transitions(columns, scalers, options), device
        self.updater = Updater(self.algorithm, Stream(1, device))

    def batch(self, number: int) -> dict[str, Tensor]:
        pools, needs = [Pool(self.data, self.algorithm.settings.batch_size, self.data.count)], self.algorithm.needs
        sampler = RememberingSampler(pools, needs) if needs.remembers_rows else UniformSampler(pools)
        torch.default_generator.manual_seed(number)
        rows = self._preparer.prepared(sampler.uniform(Stream(2).at(number)), Stream(3).at(number))
        return {name: values.to(self.device) for name, values in rows.items()}

    def update(self, number: int, mode: contextlib.AbstractContextManager[Any] | None = None) -> None:
        rows = self.batch(number)
        torch.default_generator.manual_seed(number)
        with mode or contextlib.nullcontext():
            self.updater(number, rows)

    def saved(self) -> dict[str, Tensor]:
        return {name: tensor.detach().clone() for name, tensor in self.updater.state().items()}


def _mistakes(entry: Entry, settings: Settings, discrete: bool) -> Iterator[str]:
    settings = settings.model_copy(update={"sampler": "uniform"} if hasattr(settings, "sampler") else {})
    generators = _global_generators()
    trial = Trial(entry, settings, discrete)
    start = trial.saved()
    for number in range(1, UPDATES + 1):
        trial.update(number)
    halfway, attributes, addresses = trial.saved(), _attributes(trial), _addresses(trial)
    traces: dict[Any, list[list[str]]] = {}
    for number in range(UPDATES + 1, 2 * UPDATES + 1):
        trial.update(number, operations := _Operations())
        traces.setdefault(trial.updater.variant(number, 1), []).append(operations.seen)

    found = [
        f"It draws from {name}, which a checkpoint does not hold. Use `noise`, or torch's own functions."
        for name, state in _global_generators().items()
        if state != generators[name]
    ]
    found += [
        f"`{name}` changes in training but is no parameter or buffer, so a resumed run would lose it. Use "
        "`register_buffer` and change it in place; `self.updates` counts updates, and `self.every(n)` tests the count."
        for name, value in _attributes(trial).items()
        if value != attributes.get(name)
    ]
    yield from found
    if not found and not _resumes_alike(Trial(entry, settings, discrete), halfway, trial.saved()):
        yield "A resumed run differs from an unbroken one. Keep all that changes in parameters and buffers."
    for name, address in _addresses(trial).items():
        if address != addresses.get(name):
            yield f"`{name}` is replaced in each update, which a CUDA graph cannot follow. Change it in place."
    if not found and any(trace != alike[0] for alike in traces.values() for trace in alike):
        yield "Its operations differ between updates, which a CUDA graph cannot follow. Use `self.every(n)`."
    yield from _untrained(trial, start)
    if (fault := _device_fault(Trial(entry, settings, discrete, FAKE_DEVICE))) or (
        trial.algorithm.batchable and not trial.algorithm.draws_alone and (fault := _vmap_fault(trial))
    ):
        yield fault


def _global_generators() -> dict[str, Any]:
    return {"Python's `random`": random.getstate(), "NumPy's generator": pickle.dumps(np.random.get_state())}


def _attributes(trial: Trial) -> dict[str, str]:
    """The plain attributes of every module, as text."""

    def described(value: Any) -> str:
        if isinstance(value, Tensor):
            return "" if id(value) in saved else repr(value.flatten()[:1000].tolist())
        if isinstance(value, np.random.Generator | torch.Generator | random.Random):
            return repr(value.get_state().tolist() if isinstance(value, torch.Generator) else pickle.dumps(value))
        return repr(value) if isinstance(value, int | float | str | np.ndarray | np.generic) else ""

    saved = set(map(id, weights_of(trial.algorithm).values()))
    return {
        f"{path}.{name}".lstrip("."): "".join(map(described, tree_leaves(value)))
        for path, module in trial.algorithm.named_modules()
        if not type(module).__module__.startswith(("torch", "tensordict"))
        for name, value in vars(module).items()
        if name not in ("_update_number", "_parameters", "_buffers")
    }


def _addresses(trial: Trial) -> dict[str, Any]:
    # The tensors are kept too, so that a new one cannot get an old one's address.
    return {name: _Identity(tensor) for name, tensor in weights_of(trial.algorithm).items()}


class _Identity:
    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor.detach()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self.tensor.data_ptr() == other.tensor.data_ptr()


def _resumes_alike(fresh: Trial, halfway: Mapping[str, Tensor], end: Mapping[str, Tensor]) -> bool:
    fresh.updater.restore(halfway)
    for number in range(UPDATES + 1, 2 * UPDATES + 1):
        fresh.update(number)
    return all(torch.equal(tensor, end[name]) for name, tensor in fresh.saved().items())


def _untrained(trial: Trial, start: Mapping[str, Tensor]) -> Iterator[str]:
    end = trial.saved()
    for name, part in trial.algorithm.named_children():
        names = [f"algorithm.{name}.{key}" for key, weight in part.named_parameters() if weight.requires_grad]
        if (names := [key for key in names if key in start]) and all(torch.equal(start[n], end[n]) for n in names):
            yield f"`{name}` did not change in {2 * UPDATES} updates. Check that a loss reaches it, and the optimiser."


class _Operations(TorchDispatchMode):
    """Notes each operation with its Python numbers, which a graph would freeze."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: list[str] = []

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # On a CPU, our random keys and torch's optimisers use numbers where a GPU has tensors.
        if not _is_ours_or_an_optimisers():
            self.seen.append(f"{operation}{[one for one in tree_leaves(args) if isinstance(one, int | float)]}")
        return operation(*args, **kwargs or {})


def _is_ours_or_an_optimisers() -> bool:
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(None))
    return any(name.endswith("offline_rl/_core/random.py") or "/torch/optim/" in name for name in files)


class OnOneDevice(TorchDispatchMode):
    """On the fake device, whose tensors have no values, it refuses what a GPU would refuse or wait for."""

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tensors = [one for one in tree_leaves([args, kwargs]) if isinstance(one, Tensor)]
        if any(one.is_cpu and one.dim() for one in tensors):
            raise RuntimeError(
                "it uses a tensor on the CPU; make tensors like the batch's, or register them as buffers"
            )
        if "_local_scalar_dense" in str(operation) and tensors[0].is_meta:
            raise RuntimeError("it reads a tensor's value, as `.item()` and `if` do; use `torch.where`")
        # The fused optimisers work in place, and have no version for the fake device.
        return None if "_fused_" in str(operation) else operation(*args, **kwargs or {})


def _device_fault(trial: Trial) -> str | None:
    if all(group.get("fused") for group in trial.updater.optimiser.param_groups):
        trial.updater._step_optimiser = lambda: None  # They can be captured, but refuse the fake device.
    try:
        for number in range(UPDATES + 1, 2 * UPDATES + 1):
            trial.update(number, OnOneDevice())
    except Exception as error:
        return f"It cannot run as a CUDA graph{_where(error)}: {first_line(error)}."
    return None


def _vmap_fault(trial: Trial) -> str | None:
    algorithm, rows = trial.algorithm, trial.batch(1)

    def of_member(weights: dict[str, Tensor]) -> Tensor:
        with substituted(places_of_weights(algorithm), weights):
            return torch.stack(
                [loss for part in trial.updater.parts(rows, Stream(0).at(0)) for loss in part[0].values()]
            )

    try:
        torch.vmap(of_member)({name: torch.stack([one, one]) for name, one in weights_of(algorithm).items()})
    except Exception as error:
        reason = first_line(error).partition(". ")[0]
        return (
            f"Its seeds cannot train as a population{_where(error)}: {reason}. Use `noise`, or set `batchable = False`."
        )
    return None


def _where(error: Exception) -> str:
    """The innermost line that is not a library's."""
    ours = str(Path(__file__).parent)
    frames = traceback.extract_tb(error.__traceback__)
    own = [one for one in frames if "site-packages" not in one.filename and not one.filename.startswith(ours)]
    return f" ({Path(own[-1].filename).name}, line {own[-1].lineno})" if own else ""
