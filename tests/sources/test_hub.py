import contextlib
import hashlib
import importlib.util
import os
import shutil
import socket
from pathlib import Path

import pytest

from offline_rl._core.paths import bundled
from offline_rl._runs.run import Run
from offline_rl._schema.dataset_ids import EMBEDDED_ID
from tests.support.commands import SMALL, ended, run, started, wait_until
from tests.support.datasets import ID, episode, stores, write_minari

MISSION_ID = "mujoco/hopper/expert-v0"


@pytest.fixture
def served(hub):
    return write_minari([episode(200, n) for n in range(5)], root=hub.root) / "main_data.hdf5"


def staged():
    return [path for path in Path(os.environ["OFFLINE_RL_HOME"]).glob("staging/**/*") if path.is_file()]


@pytest.mark.slow
def test_fetch_and_train_need_no_arguments_but_the_names(hub):
    # The embedded recording stands in for the official set, on this server alone.
    shutil.copytree(bundled("datasets") / EMBEDDED_ID, hub.root / MISSION_ID)

    assert "40,000 transitions" in run("fetch", MISSION_ID, fresh=True).ok().out
    hub.requests.clear()
    result = run("train", "cql", "steps=5", *SMALL, "--json", fresh=True).json()

    assert hub.requests == []
    source = Run.open(Path(result["run"])).record.dataset.source
    content = (hub.root / MISSION_ID / "data/main_data.hdf5").read_bytes()
    assert source["files"]["data/main_data.hdf5"] == hashlib.sha256(content).hexdigest()
    assert len(source["revision"]) == 40


@pytest.mark.parametrize("faults", [[500], [429], ["corrupt"], ["cut", "no-range"], ["cut"] * 7], ids=str)
@pytest.mark.slow
def test_passing_faults_are_retried(hub, served, faults):
    hub.faults = list(faults)
    assert run("fetch", ID, "--json").json()["reward_sum"] == 1000
    assert hub.faults == []
    assert staged() == []


