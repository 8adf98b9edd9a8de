"""What a store records about itself. Runs keep a copy, so that they can be read without the store."""

from typing import Any

from pydantic import BaseModel, ConfigDict

from offline_rl._config.spaces import SpaceField


class Record(BaseModel):
    model_config = ConfigDict(frozen=True)


class Reference(Record):
    """The returns that a normalised score maps to 0 and 100."""

    low: float
    high: float
    name: str

    def score(self, episode_return: float) -> float:
        return 100 * (episode_return - self.low) / (self.high - self.low)


class Description(Record):
    """What a source knows before its episodes are read."""

    observations: tuple[SpaceField, ...]
    actions: tuple[SpaceField, ...]
    observation_space: str
    """In Minari's JSON form, with the original types."""
    action_space: str
    environment: dict[str, Any] | None = None
    """The Gymnasium spec of the environment that recorded the data."""
    eval_environment: dict[str, Any] | None = None
    reference: Reference | None = None
    source: dict[str, Any] = {}
    """Where the data came from: a `kind`, and for files their hashes."""
    element_names: dict[str, list[str]] = {}
    """For `observation` and `action`, the log's column behind each element, where there is one each."""
    notes: tuple[str, ...] = ()
    """What was assumed or repaired in reading it."""

    @property
    def scoring_environment(self) -> dict[str, Any] | None:
        return self.eval_environment or self.environment

    @property
    def names_environment(self) -> bool:
        return bool(self.scoring_environment)


class Spread(Record):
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

    @property
    def mean_return(self) -> float | None:
        """None for a run that starts without data."""
        return self.returns.mean if self.episodes else None

    def summary(self) -> dict[str, Any]:
        facts = ("dataset_id", "episodes", "steps", "transitions", "reward_sum", "returns", "fingerprint", "source")
        values = self.model_dump(mode="json")
        return {key: values[key] for key in (*facts, "notes", "faults")}
