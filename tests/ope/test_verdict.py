import math

import pytest

from offline_rl._ope.checks import Response
from offline_rl._ope.model_based import Simulated
from offline_rl._ope.results import Interval
from offline_rl._ope.verdict import Gain, by_model, combined, judge

NEAR = Simulated(gain=10, chance=1, spread=0.5, distance=0.1, unsupported_share=0, leaving_share=0)
SOUND = Response(slope=1, margin=0.1)


@pytest.mark.parametrize(
    ("changes", "response", "verdict", "reason"),
    [
        ({}, SOUND, "better", "earns more"),
        ({"gain": -10}, SOUND, "worse", "earns less"),
        ({"spread": 4}, SOUND, "cannot tell", "within the error"),
        ({}, Response(0, 0.1), "cannot tell", "within the error"),
        ({"chance": math.inf}, SOUND, "cannot tell", "too few episodes"),
        ({"leaving_share": 0.2}, SOUND, "cannot tell", "in 20% of its steps"),
        ({"unsupported_share": 0.5, "gain": -10}, SOUND, "cannot tell", "hardly tried"),
    ],
)
def test_verdict_follows_the_interval(changes, response, verdict, reason):
    word, text = judge(by_model(NEAR._replace(**changes), response, return_std=5))
    assert word == verdict
    assert reason in text


def test_interval_widens_with_the_distance_from_the_log_until_it_has_no_bound():
    further = [{}, {"distance": 0.9}, {"distance": 0.9, "leaving_share": 0.01}, {"leaving_share": 0.5}]
    lows = [by_model(NEAR._replace(**changes), SOUND, 100).interval.ends[0] for changes in further]
    assert lows[0] > lows[1] > lows[2] > lows[3] == -math.inf


def test_estimators_that_contradict_each_other_give_no_verdict():
    gain = combined(Gain(Interval(2, 1, 3)), Gain(Interval(-5, -8, -2)))
    assert gain.interval.ends == (-8, 3)
    assert judge(gain) == ("cannot tell", "the model and the importance weights disagree")


def test_weights_decide_where_the_model_has_no_bound():
    weighted = Gain(Interval(3, 1, 5))
    assert combined(Gain(Interval(2, None, 3)), weighted) == combined(Gain(None), weighted) == weighted
