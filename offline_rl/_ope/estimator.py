"""Fits the estimators to one log. They then judge each policy alone, so that its figures depend on no other."""

import math
from collections.abc import Iterator, Sequence

from torch import Tensor

from offline_rl._core.lists import abbreviated
from offline_rl._ope import verdict
from offline_rl._ope.agents import Agent
from offline_rl._ope.behaviour import BehaviourModel
from offline_rl._ope.dataset import EvaluationDataset
from offline_rl._ope.dynamics import usual_steps
from offline_rl._ope.importance_sampling import Reweighting
from offline_rl._ope.intervals import logged_margin
from offline_rl._ope.measures import logged_means
from offline_rl._ope.model_based import ModelEstimator, Simulated
from offline_rl._ope.results import BehaviourEstimate, Interval, MeasureEstimate, PolicyEstimate
from offline_rl._ope.states import why_no_model
from offline_rl._settings.limits import MeasureLimit, measure_named


class Estimator:
    def __init__(self, data: EvaluationDataset, seed: int, steps: int | None = None) -> None:
        """`steps` are the updates that fit the model."""
        self.data = data
        real = Interval.around(float(data.returns.mean()) * data.per_episode, logged_margin(data) * data.per_episode)
        self.logger = BehaviourEstimate(real, data.episodes, data.horizon)
        self.return_std = float(data.returns.std(correction=0)) * data.per_episode
        if len(data.starts) == 1:  # One series has one return, but its episodes differ.
            self.return_std = data.store.manifest.returns.std

        has_model = not why_no_model(data)
        needs_propensities = data.spaces.discrete and not data.store.manifest.has_propensities
        behaviour = BehaviourModel(data, usual_steps(data), seed) if has_model or needs_propensities else None
        self.model = None
        if behaviour and has_model:
            self.model = ModelEstimator(data, behaviour, steps or usual_steps(data), seed)
        self.fault = None
        if self.model and steps and steps < usual_steps(data) / 2:
            self.fault = "the model was fitted with too few updates; raise --steps"
        elif self.model and self.model.misses_an_effect:
            self.fault = "the model misses an effect of the actions; raise --steps"
        self.reweighting = Reweighting(data, behaviour, seed) if data.spaces.discrete else None
        self.notes = tuple(self._notes())

    def estimate(self, agent: Agent, step: int | None = None, limits: Sequence[MeasureLimit] = ()) -> PolicyEstimate:
        """`limits` name their measures by formula."""
        real = self.logger.real
        modelled = verdict.Gain(None, (why_no_model(self.data) or "",))
        simulated = pessimistic = None
        if self.model:
            simulated = self.model.simulate(agent)
            response = self.model.response
            modelled = verdict.by_model(simulated, response, self.return_std)
            if self.fault:
                modelled = verdict.Gain(Interval(simulated.gain), (self.fault,))
            pessimistic = real.value + simulated.gain - verdict.model_margin(simulated, response, self.return_std)
        reweighted = self.reweighting.estimate(agent) if self.reweighting else None
        robust = reweighted.doubly_robust if reweighted else None
        gain = verdict.combined(modelled, verdict.by_weights(robust, real) if robust else None)
        formulas = self.data.store.manifest.measures
        limits = [limit._replace(name=measure_named(limit.name, formulas) or limit.name) for limit in limits]
        measures = tuple(self._measures(simulated, limits))
        word, reason = verdict.within_limits(*verdict.judge(gain), limits, {one.name: one.value for one in measures})
        return PolicyEstimate(
            verdict=word,
            reason=reason,
            gain=gain.interval,
            expected_return=_sum(real, gain.interval) if gain.interval else None,
            pessimistic_return=pessimistic,
            warnings=gain.doubts,
            leaving_share=simulated.leaving_share if simulated else None,
            unsupported_share=simulated.unsupported_share if simulated else None,
            reweighted=reweighted,
            measures=measures,
            step=step,
            dataset=self.data.store.manifest.dataset_id,
            logger=self.logger,
            notes=self.notes,
        )

    def _measures(self, simulated: Simulated | None, limits: Sequence[MeasureLimit]) -> Iterator[MeasureEstimate]:
        formulas = self.data.store.manifest.measures
        for index, (name, logged) in enumerate(zip(formulas, logged_means(self.data) if formulas else (), strict=True)):
            value = None
            if self.model and simulated:
                value = verdict.measure_by_model(simulated, index, self.model.response, logged)
                value = Interval(value.value) if self.fault else value
            values = self.data.columns.measures[name]
            if ((values == 0) | (values == 1) | values.isnan()).all():
                value = value and _as_share(value, values)
                logged = _as_share(logged, values)
            its_limits = tuple(dict.fromkeys(str(limit) for limit in limits if limit.name == name))
            yield MeasureEstimate(name, formulas[name], value, logged, its_limits)

    def _notes(self) -> Iterator[str]:
        data = self.data
        if data.is_series:
            yield "Its episodes carry on from one another, so policies are followed across the cuts."
        yield f"A policy is followed for up to {data.horizon:,} steps."
        if not self.model:
            yield f"There are no rollouts, because {why_no_model(data)}."
            return
        response = self.model.response
        if self.fault:
            yield f"The rollouts set no bounds, because {self.fault}."
        elif response.passes:
            yield f"The model responds to actions as the held-out rows do, to within {max(response.doubt, 0.01):.0%}."
        else:
            yield "The held-out rows do not confirm how the model responds to actions, so its intervals are wide."
        past = self.model.model.past
        if past.longest:
            names = self.model.model.states.feature_names()
            pairs = zip(past.features.tolist(), past.lags.tolist(), strict=True)
            used = dict.fromkeys(f"{names[feature]} at t-{lag}" for feature, lag in pairs)
            yield f"The past helps it, so it is also given {abbreviated(list(used))}."


def _as_share(interval: Interval, logged: Tensor) -> Interval:
    """What never happened in n steps may still happen in 3 of n. And it may be an amount, which can pass 1."""
    unseen = 3 / len(logged)
    most = 1.0 if (logged == 1).any() else math.inf
    value = min(max(interval.value, 0.0), most)
    low = None if interval.low is None else max(min(interval.low, value - unseen), 0.0)
    high = None if interval.high is None else min(max(interval.high, value + unseen), most)
    return Interval(value, low, high)


def _sum(first: Interval, second: Interval) -> Interval:
    low, high = (one + other for one, other in zip(first.ends, second.ends, strict=True))
    return Interval.between(first.value + second.value, low, high)
