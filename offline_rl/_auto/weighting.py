"""How sharply `auto` prefers a log's better episodes.

A weak policy may linger where a good one only passes, as at the start. Its rows there outnumber the good one's by
hundreds to one, so a mild preference still learns its action. Where the best episodes are many and alike, the others
can be all but dropped.
"""

import numpy as np

from offline_rl._auto.survey import Survey
from offline_rl.algorithms.trust_region import SCORE_LIMITS

MILD = 1.5
SHARP = 4
SHARPEST = 10
TOP_CONTRAST = 1.2
"""The logarithm of the ratio of the weights at the two ends of the best tenth."""
LEAST_SHARE = 0.1
FEWEST_EPISODES = 15
TELLING_START = 0.25


def return_weighting(survey: Survey) -> float:
    """If the start decides the return, a low one marks a hard situation, which the policy must learn too."""
    not_from_start = max(1 - survey.start_share / TELLING_START, 0)
    not_from_luck = float(np.interp(survey.persistence, (0.5, 0.9), (0, 1)))
    skill = not_from_start * not_from_luck
    allowed = _sharpest(survey.returns, survey.all_lengths)
    # A little more than mild drops no weak policy, and only holds back the actor's steps on the best rows.
    sharp = float(np.interp(allowed, (2.5, SHARP, SHARPEST), (MILD, SHARP, SHARPEST)))
    return MILD + skill * (sharp - MILD)


def _sharpest(returns: np.ndarray, lengths: np.ndarray) -> float:
    """The weighting under which the best episodes still count about alike, and enough of them are left."""
    shares = lengths / lengths.sum()
    deviations = returns - shares @ returns
    std = np.sqrt(shares @ deviations**2)
    if std <= 1e-6 * np.abs(returns).max():
        return MILD
    scores = deviations / std
    good, best = np.quantile(scores, [0.9, 0.99], weights=lengths, method="inverted_cdf")
    most = TOP_CONTRAST / max(best - good, TOP_CONTRAST / SHARPEST)

    enough = max(LEAST_SHARE, FEWEST_EPISODES / len(returns))
    for weighting in np.arange(most, MILD, -0.1):
        weights = np.exp(weighting * scores.clip(*SCORE_LIMITS))
        effective_share = (shares @ weights) ** 2 / (shares @ weights**2)
        if effective_share >= enough:
            return float(weighting)
    return MILD