def test_cut_download_goes_on_from_where_it_broke(hub, served):
    hub.faults = ["cut"]
    run("fetch", ID).ok()
    assert hub.downloads == [0, served.stat().st_size // 2]


@pytest.mark.parametrize(("faults", "cause"), [(["corrupt"] * 2, "checksum"), ([500] * 5, "500")], ids=str)
@pytest.mark.slow
def test_lasting_fault_stores_nothing_and_blocks_nothing(hub, served, faults, cause):
    hub.faults = list(faults)
    run("fetch", ID).refused(ID, cause)
    assert stores() == []
    assert run("fetch", ID, "--json").json()["transitions"] == 1000


@pytest.mark.parametrize("changed", [False, True])
@pytest.mark.slow
def test_killed_download_is_continued_unless_the_hub_changed(hub, served, changed):
    hub.faults = ["hang"]
    with started("fetch", ID):
        wait_until(lambda: hub.downloads and any(p.suffix == ".partial" and p.stat().st_size > 2000 for p in staged()))
    assert stores() == []
    if changed:
        shutil.rmtree(hub.root / ID)
        write_minari([episode(100, n) for n in range(5)], root=hub.root)

    assert run("fetch", ID, "--json").json()["transitions"] == (500 if changed else 1000)
    assert (hub.downloads[1] == 0) == changed
    assert staged() == []


@pytest.mark.slow
def test_eight_processes_at_once_download_and_convert_once(hub, served):
    with contextlib.ExitStack() as stack:
        processes = [stack.enter_context(started("fetch", ID, "--json")) for _ in range(8)]
        assert len({ended(process).json()["fingerprint"] for process in processes}) == 1
    assert hub.downloads == [0]


@pytest.mark.slow
def test_listed_id_without_files_is_refused(hub, served):
    hub.also_listed = ["test/ghost-v0"]
    run("fetch", "test/ghost-v0").refused("test/ghost-v0", "no files")
    served.unlink()
    run("fetch", ID).refused(ID, "main_data.hdf5 is missing")
    assert stores() == []


def test_unknown_id_gets_the_nearest(hub, served):
    run("fetch", "test/dta-v0").refused("no dataset test/dta-v0", f"Did you mean '{ID}'")
    run("fetch", "other/thing-v0").refused("no dataset other/thing-v0")


@pytest.mark.parametrize("how", ["refusing", "silent", "offline"])
@pytest.mark.slow
def test_unreachable_hub_names_the_embedded_dataset(monkeypatch, how):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        if how == "silent":
            monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{silent.getsockname()[1]}")
        if how == "offline":
            monkeypatch.setenv("HF_HUB_OFFLINE", "1")
        run("train", "cql").refused(MISSION_ID, "cannot be reached", EMBEDDED_ID)
    assert not Path("runs").exists()


@pytest.mark.parametrize("variable_set", [False, True])
@pytest.mark.slow
def test_empty_home_works_and_a_minari_copy_is_reused(hub, served, monkeypatch, variable_set):
    monkeypatch.delenv("OFFLINE_RL_HOME")
    if not variable_set:
        monkeypatch.delenv("MINARI_DATASETS_PATH")
    assert Path(run("fetch", ID, "--json").json()["path"]).is_relative_to(Path.home())

    write_minari(dataset_id="test/mine-v0", root=None if variable_set else Path.home() / ".minari/datasets")
    hub.requests.clear()
    assert run("fetch", "test/mine-v0", "--json").json()["source"]["kind"] == "minari"
    assert hub.requests == []


@pytest.mark.slow
def test_short_local_file_is_named_and_the_advice_works(hub, served):
    local = write_minari() / "main_data.hdf5"
    os.truncate(local, local.stat().st_size // 6)

    run("fetch", ID).refused("main_data.hdf5 is cut short", f"offline-rl fetch {ID} --from-hub")

    assert run("fetch", ID, "--from-hub", "--json").json()["transitions"] == 1000


@pytest.mark.slow
def test_resuming_on_changed_content_is_refused(hub, served, cli):
    first = run("fetch", ID, "--json").json()["fingerprint"]
    cli("train", "iql", "--dataset", ID, "steps=2", "--out", "run", *SMALL).ok()
    Run.open(Path("run")).set_status(state="stopped")
    shutil.rmtree(hub.root / ID)
    write_minari([episode(200, n + 1) for n in range(5)], root=hub.root)

    result = run("fetch", ID, "--force", "--json")
    second = result.json()["fingerprint"]

    assert Run.open(Path("run")).record.dataset.fingerprint == first != second
    assert f"was {first[:12]} and is now {second[:12]}" in result.err
    cli("resume", "run").refused(first[:12], second[:12])


def test_remote_list_has_sizes(hub, served):
    write_minari(dataset_id="other/deep/set-v1", root=hub.root)
    size = sum(path.stat().st_size for path in served.parent.iterdir())

    assert run("list", "--remote", "test/", "--json").json() == [{"dataset_id": ID, "where": "hub", "bytes": size}]
    assert "other/deep/set-v1" in run("list", "--remote").ok().out


def test_stale_token_is_named_and_public_data_comes_without_it(hub, served, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_expired")
    result = run("fetch", ID, "--json")
    assert result.json()["reward_sum"] == 1000
    assert "does not accept the token in HF_TOKEN" in result.err
    assert "hf_expired" not in result.err


@pytest.mark.slow
def test_private_data_needs_its_token_and_the_saved_one_is_blamed(hub, served, monkeypatch):
    hub.private = True
    hub.token = "hf_valid"
    saved = Path.home() / ".cache/huggingface/token"
    saved.parent.mkdir(parents=True)
    saved.write_text("hf_expired")

    result = run("fetch", ID)

    result.refused("needs no token")
    assert f"the token in {saved}" in result.err
    saved.write_text("hf_valid")
    assert run("fetch", ID, "--json").json()["reward_sum"] == 1000


@pytest.mark.slow
def test_rate_limits_are_waited_out_as_long_as_the_hub_says(hub, served):
    hub.limits = {"/api/": 1.9, "cursor=1": 0.9, "/resolve/": 0.9}
    hub.page_size = 1

    result = run("fetch", ID, "--json")

    assert result.json()["reward_sum"] == 1000
    waits = [line.partition("again in ")[2] for line in result.err.splitlines() if "rate limit" in line]
    assert waits == ["2 s.", "1 s.", "1 s."]


def test_rate_limit_too_long_to_wait_for_is_not_blamed_on_the_network(hub, served):
    hub.limits = {"/tree/": 3599.9}
    assert "network" not in run("fetch", ID).refused("rate limit", "Try again in 3,600 s")


@pytest.mark.parametrize(
    ("name", "value", "fix"),
    [
        ("ALL_PROXY", "socks5://me:secret@127.0.0.1:9", "pip install socksio"),
        ("https_proxy", "socks4://me:secret@127.0.0.1:9", "http://HOST:PORT"),
    ],
    ids=["socks5", "socks4"],
)
def test_unusable_proxy_is_named_without_its_password(hub, served, monkeypatch, name, value, fix):
    if "socksio" in fix and importlib.util.find_spec("socksio"):
        pytest.skip("SOCKS works here")
    for inherited in [key for key in os.environ if key.lower() in ("all_proxy", "https_proxy", "http_proxy")]:
        monkeypatch.delenv(inherited)
    monkeypatch.setenv(name, value)
    result = run("fetch", ID)
    result.refused(name, fix)
    assert "secret" not in result.err
