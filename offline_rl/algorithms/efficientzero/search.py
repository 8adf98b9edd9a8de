"""MuZero's tree search (Schrittwieser et al. 2020) from many roots at once, among actions drawn from the policy.

The trees are NumPy arrays whose last dimension is the root's. Node i is the one that simulation i added, and each node
has K slots for actions.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from offline_rl._core.random import Random
from offline_rl.algorithms.efficientzero.model import Model
from offline_rl.algorithms.efficientzero.settings import EfficientZeroSettings
from offline_rl.nets import Actor
from offline_rl.nets.actors import State

EXPLORATION = 1.25
EXPLORATION_BASE = 19652
LEAST_RANGE = 0.01  # Smaller differences in Q are not blown up to fill [0, 1].
DIRICHLET_ALPHA = 0.3
MOST_TREE_VALUES = 2**25  # Roots are searched in groups whose states hold no more numbers than this.

Expand = Callable[[np.ndarray, np.ndarray, int], tuple[np.ndarray, np.ndarray, np.ndarray]]
"""Takes each root's parent node, the slot of its action, and the new node's number. Gives the reward [B] on the way to
that node, its value [B] and its prior [B, K]."""


class Trees:
    """An action whose prior is 0 is never taken."""

    def __init__(
        self, value: np.ndarray, prior: np.ndarray, simulations: int, discount: float, by_siblings: bool
    ) -> None:
        self.simulations = simulations
        self.discount = discount
        self.by_siblings = by_siblings
        count, slots = prior.shape
        nodes = simulations + 2
        self._roots = np.arange(count)
        self._nowhere = nodes - 1  # The last node stands for every unvisited child.
        self._children = np.full((nodes, slots, count), self._nowhere)
        self._priors = np.zeros((nodes, slots, count))
        self._rewards, self._values, self._visits = np.zeros((3, nodes, count))
        self._priors[0] = prior.T
        self._values[0] = value
        self._visits[0] = 1

    def search(self, expand: Expand) -> tuple[np.ndarray, np.ndarray]:
        """The visits of each root's actions [B, K], and its mean value [B]."""
        for node in range(1, self.simulations + 1):
            best = self._scores(node).argmax(axis=1)
            path, parent = self._descend(best)
            slot = best[parent, self._roots]
            self._rewards[node], self._values[node], prior = expand(parent, slot, node)
            self._children[parent, slot, self._roots] = node
            self._priors[node] = prior.T
            self._visits[node] = 1
            self._back_up(path, node)
        return self._visits[self._children[0], self._roots].T, self._values[0]

    def _scores(self, nodes: int) -> np.ndarray:
        """For every action of the first nodes: that is fewer operations than scoring them level by level."""
        children = self._children[:nodes] * len(self._roots) + self._roots
        values = self._values[:nodes]
        visits = self._visits.take(children)
        q = (self._rewards + self.discount * self._values).take(children)
        # An action not yet tried counts as the mean of its siblings, or with none as its node's value.
        visited = visits > 0
        tried = visited.sum(axis=1)
        untried_q = np.where(tried, q.sum(axis=1) / np.maximum(tried, 1), values)
        q = np.where(visited, q, untried_q[:, None])
        low = np.minimum(q.min(axis=1), values)[:, None]
        high = np.maximum(q.max(axis=1), values)[:, None]
        if not self.by_siblings:
            low = low.min(axis=0)
            high = high.max(axis=0)
        count = self._visits[:nodes, None]
        priors = self._priors[:nodes]
        exploring = np.sqrt(count) * (EXPLORATION + np.log((count + EXPLORATION_BASE + 1) / EXPLORATION_BASE))
        scores = (q - low) / np.maximum(high - low, LEAST_RANGE) + exploring * priors / (1 + visits)
        return np.where(priors > 0, scores, -np.inf)

    def _descend(self, best: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
        """The node at each depth, and the last one. A path that has ended goes on at `_nowhere`."""
        following = np.full(self._values.shape, self._nowhere)
        following[: len(best)] = np.take_along_axis(self._children[: len(best)], best[:, None], axis=1)[:, 0]
        last = np.zeros_like(self._roots)
        path = [last]
        while True:
            node = following[path[-1], self._roots]
            on_path = node != self._nowhere
            if not on_path.any():
                return path, last
            path.append(node)
            last = np.where(on_path, node, last)

    def _back_up(self, path: list[np.ndarray], leaf: int) -> None:
        nodes = np.stack(path)
        on_path = nodes != self._nowhere
        rewards = self._rewards[nodes, self._roots]
        discounts = np.where(on_path, self.discount, 1)
        returns = np.empty(nodes.shape)
        value = self._rewards[leaf] + self.discount * self._values[leaf]
        for depth in reversed(range(len(path))):
            returns[depth] = value
            value = rewards[depth] + discounts[depth] * value
        places = (nodes[on_path], on_path.nonzero()[1])
        self._visits[places] += 1
        self._values[places] += (returns[on_path] - self._values[places]) / self._visits[places]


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
    count = noise.shape[1]
    discrete = model.spaces.discrete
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
    plans = []
    for start in range(0, len(observation), size):
        rows = slice(start, start + size)
        # NumPy's generator, seeded from ours, since the shapes change from call to call and ours has no Dirichlet.
        generator = np.random.default_rng(int(random.integers(2**62, 1)))
        nodes = _Nodes(model, settings, observation[rows], None if logged is None else logged[rows], generator)
        prior = nodes.root_prior
        if noisy:
            dirichlet = (generator.gamma(DIRICHLET_ALPHA, size=prior.shape) + 1e-30) * (prior > 0)
            prior = prior + settings.root_noise * (dirichlet / dirichlet.sum(axis=1, keepdims=True) - prior)
        trees = Trees(nodes.root_value, prior, settings.simulations, settings.discount, settings.q_range == "siblings")
        with np.errstate(all="ignore"):  # A run that diverges says so itself.
            visits, values = trees.search(nodes.expand)
        shares = torch.from_numpy(visits / settings.simulations).to(observation)
        plans.append(Plan(nodes.actions[0].clone(), shares, torch.from_numpy(values).to(observation)))
    return Plan(*map(torch.cat, zip(*plans, strict=True)))


class _Nodes:
    """What the model holds at each node of the trees, as [nodes, B, ...]."""

    def __init__(
        self,
        model: Model,
        settings: EfficientZeroSettings,
        observation: Tensor,
        logged: Tensor | None,
        generator: np.random.Generator,
    ) -> None:
        self.model = model
        nodes = settings.simulations + 1
        count = len(observation)
        shape = (nodes, count, slot_count(settings, model))
        root = model.body.encode(observation)
        policy, value_logits = model.predict(root)
        if model.spaces.discrete:
            policy = model.spaces.legal_only(observation, policy)
            self.noise = torch.from_numpy(generator.random(shape, np.float32)).to(observation)
        else:
            self.noise = torch.from_numpy(generator.normal(size=(*shape, model.spaces.action_size))).to(observation)
        actions, prior = proposals(model, policy, self.noise[0], logged)
        self.root_prior = prior.cpu().numpy()
        self.root_value = model.number(value_logits).cpu().numpy()
        self.states = root.new_empty(nodes, *root.shape)
        self.actions = actions.new_empty(nodes, *actions.shape)
        self.memories = root.new_zeros(nodes, count, 2 * model.prefix_size)
        self.depths, self.prefixes = np.zeros((2, nodes, count))
        self.states[0] = root
        self.actions[0] = actions

    def expand(self, parent: np.ndarray, slot: np.ndarray, node: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        model = self.model
        roots = np.arange(len(parent))
        place = torch.from_numpy(parent * len(roots) + roots).to(self.states.device)
        action_place = place * self.actions.shape[2] + torch.from_numpy(slot).to(place.device)
        action = self.actions.flatten(0, 2).index_select(0, action_place)
        state = model.advance(self.states.flatten(0, 1).index_select(0, place), action)
        self.states[node] = state
        prefix_logits, memory = model.prefix(state, self.memories.flatten(0, 1).index_select(0, place))
        policy, value_logits = model.predict(state)
        self.actions[node], prior = proposals(model, policy, self.noise[node])
        prefix, value = model.number(torch.stack([prefix_logits, value_logits])).cpu().numpy()
        reward = prefix - self.prefixes[parent, roots]
        if model.lstm:
            self.depths[node] = self.depths[parent, roots] + 1
            goes_on = self.depths[node] % model.prefix_steps != 0
            self.prefixes[node] = prefix * goes_on
            self.memories[node] = memory * torch.from_numpy(goes_on).to(memory)[:, None]
        return reward, value, prior.cpu().numpy()


class SearchingActor(Actor):
    def __init__(self, settings: EfficientZeroSettings, model: Model) -> None:
        super().__init__()
        self.settings = settings
        self.model = model

    def step(
        self, observation: Tensor, reward: Tensor, state: State, random: Random, explore: bool
    ) -> tuple[Tensor, State]:
        actions, shares, _ = plan(self.model, self.settings, observation, random, noisy=explore)
        if explore:
            relative = shares / shares.amax(dim=-1, keepdim=True)
            slot = random.categorical(relative ** (1 / self.settings.visit_temperature))
        else:
            slot = shares.argmax(dim=-1)
        return actions[torch.arange(len(slot), device=slot.device), slot], state

    def for_export(self) -> tuple[Actor, str]:
        return self.model, "It holds the policy network alone, with no search. `offline_rl.load_policy` searches."
