import json
import os
import resource
import shutil
from pathlib import Path

import numpy as np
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
from tests.support.commands import SMALL, run
from tests.support.datasets import ID, episode, write_minari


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

    assert isinstance(buffer, ReplayBuffer)
    assert len(buffer) == 40_000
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

    offline_rl.verify(ID)
    assert offline_rl.load(ID)[:]["observation"].any()
    assert not any(path.stat().st_mode & 0o222 for path in fetch(ID).path.rglob("*.*"))


def test_store_is_a_plain_memory_mapped_tensordict():
    write_minari()
    steps = TensorDict.load_memmap(fetch(ID).path / "steps", mode="r")
    assert isinstance(steps["action"], MemoryMappedTensor)
    assert steps.batch_size == (6,)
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
    path = fetch(ID).path / name
    path.chmod(0o644)
    damage(path)

    with pytest.raises(offline_rl.OfflineRLError, match=f"offline-rl fetch {ID} --force"):
        offline_rl.load(ID)

    cli("fetch", ID, "--force").ok()
    assert len(offline_rl.load(ID)) == 6


def test_store_of_a_later_format_asks_for_an_upgrade(cli):
    write_minari()
    path = fetch(ID).path / "manifest.json"
    path.chmod(0o644)
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 99}))
    cli("fetch", ID).refused("format version 99", "Upgrade")


def test_replacing_a_store_leaves_its_readers_whole():
    folder = write_minari()
    reader = offline_rl.load(ID)
    shutil.rmtree(folder.parent)
    write_minari([episode(2, 7)])

    assert fetch(ID, force=True, yes=True).manifest.transitions == 2
    assert reader[:]["observation"][:, 0].tolist() == [0, 0, 0, 1, 1, 1]


@pytest.mark.slow
@pytest.mark.skipif(bool(torch.version.cuda), reason="a CUDA build of torch needs more than the limit by itself")
def test_store_larger_than_the_memory_limit_trains():
    """Its two observation columns take 512 MiB each, which a copy or a private map would add to the process."""
    rows = 2**15
    limit = 900 * 2**20
    observations = np.broadcast_to(np.arange(rows, dtype=np.float32)[:, None], (rows, 4096))
    facts = offline_rl.import_arrays(
        ID,
        observations=observations,
        actions=observations[:, :1] + 0.5,
        rewards=np.ones(rows),
        terminations=np.arange(rows) % 64 == 63,
    )
    assert sum(path.stat().st_size for path in Path(facts["path"]).rglob("*.memmap")) > limit

    def limit_memory():
        resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))

    assert (
        run("train", "iql", "--dataset", ID, *SMALL, "steps=5", "--json", preexec_fn=limit_memory).json()["step"] == 5
    )
    run("remove", ID, "--yes").ok()
