"""Which rows make up a run's batches: from its dataset, its own experience or both, uniformly or by priority."""

import dataclasses
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from offline_rl._core.batch import BatchSpec, Rows, concatenated
from offline_rl._core.random import Random
from offline_rl._core.tensor_files import with_prefix
from offline_rl._replay.priorities import EXPONENTS, Priorities
from offline_rl._replay.transitions import Transitions
from offline_rl._settings.schema import CriticSettings

SCORING_ROWS = 256


@dataclasses.dataclass
class Pool:
    """One source of rows."""

    transitions: Transitions
    rows: int
    """How many rows of each batch come from it."""
    capacity: int
    priorities: list[Priorities] = dataclasses.field(default_factory=list)
    """One for each critic."""


class UniformSampler:
    def __init__(self, pools: list[Pool]) -> None:
        self.pools = [pool for pool in pools if pool.rows]
        self._drawn: list[tuple[Priorities | None, np.ndarray]] = []

    def uniform(self, random: Random, factor: int = 1) -> Rows:
        return concatenated([pool.transitions.sample(factor * pool.rows, random) for pool in self.pools])

    def admit(self, positions: np.ndarray) -> None:
        """New experience has taken these positions."""
        for priorities in self.pools[-1].priorities:
            priorities.admit(positions)

    def refresh(self, scores: Tensor | None) -> None:
        """Take the scores of the rows that were last drawn by priority."""
        if scores is None:
            return
        sizes = [len(positions) for _, positions in self._drawn]
        for (priorities, positions), part in zip(self._drawn, scores.cpu().reshape(-1).split(sizes), strict=True):
            if priorities:
                priorities.update(positions, part.numpy())

    def _priorities(self) -> Iterator[tuple[str, Priorities]]:
        for number, pool in enumerate(self.pools):
            for critic, priorities in enumerate(pool.priorities):
                yield f"priorities{number}.{critic}.", priorities

    def state(self) -> dict[str, Tensor]:
        return {prefix + key: value for prefix, tree in self._priorities() for key, value in tree.state().items()}

    def restore(self, tensors: dict[str, Tensor]) -> None:
        for prefix, priorities in self._priorities():
            priorities.restore(with_prefix(prefix, tensors))


class PrioritisedSampler(UniformSampler):
    def __init__(self, pools: list[Pool], settings: CriticSettings, critics: int) -> None:
        super().__init__(pools)
        self.factor = settings.laber_factor if settings.downsamples else 1
        self.critics = critics
        usual = EXPONENTS[str(settings.priority)]
        exponent = usual[0] if settings.priority_exponent == "auto" else settings.priority_exponent
        self.first_exponent = usual[1] if settings.importance_exponent == "auto" else settings.importance_exponent
        for pool in self.pools:
            pool.priorities = [Priorities(pool.capacity, exponent) for _ in range(critics)]

    def candidates(self, random: Random, progress: float) -> tuple[Rows, Tensor]:
        """A block of rows for each critic, and their importance weights [K, M]. `progress` goes from 0 to 1."""
        exponent = self.first_exponent + progress * (1 - self.first_exponent)
        self._drawn = []
        batches = []
        weights = []
        for critic in range(self.critics):
            for pool in self.pools:
                uniforms = random.precise_uniform(self.factor * pool.rows).numpy()
                positions, importance = pool.priorities[critic].draw(uniforms, pool.transitions.count, exponent)
                self._drawn.append((pool.priorities[critic], positions))
                batches.append(pool.transitions.batch(pool.transitions.rows_at(torch.from_numpy(positions)), random))
                weights.append(importance)
        return concatenated(batches), torch.from_numpy(np.concatenate(weights)).float().view(self.critics, -1)

    def score_all(self, transitions: Transitions, score: Callable[[Rows], Tensor]) -> None:
        """Offline no row is ever new, so from a constant start those not yet drawn would starve as errors grow."""
        for pool in (pool for pool in self.pools if pool.transitions is transitions):
            for positions in torch.arange(transitions.count).split(SCORING_ROWS):
                scores = score(transitions.batch(transitions.rows_at(positions)))
                for priorities, row in zip(pool.priorities, scores.cpu().numpy(), strict=True):
                    priorities.update(positions.numpy(), row)


class RememberingSampler(UniformSampler):
    """Keeps an algorithm's notes on each row, and its priority for each row of new experience.

    A dataset's rows are drawn uniformly: none is ever new, so those not yet drawn would starve as errors grow.
    """

    def __init__(self, pools: list[Pool], spec: BatchSpec) -> None:
        super().__init__(pools)
        self.spec = spec
        self._notes = [np.zeros((pool.capacity, spec.notes), np.float32) for pool in self.pools]
        self._noted: list[np.ndarray] = []
        for pool in self.pools:
            if spec.priority_exponent and pool.transitions.columns.capacity:
                pool.priorities = [Priorities(pool.capacity, spec.priority_exponent)]

    def uniform(self, random: Random, factor: int = 1) -> Rows:
        self._drawn = []
        self._noted = []
        batches = []
        for pool, notes in zip(self.pools, self._notes, strict=True):
            data = pool.transitions
            priorities = pool.priorities[0] if pool.priorities else None
            if priorities:
                uniforms = random.precise_uniform(pool.rows).numpy()
                positions, weights = priorities.draw(uniforms, data.count, self.spec.importance_exponent)
            else:
                positions = random.integers(data.count, pool.rows).numpy()
                weights = np.ones(pool.rows)
            self._drawn.append((priorities, positions))
            rows = data.batch(data.rows_at(torch.from_numpy(positions)), random)
            if self.spec.notes:
                self._noted.append(data.positions_of(rows.pop("row")).numpy())
                rows["notes"] = torch.from_numpy(notes[self._noted[-1]])
            if self.spec.priority_exponent:
                weight = torch.from_numpy(weights / weights.max()).float()
                rows["weight"] = weight[:, None].expand(-1, self.spec.window) if self.spec.window else weight
            batches.append(rows)
        return concatenated(batches)

    def keep(self, before: Tensor, after: Tensor) -> None:
        """Store the notes of the last batch that changed. A row may be in it twice, and have changed only once."""
        sizes = [len(positions) for positions in self._noted]
        for notes, positions, old, new in zip(
            self._notes, self._noted, before.split(sizes), after.split(sizes), strict=True
        ):
            changed = (old != new).any(dim=-1)
            notes[positions[changed.numpy()]] = new[changed].float().numpy()

    def admit(self, positions: np.ndarray) -> None:
        super().admit(positions)
        self._notes[-1][positions] = 0

    def state(self) -> dict[str, Tensor]:
        used = (notes[: pool.transitions.count] for pool, notes in zip(self.pools, self._notes, strict=True))
        return super().state() | {f"notes{n}": torch.tensor(notes) for n, notes in enumerate(used) if notes.size}

    def restore(self, tensors: dict[str, Tensor]) -> None:
        super().restore(tensors)
        for number, notes in enumerate(self._notes):
            if f"notes{number}" in tensors:
                saved = tensors[f"notes{number}"]
                notes[: len(saved)] = saved.numpy()
