"""Dreamer's world model and its policy. The model's state is a recurrent vector and a latent of categorical variables.

A latent's probabilities are [B, classes, variables], because a softmax over a short last dimension is slow on a CPU.
"""

import itertools
import math

import torch
from torch import Tensor, nn

from offline_rl._core.random import Random
from offline_rl.algorithms.dreamer.settings import BLOCKS, DreamerSettings
from offline_rl.nets import Actor, Spaces
from offline_rl.nets.actors import LAST_GAIN, State, chosen
from offline_rl.nets.distributions import at_least_float32, gaussian_log_density
from offline_rl.nets.mlp import ACTIVATIONS

NORM_EPSILON = 1e-4
TRUNCATED_GAIN = 1.1368  # A normal distribution that is cut at two standard deviations keeps 1 / 1.1368 of its spread.
CHANNEL_FACTORS = (2, 3, 4, 4)
SMALLEST_SIDE = 4
UNIFORM_SHARE = 0.01
PRIOR_LAYERS = 2
LEAST_STD = 0.1


def symlog(values: Tensor) -> Tensor:
    return values.sign() * values.abs().log1p()


def symexp(values: Tensor) -> Tensor:
    return values.sign() * values.abs().expm1()


def _weights(*shape: int, inputs: int, gain: float = 1) -> nn.Parameter:
    return nn.Parameter(nn.init.trunc_normal_(torch.empty(shape)) * (gain * TRUNCATED_GAIN / inputs**0.5))


class Linear(nn.Module):
    def __init__(self, inputs: int, outputs: int, gain: float = 1) -> None:
        super().__init__()
        self.weight = _weights(inputs, outputs, inputs=inputs, gain=gain)
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, inputs: Tensor) -> Tensor:
        return self.bias.addmm(inputs, self.weight)


class Activation(nn.Module):
    """RMS normalisation, and then the activation. On a CPU, torch's own `rms_norm` makes twice as many passes."""

    def __init__(self, size: int, name: str) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.ones(size))
        self.function = ACTIVATIONS[name]

    def forward(self, inputs: Tensor) -> Tensor:
        norm = torch.linalg.vector_norm(inputs, dim=-1, keepdim=True)
        scale = torch.full_like(norm, NORM_EPSILON).addcmul_(norm, norm, value=1 / inputs.shape[-1]).rsqrt_()
        return self.function((inputs * scale).mul_(self.gain))


def mlp(settings: DreamerSettings, inputs: int, layers: int, outputs: int = 0, gain: float = 1) -> nn.Sequential:
    """With no `outputs`, it ends at its last hidden layer. `gain` scales the first weights of the output layer."""
    width = settings.hidden_width
    network = nn.Sequential()
    for before, after in itertools.pairwise([inputs, *[width] * layers]):
        network.extend([Linear(before, after), Activation(after, settings.activation)])
    return network.append(Linear(width, outputs, gain)) if outputs else network


