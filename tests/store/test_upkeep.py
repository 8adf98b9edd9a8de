"""Data is not lost, damage is not copied, and no scratch stays."""

import io
import os
import resource
import shutil
import signal
from pathlib import Path

import h5py
import minari
import numpy as np
import pytest
from gymnasium import spaces
from PIL import Image

from offline_rl._core.errors import OfflineRLError
from offline_rl._core.paths import home
from offline_rl._schema.dataset_ids import EMBEDDED_ID
from offline_rl._sources.fetch import fetch, reopen
from offline_rl._store import integrity
from offline_rl._store.staging import staging
from offline_rl._store.stored_episodes import read_episodes
from tests.support.commands import ended, run, started, wait_until
from tests.support.datasets import ID, edit_metadata, episode, flip_byte, stores, write_minari
from tests.support.disks import everything_in, make_read_only, small_disk


def rewrite_source(episodes):
    shutil.rmtree(Path(os.environ["MINARI_DATASETS_PATH"]) / ID)
    write_minari(episodes)


@pytest.mark.parametrize("fate", ["gone", "changed"])
def test_only_copy_is_removed_only_with_yes(cli, fate):
    folder = write_minari()
    write_minari(dataset_id="test/other-v0")
    cli("fetch", ID, "test/other-v0").ok()
    shutil.rmtree(folder.parent) if fate == "gone" else rewrite_source([episode(2, 7)])

    cli("remove", "test/other-v0", ID).refused("only copy", f"has {fate}", "--yes")

    assert len(stores()) == 2
    cli("remove", "test/other-v0", ID, "--yes").ok()
    assert stores() == []


def test_changed_source_is_named_before_and_when_it_is_converted(cli):
    folder = write_minari()
    old = cli("fetch", ID, "--json").json()["fingerprint"]
    assert " changed" not in cli("fetch", ID).err + cli("fetch", ID, "--force").err
    edit_metadata(folder, ref_min_score=0, ref_max_score=9)
    assert "The reference scores of test/data-v0 changed" in cli("fetch", ID, "--force").err
    rewrite_source([episode(2, 7)])

    kept, replaced = cli("fetch", ID, "--json"), cli("fetch", ID, "--force", "--json")

    assert kept.json()["fingerprint"] == old and "has changed since it was converted" in kept.err
    assert f"was {old[:12]} and is now {replaced.json()['fingerprint'][:12]}" in replaced.err


def test_remove_on_a_read_only_home_says_so(cli, tmp_path):
    write_minari()
    with small_disk(tmp_path / "home", 1024) as disk:
        cli("fetch", ID).ok()
        make_read_only(disk)
        assert "OFFLINE_RL_HOME" not in cli("remove", ID).refused(f"Cannot remove {ID}", "read-only", "write access")
        assert cli("verify", ID, "--json").json()["whole"] and ID in cli("list").ok().out


def test_store_moved_to_another_disk_is_never_written_through_its_link(cli, tmp_path):
    write_minari()
    path, moved = fetch(ID).path, tmp_path / "moved"
    path.symlink_to(path.rename(moved))
    before = everything_in(moved)

    assert "Only the link is removed" in cli("remove", ID).ok().err

    assert cli("fetch", ID, "--json").json()["reward_sum"] == 6
    assert everything_in(moved) == before


def test_removed_store_is_fetched_again_or_said_to_be_removed(cli):
    folder = write_minari()
    cli("mix", ID, "--name", "lab/own").ok()
    fetched, own = fetch(ID).manifest, fetch("lab/own").manifest
    cli("remove", ID, "lab/own", "--yes").ok()
    assert reopen(fetched).manifest.fingerprint == fetched.fingerprint

    shutil.rmtree(folder)
    cli("remove", ID, "--yes").ok()
    for manifest, fix in ((fetched, "Put the Minari dataset back"), (own, "repeat the command that made it")):
        with pytest.raises(OfflineRLError, match=f"was removed.*{fix}") as raised:
            reopen(manifest)
        assert "network" not in str(raised.value)


def test_half_zeroed_rewards_are_neither_copied_nor_trained_on(cli):
    write_minari()
    (path := fetch(ID).file("steps/next/reward")).chmod(0o644)
    path.write_bytes(path.read_bytes()[:12] + bytes(12))

    cli("mix", ID, "--name", "lab/copy").refused("steps/next/reward changed", f"fetch {ID} --force")
    cli("export-dataset", ID, "--out", "out").refused("steps/next/reward changed")
    with pytest.raises(OfflineRLError, match="steps/next/reward changed"):
        integrity.check_for_training(fetch(ID))

    assert len(stores()) == 1 and not Path("out").exists()


@pytest.mark.parametrize("large", [False, True])
def test_training_checks_all_of_a_small_store_and_the_structure_of_any(monkeypatch, capfd, large):
    write_minari()
    store, missed = fetch(ID), set()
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


@pytest.mark.parametrize("steps", [1, 3], ids=["shorter", "as long"])
def test_store_replaced_while_it_is_copied_is_noticed(steps):
    write_minari()
    reading = read_episodes(fetch(ID), range(2))
    next(reading)
    rewrite_source([episode(steps, 7), episode(steps, 8)])
    fetch(ID, force=True)
    with pytest.raises(OfflineRLError, match="replaced or removed while"):
        list(reading)


def test_copies_say_what_their_source_dropped(cli):
    write_minari([episode(rewards=np.array([1, np.nan, 1]))])
    cli("fetch", ID, "--drop-invalid").ok()
    (note,) = cli("mix", ID, "--name", "lab/copy", "--json").json()["notes"]
    assert note.startswith(f"from {ID}") and "NaN" in note
    assert "no transitions (1) are left out" in cli("export-dataset", "lab/copy").ok().err
    assert "NaN" in minari.load_dataset("lab/copy-v0").storage.metadata["description"]


