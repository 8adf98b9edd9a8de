"""Offline runs that train in one batched update, over one copy of the data. On a GPU, even a single run trains so.

Each member keeps an ordinary learner on the CPU. It gets a snapshot of the member's state whenever a row, an evaluation
or a checkpoint is due, so all of those work as for a run alone.
"""

import collections
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from offline_rl._core.batch import Rows
from offline_rl._core.random import Stream
from offline_rl._replay.transitions import MOST_PREPARED_VALUES, BatchOptions
from offline_rl._train.building import build_algorithm, moved
from offline_rl._train.cuda_graphs import Graphs
from offline_rl._train.device import fits_on
from offline_rl._train.learner import Learner
from offline_rl._train.stacking import StackedUpdater, stack_states, state_of_member
from offline_rl._train.updater import Updater

UPDATES_PER_GRAPH = 16
PREFETCHED_BATCHES = 4
MOST_PREPARED_BYTES = 3 * 4 * MOST_PREPARED_VALUES  # Observations, next observations and actions, in float32.


@dataclasses.dataclass(frozen=True)
class Snapshot:
    step: int
    tensors: Mapping[str, Tensor]
    copied: "torch.cuda.Event | None"
    """On a GPU, when the copy to the host will have ended."""

    def hand_to(self, learners: Sequence[Learner]) -> None:
        if self.copied:
            self.copied.synchronize()
        for number, learner in enumerate(learners):
            own = state_of_member(self.tensors, number) if len(learners) > 1 else self.tensors
            learner.restore(own, {"step": self.step})


class Population:
    def __init__(self, learners: Sequence[Learner], device: torch.device) -> None:
        first, several = learners[0], len(learners) > 1
        assert first.data
        self.device, self.step, self._seed = device, first.step, first.seeds.noise
        self.batch_size, self.runs_ahead = first.settings.batch_size, device.type == "cuda"
        noise_seeds, row_seeds = [one.seeds.noise for one in learners], [one.seeds.rows for one in learners]
        if several:
            self.updater: Updater = StackedUpdater(learners, Stream(noise_seeds, device), device)
            self.updater.restore(stack_states([one.updater.state() for one in learners]))
        else:
            algorithm = moved(build_algorithm(first.entry.algorithm, first.settings, first.policy.spaces), device)
            self.updater = Updater(algorithm, Stream(noise_seeds[0], device))
            self.updater.restore(first.updater.state())
        self.graphs = Graphs(device, self.updater.state)

        self.resident = device.type == "cpu" or fits_on(device, first.data.columns.bytes + MOST_PREPARED_BYTES)
        """Whether the data is on the device, so that batches are drawn inside the graph."""
        data_device = device if self.resident else torch.device("cpu")
        data = first.data if data_device.type == "cpu" else first.data.on(device)
        self.data = data.with_options(_joint_options([one.options for one in learners], data_device))
        self.row_stream = Stream(row_seeds if several else row_seeds[0], data_device)
        self._loader = ThreadPoolExecutor(1)
        self._loading: collections.deque[Future[Rows]] = collections.deque()

    def update(self, until: int, on_env_step: Callable[[], None] = lambda: None) -> None:
        """Make one update, or one graph's worth if that ends no later than update `until`."""
        whole_graph = self.resident and self.graphs.capture and until - self.step >= UPDATES_PER_GRAPH
        count, first = UPDATES_PER_GRAPH if whole_graph else 1, self.step + 1
        variant = self.updater.variant(first, count) if self.graphs.capture else None

        def drawing_batches() -> None:
            for number in range(first, first + count):
                random = self.row_stream.at(self.updater.algorithm.updates)
                self.updater(number, self.data.sample(self.batch_size, random))

        if self.resident:
            self.graphs.run(variant, self._seed + first, drawing_batches)
        else:
            self.graphs.run(variant, self._seed + first, lambda rows: self.updater(first, rows), self._prefetched())
        self.step += count

    def _prefetched(self) -> Rows:
        """A batch follows from its update's number alone, so drawing ahead changes nothing."""

        def load(step: int) -> Rows:
            rows = self.data.sample(self.batch_size, self.row_stream.at(step))
            return {
                name: values.pin_memory() if self.device.type == "cuda" else values for name, values in rows.items()
            }

        while len(self._loading) < PREFETCHED_BATCHES:
            self._loading.append(self._loader.submit(load, self.step + len(self._loading)))
        return self._loading.popleft().result()

    def snapshot(self) -> Snapshot:
        """A copy of the state on the host. A GPU makes it in its turn, without being waited for."""
        state, copied = self.updater.state(), None
        tensors = {name: tensor.detach().to("cpu", non_blocking=True, copy=True) for name, tensor in state.items()}
        if self.device.type == "cuda":
            (copied := torch.cuda.Event()).record()
        return Snapshot(self.step, tensors, copied)

    def close(self) -> None:
        self._loader.shutdown(cancel_futures=True)


def _joint_options(members: Sequence[BatchOptions], device: torch.device) -> BatchOptions:
    changes: dict[str, Any] = {}
    for name in ("discount", "reward_scale", "reward_shift", "n_step"):
        if len(set(values := [getattr(options, name) for options in members])) > 1:
            changes[name] = torch.tensor(values, device=device)[:, None]
    return dataclasses.replace(members[0], longest_n_step=max(options.n_step for options in members), **changes)
