from pathlib import Path

import pytest

from offline_rl._core.errors import OfflineRLError
from offline_rl._sources.fetch import fetch
from offline_rl._store import integrity
from tests.support.datasets import ID, episode, flip_byte, rewrite_source, stores, write_minari


def test_half_zeroed_rewards_are_neither_copied_nor_trained_on(cli):
    write_minari()
    path = fetch(ID).file("steps/next/reward")
    path.chmod(0o644)
    path.write_bytes(path.read_bytes()[:12] + bytes(12))

    cli("mix", ID, "--name", "lab/copy").refused("steps/next/reward changed", f"fetch {ID} --force")
    cli("export-dataset", ID, "--out", "out").refused("steps/next/reward changed")
    with pytest.raises(OfflineRLError, match="steps/next/reward changed"):
        integrity.check_for_training(fetch(ID))

    assert len(stores()) == 1
    assert not Path("out").exists()


@pytest.mark.parametrize("large", [False, True])
def test_training_checks_all_of_a_small_store_and_the_structure_of_any(monkeypatch, capfd, large):
    write_minari()
    store = fetch(ID)
    missed = set()
    if large:
        monkeypatch.setattr(integrity, "TRAINING_CHECK_BYTES", store.columns["steps/action"].bytes)
    for name in store.columns:
        flip_byte(store.file(name))
        try:
            integrity.check_for_training(store)
            missed.add(name)
        except OfflineRLError as error:
            assert f"{name} changed" in str(error)
        flip_byte(store.file(name))
    assert missed == ({"steps/observation", "steps/next/observation"} if large else set())
    assert (f"offline-rl verify {ID}" in capfd.readouterr().err) == large


def test_info_does_not_show_damaged_returns(cli):
    write_minari()
    flip_byte(fetch(ID).file("episodes/return"))
    cli("info", ID).refused("episodes/return changed")


def test_verify_finds_a_flipped_byte_in_any_file_and_names_the_fix(cli):
    write_minari()
    files = [path for path in fetch(ID).path.rglob("*") if path.is_file()]
    assert len(files) > 15
    for path in files:
        flip_byte(path)
        cli("verify", ID).refused(f"offline-rl fetch {ID} --force")
        flip_byte(path)
    assert cli("verify", ID, "--json").json()["whole"]


@pytest.mark.parametrize("steps", [1, 3], ids=["shorter", "as long"])
def test_store_replaced_while_it_is_copied_is_noticed(steps):
    write_minari()
    reading = fetch(ID).transitions(singly=True)
    next(reading)
    rewrite_source([episode(steps, 7), episode(steps, 8)])
    fetch(ID, force=True, yes=True)
    with pytest.raises(OfflineRLError, match="replaced or removed while"):
        list(reading)
