"""The base classes of every algorithm, which are all that the training loop knows of one."""

import copy
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, TypeVar, cast

import torch
from torch import Tensor, nn

from offline_rl._core.batch import Batch, BatchSpec, Rows, as_tensordict
from offline_rl._core.errors import OfflineRLError
from offline_rl._core.random import Random
from offline_rl._core.values import validated
from offline_rl._settings.limits import ActionLimitSettings
from offline_rl._settings.registry import declared_settings
from offline_rl._settings.schema import CriticSettings, OfflineSettings, Settings
from offline_rl.algorithms.shared import ImageSettings
from offline_rl.nets import Actor, Architecture, Critics, DiscreteCritics, Spaces
from offline_rl.nets.limits import ActionLimits

Metrics = dict[str, Tensor]
Losses = tuple[Metrics, Metrics]
"""The losses to minimise, and other metrics to log. Each is a single number."""
Trained = TypeVar("Trained", bound=nn.Module)
Earlier = TypeVar("Earlier", bound="Algorithm")
# A phase reads the run's batches on the run's device, so it cannot have other values of these.
_OF_THE_DATA = ("dataset", "validation_fraction", "best_fraction", "normalize_observations", "frame_stack")
_OF_THE_WHOLE_RUN = (*_OF_THE_DATA, "device", "threads", "precision")
_OF_THE_REWARDS = ("discount", "reward_zero", "reward_scale", "reward_shift")
_INHERITED_BY_PHASES = (*_OF_THE_WHOLE_RUN, *_OF_THE_REWARDS, "seed", "engine", "checkpoint_seconds")


@dataclasses.dataclass(frozen=True)
class DataSummary:
    lowest_return: float
    highest_return: float
    observation_mean: Tensor
    observation_std: Tensor
    """What the numbers of one frame were normalised with."""


