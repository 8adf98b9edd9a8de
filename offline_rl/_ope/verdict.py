"""From the estimators' figures to one interval for a policy's gain over the logging policy, and its verdict.

The constants were chosen on half of the problems of `benchmarks/estimating.py`. Run it after any change.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from offline_rl._ope.checks import Response
from offline_rl._ope.model_based import Simulated
from offline_rl._ope.results import BETTER, BREAKS_LIMIT, CANNOT_TELL, WORSE, Interval
from offline_rl._settings.limits import MeasureLimit

SPREADS = 3  # Student's 95% interval for one more member, from five.
COMPOUNDING = 0.15  # Errors that are too small to see in a step add up to about this share of a gain.
MOST_LEAVING = 0.03
MOST_UNSUPPORTED = 0.1


class Gain(NamedTuple):
    interval: Interval | None
    doubts: tuple[str, ...] = ()
    """Why it lacks a bound."""
    source: str = ""


def model_margin(simulated: Simulated, response: Response, return_std: float) -> float:
    """How wrong the model may be, wherever it can say. `return_std` is that of the logged returns."""
    # Outside the log the members also share errors, which their spread does not show.
    members = SPREADS * simulated.spread * (1 + math.sqrt(simulated.leaving_share / MOST_LEAVING))
    # A gain near 0 may be an effect that the model missed, so the doubt also counts against a typical one.
    at_stake = max(abs(simulated.gain), simulated.distance * return_std / 2)
    return members + COMPOUNDING * abs(simulated.gain) + response.doubt * at_stake


def by_model(simulated: Simulated, response: Response, return_std: float) -> Gain:
    margin = simulated.chance + model_margin(simulated, response, return_std)
    low = simulated.gain - margin
    high = simulated.gain + margin
    doubts = []
    if math.isinf(simulated.chance):
        doubts.append("the log has too few episodes")
    if simulated.unsupported_share > MOST_UNSUPPORTED:
        doubts.append(f"in {simulated.unsupported_share:.0%} of its steps it takes an action that the log hardly tried")
        low = -math.inf
        high = math.inf
    if simulated.leaving_share > MOST_LEAVING:
        doubts.append(f"in {simulated.leaving_share:.0%} of its steps it is where the log cannot say what follows")
        low = -math.inf
    return Gain(Interval.between(simulated.gain, low, high), tuple(doubts), "in the model")


def measure_by_model(simulated: Simulated, index: int, response: Response, logged: Interval) -> Interval:
    """With the same margin as a gain, and with none where that lacks one."""
    value, chance, spread = simulated.measures[index]
    if simulated.unsupported_share > MOST_UNSUPPORTED or simulated.leaving_share > MOST_LEAVING:
        return Interval(value)
    change = simulated._replace(gain=value - logged.value, spread=spread)
    return Interval.around(value, chance + model_margin(change, response, return_std=0))


def by_weights(doubly_robust: Interval, logged: Interval) -> Gain:
    """The two rest on the same episodes and err together, so counting them as independent is on the safe side."""
    margins = (interval.ends[1] - interval.value for interval in (doubly_robust, logged))
    return Gain(Interval.around(doubly_robust.value - logged.value, math.hypot(*margins)), (), "by importance weights")


def combined(modelled: Gain, weighted: Gain | None) -> Gain:
    """The narrower of two intervals, unless they contradict each other."""
    if not (weighted and weighted.interval and modelled.interval):
        return weighted or modelled
    low, high = modelled.interval.ends
    other_low, other_high = weighted.interval.ends
    if low > other_high or other_low > high:
        both = Interval.between(weighted.interval.value, min(low, other_low), max(high, other_high))
        return Gain(both, ("the model and the importance weights disagree",), "by both estimators")
    return modelled if high - low < other_high - other_low else weighted


def judge(gain: Gain) -> tuple[str, str]:
    """The verdict, and its reason."""
    low, high = gain.interval.ends if gain.interval else (-math.inf, math.inf)
    if low > 0:
        return BETTER, f"it earns more {gain.source}"
    if high < 0:
        return WORSE, f"it earns less {gain.source}"
    return CANNOT_TELL, gain.doubts[0] if gain.doubts else "the difference is within the error"


def within_limits(
    word: str, reason: str, limits: Sequence[MeasureLimit], measures: Mapping[str, Interval | None]
) -> tuple[str, str]:
    """A policy is better only if it is shown to keep every limit."""
    doubtful = []
    for limit in limits:
        value = measures.get(limit.name)
        low, high = value.ends if value else (-math.inf, math.inf)
        if low > limit.bound if limit.is_upper else high < limit.bound:
            return BREAKS_LIMIT, f"it breaks {limit} in the model"
        if not (high <= limit.bound if limit.is_upper else low >= limit.bound):
            doubtful.append(limit)
    if word == BETTER and doubtful:
        lacking = "" if doubtful[0].name in measures else ", which this dataset does not measure"
        return CANNOT_TELL, f"{reason}, but it may break {doubtful[0]}{lacking}"
    return word, reason
