"""A model of the behaviour policy, which made the log. It says which actions the log supports, and can act."""

import math

import torch
from torch import Tensor

from offline_rl._core.random import Random, Stream
from offline_rl._ope.dataset import ROWS_AT_ONCE, CosineAdam, EvaluationDataset, evenly, has_memory, steps_for
from offline_rl._policy.policy import PolicyModule
from offline_rl.algorithms.base import action_errors
from offline_rl.nets import Architecture, Network
from offline_rl.nets.actors import chosen
from offline_rl.nets.distributions import gaussian_log_density

ARCHITECTURE = Architecture(width=64, layers=2, activation="silu")
FEWEST_STEPS = 600
MOST_STEPS = 3000
MOST_ROWS = 10_000
LEAST_STD = 0.003  # In half-ranges, as is the next.
LEAST_SUPPORT = 0.05  # Without it, any step away from a deterministic log would count as unsupported.
FAR = 3  # Standard deviations, as a root mean square over the action's dimensions.
RARE = 0.05  # Of a uniform choice's probability.
STYLES = 8


class BehaviourModel:
    """A Gaussian, or a probability for each choice.

    A log may mix several policies, and a model that switches among them at every step is like none of them. So with
    `by_episode` the model is also told how its episode's return ranks.
    """

    def __init__(self, data: EvaluationDataset, seed: int, by_episode: bool = False) -> None:
        self.data = data
        self.spaces = data.spaces
        torch.default_generator.manual_seed(seed)
        size = self.spaces.action_size * (1 if self.spaces.discrete else 2)
        styles = STYLES if by_episode else 0
        self.network = Network(self.spaces, ARCHITECTURE, size, extra_inputs=styles, last_gain=0.01).to(data.device)
        self.styles = _styles(data)[:, :styles].to(data.device)

        steps = steps_for(len(data.step_row), FEWEST_STEPS, MOST_STEPS if by_episode else MOST_STEPS // 2)
        optimiser = CosineAdam(self.network, rate=4e-3, steps=steps)
        batches = data.random_batches(data.step_row, size=256, generator=torch.default_generator)
        for step, (positions, batch) in zip(range(steps), batches, strict=False):
            outputs = self._outputs(batch["observation"], self.styles[data.step_episode[positions]])
            optimiser.descend(-self._log_density(outputs, batch["action"]).mean(), step)

    def _outputs(self, observation: Tensor, *style: Tensor) -> Tensor:
        outputs = self.network.outputs(observation, *style)[0]
        return self.spaces.legal_only(observation, outputs).log_softmax(-1) if self.spaces.discrete else outputs

    def _log_density(self, outputs: Tensor, action: Tensor) -> Tensor:
        if self.spaces.discrete:
            return chosen(outputs, action)
        mean, std = _gaussian(outputs)
        return gaussian_log_density(mean, std.log(), action)

    def sample(self, observation: Tensor, episodes: Tensor, random: Random) -> Tensor:
        outputs = self._outputs(observation, self.styles[episodes])
        if self.spaces.discrete:
            return random.categorical(outputs.exp())
        mean, std = _gaussian(outputs)
        return self.spaces.snap(observation, (mean + std * random.normal(*mean.shape)).clamp(-1, 1))

    @torch.no_grad()
    def propensities(self) -> Tensor:
        """The probability of each step's discrete action."""
        batches = map(self.data.batch, self.data.step_row.split(ROWS_AT_ONCE))
        logs = [chosen(self._outputs(batch["observation"]), batch["action"]) for batch in batches]
        return torch.cat(logs).double().exp().cpu()

    def _is_unsupported(self, observation: Tensor, action: Tensor) -> Tensor:
        outputs = self._outputs(observation)
        if self.spaces.discrete:
            return chosen(outputs, action) < math.log(RARE / self.spaces.action_size)
        mean, std = _gaussian(outputs)
        return ((action - mean) / std.clamp(min=LEAST_SUPPORT)).square().mean(dim=-1) > FAR**2

    @torch.no_grad()
    def compare(self, policy: PolicyModule) -> tuple[float, float]:
        """The distance from a policy's actions to the logged ones, and the share of them that have no support."""
        rows, actions = _actions_along_the_log(self.data, policy)
        errors = []
        unsupported = []
        for part, action in zip(rows.split(ROWS_AT_ONCE), actions.split(ROWS_AT_ONCE), strict=True):
            batch = self.data.batch(part)
            errors.append(action_errors(action, batch["action"]))
            unsupported.append(self._is_unsupported(batch["observation"], action))
        error = float(torch.cat(errors).mean())
        return error if self.spaces.discrete else error**0.5, float(torch.cat(unsupported).float().mean())


def _gaussian(outputs: Tensor) -> tuple[Tensor, Tensor]:
    mean, spread = outputs.chunk(2, dim=-1)
    return mean, LEAST_STD + spread.sigmoid()


def _styles(data: EvaluationDataset) -> Tensor:
    """For each episode, the share of the steps that lie in worse ones, spread over STYLES soft bins."""
    order = data.returns().argsort(stable=True)
    rank = torch.empty(len(order))
    rank[order] = (data.lengths[order].cumsum(0) - data.lengths[order] / 2) / data.lengths.sum()
    return (1 - (rank[:, None] * (STYLES - 1) - torch.arange(STYLES)).abs()).clamp(min=0)


def _actions_along_the_log(data: EvaluationDataset, policy: PolicyModule) -> tuple[Tensor, Tensor]:
    """Some rows, and the action that the policy takes at each. One with memory is first shown the episode so far."""
    if not has_memory(policy):
        rows = data.rows[evenly(len(data.rows), MOST_ROWS)]
        return rows, data.actions_of(policy, rows)
    episodes = evenly(len(data.starts), max(MOST_ROWS // data.horizon, 1))
    lengths = data.lengths[episodes]
    noise = Stream(0, data.device)
    state = policy.initial_state(len(episodes))
    reward = torch.zeros(len(episodes))
    visited = []
    actions = []
    for time in range(int(lengths.max())):
        rows = data.starts[episodes] + (lengths - 1).clamp(max=time)
        observation = [array.to(data.device) for array in data.columns.observation(rows, 1)]
        action, state = policy.step(observation, reward.to(data.device), state, noise.at(time))
        reward = data.columns.reward[rows]
        visited.append(rows[time < lengths])
        actions.append(policy.action_scaler.to_unit(action)[time < lengths])
    return torch.cat(visited), torch.cat(actions)
