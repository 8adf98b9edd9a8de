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


def test_first_moves_change_the_users_settings_halfway_to_each_end():
    moves = space_of(expectile="0.6..0.8", activation=["relu", "tanh"]).moves()
    assert moves[:3] == [("expectile", pytest.approx(0.75)), ("expectile", pytest.approx(0.65)), ("activation", "tanh")]


def test_users_choice_is_trained_as_written():
    space = space_of(discount=[0.9, 0.99995])
    assert space.at({"discount": 0.99995}, steps=1).settings.discount == 0.99995
