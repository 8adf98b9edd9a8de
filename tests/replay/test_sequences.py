"""Sequences, chunks and notes, against plain loops over the steps."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import offline_rl
from offline_rl._core.batch import BatchSpec, as_tensordict
from offline_rl._policy.scalers import ActionScaler, ObservationScaler, Scalers
from offline_rl._replay.online_buffer import OnlineBuffer, Step
from offline_rl._replay.sampling import Pool, RememberingSampler
from offline_rl._replay.transitions import BatchOptions, Transitions
from offline_rl._schema.spaces import SpaceField
from tests.support import oracle
from tests.support.commands import tiny

EPISODES = st.lists(st.tuples(st.integers(1, 6), st.booleans()), min_size=1, max_size=6)


def played(episodes, spec, size=100):
    """An observation is (episode, t). An action is its row's number over 100, and a reward that number plus 1."""
    observations = ObservationScaler([SpaceField(kind="box", shape=(2,))])
    actions = ActionScaler([SpaceField(kind="box", shape=(1,), low=(-1,), high=(1,))])
    options = BatchOptions(0.5, n_step=spec.chunk, longest_n_step=spec.chunk, spec=spec)
    experience = OnlineBuffer(Scalers(observations, actions), options, size, Path(tempfile.gettempdir()))
    steps = []
    for number, (length, terminates) in enumerate(episodes):
        for t in range(length):
            ends = t == length - 1
            row = len(steps)
            steps.append(
                Step(
                    [[number, t]],
                    [[row / 100]],
                    row + 1,
                    ends and terminates,
                    ends and not terminates,
                    [[number, t + 1]],
                )
            )
            experience.remember(steps[-1])
    return experience, steps


@given(EPISODES, st.integers(1, 9), st.integers(1, 40), st.booleans())
def test_sequences_run_through_the_episodes_that_may_be_trained_on(episodes, length, size, hold_out):
    data, steps = played(episodes, BatchSpec(sequence=length), 100 if hold_out else size)
    rows = list(range(len(steps)))[-data.count :]
    if hold_out:
        rows = [row for row in rows if steps[row].observation[0][0] % 2 == 0]
        data = Transitions(data.columns, data.scalers, data.options, torch.tensor(rows))
    batch = data.batch(torch.tensor(rows))
    for index in range(len(rows)):
        expected = []
        for place in range(index, index + length):
            step = steps[row := rows[place % len(rows)]]
            if expected and (step.observation[0][1] == 0 or row == rows[0]):
                expected.append([*step.observation[0], 0, 0, False, True, False])
            flags = step.terminated, not expected, step.terminated or step.truncated
            expected.append([*step.next_observation[0], *step.action[0], step.reward, *flags])
        keys = ("observation", "action", "reward", "terminated", "is_first", "is_last")
        np.testing.assert_allclose(torch.cat([batch[key][index] for key in keys], dim=1), expected[:length], atol=1e-6)
    members = data.batch(torch.tensor([rows, rows[::-1]]))
    assert all(torch.equal(members[key], torch.stack([values, values.flip(0)])) for key, values in batch.items())


def test_chunk_holds_the_next_actions_and_next_spans_them():
    batch = played([(4, True), (2, False)], BatchSpec(chunk=3))[0].batch(torch.tensor([0, 2, 4]))
    np.testing.assert_allclose(100 * batch["action"], [[0, 1, 2], [2, 3, 3], [4, 5, 5]], atol=1e-4)
    assert batch["chunk_mask"].sum(dim=1).tolist() == [3, 2, 2]
    assert batch["next.observation"].tolist() == [[0, 3], [0, 4], [1, 2]]
    assert batch["next.reward"].flatten().tolist() == [1 + 2 / 2 + 3 / 4, 3 + 4 / 2, 5 + 6 / 2]
    assert batch["next.discount"].flatten().tolist() == [1 / 8, 0, 1 / 4]


def test_chunked_cloning_leaves_out_padding_and_takes_each_chunk_in_turn():
    algorithm = oracle.build("bc", action_chunk=2)
    seen = oracle.batches()[0]["observation"]
    chunks = algorithm.actor(seen).detach()
    mask = torch.tensor([[True, True]] * 4 + [[True, False]] * 5)
    batch = as_tensordict(
        {"observation": seen, "action": chunks + torch.tensor([1, 1, 1, 3, 3, 3]), "chunk_mask": mask}
    )
    assert algorithm.losses(batch, None)[0]["actor_loss"].item() == pytest.approx((9 * 1 + 4 * 9) / 13)
    state = algorithm.actor.initial_state(1)
    for step in range(5):
        action, state = algorithm.actor.step(seen[step, None], None, state, None, False)
        oracle.assert_same(action[0], chunks[step - step % 2].view(2, -1)[step % 2])


def test_chunks_are_refused_where_they_mean_nothing(cli):
    cli("train", *tiny("bc", discrete=True), "action_chunk=2").refused("action_chunk=1")
    cli("train", *tiny("fql"), "action_chunk=2", "n_step=3").refused("n_step=1")
    with pytest.raises(offline_rl.OfflineRLError, match="fixed keys"):
        BatchSpec(sequence=2, window=2)


def test_notes_stay_with_their_rows_until_the_ring_replaces_them():
    spec = BatchSpec(("reward",), window=2, notes=1)
    data, steps = played([(5, True), (4, False)], spec, size=6)
    sampler = RememberingSampler([Pool(data, 50, 6)], spec)
    first = sampler.uniform(oracle.random())
    # Only first steps get a note. The same rows also come second in other windows, with no change.
    sampler.keep(first["notes"], first["reward"] * torch.tensor([1, 0]).view(2, 1))
    data.remember(steps[0]._replace(reward=77))
    sampler.admit(np.array([9 % 6]))
    (restored := RememberingSampler([Pool(data, 50, 6)], spec)).restore(sampler.state())
    second = restored.uniform(oracle.random(1))
    assert torch.equal(second["notes"], second["reward"] * (second["reward"] != 77))
    assert 77 in second["reward"]


def test_new_experience_is_drawn_by_priority_and_weights_undo_that():
    spec = BatchSpec(("reward",), priority_exponent=1)
    sampler = RememberingSampler([Pool(played([(4, True)], spec)[0], 8000, 100)], spec)
    sampler.admit(np.arange(4))
    sampler.refresh(sampler.uniform(oracle.random())["reward"])
    batch = sampler.uniform(oracle.random(1))
    shares = batch["reward"].flatten().long().bincount()[1:] / 8000
    np.testing.assert_allclose(shares, [0.1, 0.2, 0.3, 0.4], atol=0.02)
    np.testing.assert_allclose(batch["weight"], 1 / batch["reward"].flatten(), rtol=1e-6)
