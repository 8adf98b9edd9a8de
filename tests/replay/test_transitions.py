import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

import offline_rl
from offline_rl._core.batch import BatchSpec, Goals, as_tensordict
from offline_rl._policy.scalers import ObservationScaler
from offline_rl._replay.columns import Columns
from offline_rl._replay.dataset import fit_scalers
from offline_rl._replay.online_buffer import OnlineBuffer, Step
from offline_rl._replay.returns import returns_to_go
from offline_rl._replay.transitions import BatchOptions, Transitions, shifted
from offline_rl._schema.spaces import SpaceField
from offline_rl._settings.resolve import resolve
from offline_rl._sources.fetch import fetch
from tests.support.datasets import ID, box, episode, write_minari
from tests.support.oracle import random


def transitions(spec=None, **overrides):
    store = fetch(ID)
    settings = resolve("iql", overrides)
    columns = Columns.of(store)
    scalers = fit_scalers(store.manifest, columns, None, settings.frame_stack, settings.normalize_observations)
    return Transitions(columns, scalers, BatchOptions.of(settings, store.manifest, spec or BatchSpec()))


def test_only_a_termination_stops_the_bootstrap():
    write_minari([episode(1, end=end) for end in ("terminated", "truncated", "both")])
    data = transitions()
    assert data.count == 3
    assert data.batch(torch.arange(3))["next.discount"].flatten().tolist() == pytest.approx([0, 0.99, 0])


@pytest.mark.parametrize(
    ("returns", "scale"),
    [((1, 10, 100), 1000 / 99), ((3990, 4000), 1000 / 4000), ((-200, -199), 1000 / 200), ((0, 0), 1)],
)
def test_automatic_reward_scale(returns, scale):
    write_minari([episode(2, end="truncated", rewards=np.full(2, value / 2)) for value in returns])
    data = transitions(reward_shift=-1)
    assert data.options.reward_scale == pytest.approx(scale)
    assert data.batch(torch.tensor([0]))["next.reward"].item() == pytest.approx(scale * returns[0] / 2 - 1)


def test_observations_are_normalised_with_the_datasets_statistics():
    observations = np.random.default_rng(0).normal([1e5, 0], [0.5, 3], (501, 2)).astype(np.float32).astype(float)
    write_minari([episode(500, observations=observations)])
    expected = (observations - observations[:-1].mean(0)) / (observations[:-1].std(0))

    batch = transitions().batch(torch.arange(500))

    np.testing.assert_allclose(batch["observation"], expected[:-1], atol=0.01)
    np.testing.assert_allclose(batch["next.observation"], expected[1:], atol=0.01)
    np.testing.assert_array_equal(
        transitions(normalize_observations=False).batch(torch.arange(500))["observation"], observations[:-1]
    )


def test_actions_map_from_their_bounds_to_the_unit_box_and_back():
    space = spaces.Box(np.array([0, -2, -np.inf, 5]), np.array([10, 2, np.inf, 5]), dtype=np.float64)
    actions = np.array([[0, 1, -30, 5], [5, -2, 10, 5], [12, 2, -10, 5]], dtype=float)
    write_minari([episode(actions=actions)], action_space=space)
    data = transitions()

    unit = data.batch(torch.arange(3))["action"]

    assert unit.tolist() == [[-1, 0.5, -1, 0], [0, -1, 1, 0], [1, 1, 0, 0]]
    assert data.scalers.actions.from_unit(unit)[0].tolist() == actions.clip(space.low, space.high).tolist()
    assert "outside their bounds in 1 of 3 steps" in " ".join(fetch(ID).manifest.faults)


def test_rows_are_drawn_uniformly():
    write_minari([episode(10)])
    rows = transitions(normalize_observations=False).sample(50_000, random())["observation"][:, 1]
    counts = rows.long().bincount(minlength=10)
    assert ((counts - 5000).square() / 5000).sum() < 27.9  # The chi-squared 99.9% point, with 9 degrees of freedom.


