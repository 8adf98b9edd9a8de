"""From several estimators to one answer: is a policy better than the one that made the log?"""

from collections.abc import Iterator
from typing import NamedTuple

from offline_rl._core.console import amount
from offline_rl._runs.estimates import BETTER, CANNOT_TELL, WORSE, Interval, Logger, Reweighted, Simulated

FEWEST_EPISODES = 10
MOST_UNSUPPORTED = 0.1
LEAST_SAMPLE_SIZE = 30
# Leaving the log is doubted when it is this much more frequent than it is for the logging policy's stand-in.
MORE_LEAVING = 0.02
EXPLORING = 0.25


class Evidence(NamedTuple):
    simulated: Simulated | None
    reweighted: Reweighted | None
    fitted_q: Interval | None
    """None if there is none, or if it is not to be trusted."""
    unsupported_share: float

    @property
    def doubly_robust(self) -> Interval | None:
        """Only if enough episodes stand behind it."""
        enough = self.reweighted and self.reweighted.effective_sample_size >= LEAST_SAMPLE_SIZE
        return self.reweighted.doubly_robust if self.reweighted and enough else None


def doubts(evidence: Evidence, logger: Logger) -> Iterator[str]:
    """Why the data may not support any estimate of this policy."""
    if logger.episodes < FEWEST_EPISODES:
        yield f"it rests on the first states of too few episodes ({logger.episodes})"
    if evidence.unsupported_share > MOST_UNSUPPORTED:
        yield f"in {evidence.unsupported_share:.0%} of logged states it takes an action that the log hardly tried there"
    if evidence.simulated and not logger.model_passes:
        yield "the model does not recover the logging policy's return"
    if not (evidence.simulated or evidence.doubly_robust):
        yield "it rests on fitted Q evaluation alone, which often ranks badly"
    if (found := evidence.simulated) and _often_leaves(found, logger):
        yield (
            f"in {found.leaving_share:.0%} of rollouts it leaves the states that the log covers, after about "
            f"{found.steps_until_leaving:,} steps, and the model cannot say what follows"
        )


def _often_leaves(found: Simulated, logger: Logger) -> bool:
    return bool(logger.simulated and found.leaving_share > logger.simulated.leaving_share + MORE_LEAVING)


def verdict(evidence: Evidence, logger: Logger) -> tuple[str, str]:
    """The verdict, and its reason."""
    if logger.episodes < FEWEST_EPISODES or evidence.unsupported_share > MOST_UNSUPPORTED:
        return CANNOT_TELL, next(doubts(evidence, logger))
    by_model = _by_model(evidence.simulated, logger)
    by_weights = evidence.doubly_robust and _by_weights(evidence.doubly_robust, logger)
    found = by_weights if by_weights and not (evidence.simulated and logger.model_passes) else by_model
    if found[0] == CANNOT_TELL:
        return found
    if found is by_model and evidence.simulated and (robust := evidence.doubly_robust):
        model = evidence.simulated.expected
        if (by_weights and by_weights[0] not in (found[0], CANNOT_TELL)) or (
            not model.overlaps(robust) and (robust.value > logger.real.value) != (found[0] == BETTER)
        ):
            return (
                CANNOT_TELL,
                f"the model gives {amount(model.value)}, but the doubly robust estimate {amount(robust.value)}",
            )
    if _fitted_q_objects(evidence, logger, found[0] == BETTER):
        return CANNOT_TELL, f"{found[1]}, but fitted Q evaluation says the opposite"
    return found


def _by_model(found: Simulated | None, logger: Logger) -> tuple[str, str]:
    if not (found and logger.simulated):
        return CANNOT_TELL, logger.why_no_model or "there is no model"
    if not logger.model_passes:
        real, cloned = amount(logger.real.value), amount(logger.simulated.expected.value)
        return CANNOT_TELL, f"the model fails its check: it gives the logging policy {cloned}, which earned {real}"
    # The model's error on the one policy whose return is known may recur on any other.
    bias = abs(logger.simulated.gain.value)
    if found.gain.high + bias < 0:
        return WORSE, f"in the model it earns {amount(-found.gain.value)} less"
    # A log that hardly explores has not seen how bad things get, so its lowest reward is no floor.
    has_floor = logger.action_variety >= EXPLORING or not _often_leaves(found, logger)
    if has_floor and found.pessimistic_gain.low - bias > 0:
        return BETTER, f"in the model it earns {amount(found.gain.value)} more, and is ahead on a pessimistic count too"
    if found.gain.low - bias > 0:
        return CANNOT_TELL, "its gain in the model depends on states that the log does not cover"
    error = amount(found.gain.margin + bias)
    return CANNOT_TELL, f"its difference in the model, {amount(found.gain.value)}, is within the error of {error}"


def _by_weights(found: Interval, logger: Logger) -> tuple[str, str]:
    difference = found.value - logger.real.value
    if found.overlaps(logger.real):
        return CANNOT_TELL, f"its doubly robust difference, {amount(difference)}, is within the error"
    word = "more" if difference > 0 else "less"
    return (
        BETTER if difference > 0 else WORSE,
        f"by the doubly robust estimate it earns {amount(abs(difference))} {word}",
    )


def _fitted_q_objects(evidence: Evidence, logger: Logger, better: bool) -> bool:
    """Its returns are discounted, so it can only contradict a model whose discounted return points the same way."""
    if not (evidence.fitted_q and logger.fitted_q_passes):
        return False
    if evidence.simulated and (evidence.simulated.discounted > logger.discounted) != better:
        return False
    return (
        not evidence.fitted_q.overlaps(logger.fitted_q) and (evidence.fitted_q.value > logger.fitted_q.value) != better
    )
