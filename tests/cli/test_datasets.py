import numpy as np
import pytest

import offline_rl
from offline_rl._core.errors import OfflineRLError
from offline_rl._schema.dataset_ids import EMBEDDED_ID
from tests.support.datasets import ID, episode, stores, write_minari


def test_list_and_remove(cli):
    folder = write_minari()
    write_minari(dataset_id="test/other-v0")
    cli("fetch", ID).ok()
    listed = {entry["dataset_id"]: (entry["where"], entry["transitions"]) for entry in cli("list", "--json").json()}
    assert listed == {ID: ("store", 6), EMBEDDED_ID: ("embedded", 40_000), "test/other-v0": ("Minari folder", 6)}

    assert cli("remove", ID, "--json").json()["bytes"] > 0

    assert stores() == []
    assert folder.exists()
    for command in ("info", "verify", "remove"):
        cli(command, "test/dta-v0").refused(f"Did you mean '{ID}'")
        cli(command, "../home").refused("not a dataset ID")
    cli("info", "mujoco/hoper/expert-v0").refused("Did you mean 'mujoco/hopper/expert-v0'")


def test_small_return_keeps_its_digits(cli):
    write_minari([episode(1, rewards=np.array([0.013]))])
    assert "mean return 0.0130," in cli("fetch", ID).ok().out


def test_functions_return_what_their_commands_print(cli):
    write_minari()

    dataset = offline_rl.fetch(ID)
    details = offline_rl.info(dataset)

    assert (str(dataset), dataset.transitions, dataset.returns.mean) == (ID, 6, 3)
    assert dict(dataset) == cli("fetch", ID, "--json").json()
    assert cli("info", ID, "--json").json().items() <= dict(details).items()
    assert details.episode_returns == [3, 3]
    assert offline_rl.verify(dataset) == dataset
    assert [listed.where for listed in offline_rl.list_datasets("test/")] == ["store"]
    assert [removed.dataset_id for removed in offline_rl.remove(dataset)] == [ID]


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: offline_rl.collect("a"), "Pass one of"),
        (lambda: offline_rl.collect("a", env="CartPole-v1", episodes=0), "1 or more"),
        (lambda: offline_rl.collect("a", env="CartPole-v1", noise=0.1), "applies to a trained policy"),
        (lambda: offline_rl.mix([], "a"), "at least one ID"),
        (lambda: offline_rl.mix(ID, "a", best=0), "not a share"),
        (lambda: offline_rl.mix(ID, "a", episodes=1.5), "whole number"),
    ],
    ids=range(6),
)
def test_bad_argument_of_a_function_gets_a_message(call, words):
    with pytest.raises(OfflineRLError, match=words):
        call()
