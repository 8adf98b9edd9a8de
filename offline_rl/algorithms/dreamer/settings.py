"""Dreamer's settings, and what the authors' code and sheeprl call them."""

import math
from typing import Annotated, Any, ClassVar, Self

from pydantic import AfterValidator, Field, model_validator

from offline_rl._core.values import AnyCase, Count, Fraction, NonNegative, Positive, Whole, odd
from offline_rl._settings.schema import Auto, DatasetOrEnvSettings, Layers, as_text

BLOCKS = 8
Size = Annotated[int, Field(ge=1, le=1024), Whole]


class DreamerSettings(DatasetOrEnvSettings):
    """The defaults are those of the authors' code (danijar/dreamerv3, 2026), at its size of 12 million weights."""

    DEFAULTS: ClassVar = {
        "steps": 100_000,
        "batch_size": 16,
        "discount": 1 - 1 / 333,
        "activation": "silu",
        "updates_per_env_step": 1 / 32,
        "warmup_env_steps": 1024,
        "replay_size": 5_000_000,
        "epsilon": 0,
        "atari_clip_rewards": False,
    }
    FINETUNING: ClassVar = {"disagreement_weight": 0}
    SIZES: ClassVar = ("latent_variables", "latent_classes")
    ACTING: ClassVar = ("sample_actions",)

    sequence_length: Annotated[int, Field(ge=2, le=4096), Whole] = 64
    """Steps in each of a batch's `batch_size` sequences."""
    recurrent_size: Annotated[int, Field(ge=BLOCKS, le=2**15, multiple_of=BLOCKS), Whole] = 2048
    """Numbers in the recurrent state."""
    latent_variables: Size = 32
    """Categorical variables in the stochastic state."""
    latent_classes: Size = 16
    """Classes of each of those variables."""
    image_channels: Size = 16
    """The convolutions have 2, 3, 4 and 4 times this many channels."""
    hidden_layers: Layers = 3
    """Hidden layers in the actor, the critic, and the encoder and decoder of vectors."""
    bins: Annotated[int, Field(ge=3, le=4095), Whole, AfterValidator(odd)] = 255
    """Bins of the distributions of rewards and values."""
    learning_rate: Positive = 4e-5
    """Step size for all weights."""
    warmup_updates: Count = 1000
    """Updates over which the step size rises from 0."""
    reconstruction_weight: NonNegative = 1
    """Weight of the squared error of the decoded observation."""
    free_nats: NonNegative = 1
    """Divergence between the posterior and the prior below which neither is pulled to the other."""
    imagination_steps: Size = 15
    """Steps that the actor takes in the model, from each start."""
    imagination_starts: Annotated[Annotated[int, Field(ge=2), Whole] | Auto, AnyCase] = "auto"
    """How many of each sequence's last steps imagination starts from; `auto` is all."""
    return_lambda: Fraction = 0.95
    """How far returns follow the imagined rewards, and not the critic."""
    entropy_weight: NonNegative = 3e-4
    """Weight of the actor's entropy bonus."""
    target_update_rate: Fraction = 0.02
    """Fraction of the way that the slow critic moves to the trained one, in each update."""
    priors: Annotated[Annotated[int, Field(ge=1, le=64), Whole] | Auto, AnyCase] = "auto"
    """Heads that predict the next stochastic state; `auto` is 7 with a dataset, and else 1."""
    disagreement_weight: NonNegative = 1
    """With several priors: reward lost for each unit of their mean distance from their mean prediction."""
    sample_actions: bool = True
    """Draw actions from the policy in evaluation too, as the authors do; false takes its likeliest action."""

    @model_validator(mode="after")
    def _with_starts_that_exist(self) -> Self:
        if self.starts > self.sequence_length:
            raise ValueError(f"imagination_starts={self.starts} is over sequence_length. Lower it, or set it to auto.")
        return self

    @property
    def starts(self) -> int:
        return self.sequence_length if self.imagination_starts == "auto" else self.imagination_starts

    @property
    def prior_count(self) -> int:
        if self.priors != "auto":
            return self.priors
        return 7 if self.dataset else 1

    def unused(self, discrete: bool, online: bool) -> set[str]:
        return super().unused(discrete, online) | ({"disagreement_weight"} if self.prior_count == 1 else set())

    def translated(self, key: str, value: Any) -> str | None:
        sentences = []
        for owner, names in TRANSLATIONS.items():
            for theirs, ours in names.items():
                if not f".{theirs}".endswith(f".{_SHEEPRL_2023.get(key, key)}"):
                    continue
                try:
                    advice = f"{ours}={as_text(self._converted(theirs, float(value)))}"
                except (TypeError, ValueError, ArithmeticError):
                    advice = ours
                sentences.append(f"For {owner} {theirs}={value}, write {advice}.")
        return " ".join(sentences) or None

    def _converted(self, theirs: str, value: float) -> float | str:
        match theirs:
            case "run.train_ratio":
                value /= self.batch_size * self.sequence_length
            case "samples_per_insert":
                value /= self.batch_size
            case "agent.horizon":
                value = 1 - 1 / value
            case "run.steps" | "algo.total_steps":
                value = max(math.floor((value - self.warmup_env_steps) * self.updates_per_env_step), 1)
            case "agent.imag_last" if value == 0:
                return "auto"
        return float(f"{value:.12g}")