@given(
    lengths=st.lists(st.integers(1, 7), min_size=1, max_size=4),
    n_step=st.integers(1, 5),
    frames=st.integers(1, 4),
    size=st.integers(1, 30),
    seed=st.integers(0, 99),
)
def test_stacks_and_sums_equal_a_walk_along_each_episode(lengths, n_step, frames, size, seed):
    rng = np.random.default_rng(seed)
    gamma = 0.5
    logs = [
        {
            "observations": {"eye": rng.integers(0, 256, (n + 1, 2, 3), np.uint8), "x": rng.normal(size=(n + 1, 1))},
            "actions": rng.uniform(-1, 1, (n, 1)).astype(np.float32),
            "rewards": rng.normal(size=n),
            "end": rng.choice(["terminated", "truncated"]),
        }
        for n in lengths
    ]
    space = spaces.Dict(eye=spaces.Box(0, 255, (2, 3), np.uint8), x=box(1))
    for folder in ("../minari", "../home", "experience"):
        shutil.rmtree(folder, ignore_errors=True)
    write_minari([episode(n, **log) for n, log in zip(lengths, logs, strict=True)], observation_space=space)
    spec = BatchSpec(fields=("next", "next_action", "return_to_go"))
    options = {"discount": gamma, "n_step": n_step, "reward_scale": 2, "reward_shift": 1}
    stored = transitions(spec, frame_stack=frames, normalize_observations=False, **options)
    online = OnlineBuffer(stored.scalers, stored.options, size, Path("experience"))
    expected = []

    def seen(log, t):
        times = [max(t - back, 0) for back in reversed(range(frames))]
        pixels = log["observations"]["eye"][times].transpose(1, 2, 0) / 255
        return np.concatenate([log["observations"]["x"][times, 0], pixels.ravel()])

    for n, log in zip(lengths, logs, strict=True):
        rewards = 2 * log["rewards"] + 1
        terminates = log["end"] == "terminated"
        for t in range(n):
            stop = min(t + n_step, n)
            reward, to_go = (rewards[t:end] @ gamma ** np.arange(end - t) for end in (stop, n))
            continues = 0 if stop == n and terminates else gamma ** (stop - t)
            to_go = rewards[0] / (1 - gamma) if n == 1 and not terminates else to_go
            following = log["actions"][min(stop, n - 1)]
            expected.append(
                (seen(log, t), log["actions"][t], reward, seen(log, stop), continues, following, stop < n, to_go)
            )
            before, after = ([values[time] for values in log["observations"].values()] for time in (t, t + 1))
            flags = t == n - 1 and terminates, t == n - 1 and not terminates
            online.add(Step(before, [log["actions"][t]], log["rewards"][t], *flags, after))

    online.save()
    (reloaded := OnlineBuffer(stored.scalers, stored.options, size, Path("experience"))).load(sum(lengths))
    names = ["observation", "action", "next.reward", "next.observation", "next.discount", "next.action"]
    for data in (stored, online, reloaded):
        rows = data.rows_at(torch.arange(data.count))
        assert sorted(rows.tolist()) == list(range(sum(lengths)))[0 if data is stored else -size :]
        batch = data.batch(rows)
        for name, values in zip([*names, "next.has_action", "return_to_go"], zip(*expected, strict=True), strict=True):
            wanted = np.array(values, dtype=float)[rows.numpy()]
            np.testing.assert_allclose(batch[name].reshape(wanted.shape), wanted, atol=1e-5)


def test_ring_buffer_stays_its_size_and_resumes_from_its_newest_files(monkeypatch):
    write_minari()
    stored = transitions(normalize_observations=False, reward_scale=1)
    monkeypatch.setattr("offline_rl._replay.online_buffer.MOST_UNSAVED_BYTES", 50_000)
    ring = OnlineBuffer(stored.scalers, stored.options, 40, Path("experience"))
    for row in range(2000):
        ring.add(Step([np.float32([row, 0])], [np.float32([0])], row, row % 3 == 2, False, [np.float32([row + 1, 0])]))
    assert len(ring.columns.reward) == 40
    assert len(ring.columns.following[0]) <= 32
    assert len(ring._unsaved) < 50
    ring.save()
    for path in sorted(Path("experience").iterdir())[1:-3]:
        path.write_bytes(b"not read")

    (again := OnlineBuffer(stored.scalers, stored.options, 40, Path("experience"))).load(2000)

    batch = again.batch(again.rows_at(torch.arange(40)))
    assert sorted(batch["next.reward"].flatten().tolist()) == list(range(1960, 2000))
    assert (batch["next.observation"][:, 0] == batch["observation"][:, 0] + 1).all()
    assert (again.episodes, len(again.open_episode)) == (666, 2)


