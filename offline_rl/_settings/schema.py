"""The groups of settings that algorithms share. An algorithm's own settings are in its file."""

import functools
import inspect
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import AfterValidator, ConfigDict, Field, model_validator

from offline_rl._core.values import (
    AnyCase,
    Count,
    Fraction,
    Nullable,
    OptionalText,
    Positive,
    PositiveCount,
    Strict,
    Whole,
    none_word,
)
from offline_rl._schema.dataset_ids import checked_id

Seed = Annotated[int, Field(ge=0, lt=2**32), Whole]
Auto = Literal["auto"]
Layers = Annotated[int, Field(ge=1, le=64), Whole]
Group = TypeVar("Group", bound="Settings")

# These change how a run is carried out, not what it learns, so a resumed run may change them.
OPERATIONAL = (
    "device",
    "threads",
    "engine",
    "checkpoint_every",
    "checkpoint_seconds",
    "keep_checkpoints",
    "wandb",
    "wandb_project",
    "wandb_entity",
    "wandb_group",
    "tensorboard",
)


class Settings(Strict):
    """What every run has. A subclass adds a setting as a typed attribute with a default and a docstring."""

    model_config = ConfigDict(validate_default=True)
    DEFAULTS: ClassVar[dict[str, Any]] = {}
    """Other defaults for inherited settings, which keep their limits and descriptions."""
    FINETUNING: ClassVar[dict[str, Any]] = {}
    """Values that fine-tuning starts from, in place of the earlier run's."""
    SIZES: ClassVar[tuple[str, ...]] = ()
    """Its own settings that the weights' meaning depends on, and so that fine-tuning cannot change."""
    ACTING: ClassVar[tuple[str, ...]] = ()
    """Settings that only acting reads, which `eval`, `export-policy` and `load_policy` may therefore change."""

    algorithm: str = ""
    """The algorithm that these settings are for."""
    seed: Seed = 0
    """Seed of the initial weights, the batches and the update's noise."""
    steps: PositiveCount = 1_000_000
    """Length of the run, in updates."""
    batch_size: Annotated[int, Field(ge=1, le=2**20), Whole] = 256
    """Transitions in each update; or sequences, for an algorithm that reads those."""
    discount: Fraction = 0.99
    """Discount on future reward, per environment step."""
    hidden_width: Annotated[int, Field(ge=1, le=2**14), Whole] = 256
    """Units in each hidden layer of every network."""
    activation: Annotated[Literal["relu", "elu", "gelu", "silu", "mish", "tanh"], AnyCase] = "relu"
    """Activation of the hidden layers: `relu`, `elu`, `gelu`, `silu`, `mish` or `tanh`."""
    precision: Annotated[Literal["float32", "tf32", "bfloat16"], AnyCase] = "float32"
    """Arithmetic of the hidden layers in training: `float32`, `tf32` (NVIDIA GPUs) or `bfloat16`."""
    max_gradient_norm: Annotated[Positive | None, Nullable] = None
    """Limit on the norm of the whole gradient; `null` is none."""
    normalize_observations: bool = True
    """Standardise each observed number with the dataset's statistics, and clip it to 10 standard deviations."""
    frame_stack: Annotated[int, Field(ge=1, le=64), Whole] = 1
    """Observations that the networks see at once: the newest and those before it in its episode."""
    random_shift: Annotated[int, Field(ge=0, le=64), Whole] = 0
    """Most pixels that an image is moved, along each axis, in training."""
    log_every: PositiveCount = 1000
    """Updates between rows of metrics; each row is the mean over them."""
    eval_every: PositiveCount = 5000
    """Updates between evaluations; the last update is always evaluated."""
    eval_episodes: Annotated[int, Field(ge=0, le=100_000), Whole] = 10
    """Episodes in each evaluation; 0 turns evaluation off."""
    eval_seed: Seed = 1_000_000
    """Reset seed of the first evaluation episode; the others count up from it."""
    checkpoint_every: PositiveCount = 50_000
    """Most updates between checkpoints."""
    checkpoint_seconds: Positive = 60
    """Most seconds between checkpoints."""
    keep_checkpoints: PositiveCount = 2
    """How many of the newest checkpoints stay on disk."""
    keep_policies: Annotated[int, Field(ge=1, le=1000), Whole] = 4
    """How many policies are kept, evenly spaced over the run; the last is one of them."""
    device: Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$"), AnyCase] = "auto"
    """`cpu`, `cuda` or `cuda:N`; `auto` takes a GPU where there is one."""
    threads: Annotated[Annotated[int, Field(ge=1, le=1024), Whole] | None, Nullable] = None
    """CPU threads, capped at the cores this process may use; `null` takes up to 8."""
    engine: Annotated[Literal["auto", "compiled", "eager"], AnyCase] = "auto"
    """`compiled` compiles the update, and `eager` does not; `auto` compiles a run that is long enough to gain."""
    wandb: bool = False
    """Mirror the metrics to Weights & Biases."""
    wandb_project: Annotated[str, Field(pattern=r"^[^/\\#?%:]{1,128}$")] = "offline-rl"
    """W&B project."""
    wandb_entity: OptionalText = None
    """W&B team or user; `null` is your default one."""
    wandb_group: OptionalText = None
    """W&B group."""
    tensorboard: bool = False
    """Mirror the metrics to TensorBoard event files in the run's folder."""

    @classmethod
    def default_values(cls) -> dict[str, Any]:
        defaults: dict[str, Any] = {}
        for group in reversed([parent for parent in cls.__mro__ if issubclass(parent, Settings)]):
            for key in inspect.get_annotations(group):
                field = group.model_fields.get(key)
                if field and not field.is_required():
                    defaults[key] = field.get_default(call_default_factory=True)
            defaults |= vars(group).get("DEFAULTS", {})
        return {key: value for key, value in defaults.items() if key in cls.model_fields}

    @model_validator(mode="before")
    @classmethod
    def _with_defaults(cls, values: Any) -> Any:
        return _default_values(cls) | values

    def group(self, kind: type[Group]) -> Group:
        """These settings as one of the groups below. The group's defaults stand in for any that the algorithm lacks."""
        if isinstance(self, kind):
            return self
        shared = {key: getattr(self, key) for key in kind.model_fields if hasattr(self, key)}
        return kind.model_construct(**_default_values(kind) | shared)

    def decisive(self) -> dict[str, Any]:
        """The settings that decide what a run learns."""
        return self.model_dump(mode="json", exclude=set(OPERATIONAL))

    @property
    def source(self) -> str:
        """The ID of the dataset, or of the environment for an algorithm that starts without one."""
        sources = self.group(DatasetOrEnvSettings)
        return sources.dataset or sources.env or ""

    @property
    def from_scratch(self) -> bool:
        """Whether the run starts with no dataset."""
        return not self.group(DatasetOrEnvSettings).dataset

    @property
    def learns_online(self) -> bool:
        """Whether a new run with these settings acts in the environment from its start, with a dataset or without."""
        return self.from_scratch or isinstance(self, ScratchSettings)

    @property
    def has_schedule(self) -> bool:
        """Whether `steps` shapes the updates. Prioritised replay raises its importance exponent over the run."""
        return self.group(ActorSettings).cosine_schedule or bool(self.group(CriticSettings).priority)

    def unused(self, discrete: bool, online: bool) -> set[str]:
        """The settings that do nothing in a run of this kind. They do not make it another method."""
        return set()

    def translated(self, key: str, value: Any) -> str | None:
        """What to write for another library's `key=value`, given these settings. None if the key is unknown."""
        return None


