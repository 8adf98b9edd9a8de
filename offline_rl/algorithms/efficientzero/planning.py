"""Searching in the model, among actions drawn from its policy."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from offline_rl._core.random import Random
from offline_rl.algorithms.efficientzero.model import Model
from offline_rl.algorithms.efficientzero.settings import EfficientZeroSettings
from offline_rl.algorithms.efficientzero.tree import Trees
from offline_rl.nets import Actor
from offline_rl.nets.actors import State

DIRICHLET_ALPHA = 0.3
MOST_TREE_VALUES = 2**25
"""Roots are searched in groups whose states hold no more numbers than this."""


class Plan(NamedTuple):
    actions: Tensor  # [B, K, A], or [B, K] if discrete
    shares: Tensor  # [B, K], of the visits
    value: Tensor  # [B]


def slot_count(settings: EfficientZeroSettings, model: Model) -> int:
    spaces = model.spaces
    return min(settings.sampled_actions, spaces.action_size) if spaces.discrete else settings.sampled_actions


def proposals(model: Model, policy: Tensor, noise: Tensor, given: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """K actions for each row, and their prior. `noise` is [B, K, A] normal, or [B, K] uniform if discrete.

    Each draw has a prior of 1 / K: its density would count the policy twice. A `given` action replaces the first.
    """
    count, discrete = noise.shape[1], model.spaces.discrete
    if discrete and count == model.spaces.action_size:
        return torch.arange(count, device=policy.device).expand(noise.shape), policy.softmax(dim=-1)
    if discrete:
        ends = policy.softmax(dim=-1).cumsum(dim=-1)
        actions = torch.searchsorted(ends, (1 - noise) * ends[:, -1:])
    else:
        mean, std = model.gaussian(policy[:, None])
        actions = mean.addcmul(std, noise).tanh()
    if given is not None:
        actions[:, 0] = given
    if not discrete:
        return actions, policy.new_full(noise.shape[:2], 1 / count)
    same = actions[:, :, None] == actions[:, None]  # A choice that was drawn again adds to its first slot.
    return actions, same.sum(dim=-1) * ~same.tril(-1).any(dim=-1) / count


@torch.no_grad()
def plan(
    model: Model,
    settings: EfficientZeroSettings,
    observation: Tensor,
    random: Random,
    noisy: bool,
    logged: Tensor | None = None,
) -> Plan:
    """The model must be in evaluation mode. A `logged` action is always among its root's."""
    size = max(MOST_TREE_VALUES // ((settings.simulations + 1) * (model.body.size + 2 * model.prefix_size)), 1)
    groups = [slice(start, start + size) for start in range(0, len(observation), size)]
    plans = [
        _plan(model, settings, observation[rows], random, noisy, None if logged is None else logged[rows])
        for rows in groups
    ]
    return Plan(*map(torch.cat, zip(*plans, strict=True)))


def _plan(
    model: Model,
    settings: EfficientZeroSettings,
    observation: Tensor,
    random: Random,
    noisy: bool,
    logged: Tensor | None,
) -> Plan:
    spaces, count, nodes, device = model.spaces, len(observation), settings.simulations + 1, observation.device
    # NumPy's generator, seeded from ours, since the shapes change from call to call and ours has no Dirichlet.
    generator, shape = (
        np.random.default_rng(int(random.integers(2**62, 1))),
        (nodes, count, slot_count(settings, model)),
    )
    draws = (
        generator.random(shape, np.float32) if spaces.discrete else generator.normal(size=(*shape, spaces.action_size))
    )
    noise, root = torch.from_numpy(draws).to(observation), model.body.encode(observation)
    policy, value = model.predict(root)
    first_actions, first_prior = proposals(
        model, spaces.legal_only(observation, policy) if spaces.discrete else policy, noise[0], logged
    )
    prior = first_prior.cpu().numpy()
    if noisy:
        dirichlet = (generator.gamma(DIRICHLET_ALPHA, size=prior.shape) + 1e-30) * (prior > 0)
        prior = prior + settings.root_noise * (dirichlet / dirichlet.sum(axis=1, keepdims=True) - prior)

    states, actions = root.new_empty(nodes, *root.shape), first_actions.new_empty(nodes, *first_actions.shape)
    memories, states[0], actions[0] = root.new_zeros(nodes, count, 2 * model.prefix_size), root, first_actions
    (depths, prefixes), roots = np.zeros((2, nodes, count)), np.arange(count)

    def expand(parent: np.ndarray, slot: np.ndarray, node: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        place = torch.from_numpy(parent * count + roots).to(device)
        action = actions.flatten(0, 2).index_select(0, place * shape[2] + torch.from_numpy(slot).to(device))
        states[node] = state = model.advance(states.flatten(0, 1).index_select(0, place), action)
        prefix_logits, memory = model.prefix(state, memories.flatten(0, 1).index_select(0, place))
        policy, value_logits = model.predict(state)
        actions[node], prior = proposals(model, policy, noise[node])
        prefix, value = model.number(torch.stack([prefix_logits, value_logits])).cpu().numpy()
        reward = prefix - prefixes[parent, roots]
        if model.lstm:
            depths[node] = depths[parent, roots] + 1
            goes_on = depths[node] % model.prefix_steps != 0
            prefixes[node], memories[node] = prefix * goes_on, memory * torch.from_numpy(goes_on).to(memory)[:, None]
        return reward, value, prior.cpu().numpy()

    options = settings.simulations, settings.discount, settings.q_range == "siblings"
    with np.errstate(all="ignore"):  # A run that diverges says so itself.
        visits, values = Trees(model.number(value).cpu().numpy(), prior, *options).search(expand)
    return Plan(first_actions, *(torch.from_numpy(one).to(observation) for one in (visits / (nodes - 1), values)))


class SearchingActor(Actor):
    def __init__(self, settings: EfficientZeroSettings, model: Model) -> None:
        super().__init__()
        self.settings, self.model = settings, model

    def step(
        self, observation: Tensor, reward: Tensor, state: State, random: Random, explore: bool
    ) -> tuple[Tensor, State]:
        actions, shares, _ = plan(self.model, self.settings, observation, random, noisy=explore)
        if explore:
            slot = random.categorical(
                (shares / shares.amax(dim=-1, keepdim=True)) ** (1 / self.settings.visit_temperature)
            )
        else:
            slot = shares.argmax(dim=-1)
        return actions[torch.arange(len(slot), device=slot.device), slot], state

    def for_export(self) -> tuple[Actor, str]:
        return self.model, "It holds the policy network alone, with no search. `offline_rl.load_policy` searches."
