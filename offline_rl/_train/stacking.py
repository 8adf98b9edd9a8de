"""Several runs' weights stacked along a leading dimension, and updated together through `torch.vmap`."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from offline_rl._core.batch import Rows
from offline_rl._core.random import Random, Stream
from offline_rl._policy.files import weights_of
from offline_rl._train.building import build_algorithm, moved
from offline_rl._train.learner import Learner
from offline_rl._train.updater import Updater, add_part
from offline_rl.algorithms.base import Algorithm, Metrics


def _is_shared(name: str) -> bool:
    """An optimiser counts its steps once for a whole tensor."""
    return name.startswith("optimiser.") and name.endswith("/step")


def stack_states(states: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    stacked = {}
    for name, example in dict(itertools.chain.from_iterable(state.items() for state in states)).items():
        # A member that was stopped after its row was written has no running sums, where the others still do.
        tensors = [state.get(name, torch.zeros_like(example)).detach() for state in states]
        stacked[name] = example if _is_shared(name) else torch.stack(tensors)
    return stacked


def state_of_member(state: Mapping[str, Tensor], member: int) -> dict[str, Tensor]:
    return {name: tensor if _is_shared(name) else tensor[member] for name, tensor in state.items()}


def differing_numbers(learners: Sequence[Learner]) -> dict[str, list[float]]:
    """The real-valued settings in which the members differ, with each member's value."""
    columns = {key: [getattr(one.settings, key) for one in learners] for key, _ in learners[0].settings}
    return {
        key: values
        for key, values in columns.items()
        if all(type(value) is float for value in values) and len(set(values)) > 1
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


class StackedUpdater(Updater):
    """Its algorithm is written for one seed. Inside `vmap` it sees one member's weights, batch and settings."""

    def __init__(self, learners: Sequence[Learner], noise: Stream, device: torch.device) -> None:
        first = learners[0]
        algorithm = moved(
            build_algorithm(first.entry.algorithm, first.settings.model_copy(), first.policy.spaces), device
        )
        for tensor in weights_of(algorithm).values():
            tensor.data = tensor.data.expand(len(learners), *tensor.shape).clone(memory_format=torch.contiguous_format)
        super().__init__(algorithm, noise)
        self._weights, self._places = weights_of(algorithm), places_of_weights(algorithm)
        self._values = {key: torch.tensor(values, device=device) for key, values in differing_numbers(learners).items()}
        vars(algorithm.settings).update(self._values)

        # An optimiser takes one rate for a whole tensor. Its step is proportional to that rate, so each member then
        # keeps its own share of the step.
        self._slowed: list[Tensor] = []
        self._shares: list[Tensor] = []
        for number, group in enumerate(self.optimiser.param_groups):
            rates = [one.updater.initial_rates[number] for one in learners]
            if len(set(rates)) > 1:
                self.initial_rates[number] = max(rates)
                group["lr"] = group["lr"] if group.get("schedule") else max(rates)
                shares = torch.tensor([1 - rate / max(rates) for rate in rates], device=device)
                self._slowed += group["params"]
                self._shares += [shares.view(-1, *[1] * (weight.dim() - 1)) for weight in group["params"]]

    def backward(self, rows: Rows, candidates: Rows | None, importance: Tensor | None) -> tuple[Metrics, None]:
        total, metrics = self._mapped(self._losses_of_member, rows, self.noise.key_at(self.algorithm.updates))
        total.sum().backward()
        return metrics, None

    def _losses_of_member(self, rows: Rows, key: Tensor) -> tuple[Tensor, Metrics]:
        metrics = Metrics()
        totals = [add_part(metrics, part) for part in self.parts(rows, Random(key, self.noise.counters))]
        return torch.stack([total for total in totals if total is not None]).sum(), metrics

    def _mapped(self, function: Callable[..., Any], *inputs: Any) -> Any:
        def for_member(weights: dict[str, Tensor], values: dict[str, Tensor], *own: Any) -> Any:
            with self._settings(values), substituted(self._places, weights):
                return function(*own)

        return torch.vmap(for_member)(self._weights, self._values, *inputs)

    @contextlib.contextmanager
    def _settings(self, values: Mapping[str, Tensor]) -> Iterator[None]:
        """Changed in place, so that every part of the algorithm that holds the settings sees them."""
        vars(self.algorithm.settings).update(values)
        try:
            yield
        finally:
            vars(self.algorithm.settings).update(self._values)

    def _updates_so_far(self) -> Tensor:
        return self.algorithm.updates[0]

    def _step(self) -> None:
        before = list(torch._foreach_mul(self._slowed, 1)) if self._slowed else []
        super()._step()
        if self._slowed:
            torch._foreach_lerp_(self._slowed, before, self._shares)

    def _after_update(self) -> None:
        if type(self.algorithm).after_update is not Algorithm.after_update:
            self._mapped(self._after_update_of_member)

    def _after_update_of_member(self) -> tuple[()]:
        self.algorithm.after_update()
        return ()
