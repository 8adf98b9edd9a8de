"""Offline runs that train in one batched update, over one copy of the data. On a GPU, even a single run trains so.

The members' weights are stacked along a leading dimension, and `torch.vmap` runs the algorithm over it. Each member
also keeps an ordinary learner on the CPU. That gets a snapshot of the member's state whenever a row, an evaluation or a
checkpoint is due, so all of those work as for a run alone.
"""

import collections
import contextlib
import dataclasses
import inspect
import math
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from offline_rl._core.batch import Rows
from offline_rl._core.console import note
from offline_rl._core.errors import first_line
from offline_rl._core.lists import grouped
from offline_rl._core.random import Random, Stream
from offline_rl._policy.files import weights_of
from offline_rl._replay.transitions import MOST_PREPARED_VALUES, BatchOptions
from offline_rl._settings.populations import (
    FEWEST_CPU_MEMBERS,
    MOST_CPU_VALUES,
    MOST_MEMBERS,
    is_small,
    shape_key,
    split,
    why_alone,
)
from offline_rl._train.building import build_algorithm, settings_read
from offline_rl._train.compiled.compiler import why_no_compiler
from offline_rl._train.compiled.engine import Engine
from offline_rl._train.cuda_graphs import Graphs
from offline_rl._train.device import CPU, gpu_memory
from offline_rl._train.learner import Learner
from offline_rl._train.updater import Switches, Updater, add_part
from offline_rl.algorithms.base import Metrics

MOST_UPDATES_PER_GRAPH = 16
MOST_OPERATIONS_PER_GRAPH = 16_000
PREFETCHED_BATCHES = 4
MOST_PREPARED_BYTES = 3 * 4 * MOST_PREPARED_VALUES  # Observations, next observations and actions, in float32.
TRIAL_UPDATES = 2
# These treat every element of a tensor by itself, so stacking the members' weights changes nothing.
_ELEMENTWISE = (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD, torch.optim.RMSprop)


@dataclasses.dataclass(frozen=True)
class Snapshot:
    step: int
    tensors: Mapping[str, Tensor]
    switches: Switches

    def of_member(self, member: int, members: int) -> Mapping[str, Tensor]:
        if members == 1:
            return self.tensors
        return {name: tensor if _is_shared(name) else tensor[member] for name, tensor in self.tensors.items()}

    def hand_to(self, learners: Sequence[Learner]) -> None:
        for member, learner in enumerate(learners):
            learner.restore(self.of_member(member, len(learners)), {"step": self.step, "switches": self.switches})


class Population(contextlib.AbstractContextManager["Population"]):
    def __init__(self, learners: Sequence[Learner], device: torch.device, engine: str = "eager") -> None:
        first = learners[0]
        assert first.data
        self.device = device
        self.step = first.step
        self._batch_size = first.settings.batch_size
        self._seed = first.seeds.noise
        self.updater = StackedUpdater(learners, device) if len(learners) > 1 else _copy_of_updater(first, device)
        self.engine = Engine(self.updater, engine)
        self.graphs = Graphs(device, self.updater.state)
        self._updates_per_graph = 0  # The first update on a GPU is measured, to choose it.

        self.resident = device == CPU or first.data.columns.bytes + MOST_PREPARED_BYTES <= gpu_memory(device) // 2
        """Whether the data is on the device, so that batches are drawn inside the graph."""
        data_device = device if self.resident else CPU
        data = first.data if data_device == CPU else first.data.on(device)
        self.data = data.with_options(_joint_options([learner.options for learner in learners], data_device))
        row_seeds = [learner.seeds.rows for learner in learners]
        self._row_stream = Stream(row_seeds if len(learners) > 1 else row_seeds[0], data_device)
        self._loader = ThreadPoolExecutor(1)
        self._loading: collections.deque[Future[Rows]] = collections.deque()

    def __exit__(self, *_: object) -> None:
        self.engine.close()
        self._loader.shutdown(cancel_futures=True)

    def update(self, until: int, check_stop: Callable[[], None] = lambda: None) -> None:
        """Make one update, or one graph's worth if that ends no later than update `until`."""
        if not self.graphs.enabled:  # A graph's updates cannot stop halfway.
            self.engine.check_stop = check_stop
        if not (self.resident and self.graphs.enabled):
            self._update(1)
        elif not self._updates_per_graph:
            with UpdateCost() as cost:
                self._update(1)
            self._updates_per_graph = min(
                math.ceil(MOST_OPERATIONS_PER_GRAPH / cost.operations), MOST_UPDATES_PER_GRAPH
            )
        else:
            self._update(self._updates_per_graph if until - self.step >= self._updates_per_graph else 1)

    def _update(self, count: int) -> None:
        first = self.step + 1
        variant = self.updater.variant(first, count) if self.graphs.enabled else None

        def draw_and_update() -> None:
            for number in range(first, first + count):
                random = self._row_stream.at(self.updater.algorithm.updates)
                self.engine(number, self.data.sample(self._batch_size, random))

        if self.resident:
            self.graphs.run(variant, self._seed + first, draw_and_update)
        else:
            self.graphs.run(variant, self._seed + first, lambda rows: self.engine(first, rows), self._prefetched())
        self.step += count

    def _prefetched(self) -> Rows:
        """A batch follows from its update's number alone, so drawing ahead changes nothing."""

        def load(step: int) -> Rows:
            rows = self.data.sample(self._batch_size, self._row_stream.at(step))
            # Pinning keeps a tensor's strides, and cannot copy into one that is expanded.
            return {name: values.contiguous().pin_memory() for name, values in rows.items()}

        while len(self._loading) < PREFETCHED_BATCHES:
            self._loading.append(self._loader.submit(load, self.step + len(self._loading)))
        return self._loading.popleft().result()

    def snapshot(self) -> Snapshot:
        """A copy of the state on the host, once the device has made its updates."""
        tensors = {name: tensor.detach().to(CPU, copy=True) for name, tensor in self.updater.state().items()}
        return Snapshot(self.step, tensors, self.updater.switches())


