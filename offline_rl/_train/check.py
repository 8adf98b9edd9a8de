"""Trying an algorithm on made-up data, to find mistakes that break resuming, CUDA graphs or populations."""

import collections
import contextlib
import copy
import traceback
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from offline_rl._core import random as random_module
from offline_rl._core.errors import OfflineRLError, explained, first_line
from offline_rl._core.random import Random, Stream
from offline_rl._envs.agents import evaluation_mode
from offline_rl._policy.files import weights_of
from offline_rl._policy.scalers import ActionScaler, ObservationScaler, Scalers
from offline_rl._replay.columns import Columns
from offline_rl._replay.sampling import Pool, RememberingSampler, UniformSampler
from offline_rl._replay.transitions import BatchOptions, Transitions, with_fields_for
from offline_rl._schema.spaces import SpaceField
from offline_rl._settings.registry import RegisteredAlgorithm, find_algorithm
from offline_rl._settings.resolve import resolve
from offline_rl._settings.schema import CriticSettings, Settings
from offline_rl._train.building import build_algorithm, is_in_library
from offline_rl._train.device import CPU
from offline_rl._train.population import places_of_weights, substituted
from offline_rl._train.relabelling import relabel
from offline_rl._train.rewinding import global_generators, plain_attributes
from offline_rl._train.updater import Updater
from offline_rl.algorithms.base import Algorithm, DataSummary, annotated, form_for
from offline_rl.nets import Actor

# No two sizes are equal, so that a transposed dimension cannot pass.
OBSERVATIONS = 5
ACTIONS = 3
BATCH_SIZE = 11
EPISODE_STEPS = 30
ROWS = 4 * EPISODE_STEPS
UPDATES = 4
FAKE_DEVICE = torch.device("meta")


def find_mistakes(algorithm: str | type, overrides: Mapping[str, Any]) -> list[str]:
    entry = find_algorithm(algorithm)
    settings = resolve(entry, {"batch_size": BATCH_SIZE} | dict(overrides), given="in the call")
    if isinstance(settings, CriticSettings):
        settings = settings.model_copy(update={"sampler": "uniform"})
    mistakes: list[str] = []
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"):
        for kind in ("continuous", "discrete"):
            try:
                if kind in form_for(entry.algorithm, kind == "discrete").actions:
                    mistakes += _mistakes(entry, settings, kind == "discrete")
            except Exception as raised:
                error = users_mistake(raised) or raised
                if not isinstance(error, OfflineRLError):
                    raise
                mistakes.append(str(error))
    return list(dict.fromkeys(mistakes))


def users_mistake(error: Exception) -> OfflineRLError | None:
    """One message for an error that arose within a user's algorithm; None for any other."""
    frames = traceback.walk_tb(error.__traceback__)
    owners = [type(frame.f_locals.get("self")) for frame, _ in frames]
    names = [
        kind.__name__
        for kind in owners
        if issubclass(kind, Algorithm | Actor) and not kind.__module__.startswith("offline_rl.")
    ]
    if not names or explained(error):
        return None
    fix = "Put that right, and train again. OFFLINE_RL_TRACEBACK=1 shows the whole traceback."
    if isinstance(error, AttributeError) and hasattr(Random, error.name or ""):
        fix = "`noise` is whatever `draw_noise` returns. Draw from `self.random`."
    mistake = OfflineRLError(f"{names[0]} failed{_where(error)}: {type(error).__name__}: {first_line(error)}. {fix}")
    mistake.__cause__ = error
    return mistake


def _made_up_episodes(discrete: bool) -> tuple[Columns, SpaceField]:
    """With their action's space. Every second one terminates."""
    random = Stream(0).at(0)
    if discrete:
        actions = random.integers(ACTIONS, ROWS)
        field = SpaceField(kind="discrete", shape=(), low=(0,), high=(ACTIONS - 1,))
    else:
        actions = random.uniform(ROWS, ACTIONS, low=-1)
        field = SpaceField(kind="box", shape=(ACTIONS,), low=(-1,) * ACTIONS, high=(1,) * ACTIONS)
    columns = Columns(
        observations=[random.normal(ROWS, OBSERVATIONS)],
        following=[random.normal(ROWS, OBSERVATIONS)],
        stored_once=[False],
        actions=[actions],
        reward=random.normal(ROWS),
        terminated=torch.arange(1, ROWS + 1) % (2 * EPISODE_STEPS) == 0,
        bounds=torch.arange(0, ROWS + 1, EPISODE_STEPS),
    )
    return columns, field


