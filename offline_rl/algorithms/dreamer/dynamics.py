"""The recurrent state-space model. Its state is a recurrent vector and some categorical variables, the latent.

A latent's probabilities are [B, classes, variables]: a softmax over a short last dimension is slow on a CPU.
"""

import torch
from torch import Tensor, nn

from offline_rl.algorithms.dreamer.layers import Activation, Linear, mlp, weights
from offline_rl.algorithms.dreamer.settings import BLOCKS, DreamerSettings
from offline_rl.algorithms.two_hot import widened

UNIFORM_SHARE = 0.01
PRIOR_LAYERS = 2


class Recurrence(nn.Module):
    """A GRU in blocks, each of which sees its own part of the recurrent vector and three shared summaries."""

    def __init__(self, settings: DreamerSettings, latent_size: int, action_size: int) -> None:
        super().__init__()
        size, width, name = settings.recurrent_size, settings.hidden_width, settings.activation
        self.of_recurrent, self.of_latent, self.of_action = (
            mlp(inputs, width, 1, name) for inputs in (size, latent_size, action_size)
        )
        block, inputs = size // BLOCKS, size + 3 * width * BLOCKS
        # The summaries are the same for every block, so one product serves all.
        self.shared, self.bias = weights(3 * width, size, inputs=inputs), nn.Parameter(torch.zeros(size))
        self.own, self.activation = weights(BLOCKS, block, block, inputs=inputs), Activation(size, name)
        self.gates = weights(BLOCKS, block, 3 * block, inputs=size)
        self.gate_bias = nn.Parameter(torch.zeros(BLOCKS, 1, 3 * block))

    def forward(self, recurrent: Tensor, latent: Tensor, action_summary: Tensor) -> Tensor:
        summaries = torch.cat([self.of_recurrent(recurrent), self.of_latent(latent), action_summary], dim=-1)
        blocks = _in_blocks(recurrent)
        hidden = self.bias.addmm(summaries, self.shared).unflatten(-1, (BLOCKS, -1))
        hidden = self.activation(hidden.add_(blocks.bmm(self.own).transpose(0, 1)).flatten(1))
        reset, candidate, update = self.gate_bias.baddbmm(_in_blocks(hidden), self.gates).chunk(3, dim=-1)
        candidate, update = (reset.sigmoid() * candidate).tanh_(), (update - 1).sigmoid_()
        return blocks.lerp(candidate.to(blocks.dtype), update.to(blocks.dtype)).transpose(0, 1).flatten(1)


def _in_blocks(values: Tensor) -> Tensor:
    return values.unflatten(-1, (BLOCKS, -1)).transpose(0, 1)


class Dynamics(nn.Module):
    """The prior predicts a latent from the recurrent vector. The posterior also sees the observation's embedding."""

    classes: Tensor

    def __init__(self, settings: DreamerSettings, embedding_size: int, action_size: int) -> None:
        super().__init__()
        self.recurrent_size, self.variables = settings.recurrent_size, settings.latent_variables
        self.latent_size = size = settings.latent_variables * settings.latent_classes
        width, name, inputs = settings.hidden_width, settings.activation, settings.recurrent_size + embedding_size
        self.register_buffer("classes", torch.arange(settings.latent_classes)[:, None])
        self.recurrence = Recurrence(settings, size, action_size)
        self.priors = nn.ModuleList(
            mlp(self.recurrent_size, width, PRIOR_LAYERS, name, size) for _ in range(settings.prior_count)
        )
        self.of_embedding = Linear(embedding_size, width, gain=(embedding_size / inputs) ** 0.5)
        self.of_recurrent = weights(self.recurrent_size, width, inputs=inputs)
        self.posterior = nn.Sequential(Activation(width, name), Linear(width, size))

    def probabilities(self, logits: Tensor) -> Tensor:
        classes = len(self.classes)
        found = widened(logits).unflatten(-1, (classes, -1)).softmax(dim=-2)
        return (found * (1 - UNIFORM_SHARE)).add_(UNIFORM_SHARE / classes)

    def predicted(self, recurrent: Tensor) -> Tensor:
        """Each prior's probabilities, [priors, B, classes, variables]."""
        return self.probabilities(torch.stack([prior(recurrent) for prior in self.priors]))

    def sampled(self, probabilities: Tensor, uniforms: Tensor) -> Tensor:
        """A flat one-hot latent, whose gradient is that of the probabilities. `uniforms` is [B, 1, variables]."""
        fixed = probabilities.detach()
        chosen = (fixed[:, :-1].cumsum(dim=1) < uniforms).sum(dim=1, keepdim=True)
        latent = (chosen == self.classes).to(fixed.dtype)
        return (latent.sub_(fixed) + probabilities if probabilities.requires_grad else latent).flatten(1)

    def observe(
        self, state: tuple[Tensor, Tensor], embedding: Tensor, action: Tensor, keep: Tensor, uniforms: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The recurrent vectors, latents and posteriors along sequences. All but `state` are [T, B, ...].

        `keep` is 0 where an episode begins, and 1 elsewhere.
        """
        recurrent, latent = state
        seen = self.of_embedding(embedding.flatten(0, 1)).unflatten(0, keep.shape[:2])
        taken = self.recurrence.of_action((action * keep).flatten(0, 1)).unflatten(0, keep.shape[:2])
        steps = []
        for evidence, summary, kept, draws in zip(
            *(one.unbind() for one in (seen, taken, keep, uniforms)), strict=True
        ):
            recurrent = self.recurrence(recurrent * kept, latent * kept, summary)
            posterior = self.probabilities(self.posterior(evidence.addmm(recurrent, self.of_recurrent)))
            latent = self.sampled(posterior, draws)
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
            probabilities, disagreement = self.probabilities(self.priors[0](recurrent)), None
        else:
            every = self.predicted(recurrent)
            probabilities = every[prior, torch.arange(len(prior), device=prior.device)]
            disagreement = torch.linalg.vector_norm((every - every.mean(dim=0)).flatten(2), dim=-1).mean(dim=0)
        return features_of(recurrent, self.sampled(probabilities, uniforms)), disagreement


def features_of(recurrent: Tensor, latent: Tensor) -> Tensor:
    """What the heads see of a state."""
    return torch.cat([latent, recurrent], dim=-1)
