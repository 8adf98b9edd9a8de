"""One update: from a batch, through the losses and the optimiser, to the target networks."""

import contextlib
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, cast

import torch
from torch import Tensor

from offline_rl._core.batch import Rows, as_tensordict
from offline_rl._core.errors import OfflineRLError
from offline_rl._core.importance import LEAST_SCORE
from offline_rl._core.random import Random, Stream
from offline_rl._core.tensor_files import with_prefix
from offline_rl._envs.agents import evaluation_mode
from offline_rl._policy.files import load_weights, weights_of
from offline_rl._train.means import Means
from offline_rl._train.optimisers import lean_step
from offline_rl._train.prioritised import prioritised_losses
from offline_rl.algorithms.base import Algorithm, CriticAlgorithm, Losses, Metrics


class Updater:
    """An algorithm with its optimiser and its running means. Nothing here reads a value back from the device."""

    def __init__(self, algorithm: Algorithm, noise: Stream) -> None:
        self.algorithm, self.noise, self.means = algorithm, noise, Means()
        self.device = algorithm.updates.device
        self._on_cpu = self.device.type == "cpu"
        self.optimiser = algorithm.optimiser()
        self._step_optimiser = lean_step(self.optimiser)
        self._trained = [weight for group in self.optimiser.param_groups for weight in group["params"]]
        self.initial_rates = [float(group["lr"]) for group in self.optimiser.param_groups]
        self._scheduled = [(n, group) for n, group in enumerate(self.optimiser.param_groups) if group.get("schedule")]
        for _, group in self._scheduled:
            group["lr"] = torch.tensor(group["lr"], device=self.device)  # A tensor can change inside a CUDA graph.
        for group in self.optimiser.param_groups:
            if "capturable" in group:
                group["capturable"] = self.device.type == "cuda"

    def __call__(
        self, number: int, rows: Rows, candidates: Rows | None = None, importance: Tensor | None = None
    ) -> Any:
        """Make update `number`, counted from 1. With a sampler's candidates, returns their scores."""
        algorithm = self.algorithm
        algorithm._update_number = number
        metrics, scores = self.backward(rows, candidates, importance)
        with torch.no_grad():
            for index, group in self._scheduled:
                group["lr"].copy_(self.initial_rates[index] * group["schedule"](self._updates_so_far()))
            self._step()
            for weight in self._trained:
                weight.grad = None
            algorithm.updates.add_(1)
            algorithm._after_step()
            self._after_update()
            self.means.add(metrics)
        return scores

    def prepared(self, rows: Rows, random: Random) -> Rows:
        """The rows with what the algorithm's `annotate_batch` adds, on its device."""
        rows = {name: values.to(self.device) for name, values in rows.items()}
        with torch.no_grad(), evaluation_mode(self.algorithm):
            return rows | self.algorithm.annotate_batch(as_tensordict(rows), random)

    def variant(self, first: int, count: int) -> Hashable:
        """Equal for two stretches of updates that run the same operations."""
        periods = sorted(self.algorithm._periods)
        return tuple(tuple(number % period == 0 for period in periods) for number in range(first, first + count))

    def backward(self, rows: Rows, candidates: Rows | None, importance: Tensor | None) -> tuple[Metrics, Tensor | None]:
        """Leave the gradients on the weights."""
        algorithm, of_sampler, metrics, scores = self.algorithm, Metrics(), Metrics(), None
        random = (
            self.noise.in_sequence(algorithm._update_number - 1) if self._on_cpu else self.noise.at(algorithm.updates)
        )
        if candidates is not None and importance is not None:
            with self.precision():
                part, scores = prioritised_losses(cast(CriticAlgorithm, algorithm), candidates, importance, random)
            _backward(add_part(of_sampler, part))
        for part in self.parts(rows, random):
            if of_sampler and "td_loss" in part[0]:
                raise OfflineRLError(
                    f"{algorithm.settings.algorithm} gives a td_loss although its sampler trains that term. Use "
                    "`self.td_losses`, or leave the term out unless `self.fits_td_target`."
                )
            if algorithm.needs.priority_exponent and "priority" in part[1]:
                scores = part[1].pop("priority").detach() + LEAST_SCORE
            _backward(add_part(metrics, part))
        return of_sampler | metrics, scores

    def parts(self, rows: Rows, random: Random) -> Iterator[Losses]:
        batch = as_tensordict(rows)
        with self.precision():
            found = self.algorithm.losses(batch, self.algorithm.draw_noise(batch, random))
        if not isinstance(found, Iterator):
            yield found
            return
        while True:
            with self.precision():  # The caller's backward pass between two parts must be outside it.
                part = next(found, None)
            if part is None:
                return
            yield part

    def precision(self) -> contextlib.AbstractContextManager[Any]:
        if self.algorithm.settings.precision != "bfloat16":
            return contextlib.nullcontext()
        return torch.autocast(self.device.type, torch.bfloat16, cache_enabled=False)

    def _updates_so_far(self) -> Tensor:
        return self.algorithm.updates

    def _step(self) -> None:
        if self.algorithm.settings.max_gradient_norm is not None:
            self._clip([weight.grad for weight in self._trained if weight.grad is not None])
        self._step_optimiser()

    def _clip(self, gradients: list[Tensor]) -> None:
        """Scale the gradients down to `max_gradient_norm`, in a population for each member apart."""
        members, limit = self.algorithm.updates.shape, cast(float, self.algorithm.settings.max_gradient_norm)
        norms = torch.stack([one.reshape(*members, -1).norm(dim=-1) for one in gradients]).norm(dim=0)
        factor = (limit / (norms + 1e-6)).clamp(max=1)
        for one in gradients:
            one.mul_(factor.view((*members, *[1] * (one.dim() - len(members)))))

    def _after_update(self) -> None:
        self.algorithm.after_update()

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

    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        load_weights(self.algorithm, with_prefix("algorithm.", tensors))
        names = {weight: name for name, weight in self.algorithm.named_parameters()}
        self.optimiser.state.clear()
        for group in self.optimiser.param_groups:
            for weight in group["params"]:
                for key, value in with_prefix(f"optimiser.{names[weight]}/", tensors).items():
                    on_host = key == "step" and not (group.get("fused") or group.get("capturable"))
                    self.optimiser.state[weight][key] = value.to("cpu" if on_host else self.device, copy=True)
        self.means.restore(with_prefix("means.", tensors), self.device)


def add_part(metrics: Metrics, part: Losses) -> Tensor | None:
    """Add one part's losses and metrics to those so far. Returns the sum of its losses."""
    if not (isinstance(part, tuple) and len(part) == 2 and all(isinstance(side, dict) for side in part)):
        raise OfflineRLError("`losses` must give two dicts: the losses to minimise, and other metrics to log.")
    for name, value in (part[0] | part[1]).items():
        if not isinstance(value, Tensor) or value.dim():
            raise OfflineRLError(f"`losses` gives {name}, which is not a tensor of one number. Take its `.mean()`.")
        metrics[name] = metrics[name] + value.detach() if name in metrics else value.detach()
    first, *others = part[0].values() or [None]
    return torch.stack([cast(Tensor, first), *cast(list[Tensor], others)]).sum() if others else first


def _backward(loss: Tensor | None) -> None:
    if loss is not None:
        loss.backward()