class Algorithm(nn.Module):
    """Builds its networks in `__init__`, and says in `losses` what to minimise. It is written for one seed.

    All that changes in training must be a parameter or a buffer. Torch's random generator is seeded during `__init__`.
    """

    settings: Settings
    """A subclass names its own settings class in this annotation."""
    actor: Actor
    """What acts in the environment, and is saved as the policy."""
    updates: Tensor
    """How many updates have been made."""
    random: Random
    """Fresh random numbers, in any method that training calls after `fit_to_data`, and in `relabel_episode`."""

    actions: ClassVar[tuple[str, ...]] = ("continuous",)
    """The kinds of action that it can learn: `continuous`, `discrete` or both."""
    needs: BatchSpec = BatchSpec()
    """What its batches must hold. `__init__` may set it."""
    uses_rewards: ClassVar[bool] = True
    batchable: ClassVar[bool] = True
    """False keeps its runs out of populations."""
    discrete_form: ClassVar["type[Algorithm] | None"] = None
    """Another class that stands in for this one on discrete actions. Subclasses do not inherit it."""
    body: ClassVar[Callable[[int, int, int, int], nn.Module] | None] = None
    """A module class to use in place of the MLP in every network. See `Architecture`."""
    encoder: ClassVar[Callable[[Spaces], nn.Module] | None] = None
    """A module class to use in place of the built-in encoder in every network."""

    def __init__(self, settings: Settings, spaces: Spaces) -> None:
        super().__init__()
        self.settings = settings
        self.spaces = spaces
        self.register_buffer("updates", torch.zeros((), dtype=torch.int64))
        self._update_number = 0  # The updater sets it.
        # Those that `every` was asked for, which tell the updater which updates differ.
        self._periods: set[int] = set()
        self._target_pairs: list[tuple[nn.Module, nn.Module]] = []
        self._phases: list[Algorithm] = []
        self.action_limits = self._action_limits(settings) if isinstance(settings, ActionLimitSettings) else None

    def _action_limits(self, settings: ActionLimitSettings) -> ActionLimits | None:
        """The learner fills in their sizes, which depend on the dataset's units."""
        if settings.max_action_distance is not None:
            image_size = settings.image_size if isinstance(settings, ImageSettings) else None
            return ActionLimits(self.spaces, Architecture(settings.hidden_width, image_size=image_size))
        return None if settings.max_action_change is None else ActionLimits(self.spaces, None)

    def limited(self, observation: Tensor, action: Tensor) -> Tensor:
        """The nearest action that the run's limits allow, which is the one that its policy would really take."""
        return self.action_limits(observation, action) if self.action_limits else action

    def limited_action(self, observation: Tensor) -> Tensor:
        return self.limited(observation, self.actor.act(observation))

    def _losses_of_limits(self, batch: Batch) -> Iterator[Losses]:
        """They are trained beside `losses`, so that a subclass cannot leave them out."""
        if self.action_limits and self.action_limits.logger:
            errors = self.action_limits.cloned(batch["observation"]) - batch["action"][..., : self.spaces.action_size]
            yield {"logger_loss": errors.square().mean()}, {}

    @classmethod
    def check(cls, settings: Any, spaces: Spaces) -> None:
        """Raise `OfflineRLError` if these settings cannot be trained on these spaces. No run has been made yet."""

    def architecture(self, layers: int, layer_norm: bool = False) -> Architecture:
        """A network of this depth, with the run's width and activation."""
        kind = type(self)
        width = self.settings.hidden_width
        image_size = self.settings.image_size if isinstance(self.settings, ImageSettings) else None
        return Architecture(width, layers, self.settings.activation, layer_norm, kind.body, kind.encoder, image_size)

    @property
    def actor_architecture(self) -> Architecture:
        settings: Any = self.settings
        return self.architecture(settings.actor_layers, settings.actor_layer_norm)

    def add_phase(self, kind: type[Earlier], **values: Any) -> Earlier:
        """In `__init__`: another algorithm that is trained first, with these settings. It is returned frozen.

        Its trained weights arrive before `relabel_episode` and `fit_to_data`.
        """
        settings_class = declared_settings(kind)
        has_data = isinstance(self.settings, OfflineSettings) or not self.settings.from_scratch
        if not (has_data and issubclass(settings_class, OfflineSettings)):
            raise OfflineRLError("A phase learns from the run's dataset, so both need OfflineSettings. Add those.")
        for key in values:
            if key in _OF_THE_WHOLE_RUN or key not in settings_class.model_fields:
                raise OfflineRLError(f"The phase {kind.__name__} has no {key} of its own. Leave it out of add_phase.")
        shared = type(self.settings).model_fields.keys() & settings_class.model_fields.keys()
        inherited = {key: getattr(self.settings, key) for key in _INHERITED_BY_PHASES if key in shared}
        origins = dict.fromkeys(values, f"for the phase {kind.__name__}")
        settings = validated(settings_class, inherited | values | {"algorithm": kind.__name__}, origins)
        form = form_for(kind, self.spaces.discrete)
        form.check(settings, self.spaces)
        phase = form(settings, self.spaces).requires_grad_(False).eval()
        self._phases.append(phase)
        return cast(Earlier, phase)

    def relabel_episode(self, episode: Batch) -> dict[str, Any]:
        """Once, before training: a new `reward` for the steps, a `weight` to draw them by, or both.

        Each is one number, or one for each step. Rewards are in the log's own units, here and in `episode`.
        """
        return {}

    @property
    def relabels(self) -> bool:
        return overrides_relabelling(type(self))

    def fit_to_data(self, data: DataSummary) -> None:
        """Runs before the first update, if there is a dataset. Keep what is needed of it in buffers."""

    def annotate_batch(self, batch: Batch, random: Random) -> dict[Any, Tensor]:
        """Entries to add to the batch, for work such as a search. Unlike `losses`, it may branch on tensors' values.

        A key such as `("next", "reward")` replaces that entry. It runs without gradients, in evaluation mode.
        The entry `notes` is stored, if `needs` asks for notes.
        """
        return {}

    @property
    def draws_alone(self) -> bool:
        """Whether its batches depend on its weights, so that they cannot be drawn ahead or for several runs."""
        return self.needs.remembers_rows or type(self).annotate_batch is not Algorithm.annotate_batch

    def draw_noise(self, batch: Batch, random: Random) -> Any:
        """What `losses` gets as `noise`. By default that is the source of random numbers itself."""
        return random

    def _noise_for(self, batch: Batch, random: Random) -> Any:
        self.random = random
        return self.draw_noise(batch, random)

    def losses(self, batch: Batch, noise: Any) -> Losses | Iterator[Losses]:
        """The losses, whose sum is minimised, and other metrics to log.

        To save memory it may yield several such pairs. Values of the same name are then added up.
        """
        raise NotImplementedError(f"{type(self).__name__} defines no losses")

    def optimiser(self) -> torch.optim.Optimizer:
        """Adam, at `actor_learning_rate` for the actor and at `critic_learning_rate` for any other weights."""
        settings: Any = self.settings
        of_actor = self.actor_parameters()
        # Frozen weights are included, since training may unfreeze them.
        elsewhere = {*of_actor, *(weight for target, _ in self._target_pairs for weight in target.parameters())}
        others = [weight for weight in self.parameters() if weight not in elsewhere]
        groups: list[dict[str, Any]] = [{"params": of_actor, "lr": settings.actor_learning_rate}] if of_actor else []
        if others:
            has_own_rate = "critic_learning_rate" in type(settings).model_fields
            rate = settings.critic_learning_rate if has_own_rate else settings.actor_learning_rate
            groups.append({"params": others, "lr": rate})
        if "cosine_schedule" in type(settings).model_fields and settings.cosine_schedule:
            groups[0]["schedule"] = self.cosine
        return torch.optim.Adam(groups, fused=True)

    def actor_parameters(self) -> list[nn.Parameter]:
        """The weights that are trained at the actor's learning rate.

        An actor may hold critics to choose with. Those stay out: `Critics`, targets, and any of the algorithm's
        networks with `critic` or `value` in its name.
        """
        judges: list[nn.Module] = [part for part in self.actor.modules() if isinstance(part, Critics | DiscreteCritics)]
        judges += [part for name, part in self.named_children() if "critic" in name or "value" in name]
        judges += [target for target, _ in self._target_pairs]
        excluded = {weight for part in judges for weight in part.parameters()}
        return [weight for weight in self.actor.parameters() if weight not in excluded]

    def cosine(self, updates: Tensor) -> Tensor:
        """A factor on a learning rate that falls from 1 to 0 over the run."""
        return (updates * (math.pi / 2 / self.settings.steps)).cos().square()

    def every(self, period: int) -> bool:
        """Whether the current update's number, counted from 1, is a multiple of `period`."""
        self._periods.add(period)
        return self._update_number % period == 0

    def after_update(self) -> None:
        """Runs after each step of the optimiser, without gradients."""

    def predicted_value(self, observation: Tensor, action: Tensor) -> Tensor | None:
        """The discounted return that it expects, in scaled rewards. [B], or None if it has no critic."""
        return None

    def validation_errors(self, batch: Batch, random: Random) -> Metrics:
        """Errors of each row, to compare held-out episodes with those trained on."""
        if not self.actor.is_plain:
            return {}
        return {"action_error": action_errors(self.actor.act(batch["observation"]), batch["action"])}

    def predictions_for_report(self, episode: Batch, random: Random) -> dict[str, tuple[Tensor, Tensor]]:
        """For the report: by name, what a model predicts and what really happened, as [T] or [T, height, width, C].

        `episode` is an episode's first transitions, in order, with `return_to_go`.
        """
        return {}

    def _after_step(self) -> None:
        """The built-in work after a step. Unlike `after_update`, it runs on a population's stacked weights at once."""


