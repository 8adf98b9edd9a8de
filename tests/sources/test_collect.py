import minari
import pytest

from tests.support.commands import SMALL


@pytest.mark.parametrize("environment", ["Pendulum-v1", pytest.param("PointMaze_UMaze-v3", marks=pytest.mark.slow)])
def test_collected_data_trains_evaluates_and_opens_in_minari(cli, environment):
    facts = cli("collect", "--env", environment, "--name", "lab/random", "--steps", 301, "--json").json()
    assert facts["episodes"] == 2
    for name in ("cql", "bc", "td3bc", "rebrac", "calql", "iql"):
        result = cli("train", name, "--dataset", "lab/random", *SMALL, "steps=3", "--out", name, "--json").json()
        assert cli("eval", name, "--json").json()["mean_return"] == result["mean_return"] is not None

    replay = cli(
        "collect", "--run", "iql", "--noise", 0, "--seed", 1_000_000, "--episodes", 2, "--name", "lab/own", "--json"
    )
    assert replay.json()["returns"]["mean"] == pytest.approx(result["mean_return"], rel=1e-4)

    dataset = minari.load_dataset(cli("export-dataset", "lab/random", "--json").json()["dataset_id"])
    assert "lab/random-v0" in minari.list_local_datasets()
    assert dataset.total_steps == facts["transitions"]
    simulator = dataset.recover_environment()
    simulator.reset(seed=0)
    assert [simulator.step(action)[1] for action in dataset[0].actions] == pytest.approx(dataset[0].rewards, rel=1e-6)
    assert abs(dataset[0].actions).max() == pytest.approx(simulator.action_space.high[0], rel=0.05)
    cli("export-dataset", "lab/random").refused("already exists")