_default_values = functools.cache(lambda kind: kind.default_values())


class OfflineSettings(Settings):
    """For an algorithm that learns from a dataset."""

    dataset: Annotated[str, AfterValidator(checked_id)] = "mujoco/hopper/expert-v0"
    """Dataset ID."""
    validation_fraction: Annotated[Annotated[float, Field(ge=0, le=0.9)] | Auto, AnyCase] = "auto"
    """Share of the episodes kept out of training; `auto` is 0.1 if the dataset names no environment, else 0."""
    best_fraction: Annotated[float, Field(gt=0, le=1)] = 1
    """Train only on the episodes with the highest returns, until they hold this share of the steps."""
    eval_env: Annotated[Annotated[str, Field(max_length=200)] | None, Nullable] = None
    """ID of a Gymnasium environment to evaluate in; `null` is the one that the dataset names."""


class ActorSettings(Settings):
    """For an algorithm with an actor."""

    actor_layers: Layers = 2
    """Hidden layers in the actor."""
    actor_layer_norm: bool = False
    """Put a layer normalisation after each of the actor's activations."""
    actor_learning_rate: Positive = 3e-4
    """Adam's step size for the actor, and for an entropy weight."""
    cosine_schedule: bool = False
    """Lower the actor's step size (in discrete CQL, the critic's) to 0 along a cosine, over `steps`."""