def test_windows_stay_in_their_episode_and_mask_the_rest():
    write_minari([episode(4, 0, rewards=np.array([1.0, 2, 4, 8])), episode(2, 1, end="truncated")])
    spec = BatchSpec(fields=("next", "done", "step_count", "episode_return_to_go"), window=3)

    batch = as_tensordict(transitions(spec, normalize_observations=False).batch(torch.tensor([0, 2, 5])))

    assert batch.batch_size == (3, 3)
    assert batch["next", "reward"].shape == (3, 3, 1)
    assert batch["mask"].tolist() == [[1, 1, 1], [1, 1, 0], [1, 0, 0]]
    assert batch["observation"][batch["mask"]].tolist() == [[0, 0], [0, 1], [0, 2], [0, 2], [0, 3], [1, 1]]
    real = batch[batch["mask"]]
    assert real["step_count"].flatten().tolist() == [0, 1, 2, 2, 3, 1]
    assert real["episode_return_to_go"].flatten().tolist() == [15, 14, 12, 12, 8, 1]
    assert real["next", "terminated"].flatten().tolist() == [0, 0, 0, 0, 1, 0]
    assert real["next", "truncated"].flatten().tolist() == [0, 0, 0, 0, 0, 1]


def test_goals_come_from_where_they_were_declared():
    write_minari([episode(200, number) for number in range(2)])
    goals = {"mixed": Goals(0.2, 0.5, 0.3, geometric=True), "later": Goals()}
    data = transitions(BatchSpec(goals=goals), normalize_observations=False, discount=0.75)

    batch = data.batch(torch.full((40_000,), 10), random())

    episodes, times = batch["mixed"].T
    assert torch.equal(batch["mixed_reached"][:, 0], (episodes == 0) & (times == 10))
    assert (episodes == 1).float().mean().item() == pytest.approx(0.15, abs=0.01)
    shares = [((episodes == 0) & (times == 10 + ahead)).float().mean().item() - 0.3 / 400 for ahead in range(4)]
    assert shares == pytest.approx([0.2, 0.5 * 0.25, 0.5 * 0.25 * 0.75, 0.5 * 0.25 * 0.75**2], abs=0.01)
    assert not batch["later"][:, 0].any()
    assert batch["later"][:, 1].unique().tolist() == list(range(11, 200))


def test_nothing_reaches_across_a_dropped_transition():
    write_minari([episode(6, end="truncated", rewards=np.array([1, 2, np.nan, 8, 16, 32]))])
    fetch(ID, drop_invalid=True)
    batch = transitions(discount=1, n_step=4, frame_stack=2, normalize_observations=False, reward_scale=1).batch(
        torch.arange(5)
    )
    assert batch["next.reward"].flatten().tolist() == [3, 2, 56, 48, 32]
    assert batch["observation"][:, 1::2].tolist() == [[0, 0], [0, 1], [3, 3], [3, 4], [4, 5]]
    assert batch["next.observation"][:, 3].tolist() == [2, 2, 6, 6, 6]
    times = offline_rl.load(ID, sequence_length=3).sample()["observation"][..., 1]
    assert times.unique(dim=0).tolist() == [[3, 4, 5]]


def test_a_sparse_episode_that_never_succeeds_has_the_return_of_failing_for_ever():
    rewards = torch.tensor([-5.0, -5, -5, -5, 5, 1, 1])
    terminated = torch.tensor([0, 0, 0, 0, 1, 0, 1]).bool()
    found = returns_to_go(rewards, terminated, torch.tensor([0, 3, 5, 7]), discount=0.9)
    assert found.tolist() == pytest.approx([-50, -50, -50, -0.5, 5, 1.9, 1])


