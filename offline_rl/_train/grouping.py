"""Sorting runs into populations. A batched update is tried against a run's own before it is trusted."""

import contextlib
import warnings
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from offline_rl._core.console import note
from offline_rl._core.errors import first_line
from offline_rl._train.building import build_algorithm, watched
from offline_rl._train.compatibility import (
    FEWEST_CPU_MEMBERS,
    MOST_CPU_VALUES,
    grouped,
    is_small,
    shape_key,
    split,
    why_alone,
)
from offline_rl._train.learner import Learner
from offline_rl._train.population import Population
from offline_rl._train.stacking import differing_numbers

TRIAL_UPDATES = 2
# These treat every element of a tensor by itself, so stacking the members' weights changes nothing.
_ELEMENTWISE = (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD, torch.optim.RMSprop)


def populations(learners: Sequence[Learner], on_gpu: bool) -> Iterator[list[Learner]]:
    """Every learner is in one group. A group of one trains alone."""
    for alike in grouped(learners, lambda one: (shape_key(one.settings), one.run.is_online)):
        if len(alike) > 1 and (reason := _obstacle(alike[0], len(alike), on_gpu)):
            yield from _one_by_one(alike, reason)
            continue
        fixed = _read_while_building(alike[0]) if len(alike) > 1 else []
        for group in grouped(alike, lambda one, fixed=fixed: _what_must_match(one, fixed)):  # type: ignore[misc]
            for part in split(group):
                yield from _tried(part)


def _one_by_one(learners: Sequence[Learner], reason: str) -> list[list[Learner]]:
    note(f"These {len(learners)} {learners[0].settings.algorithm} runs train one by one, because {reason}.")
    return [[learner] for learner in learners]


def _obstacle(learner: Learner, count: int, on_gpu: bool) -> str | None:
    if not learner.algorithm.batchable or learner.algorithm.draws_alone:
        return "the algorithm cannot be batched"
    if type(optimiser := learner.updater.optimiser) not in _ELEMENTWISE:
        return f"{type(optimiser).__name__} cannot step stacked weights"
    if (reason := why_alone(learner.settings, learner.run.is_online)) or on_gpu:
        return reason
    if count < FEWEST_CPU_MEMBERS:
        return "on a CPU, so few gain nothing from one batched update"
    if not is_small(learner.settings, learner.run.record.dataset) or _largest_tensor(learner) > MOST_CPU_VALUES:
        return "on a CPU, updates this large gain nothing from being batched"
    return None


def _largest_tensor(learner: Learner) -> int:
    """How many values the largest result within an update holds."""
    sizes = [0]

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if isinstance(result := operation(*args, **kwargs or {}), torch.Tensor):
                sizes.append(result.numel())
            return result

    assert learner.data
    rows = learner.data.sample(learner.settings.batch_size, learner.row_stream.at(0))
    with (
        torch.random.fork_rng(devices=[]),
        contextlib.closing(Population([learner], torch.device("cpu"))) as copy,
        Watching(),
    ):
        copy.updater(0, rows)
    return max(sizes)


def _read_while_building(learner: Learner) -> list[str]:
    """The real-valued settings that `__init__` reads. It may keep them as Python numbers, which members would share."""
    with watched(learner.settings) as (settings, read):
        build_algorithm(learner.entry.algorithm, settings, learner.policy.spaces)
    return [key for key, value in learner.settings if type(value) is float and key in read]


def _what_must_match(learner: Learner, fixed: Sequence[str]) -> Hashable:
    """Beside the shapes: the optimiser's options but for its rates, and whatever the returns to go depend on."""
    options, moments = learner.options, torch.tensor([0, 1, 10, learner.settings.steps // 2, learner.settings.steps])
    groups = [
        {key: list(map(value, moments)) if key == "schedule" and value else value for key, value in group.items()}
        | {"params": None, "lr": None}
        for group in learner.updater.optimiser.param_groups
    ]
    returns = "return_to_go" in options.spec.fields and (options.discount, options.reward_scale, options.reward_shift)
    return repr(groups), returns, tuple(getattr(learner.settings, key) for key in fixed)


def _tried(group: list[Learner]) -> list[list[Learner]]:
    if len(group) == 1 or not (fault := _trial_fault(group)):
        return [group]
    # The algorithm may branch on a setting's value. Runs that differ only in their seeds can still be batched.
    keys = list(differing_numbers(group))
    parts = grouped(group, lambda one: tuple(getattr(one.settings, key) for key in keys))
    if len(parts) == 1:
        return _one_by_one(group, f"the update cannot be batched ({fault})")
    note(f"Runs with different values of {', '.join(keys)} cannot share one update ({fault}), so they train in turn.")
    return [tried for part in parts for tried in _tried(part)]


def _trial_fault(group: Sequence[Learner]) -> str | None:
    """The learners are left as they were."""
    found = []
    try:
        with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
            for members in ([group[0], group[-1]] if not differing_numbers(group) else group, group[-1:]):
                with contextlib.closing(Population(members, torch.device("cpu"))) as population:
                    for _ in range(TRIAL_UPDATES):
                        population.update(population.step + 1)
                    found.append(population.updater.means.state())
    except Exception as error:
        return first_line(error).partition(". ")[0]
    # With 16 bits, the order of a sum shows in the second digit.
    tolerance = 0.1 if group[0].settings.precision == "bfloat16" else 0.01
    for names, alone in found[1].items():
        if (
            not torch.allclose(found[0][names][-1], alone, rtol=tolerance, atol=tolerance / 10)
            and alone.isfinite().all()
        ):
            return "its losses differ from those of a run alone"
    return None
