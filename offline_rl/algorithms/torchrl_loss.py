"""An adapter that trains any TorchRL loss on our loop."""

import warnings
from typing import Any

from torch import Tensor, nn

from offline_rl._core.batch import Batch, BatchSpec, as_tensordict
from offline_rl._core.random import Random
from offline_rl._settings.schema import Settings
from offline_rl.algorithms.base import Algorithm, Losses
from offline_rl.nets import Actor, Spaces


class TorchRLActor(Actor):
    """A TorchRL module that reads `observation` and writes `action`."""

    def __init__(self, module: nn.Module, spaces: Spaces) -> None:
        super().__init__()
        self.module = module
        self.spaces = spaces

    def act(self, observation: Tensor) -> Tensor:
        return self._action(observation, explore=False)

    def sample(self, observation: Tensor, random: Random) -> Tensor:
        return self._action(observation, explore=True)

    def _action(self, observation: Tensor, explore: bool) -> Tensor:
        from torchrl.envs.utils import ExplorationType, set_exploration_type

        with set_exploration_type(ExplorationType.RANDOM if explore else ExplorationType.DETERMINISTIC):
            action = self.module(as_tensordict({"observation": observation}))["action"]
        # One-hot codes and logits both have an axis of choices.
        return action.float().argmax(dim=-1) if self.spaces.discrete and action.dim() > 1 else action


class TorchRLAlgorithm(Algorithm):
    """Define `build`. Outputs whose names start with `loss` are minimised, and other single numbers are logged."""

    needs = BatchSpec(fields=("next", "done"))
    batchable = False  # A TorchRL loss swaps its weights in and out by itself.
    ignored_losses: tuple[str, ...] = ()
    """Outputs to log but not to minimise, such as `loss_actor_bc` of TorchRL's CQL."""

    def __init__(self, settings: Settings, spaces: Spaces) -> None:
        super().__init__(settings, spaces)
        loss, actor = self.build()
        self.actor = TorchRLActor(actor, spaces)
        self.loss = loss
        if getattr(loss, "default_value_estimator", None) is not None:
            loss.make_value_estimator(gamma=settings.discount)
        self._targets = self._target_updater()

    def _target_updater(self) -> Any:
        from torchrl.objectives import SoftUpdate

        parts = dict(self.loss.named_children())
        has_targets = any(name.startswith("target_") and name.endswith("_params") for name in parts)
        if not has_targets or self.updates.is_meta:  # SoftUpdate compares storage, and the meta device has none.
            return None
        return SoftUpdate(self.loss, tau=getattr(self.settings, "target_update_rate", 0.005))

    def _apply(self, *arguments: Any, **options: Any) -> "TorchRLAlgorithm":
        """The updater refers to the weights as they were before a move to another device."""
        super()._apply(*arguments, **options)
        self._targets = self._target_updater()
        return self

    def build(self) -> tuple[Any, nn.Module]:
        """The loss module, and the actor that was passed to it. Sizes are in `self.spaces`."""
        raise NotImplementedError(f"{type(self).__name__} defines no build")

    def losses(self, batch: Batch, noise: Random) -> Losses:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            outputs = {name: value for name, value in self.loss(batch).items() if isinstance(value, Tensor)}
        minimised = {name for name in outputs if name.startswith("loss") and name not in self.ignored_losses}
        metrics = {name: value.detach().float().mean() for name, value in outputs.items() if name not in minimised}
        return {name: outputs[name].mean() for name in sorted(minimised)}, metrics

    def after_update(self) -> None:
        if self._targets and self.every(getattr(self.settings, "target_update_every", 1)):
            self._targets.step()