class Trial:
    """An algorithm with made-up episodes to train on."""

    def __init__(
        self, entry: RegisteredAlgorithm, settings: Settings, discrete: bool, device: torch.device = CPU
    ) -> None:
        columns, action_field = _made_up_episodes(discrete)
        observations = ObservationScaler([SpaceField(kind="box", shape=(OBSERVATIONS,))], settings.frame_stack)
        scalers = Scalers(observations, ActionScaler([action_field]))
        self.algorithm = build_algorithm(entry.algorithm, settings, scalers.spaces)
        with torch.no_grad():
            self.algorithm.fit_to_data(DataSummary(-1, 1, observations.mean, observations.std))
        # `annotate_batch` reads values, which the fake device lacks.
        self._annotator = self.algorithm if device == CPU else copy.deepcopy(self.algorithm)
        self.updater = Updater(self.algorithm.to(device), Stream(1, device))
        needs = with_fields_for(settings, self.algorithm.needs)
        n_step = needs.chunk if needs.chunk > 1 else settings.group(CriticSettings).n_step
        options = BatchOptions(settings.discount, n_step=n_step, longest_n_step=n_step, spec=needs)
        self.transitions = Transitions(columns, scalers, options)
        pools = [Pool(self.transitions, settings.batch_size, ROWS)]
        self._sampler = RememberingSampler(pools, needs) if needs.remembers_rows else UniformSampler(pools)

    def batch(self, number: int) -> dict[str, Tensor]:
        torch.default_generator.manual_seed(number)
        with torch.no_grad(), evaluation_mode(self._annotator):
            rows = annotated(self._annotator, self._sampler.uniform(Stream(2).at(number)), Stream(3).at(number))
        return {name: values.to(self.updater.device) for name, values in rows.items()}

    def update(self, number: int, mode: contextlib.AbstractContextManager[Any] | None = None) -> None:
        rows = self.batch(number)
        torch.default_generator.manual_seed(number)
        with mode or contextlib.nullcontext():
            self.updater(number, rows)

    def saved(self) -> dict[str, Tensor]:
        return {name: tensor.detach().clone() for name, tensor in self.updater.state().items()}


def _mistakes(entry: RegisteredAlgorithm, settings: Settings, discrete: bool) -> Iterator[str]:
    generators = global_generators()
    trial = Trial(entry, settings, discrete)
    start = trial.saved()
    for number in range(1, UPDATES + 1):
        trial.update(number)
    halfway = trial.saved()
    switches = trial.updater.switches()
    attributes = plain_attributes(trial.algorithm)
    # The tensors are kept, so that a new one cannot get an old one's address.
    tensors = {name: tensor.detach() for name, tensor in weights_of(trial.algorithm).items()}
    traces = collections.defaultdict(set)
    for number in range(UPDATES + 1, 2 * UPDATES + 1):
        variant = trial.updater.variant(number, 1)
        operations = _Operations()
        trial.update(number, operations)
        traces[variant].add(tuple(operations.seen))

    unsaved = [
        f"It draws from {name}, which a checkpoint does not hold. Use `self.random`, or torch's own functions."
        for name, state in global_generators().items()
        if state != generators[name]
    ]
    unsaved += [
        f"`{name}` changes in training but is no parameter or buffer, so a resumed run would lose it. Use "
        "`register_buffer` and change it in place; `self.updates` counts updates, and `self.every(n)` tests the count."
        for name, value in plain_attributes(trial.algorithm).items()
        if value != attributes.get(name)
    ]
    yield from unsaved
    resumed = Trial(entry, settings, discrete)
    resumed.updater.restore(halfway, switches)
    if not unsaved and not _ends_alike(resumed, trial.saved()):
        yield "A resumed run differs from an unbroken one. Keep all that changes in parameters and buffers."
    for name, tensor in weights_of(trial.algorithm).items():
        if name not in tensors or tensor.data_ptr() != tensors[name].data_ptr():
            yield f"`{name}` is replaced in each update, which a CUDA graph cannot follow. Change it in place."
    if not unsaved and any(len(different) > 1 for different in traces.values()):
        yield "Its operations differ between updates, which a CUDA graph cannot follow. Use `self.every(n)`."
    yield from _untrained(trial, start)
    for phase in trial.algorithm._phases:
        yield from _mistakes_of_phase(phase, discrete)
    if trial.algorithm.relabels:
        relabel(trial.algorithm, trial.transitions, seed=0)
    fault = _device_fault(Trial(entry, settings, discrete, FAKE_DEVICE)) or _vmap_fault(trial)
    if fault:
        yield fault


