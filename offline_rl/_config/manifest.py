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


class Spread(Record):
    mean: float
    std: float
    min: float
    max: float


class Manifest(Description):
    dataset_id: str
    fingerprint: str
    episodes: int
    transitions: int
    reward_sum: float
    returns: Spread
    notes: tuple[str, ...] = ()

    def summary(self) -> dict[str, Any]:
        facts = {"dataset_id", "episodes", "transitions", "reward_sum", "returns", "fingerprint", "source", "notes"}
        return self.model_dump(mode="json", include=facts)
