"""What an algorithm can ask to find in its batches."""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal, get_args

import torch
from torch import Tensor

from offline_rl._core.errors import OfflineRLError

if TYPE_CHECKING:
    from tensordict import TensorDict as Batch
else:
    Batch = Any  # Importing TensorDict takes a second, which reading an algorithm's settings can do without.

Field = Literal[
    "next",
    "done",
    "next_action",
    "return_to_go",
    "episode_return_to_go",
    "return_score",
    "step_count",
    "reward",
    "one_step",
]
Rows = dict[str, Tensor]
"""A batch before it is nested: a name such as `next.reward` for each tensor."""


@dataclasses.dataclass(frozen=True)
class Goals:
    """How to choose a goal for each row. A goal is another row's observation. The three shares add up to 1."""

    current: float = 0
    """The share of goals that are the row's own observation."""
    future: float = 1
    """The share that come later in the row's episode."""
    random: float = 0
    """The share that come from anywhere in the data."""
    geometric: bool = False
    """Whether a future goal's distance is geometric, with mean 1 / (1 - discount). Otherwise it is uniform."""

    def __post_init__(self) -> None:
        shares = (self.current, self.future, self.random)
        if min(shares) < 0 or abs(sum(shares) - 1) > 1e-6:
            raise OfflineRLError(f"The shares of current, future and random goals are {shares}. Make them add up to 1.")


@dataclasses.dataclass(frozen=True)
class BatchSpec:
    """Every batch has `observation` and `action`. `docs/extending.md` lists the keys that each option adds."""

    fields: tuple[Field, ...] = ("next",)
    window: int | None = None
    """With a length T, a batch is [B, T] consecutive steps of one episode each, and `mask` is False past its end."""
    goals: Mapping[str, Goals] = dataclasses.field(default_factory=dict)
    """For each name, the batch has a goal under it, and a flag `NAME_reached` where the goal is the row itself."""
    sequence: int | None = None
    """With a length T, a batch is [B, T] observations, each with what led to it. They run on into the next episode."""
    chunk: int = 1
    """How many consecutive actions make up `action`. `next` then spans as many steps."""
    notes: int = 0
    """How many numbers `annotate_batch` keeps with each row. They are `notes` in a batch, and start as zeros."""
    priority_exponent: float = 0
    """Above 0, new experience is drawn by this power of the `priority` that `losses` last gave its row."""
    importance_exponent: float = 1
    """The power of the `weight` that undoes the bias of those priorities."""

    def __post_init__(self) -> None:
        for name in self.fields:
            if name not in get_args(Field):
                raise OfflineRLError(f"A batch has no field {name!r}. Choose from {', '.join(get_args(Field))}.")
        for option, length in (("window", self.window), ("sequence", self.sequence), ("chunk", self.chunk)):
            if length is not None and length < 1:
                raise OfflineRLError(f"A {option} of {length} steps is empty. Make it 1 or more.")
        has_options = self.fields != ("next",) or self.window or self.goals or self.chunk > 1 or self.remembers_rows
        if self.sequence and has_options:
            raise OfflineRLError("A batch of sequences has fixed keys. Give BatchSpec no other option, or a window.")

    @property
    def length(self) -> int:
        """How many steps each row of a batch has."""
        return self.window or self.sequence or 1

    @property
    def remembers_rows(self) -> bool:
        return bool(self.notes or self.priority_exponent)

    @property
    def reads_ahead(self) -> bool:
        """Whether it needs rows to follow one another."""
        later_fields = set(self.fields) - {"next", "done", "reward", "one_step"}
        return bool(self.chunk > 1 or self.window or self.sequence or self.goals or later_fields)


def as_tensordict(rows: Rows) -> Batch:
    from tensordict import TensorDict

    size = rows["observation"].shape[:-1]
    current = {name: value for name, value in rows.items() if not name.startswith("next.")}
    following = {name.removeprefix("next."): value for name, value in rows.items() if name not in current}
    nested = {"next": TensorDict(following, size)} if following else {}
    return TensorDict(nested | current, size)


def concatenated(parts: list[Rows]) -> Rows:
    return parts[0] if len(parts) == 1 else {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