# Our key, the authors' and sheeprl's.
_KEYS = [
    ("updates_per_env_step", "run.train_ratio", "algo.replay_ratio"),
    ("updates_per_env_step", "samples_per_insert", None),
    ("steps", "run.steps", "algo.total_steps"),
    ("discount", "agent.horizon", "algo.gamma"),
    ("batch_size", None, "algo.per_rank_batch_size"),
    ("sequence_length", "batch_length", "algo.per_rank_sequence_length"),
    ("warmup_env_steps", None, "algo.learning_starts"),
    ("replay_size", "replay.size", "buffer.size"),
    ("environments", "run.envs", "env.num_envs"),
    ("action_repeat", "env.repeat", "env.action_repeat"),
    ("recurrent_size", "agent.dyn.rssm.deter", "algo.world_model.recurrent_model.recurrent_state_size"),
    ("hidden_width", "agent.dyn.rssm.hidden", "algo.world_model.recurrent_model.hidden_size"),
    ("hidden_width", "agent.policy.units", "algo.dense_units"),
    ("hidden_layers", "agent.policy.layers", "algo.mlp_layers"),
    ("latent_variables", "agent.dyn.rssm.stoch", "algo.world_model.stochastic_size"),
    ("latent_classes", "agent.dyn.rssm.classes", "algo.world_model.discrete_size"),
    ("image_channels", "agent.enc.simple.depth", "algo.cnn_channels_multiplier"),
    ("learning_rate", "agent.opt.lr", "algo.optimizer.lr"),
    ("free_nats", "agent.dyn.rssm.free_nats", "algo.world_model.kl_free_nats"),
    ("imagination_steps", "agent.imag_length", "algo.horizon"),
    ("imagination_starts", "agent.imag_last", None),
    ("return_lambda", "agent.imag_loss.lam", "algo.lmbda"),
    ("entropy_weight", "agent.imag_loss.actent", "algo.actor.ent_coef"),
]
TRANSLATIONS = {
    "the authors'": {theirs: ours for ours, theirs, _ in _KEYS if theirs},
    "sheeprl's": {theirs: ours for ours, _, theirs in _KEYS if theirs},
}
# Where sheeprl's version of the 2023 algorithm has another key.
_SHEEPRL_2023 = {
    "algo.world_model.transition_model.hidden_size": "hidden_size",
    "algo.world_model.encoder.cnn_channels_multiplier": "cnn_channels_multiplier",
    "algo.world_model.optimizer.lr": "optimizer.lr",
}
