"""Runs every estimator on one log. Each is first checked on the logging policy, and then judges the candidates."""

import collections
import functools
from collections.abc import Iterator, Sequence

from torch import Tensor

from offline_rl._auto.survey import survey_of
from offline_rl._core.console import amount, note
from offline_rl._core.errors import OfflineRLError
from offline_rl._ope import results
from offline_rl._ope.behaviour import BehaviourModel
from offline_rl._ope.dataset import EvaluationDataset, has_memory
from offline_rl._ope.dynamics import why_no_model
from offline_rl._ope.fqe import Fit, FittedQ, usual_steps
from offline_rl._ope.importance_sampling import importance_estimate
from offline_rl._ope.model_based import ModelEstimator, mean_interval
from offline_rl._ope.results import BehaviourEstimate, Interval, ModelEstimate, PolicyEstimate, RankedPolicy, Ranking
from offline_rl._ope.verdict import Evidence, doubts, judge
from offline_rl._policy.policy import PolicyModule
from offline_rl._runs.run import Run
from offline_rl._train.building import saved_policy
from offline_rl._train.device import choose_device, choose_threads, configure_torch
from offline_rl._train.requirements import store_of

MOST_ESCAPED = 0.05
TOLERANCE = 0.25  # Beyond its interval, an estimator may miss the logging policy's return by this share of its size.
POLICIES_AT_ONCE = 24


def rank_runs(
    runs: Sequence[Run],
    which: str,
    algorithm: type | None,
    discount: float | None,
    steps: int | None,
    seed: int,
    horizon: int | None,
) -> list[Ranking]:
    """A ranking for each dataset. Every estimate is also kept in its run."""
    groups = collections.defaultdict(list)
    for run in runs:
        dataset = run.record.dataset
        if not dataset.episodes:
            raise OfflineRLError(f"{run.path} learned online, so it has no dataset to judge it. Leave out --offline.")
        if not dataset.has_rewards:
            raise OfflineRLError(f"{dataset.dataset_id} has no rewards to estimate. Import it with --reward.")
        groups[dataset.fingerprint].append(run)
    # Every refusal comes before the first fit.
    plans = [(_saved_policies(group, which, algorithm), _common_discount(group, discount)) for group in groups.values()]
    return [_ranking(policies, group_discount, steps, seed, horizon) for policies, group_discount in plans]


def _saved_policies(runs: Sequence[Run], which: str, algorithm: type | None) -> dict[tuple[Run, int], PolicyModule]:
    policies = {}
    for run in runs:
        for path in run.saved_policies(which):
            policy, step = saved_policy(run, path, algorithm)
            if policy.actor.takes_goal:
                raise OfflineRLError(f"{run.path} needs a goal, and a log names none. Score it in an environment.")
            policies[run, step] = policy
    return policies


def _common_discount(runs: Sequence[Run], given: float | None) -> float:
    """Cloning has no discount of its own, and goes along with the others'."""
    discounting = [run for run in runs if "discount" in run.method_values()] or runs
    discount, *others = sorted({run.settings.discount for run in discounting} if given is None else {given})
    if others:
        raise OfflineRLError(f"These runs have discounts of {discount} and {others[-1]}. Choose one with --discount.")
    if not 0 <= discount < 1:
        raise OfflineRLError(f"An estimate needs a discount from 0 to below 1, not {discount}. Pass --discount 0.99.")
    return discount


def estimate_policies(
    run: Run,
    policies: Sequence[tuple[PolicyModule, int]],
    discount: float,
    steps: int | None = None,
    seed: int = 0,
    horizon: int | None = None,
) -> list[PolicyEstimate]:
    """Judge policies, each with the update that it was saved at, on a run's dataset."""
    store = store_of(run)
    assert store
    note(f"Judging {len(policies)} {'policy' if len(policies) == 1 else 'policies'} on {store.manifest.dataset_id}")
    frames = max(policy.observation_scaler.frames for policy, _ in policies)
    device = choose_device("auto")
    with configure_torch(device, choose_threads(None)):
        return Estimator(EvaluationDataset(store, discount, frames, device, horizon), seed, steps).estimates(policies)


def _ranking(
    policies: dict[tuple[Run, int], PolicyModule], discount: float, steps: int | None, seed: int, horizon: int | None
) -> Ranking:
    runs = [run for run, _ in policies]
    candidates = [(policy, step) for (_, step), policy in policies.items()]
    estimates = estimate_policies(runs[0], candidates, discount, steps, seed, horizon)
    intervals = results.ranked_by(estimates)
    ranked = []
    for run, estimate, interval in sorted(zip(runs, estimates, intervals, strict=True), key=lambda row: -row[2].value):
        results.save_estimate(run, estimate)
        ranked.append(RankedPolicy(rank=results.rank_of(interval, intervals), run=run.path, **vars(estimate)))
    best = ranked[0]
    assert best.logger
    dataset = runs[0].record.dataset.dataset_id
    return Ranking(dataset, discount, results.conclusion(estimates), tuple(ranked), best.logger, best.notes)


