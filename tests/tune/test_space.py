import pytest

from offline_rl._launch.grid import find_algorithms
from offline_rl._tune.space import make_spaces
from tests.support.datasets import record_random


def space_of(**overrides):
    (space,) = make_spaces(find_algorithms(["iql"]), overrides | {"dataset": record_random("CartPole-v1")}, None)
    return space


def test_list_gives_choices_and_two_dots_a_range():
    ranges = space_of(n_step=[2, 4], expectile="0.6..0.8").described_ranges()
    assert {"n_step=2,4", "expectile=0.6..0.8"} <= set(ranges)


def test_first_moves_change_the_users_settings_by_a_quarter_of_their_range():
    space = space_of(expectile="0.6..0.8", activation=["relu", "tanh"])
    moves = space.moves(space.first_values())
    assert moves[:3] == [("expectile", pytest.approx(0.75)), ("expectile", pytest.approx(0.65)), ("activation", "tanh")]


@pytest.mark.parametrize(
    ("key", "given", "value", "expected"),
    [("expectile", "0.6..0.8", 0.78, [0.8, 0.73]), ("expectile", "0.6..0.8", 0.6, [0.65]), ("n_step", "2..3", 2, [3])],
)
def test_moves_stay_within_the_range(key, given, value, expected):
    space = space_of(**{key: given})
    moves = space.moves(space.first_values() | {key: value})
    assert [moved for name, moved in moves if name == key] == pytest.approx(expected)


@pytest.mark.parametrize(("weighting", "is_searched"), [(1.5, True), (6, False)])
def test_a_sharp_weighting_is_not_tried_on_the_best_episodes_alone(weighting, is_searched):
    overrides = {"dataset": record_random("Pendulum-v1"), "return_weighting": weighting}
    (space,) = make_spaces(find_algorithms(["cql"]), overrides, None)
    assert ("best_fraction" in space.ranges) == is_searched


def test_users_choice_is_trained_as_written():
    space = space_of(discount=[0.9, 0.99995])
    assert space.at({"discount": 0.99995}, steps=1).settings.discount == 0.99995
