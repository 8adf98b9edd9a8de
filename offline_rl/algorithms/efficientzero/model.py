"""EfficientZero's model: a state that actions advance, and heads for the policy, the value and the rewards."""

import torch
from torch import Tensor, nn

from offline_rl.algorithms.efficientzero.bodies import GridBody, VectorBody, dense
from offline_rl.algorithms.efficientzero.settings import EfficientZeroSettings
from offline_rl.algorithms.two_hot import TwoHot, widened
from offline_rl.nets import Actor, Spaces
from offline_rl.nets.gaussians import squashed_log_density

SLOPE = 0.001
MEAN_LIMIT, LEAST_STD, MOST_STD = 3, 0.1, 2


def squashed(values: Tensor) -> Tensor:
    return ((values.abs() + 1).sqrt() - 1).copysign(values) + SLOPE * values


def unsquashed(values: Tensor) -> Tensor:
    """The root of a quadratic, in the form that does not cancel in float32."""
    size = values.abs()
    excess = 2 * size / (1 + 2 * SLOPE + ((1 + 2 * SLOPE) ** 2 + 4 * SLOPE * size).sqrt())
    return (excess * (excess + 2)).copysign(values)


class Model(Actor):
    """As an actor, it is the policy network with no search."""

    def __init__(self, settings: EfficientZeroSettings, spaces: Spaces) -> None:
        super().__init__()
        self.spaces, self.prefix_size = spaces, settings.prefix_size
        self.prefix_steps = settings.prefix_steps if settings.prefix_size else 1
        self.body: GridBody | VectorBody = (GridBody if settings.latent_channels else VectorBody)(settings, spaces)
        self.policy_size = spaces.action_size * (1 if spaces.discrete else 2)

        def head(inputs: int, outputs: int) -> nn.Sequential:
            layers = dense(inputs, settings.hidden_width, outputs, settings)
            for weight in layers[-1].parameters():
                nn.init.zeros_(weight)
            return layers

        size = self.body.summary_size
        self.head = nn.Sequential(*self.body.summary(), *head(size, self.policy_size + settings.bins))
        self.reward_summary = nn.Sequential(*self.body.summary())
        self.lstm = nn.LSTMCell(size, settings.prefix_size) if settings.prefix_size else None
        self.reward_head = head(settings.prefix_size or size, settings.bins)
        limit = float(squashed(torch.tensor(settings.value_limit)))
        self.two_hot = TwoHot(torch.linspace(0, limit, settings.bins // 2 + 1)[1:])

    def advance(self, state: Tensor, action: Tensor) -> Tensor:
        if self.spaces.discrete:
            action = action[:, None] == torch.arange(self.spaces.action_size, device=action.device)
        return self.body.advance(state, action.to(state.dtype))

    def predict(self, state: Tensor) -> tuple[Tensor, Tensor]:
        """The policy's parameters, and the value's logits."""
        outputs = widened(self.head(state))
        return outputs[:, : self.policy_size], outputs[:, self.policy_size :]

    def prefix(self, state: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        """The logits of the rewards' sum since `memory` [B, 2 * prefix_size] was zero, and the next memory."""
        summary = self.reward_summary(state)
        if self.lstm:
            summary, cell = self.lstm(summary, memory.chunk(2, dim=-1))
            memory = torch.cat([summary, cell], dim=-1)
        return self.reward_head(summary), memory

    def number(self, logits: Tensor) -> Tensor:
        return unsquashed(self.two_hot.mean(logits))

    def gaussian(self, policy: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and standard deviation before the tanh."""
        mean, spread = policy.chunk(2, dim=-1)
        return (mean / MEAN_LIMIT).tanh() * MEAN_LIMIT, spread.sigmoid() * (MOST_STD - LEAST_STD) + LEAST_STD

    def log_prob_and_entropy(self, policy: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        """Of K actions [..., K, A], or [..., K] if discrete. A Gaussian's entropy is that before the tanh."""
        if self.spaces.discrete:
            logs = policy.log_softmax(dim=-1)
            return logs.gather(-1, actions), -(logs.exp() * logs).sum(dim=-1)
        mean, std = self.gaussian(policy)
        entropy = torch.distributions.Normal(mean, std, validate_args=False).entropy().sum(dim=-1)
        return squashed_log_density(mean[..., None, :], std.log()[..., None, :], actions), entropy

    def act(self, observation: Tensor) -> Tensor:
        policy, _ = self.predict(self.body.encode(observation))
        if self.spaces.discrete:
            return self.spaces.legal_only(observation, policy).argmax(dim=-1)
        return self.gaussian(policy)[0].tanh()
