"""Every setting's name, type and meaning. The default values are in `configs/`."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from offline_rl._config.dataset_ids import checked_id
from offline_rl._config.values import (
    AnyCase,
    Count,
    Fraction,
    NonNegative,
    Nullable,
    OptionalText,
    Positive,
    PositiveCount,
    Strict,
    Whole,
)

Seed = Annotated[int, Field(ge=0, lt=2**32), Whole]
Layers = Annotated[int, Field(ge=1, le=64), Whole]


class Settings(Strict):
    algorithm: str
    """The algorithm that these settings are for."""
    dataset: Annotated[str, AfterValidator(checked_id)]
    """Dataset ID."""
    seed: Seed
    """Seed of the initial weights, the batches and the update's noise."""
    steps: PositiveCount
    """Length of the run, in updates."""
    batch_size: Annotated[int, Field(ge=1, le=2**20), Whole]
    """Transitions in each update."""
    discount: Fraction
    """Discount on future reward, per environment step."""
    hidden_width: Annotated[int, Field(ge=1, le=2**14), Whole]
    """Units in each hidden layer of every network."""
    actor_layers: Layers
    """Hidden layers in the actor."""
    critic_layers: Layers
    """Hidden layers in each critic and value network."""
    actor_learning_rate: Positive
    """Adam's step size for the actor, and for an entropy weight."""
    critic_learning_rate: Positive
    """Adam's step size for critics, value networks and a Lagrange multiplier."""
    cosine_schedule: bool
    """Lower the actor's step size to 0 along a cosine, over `steps`."""
    target_update_rate: Fraction
    """Fraction of the way that target networks move to the trained ones, per update."""
    normalize_observations: bool
    """Train on (observation - mean) / (std + 0.001), with the dataset's statistics."""
    reward_scale: Annotated[Positive | Literal["auto"], AnyCase]
    """Factor on rewards in training; `auto` is 1000 / the range of the dataset's episode returns."""
    reward_shift: float
    """Added to rewards in training, after scaling."""
    log_every: PositiveCount
    """Updates between rows of metrics; each row is the mean over them."""
    eval_every: PositiveCount
    """Updates between evaluations; the last update is always evaluated."""
    eval_episodes: Annotated[int, Field(ge=0, le=100_000), Whole]
    """Episodes in each evaluation; 0 turns evaluation off."""
    eval_seed: Seed
    """Reset seed of the first evaluation episode; the others count up from it."""
    checkpoint_every: PositiveCount
    """Most updates between checkpoints."""
    checkpoint_seconds: Positive
    """Most seconds between checkpoints."""
    keep_checkpoints: PositiveCount
    """How many of the newest checkpoints stay on disk."""
    device: Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$"), AnyCase]
    """`cpu`, `cuda` or `cuda:N`; `auto` takes a GPU where there is one."""
    threads: Annotated[Annotated[int, Field(ge=1, le=1024), Whole] | None, Nullable]
    """CPU threads, capped at the cores this process may use; `null` takes up to 8."""
    wandb: bool
    """Mirror the metrics to Weights & Biases."""
    wandb_project: Annotated[str, Field(pattern=r"^[^/\\#?%:]{1,128}$")]
    """W&B project."""
    wandb_entity: OptionalText
    """W&B team or user; `null` is your default one."""
    wandb_group: OptionalText
    """W&B group."""


class CQLSettings(Settings):
    conservative_weight: NonNegative
    """Weight of the conservative penalty against the TD loss (the paper's alpha)."""
    proposals: Annotated[int, Field(ge=1, le=1000), Whole]
    """Actions drawn for each state from each of three sources: uniform, the policy at s and the policy at s'."""
    penalty: Annotated[Literal["sampled", "exact"], AnyCase]
    """`exact` back-propagates through every proposal; `sampled` through a few, with the same mean gradient."""
    penalty_draws: Annotated[int, Field(ge=1, le=1000), Whole]
    """Proposals that the sampled penalty back-propagates through, for each state and critic."""
    penalty_temperature: Positive
    """Temperature of the penalty's log-sum-exp, in units of Q."""
    target_gap: Annotated[float | None, Nullable]
    """Gap, in units of Q, that a Lagrange multiplier on the penalty aims for; `null` keeps the weight fixed."""
    gap_floor: Annotated[float | None, Nullable]
    """Lower limit on each state's gap, in units of Q; `null` is none."""
    soft_backup: bool
    """Subtract the entropy term from the TD target, as SAC does."""
    max_backup: bool
    """Back up the best of `proposals` policy actions instead of one."""
    warm_start_steps: Count
    """Updates at the start in which the actor clones the logged actions."""
    initial_entropy_weight: Positive
    """Weight of the actor's entropy bonus at the start; it is then learned."""


class IQLSettings(Settings):
    expectile: Annotated[float, Field(gt=0, lt=1)]
    """Expectile of Q that the value network fits; 0.5 is the mean."""
    inverse_temperature: NonNegative
    """Factor on the advantage in the actor's weights, per unit of Q; 0 clones the data."""
    max_weight: Positive
    """Upper limit on the actor's weights."""
    actor_dropout: Annotated[float, Field(ge=0, lt=1)]
    """Probability of dropping each of the actor's hidden units in training."""


SETTINGS: dict[str, type[Settings]] = {"cql": CQLSettings, "iql": IQLSettings}

# These change how a run is carried out, not what it learns, so a resumed run may change them.
OPERATIONAL = (
    "device",
    "threads",
    "checkpoint_every",
    "checkpoint_seconds",
    "keep_checkpoints",
    "wandb",
    "wandb_project",
    "wandb_entity",
    "wandb_group",
)


def as_text(value: object) -> str:
    """A setting's value as one would type it."""
    if value is None or isinstance(value, bool):
        return "null" if value is None else str(value).lower()
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)
