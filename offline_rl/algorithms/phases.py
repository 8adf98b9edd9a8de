"""A stage of training that comes before an algorithm's own updates, such as fitting a model."""

from typing import Annotated

import torch

from offline_rl._core.values import AnyCase, Positive
from offline_rl._settings.schema import Auto, OfflineSettings
from offline_rl.algorithms.base import Algorithm
from offline_rl.nets import Actor, Spaces


class PhaseSettings(OfflineSettings):
    learning_rate: Positive = 1e-3
    """Adam's step size."""
    cosine_schedule: bool = False
    """Lower it to 0 along a cosine, over `steps`."""
    reward_zero: float = 0
    reward_scale: Annotated[Positive | Auto, AnyCase] = 1
    reward_shift: float = 0
    """These three are the run's, so that a phase sees rewards in the units that its critics do."""


class Phase(Algorithm):
    """An algorithm that needs no actor. Another one takes it up with `add_phase`."""

    settings: PhaseSettings

    def __init__(self, settings: PhaseSettings, spaces: Spaces) -> None:
        super().__init__(settings, spaces)
        self.actor = Actor()

    def optimiser(self) -> torch.optim.Optimizer:
        schedule = {"schedule": self.cosine} if self.settings.cosine_schedule else {}
        group = {"params": list(self.parameters()), "lr": self.settings.learning_rate} | schedule
        return torch.optim.Adam([group], fused=True)