def _mistakes_of_phase(phase: Algorithm, discrete: bool) -> Iterator[str]:
    kind = type(phase)
    entry = RegisteredAlgorithm(kind.__name__, kind, type(phase.settings))
    return (f"In the phase {entry.name}: {mistake}" for mistake in _mistakes(entry, phase.settings, discrete))


def _ends_alike(resumed: Trial, end: Mapping[str, Tensor]) -> bool:
    for number in range(UPDATES + 1, 2 * UPDATES + 1):
        resumed.update(number)
    return all(torch.equal(tensor, end[name]) for name, tensor in resumed.saved().items())


def _untrained(trial: Trial, start: Mapping[str, Tensor]) -> Iterator[str]:
    end = trial.saved()
    for name, part in trial.algorithm.named_children():
        names = [f"algorithm.{name}.{key}" for key, weight in part.named_parameters() if weight.requires_grad]
        names = [key for key in names if key in start]
        if names and all(torch.equal(start[key], end[key]) for key in names):
            yield f"`{name}` did not change in {2 * UPDATES} updates. Check that a loss reaches it, and the optimiser."


class _Operations(TorchDispatchMode):
    """Notes each operation with its Python numbers, which a graph would freeze."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: list[str] = []

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # On a CPU, our random keys and torch's optimisers use numbers where a GPU has tensors.
        if not _is_ours_or_an_optimisers():
            self.seen.append(f"{operation}{[leaf for leaf in tree_leaves(args) if isinstance(leaf, int | float)]}")
        return operation(*args, **kwargs or {})


def _is_ours_or_an_optimisers() -> bool:
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(None))
    return any(name == random_module.__file__ or "/torch/optim/" in name for name in files)


class OnOneDevice(TorchDispatchMode):
    """On the fake device, whose tensors have no values, it refuses what a GPU would refuse or wait for."""

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tensors = [leaf for leaf in tree_leaves([args, kwargs]) if isinstance(leaf, Tensor)]
        if any(tensor.is_cpu and tensor.dim() for tensor in tensors):
            raise RuntimeError(
                "it uses a tensor on the CPU; make tensors like the batch's, or register them as buffers"
            )
        if "_local_scalar_dense" in str(operation) and tensors[0].is_meta:
            raise RuntimeError("it reads a tensor's value, as `.item()` and `if` do; use `torch.where`")
        # The fused optimisers work in place, and have no version for the fake device.
        return None if "_fused_" in str(operation) else operation(*args, **kwargs or {})


def _device_fault(trial: Trial) -> str | None:
    if all(group.get("fused") for group in trial.updater.optimiser.param_groups):
        vars(trial.updater.optimiser)["step"] = lambda: None  # They can be captured, but refuse the fake device.
    try:
        for number in range(UPDATES + 1, 2 * UPDATES + 1):
            trial.update(number, OnOneDevice())
    except Exception as error:
        return f"It cannot run as a CUDA graph{_where(error)}: {first_line(error)}."
    return None


def _vmap_fault(trial: Trial) -> str | None:
    algorithm = trial.algorithm
    if not algorithm.batchable or algorithm.draws_alone:
        return None
    rows = trial.batch(1)

    def of_member(weights: dict[str, Tensor]) -> Tensor:
        with substituted(places_of_weights(algorithm), weights):
            return torch.stack(
                [loss for part in trial.updater.parts(rows, Stream(0).at(0)) for loss in part[0].values()]
            )

    try:
        torch.vmap(of_member)({name: torch.stack([tensor, tensor]) for name, tensor in weights_of(algorithm).items()})
    except Exception as error:
        reason = first_line(error).partition(". ")[0]
        return (
            f"Its seeds cannot train as a population{_where(error)}: {reason}. Use `self.random`, or set "
            "`batchable = False`."
        )
    return None


def _where(error: Exception) -> str:
    """The innermost line that is not a library's."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not is_in_library(Path(frame.filename))]
    return f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