def test_small_return_keeps_its_digits(cli):
    write_minari([episode(1, rewards=np.array([0.013]))])
    assert "mean return 0.0130," in cli("fetch", ID).ok().out


def test_reference_scores_in_the_wrong_order_are_not_used(cli):
    edit_metadata(write_minari(), ref_min_score=9, ref_max_score=0)
    assert "no score is normalised" in cli("fetch", ID).ok().err
    assert fetch(ID).manifest.reference is None


def test_from_hub_is_refused_for_what_cannot_be_there(cli):
    cli("fetch", EMBEDDED_ID, "--from-hub").refused("cannot be on the hub", "--force")


@pytest.mark.parametrize("kilobytes", [4, 16, 300, 3000])
def test_export_onto_a_full_disk_gives_one_message_and_leaves_nothing(cli, tmp_path, kilobytes):
    fetch(EMBEDDED_ID)
    with small_disk(tmp_path / "disk", kilobytes) as disk:
        result = cli("export-dataset", EMBEDDED_ID, "--out", disk / "new")
        assert result.refused("No space left", "Free some space") == result.err.splitlines()[-1]
        assert everything_in(disk) == {}


def test_export_past_a_file_size_limit_gives_one_message_and_leaves_nothing():
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))

    fetch(EMBEDDED_ID)
    result = run("export-dataset", EMBEDDED_ID, "--out", "out", preexec_fn=limit_file_size)
    result.refused("File too large")
    assert "Exception" not in result.err and everything_in(Path.cwd()) == {}


@pytest.fixture
def slow_log():
    """Its many short episodes keep a command busy for long enough to interrupt it."""
    rows = np.arange(6000, dtype=np.float32)[:, None]
    np.savez("log.npz", observations=rows, actions=np.sin(rows), rewards=rows[:, 0], terminals=rows[:, 0] % 3 == 2)
    return "log.npz"


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL], ids=["terminated", "killed"])
def test_ended_import_leaves_no_scratch_past_the_next_command(cli, slow_log, ending):
    with started("import", slow_log, "--name", "lab/log") as process:
        wait_until(lambda: list(home().glob("staging/*/new")), every=0.002)
        process.send_signal(ending)
        assert ended(process).code == -ending
    assert bool(everything_in(home() / "staging")) == (ending == signal.SIGKILL)

    cli("list").ok()

    assert everything_in(home() / "staging") == {} and stores() == []


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL], ids=["terminated", "killed"])
def test_ended_export_leaves_no_scratch_past_the_next_one(cli, slow_log, ending):
    cli("import", slow_log, "--name", "lab/log").ok()
    write_minari()
    with started("export-dataset", "lab/log", "--out", "out", fresh=True) as process:  # Its pipes wait for its child.
        (scratch,) = wait_until(lambda: list(Path("out").glob(".export-*/dataset/data/*.hdf5")))
        cli("export-dataset", ID, "--out", "out").ok()
        assert scratch.exists()
        process.send_signal(ending)
        assert ended(process).code == -ending
    assert scratch.exists() == (ending == signal.SIGKILL)

    cli("export-dataset", ID, "--name", "test/second-v0", "--out", "out").ok()

    assert [path.name for path in Path("out").iterdir()] == ["test"]


def test_scratch_in_use_stays_and_a_download_stays_for_a_week(cli):
    for name, modified in (("recent", None), ("forgotten", (0, 0))):
        (folder := home() / "staging" / name / "download").mkdir(parents=True)
        os.utime(folder, modified)
    with staging("busy") as scratch:
        (scratch / "work").mkdir()
        cli("list").ok()
        assert set(everything_in(home() / "staging")) == {"recent", "recent/download", "busy", "busy/work"}


def code_rows_as_jpeg(folder, name):
    """As Minari 0.5.3 did to every uint8 array of two or three dimensions."""
    with h5py.File(folder / "main_data.hdf5", "a") as file:
        frames = []
        for row in file["episode_0"].pop(name)[()]:
            Image.fromarray(row).save(buffer := io.BytesIO(), format="JPEG")
            frames.append(np.frombuffer(buffer.getvalue(), np.uint8))
        ragged = len(set(map(len, frames))) > 1
        file["episode_0"].create_dataset(name, data=frames, dtype=h5py.vlen_dtype(np.uint8) if ragged else None)


@pytest.mark.parametrize("highest", [1, 256], ids=["equal sizes", "ragged"])
def test_vectors_saved_as_jpeg_are_refused_for_that_reason(cli, highest):
    observations = np.random.default_rng(0).integers(highest, size=(4, 24), dtype=np.uint8)
    folder = write_minari([episode(observations=observations)], observation_space=spaces.Box(0, 255, (24,), np.uint8))
    code_rows_as_jpeg(folder, "observations")
    cli("fetch", ID).refused("observations that Minari 0.5.3", "JPEG", "Record the dataset again")


def test_small_grids_and_infos_saved_as_jpeg_are_named(cli):
    grids, infos = np.ones((4, 7, 7, 3), np.uint8), {"labels": np.ones((4, 5), np.uint8)}
    space = spaces.Box(0, 255, (7, 7, 3), np.uint8)
    folder = write_minari([episode(observations=grids, infos=infos)], observation_space=space)
    for name in ("observations", "infos/labels"):
        code_rows_as_jpeg(folder, name)

    said = cli("fetch", ID, "--infos").ok().err

    assert "observations were saved as JPEG" in said and "labels: left out" in said
