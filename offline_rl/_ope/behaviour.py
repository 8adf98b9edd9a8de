"""A model of the behaviour policy, which made the log. It says which actions the log supports."""

import math

import torch
from torch import Tensor

from offline_rl._ope.dataset import EvaluationDataset
from offline_rl.nets import Architecture, Network
from offline_rl.nets.actors import chosen
from offline_rl.nets.distributions import gaussian_log_density

ARCHITECTURE = Architecture(width=64, layers=2, activation="silu")
BATCH = 256
RATE = 4e-3
MOST_STEPS = 1500
LEAST_STD = 0.003  # In half-ranges.
FAR = 3  # Standard deviations, as a root mean square over the action's dimensions.
RARE = 0.05  # Of a uniform choice's probability.


class BehaviourModel:
    """A Gaussian, or a probability for each choice. Observations and actions are in training units."""

    def __init__(self, data: EvaluationDataset, steps: int, seed: int) -> None:
        self.spaces = data.spaces
        torch.default_generator.manual_seed(seed)
        size = self.spaces.action_size * (1 if self.spaces.discrete else 2)
        self.network = Network(self.spaces, ARCHITECTURE, size, last_gain=0.01)
        steps = min(steps, MOST_STEPS)
        optimiser = torch.optim.Adam(self.network.parameters(), RATE, fused=True)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
        training_rows, _ = data.split
        for rows in training_rows[torch.randint(len(training_rows), (steps, BATCH))]:
            optimiser.zero_grad()
            loss = -self.log_density(data.flat_observations(rows), data.actions(rows)).mean()
            loss.backward()
            optimiser.step()
            schedule.step()
        self.network.requires_grad_(False)

    def _logits(self, observation: Tensor) -> Tensor:
        return self.spaces.legal_only(observation, self.network.outputs(observation)[0]).log_softmax(dim=-1)

    def _gaussian(self, observation: Tensor) -> tuple[Tensor, Tensor]:
        mean, spread = self.network.outputs(observation)[0].chunk(2, dim=-1)
        return mean, LEAST_STD + spread.sigmoid()

    def log_density(self, observation: Tensor, action: Tensor) -> Tensor:
        if self.spaces.discrete:
            return chosen(self._logits(observation), action)
        mean, std = self._gaussian(observation)
        return gaussian_log_density(mean, std.log(), action)

    def sample(self, observation: Tensor, generator: torch.Generator) -> Tensor:
        if self.spaces.discrete:
            return self._logits(observation).exp().multinomial(1, generator=generator)[:, 0]
        return torch.normal(*self._gaussian(observation), generator=generator).clamp(-1, 1)

    def compare(self, observation: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        """How much less likely each action is than the likeliest, from 0 to 1, and whether the log hardly tried it."""
        if self.spaces.discrete:
            logits = self._logits(observation)
            own = chosen(logits, action)
            return 1 - (own - logits.amax(dim=-1)).exp(), own < math.log(RARE / self.spaces.action_size)
        mean, std = self._gaussian(observation)
        squares = ((action - mean) / std).square().mean(dim=-1)
        return 1 - (-squares / 2).exp(), squares > FAR**2
