import os
import shutil

import numpy as np
import pytest

import offline_rl
from offline_rl._core.errors import OfflineRLError
from offline_rl._schema.dataset_ids import EMBEDDED_ID
from offline_rl._sources import d4rl
from offline_rl._sources.catalogue import official_ids
from offline_rl._sources.fetch import fetch, reopen
from tests.support.datasets import ID, edit_metadata, episode, imported, rewrite_source, write_minari


def test_changed_source_is_named_before_and_when_it_is_converted(cli):
    folder = write_minari()
    old = cli("fetch", ID, "--json").json()["fingerprint"]
    assert " changed" not in cli("fetch", ID).err + cli("fetch", ID, "--force").err
    edit_metadata(folder, ref_min_score=0, ref_max_score=9)
    assert "The reference scores of test/data-v0 changed" in cli("fetch", ID, "--force").err
    rewrite_source([episode(2, 7)])

    kept = cli("fetch", ID, "--json")
    replaced = cli("fetch", ID, "--force", "--yes", "--json")

    assert kept.json()["fingerprint"] == old
    assert "has changed since it was converted" in kept.err
    assert f"was {old[:12]} and is now {replaced.json()['fingerprint'][:12]}" in replaced.err


def test_removed_store_is_fetched_again_or_said_to_be_removed(cli):
    folder = write_minari()
    cli("mix", ID, "--name", "lab/own").ok()
    fetched = fetch(ID).manifest
    own = fetch("lab/own").manifest
    cli("remove", ID, "lab/own", "--yes").ok()
    assert reopen(fetched).manifest.fingerprint == fetched.fingerprint

    shutil.rmtree(folder)
    cli("remove", ID, "--yes").ok()
    for manifest, fix in ((fetched, "Put the Minari dataset back"), (own, "repeat the command that made it")):
        with pytest.raises(OfflineRLError, match=f"was removed.*{fix}") as raised:
            reopen(manifest)
        assert "network" not in str(raised.value)


def test_from_hub_is_refused_for_what_cannot_be_there(cli):
    cli("fetch", EMBEDDED_ID, "--from-hub").refused("cannot be on the hub", "--force")


def test_d4rl_name_gets_its_successor_and_a_plain_word(cli):
    write_minari(dataset_id="mujoco/hopper/medium-v0")

    result = cli("fetch", "hopper-medium-v2", "--json")

    assert result.json()["dataset_id"] == "mujoco/hopper/medium-v0"
    assert "not the same data" in result.err
    assert fetch("hopper-medium-v2").manifest.reference is None
    cli("fetch", "hopper-medium-replay-v2").refused("no Minari successor", "offline-rl import")
    cli("fetch", "hoper-medium-v2").refused("Did you mean 'hopper-medium-v2'")
    assert {entry.successor for entry in d4rl.entries().values()} - {None} <= set(official_ids())


@pytest.mark.parametrize(
    "dataset_id", ["../x-v0", "/etc/x-v0", "a//b-v0", "a/./b", "a b", "", "a\\b", "a+b", "x" * 201, "a\n"]
)
def test_id_never_leads_outside_the_store(cli, dataset_id):
    cli("fetch", dataset_id).refused("not a dataset ID")
    assert not os.path.lexists(os.environ["OFFLINE_RL_HOME"])


def test_converting_again_keeps_the_infos():
    write_minari([episode(infos={"clock": np.arange(4)})])
    offline_rl.fetch(ID, infos=True)
    offline_rl.fetch(ID, force=True)
    assert offline_rl.info(ID).infos == (("clock",),)


def test_one_refused_name_leaves_the_other_stores_alone(cli):
    write_minari()
    manifest = fetch(ID).path / "manifest.json"
    before = manifest.stat()

    cli("fetch", ID, imported("own"), "--force").refused("own is your own data")

    assert os.path.samestat(manifest.stat(), before)
