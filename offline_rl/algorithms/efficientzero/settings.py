"""EfficientZero's settings."""

from typing import Annotated, ClassVar, Literal

from pydantic import AfterValidator, Field

from offline_rl._core.values import AnyCase, Fraction, NonNegative, Positive, PositiveCount, Whole, odd
from offline_rl._settings.schema import Auto, DatasetOrEnvSettings

Steps = Annotated[int, Field(ge=1, le=100), Whole]
Size = Annotated[int, Field(ge=0, le=2**14), Whole]


class EfficientZeroSettings(DatasetOrEnvSettings):
    """The defaults are those of LightZero's policy and its MLP (opendilab/LightZero, 2026), but for reanalysis."""

    DEFAULTS: ClassVar = {
        "steps": 100_000,
        "discount": 0.997,
        "activation": "gelu",
        "max_gradient_norm": 10,
        "updates_per_env_step": 0.25,
        "environments": 8,
        "epsilon": 0,
    }
    FINETUNING: ClassVar = {"cloning_weight": 0}
    SIZES: ClassVar = ("value_limit", "prefix_steps")
    ACTING: ClassVar = ("simulations", "sampled_actions")

    simulations: Annotated[int, Field(ge=1, le=2000), Whole] = 50
    """Nodes that each search adds to its tree."""
    sampled_actions: Annotated[int, Field(ge=2, le=1000), Whole] = 20
    """Actions drawn from the policy at each node. If there are no more choices than this, all are used."""
    q_range: Annotated[Literal["tree", "siblings"], AnyCase] = "tree"
    """Q is rescaled within the whole `tree`, or among a node and its children (`siblings`), which is sharper."""
    root_noise: Fraction = 0.25
    """Share of Dirichlet noise in the root's prior, when exploring and for targets."""
    visit_temperature: Annotated[float, Field(ge=0.01, le=100)] = 0.25
    """Online: actions are drawn by their visits, to the power of 1 over this."""
    reanalyse_fraction: Annotated[Fraction | Auto, AnyCase] = "auto"
    """Share of each batch that is searched again for fresh targets; `auto` is 1 with a dataset, and else 0.25."""
    unroll_steps: Steps = 5
    """Logged actions that the model follows in training."""
    n_step: Steps = 5
    """Rewards that a value target sums before it bootstraps. With `value_target=search` it does nothing."""
    value_target: Annotated[Literal["auto", "td", "search"], AnyCase] = "auto"
    """`td` follows the logged steps, and `search` is the root's value; `auto` is `search` with a dataset."""
    target_update_every: PositiveCount = 100
    """Updates between copies of the model that targets come from."""
    prefix_size: Size = 512
    """Units of the LSTM that predicts the running sum of rewards; 0 predicts each reward by itself."""
    prefix_steps: Steps = 5
    """Steps after which that sum starts again."""
    projection_size: Annotated[Size, Field(ge=1)] = 1024
    """Width of the projections that the consistency loss compares."""
    latent_channels: Annotated[int, Field(ge=0, le=1024), Whole] = 0
    """Above 0, the state is a grid with this many channels, in residual convolutions with batch norm. For one image."""
    bins: Annotated[int, Field(ge=3, le=4095), Whole, AfterValidator(odd)] = 601
    """Bins of the distributions of rewards and values."""
    value_limit: Positive = 58_705
    """Size of the outermost bins. `train/clipped_values` is the share of targets beyond it."""
    value_weight: NonNegative = 0.25
    """Weight of the value's loss."""
    consistency_weight: NonNegative = 2
    """Weight of the loss that pulls a predicted state to that of the real observation."""
    entropy_weight: NonNegative = 0.005
    """Weight of the policy's entropy bonus."""
    cloning_weight: NonNegative = 1
    """With a dataset: weight of the logged action's log probability, beside 1 for the search's actions."""
    priority_exponent: Fraction = 0.6
    """Online: power of a step's value error that its probability follows; 0 is uniform."""
    importance_exponent: Fraction = 0.4
    """Online: power of the weights that undo the bias of those priorities."""
    optimiser: Annotated[Literal["adamw", "sgd"], AnyCase] = "adamw"
    """`adamw`, or `sgd` with a momentum of 0.9."""
    learning_rate: Positive = 1e-4
    """Step size for all weights."""
    rate_schedule: Annotated[Literal["constant", "stepped", "cosine"], AnyCase] = "constant"
    """`constant`, `cosine`, or `stepped`, which falls to a tenth twice."""
    rate_drop_updates: Annotated[PositiveCount | Auto, AnyCase] = "auto"
    """Updates before each fall of a `stepped` rate; `auto` puts them at half and three quarters of `steps`."""
    weight_decay: NonNegative = 1e-4
    """The optimiser's weight decay."""

    @property
    def reanalysed(self) -> float:
        if self.reanalyse_fraction != "auto":
            return self.reanalyse_fraction
        return 1 if self.dataset else 0.25

    @property
    def values_from_search(self) -> bool:
        return bool(self.dataset) if self.value_target == "auto" else self.value_target == "search"

    @property
    def has_schedule(self) -> bool:
        return self.rate_schedule != "constant"

    def unused(self, discrete: bool, online: bool) -> set[str]:
        acts = dict.fromkeys(["visit_temperature", "priority_exponent", "importance_exponent"], online)
        acts["cloning_weight"] = bool(self.dataset)
        acts["prefix_steps"] = bool(self.prefix_size)
        acts["n_step"] = not self.values_from_search
        acts["rate_drop_updates"] = self.rate_schedule == "stepped"
        return super().unused(discrete, online) | {key for key in acts if not acts[key]}