def form_for(algorithm: type[Algorithm], discrete: bool) -> type[Algorithm]:
    """Only a class's own `discrete_form` counts: a parent's would lack the subclass's changes."""
    return (discrete and vars(algorithm).get("discrete_form")) or algorithm


def overrides_relabelling(algorithm: type[Algorithm]) -> bool:
    return algorithm.relabel_episode is not Algorithm.relabel_episode


def annotated(algorithm: Algorithm, rows: Rows, random: Random) -> Rows:
    """The rows with the entries of `annotate_batch`, however it nests their names."""
    batch = as_tensordict(rows)
    algorithm.random = random
    entries = algorithm.annotate_batch(batch, random)
    if not hasattr(entries, "items"):
        raise OfflineRLError("`annotate_batch` must return a dict of the entries to add or replace.")
    return dict(batch.update(entries).flatten_keys(".").items())


def warmup(updates: int) -> Callable[[Tensor], Tensor]:
    """A factor on a learning rate that rises from 0 to 1 over this many updates."""
    return lambda done: (done / updates).clamp(max=1) if updates else torch.ones_like(done)


def require_one_kind_of_action(what: str, spaces: Spaces) -> None:
    if spaces.action_parts and not spaces.discrete:
        raise OfflineRLError(f"{what} cannot learn an action that mixes numbers and choices. Train iql, cql or bc.")


