"""Small files of invented values, laid out as other tools lay theirs out."""

import shlex

import pytest

from tests.support.logs import LOGS, column, faults, imported, stored

# Episodes, transitions, terminations and the sum of the rewards.
TOTALS = {
    "done-and-terminal.npz --terminated done --truncated terminal": (4, 15, 2, 17),
    "sb3-part-filled.npz": (3, 12, 2, 12),
    "sb3-two-envs.npz": (6, 24, 4, 24),
    "tianshou-part-filled.hdf5": (3, 12, 2, 12),
    "tianshou-part-filled.hdf5 --observation _meta/obs --action _meta/act --reward _meta/rew": (3, 12, 2, 12),
    "obs-after-action.hdf5": (3, 12, 3, 3),
    "numbered-episodes.hdf5 --reward none": (3, 12, 0, 0),
    "reward-named-r.npz": (3, 12, 3, 12),
    "reward-named-r.npz --reward r": (3, 12, 3, 12),
    "exorl-episodes --episode file --row-layout arrival": (3, 12, 1, 12),
    "dreamer-episodes": (3, 12, 1, 12),
    "item-ids.csv --observation age --action item_id --reward click --row-layout one-step": (80, 80, 80, 8),
    "lerobot-success": (3, 14, 2, 2),
    "sticky-not-reset.npz": (30, 300, 0, 150),
    "robomimic-masks.hdf5 --split train": (3, 18, 9, 9),
    "action-copies-state.npz --reward none": (3, 27, 0, 0),
    "traj-groups.h5": (3, 12, 1, 12),
    "npz-one-more-obs": (3, 12, 3, 12),
    "rllib-batch-lines.json": (3, 12, 3, 12),
    "tag-time-value.csv --observation temp --action valve --reward=-power": (1, 5, 0, -12),
    "two-rates --observation temp --action valve --reward=-temp --fill-forward 3": (1, 8, 0, -198),
    "no-header.xlsx --columns t,action,obs --reward none": (1, 5, 0, 0),
    "replay.zarr --reward none": (3, 9, 0, 0),
    "steps.mat": (3, 12, 3, 12),
    "steps.sqlite": (3, 12, 3, 12),
}
REFUSALS = {
    "rllib-packed-obs.json": "output_compress_columns=[]",
    "done-and-terminal.npz": "`--terminated done --truncated terminal`",
    "lerobot-short-video": "to_timestamp is 0.4 s",
    "no-header.xlsx": "--columns",
}


def run(cli, command):
    name, *flags = shlex.split(command)
    return imported(cli, LOGS / "other-tools" / name, *flags)


@pytest.mark.parametrize("command", TOTALS)
def test_file_has_its_true_totals(cli, command):
    facts = run(cli, command).json()
    terminations = sum(column("next/terminated"))
    assert (facts["episodes"], facts["transitions"], terminations, stored().manifest.reward_sum) == TOTALS[command]


@pytest.mark.parametrize("command", REFUSALS)
def test_file_in_doubt_is_refused(cli, command):
    run(cli, command).refused(REFUSALS[command])


def test_liberos_first_action_is_the_one_after_its_first_observation(cli):
    run(cli, "obs-after-action.hdf5").ok()
    assert column("action")[0] == pytest.approx(0.37)


def test_real_jumps_are_no_fault_where_next_observations_are_true(cli):
    assert not faults(run(cli, "sticky-not-reset.npz"))


def test_action_that_copies_the_observation_is_a_fault(cli):
    assert "equals the observation in all 30 rows" in faults(run(cli, "action-copies-state.npz --reward none"))