def _copy_of_updater(learner: Learner, device: torch.device) -> Updater:
    algorithm = build_algorithm(learner.entry.algorithm, learner.settings, learner.policy.spaces, device)
    updater = Updater(algorithm, Stream(learner.seeds.noise, device))
    updater.restore(learner.updater.state(), learner.updater.switches())
    return updater


def _joint_options(members: Sequence[BatchOptions], device: torch.device) -> BatchOptions:
    changes: dict[str, Any] = {}
    for name in ("discount", "reward_scale", "reward_shift", "n_step"):
        values = [getattr(options, name) for options in members]
        if len(set(values)) > 1:
            dtype = torch.float64 if name in ("reward_scale", "reward_shift") else None  # As precise as the rewards.
            changes[name] = torch.tensor(values, dtype=dtype, device=device)[:, None]
    return dataclasses.replace(members[0], longest_n_step=max(options.n_step for options in members), **changes)


class StackedUpdater(Updater):
    """Its algorithm is written for one seed. Inside `vmap` it sees one member's weights, batch and settings."""

    def __init__(self, learners: Sequence[Learner], device: torch.device) -> None:
        first = learners[0]
        algorithm = build_algorithm(first.entry.algorithm, first.settings.model_copy(), first.policy.spaces)
        for tensor in weights_of(algorithm).values():
            tensor.data = tensor.data.expand(len(learners), *tensor.shape).clone(memory_format=torch.contiguous_format)
        super().__init__(algorithm.to(device), Stream([learner.seeds.noise for learner in learners], device))
        self.restore(_stacked([learner.updater.state() for learner in learners]), first.updater.switches())
        self._weights = weights_of(algorithm)
        self._places = places_of_weights(algorithm)
        self._values = {key: torch.tensor(values, device=device) for key, values in _differing(learners).items()}
        vars(algorithm.settings).update(self._values)

        # An optimiser takes one rate for a whole tensor. Its step is proportional to that rate, so each member then
        # keeps its own share of the step.
        self._slowed: list[Tensor] = []
        self._shares: list[Tensor] = []
        for number, group in enumerate(self.optimiser.param_groups):
            rates = [learner.updater.initial_rates[number] for learner in learners]
            if len(set(rates)) > 1:
                self.initial_rates[number] = max(rates)
                group["lr"] = group["lr"] if group.get("schedule") else max(rates)
                shares = torch.tensor([1 - rate / max(rates) for rate in rates], device=device)
                self._slowed += group["params"]
                self._shares += [shares.view(-1, *[1] * (weight.dim() - 1)) for weight in group["params"]]

    def _backward(self, rows: Rows, candidates: Rows | None) -> tuple[Metrics, None]:
        def losses(rows: Rows, key: Tensor) -> tuple[Tensor, Metrics]:
            metrics = Metrics()
            totals = [add_part(metrics, part) for part in self.parts(rows, Random(key, self.noise.counters))]
            return torch.stack([total for total in totals if total is not None]).sum(), metrics

        total, metrics = self._for_each_member(losses, rows, self.noise.key_at(self.algorithm.updates))
        total.sum().backward()
        return metrics, None

    def _for_each_member(self, function: Callable[..., Any], *inputs: Any) -> Any:
        # The settings change in place, so that every part of the algorithm that holds them sees the member's values.
        def for_member(weights: dict[str, Tensor], values: dict[str, Tensor], *member_inputs: Any) -> Any:
            vars(self.algorithm.settings).update(values)
            with substituted(self._places, weights):
                return function(*member_inputs) or ()

        try:
            return torch.vmap(for_member)(self._weights, self._values, *inputs)
        finally:
            vars(self.algorithm.settings).update(self._values)

    def _updates_so_far(self) -> Tensor:
        return self.algorithm.updates[0]

    def _step(self) -> None:
        before = list(torch._foreach_mul(self._slowed, 1)) if self._slowed else []
        super()._step()
        if self._slowed:
            torch._foreach_lerp_(self._slowed, before, self._shares)

    def _call_after_update(self, key: Tensor) -> None:
        self._for_each_member(super()._call_after_update, key)


