"""The seam between sources and the store: a source describes a dataset and yields its episodes."""

import collections
import dataclasses
from collections.abc import Generator, Mapping, Sequence
from typing import Protocol

import numpy as np

from offline_rl._config.errors import OfflineRLError
from offline_rl._config.manifest import Description

DROP_HINT = "To leave out the transitions that hold such values, add --drop-invalid."


@dataclasses.dataclass(frozen=True)
class Episode:
    """T steps. Observations and actions have one array for each field of their space."""

    name: str
    observations: Sequence[np.ndarray]  # T + 1 rows; T if the last is unknown, or with `next_observations`
    actions: Sequence[np.ndarray]
    rewards: np.ndarray
    terminations: np.ndarray
    truncations: np.ndarray
    next_observations: Sequence[np.ndarray] | None = None
    infos: Mapping[tuple[str, ...], np.ndarray] = dataclasses.field(default_factory=dict)  # T or T + 1 rows
    skipped: np.ndarray | None = None
    """Steps after which rows are missing, so that their next observation is unknown."""
    logged: tuple[int, float] | None = None
    """The length and return as logged, where some steps are no longer here."""
    notes: tuple[str, ...] = ()

    def gaps(self) -> np.ndarray:
        """For each checked step but the last, whether the following one starts from another observation."""
        found = np.zeros(len(self.rewards) - 1, dtype=bool)
        for before, after in zip(self.observations, self.next_observations or (), strict=True):
            found |= (before[1:] != after[:-1]).any(axis=tuple(range(1, before.ndim)))
        return found

    def chain_stops(self) -> np.ndarray:
        return np.flatnonzero(np.append(self.gaps() | self.terminations[:-1], True)) + 1


class Source(Protocol):
    description: Description
    expected_steps: int
    """For the progress bar; 0 if unknown."""

    def episodes(self) -> Generator[Episode, None, None]: ...


class BadData(OfflineRLError):
    """A fault in a dataset's content. Whoever knows where it came from adds that, and a fix if it has none."""

    def __init__(self, fault: str, fix: str | None = None) -> None:
        super().__init__(fault)
        self.fix = fix


class Notes:
    """Repairs and oddities, counted by kind, with the first few episodes of each."""

    SHOWN = 3

    def __init__(self) -> None:
        self._counts: collections.Counter[str] = collections.Counter()
        self._names: dict[str, list[str]] = collections.defaultdict(list)

    def add(self, episode: str, text: str) -> None:
        self._counts[text] += 1
        if self._counts[text] <= self.SHOWN:
            self._names[text].append(episode)

    def lines(self) -> tuple[str, ...]:
        return tuple(
            f"{', '.join(self._names[text])}{f' and {count - self.SHOWN:,} more' if count > self.SHOWN else ''}: {text}"
            for text, count in self._counts.items()
        )