class OnlineSettings(Settings):
    """For an algorithm that can learn while it acts, from scratch or in fine-tuning."""

    updates_per_env_step: Annotated[float, Field(ge=1e-3, le=1e3)] = 1
    """Online: updates for each environment step; 0.25 is one update every four steps."""
    warmup_env_steps: Count = 1000
    """Online: environment steps before the first update, taken at random unless fine-tuning."""
    replay_size: PositiveCount = 1_000_000
    """Online: how many of the newest environment steps batches are drawn from."""
    offline_fraction: Annotated[float, Field(ge=0, lt=1)] = 0.5
    """Fine-tuning: share of each batch that comes from the dataset."""
    epsilon: Fraction = 0.05
    """Online, with discrete actions: probability of a random action, once it has fallen."""
    epsilon_env_steps: Count = 0
    """Online, with discrete actions: environment steps over which that probability falls from 1."""

    def unused(self, discrete: bool, online: bool) -> set[str]:
        keys = super().unused(discrete, online)
        if not online:
            keys |= {"updates_per_env_step", "warmup_env_steps", "replay_size"}
        if not online or self.from_scratch:
            keys |= {"offline_fraction"}
        if not (online and discrete):
            keys |= {"epsilon", "epsilon_env_steps"}
        return keys


class CriticSettings(OnlineSettings):
    """For an algorithm whose critics fit a TD target."""

    critics: Annotated[Annotated[int, Field(ge=1, le=1000), Whole] | Auto, AnyCase] = "auto"
    """Critics in the ensemble; `auto` is 2, but 1 in DQN and discrete CQL."""
    critic_layer_norm: bool = False
    """Put a layer normalisation after each activation of the critics and value networks."""
    critic_layers: Layers = 2
    """Hidden layers in each critic and value network."""
    critic_learning_rate: Positive = 3e-4
    """Adam's step size for critics, value networks and a Lagrange multiplier."""
    target_update_rate: Fraction = 0.005
    """Fraction of the way that target networks move to the trained ones, each time."""
    target_update_every: PositiveCount = 1
    """Updates between moves of the target networks."""
    reward_zero: float = 0
    """Subtracted from rewards in training, before scaling. The preset `auto` sets it where that changes no task."""
    reward_scale: Annotated[Positive | Auto, AnyCase] = 1
    """Factor on rewards in training; `auto` is 1000 / the range of the dataset's episode returns."""
    reward_shift: float = 0
    """Added to rewards in training, after scaling."""
    n_step: Annotated[int, Field(ge=1, le=1000), Whole] = 1
    """Most rewards that a TD target sums before it bootstraps."""
    bounded_targets: bool = False
    """Offline: hold the value that a TD target bootstraps from within what the logged rewards can add up to."""
    sampler: Annotated[Literal["uniform", "per", "ger", "laber", "laber_per", "laber_ger"], AnyCase] = "uniform"
    """Chooses the TD loss's rows: `uniform`, `per`, `ger`, `laber`, `laber_per` or `laber_ger`."""
    priority_exponent: Annotated[Fraction | Auto, AnyCase] = "auto"
    """Power of a row's score that its probability follows; `auto` is 0.6 for PER and 1 for GER."""
    importance_exponent: Annotated[Fraction | Auto, AnyCase] = "auto"
    """Power of the importance weights at the start, rising to 1; `auto` is 0.4 for PER and 1 for GER."""
    laber_factor: Annotated[int, Field(ge=1, le=64), Whole] = 4
    """Size of LaBER's large batch, in batches."""
    laber_scaling: Annotated[Literal["mean", "lazy", "max"], AnyCase] = "mean"
    """LaBER's weights: `mean` is unbiased, `lazy` is 1 / score, and `max` makes the largest 1."""

    @property
    def priority(self) -> str | None:
        """`per` or `ger`, if the sampler keeps a priority for each row."""
        kind = self.sampler.removeprefix("laber_")
        return kind if kind in ("per", "ger") else None

    @property
    def downsamples(self) -> bool:
        return self.sampler.startswith("laber")

    def unused(self, discrete: bool, online: bool) -> set[str]:
        keys = super().unused(discrete, online)
        if online:
            keys |= {"bounded_targets"}
        if not self.priority:
            keys |= {"priority_exponent", "importance_exponent"}
        if not self.downsamples:
            keys |= {"laber_factor", "laber_scaling"}
        return keys


