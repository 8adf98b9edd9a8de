"""What an import recorded about its log survives `mix` and `export-dataset`, or is named."""

import types

import minari
import numpy as np
import pytest

from offline_rl._schema.manifest import Coding, LoggedColumn
from offline_rl._sources.fetch import fetch
from offline_rl._store.minari_spaces import described
from offline_rl._store.source import Episode
from offline_rl._store.staging import create
from offline_rl._store.store import PROPENSITY
from tests.support.datasets import box

PROPENSITIES = np.array([0.2, 0.3, 0.5])


def stored(name, **facts):
    description = described(box(1), box(1, bound=1), source={"kind": "arrays"}, **facts)
    rows, flags = np.arange(4.0)[:, None], np.arange(3) == 2
    propensities = PROPENSITIES if description.has_propensities else None
    episode = Episode("only", [rows], [rows[1:] / 4], np.zeros(3), flags, flags, propensities=propensities)
    source = types.SimpleNamespace(description=description, expected_steps=3, episodes=lambda: (e for e in [episode]))
    create(name, lambda _: source, "store it", force=False)
    return name


def less(offset):
    return Coding(observations=(LoggedColumn(name="east", field=0, offsets=(offset,)),), actions=())


@pytest.mark.parametrize(
    ("other", "words"),
    [({"coding": less(6e6)}, "two things"), ({}, "two things"), ({"coding": less(5e6), "has_rewards": False}, "for 0")],
)
def test_stores_whose_numbers_mean_other_things_are_not_mixed(cli, other, words):
    cli("mix", stored("a", coding=less(5e6)), stored("b", **other), "--name", "both").refused(words)


def test_mix_keeps_the_coding_and_the_propensities_that_all_share(cli):
    for name, logged in (("a", True), ("b", True), ("c", False)):
        stored(name, coding=less(5e6), has_propensities=logged)

    cli("mix", "a", "b", "--name", "ab").ok()
    assert "only some of its sources have propensities" in cli("mix", "a", "c", "--name", "ac").ok().err

    assert fetch("ab").array(PROPENSITY).tolist() == [0.2, 0.3, 0.5] * 2 and fetch("ab").manifest.coding == less(5e6)
    assert PROPENSITY not in fetch("ac").columns and not fetch("ac").manifest.has_propensities


def test_best_episodes_need_rewards(cli):
    cli("mix", stored("a", has_rewards=False), "--best", "10%", "--name", "top").refused("no rewards")


def test_export_says_what_minari_cannot_hold(cli):
    said = cli("export-dataset", stored("log", coding=less(5e6), has_rewards=False, has_propensities=True)).ok().err
    description = minari.load_dataset("log-v0").storage.metadata["description"]
    for words in ("'east' is stored less 5000000", "no rewards", "propensities are left out"):
        assert words in said and words in description
