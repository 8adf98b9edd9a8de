"""From several estimators to one answer: is a policy better than the one that made the log?"""

from collections.abc import Iterator
from typing import NamedTuple

from offline_rl._core.console import amount
from offline_rl._ope.results import (
    BETTER,
    CANNOT_TELL,
    WORSE,
    BehaviourEstimate,
    ImportanceEstimate,
    Interval,
    ModelEstimate,
)

FEWEST_EPISODES = 10
MOST_UNSUPPORTED = 0.1
LEAST_SAMPLE_SIZE = 30
MORE_LEAVING = 0.02  # Leaving the log is doubted when it is this much more frequent than for the logging policy.
EXPLORING = 0.25


class Evidence(NamedTuple):
    simulated: ModelEstimate | None
    reweighted: ImportanceEstimate | None
    fitted_q: Interval | None  # None too if it is not to be trusted.
    unsupported_share: float

    @property
    def doubly_robust(self) -> Interval | None:
        """Only if enough episodes stand behind it."""
        if self.reweighted and self.reweighted.effective_sample_size >= LEAST_SAMPLE_SIZE:
            return self.reweighted.doubly_robust
        return None


def doubts(evidence: Evidence, logger: BehaviourEstimate) -> Iterator[str]:
    """Why the data may not support any estimate of this policy."""
    simulated = evidence.simulated
    if logger.episodes < FEWEST_EPISODES:
        yield f"it rests on the first states of too few episodes ({logger.episodes})"
    if evidence.unsupported_share > MOST_UNSUPPORTED:
        yield f"in {evidence.unsupported_share:.0%} of logged states it takes an action that the log hardly tried there"
    if simulated and not logger.model_passes:
        yield "the model does not recover the logging policy's return"
    if not (simulated or evidence.doubly_robust):
        yield "it rests on fitted Q evaluation alone, which often ranks badly"
    if simulated and _often_leaves(simulated, logger):
        yield (
            f"in {simulated.leaving_share:.0%} of rollouts it leaves the states that the log covers, after about "
            f"{simulated.steps_until_leaving:,} steps, and the model cannot say what follows"
        )


def _often_leaves(simulated: ModelEstimate, logger: BehaviourEstimate) -> bool:
    return bool(logger.simulated and simulated.leaving_share > logger.simulated.leaving_share + MORE_LEAVING)


def judge(evidence: Evidence, logger: BehaviourEstimate) -> tuple[str, str]:
    """The verdict, and its reason."""
    if logger.episodes < FEWEST_EPISODES or evidence.unsupported_share > MOST_UNSUPPORTED:
        return CANNOT_TELL, next(doubts(evidence, logger))
    robust = evidence.doubly_robust
    model = evidence.simulated.expected if evidence.simulated and logger.model_passes else None
    verdict, reason = _by_weights(robust, logger) if robust and not model else _by_model(evidence.simulated, logger)
    if verdict == CANNOT_TELL:
        return verdict, reason
    if model and robust:
        points_the_other_way = (robust.value > logger.real.value) != (verdict == BETTER)
        if points_the_other_way and not (robust.overlaps(logger.real) and robust.overlaps(model)):
            reason = f"the model gives {amount(model.value)}, but the doubly robust estimate {amount(robust.value)}"
            return CANNOT_TELL, reason
    if _fitted_q_objects(evidence, logger, verdict == BETTER):
        return CANNOT_TELL, f"{reason}, but fitted Q evaluation says the opposite"
    return verdict, reason


def _by_model(simulated: ModelEstimate | None, logger: BehaviourEstimate) -> tuple[str, str]:
    if not (simulated and logger.simulated):
        return CANNOT_TELL, logger.why_no_model or "there is no model"
    if not logger.model_passes:
        figures = f"{amount(logger.simulated.expected.value)}, which earned {amount(logger.real.value)}"
        return CANNOT_TELL, f"the model fails its check: it gives the logging policy {figures}"
    gain = simulated.gain
    # The model's error on the one policy whose return is known may recur on any other.
    bias = abs(logger.simulated.gain.value)
    if gain.high + bias < 0:
        return WORSE, f"in the model it earns {amount(-gain.value)} less"
    # A log that hardly explores has not seen how bad things get, so its lowest reward is no floor.
    has_floor = logger.action_variety >= EXPLORING or not _often_leaves(simulated, logger)
    if has_floor and simulated.pessimistic_gain.low - bias > 0:
        return BETTER, f"in the model it earns {amount(gain.value)} more, and is ahead on a pessimistic count too"
    if gain.low - bias > 0:
        return CANNOT_TELL, "its gain in the model depends on states that the log does not cover"
    error = amount(gain.margin + bias)
    return CANNOT_TELL, f"its difference in the model, {amount(gain.value)}, is within the error of {error}"


def _by_weights(robust: Interval, logger: BehaviourEstimate) -> tuple[str, str]:
    gain = robust.value - logger.real.value
    if robust.overlaps(logger.real):
        return CANNOT_TELL, f"its doubly robust difference, {amount(gain)}, is within the error"
    if gain > 0:
        return BETTER, f"by the doubly robust estimate it earns {amount(gain)} more"
    return WORSE, f"by the doubly robust estimate it earns {amount(-gain)} less"


def _fitted_q_objects(evidence: Evidence, logger: BehaviourEstimate, better: bool) -> bool:
    """Its returns are discounted, so it can only contradict a model whose discounted return points the same way."""
    if not (evidence.fitted_q and logger.fitted_q_passes) or evidence.fitted_q.overlaps(logger.fitted_q):
        return False
    if evidence.simulated and (evidence.simulated.discounted > logger.discounted) != better:
        return False
    return (evidence.fitted_q.value > logger.fitted_q.value) != better
