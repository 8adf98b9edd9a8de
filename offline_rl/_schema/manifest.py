"""What a store records about itself. Runs keep a copy, so that they can be read without the store."""

from typing import Any, Literal

from pydantic import Field, model_validator

from offline_rl._schema.migrations import migrated_manifest
from offline_rl._schema.records import Record
from offline_rl._schema.spaces import SpaceField
from offline_rl._schema.specs import Spec, in_the_recorded_maze, with_sticky_actions

Code = str | int | float


class Reference(Record):
    """The returns that a normalised score maps to 0 and 100."""

    low: float
    high: float
    name: str

    def score(self, episode_return: float) -> float:
        return 100 * (episode_return - self.low) / (self.high - self.low)


class LoggedColumn(Record):
    """One column of a log, and how its values became stored ones. A field holds its columns side by side."""

    name: str
    field: int
    """The position of its field among the observation's or the action's."""
    shape: tuple[int, ...] = ()
    """The shape of one row's value."""
    codes: tuple[tuple[Code, ...], ...] = ()
    """For each element, the log's own code for the stored 0, 1, 2 and so on. Empty if they are stored as logged."""
    offsets: tuple[float, ...] = ()
    """For each element, what was subtracted so that float32 keeps its digits. Empty if nothing was."""
    missing: tuple[str, ...] = ()
    """The words and numbers that stand for a missing value, besides an empty cell and NaN."""
    resized: bool = False
    """Whether its pictures were scaled to `shape`."""


class Coding(Record):
    """What an import did to a log's values. `codec.py` applies it and undoes it."""

    observations: tuple[LoggedColumn, ...]
    actions: tuple[LoggedColumn, ...]
    fill_forward: int = 0
    """For how many steps in a row a missing observation takes its last value."""


class Lag(Record):
    """`prev(column, steps)`: what an observed column or an action was so many steps ago."""

    column: str
    steps: int
    root: Literal["observation", "action"]
    field: int
    elements: tuple[int, int]
    """Where the column starts and stops among its field's elements."""

    def __str__(self) -> str:
        return f"prev({self.column})" if self.steps == 1 else f"prev({self.column}, {self.steps})"


class Description(Record):
    """What a source knows before its episodes are read."""

    observations: tuple[SpaceField, ...]
    actions: tuple[SpaceField, ...]
    observation_space: str
    """In Minari's JSON form, with the original types."""
    action_space: str
    environment: Spec | None = None
    """The Gymnasium spec of the environment that recorded the data."""
    eval_environment: Spec | None = None
    reference: Reference | None = None
    source: dict[str, Any] = Field(default_factory=dict)
    """Where the data came from: a `kind`, and for files their hashes."""
    element_names: dict[str, list[str]] = Field(default_factory=dict)
    """For `observation` and `action`, the log's column behind each element, where there is one each."""
    coding: Coding | None = None
    """None if the stored values are the logged ones."""
    has_rewards: bool = True
    """Without them every stored reward is 0, and the data serves only for cloning."""
    has_propensities: bool = False
    """Whether `steps/propensity` holds the logging policy's probability, or density, of each logged action."""
    lags: tuple[Lag, ...] = ()
    """What a policy sees beside the stored observation. Training and the policy work it out from earlier steps."""
    measures: dict[str, str] = Field(default_factory=dict)
    """Each measure's formula, by its name. Its values are the info `measure/NAME`."""
    notes: tuple[str, ...] = ()
    """What was assumed or repaired in reading it."""

    @property
    def scoring_environment(self) -> Spec | None:
        return in_the_recorded_maze(self.eval_environment, self.environment) or self.environment

    @property
    def names_another_maze(self) -> bool:
        """Whether the evaluation spec's walls differ from the data's, so that scoring uses the data's instead."""
        return in_the_recorded_maze(self.eval_environment, self.environment) != self.eval_environment

    @property
    def names_environment(self) -> bool:
        return bool(self.scoring_environment)


class Spread(Record):
    """The mean, standard deviation and range of some numbers."""

    mean: float
    std: float
    min: float
    max: float

    @classmethod
    def of(cls, values: Any) -> "Spread":
        return cls(mean=values.mean(), std=values.std(), min=values.min(), max=values.max())


class Manifest(Description):
    dataset_id: str
    fingerprint: str
    episodes: int
    steps: int
    """As logged. A step whose next observation is unknown counts here, and in the returns, but is no transition."""
    transitions: int
    reward_sum: float
    returns: Spread
    infos: tuple[tuple[str, ...], ...] = ()
    faults: tuple[str, ...] = ()

    @model_validator(mode="before")
    @classmethod
    def _complete(cls, record: Any) -> Any:
        if not isinstance(record, dict):
            return record
        if record.get("episodes") and not record.get("eval_environment"):
            record = record | {"eval_environment": with_sticky_actions(record.get("environment"))}
        return migrated_manifest(record)

    @property
    def mean_return(self) -> float | None:
        """None for a run that starts without data."""
        return self.returns.mean if self.episodes else None