def action_errors(ours: Tensor, logged: Tensor) -> Tensor:
    """For each row, the mean squared distance in half-ranges; or 1 where a discrete choice differs."""
    return (ours - logged).square().mean(dim=-1) if ours.is_floating_point() else (ours != logged).float()


class TargetAlgorithm(Algorithm):
    """An algorithm that may have target networks."""

    def target_of(self, network: Trained) -> Trained:
        """A frozen copy that follows the network at `target_update_rate`."""
        target = copy.deepcopy(network).requires_grad_(False)
        self._target_pairs.append((target, network))
        return target

    @functools.cached_property
    def _targets_and_followed(self) -> list[list[Tensor]]:
        return [[weight for pair in self._target_pairs for weight in pair[side].parameters()] for side in (0, 1)]

    @functools.cached_property
    def _target_period(self) -> int:
        return self.settings.group(CriticSettings).target_update_every

    def _after_step(self) -> None:
        settings: Any = self.settings
        if not (self._target_pairs and self.every(self._target_period)):
            return
        targets, followed = self._targets_and_followed
        rate = settings.target_update_rate
        if isinstance(rate, Tensor):  # One for each member of a population.
            rate = [rate.view(-1, *[1] * (target.dim() - 1)) for target in targets]
        torch._foreach_lerp_(targets, followed, rate)


class CriticAlgorithm(TargetAlgorithm):
    """An algorithm whose `critics` fit a TD target. It gets target networks, n-step returns and the samplers."""

    settings: CriticSettings
    critics: Critics | DiscreteCritics

    @property
    def critic_architecture(self) -> Architecture:
        return self.architecture(self.settings.critic_layers, self.settings.critic_layer_norm)

    def critic_count(self, usual: int = 2) -> int:
        """The `critics` setting, or `usual` where that is `auto`."""
        return usual if self.settings.critics == "auto" else self.settings.critics

    def next_value(self, batch: Batch, noise: Any) -> Tensor:
        """The value of the next state, which the TD target bootstraps from. [B]."""
        raise NotImplementedError(f"{type(self).__name__} defines no next_value")

    @torch.no_grad()
    def td_target(self, batch: Batch, noise: Any) -> Tensor:
        return backup(batch, self.next_value(batch, noise))

    def td_loss(self, error: Tensor) -> Tensor:
        """The loss of each TD error."""
        return error.square()

    def td_priority(self, error: Tensor) -> Tensor:
        """A row's score for the samplers. It should be proportional to the slope of `td_loss`."""
        return error.abs()

    @property
    def fits_td_target(self) -> bool:
        """False if a sampler trains the TD term, on rows of its own choice. `losses` must then leave it out."""
        return self.settings.sampler == "uniform"

    def td_losses(self, batch: Batch, noise: Any) -> Losses:
        """The TD loss, summed over the critics, and their mean Q. Both are empty if a sampler trains that term."""
        if not self.fits_td_target:
            return {}, {}
        q = self.critics(batch["observation"], batch["action"])
        error = q - self.td_target(batch, noise)
        return {"td_loss": self.td_loss(error).sum(dim=0).mean()}, {"q": q.detach().mean()}

    def predicted_value(self, observation: Tensor, action: Tensor) -> Tensor:
        return self.critics(observation, action).amin(dim=0)

    def validation_errors(self, batch: Batch, random: Random) -> Metrics:
        target = self.td_target(batch, self._noise_for(batch, random))
        error = self.critics(batch["observation"], batch["action"]) - target
        return super().validation_errors(batch, random) | {"td_error": error.square().mean(dim=0)}


def backup(batch: Batch, next_value: Tensor) -> Tensor:
    """reward + discount * next_value, over one step or several, and with no value after a termination. [B]."""
    following = batch["next"]
    limits = following.get("value_limits", None)
    if limits is not None:
        next_value = next_value.maximum(limits[..., 0]).minimum(limits[..., 1])
    return following["reward"].squeeze(-1).addcmul(following["discount"].squeeze(-1), next_value)
