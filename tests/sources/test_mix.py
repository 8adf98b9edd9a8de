import minari
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import offline_rl
from offline_rl._schema.dataset_ids import EMBEDDED_ID
from offline_rl._sources.fetch import fetch
from offline_rl._store.store import PROPENSITY
from tests.support.datasets import ID, episode, graded, imported, stores, with_offset, write_minari


def test_mix_lists_its_sources_and_takes_subsets(cli):
    medium = graded("lab/medium-v0", range(20))
    expert = graded("lab/expert-v0", [100, 300])

    cli("mix", "lab/medium-v0", "lab/expert-v0", "--name", "lab/both").ok()

    assert fetch("lab/both").array("episodes/return").tolist() == [*range(20), 100, 300]
    said = cli("info", "lab/both").out
    assert f"lab/medium-v0: 40 rows, mean return 9.50, fingerprint {medium}" in said
    assert f"lab/expert-v0: 4 rows, mean return 200.0, fingerprint {expert}" in said
    assert cli("mix", "lab/medium-v0", "--name", "lab/all", "--json").json()["fingerprint"] == medium
    cli("mix", "lab/medium-v0", "--best", "10%", "--name", "lab/top").ok()
    assert fetch("lab/top").array("steps/observation")[::2, 0].tolist() == [18, 19]
    cli("mix", "lab/medium-v0", "--episodes", 15, "--name", "lab/some").ok()
    assert len(set(fetch("lab/some").array("episodes/return"))) == 15
    cli("mix", "lab/medium-v0", "--episodes", 21, "--name", "lab/x").refused("offers 20 episodes")
    cli("mix", "lab/medium-v0", "--best", "10", "--name", "lab/x").refused("10% or 0.1")
    cli("mix", "lab/medium-v0", EMBEDDED_ID, "--name", "lab/x").refused("differ in their observations")


@pytest.mark.parametrize(
    ("other", "words"),
    [
        ({"coding": with_offset(6e6)}, "two things"),
        ({}, "two things"),
        ({"coding": with_offset(5e6), "has_rewards": False}, "for 0"),
    ],
)
def test_stores_whose_numbers_mean_other_things_are_not_mixed(cli, other, words):
    cli("mix", imported("a", coding=with_offset(5e6)), imported("b", **other), "--name", "both").refused(words)


def test_mix_keeps_the_coding_and_the_propensities_that_all_share(cli):
    for name, logged in (("a", True), ("b", True), ("c", False)):
        imported(name, coding=with_offset(5e6), has_propensities=logged)

    cli("mix", "a", "b", "--name", "ab").ok()
    assert "only some of its sources have propensities" in cli("mix", "a", "c", "--name", "ac").ok().err

    assert fetch("ab").array(PROPENSITY).tolist() == [0.2, 0.3, 0.5] * 2
    assert fetch("ab").manifest.coding == with_offset(5e6)
    assert PROPENSITY not in fetch("ac").columns
    assert not fetch("ac").manifest.has_propensities


def test_best_episodes_need_rewards(cli):
    cli("mix", imported("a", has_rewards=False), "--best", "10%", "--name", "top").refused("no rewards")


def test_copies_say_what_their_source_dropped(cli):
    write_minari([episode(rewards=np.array([1, np.nan, 1]))])
    cli("fetch", ID, "--drop-invalid").ok()
    (note,) = cli("mix", ID, "--name", "lab/copy", "--json").json()["notes"]
    assert note.startswith(f"from {ID}")
    assert "NaN" in note
    assert "no transitions (1) are left out" in cli("export-dataset", "lab/copy").ok().err
    assert "NaN" in minari.load_dataset("lab/copy-v0").storage.metadata["description"]


def test_step_before_a_gap_keeps_its_next_info():
    write_minari([episode(4, rewards=np.array([1, np.nan, 1, 1]), infos={"clock": np.arange(5)})])

    copy = offline_rl.mix(offline_rl.fetch(ID, infos=True, drop_invalid=True), "lab/copy")

    assert fetch(copy.dataset_id).array("steps/next/info/clock").tolist() == [1, 3, 4]


def test_taken_name_is_refused_before_anything_is_fetched(cli):
    write_minari()
    cli("mix", ID, "--name", imported("taken")).refused("already a store taken")
    assert stores() == ["taken"]


@given(lengths=st.lists(st.integers(1, 5), min_size=1, max_size=8), block_bytes=st.integers(1, 1000), data=st.data())
@settings(max_examples=10)
def test_any_episodes_read_back_in_batches_of_any_size(monkeypatch, lengths, block_bytes, data):
    name = f"test/random-v{len(stores())}"
    write_minari([episode(steps, number) for number, steps in enumerate(lengths)], name)
    store = fetch(name)
    numbers = sorted(data.draw(st.sets(st.sampled_from(range(len(lengths))), min_size=1)))
    monkeypatch.setattr("offline_rl._store.store.BLOCK_BYTES", block_bytes)

    rows = [row for batch in store.transitions(np.array(numbers)) for row in batch.next_observations[0].tolist()]

    assert rows == [[number, step + 1] for number in numbers for step in range(lengths[number])]
