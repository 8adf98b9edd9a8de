"""Dreamer's losses and its optimiser. Within this file, sequences are [T, B, ...], and H counts imagined steps."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from offline_rl._core.batch import Batch, BatchSpec, Rows
from offline_rl._core.random import Random, Stream
from offline_rl.algorithms.base import Losses, Metrics, TargetAlgorithm, require_one_kind_of_action, warmup
from offline_rl.algorithms.dreamer.networks import Decoder, DreamerActor, features_of, mlp, symexp
from offline_rl.algorithms.dreamer.settings import DreamerSettings
from offline_rl.nets import Spaces
from offline_rl.nets.actors import State
from offline_rl.nets.distributions import TwoHot, at_least_float32

OUTERMOST_BIN = 20  # As a symlog.
REPRESENTATION_WEIGHT = 0.1
REPLAY_VALUE_WEIGHT = 0.3
RETURN_QUANTILES = (0.05, 0.95)
RETURN_RANGE_RATE = 0.01
SEEN_BEFORE_PREDICTING = 5
MOST_NUMBERS_SHOWN = 7


class Noise(NamedTuple):
    posterior: Tensor  # [T, B, 1, variables]
    prior: Tensor  # [H, starts, 1, variables]
    action: Tensor  # [H, starts, ...]
    which_prior: Tensor | None  # [H, starts]


def lambda_returns(reward: Tensor, discount: Tensor, value: Tensor, weight: Tensor | float) -> Tensor:
    """Each is [T, ...], and of the state that a step leads to. `weight` is how far a return follows the next one."""
    carried = discount * weight
    immediate = reward + (discount - carried) * value
    returns = [value[-1]]
    for step in reversed(range(len(reward))):
        returns.append(immediate[step].addcmul(carried[step], returns[-1]))
    return torch.stack(returns[:0:-1])


class Dreamer(TargetAlgorithm):
    settings: DreamerSettings
    actor: DreamerActor
    return_range: Tensor
    actions = ("continuous", "discrete")
    batchable = False

    def __init__(self, settings: DreamerSettings, spaces: Spaces) -> None:
        super().__init__(settings, spaces)
        self.needs = BatchSpec(sequence=settings.sequence_length)
        self.actor = DreamerActor(settings, spaces)
        features = self.actor.feature_size
        self.decoder = Decoder(settings, spaces, features)
        self.reward = mlp(settings, features, 1, settings.bins, gain=0)
        self.continuation = mlp(settings, features, 1, outputs=1)
        self.critic = mlp(settings, features, settings.hidden_layers, settings.bins, gain=0)
        self.slow_critic = self.target_of(self.critic)
        self.two_hot = TwoHot(symexp(torch.linspace(0, OUTERMOST_BIN, settings.bins // 2 + 1)[1:]))
        self.register_buffer("return_range", torch.zeros(2))

    @classmethod
    def check(cls, settings: DreamerSettings, spaces: Spaces) -> None:
        require_one_kind_of_action(settings.algorithm, spaces)

    def optimiser(self) -> "LaProp":
        trained = [weight for weight in self.parameters() if weight.requires_grad]
        return LaProp(trained, self.settings.learning_rate, warmup(self.settings.warmup_updates))

    def draw_noise(self, batch: Batch, random: Random) -> Noise:
        settings = self.settings
        size, length = batch.shape
        imagined = (settings.imagination_steps, size * settings.starts)
        return Noise(
            random.uniform(length, size, 1, settings.latent_variables),
            random.uniform(*imagined, 1, settings.latent_variables),
            self.actor.action_noise(random, *imagined),
            random.integers(settings.prior_count, *imagined) if settings.prior_count > 1 else None,
        )

    def losses(self, batch: Batch, noise: Noise) -> Losses:
        steps = {name: values.transpose(0, 1) for name, values in batch.items()}
        features, losses, metrics = self._model_losses(steps, noise.posterior)
        starts = features[-self.settings.starts :]
        returns, behaviour_losses, behaviour_metrics = self._behaviour_losses(starts.detach().flatten(0, 1), noise)
        last_steps = {name: values[-len(starts) :] for name, values in steps.items()}
        losses["replay_value_loss"] = self._replay_value_loss(starts, returns.view(starts.shape[:2]), last_steps)
        return losses | behaviour_losses, metrics | behaviour_metrics

    def _zero_state(self, count: int, like: Tensor) -> State:
        return {name: like.new_zeros(count, part.shape[1]) for name, part in self.actor.initial_state(0).items()}

    def _observe(self, steps: Rows, uniforms: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        actor = self.actor
        observation = steps["observation"]
        embedding = actor.encoder(observation.flatten(0, 1)).unflatten(0, observation.shape[:2])
        state = self._zero_state(observation.shape[1], observation)
        keep = (~steps["is_first"]).to(observation.dtype)
        return actor.dynamics.observe(state, embedding, actor.action_input(steps["action"]), keep, uniforms)

    def _model_losses(self, steps: Rows, uniforms: Tensor) -> tuple[Tensor, Metrics, Metrics]:
        """The features of each step, and the world model's losses and metrics."""
        settings = self.settings
        recurrent, latent, posterior = self._observe(steps, uniforms)
        features = features_of(recurrent, latent)
        posterior = posterior.flatten(0, 1)
        flat = features.flatten(0, 1)
        log_prior = self.actor.dynamics.predict(recurrent.flatten(0, 1)).log()
        log_posterior = posterior.log()
        # The same divergence twice, with its gradient into one side each.
        prior_divergence = (posterior.detach() * (log_posterior.detach() - log_prior)).sum(dim=(-2, -1))
        posterior_divergence = (posterior * (log_posterior - log_prior.detach())).sum(dim=(-2, -1))
        going_on = (~steps["terminated"]).flatten(0, 1).to(flat.dtype) * settings.discount
        reconstruction = self.decoder.loss(flat, steps["observation"].flatten(0, 1))
        losses = {
            "reconstruction_loss": settings.reconstruction_weight * reconstruction,
            "reward_loss": self.two_hot.loss(self.reward(flat), steps["reward"].flatten()).mean(),
            "continuation_loss": binary_cross_entropy_with_logits(at_least_float32(self.continuation(flat)), going_on),
            "dynamics_loss": prior_divergence.clamp(min=settings.free_nats).mean(),
            "representation_loss": REPRESENTATION_WEIGHT * posterior_divergence.clamp(min=settings.free_nats).mean(),
        }
        return features, losses, {"divergence": prior_divergence.detach().mean()}

    @torch.no_grad()
    def _imagine(self, starts: Tensor, noise: Noise) -> tuple[Tensor, Tensor, Tensor | None]:
        """The features [H + 1, N, F], the actions between them, and the priors' disagreement on each step."""
        actor = self.actor
        features = [starts]
        actions = []
        disagreements = []
        for step in range(self.settings.imagination_steps):
            actions.append(actor.draw_action(actor.policy(features[-1]), noise.action[step]))
            prior = None if noise.which_prior is None else noise.which_prior[step]
            action = actor.action_input(actions[-1])
            following, disagreement = actor.dynamics.imagine(features[-1], action, noise.prior[step], prior)
            features.append(following)
            if disagreement is not None:
                disagreements.append(disagreement)
        return torch.stack(features), torch.stack(actions), torch.stack(disagreements) if disagreements else None

    def _behaviour_losses(self, starts: Tensor, noise: Noise) -> tuple[Tensor, Metrics, Metrics]:
        """The starts' imagined returns, and the losses and metrics of the actor and the critic."""
        settings = self.settings
        count = len(starts)
        features, actions, disagreement = self._imagine(starts, noise)
        states = features.flatten(0, 1)
        acted_in = states[:-count]
        logits = self.critic(acted_in)
        with torch.no_grad():
            value = torch.cat([self.two_hot.mean(logits), self.two_hot.mean(self.critic(features[-1]))]).view(-1, count)
            reward = self.two_hot.mean(self.reward(states[count:])).view(-1, count)
            if disagreement is not None:
                reward = reward - settings.disagreement_weight * disagreement
            discount = at_least_float32(self.continuation(states)).sigmoid().view(-1, count)
            returns = lambda_returns(reward, discount[1:], value[1:], settings.return_lambda).flatten()
            weight = discount[:-1].cumprod(dim=0).flatten()
            slow_value = self.two_hot.mean(self.slow_critic(acted_in))
            advantage = (returns - value[:-1].flatten()) / self._return_scale(returns)
        log_prob, entropy = self.actor.log_prob_and_entropy(acted_in, actions.flatten(0, 1))
        losses = {
            "actor_loss": -(weight * (log_prob * advantage + settings.entropy_weight * entropy)).mean(),
            "value_loss": (weight * self.two_hot.loss(logits, returns, slow_value)).mean(),
        }
        metrics = {"entropy": entropy.detach().mean(), "value": value[0].mean(), "imagined_reward": reward.mean()}
        if disagreement is not None:
            metrics["disagreement"] = disagreement.mean()
        return returns[:count], losses, metrics

    def _return_scale(self, returns: Tensor) -> Tensor:
        """The running range between two quantiles. Torch's own `quantile` would wait for a GPU."""
        ordered = returns.sort().values
        places = [share * (len(returns) - 1) for share in RETURN_QUANTILES]
        quantiles = [ordered[int(place)].lerp(ordered[int(place) + 1], place % 1) for place in places]
        low, high = self.return_range.lerp_(torch.stack(quantiles), RETURN_RANGE_RATE)
        return (high - low).clamp(min=1)

    def _replay_value_loss(self, features: Tensor, imagined_returns: Tensor, steps: Rows) -> Tensor:
        """The critic's loss on the replayed rewards. Its gradient reaches the world model."""
        reward = steps["reward"].squeeze(-1)
        states = features[:-1].flatten(0, 1)
        going_on = (~steps["is_last"].squeeze(-1)).to(reward.dtype)
        with torch.no_grad():
            discount = (~steps["terminated"][1:, :, 0]).to(reward.dtype) * self.settings.discount
            weight = going_on[1:] * self.settings.return_lambda
            returns = lambda_returns(reward[1:], discount, imagined_returns[1:], weight).flatten()
            slow_value = self.two_hot.mean(self.slow_critic(states))
        loss = self.two_hot.loss(self.critic(states), returns, slow_value)
        return REPLAY_VALUE_WEIGHT * (going_on[:-1].flatten() * loss).mean()

    def predicted_value(self, observation: Tensor, action: Tensor) -> Tensor:
        """The value of an episode that begins with this observation, whatever the action."""
        state = self._zero_state(len(observation), observation)
        state = self.actor.observe(observation, state, Stream(0, observation.device).at(0))
        return self.two_hot.mean(self.critic(features_of(**state)))

    def validation_errors(self, batch: Batch, random: Random) -> Metrics:
        steps = {name: values.transpose(0, 1) for name, values in batch.items()}
        uniforms = random.uniform(*steps["reward"].shape, self.settings.latent_variables)
        _, losses, _ = self._model_losses(steps, uniforms)
        return {"model_error": torch.stack(list(losses.values())).sum().expand(len(batch))}

    def predictions_for_report(self, episode: Batch, random: Random) -> dict[str, tuple[Tensor, Tensor]]:
        """The model sees the first few observations, and from then on only the actions."""
        actor = self.actor
        real = episode["next", "observation"]
        state = actor.observe(episode["observation"][:1], self._zero_state(1, real), random)
        features: list[Tensor] = []
        for step, action in enumerate(episode["action"].split(1)):
            if step < SEEN_BEFORE_PREDICTING:
                state = actor.observe(real[step, None], actor.remember_action(state, action), random)
                features.append(features_of(**state))
            else:
                uniforms = random.uniform(1, 1, self.settings.latent_variables)
                features.append(actor.dynamics.imagine(features[-1], actor.action_input(action), uniforms, None)[0])
        states = torch.cat(features)
        vector, *images = self.decoder(states)
        real_vector, *real_images = self.spaces.parts(real)
        series = {"reward": (self.two_hot.mean(self.reward(states)), episode["next", "reward"][:, 0])}
        for index in range(min(self.spaces.vector_size, MOST_NUMBERS_SHOWN)):
            series[f"observation {index}"] = (symexp(vector[:, index]), real_vector[:, index])
        for name, image, real_image in zip(self.spaces.image_names, images, real_images, strict=True):
            series[name] = (image, real_image)
        return series


