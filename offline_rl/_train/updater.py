"""One update: from a batch, through the losses and the optimiser, to the target networks."""

import collections
import contextlib
import json
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, cast

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from offline_rl._core.batch import Rows, as_tensordict
from offline_rl._core.errors import OfflineRLError
from offline_rl._core.importance import LEAST_SCORE
from offline_rl._core.random import Random, Stream
from offline_rl._core.tensor_files import with_prefix
from offline_rl._policy.files import load_weights, weights_of
from offline_rl._train.prioritised import prioritised_losses
from offline_rl.algorithms.base import Algorithm, CriticAlgorithm, Losses, Metrics

_ADAM_OPTIONS = ("lr", "weight_decay", "eps", "amsgrad", "maximize", "fused", "capturable", "decoupled_weight_decay")
Switches = dict[str, list[str]]
"""The names of the weights that are `frozen`, and of the modules that are `evaluating`."""


class Updater:
    """An algorithm with its optimiser and its running means.

    An update reads no value back from the device. All that it changes is in `state`, which it changes in place, and
    in `switches`, which a user's algorithm may flip.
    """

    def __init__(self, algorithm: Algorithm, noise: Stream) -> None:
        self.algorithm = algorithm
        self.noise = noise
        self.means = Means()
        self.device = algorithm.updates.device
        self.optimiser = algorithm.optimiser()
        if not isinstance(self.optimiser, torch.optim.Optimizer):
            raise OfflineRLError(
                f"`optimiser` returns a {type(self.optimiser).__name__}. Return one torch optimiser, with a parameter "
                "group for each learning rate."
            )
        groups = self.optimiser.param_groups
        self._trained = [weight for group in groups for weight in group["params"]]
        self.initial_rates = [float(group["lr"]) for group in groups]
        for group in groups:
            if group.get("schedule"):
                group["lr"] = torch.tensor(group["lr"], device=self.device)  # A tensor can change inside a CUDA graph.
            if "capturable" in group:
                group["capturable"] = self.device.type != "cpu"
        # The first updates on a GPU are meant to run outside a graph, which torch would warn of.
        vars(self.optimiser)["_warned_capturable_if_run_uncaptured"] = True

    def __call__(self, number: int, rows: Rows, candidates: Rows | None = None) -> Any:
        """Make update `number`, counted from 1. With a sampler's candidates, returns their scores."""
        self.algorithm._update_number = number
        metrics, scores = self._backward(rows, candidates)
        with torch.no_grad():
            for group, rate in zip(self.optimiser.param_groups, self.initial_rates, strict=True):
                if group.get("schedule"):
                    group["lr"].copy_(rate * group["schedule"](self._updates_so_far()))
            self._step()
            for weight in self._trained:
                weight.grad = None
            self.algorithm.updates.add_(1)
            self.algorithm._after_step()
            self._after_update()
            self.means.add(metrics)
        return scores

    def _backward(self, rows: Rows, candidates: Rows | None) -> tuple[Metrics, Any]:
        """Leave the gradients on the weights."""
        algorithm = self.algorithm
        if self.device.type == "cpu" and not is_in_torch_dispatch_mode():
            random = self.noise.in_sequence(algorithm._update_number - 1)
        else:
            random = self.noise.at(algorithm.updates)
        metrics = Metrics()
        of_sampler = Metrics()
        scores = None
        if candidates is not None:
            with self._precision():
                part, scores = prioritised_losses(cast(CriticAlgorithm, algorithm), candidates, random)
            _descend(add_part(of_sampler, part))
        for part in self.parts(rows, random):
            if of_sampler and "td_loss" in part[0]:
                raise OfflineRLError(
                    f"{algorithm.settings.algorithm} gives a td_loss although its sampler trains that term. Use "
                    "`self.td_losses`, or leave the term out unless `self.fits_td_target`."
                )
            if algorithm.needs.priority_exponent and "priority" in part[1]:
                scores = part[1].pop("priority").detach() + LEAST_SCORE
            _descend(add_part(metrics, part))
        return of_sampler | metrics, scores

    def parts(self, rows: Rows, random: Random) -> Iterator[Losses]:
        batch = as_tensordict(rows)
        yield from self.algorithm._losses_of_limits(batch)
        with self._precision():
            losses = self.algorithm.losses(batch, self.algorithm._noise_for(batch, random))
        if not isinstance(losses, Iterator):
            yield losses
            return
        while True:
            with self._precision():  # The caller's backward pass between two parts must be outside it.
                part = next(losses, None)
            if part is None:
                return
            yield part

    def _precision(self) -> contextlib.AbstractContextManager[Any]:
        if self.algorithm.settings.precision != "bfloat16":
            return contextlib.nullcontext()
        return torch.autocast(self.device.type, torch.bfloat16, cache_enabled=False)

    def _updates_so_far(self) -> Tensor:
        return self.algorithm.updates

    def _step(self) -> None:
        if self.algorithm.settings.max_gradient_norm is not None:
            self._clip_gradients(self.algorithm.settings.max_gradient_norm)
        _step_optimiser(self.optimiser)

    def _clip_gradients(self, limit: float) -> None:
        """In a population, each member's are scaled apart."""
        members = self.algorithm.updates.shape
        gradients = [weight.grad for weight in self._trained if weight.grad is not None]
        norms = torch.stack([gradient.reshape(*members, -1).norm(dim=-1) for gradient in gradients]).norm(dim=0)
        factor = (limit / (norms + 1e-6)).clamp(max=1)
        for gradient in gradients:
            gradient.mul_(factor.view((*members, *[1] * (gradient.dim() - len(members)))))

    def _after_update(self) -> None:
        if type(self.algorithm).after_update is not Algorithm.after_update:
            # An update's own numbers have its count as their index, and a sampler's first scores have -1.
            self._call_after_update(self.noise.key_at(-1 - self.algorithm.updates))

    def _call_after_update(self, key: Tensor) -> None:
        self.algorithm.random = Random(key, self.noise.counters)
        self.algorithm.after_update()

    def variant(self, first: int, count: int) -> Hashable:
        """Equal for two stretches of updates that run the same operations."""
        periods = sorted(self.algorithm._periods)
        due = tuple(number % period == 0 for period in periods for number in range(first, first + count))
        return count, due, tuple(weight.requires_grad for weight in self._trained)

    def state(self) -> dict[str, Tensor]:
        """The live tensors, not copies."""
        tensors = {f"algorithm.{name}": tensor for name, tensor in weights_of(self.algorithm).items()}
        for name, weight in self.algorithm.named_parameters():
            for key, value in self.optimiser.state.get(weight, {}).items():
                if isinstance(value, Tensor):
                    tensors[f"optimiser.{name}/{key}"] = value
                elif value is not None:
                    raise OfflineRLError(
                        f"The optimiser keeps {key!r} as a {type(value).__name__}, and a checkpoint holds only "
                        "tensors. Keep it in a tensor."
                    )
        return tensors | {f"means.{names}": sums for names, sums in self.means.state().items()}

    def switches(self) -> Switches:
        return {
            "frozen": [name for name, weight in self.algorithm.named_parameters() if not weight.requires_grad],
            "evaluating": [name for name, part in self.algorithm.named_modules() if not part.training],
        }

    def restore(self, tensors: Mapping[str, Tensor], switches: Switches | None = None) -> None:
        load_weights(self.algorithm, with_prefix("algorithm.", tensors))
        names = {weight: name for name, weight in self.algorithm.named_parameters()}
        self.optimiser.state.clear()
        for group in self.optimiser.param_groups:
            for weight in group["params"]:
                for key, value in with_prefix(f"optimiser.{names[weight]}/", tensors).items():
                    on_host = key == "step" and not (group.get("fused") or group.get("capturable"))
                    self.optimiser.state[weight][key] = value.to("cpu" if on_host else self.device, copy=True)
        self.means.restore(with_prefix("means.", tensors), self.device)
        if switches:
            for weight, name in names.items():
                weight.requires_grad_(name not in switches["frozen"])
            for name, part in self.algorithm.named_modules():
                part.training = name not in switches["evaluating"]


