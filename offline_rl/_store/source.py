"""The seam between sources and the store: a source describes a dataset and yields its episodes."""

import collections
import dataclasses
from collections.abc import Callable, Generator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import numpy as np

from offline_rl._core.errors import OfflineRLError
from offline_rl._schema.manifest import Description

Infos = Mapping[tuple[str, ...], np.ndarray]
DROP_HINT = "To leave out the transitions that hold such values, add --drop-invalid."


@dataclasses.dataclass(frozen=True)
class Episode:
    """T steps. Observations and actions have one array for each field of their space."""

    name: str
    observations: Sequence[np.ndarray]  # T + 1 rows; T if the last is unknown
    actions: Sequence[np.ndarray]
    rewards: np.ndarray
    terminations: np.ndarray
    truncations: np.ndarray
    infos: Infos = dataclasses.field(default_factory=dict)  # T or T + 1 rows
    notes: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True)
class Transitions:
    """The checked transitions of one or more whole episodes, in stored types. Rewards may be float64."""

    observations: Sequence[np.ndarray]
    next_observations: Sequence[np.ndarray]
    actions: Sequence[np.ndarray]
    rewards: np.ndarray
    terminations: np.ndarray
    truncations: np.ndarray
    lengths: np.ndarray
    """How many transitions each episode has here."""
    logged_steps: np.ndarray
    logged_returns: np.ndarray
    infos: Infos
    propensities: np.ndarray | None = None
    next_infos: Infos = dataclasses.field(default_factory=dict)

    def gaps(self) -> np.ndarray:
        """For each row but the last, whether the following row starts from another observation than it led to."""
        differs = np.zeros(len(self.rewards) - 1, dtype=bool)
        for before, after in zip(self.observations, self.next_observations, strict=True):
            size = max(2**22 // before[:1].size, 1)  # An episode of images can take gigabytes.
            for start in range(0, len(differs), size):
                block = slice(start, start + size)
                differs[block] |= (before[1:][block] != after[:-1][block]).any(axis=tuple(range(1, before.ndim)))
        return differs

    def chain_stops(self) -> np.ndarray:
        is_last = np.append(self.gaps(), True) | self.terminations
        is_last[self.lengths.cumsum() - 1] = True
        return np.flatnonzero(is_last) + 1


class EpisodeSource(Protocol):
    description: Description
    expected_steps: int
    """For the progress bar; 0 if unknown."""

    def episodes(self) -> Generator[Episode, None, None]: ...


@runtime_checkable
class BatchSource(Protocol):
    """A source that checks its own rows, many episodes at a time."""

    description: Description
    expected_steps: int

    @property
    def files(self) -> Mapping[str, str | Path]:
        """What to keep in the store's folder, by name: text, or a file that is moved there after the last row."""

    def transitions(self, notes: "Notes") -> Generator[Transitions, None, None]: ...


Source = EpisodeSource | BatchSource


class BadData(OfflineRLError):
    """A fault in a dataset's content. Whoever knows where it came from adds that, and a fix if it has none."""

    def __init__(self, fault: str, fix: str | None = None) -> None:
        super().__init__(fault)
        self.fix = fix


class Notes:
    """Repairs and oddities, counted by kind, with the first few places of each."""

    SHOWN = 5

    def __init__(self) -> None:
        self._counts: collections.Counter[str] = collections.Counter()
        self._places: dict[str, list[str]] = collections.defaultdict(list)
        self._faults: set[str] = set()

    def add(self, place: str, text: str) -> None:
        self.add_each([place], str, text)

    def add_each(self, places: Any, name: Callable[[Any], str], text: str, *, fault: bool = False) -> None:
        """A fault is something that was left as it is, and may be wrong."""
        if len(places):
            self._places[text] += map(name, places[: self.SHOWN - len(self._places[text])])
            self._counts[text] += len(places)
            if fault:
                self._faults.add(text)

    def add_fault(self, text: str) -> None:
        """A fault of the whole dataset."""
        self._counts[text] = 0
        self._faults.add(text)

    def lines(self, faults: bool = False) -> tuple[str, ...]:
        return tuple(self._line(text) for text in self._counts if (text in self._faults) == faults)

    def _line(self, text: str) -> str:
        others = self._counts[text] - self.SHOWN
        places = ", ".join(filter(None, self._places[text])) + (f" and {others:,} more" if others > 0 else "")
        return f"{places}: {text}" if places else text