def _is_shared(name: str) -> bool:
    """An optimiser counts its steps once for a whole tensor."""
    return name.startswith("optimiser.") and name.endswith("/step")


def _stacked(states: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    stacked = {}
    for name, example in {name: tensor for state in states for name, tensor in state.items()}.items():
        # A member that was stopped after its row was written has no running sums, where the others still do.
        tensors = [state.get(name, torch.zeros_like(example)).detach() for state in states]
        stacked[name] = example if _is_shared(name) else torch.stack(tensors)
    return stacked


def _differing(learners: Sequence[Learner]) -> dict[str, list[float]]:
    """The real-valued settings in which the members differ, with each member's value."""
    columns = {key: [getattr(learner.settings, key) for learner in learners] for key, _ in learners[0].settings}
    return {
        key: values for key, values in columns.items() if set(map(type, values)) == {float} and len(set(values)) > 1
    }


Place = tuple[dict[str, Any], str, str]


def places_of_weights(module: nn.Module) -> list[Place]:
    """Each table that holds a parameter or a buffer, with its key there and its name in `weights_of`."""
    names = {tensor: name for name, tensor in weights_of(module).items()}
    tables: list[dict[str, Any]] = [table for part in module.modules() for table in (part._parameters, part._buffers)]
    return [(table, key, names[tensor]) for table in tables for key, tensor in table.items() if tensor is not None]


@contextlib.contextmanager
def substituted(places: Sequence[Place], weights: Mapping[str, Tensor]) -> Iterator[None]:
    """What `functional_call` does. That one fails to put back the weights of a module with two names, as DQN's has."""
    originals = [table[key] for table, key, _ in places]
    try:
        for table, key, name in places:
            table[key] = weights[name]
        yield
    finally:
        for (table, key, _), original in zip(places, originals, strict=True):
            table[key] = original


class UpdateCost(TorchDispatchMode):
    """Counts the operations in its block, the values of their largest result, and the bytes of all their results."""

    def __init__(self) -> None:
        super().__init__()
        self.operations = self.largest = self.bytes = 0

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operation(*args, **kwargs or {})
        self.operations += not operation.is_view
        if isinstance(result, Tensor):
            self.largest = max(self.largest, result.numel())
            self.bytes += 0 if operation.is_view else result.nbytes
        return result


def _cost_of_update(learner: Learner, device: torch.device) -> UpdateCost:
    assert learner.data
    rows = learner.data.sample(learner.settings.batch_size, learner.row_stream.at(0))
    with torch.random.fork_rng(devices=[]), UpdateCost() as cost:
        _copy_of_updater(learner, device)(0, {name: values.to(device) for name, values in rows.items()})
    return cost


def populations(learners: Sequence[Learner], device: torch.device, most: int = MOST_MEMBERS) -> list[list[Learner]]:
    """Sort the learners into groups of at most `most`. A group of one trains alone."""
    groups = []
    for alike in grouped(learners, lambda learner: (shape_key(learner.settings), learner.is_online)):
        reason = _obstacle(alike[0], len(alike), device) if len(alike) > 1 else None
        if len(alike) == 1:
            groups.append(alike)
        elif reason:
            groups += _one_by_one(alike, reason)
        else:
            size = most if device == CPU else min(most, _members_that_fit(alike[0], device))
            fixed = _read_while_building(alike[0])
            for matching in grouped(alike, lambda learner: _what_must_match(learner, fixed)):  # noqa: B023
                for part in split(matching, math.ceil(len(matching) / size)):
                    groups += _tried(part)
    return groups


def _one_by_one(learners: Sequence[Learner], reason: str) -> list[list[Learner]]:
    note(f"These {len(learners)} {learners[0].settings.algorithm} runs train one by one, because {reason}.")
    return [[learner] for learner in learners]


def _obstacle(learner: Learner, count: int, device: torch.device) -> str | None:
    if not learner.algorithm.batchable or learner.algorithm.draws_alone:
        return "the algorithm cannot be batched"
    if learner.algorithm.relabels:
        return "each relabels the dataset for itself"
    if _freezes_weights(learner):
        return "the algorithm freezes weights while it trains"
    if type(learner.updater.optimiser) not in _ELEMENTWISE:
        return f"{type(learner.updater.optimiser).__name__} cannot step stacked weights"
    reason = why_alone(learner.settings, learner.is_online)
    if reason or device != CPU:
        return reason
    if learner.settings.engine == "auto" and learner.engine.name == "compiled" and not why_no_compiler():
        return "on a CPU, compiled updates gain nothing from being batched"
    if count < FEWEST_CPU_MEMBERS:
        return "on a CPU, so few gain nothing from one batched update"
    if (
        not is_small(learner.settings, learner.run.record.dataset)
        or _cost_of_update(learner, CPU).largest > MOST_CPU_VALUES
    ):
        return "on a CPU, updates this large gain nothing from being batched"
    return None


def _freezes_weights(learner: Learner) -> bool:
    """Under `vmap`, setting `requires_grad` fails or is lost, perhaps long after the trial. So the code is searched."""
    loaded = learner.entry.loaded
    if not loaded:
        return False
    functions = loaded.usage.functions if loaded.usage else filter(inspect.isfunction, vars(loaded.algorithm).values())
    in_training = (f for f in functions if f.__name__ not in ("__init__", "optimiser", "actor_parameters"))
    return any({"requires_grad", "requires_grad_"} & set(function.__code__.co_names) for function in in_training)


def _members_that_fit(learner: Learner, device: torch.device) -> int:
    """In the half of the memory that the data leaves, even if an update freed none of its results."""
    return max(gpu_memory(device) // 2 // _cost_of_update(learner, device).bytes, 1)


def _read_while_building(learner: Learner) -> list[str]:
    """The real-valued settings that `__init__` reads. It may keep them as Python numbers, which members would share."""
    with settings_read(learner.settings) as (settings, read):
        build_algorithm(learner.entry.algorithm, settings, learner.policy.spaces)
    return [key for key, value in learner.settings if type(value) is float and key in read]


def _what_must_match(learner: Learner, fixed: Sequence[str]) -> Hashable:
    """Beside the shapes: the optimiser's options but for its rates, and whatever the returns to go depend on."""
    moments = torch.tensor([0, 1, 10, learner.settings.steps // 2, learner.settings.steps])
    groups = [
        group
        | {"params": None, "lr": None, "schedule": group.get("schedule") and list(map(group["schedule"], moments))}
        for group in learner.updater.optimiser.param_groups
    ]
    options = learner.options
    returns = "return_to_go" in options.spec.fields and (options.discount, options.reward_scale, options.reward_shift)
    return repr(groups), returns, tuple(getattr(learner.settings, key) for key in fixed)


def _tried(group: list[Learner]) -> list[list[Learner]]:
    """A batched update is tried against a run's own before it is trusted."""
    fault = _trial_fault(group) if len(group) > 1 else None
    if not fault:
        return [group]
    # The algorithm may branch on a setting's value. Runs that differ only in their seeds can still be batched.
    keys = list(_differing(group))
    parts = grouped(group, lambda learner: tuple(getattr(learner.settings, key) for key in keys))
    if len(parts) == 1:
        return _one_by_one(group, f"the update cannot be batched ({fault})")
    note(f"Runs with different values of {', '.join(keys)} cannot share one update ({fault}), so they train in turn.")
    return [tried for part in parts for tried in _tried(part)]


def _trial_fault(group: Sequence[Learner]) -> str | None:
    """The learners are left as they were."""

    def sums_after_trial(members: Sequence[Learner]) -> dict[str, Tensor]:
        with (
            warnings.catch_warnings(action="ignore"),
            torch.random.fork_rng(devices=[]),
            Population(members, CPU) as trial,
        ):
            for _ in range(TRIAL_UPDATES):
                trial.update(trial.step + 1)
            return trial.updater.means.state()

    try:
        together = sums_after_trial(group if _differing(group) else [group[0], group[-1]])
        alone = sums_after_trial(group[-1:])
    except Exception as error:
        return first_line(error).partition(". ")[0]
    # With 16 bits, the order of a sum shows in the second digit.
    tolerance = 0.1 if group[0].settings.precision == "bfloat16" else 0.01
    for names, sums in alone.items():
        if sums.isfinite().all() and not torch.allclose(together[names][-1], sums, rtol=tolerance, atol=tolerance / 10):
            return "its losses differ from those of a run alone"
    return None
