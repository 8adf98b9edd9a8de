"""Every estimator on one log: each is first checked on the logging policy, and then judges the candidates."""

import functools
from collections.abc import Iterator, Sequence

from torch import Tensor

from offline_rl._auto.survey import survey_of
from offline_rl._core.console import amount
from offline_rl._core.errors import OfflineRLError
from offline_rl._ope import verdicts
from offline_rl._ope.behaviour import Behaviour, logged_choices
from offline_rl._ope.fqe import Fit, FittedQ, usual_steps
from offline_rl._ope.importance import reweighted
from offline_rl._ope.log import Log, has_memory
from offline_rl._ope.simulated import ModelEstimator, logged_interval
from offline_rl._ope.states import why_no_model
from offline_rl._policy.policy import PolicyModule
from offline_rl._runs.estimates import Estimate, Interval, Logger, Reweighted, Simulated

MOST_ESCAPED = 0.05
# Beyond its interval, an estimator may miss the logging policy's return by this share of the returns' size.
TOLERANCE = 0.25
POLICIES_AT_ONCE = 24


class Estimator:
    def __init__(self, log: Log, seed: int, steps: int | None = None) -> None:
        """`steps` are those of fitted Q evaluation."""
        self.log, self.seed, self.steps = log, seed, steps or usual_steps(log)
        self.behaviour = Behaviour(log, seed)
        self.model = None if why_no_model(log) else ModelEstimator(log, seed)

    def estimates(self, policies: Sequence[tuple[PolicyModule, int]]) -> list[Estimate]:
        """Each policy comes with the update that it was saved at. All are judged against one check."""
        found: list[Estimate] = []
        logger = None
        for start in range(0, len(policies), POLICIES_AT_ONCE):
            group = [(policy.to(self.log.device), step) for policy, step in policies[start : start + POLICIES_AT_ONCE]]
            modules = [policy for policy, _ in group]
            simulated = self.model.of_policies(modules, with_clone=not logger) if self.model else []
            fitted = FittedQ(self.log, [one for one in modules if not has_memory(one)], self.steps, self.seed)
            logger = logger or self._logger(simulated[-1] if simulated else None, fitted.fits[-1])
            for number, (policy, step) in enumerate(group):
                found.append(self._estimate(policy, step, simulated[number] if simulated else None, fitted, logger))
        return found

    def _logger(self, simulated: Simulated | None, fit: Fit) -> Logger:
        log, returns, discounted = self.log, self.log.returns(), self.log.returns(self.log.discount)
        return Logger(
            real=logged_interval(returns),
            discounted=float(discounted.mean()),
            episodes=len(returns),
            horizon=log.horizon,
            action_variety=survey_of(log.store).action_variety,
            simulated=simulated,
            model_passes=bool(simulated and _recovers(simulated.expected.value, returns)),
            prediction_error=self.model.prediction_error if self.model else None,
            why_no_model=why_no_model(log),
            fitted_q=Interval.around(fit.value, fit.margin),
            fitted_q_passes=_recovers(fit.value, discounted),
        )

    def _estimate(
        self, policy: PolicyModule, step: int, simulated: Simulated | None, fitted: FittedQ, logger: Logger
    ) -> Estimate:
        distance, unsupported = self.behaviour.straying(*logged_choices(self.log, policy))
        weighted, of_fit = None, list[str]()
        if not has_memory(policy):
            fit = fitted.fits[output := fitted.policies.index(policy)]
            discounted, of_fit = Interval.around(fit.value, fit.margin), list(self._doubts_of(fit))
            weighted = self._reweighted(policy, fitted, output) if self.log.spaces.discrete else None
        elif simulated:
            discounted = Interval.around(simulated.discounted, simulated.expected.margin)
        else:
            raise OfflineRLError(
                f"A policy with memory is judged in a model, and {logger.why_no_model}. Use an environment."
            )
        trusted = None if of_fit or has_memory(policy) else discounted
        evidence = verdicts.Evidence(simulated, weighted, trusted, unsupported)
        verdict, reason = verdicts.verdict(evidence, logger)
        overall = simulated.expected if simulated else evidence.doubly_robust
        return Estimate(
            step=step,
            discount=self.log.discount,
            fitting_steps=self.steps,
            estimate=discounted.value,
            low=discounted.low,
            high=discounted.high,
            logged_return=logger.discounted,
            action_distance=distance,
            unsupported_share=unsupported,
            warnings=(*verdicts.doubts(evidence, logger), *of_fit),
            notes=tuple(_notes(logger)),
            expected_return=overall,
            simulated=simulated,
            reweighted=weighted,
            fitted_q_warnings=tuple(of_fit),
            verdict=verdict,
            reason=reason,
            logger=logger,
        )

    @functools.cached_property
    def _propensities(self) -> Tensor:
        logged = self.log.propensities(rows := self.log.steps[2])
        return self.behaviour.propensities(rows) if logged is None else logged

    def _reweighted(self, policy: PolicyModule, fitted: FittedQ, output: int) -> Reweighted:
        act, q = functools.partial(self.log.actions_of, policy), functools.partial(fitted.q, output)
        return reweighted(self.log, act, self._propensities, not self.log.store.manifest.has_propensities, q)

    def _doubts_of(self, fit: Fit) -> Iterator[str]:
        size = max(abs(fit.value), self.log.value_units[1])
        if fit.escaped > MOST_ESCAPED:
            yield "the fit of Q diverged, to values that the logged rewards cannot add up to"
        if abs(fit.value - fit.halfway) > max(fit.margin, size / 5) or self.steps < usual_steps(self.log) / 2:
            yield f"the fit of Q may not have settled in {self.steps:,} updates; raise --steps"
        if fit.margin > size / 2:
            yield "the fits of Q disagree by more than half of the value"


def _recovers(estimate: float, returns: Tensor) -> bool:
    real = logged_interval(returns)
    size = max(abs(real.value), float(returns.std(correction=0)))
    return abs(estimate - real.value) <= real.margin + TOLERANCE * size + 1e-6


def _notes(logger: Logger) -> Iterator[str]:
    def outcome(passes: bool) -> str:
        return "passes" if passes else "FAILS, and so takes no part in the verdicts"

    if logger.simulated:
        error = logger.prediction_error
        ahead = (
            "" if error is None else f" Ten steps ahead on held-out episodes, its error is {error:.0%} of the change."
        )
        yield (
            f"The model {outcome(logger.model_passes)}: a clone of the logging policy earns "
            f"{amount(logger.simulated.expected.value)} in it, against the real {amount(logger.real.value)}.{ahead}"
        )
    else:
        yield f"There are no rollouts, because {logger.why_no_model}."
    yield (
        f"Fitted Q evaluation {outcome(logger.fitted_q_passes)}: it gives the logging policy a discounted "
        f"{amount(logger.fitted_q.value)}, against the real {amount(logger.discounted)}."
    )
