"""A policy's gain in a learned model, with all that is known of how wrong it may be."""

from typing import NamedTuple

import torch
from torch import Tensor

from offline_rl._ope.agents import Agent
from offline_rl._ope.behaviour import BehaviourModel
from offline_rl._ope.checks import helpful_past, misses_an_effect, response_to_actions
from offline_rl._ope.dataset import EvaluationDataset, evenly
from offline_rl._ope.dynamics import fit_dynamics
from offline_rl._ope.intervals import paired_gain
from offline_rl._ope.measures import MeasureModel, simulated_mean
from offline_rl._ope.rollouts import Simulator
from offline_rl._ope.states import Past, States

PROBE_STEPS = 500
MOST_ROWS = 20_000
ROWS_AT_ONCE = 2048
OUTSIDE = 2  # A step is outside the log where the members disagree this many times more than on 99% of held-out rows.


class Simulated(NamedTuple):
    """Returns are for an episode."""

    gain: float
    chance: float
    """The margin that the log's own chance leaves."""
    spread: float
    """The standard deviation of the gain among the members."""
    distance: float
    """From 0, for the logging policy's likeliest actions, to 1, for those that it never takes."""
    unsupported_share: float
    leaving_share: float
    measures: tuple[tuple[float, float, float], ...] = ()
    """For each measure: its mean over the steps, and its own `chance` and `spread`."""


class ModelEstimator:
    def __init__(self, data: EvaluationDataset, behaviour: BehaviourModel, steps: int, seed: int) -> None:
        self.data = data
        self.behaviour = behaviour
        states = States(data)
        self.model = fit_dynamics(states, Past(), min(steps, PROBE_STEPS), seed)
        past = helpful_past(self.model)
        if past.longest or steps > PROBE_STEPS:
            self.model = fit_dynamics(states, past, steps, seed)
        self.response = response_to_actions(self.model, behaviour, seed)
        self.misses_an_effect = misses_an_effect(self.model)
        self.simulator = Simulator(
            self.model, MeasureModel(self.model, steps, seed) if data.columns.measures else None, seed
        )
        held_out = self.model.logged_inputs(evenly(data.split[1], MOST_ROWS))
        self._most_disagreement = OUTSIDE * self._disagreement(held_out).quantile(0.99)

    def _disagreement(self, inputs: Tensor) -> Tensor:
        means = (self.model.networks.step(part).mean for part in inputs.split(ROWS_AT_ONCE))
        return torch.cat([mean.var(dim=0).mean(dim=-1).sqrt() for mean in means])

    @torch.no_grad()
    def simulate(self, agent: Agent) -> Simulated:
        data = self.data
        rollouts = self.simulator.play(agent)
        gain, chance = paired_gain(data, self.simulator.stretches, rollouts.rewards.mean(dim=1))
        spread = float(rollouts.rewards.double().sum(dim=0).mean(dim=1).std())

        sample = evenly(rollouts.running.flatten().nonzero()[:, 0], MOST_ROWS)
        inputs = rollouts.inputs.flatten(0, 2)[sample]
        distances, unsupported = self.behaviour.compare(
            inputs[:, : data.spaces.vector_size], rollouts.actions.flatten(0, 2)[sample]
        )
        outside = self._disagreement(inputs) > self._most_disagreement
        return Simulated(
            gain=gain * data.per_episode,
            chance=chance * data.per_episode,
            spread=spread * data.per_episode,
            distance=float(distances.mean()),
            unsupported_share=float(unsupported.float().mean()),
            leaving_share=float(outside.float().mean()),
            measures=tuple(map(simulated_mean, rollouts.measures.unbind(dim=-1))),
        )
