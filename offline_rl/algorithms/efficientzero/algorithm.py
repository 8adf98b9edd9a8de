"""EfficientZero's targets and losses. A batch is a window of one more observation than the model takes steps."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cosine_similarity

from offline_rl._core.batch import Batch, BatchSpec
from offline_rl._core.errors import OfflineRLError
from offline_rl._core.random import Random
from offline_rl._policy.files import load_weights, weights_of
from offline_rl.algorithms.base import Algorithm, Losses, backup, require_one_kind_of_action
from offline_rl.algorithms.efficientzero.model import Model, dense, squashed
from offline_rl.algorithms.efficientzero.search import SearchingActor, plan, slot_count
from offline_rl.algorithms.efficientzero.settings import EfficientZeroSettings
from offline_rl.nets import Spaces


class EfficientZero(Algorithm):
    """A row's notes are its last search: the root's actions, their shares of the visits, and its value."""

    settings: EfficientZeroSettings
    actor: SearchingActor
    actions = ("continuous", "discrete")
    batchable = False

    def __init__(self, settings: EfficientZeroSettings, spaces: Spaces) -> None:
        super().__init__(settings, spaces)
        model = Model(settings, spaces)
        self.actor = SearchingActor(settings, model)
        self.target = copy.deepcopy(model).requires_grad_(False)
        width = settings.projection_size
        self.project = nn.Sequential(nn.Flatten(), *dense(model.body.size, width, width, settings))
        self.predict_projection = dense(width, (width + 1) // 2, width, settings)
        slots = slot_count(settings, model)
        self._note_sizes = [slots * (1 if spaces.discrete else spaces.action_size), slots, 1]
        self.needs = BatchSpec(
            fields=("next", "reward"),
            window=settings.unroll_steps + 1,
            notes=sum(self._note_sizes) if settings.reanalysed < 1 else 0,
            priority_exponent=settings.priority_exponent,
            importance_exponent=settings.importance_exponent,
        )

    @classmethod
    def check(cls, settings: EfficientZeroSettings, spaces: Spaces) -> None:
        require_one_kind_of_action(settings.algorithm, spaces)
        if settings.latent_channels and (spaces.vector_size or len(spaces.images) != 1):
            raise OfflineRLError("A grid of channels needs an observation that is one image. Set latent_channels=0.")
        if settings.latent_channels and settings.batch_size < 2:
            raise OfflineRLError("Batch norm needs more than one row. Raise batch_size.")

    def optimiser(self) -> torch.optim.Optimizer:
        settings = self.settings
        schedules = {"constant": None, "stepped": self._stepped, "cosine": self.cosine}
        trained = [weight for weight in self.parameters() if weight.requires_grad]
        groups = [{"params": trained, "schedule": schedules[settings.rate_schedule]}]
        options: dict[str, Any] = {"lr": settings.learning_rate, "weight_decay": settings.weight_decay, "fused": True}
        if settings.optimiser == "sgd":
            return torch.optim.SGD(groups, momentum=0.9, **options)
        return torch.optim.AdamW(groups, **options)

    def _stepped(self, updates: Tensor) -> Tensor:
        steps = self.settings.steps
        every = self.settings.rate_drop_updates
        first, second = (0.5 * steps, 0.75 * steps) if every == "auto" else (every, 2 * every)
        return 0.1 ** ((updates >= first).float() + (updates >= second))

    def annotate_batch(self, batch: Batch, random: Random) -> dict[str, Tensor]:
        """Search from the rows that are to be reanalysed, and from any that have never been searched."""
        settings = self.settings
        observation = batch["observation"]
        if self.needs.notes:
            notes = batch["notes"].to(observation, copy=True)
        else:
            notes = observation.new_zeros(*batch.shape, sum(self._note_sizes))
        reanalysed = random.uniform(len(batch), 1) < settings.reanalysed
        wanted = batch["mask"] & (reanalysed | (notes == 0).all(dim=-1))
        if wanted.any():
            logged = batch["action"][wanted] if settings.dataset else None
            actions, shares, value = plan(self.target, settings, observation[wanted], random, noisy=True, logged=logged)
            notes[wanted] = torch.cat([actions.flatten(1), shares, value[:, None]], dim=1).to(notes)
        if settings.values_from_search:
            return {"notes": notes, "value_target": notes[..., -1]}
        # Step by step, which bounds the memory of images.
        values = [self.target.value(following) for following in batch["next", "observation"].unbind(1)]
        return {"notes": notes, "value_target": backup(batch, torch.stack(values, dim=1))}

    def draw_noise(self, batch: Batch, random: Random) -> Tensor:
        """The actions that are taken past an episode's end."""
        if self.spaces.discrete:
            return random.integers(self.spaces.action_size, *batch.shape)
        return random.uniform(*batch["action"].shape, low=-1, high=1)

    def _unroll(self, observation: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        """The states [B, U + 1, ...] along actions [B, U, ...], and the logits of the prefix on each step."""
        model = self.actor.model
        state = model.body.encode(observation)
        states = [state]
        prefixes = []
        for step, action in enumerate(actions.unbind(1)):
            if step % model.prefix_steps == 0:
                memory = state.new_zeros(len(state), 2 * model.prefix_size)
            state = model.advance(state, action)
            states.append(state)
            logits, memory = model.prefix(state, memory)
            prefixes.append(logits)
            state = state.lerp(state.detach(), 0.5)  # Later steps' gradients are halved.
        return torch.stack(states, dim=1), torch.stack(prefixes, dim=1)

    def losses(self, batch: Batch, noise: Tensor) -> Losses:
        """Past a termination, rewards and values are 0. Past a truncation nothing is known, and nothing is trained."""
        settings = self.settings
        model = self.actor.model
        mask = batch["mask"]
        logged = batch["action"]
        known = mask | batch["next", "terminated"].squeeze(-1)
        actions = torch.where(mask if self.spaces.discrete else mask[..., None], logged, noise)
        states, prefix_logits = self._unroll(batch["observation"][:, 0], actions[:, :-1])
        policy, value_logits = (flat.unflatten(0, batch.shape) for flat in model.predict(states.flatten(0, 1)))

        rewards = (batch["reward"].squeeze(-1) * mask)[:, :-1]
        value = batch["value_target"] * mask
        prefix = torch.cat([part.cumsum(dim=1) for part in rewards.split(model.prefix_steps, dim=1)], dim=1)
        searched, shares, _ = batch["notes"].split(self._note_sizes, dim=-1)
        searched = searched.long() if self.spaces.discrete else searched.unflatten(-1, (shares.shape[-1], -1))
        log_probs, entropy = model.log_prob_and_entropy(policy, torch.cat([searched, logged[:, :, None]], dim=2))
        terms = {
            "reward_loss": model.two_hot.loss(prefix_logits, squashed(prefix)) * known[:, :-1],
            "value_loss": settings.value_weight * model.two_hot.loss(value_logits, squashed(value)) * known,
            "policy_loss": -((shares * log_probs[..., :-1]).sum(dim=-1) + settings.entropy_weight * entropy) * mask,
            "consistency_loss": -settings.consistency_weight * self._similarity(states, batch) * mask[:, 1:],
        }
        if settings.dataset:
            terms["cloning_loss"] = -settings.cloning_weight * log_probs[..., -1] * mask
        weight = batch["weight"][:, 0] if settings.priority_exponent else 1
        losses = {name: (weight * term.sum(dim=1)).mean() / settings.unroll_steps for name, term in terms.items()}

        predicted = model.number(value_logits[:, 0].detach())
        metrics = {
            "value": predicted.mean(),
            "entropy": entropy[:, 0].detach().mean(),
            "clipped_values": (value.abs() > settings.value_limit).to(value.dtype).mean(),
        }
        if settings.priority_exponent:
            metrics["priority"] = (predicted - value[:, 0]).abs()
        return losses, metrics

    def _similarity(self, states: Tensor, batch: Batch) -> Tensor:
        """The cosine between each predicted state and that of the real observation, after projections. [B, U]."""
        with torch.no_grad():
            real = [self.actor.model.body.encode(seen) for seen in batch["observation"][:, 1:].unbind(1)]
            target = self.project(torch.stack(real, dim=1).flatten(0, 1))
        predicted = self.predict_projection(self.project(states[:, 1:].flatten(0, 1)))
        return cosine_similarity(predicted, target, dim=-1).view(len(states), -1)

    def after_update(self) -> None:
        if self.every(self.settings.target_update_every):
            load_weights(self.target, weights_of(self.actor.model))

    def predicted_value(self, observation: Tensor, action: Tensor) -> Tensor:
        return self.actor.model.value(observation)

    def predictions_for_report(self, episode: Batch, random: Random) -> dict[str, tuple[Tensor, Tensor]]:
        """As in training, the model sees one observation and then follows `unroll_steps` actions."""
        model = self.actor.model
        rewards = []
        values = []
        for part in episode.split(self.settings.unroll_steps):
            states, logits = self._unroll(part["observation"][:1], part["action"][None])
            for prefixes in model.number(logits[0]).split(model.prefix_steps):
                rewards.append(prefixes.diff(prepend=prefixes.new_zeros(1)))
            values.append(model.number(model.predict(states[0, :-1])[1]))
        return {
            "reward": (torch.cat(rewards), episode["next", "reward"][:, 0]),
            "discounted return": (torch.cat(values), episode["return_to_go"][:, 0]),
        }
