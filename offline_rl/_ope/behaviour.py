"""Models of the logging policy: to say which actions the log supports, and to stand in for that policy."""

import math

import torch
from torch import Tensor

from offline_rl._core.random import Random, Stream
from offline_rl._ope.fitting import descent, steps_for
from offline_rl._ope.log import ROWS_AT_ONCE, Log, has_memory
from offline_rl._policy.policy import PolicyModule
from offline_rl._train.monitor import evenly
from offline_rl.algorithms.base import action_errors
from offline_rl.nets import Architecture, Network
from offline_rl.nets.actors import chosen
from offline_rl.nets.gaussians import gaussian_log_density

FEWEST_STEPS, MOST_STEPS, BATCH_SIZE, WIDTH, LAYERS, LEARNING_RATE = 600, 3000, 256, 64, 2, 4e-3
MOST_ROWS = 10_000
LEAST_STD = 0.003  # In half-ranges, as is the next.
LEAST_SUPPORT = 0.05  # Without it, any step away from a deterministic log would count.
FAR = 3  # Standard deviations, as a root mean square over the action's dimensions.
RARE = 0.05  # Of a uniform choice's probability.
STYLES = 8


class Behaviour:
    """A Gaussian, or a probability for each choice."""

    def __init__(self, log: Log, seed: int, by_episode: bool = False) -> None:
        """A log may mix several policies, and one that switches at every step is like none of them. So `by_episode`
        also tells the model where its episode's return ranks."""
        self.log, outputs = log, log.spaces.action_size * (1 if log.spaces.discrete else 2)
        torch.default_generator.manual_seed(seed)
        self.network = Network(
            log.spaces, Architecture(WIDTH, LAYERS, "silu"), outputs, extra_inputs=STYLES * by_episode, last_gain=0.01
        ).to(log.device)
        self.styles = _styles(log)[:, : STYLES * by_episode].to(log.device)
        episode, _, rows = log.steps
        steps = steps_for(len(rows), FEWEST_STEPS, MOST_STEPS if by_episode else MOST_STEPS // 2)
        descend, batches = (
            descent(self.network, LEARNING_RATE, steps),
            log.random_batches(rows, BATCH_SIZE, torch.default_generator),
        )
        for step, (positions, batch) in zip(range(steps), batches, strict=False):
            outputs_of_batch = self._outputs(batch["observation"], episode[positions])
            descend(-self._log_density(outputs_of_batch, batch["action"]).mean(), step)

    def _outputs(self, observation: Tensor, episodes: Tensor | None = None) -> Tensor:
        found = self.network.outputs(observation, *([] if episodes is None else [self.styles[episodes]]))[0]
        return self.log.spaces.legal_only(observation, found).log_softmax(-1) if self.log.spaces.discrete else found

    def _log_density(self, outputs: Tensor, action: Tensor) -> Tensor:
        if self.log.spaces.discrete:
            return chosen(outputs, action)
        mean, std = _gaussian(outputs)
        return gaussian_log_density(mean, std.log(), action)

    def sample(self, observation: Tensor, episodes: Tensor, random: Random) -> Tensor:
        outputs = self._outputs(observation, episodes)
        if self.log.spaces.discrete:
            return random.categorical(outputs.exp())
        mean, std = _gaussian(outputs)
        return self.log.spaces.snap(observation, (mean + std * random.normal(*mean.shape)).clamp(-1, 1))

    @torch.no_grad()
    def propensities(self, rows: Tensor) -> Tensor:
        """Of the logged discrete actions."""
        batches = map(self.log.batch, rows.split(ROWS_AT_ONCE))
        return torch.cat([chosen(self._outputs(b["observation"]), b["action"]) for b in batches]).double().exp().cpu()

    def _unsupported(self, observation: Tensor, action: Tensor) -> Tensor:
        outputs = self._outputs(observation)
        if self.log.spaces.discrete:
            return chosen(outputs, action) < math.log(RARE / self.log.spaces.action_size)
        mean, std = _gaussian(outputs)
        return ((action - mean) / std.clamp(min=LEAST_SUPPORT)).square().mean(dim=-1) > FAR**2

    @torch.no_grad()
    def straying(self, rows: Tensor, actions: Tensor) -> tuple[float, float]:
        """The distance from these actions to the logged ones, and the share of them that have no support."""
        errors, unsupported = [], []
        for part, action in zip(rows.split(ROWS_AT_ONCE), actions.split(ROWS_AT_ONCE), strict=True):
            batch = self.log.batch(part)
            errors.append(action_errors(action, batch["action"]))
            unsupported.append(self._unsupported(batch["observation"], action))
        error = float(torch.cat(errors).mean())
        return error if self.log.spaces.discrete else error**0.5, float(torch.cat(unsupported).float().mean())


def _gaussian(outputs: Tensor) -> tuple[Tensor, Tensor]:
    mean, raw = outputs.chunk(2, dim=-1)
    return mean, LEAST_STD + raw.sigmoid()


def _styles(log: Log) -> Tensor:
    """For each episode, the share of the steps that lie in worse ones, spread over STYLES soft bins."""
    order = log.returns().argsort(stable=True)
    rank = torch.empty(len(order))
    rank[order] = (log.lengths[order].cumsum(0) - log.lengths[order] / 2) / log.lengths.sum()
    return (1 - (rank[:, None] * (STYLES - 1) - torch.arange(STYLES)).abs()).clamp(min=0)


@torch.no_grad()
def logged_choices(log: Log, policy: PolicyModule) -> tuple[Tensor, Tensor]:
    """Some rows, and the action that the policy takes at each. One with memory is first shown the episode so far."""
    if not has_memory(policy):
        rows = log.rows[evenly(len(log.rows), MOST_ROWS)]
        return rows, log.actions_of(policy, rows)
    episodes = evenly(len(log.starts), max(MOST_ROWS // log.horizon, 1))
    starts, lengths, noise = log.starts[episodes], log.lengths[episodes], Stream(0, log.device)
    state, reward, seen, taken = policy.initial_state(len(starts)), torch.zeros(len(starts)), [], []
    for time in range(int(lengths.max())):
        rows = starts + (lengths - 1).clamp(max=time)
        observation = [array.to(log.device) for array in log.columns.observation(rows, 1)]
        action, state = policy.step(observation, reward.to(log.device), state, noise.at(time))
        reward = log.columns.reward[rows]
        seen.append(rows[time < lengths])
        taken.append(policy.action_scaler.to_unit(action)[time < lengths])
    return torch.cat(seen), torch.cat(taken)