def test_sequences_are_uniform_and_never_leave_an_episode():
    write_minari([episode(steps, number) for number, steps in enumerate([5, 2, 3])])
    batch = offline_rl.load(ID, batch_size=4000, sequence_length=3, generator=torch.Generator().manual_seed(0)).sample()
    assert batch.batch_size == (4000, 3)
    assert (batch["next", "observation"][:, :-1] == batch["observation"][:, 1:]).all()
    starts, counts = batch["observation"][:, 0].unique(dim=0, return_counts=True)
    assert starts.tolist() == [[0, 0], [0, 1], [0, 2], [2, 0]]
    assert ((counts - 1000).square() / 1000).sum() < 16.3  # The chi-squared 99.9% point, with 3 degrees of freedom.
    with pytest.raises(offline_rl.OfflineRLError, match="has 5 steps"):
        offline_rl.load(ID, sequence_length=6)


def test_frames_are_stored_once_and_served_twice():
    frames = np.random.default_rng(0).integers(0, 256, (2, 51, 20, 20), np.uint8)
    write_minari(
        [episode(50, observations=f) for f in frames], observation_space=spaces.Box(0, 255, (20, 20), np.uint8)
    )
    assert sum(c.bytes for c in fetch(ID).columns.values() if c.dtype == "uint8") == frames.nbytes
    buffer = offline_rl.load(ID, sequence_length=2)
    following = torch.tensor(frames[:, 1:].reshape(100, 20, 20))
    assert torch.equal(buffer[:]["next", "observation"], following)
    assert torch.equal(buffer[49]["next", "observation"], following[49])
    batch = buffer.sample()
    assert torch.equal(batch["next", "observation"], following[batch["index"]])


@pytest.mark.parametrize(
    ("shape", "axes"),
    [((6, 8, 3), (0, 1)), ((3, 6, 8), (1, 2)), ((6, 8), (0, 1)), ((2, 6, 8, 3), (1, 2)), ((2, 3, 6, 8), (2, 3))],
)
def test_shift_equals_a_crop_of_the_padded_image_in_any_layout(shape, axes):
    field = SpaceField(kind="image", shape=shape, high=(255,))
    images = np.random.default_rng(0).integers(0, 256, (2, 2, *shape), np.uint8)  # Two rows of two frames.
    moves = np.array([[2, -1], [0, -2]])
    found = shifted(torch.tensor(images), field, torch.tensor(moves.T[..., None]))
    for row, frame in np.ndindex(2, 2):
        crop = np.pad(images[row, frame], [(2, 2) if axis in axes else (0, 0) for axis in range(len(shape))], "edge")
        for axis, move in zip(axes, moves[row], strict=True):
            crop = crop.take(np.arange(shape[axis]) + 2 + move, axis)
        np.testing.assert_array_equal(found[row, frame], crop)
    scaler = ObservationScaler([field], frames=2)
    assert scaler.image_shapes == ((6, 8, 2 * field.size // 48),)
    brightness = np.moveaxis(images[0], [axis + 1 for axis in axes], [0, 1]).reshape(6, 8, -1).sum(-1) / 255
    np.testing.assert_allclose(scaler([torch.tensor(images)])[0].view(6, 8, -1).sum(-1), brightness, rtol=1e-5)


def test_rows_that_never_join_draw_a_warning_when_it_matters(cli):
    values = np.random.default_rng(0).normal(size=(4, 20))
    arrays = dict(zip(("observations", "next_observations", "actions", "rewards"), values, strict=True))
    offline_rl.import_arrays(ID, **arrays, episode_ids=np.zeros(20, int))
    for n_step in (1, 3):
        said = cli("train", "iql", "--dataset", ID, "steps=1", "hidden_width=8", f"n_step={n_step}").ok().err
        assert ("19 of 20 steps do not start where" in said) == (n_step > 1)