class Estimator:
    def __init__(self, data: EvaluationDataset, seed: int, steps: int | None = None) -> None:
        """`steps` are those of fitted Q evaluation."""
        self.data = data
        self.seed = seed
        self.steps = steps or usual_steps(data)
        self.behaviour = BehaviourModel(data, seed)
        self.model = None if why_no_model(data) else ModelEstimator(data, seed)

    def estimates(self, policies: Sequence[tuple[PolicyModule, int]]) -> list[PolicyEstimate]:
        """Each policy comes with the update that it was saved at. All are judged against one check."""
        if not self.model and any(has_memory(policy) for policy, _ in policies):
            reason = why_no_model(self.data)
            raise OfflineRLError(f"A policy with memory is judged in a model, and {reason}. Use an environment.")
        estimates = []
        logger = None
        for start in range(0, len(policies), POLICIES_AT_ONCE):
            group = policies[start : start + POLICIES_AT_ONCE]
            modules = [policy.to(self.data.device) for policy, _ in group]
            simulated = self.model.of_policies(modules, with_clone=not logger) if self.model else [None] * len(group)
            fitted = FittedQ(self.data, [policy for policy in modules if not has_memory(policy)], self.steps, self.seed)
            logger = logger or self._logger(simulated[-1], fitted.fits[-1])
            for index, (policy, step) in enumerate(group):
                estimates.append(self._estimate(policy, step, simulated[index], fitted, logger))
        return estimates

    def _logger(self, simulated: ModelEstimate | None, fit: Fit) -> BehaviourEstimate:
        returns = self.data.returns()
        discounted = self.data.returns(self.data.discount)
        return BehaviourEstimate(
            real=mean_interval(returns),
            discounted=float(discounted.mean()),
            episodes=len(returns),
            horizon=self.data.horizon,
            action_variety=survey_of(self.data.store).action_variety,
            simulated=simulated,
            model_passes=bool(simulated and _recovers(simulated.expected.value, returns)),
            prediction_error=self.model.prediction_error if self.model else None,
            why_no_model=why_no_model(self.data),
            fitted_q=Interval.around(fit.value, fit.margin),
            fitted_q_passes=_recovers(fit.value, discounted),
        )

    def _estimate(
        self, policy: PolicyModule, step: int, simulated: ModelEstimate | None, fqe: FittedQ, logger: BehaviourEstimate
    ) -> PolicyEstimate:
        distance, unsupported = self.behaviour.compare(policy)
        fitted_q = reweighted = None
        fit_warnings: tuple[str, ...] = ()
        if not has_memory(policy):
            output = fqe.policies.index(policy)
            fit = fqe.fits[output]
            fitted_q = Interval.around(fit.value, fit.margin)
            fit_warnings = tuple(self._doubts_of(fit))
            if self.data.spaces.discrete:
                act = functools.partial(self.data.actions_of, policy)
                reweighted = importance_estimate(self.data, act, self._propensities, functools.partial(fqe.q, output))
        evidence = Evidence(simulated, reweighted, None if fit_warnings else fitted_q, unsupported)
        verdict, reason = judge(evidence, logger)
        return PolicyEstimate(
            step=step,
            verdict=verdict,
            reason=reason,
            expected_return=simulated.expected if simulated else evidence.doubly_robust,
            warnings=tuple(doubts(evidence, logger)),
            discount=self.data.discount,
            fitting_steps=self.steps,
            fitted_q=fitted_q,
            fitted_q_warnings=fit_warnings,
            action_distance=distance,
            unsupported_share=unsupported,
            simulated=simulated,
            reweighted=reweighted,
            logger=logger,
            notes=tuple(_notes(logger)),
        )

    @functools.cached_property
    def _propensities(self) -> Tensor:
        logged = self.data.propensities()
        return self.behaviour.propensities() if logged is None else logged

    def _doubts_of(self, fit: Fit) -> Iterator[str]:
        size = max(abs(fit.value), self.data.value_units[1])
        if fit.escaped > MOST_ESCAPED:
            yield "the fit of Q diverged, to values that the logged rewards cannot add up to"
        if abs(fit.value - fit.halfway) > max(fit.margin, size / 5) or self.steps < usual_steps(self.data) / 2:
            yield f"the fit of Q may not have settled in {self.steps:,} updates; raise --steps"
        if fit.margin > size / 2:
            yield "the fits of Q disagree by more than half of the value"


def _recovers(estimate: float, returns: Tensor) -> bool:
    real = mean_interval(returns)
    size = max(abs(real.value), float(returns.std(correction=0)))
    return abs(estimate - real.value) <= real.margin + TOLERANCE * size + 1e-6


def _notes(logger: BehaviourEstimate) -> Iterator[str]:
    outcome = {True: "passes", False: "FAILS, and so takes no part in the verdicts"}
    if logger.simulated:
        text = (
            f"The model {outcome[logger.model_passes]}: a clone of the logging policy earns "
            f"{amount(logger.simulated.expected.value)} in it, against the real {amount(logger.real.value)}."
        )
        if logger.prediction_error is not None:
            text += f" Ten steps ahead on held-out episodes, its error is {logger.prediction_error:.0%} of the change."
        yield text
    else:
        yield f"There are no rollouts, because {logger.why_no_model}."
    yield (
        f"Fitted Q evaluation {outcome[logger.fitted_q_passes]}: it gives the logging policy a discounted "
        f"{amount(logger.fitted_q.value)}, against the real {amount(logger.discounted)}."
    )
