import os
import resource
import signal
from pathlib import Path

import minari
import numpy as np
import pytest

import offline_rl
from offline_rl._schema.dataset_ids import EMBEDDED_ID
from offline_rl._sources.fetch import fetch
from tests.support.commands import ended, run, started, wait_until
from tests.support.datasets import ID, episode, imported, slow_log, stores, with_offset, write_minari
from tests.support.disks import everything_in, small_disk


def test_export_says_what_minari_cannot_hold(cli):
    said = (
        cli("export-dataset", imported("log", coding=with_offset(5e6), has_rewards=False, has_propensities=True))
        .ok()
        .err
    )
    description = minari.load_dataset("log-v0").storage.metadata["description"]
    for words in ("'east' is stored less 5000000", "no rewards", "propensities are left out"):
        assert words in said
        assert words in description


@pytest.mark.parametrize("kilobytes", [4, 16, 300, 3000])
def test_export_onto_a_full_disk_gives_one_message_and_leaves_nothing(cli, tmp_path, kilobytes):
    fetch(EMBEDDED_ID)
    with small_disk(tmp_path / "disk", kilobytes) as disk:
        result = cli("export-dataset", EMBEDDED_ID, "--out", disk / "new")
        assert result.refused("No space left", "Free some space") == result.err.splitlines()[-1]
        assert everything_in(disk) == {}


@pytest.mark.slow
def test_export_past_a_file_size_limit_gives_one_message_and_leaves_nothing():
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))

    fetch(EMBEDDED_ID)
    result = run("export-dataset", EMBEDDED_ID, "--out", "out", preexec_fn=limit_file_size)
    result.refused("File too large")
    assert "Exception" not in result.err
    assert everything_in(Path.cwd()) == {}


@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL], ids=["terminated", "killed"])
def test_ended_export_leaves_no_scratch_past_the_next_one(cli, ending):
    cli("import", slow_log(), "--name", "lab/log").ok()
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


def test_existing_dataset_is_refused_before_anything_is_converted(cli):
    before = everything_in(write_minari().parent)

    cli("export-dataset", ID).refused("already exists")

    assert stores() == []
    assert everything_in(Path(os.environ["MINARI_DATASETS_PATH"], ID)) == before


def test_each_part_of_a_split_episode_ends_with_its_own_last_info():
    write_minari([episode(4, rewards=np.array([1, np.nan, 1, 1]), infos={"clock": np.arange(5)})])
    offline_rl.fetch(ID, infos=True, drop_invalid=True)

    exported = offline_rl.export_dataset(ID, name="lab/split")

    assert [part.infos["clock"].tolist() for part in minari.load_dataset(exported.dataset_id)] == [[0, 1], [2, 3, 4]]