def add_part(metrics: Metrics, part: Losses) -> Tensor | None:
    """Add one part's losses and metrics to those so far. Returns the sum of its losses."""
    if not (isinstance(part, tuple) and len(part) == 2 and all(isinstance(side, dict) for side in part)):
        raise OfflineRLError("`losses` must give two dicts: the losses to minimise, and other metrics to log.")
    for name, value in (part[0] | part[1]).items():
        if not isinstance(value, Tensor) or value.dim():
            raise OfflineRLError(f"`losses` gives {name}, which is not a tensor of one number. Take its `.mean()`.")
        metrics[name] = metrics[name] + value.detach() if name in metrics else value.detach()
    losses = list(part[0].values())
    return torch.stack(losses).sum() if len(losses) > 1 else next(iter(losses), None)


def _step_optimiser(optimiser: torch.optim.Optimizer) -> None:
    """A plain Adam steps through torch's functional form. The Python around `step` would slow a small BC by 15%."""
    groups = optimiser.param_groups
    weights = [[weight for weight in group["params"] if weight.grad is not None] for group in groups]
    states = [[optimiser.state[weight] for weight in trained] for trained in weights]
    has_hooks = optimiser._optimizer_step_pre_hooks or optimiser._optimizer_step_post_hooks
    is_plain = type(optimiser) is torch.optim.Adam and not has_hooks and not any(group["amsgrad"] for group in groups)
    if not (is_plain and all(map(all, states))):  # The optimiser makes a weight's state at its first step.
        optimiser.step()
        return
    for group, trained, state in zip(groups, weights, states, strict=True):
        means, squares, counts = ([entry[key] for entry in state] for key in ("exp_avg", "exp_avg_sq", "step"))
        beta1, beta2 = group["betas"]
        options = {key: group[key] for key in _ADAM_OPTIONS}
        adam(
            trained,
            [weight.grad for weight in trained],
            means,
            squares,
            [],
            counts,
            beta1=beta1,
            beta2=beta2,
            **options,
        )