class ScratchSettings(OnlineSettings):
    """For an algorithm that starts with no data, and learns in an environment."""

    DEFAULTS: ClassVar = {"normalize_observations": False}

    env: Annotated[str, Field(min_length=1, max_length=200)] = "Hopper-v5"
    """ID of the Gymnasium environment to learn in."""


class PriorDataSettings(ScratchSettings):
    """For an online algorithm that can also replay a dataset, and then acts in that dataset's environment."""

    dataset: Annotated[Annotated[str, AfterValidator(checked_id)] | None, Nullable] = None
    """A dataset that gives `offline_fraction` of each batch, and whose environment takes the place of `env`."""
    env: Annotated[Annotated[str, Field(max_length=200)] | None, Nullable] = "Hopper-v5"  # type: ignore[assignment]
    """The Gymnasium environment to learn in, if there is no dataset."""

    @model_validator(mode="before")
    @classmethod
    def _with_defaults(cls, values: Any) -> Any:
        no_environment = {"env": None} if none_word(values.get("dataset")) else {}
        return _default_values(cls) | no_environment | values

    @model_validator(mode="after")
    def _with_one_source(self) -> Self:
        if self.dataset and self.env:
            raise ValueError(f"dataset={self.dataset} names its own environment. Leave out env={self.env}.")
        return self


_GOES_WITH = {"env": ("action_repeat", "atari_screen"), "dataset": ("validation_fraction", "best_fraction", "eval_env")}


class DatasetOrEnvSettings(OfflineSettings, OnlineSettings):
    """For an algorithm that learns either from a dataset or in an environment."""

    dataset: Annotated[Annotated[str, AfterValidator(checked_id)] | None, Nullable] = None  # type: ignore[assignment]
    """Dataset ID, to learn offline."""
    env: Annotated[Annotated[str, Field(max_length=200)] | None, Nullable] = None
    """ID of the Gymnasium environment to learn in, with no dataset. `normalize_observations` then defaults to false."""
    environments: Annotated[int, Field(ge=1, le=1024), Whole] = 1
    """Online: above 1, this many whole episodes are played together, and the updates that they earn come after."""
    action_repeat: Annotated[int, Field(ge=1, le=1000), Whole] = 1
    """With `env`: simulator steps that each action lasts, with their rewards summed."""
    atari_screen: Annotated[Annotated[int, Field(ge=16, le=210), Whole] | None, Nullable] = None
    """With `env`: use the usual Atari preprocessing, with frames of this side; `null` is none."""
    atari_colour: bool = False
    """With `atari_screen`: keep the frames in colour."""
    atari_clip_rewards: bool = True
    """With `atari_screen`: clip rewards to [-1, 1] in training."""

    @model_validator(mode="before")
    @classmethod
    def _with_defaults(cls, values: Any) -> Any:
        no_statistics = {"normalize_observations": False} if none_word(values.get("env")) else {}
        return _default_values(cls) | no_statistics | values

    @model_validator(mode="after")
    def _with_one_source(self) -> Self:
        if self.dataset and self.env:
            raise ValueError(f"dataset={self.dataset} and env={self.env} are both given. Set one of them to null.")
        needed, given = ("env", "dataset") if self.dataset else ("dataset", "env")
        for key in _GOES_WITH[needed]:
            if self.source and getattr(self, key) != _default_values(type(self))[key]:
                raise ValueError(f"{key} goes with --{needed}, and this run has --{given}. Leave it out.")
        return self

    def unused(self, discrete: bool, online: bool) -> set[str]:
        keys = super().unused(discrete, online)
        if not online:
            keys |= {"environments"}
        if not self.atari_screen:
            keys |= {"atari_colour", "atari_clip_rewards"}
        return keys


class RecordedSettings(Settings):
    """A run's settings as its folder gives them. Reading them needs neither torch nor the algorithm's code."""

    model_config = ConfigDict(extra="allow")


class RecordedSettingsWithoutDiscount(RecordedSettings):
    discount: ClassVar[float] = 0.99  # type: ignore[misc]


def as_text(value: object) -> str:
    """A setting's value as one would type it."""
    if value is None:
        return "null"
    if isinstance(value, bool):
        return str(value).lower()
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)