def _channel_factors(height: int, width: int) -> tuple[int, ...]:
    """There is a convolution for each time that the image can be halved."""
    return CHANNEL_FACTORS[: max((min(height, width) // SMALLEST_SIDE).bit_length() - 1, 1)]


class Encoder(nn.Module):
    """From an observation to an embedding of `size` numbers. Images go through TorchRL's networks."""

    def __init__(self, settings: DreamerSettings, spaces: Spaces) -> None:
        super().__init__()
        self.spaces = spaces
        self.size = 0
        self.images = nn.ModuleList()
        if spaces.vector_size:
            self.vector = mlp(settings, spaces.vector_size, settings.hidden_layers)
            self.size = settings.hidden_width
        for height, width, channels in spaces.images:
            from torchrl.modules import DreamerV3ImageEncoder

            network = DreamerV3ImageEncoder(channels, settings.image_channels, _channel_factors(height, width))
            self.images.append(network)
            self.size += network.output_features((channels, height, width))

    def forward(self, observation: Tensor) -> Tensor:
        vector, *images = self.spaces.parts(observation)
        parts = [self.vector(symlog(vector))] if self.spaces.vector_size else []
        parts += [network(image.permute(0, 3, 1, 2)) for network, image in zip(self.images, images, strict=True)]
        return torch.cat(parts, dim=-1)


class Decoder(nn.Module):
    def __init__(self, settings: DreamerSettings, spaces: Spaces, features: int) -> None:
        super().__init__()
        self.spaces = spaces
        self.images = nn.ModuleList()
        if spaces.vector_size:
            self.vector = mlp(settings, features, settings.hidden_layers, spaces.vector_size)
        for height, width, channels in spaces.images:
            from torchrl.modules import DreamerV3ImageDecoder

            factors = _channel_factors(height, width)
            multiple = 2 ** len(factors)  # What is too much is cropped.
            shape = channels, math.ceil(height / multiple) * multiple, math.ceil(width / multiple) * multiple
            depth = settings.image_channels
            blocks = BLOCKS if factors == CHANNEL_FACTORS and features % BLOCKS == 0 and depth % 2 == 0 else 1
            self.images.append(DreamerV3ImageDecoder(features, shape, depth=depth, mults=factors, num_blocks=blocks))

    def forward(self, features: Tensor) -> list[Tensor]:
        """An observation's parts, as `Spaces.parts` gives them, but with the symlog of the numbers."""
        parts = [self.vector(features) if self.spaces.vector_size else features[:, :0]]
        for network, (height, width, _) in zip(self.images, self.spaces.images, strict=True):
            parts.append(network(features).permute(0, 2, 3, 1)[:, :height, :width])
        return parts

    def loss(self, features: Tensor, observation: Tensor) -> Tensor:
        """The squared error, summed within a row."""
        vector, *images = self.spaces.parts(observation)
        pairs = zip(self(features), [symlog(vector), *images], strict=True)
        return torch.stack([(decoded - real).square().sum() for decoded, real in pairs]).sum() / len(features)


class Recurrence(nn.Module):
    """A GRU in blocks, each of which sees its own part of the recurrent vector and three shared summaries."""

    def __init__(self, settings: DreamerSettings, latent_size: int, action_size: int) -> None:
        super().__init__()
        size = settings.recurrent_size
        block = size // BLOCKS
        summaries = 3 * settings.hidden_width
        self.of_recurrent = mlp(settings, size, 1)
        self.of_latent = mlp(settings, latent_size, 1)
        self.of_action = mlp(settings, action_size, 1)
        # The summaries are the same for every block, so one product serves all.
        self.shared = _weights(summaries, size, inputs=size + summaries * BLOCKS)
        self.bias = nn.Parameter(torch.zeros(size))
        self.own = _weights(BLOCKS, block, block, inputs=size + summaries * BLOCKS)
        self.activation = Activation(size, settings.activation)
        self.gates = _weights(BLOCKS, block, 3 * block, inputs=size)
        self.gate_bias = nn.Parameter(torch.zeros(BLOCKS, 1, 3 * block))

    def forward(self, recurrent: Tensor, latent: Tensor, action_summary: Tensor) -> Tensor:
        summaries = torch.cat([self.of_recurrent(recurrent), self.of_latent(latent), action_summary], dim=-1)
        blocks = _in_blocks(recurrent)
        hidden = self.bias.addmm(summaries, self.shared).unflatten(-1, (BLOCKS, -1))
        hidden = self.activation(hidden.add_(blocks.bmm(self.own).transpose(0, 1)).flatten(1))
        reset, candidate, update = self.gate_bias.baddbmm(_in_blocks(hidden), self.gates).chunk(3, dim=-1)
        candidate = (reset.sigmoid() * candidate).tanh_()
        update = (update - 1).sigmoid_()
        return blocks.lerp(candidate.to(blocks.dtype), update.to(blocks.dtype)).transpose(0, 1).flatten(1)


def _in_blocks(values: Tensor) -> Tensor:
    return values.unflatten(-1, (BLOCKS, -1)).transpose(0, 1)


class Dynamics(nn.Module):
    """The prior predicts a latent from the recurrent vector. The posterior also sees the observation's embedding."""

    classes: Tensor

    def __init__(self, settings: DreamerSettings, embedding_size: int, action_size: int) -> None:
        super().__init__()
        self.recurrent_size = settings.recurrent_size
        self.variables = settings.latent_variables
        self.latent_size = settings.latent_variables * settings.latent_classes
        self.register_buffer("classes", torch.arange(settings.latent_classes)[:, None])
        self.recurrence = Recurrence(settings, self.latent_size, action_size)
        priors = [
            mlp(settings, self.recurrent_size, PRIOR_LAYERS, self.latent_size) for _ in range(settings.prior_count)
        ]
        self.priors = nn.ModuleList(priors)
        width = settings.hidden_width
        inputs = self.recurrent_size + embedding_size
        self.of_embedding = Linear(embedding_size, width, gain=(embedding_size / inputs) ** 0.5)
        self.of_recurrent = _weights(self.recurrent_size, width, inputs=inputs)
        self.posterior = nn.Sequential(Activation(width, settings.activation), Linear(width, self.latent_size))

    def probabilities(self, logits: Tensor) -> Tensor:
        classes = len(self.classes)
        probabilities = at_least_float32(logits).unflatten(-1, (classes, -1)).softmax(dim=-2)
        return (probabilities * (1 - UNIFORM_SHARE)).add_(UNIFORM_SHARE / classes)

    def predict(self, recurrent: Tensor) -> Tensor:
        """Each prior's probabilities, [priors, B, classes, variables]."""
        return self.probabilities(torch.stack([prior(recurrent) for prior in self.priors]))

    def sample(self, probabilities: Tensor, uniforms: Tensor) -> Tensor:
        """A flat one-hot latent, whose gradient is that of the probabilities. `uniforms` is [B, 1, variables]."""
        fixed = probabilities.detach()
        drawn = (fixed[:, :-1].cumsum(dim=1) < uniforms).sum(dim=1, keepdim=True)
        latent = (drawn == self.classes).to(fixed.dtype)
        if probabilities.requires_grad:
            latent = latent.sub_(fixed) + probabilities
        return latent.flatten(1)

    def observe(
        self, state: State, embedding: Tensor, action: Tensor, keep: Tensor, uniforms: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The recurrent vectors, latents and posteriors along sequences. All but `state` are [T, B, ...].

        `keep` is 0 where an episode begins, and 1 elsewhere.
        """
        recurrent = state["recurrent"]
        latent = state["latent"]
        evidence = self.of_embedding(embedding.flatten(0, 1)).unflatten(0, keep.shape[:2])
        summaries = self.recurrence.of_action((action * keep).flatten(0, 1)).unflatten(0, keep.shape[:2])
        inputs = zip(evidence.unbind(), summaries.unbind(), keep.unbind(), uniforms.unbind(), strict=True)
        steps = []
        for seen, summary, kept, draws in inputs:
            recurrent = self.recurrence(recurrent * kept, latent * kept, summary)
            posterior = self.probabilities(self.posterior(seen.addmm(recurrent, self.of_recurrent)))
            latent = self.sample(posterior, draws)
            steps.append((recurrent, latent, posterior))
        recurrents, latents, posteriors = map(torch.stack, zip(*steps, strict=True))
        return recurrents, latents, posteriors

    def imagine(
        self, features: Tensor, action: Tensor, uniforms: Tensor, prior: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """One step, with the prior that `prior` [B] names for each row. Also the priors' disagreement, if several."""
        latent, recurrent = features.split([self.latent_size, self.recurrent_size], dim=-1)
        recurrent = self.recurrence(recurrent, latent, self.recurrence.of_action(action))
        if prior is None:
            return features_of(recurrent, self.sample(self.probabilities(self.priors[0](recurrent)), uniforms)), None
        predictions = self.predict(recurrent)
        probabilities = predictions[prior, torch.arange(len(prior), device=prior.device)]
        distances = torch.linalg.vector_norm((predictions - predictions.mean(dim=0)).flatten(2), dim=-1)
        return features_of(recurrent, self.sample(probabilities, uniforms)), distances.mean(dim=0)


def features_of(recurrent: Tensor, latent: Tensor) -> Tensor:
    """What the heads see of a state."""
    return torch.cat([latent, recurrent], dim=-1)


class DreamerActor(Actor):
    """Follows the model's state through an episode, and acts on that."""

    def __init__(self, settings: DreamerSettings, spaces: Spaces) -> None:
        super().__init__()
        self.spaces = spaces
        self.samples_actions = settings.sample_actions
        self.encoder = Encoder(settings, spaces)
        self.dynamics = Dynamics(settings, self.encoder.size, spaces.action_size)
        self.feature_size = self.dynamics.latent_size + self.dynamics.recurrent_size
        outputs = spaces.action_size * (1 if spaces.discrete else 2)
        self.policy = mlp(settings, self.feature_size, settings.hidden_layers, outputs, LAST_GAIN)

    def action_input(self, action: Tensor) -> Tensor:
        """An action as the model takes it: one-hot, or within its bounds."""
        if self.spaces.discrete:
            return self.spaces.one_hot(action).to(self.dynamics.of_recurrent.dtype)
        return action.clamp(-1, 1)

    def action_noise(self, random: Random, *shape: int) -> Tensor:
        return random.uniform(*shape, 1) if self.spaces.discrete else random.normal(*shape, self.spaces.action_size)

    def draw_action(self, outputs: Tensor, noise: Tensor) -> Tensor:
        if self.spaces.discrete:
            return (at_least_float32(outputs).softmax(dim=-1)[..., :-1].cumsum(dim=-1) < noise).sum(dim=-1)
        mean, std = _gaussian(outputs)
        return mean.addcmul(std, noise)

    def log_prob_and_entropy(self, features: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        outputs = at_least_float32(self.policy(features))
        if self.spaces.discrete:
            logs = outputs.log_softmax(dim=-1)
            return chosen(logs, action), -(logs.exp() * logs).sum(dim=-1)
        mean, std = _gaussian(outputs)
        log_std = std.log()
        return gaussian_log_density(mean, log_std, action), (log_std + 0.5 * math.log(2 * math.pi * math.e)).sum(dim=-1)

    def initial_state(self, count: int) -> State:
        return {
            "recurrent": torch.zeros(count, self.dynamics.recurrent_size),
            "latent": torch.zeros(count, self.dynamics.latent_size),
            "action": torch.zeros(count, self.spaces.action_size),
        }

    def observe(self, observation: Tensor, state: State, random: Random) -> State:
        """The state once it has seen this observation. The latent is drawn: the networks have only ever seen draws."""
        uniforms = random.uniform(observation.shape[0], 1, self.dynamics.variables)
        keep = torch.ones_like(observation[None, :, :1])
        embedding = self.encoder(observation)[None]
        recurrent, latent, _ = self.dynamics.observe(state, embedding, state["action"][None], keep, uniforms[None])
        return {"recurrent": recurrent[0], "latent": latent[0]}

    def step(
        self, observation: Tensor, reward: Tensor, state: State, random: Random, explore: bool
    ) -> tuple[Tensor, State]:
        state = self.observe(observation, state, random)
        outputs = self.policy(features_of(**state))
        if self.spaces.discrete:
            outputs = self.spaces.legal_only(observation, outputs)
        if explore or self.samples_actions:
            action = self.draw_action(outputs, self.action_noise(random, outputs.shape[0]))
        else:
            action = outputs.argmax(dim=-1) if self.spaces.discrete else _gaussian(outputs)[0]
        return action, self.remember_action(state, action)

    def remember_action(self, state: State, action: Tensor) -> State:
        return state | {"action": self.action_input(action)}


def _gaussian(outputs: Tensor) -> tuple[Tensor, Tensor]:
    mean, spread = at_least_float32(outputs).chunk(2, dim=-1)
    return mean.tanh(), (spread + 2).sigmoid() * (1 - LEAST_STD) + LEAST_STD