class LaProp(torch.optim.Optimizer):
    """Clips each tensor's gradient, divides by its running RMS, and then applies momentum.

    TorchRL's keeps its count of steps where a checkpoint or a CUDA graph cannot follow it. Here all gradients are
    joined into one vector, whose state is kept with the first weight.
    """

    CLIPPING = 0.3
    LEAST_NORM = 1e-3
    MOMENTUM = 0.9
    RMS_DECAY = 0.999
    EPSILON = 1e-20

    def __init__(self, weights: Iterable[Tensor], rate: float, schedule: Callable[[Tensor], Tensor]) -> None:
        super().__init__(weights, {"lr": rate, "schedule": schedule})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        weights = group["params"]
        gradients = [weight.grad for weight in weights]
        limits = torch.stack(torch._foreach_norm(weights)).clamp(min=self.LEAST_NORM) * self.CLIPPING
        norms = torch.stack(torch._foreach_norm(gradients))
        torch._foreach_mul_(gradients, (limits / norms.maximum(limits)).unbind())
        gradient = torch.cat([part.reshape(-1) for part in gradients])

        state = self.state[weights[0]]
        if not state:
            state |= {name: torch.zeros_like(gradient) for name in ("square", "momentum")}
            state["count"] = torch.zeros((), dtype=torch.float64, device=gradient.device)
        count = state["count"].add_(1)
        square = state["square"].mul_(self.RMS_DECAY).addcmul_(gradient, gradient, value=1 - self.RMS_DECAY)
        rms = (square / (1 - self.RMS_DECAY**count)).sqrt_().add_(self.EPSILON)
        momentum = state["momentum"].lerp_(gradient.div_(rms), 1 - self.MOMENTUM)
        change = torch.mul(momentum, group["lr"] / (1 - self.MOMENTUM**count), out=gradient)
        parts = change.split([weight.numel() for weight in weights])
        torch._foreach_sub_(weights, [part.view(weight.shape) for part, weight in zip(parts, weights, strict=True)])