def _descend(loss: Tensor | None) -> None:
    if loss is not None:
        loss.backward()


class Means:
    """Running means of metrics. The sums stay on their device, and change in place, as a CUDA graph needs.

    Not every update gives every metric, so there is a row of sums for each set of names. Its last is the count.
    """

    def __init__(self) -> None:
        self._sums: dict[tuple[str, ...], Tensor] = {}
        self._one: Tensor | None = None

    def add(self, metrics: Mapping[str, Tensor]) -> None:
        """Each value is one number, or in a population one for each member."""
        names = tuple(metrics)
        if self._one is None:
            self._one = torch.ones_like(metrics[names[0]])
        row = torch.stack([*metrics.values(), self._one], dim=-1)
        if names not in self._sums:
            self._sums[names] = torch.zeros_like(row, dtype=torch.float64)
        self._sums[names].add_(row)

    def read(self) -> dict[str, float]:
        """Each metric's mean since the last `clear`."""
        totals: dict[str, float] = collections.defaultdict(float)
        counts: dict[str, float] = collections.defaultdict(float)
        for names in sorted(self._sums):
            *sums, count = self._sums[names].tolist()
            for name, total in zip(names, sums, strict=True) if count else ():
                totals[name] += total
                counts[name] += count
        return {name: total / counts[name] for name, total in totals.items()}

    def clear(self) -> None:
        for sums in self._sums.values():
            sums.zero_()

    def state(self) -> dict[str, Tensor]:
        return {json.dumps(names): sums for names, sums in self._sums.items()}

    def restore(self, state: Mapping[str, Tensor], device: torch.device) -> None:
        self._sums = {tuple(json.loads(names)): sums.to(device, copy=True) for names, sums in state.items()}
