import dataclasses

import pytest

from offline_rl._ope.results import BehaviourEstimate, ImportanceEstimate, Interval, ModelEstimate
from offline_rl._ope.verdict import Evidence, doubts, judge


def simulated(gain, pessimistic_gain=None, leaving=0):
    """Against a logging policy that earned 100."""
    pessimistic_gain = gain if pessimistic_gain is None else pessimistic_gain
    return ModelEstimate(
        expected=Interval.around(100 + gain, 5),
        pessimistic=100 + pessimistic_gain,
        bad_tail=0,
        discounted=50 + gain / 2,
        gain=Interval.around(gain, 5),
        pessimistic_gain=Interval.around(pessimistic_gain, 5),
        leaving_share=leaving,
        steps_until_leaving=7,
    )


def weighted(value, size):
    return ImportanceEstimate(Interval.around(value, 5), Interval.around(value, 5), size, "logged")


EVIDENCE = Evidence(simulated(20), reweighted=None, fitted_q=None, unsupported_share=0)
LOGGER = BehaviourEstimate(
    real=Interval.around(100, 2),
    discounted=50,
    episodes=99,
    horizon=9,
    action_variety=0.5,
    simulated=simulated(0),
    model_passes=True,
    prediction_error=0.1,
    why_no_model=None,
    fitted_q=Interval.around(50, 2),
    fitted_q_passes=True,
)


@pytest.mark.parametrize(
    ("evidence", "logger", "verdict", "words"),
    [
        ({}, {}, "better", "20.0 more"),
        ({"simulated": simulated(-20)}, {}, "worse", "20.0 less"),
        ({"simulated": simulated(4)}, {}, "cannot tell", "within the error"),
        ({}, {"simulated": simulated(-16)}, "cannot tell", "within the error of 21.0"),
        ({"simulated": simulated(20, -30)}, {}, "cannot tell", "does not cover"),
        ({"simulated": simulated(20, 10, leaving=0.05)}, {}, "better", "pessimistic count"),
        ({"simulated": simulated(20, 10, leaving=0.05)}, {"action_variety": 0.1}, "cannot tell", "does not cover"),
        ({}, {"model_passes": False}, "cannot tell", "fails its check"),
        ({}, {"episodes": 9}, "cannot tell", "too few episodes"),
        ({"unsupported_share": 0.2}, {}, "cannot tell", "hardly tried"),
        ({"fitted_q": Interval.around(30, 5)}, {}, "cannot tell", "says the opposite"),
        ({"fitted_q": Interval.around(30, 5)}, {"fitted_q_passes": False}, "better", "more"),
        ({"reweighted": weighted(95, 50)}, {}, "cannot tell", "doubly robust estimate 95.0"),
        ({"reweighted": weighted(60, 5)}, {}, "better", "more"),
        ({"reweighted": weighted(60, 50)}, {"model_passes": False}, "worse", "doubly robust"),
        ({"simulated": None}, {"simulated": None, "why_no_model": "images"}, "cannot tell", "images"),
    ],
)
def test_verdict_needs_an_estimator_that_passes_its_check_unopposed(evidence, logger, verdict, words):
    given, reason = judge(EVIDENCE._replace(**evidence), dataclasses.replace(LOGGER, **logger))
    assert given == verdict
    assert words in reason


@pytest.mark.parametrize(
    ("evidence", "logger", "words"),
    [
        ({}, {"model_passes": False}, "does not recover"),
        ({"simulated": None}, {"simulated": None}, "fitted Q evaluation alone"),
        ({"simulated": simulated(0, leaving=0.05)}, {}, "in 5% of rollouts"),
    ],
)
def test_weak_evidence_is_doubted(evidence, logger, words):
    (doubt,) = doubts(EVIDENCE._replace(**evidence), dataclasses.replace(LOGGER, **logger))
    assert words in doubt
