"""Dreamer's losses. Within this file, sequences are [T, B, ...]."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from offline_rl._core.batch import Batch, BatchSpec
from offline_rl._core.random import Random, Stream
from offline_rl.algorithms.base import Losses, Metrics, TargetAlgorithm, require_one_kind_of_action, warmup
from offline_rl.algorithms.dreamer.acting import DreamerActor
from offline_rl.algorithms.dreamer.dynamics import features_of
from offline_rl.algorithms.dreamer.layers import mlp, symexp
from offline_rl.algorithms.dreamer.observations import Decoder, parts_of
from offline_rl.algorithms.dreamer.optimiser import LaProp
from offline_rl.algorithms.dreamer.settings import DreamerSettings
from offline_rl.algorithms.two_hot import TwoHot, widened
from offline_rl.nets import Spaces

OUTERMOST_BIN = 20  # As a symlog.
REPRESENTATION_WEIGHT, REPLAY_VALUE_WEIGHT = 0.1, 0.3
RETURN_QUANTILES, RETURN_RANGE_RATE = (0.05, 0.95), 0.01
SEEN_BEFORE_PREDICTING, MOST_NUMBERS_SHOWN = 5, 7


class Noise(NamedTuple):
    posterior: Tensor  # [T, B, 1, variables]
    prior: Tensor  # [H, starts, 1, variables]
    action: Tensor  # [H, starts, ...]
    which_prior: Tensor | None  # [H, starts]


def lambda_returns(reward: Tensor, discount: Tensor, value: Tensor, weight: Tensor | float) -> Tensor:
    """Each is [T, ...], and of the state that a step leads to. `weight` is how far a return follows the next one."""
    carried = discount * weight
    fixed, returns = reward + (discount - carried) * value, [value[-1]]
    for own, share in zip(fixed.unbind()[::-1], carried.unbind()[::-1], strict=True):
        returns.append(own.addcmul(share, returns[-1]))
    return torch.stack(returns[:0:-1])


class Dreamer(TargetAlgorithm):
    settings: DreamerSettings
    actor: DreamerActor
    return_range: Tensor
    actions = ("continuous", "discrete")
    batchable = False

    def __init__(self, settings: DreamerSettings, spaces: Spaces) -> None:
        super().__init__(settings, spaces)
        self.needs, self.actor = BatchSpec(sequence=settings.sequence_length), DreamerActor(settings, spaces)
        features, width, name = self.actor.feature_size, settings.hidden_width, settings.activation
        self.decoder = Decoder(settings, spaces, features)
        self.reward = mlp(features, width, 1, name, settings.bins, gain=0)
        self.continuation = mlp(features, width, 1, name, 1)
        self.critic = mlp(features, width, settings.hidden_layers, name, settings.bins, gain=0)
        self.slow_critic = self.target_of(self.critic)
        self.two_hot = TwoHot(symexp(torch.linspace(0, OUTERMOST_BIN, settings.bins // 2 + 1)[1:]))
        self.register_buffer("return_range", torch.zeros(2))

    @classmethod
    def check(cls, settings: DreamerSettings, spaces: Spaces) -> None:
        require_one_kind_of_action(settings.algorithm, spaces)

    def optimiser(self) -> LaProp:
        trained = [weight for weight in self.parameters() if weight.requires_grad]
        return LaProp(trained, self.settings.learning_rate, warmup(self.settings.warmup_updates))

    def draw_noise(self, batch: Batch, random: Random) -> Noise:
        settings, (size, length) = self.settings, batch.shape
        imagined = settings.imagination_steps, size * settings.starts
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
        returns, of_behaviour, more_metrics = self._behaviour_losses(starts.detach().flatten(0, 1), noise)
        last = {name: values[-len(starts) :] for name, values in steps.items()}
        losses["replay_value_loss"] = self._replay_value_loss(starts, returns.view(starts.shape[:2]), last)
        return losses | of_behaviour, metrics | more_metrics

    def _observed(self, steps: dict[str, Tensor], uniforms: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        actor, observation = self.actor, steps["observation"]
        embedding = actor.encoder(observation.flatten(0, 1)).unflatten(0, observation.shape[:2])
        sizes = actor.dynamics.recurrent_size, actor.dynamics.latent_size
        recurrent, latent = (observation.new_zeros(observation.shape[1], size) for size in sizes)
        keep = (~steps["is_first"]).to(observation.dtype)
        return actor.dynamics.observe((recurrent, latent), embedding, actor.coded(steps["action"]), keep, uniforms)

    def _model_losses(self, steps: dict[str, Tensor], uniforms: Tensor) -> tuple[Tensor, Metrics, Metrics]:
        settings, (recurrent, latent, posterior) = self.settings, self._observed(steps, uniforms)
        features, posterior = features_of(recurrent, latent), posterior.flatten(0, 1)
        flat, log_prior = features.flatten(0, 1), self.actor.dynamics.predicted(recurrent.flatten(0, 1)).log()
        log_posterior = posterior.log()
        of_prior = (posterior.detach() * (log_posterior.detach() - log_prior)).sum(dim=(-2, -1))
        of_posterior = (posterior * (log_posterior - log_prior.detach())).sum(dim=(-2, -1))
        going_on = (~steps["terminated"]).flatten(0, 1).to(flat.dtype) * settings.discount
        losses = {
            "reconstruction_loss": settings.reconstruction_weight
            * self.decoder.loss(flat, steps["observation"].flatten(0, 1)),
            "reward_loss": self.two_hot.loss(self.reward(flat), steps["reward"].flatten()).mean(),
            "continuation_loss": binary_cross_entropy_with_logits(widened(self.continuation(flat)), going_on),
            "dynamics_loss": of_prior.clamp(min=settings.free_nats).mean(),
            "representation_loss": REPRESENTATION_WEIGHT * of_posterior.clamp(min=settings.free_nats).mean(),
        }
        return features, losses, {"divergence": of_prior.detach().mean()}

    @torch.no_grad()
    def _imagined(self, starts: Tensor, noise: Noise) -> tuple[Tensor, Tensor, Tensor | None]:
        """The features [H + 1, N, F], the actions between them, and the priors' disagreement on each step."""
        actor, features, actions, disagreements = self.actor, [starts], [], []
        for step in range(self.settings.imagination_steps):
            actions.append(action := actor.drawn(actor.policy(features[-1]), noise.action[step]))
            prior = None if noise.which_prior is None else noise.which_prior[step]
            following, disagreement = actor.dynamics.imagine(
                features[-1], actor.coded(action), noise.prior[step], prior
            )
            features.append(following)
            disagreements += [] if disagreement is None else [disagreement]
        return torch.stack(features), torch.stack(actions), torch.stack(disagreements) if disagreements else None

    def _behaviour_losses(self, starts: Tensor, noise: Noise) -> tuple[Tensor, Metrics, Metrics]:
        """The starts' imagined returns, and the losses of the actor and the critic."""
        settings, mean, count = self.settings, self.two_hot.mean, len(starts)
        features, actions, disagreement = self._imagined(starts, noise)
        every = features.flatten(0, 1)
        acted_in, logits = every[:-count], self.critic(every[:-count])
        with torch.no_grad():
            value = torch.cat([mean(logits), mean(self.critic(features[-1]))]).view(-1, count)
            reward = mean(self.reward(every[count:])).view(-1, count)
            if disagreement is not None:
                reward = reward - settings.disagreement_weight * disagreement
            discount = widened(self.continuation(every)).sigmoid().view(-1, count)
            returns = lambda_returns(reward, discount[1:], value[1:], settings.return_lambda).flatten()
            weight, slow = discount[:-1].cumprod(dim=0).flatten(), mean(self.slow_critic(acted_in))
            advantage = (returns - value[:-1].flatten()) / self._return_scale(returns)
        log_prob, entropy = self.actor.log_prob_and_entropy(acted_in, actions.flatten(0, 1))
        losses = {
            "actor_loss": -(weight * (log_prob * advantage + settings.entropy_weight * entropy)).mean(),
            "value_loss": (weight * self.two_hot.loss(logits, returns, slow)).mean(),
        }
        metrics = {"entropy": entropy.detach().mean(), "value": value[0].mean(), "imagined_reward": reward.mean()}
        return (
            returns[:count],
            losses,
            metrics | ({} if disagreement is None else {"disagreement": disagreement.mean()}),
        )

    def _return_scale(self, returns: Tensor) -> Tensor:
        ordered, quantiles = returns.sort().values, []
        for place in (share * (len(returns) - 1) for share in RETURN_QUANTILES):  # `quantile` waits for a GPU.
            quantiles.append(ordered[int(place)].lerp(ordered[int(place) + 1], place % 1))
        low, high = self.return_range.lerp_(torch.stack(quantiles), RETURN_RANGE_RATE)
        return (high - low).clamp(min=1)

    def _replay_value_loss(self, features: Tensor, imagined_returns: Tensor, steps: dict[str, Tensor]) -> Tensor:
        """The critic's loss on the replayed rewards. Its gradient reaches the world model."""
        reward, terminated, is_last = (steps[name].squeeze(-1) for name in ("reward", "terminated", "is_last"))
        states, going_on = features[:-1].flatten(0, 1), (~is_last).to(reward.dtype)
        with torch.no_grad():
            discount = (~terminated[1:]).to(reward.dtype) * self.settings.discount
            weight = going_on[1:] * self.settings.return_lambda
            returns = lambda_returns(reward[1:], discount, imagined_returns[1:], weight).flatten()
            slow = self.two_hot.mean(self.slow_critic(states))
        loss = self.two_hot.loss(self.critic(states), returns, slow)
        return REPLAY_VALUE_WEIGHT * (going_on[:-1].flatten() * loss).mean()

    def predicted_value(self, observation: Tensor, action: Tensor) -> Tensor:
        state = {name: one.to(observation) for name, one in self.actor.initial_state(len(observation)).items()}
        state = self.actor.filtered(observation, state, Stream(0, observation.device).at(0))
        return self.two_hot.mean(self.critic(features_of(**state)))

    def validation_errors(self, batch: Batch, random: Random) -> Metrics:
        steps = {name: values.transpose(0, 1) for name, values in batch.items()}
        uniforms = random.uniform(*steps["reward"].shape, self.settings.latent_variables)
        _, losses, _ = self._model_losses(steps, uniforms)
        return {"model_error": torch.stack(list(losses.values())).sum().expand(len(batch))}

    def predictions_for_report(self, episode: Batch, random: Random) -> dict[str, tuple[Tensor, Tensor]]:
        """The model sees the first few observations, and from then on only the actions."""
        actor, variables, real = self.actor, self.settings.latent_variables, episode["next", "observation"]
        state = {name: one.to(real) for name, one in actor.initial_state(1).items()}
        state, features = actor.filtered(episode["observation"][:1], state, random), list[Tensor]()
        for step, action in enumerate(episode["action"].split(1)):
            if step < SEEN_BEFORE_PREDICTING:
                state = actor.filtered(real[step, None], actor.remember_action(state, action), random)
                features.append(features_of(**state))
            else:
                uniforms = random.uniform(1, 1, variables)
                features.append(actor.dynamics.imagine(features[-1], actor.coded(action), uniforms, None)[0])
        (vector, *images), (real_vector, *real_images) = (
            self.decoder(states := torch.cat(features)),
            parts_of(real, self.spaces),
        )
        found = {"reward": (self.two_hot.mean(self.reward(states)), episode["next", "reward"][:, 0])}
        for index in range(min(self.spaces.vector_size, MOST_NUMBERS_SHOWN)):
            found[f"observation {index}"] = symexp(vector[:, index]), real_vector[:, index]
        return found | dict(zip(self.spaces.image_names, zip(images, real_images, strict=True), strict=True))
