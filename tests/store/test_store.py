import json
import os
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from tensordict import MemoryMappedTensor, TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torchrl.data import ReplayBuffer, SliceSampler
from torchrl.modules import MLP, ProbabilisticActor, TanhNormal, ValueOperator
from torchrl.objectives import CQLLoss, IQLLoss, SoftUpdate

import offline_rl
from offline_rl._schema.dataset_ids import EMBEDDED_ID
from offline_rl._sources.fetch import fetch
from offline_rl._store.writer import changed_columns
from tests.support.commands import run
from tests.support.datasets import ID, episode, stores, write_minari


@pytest.mark.parametrize("kind", [CQLLoss, IQLLoss])
def test_torchrls_losses_train_on_the_buffer(kind):
    buffer = offline_rl.load(EMBEDDED_ID, batch_size=32)
    head = TensorDictModule(torch.nn.Sequential(MLP(11, 6), NormalParamExtractor()), ["observation"], ["loc", "scale"])
    actor = ProbabilisticActor(head, ["loc", "scale"], distribution_class=TanhNormal)
    critic = ValueOperator(MLP(14, 1), ["observation", "action"])
    loss = (
        CQLLoss(actor, critic, target_entropy=-3)
        if kind is CQLLoss
        else IQLLoss(actor, critic, ValueOperator(MLP(11, 1)))
    )
    SoftUpdate(loss, tau=0.005)

    losses = loss(buffer.sample())
    losses["loss_qvalue"].backward()

    assert isinstance(buffer, ReplayBuffer) and len(buffer) == 40_000
    assert all(value.isfinite().all() for value in losses.values())
    assert all(weight.grad.any() for weight in loss.qvalue_network_params.values(True, True))


def test_torchrls_slice_sampler_stays_inside_episodes():
    write_minari([episode(5, n) for n in range(4)])
    slices = (
        offline_rl.load(ID, batch_size=300, sampler=SliceSampler(slice_len=3)).sample()["observation"].view(100, 3, 2)
    )
    assert (slices.diff(dim=1) == torch.tensor([0, 1])).all()


def test_writes_never_reach_the_store():
    write_minari()
    buffer = offline_rl.load(ID)
    with pytest.raises(RuntimeError):
        buffer.extend(buffer[:2])
    buffer.storage[:]["observation"].zero_()

    assert changed_columns(fetch(ID)) == []
    assert offline_rl.load(ID)[:]["observation"].any()
    assert not any(path.stat().st_mode & 0o222 for path in fetch(ID).path.rglob("*.*"))


def test_store_is_a_plain_memory_mapped_tensordict():
    write_minari()
    steps = TensorDict.load_memmap(fetch(ID).path / "steps", mode="r")
    assert isinstance(steps["action"], MemoryMappedTensor) and steps.batch_size == (6,)
    assert steps["next", "reward"].sum() == 6


def test_fingerprint_follows_content_alone():
    write_minari(dataset_id="aa/same-v0", description="one")
    write_minari(dataset_id="bb/same-v0", description="two")
    write_minari([episode(3, 0), episode(3, 1, end="truncated")], "cc/other-v0")
    first, second, other = (fetch(name).manifest.fingerprint for name in ("aa/same-v0", "bb/same-v0", "cc/other-v0"))
    assert first == second != other


@pytest.mark.parametrize(
    "name", ["steps/action.memmap", "steps/next/reward.memmap", "steps/next/meta.json", "manifest.json"]
)
@pytest.mark.parametrize("damage", [Path.unlink, lambda path: os.truncate(path, 8)], ids=["deleted", "cut"])
def test_damaged_store_is_refused_and_the_advice_works(cli, name, damage):
    write_minari()
    (path := fetch(ID).path / name).chmod(0o644)
    damage(path)

    with pytest.raises(offline_rl.OfflineRLError, match=f"offline-rl fetch {ID} --force"):
        offline_rl.load(ID)

    cli("fetch", ID, "--force").ok()
    assert len(offline_rl.load(ID)) == 6


def test_store_of_a_later_format_asks_for_an_upgrade(cli):
    write_minari()
    (path := fetch(ID).path / "manifest.json").chmod(0o644)
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 99}))
    cli("fetch", ID).refused("format version 99", "Upgrade")


def test_replacing_a_store_leaves_its_readers_whole():
    folder = write_minari()
    reader = offline_rl.load(ID)
    shutil.rmtree(folder.parent)
    write_minari([episode(2, 7)])

    assert fetch(ID, force=True).manifest.transitions == 2
    assert reader[:]["observation"][:, 0].tolist() == [0, 0, 0, 1, 1, 1]


# Forks a fetch that kills itself at its nth file operation, for every n, and fetches again after each.
KILL_EVERYWHERE = """
import itertools, os, signal, sys
import offline_rl._sources.minari_reader
from offline_rl._sources.fetch import fetch
from offline_rl._store.store import Store, store_path
from offline_rl._store.writer import changed_columns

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
        assert changed_columns(Store.open(store_path(dataset_id))) == [], point
    assert fetch(dataset_id).manifest.reward_sum == 6, point
    if survived:
        print(point)
        break
"""


@pytest.mark.parametrize("replacing", [False, True])
def test_fetch_killed_at_any_point_leaves_nothing_that_looks_whole(replacing):
    write_minari()
    command = [sys.executable, "-c", KILL_EVERYWHERE, ID, str(replacing)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert result.returncode == 0, result.stderr[-2000:]
    assert int(result.stdout) > 50


def test_fetch_out_of_space_leaves_nothing_and_the_next_succeeds():
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))

    run("fetch", EMBEDDED_ID, preexec_fn=limit_file_size).refused("Free some space", "OFFLINE_RL_HOME")

    assert stores() == [] and not list(Path(os.environ["OFFLINE_RL_HOME"]).glob("staging/*"))
    assert run("fetch", EMBEDDED_ID, "--json").json()["transitions"] == 40_000
