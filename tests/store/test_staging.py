import os
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import offline_rl
from offline_rl._core.paths import home
from offline_rl._schema.dataset_ids import EMBEDDED_ID
from offline_rl._sources.fetch import fetch
from offline_rl._store.staging import staging
from tests.support.commands import ended, run, started, wait_until
from tests.support.datasets import ID, episode, graded, imported, rewrite_source, slow_log, stores, write_minari
from tests.support.disks import everything_in, make_read_only, small_disk


@pytest.mark.parametrize("fate", ["gone", "changed"])
def test_only_copy_is_removed_only_with_yes(cli, fate):
    folder = write_minari()
    write_minari(dataset_id="test/other-v0")
    cli("fetch", ID, "test/other-v0").ok()
    shutil.rmtree(folder.parent)
    if fate == "changed":
        write_minari([episode(2, 7)])

    cli("remove", "test/other-v0", ID).refused("only copy", f"has {fate}", "--yes")

    assert len(stores()) == 2
    cli("remove", "test/other-v0", ID, "--yes").ok()
    assert stores() == []


def test_remove_on_a_read_only_home_says_so(cli, tmp_path):
    write_minari()
    with small_disk(tmp_path / "home", 1024) as disk:
        cli("fetch", ID).ok()
        make_read_only(disk)
        assert "OFFLINE_RL_HOME" not in cli("remove", ID).refused(f"Cannot remove {ID}", "read-only", "write access")
        assert cli("verify", ID, "--json").json()["whole"]
        assert ID in cli("list").ok().out


def test_store_moved_to_another_disk_is_never_written_through_its_link(cli, tmp_path):
    write_minari()
    path = fetch(ID).path
    moved = tmp_path / "moved"
    path.symlink_to(path.rename(moved))
    before = everything_in(moved)

    assert "Only the link is removed" in cli("remove", ID).ok().err

    assert cli("fetch", ID, "--json").json()["reward_sum"] == 6
    assert everything_in(moved) == before


@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL], ids=["terminated", "killed"])
def test_ended_import_leaves_no_scratch_past_the_next_command(cli, ending):
    with started("import", slow_log(), "--name", "lab/log") as process:
        wait_until(lambda: list(home().glob("staging/*/new")), every=0.002)
        process.send_signal(ending)
        assert ended(process).code == -ending
    assert bool(everything_in(home() / "staging")) == (ending == signal.SIGKILL)

    cli("list").ok()

    assert everything_in(home() / "staging") == {}
    assert stores() == []


def test_scratch_in_use_stays_and_a_download_stays_for_a_week(cli):
    for name, modified in (("recent", None), ("forgotten", (0, 0))):
        folder = home() / "staging" / name / "download"
        folder.mkdir(parents=True)
        os.utime(folder, modified)
    with staging("busy") as scratch:
        (scratch / "work").mkdir()
        cli("list").ok()
        assert set(everything_in(home() / "staging")) == {"recent", "recent/download", "busy", "busy/work"}


# Forks a fetch that kills itself at its nth file operation, for every n, and fetches again after each.
KILL_EVERYWHERE = """
import itertools, os, signal, sys
import offline_rl._sources.minari_reader, tensordict
from offline_rl._sources.fetch import fetch
from offline_rl._store.store import Store, store_path
from offline_rl._store.integrity import require_whole

dataset_id, replacing, root = sys.argv[1], sys.argv[2] == "True", os.environ["OFFLINE_RL_HOME"]
for point in itertools.count(1):
    os.environ["OFFLINE_RL_HOME"] = home = f"{root}/{point}"
    if replacing:
        fetch(dataset_id)
    if not (child := os.fork()):
        seen = itertools.count(1)
        def hook(event, arguments):
            if event.startswith(("open", "os.", "shutil.")) and event != "os.kill" and next(seen) == point:
                os.kill(os.getpid(), signal.SIGKILL)
        sys.addaudithook(hook)
        fetch(dataset_id, force=True)
        os._exit(0)
    survived = os.waitpid(child, 0)[1] == 0
    if store_path(dataset_id).exists():
        require_whole(Store.open(store_path(dataset_id)))
    assert fetch(dataset_id).manifest.reward_sum == 6, point
    if survived:
        print(point)
        break
"""


@pytest.mark.slow
@pytest.mark.parametrize("replacing", [False, True])
def test_fetch_killed_at_any_point_leaves_nothing_that_looks_whole(replacing):
    write_minari()
    command = [sys.executable, "-c", KILL_EVERYWHERE, ID, str(replacing)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert result.returncode == 0, result.stderr[-2000:]
    assert int(result.stdout) > 50


@pytest.mark.slow
def test_fetch_out_of_space_leaves_nothing_and_the_next_succeeds():
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))

    run("fetch", EMBEDDED_ID, preexec_fn=limit_file_size).refused("Free some space", "OFFLINE_RL_HOME")

    assert stores() == []
    assert not list(Path(os.environ["OFFLINE_RL_HOME"]).glob("staging/*"))
    assert run("fetch", EMBEDDED_ID, "--json").json()["transitions"] == 40_000


@pytest.mark.parametrize("flag", ["--force", "--infos"])
def test_fetch_replaces_the_only_copy_only_with_yes(cli, flag):
    write_minari()
    before = everything_in(fetch(ID).path)
    rewrite_source([episode(2, 7)])

    cli("fetch", ID, flag).refused("only copy", "has changed", "--yes")

    assert everything_in(fetch(ID).path) == before
    assert cli("fetch", ID, flag, "--yes", "--json").json()["transitions"] == 2


@pytest.mark.parametrize("command", [["mix", "lab/graded-v0"], ["collect", "--env", "CartPole-v1", "--episodes", 1]])
def test_imported_data_is_replaced_only_with_yes(cli, command):
    graded("lab/graded-v0", [1])
    before = everything_in(fetch(imported("log")).path)

    cli(*command, "--name", "log", "--force").refused("only copy", "--yes")

    assert everything_in(fetch("log").path) == before
    assert "The content of log changed" in cli(*command, "--name", "log", "--force", "--yes").ok().err


def test_mixture_is_replaced_freely_only_while_its_sources_last(cli):
    graded("lab/graded-v0", [1, 2, 3, 4])
    cli("mix", "lab/graded-v0", "--best", "25%", "--name", "top").ok()
    cli("mix", "lab/graded-v0", "--best", "50%", "--name", "top", "--force").ok()
    cli("remove", "lab/graded-v0").ok()

    cli("mix", "top", "--best", "50%", "--name", "top", "--force").refused("lab/graded-v0, has gone or changed")

    assert fetch("top").array("episodes/return").tolist() == [3, 4]


def test_random_recording_is_replaced_with_force_alone():
    offline_rl.collect("random", env="CartPole-v1", episodes=1)
    assert offline_rl.collect("random", env="CartPole-v1", episodes=2, force=True).episodes == 2
