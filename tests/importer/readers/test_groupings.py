"""Known episodes come back, however they are grouped in a file, and in whichever format."""

import itertools
import json
import sqlite3
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest
import scipy.io
from hypothesis import given, settings
from hypothesis import strategies as st

from offline_rl import import_log
from offline_rl._importer.readers import stored as stored_formats
from offline_rl._importer.readers import table
from tests.support.logs import column, counts, imported, moves, stored

NUMBERS = itertools.count()


def episode(number, steps, terminates, observed="one more"):
    """No two observations are alike, and each moves on by its action. The last is kept as `observed` says."""
    seen = 100.0 * (number + 1) + np.arange(steps + 1) * 1.25
    observations = np.stack([seen, -seen], axis=1)
    is_last = np.arange(steps) == steps - 1
    arrays = {"obs": observations, "action": seen[:-1, None] / 1024, "reward": seen[:-1] + 0.5}
    arrays |= {"terminated": is_last & terminates, "truncated": is_last & (not terminates)}
    if observed == "next":
        arrays["next_obs"] = observations[1:]
    if observed != "one more":
        arrays["obs"] = observations[:-1]
    return arrays


def three(observed="one more", lengths=(4, 4, 4), **renamed):
    """The second is cut off, and the others terminate. Each keyword renames an array, or with None removes it."""
    episodes = [episode(number, steps, number != 1, observed) for number, steps in enumerate(lengths)]
    return [{renamed.get(key, key): part[key] for key in part if renamed.get(key, key)} for part in episodes]


def end_to_end(episodes):
    return {key: np.concatenate([part[key] for part in episodes]) for key in episodes[0]}


def named(episodes, template):
    return {template.format(n=n, key=key): part[key] for n, part in enumerate(episodes) for key in part}


def padded(array, rows):
    return np.concatenate([array, np.zeros((rows - len(array), *array.shape[1:]), array.dtype)])


def ring(episodes):
    flat = end_to_end(episodes)
    return {key: np.roll(array, 3, axis=0) for key, array in flat.items()} | {"ptr": 3, "size": len(flat["reward"])}


def side_by_side(episodes, axis):
    lengths = np.array([len(part["reward"]) for part in episodes])
    spare = {key: len(array) - lengths[0] for key, array in episodes[0].items()}
    columns = {key: [padded(part[key], lengths.max() + spare[key]) for part in episodes] for key in spare}
    return {key: np.stack(parts, 1 - axis) for key, parts in columns.items()} | {"episode_lengths": lengths}


def ends(episodes):
    return np.cumsum([len(part["reward"]) for part in episodes])


def npz(arrays, path="log.npz"):
    np.savez_compressed(path, **arrays)
    return Path(path)


def hdf5(arrays, path="log.h5", attributes=()):
    with h5py.File(path, "w") as file:
        file.update(arrays)
        for place, values in dict(attributes).items():
            file[place].attrs.update(values)
    return Path(path)


def zarr_store(arrays, version=3):
    import zarr

    group = zarr.open_group("log.zarr", mode="w", zarr_format=version)
    for name, array in arrays.items():
        group.create_array(name, data=np.asarray(array))
    return Path("log.zarr")


def npy_folder(arrays):
    folder = Path(f"arrays{next(NUMBERS)}")
    for name, array in arrays.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        np.save(folder / name, array)
    return folder


def as_lists(episodes):
    return [{key: np.asarray(array).tolist() for key, array in part.items()} for part in episodes]


def as_columns(records):
    return {key: [record[key] for record in records] for key in records[0]}


def json_lines(records):
    Path("log.json").write_text("\n".join(map(json.dumps, records)))
    return Path("log.json")


def json_document(value):
    Path("log.json").write_text(json.dumps(value, indent=1))
    return Path("log.json")


def parquet_rows(episodes):
    pa.parquet.write_table(pa.Table.from_pylist(as_lists(episodes)), "log.parquet")
    return Path("log.parquet")


def matlab(variables, version):
    import hdf5storage

    if version == "5":
        scipy.io.savemat("log.mat", variables)
    else:
        hdf5storage.savemat("log.mat", variables, store_python_metadata=False, truncate_existing=True)
    return Path("log.mat")


def struct_array(records):
    structs = np.zeros((1, len(records)), [(key, object) for key in records[0]])
    structs[0] = [tuple(map(np.atleast_2d, record.values())) for record in records]
    return structs


def steps_of(part):
    return [dict(zip(part, values, strict=True)) for values in zip(*part.values(), strict=True)]


IN_ARRAYS = {
    "a group each": lambda episodes: named(episodes, "traj_{n}/{key}"),
    "a group each, under other names": lambda episodes: named(episodes, "runs/{n}f-a/{key}"),
    "numbered arrays": lambda episodes: named(episodes, "{key}_{n}"),
    "a group for each array": lambda episodes: named(episodes, "{key}/ep{n}"),
    "end to end": end_to_end,
    "ends": lambda episodes: named([end_to_end(episodes)], "data/{key}") | {"meta/episode_ends": ends(episodes)},
    "starts": lambda episodes: end_to_end(episodes) | {"index": np.append(0, ends(episodes)[:-1])},
    "episodes by steps": lambda episodes: side_by_side(episodes, 1),
    "steps by episodes": lambda episodes: side_by_side(episodes, 0),
}
IN_FILES = {
    "a file each": lambda episodes: [npz(part, f"episode_{n}.npz") for n, part in enumerate(episodes)],
    "a line each": lambda episodes: json_lines(as_lists(episodes)),
    "a JSON document": lambda episodes: json_document({"version": 1, "episodes": as_lists(episodes)}),
    "a JSON list each": lambda episodes: json_lines([as_columns(as_lists(episodes))]),
    "a Parquet row each": parquet_rows,
    "a list in memory": list,
    "MATLAB 5 structs": lambda episodes: matlab({"runs": struct_array(episodes)}, "5"),
    "MATLAB 7.3 structs": lambda episodes: matlab({"runs": struct_array(episodes)}, "7.3"),
}
WITHOUT_ONE_MORE = {
    "a part-filled buffer": lambda episodes: npz({key: padded(a, 99) for key, a in end_to_end(episodes).items()}),
    "a ring buffer": lambda episodes: npz(ring(episodes)),
    "lists of steps": lambda episodes: json_document([{"steps": steps_of(part)} for part in as_lists(episodes)]),
}
WRITERS = IN_FILES | WITHOUT_ONE_MORE
CONTAINERS = {"NPZ": npz, "HDF5": hdf5, "Zarr": zarr_store, "NPY": npy_folder, "memory": dict}


def require_known_transitions(grouping, container, shapes, observed):
    if grouping in WITHOUT_ONE_MORE and observed == "one more":
        observed = "next"
    episodes = [episode(number, *shape, observed) for number, shape in enumerate(shapes)]
    log = WRITERS[grouping](episodes) if grouping in WRITERS else CONTAINERS[container](IN_ARRAYS[grouping](episodes))
    axis = {"episodes by steps": 1, "steps by episodes": 0}.get(grouping) if observed == "not" else None
    if grouping == "a JSON list each" and len({steps for steps, _ in shapes}) == 1:
        axis = 1

    store = stored(import_log(f"lab/n{next(NUMBERS)}", log, time_axis=axis).dataset_id)

    expected = []
    for number, (steps, terminates) in enumerate(shapes):
        true = episode(number, steps, terminates, "next")
        if observed == "not":  # A termination's own observation stands in for the unknown next one.
            true["next_obs"][-1] = true["obs"][-1].copy()
        keys = ("obs", "action", "reward", "next_obs", "terminated")
        expected += np.column_stack([true[key] for key in keys])[
            : steps - (observed == "not" and not terminates)
        ].tolist()
    keys = ("observation", "action", "next/reward", "next/observation", "next/terminated")
    assert np.hstack([store.array(f"steps/{key}") for key in keys]).tolist() == expected
    assert store.array("episodes/steps").tolist() == [steps for steps, _ in shapes]


@pytest.mark.parametrize("grouping", [*IN_ARRAYS, *WRITERS])
def test_episodes_come_back_from_each_grouping(grouping):
    require_known_transitions(grouping, "HDF5", [(4, True), (6, False), (5, True)], "one more")


@pytest.mark.slow
@settings(max_examples=100)
@given(
    grouping=st.sampled_from([*IN_ARRAYS, *WRITERS]),
    container=st.sampled_from(list(CONTAINERS)),
    shapes=st.lists(st.tuples(st.integers(3, 7), st.booleans()), min_size=2, max_size=5),
    observed=st.sampled_from(["one more", "next", "not"]),
    chunk=st.sampled_from([2, 5, 100]),
)
def test_any_episodes_come_back_from_any_grouping(monkeypatch, grouping, container, shapes, observed, chunk):
    monkeypatch.setattr(table, "CHUNK_ROWS", chunk)
    monkeypatch.setattr(stored_formats, "CHUNK_BYTES", 4 * chunk**2)
    require_known_transitions(grouping, container, shapes, observed)


def totals(result):
    """Episodes, transitions and terminations."""
    return *counts(result), int(stored().array("steps/next/terminated").sum())


def test_one_more_observation_does_not_lead_a_truncation_to_the_next_episodes_start(cli):
    flat = end_to_end(three("not"))
    assert totals(imported(cli, npz(flat | {"obs": padded(flat["obs"], 13)}))) == (3, 11, 2)
    assert (203.75, 300) not in moves()


def test_numbered_columns_are_no_episodes(cli):
    flat = end_to_end(three("not"))
    columns = {f"{name}_{n}": flat["obs"][:, n] * scale for name, scale in (("obs", 1), ("act", 2)) for n in (0, 1)}
    assert totals(imported(cli, npz(columns | {"done": flat["terminated"]}), "--reward", "none")) == (2, 12, 2)
    assert stored().manifest.actions[0].shape == (2,)


def test_numbered_episodes_stay_apart_whatever_the_episode_flag_says(cli):
    arrays = named(three("not", (5, 5, 5), reward=None, terminated=None, truncated=None), "{key}_{n}")
    result = imported(cli, hdf5(arrays), "--reward", "none", "--episode", "none")
    assert totals(result) == (3, 12, 0)
    assert "--episode has no effect" in result.err


def test_maniskills_flags_may_stay_set_while_a_demonstration_goes_on(cli):
    flags = {"terminated": np.arange(6) >= 4, "truncated": np.arange(6) >= 3}
    episodes = [episode(number, 6, False) | flags for number in range(2)]
    arrays = {
        name.replace("/obs", "/obs/agent/qpos"): array for name, array in named(episodes, "traj_{n}/{key}").items()
    }
    assert totals(imported(cli, hdf5(arrays))) == (2, 12, 4)


def sb3(flat, environments=1):
    arrays = {"observations": flat["obs"], "next_observations": flat["next_obs"], "actions": flat["action"]}
    arrays |= {
        "rewards": flat["reward"],
        "dones": flat["terminated"] | flat["truncated"],
        "timeouts": flat["truncated"],
    }
    shifts = {key: 5000.0 * ("observations" in key) for key in arrays}
    return {key: np.stack([a + n * shifts[key] for n in range(environments)], 1) for key, a in arrays.items()}


def test_sb3s_buffer_ends_at_its_position_whatever_lies_beyond(cli):
    arrays = {key: np.concatenate([array, array[:8]]) for key, array in sb3(end_to_end(three("next"))).items()}
    assert totals(imported(cli, npz(arrays | {"pos": 12, "full": False, "action_dim": 1}))) == (3, 12, 2)
    assert stored().manifest.observations[0].shape == (2,)


def test_sb3s_scaled_actions_are_refused_for_an_environment_with_other_bounds(cli):
    flat = end_to_end(three("next"))
    flat |= {key: flat[key][:, [0, 1, 1]] for key in ("obs", "next_obs")}
    imported(cli, npz(sb3(flat) | {"pos": 0, "full": True}), "--env", "Pendulum-v1").refused("scaled")


def test_series_whose_time_axis_is_unclear_are_asked_about(cli):
    rng = np.random.default_rng(0)
    path = npz({"obs": rng.normal(size=(9, 8, 3)), "action": rng.random((9, 8, 2)), "reward": rng.random((9, 8))})
    imported(cli, path).refused("--time-axis 0", "--time-axis 1")
    assert counts(imported(cli, path, "--time-axis", 1)) == (9, 63)


def tianshou(capacity):
    flat = end_to_end(three("next", action="act", reward="rew", next_obs="obs_next"))
    flat["done"] = flat["terminated"] | flat["truncated"]
    return {f"_meta/{key}": padded(array, capacity) for key, array in flat.items()} | {"_indices": np.arange(capacity)}


@pytest.mark.parametrize("flags", [(), ("--observation", "_meta/obs", "--next-observation", "_meta/obs_next")])
def test_tianshous_buffer_ends_at_its_size(cli, flags):
    path = hdf5(tianshou(20), attributes={"/": {"maxsize": 20, "_size": 12, "_index": 12}})
    assert totals(imported(cli, path, *flags)) == (3, 12, 2)


def test_tianshous_rings_are_each_read_from_their_oldest_row(cli):
    arrays = tianshou(16)
    for array in arrays.values():
        array[:8] = np.roll(array[:8], 3, axis=0)
    rings = {"_offset": [0, 8], "_lengths": [8, 4], "last_index": [2, 11]}
    assert totals(imported(cli, hdf5(arrays | rings))) == (3, 12, 2)
    assert moves() == sorted(moves())


def test_rows_of_zeros_stay_where_they_are_real_steps(cli):
    states = np.array([0, 0, 1, 0, 0, 0, 0])
    assert counts(imported(cli, npz({"obs": states, "action": states, "reward": states}), "--episode", "none")) == (
        1,
        6,
    )


def test_scope_rls_terminal_is_the_step_limit(cli):
    flat = end_to_end(three("not", terminated="done", truncated="terminal"))
    assert totals(imported(cli, npz(flat | {"done": flat["done"] | flat["terminal"], "step_per_trajectory": 4}))) == (
        3,
        11,
        2,
    )


def test_robomimics_training_split_may_be_taken(cli):
    arrays = named(three("next", action="actions"), "data/demo_{n}/{key}")
    path = hdf5(arrays | {"mask/train": [b"demo_0", b"demo_2"], "mask/valid": [b"demo_1"]})
    assert "splits train, valid" in imported(cli, path).ok().err
    assert totals(imported(cli, path, "--split", "train")) == (2, 8, 2)
    imported(cli, path, "--split", "test").refused("no split 'test'")


@pytest.mark.parametrize(
    "flags", [(), ("--episode", "file", "--row-layout", "arrival", "--terminated", "discount == 0")]
)
def test_exorls_discount_of_0_is_a_termination(cli, flags):
    Path("buffer").mkdir()
    for number, part in enumerate(three()):
        arrivals = {key: padded(part[key][::-1], 5)[::-1] for key in ("action", "reward", "terminated")}
        discount = 1.0 - arrivals.pop("terminated")
        npz({"observation": part["obs"], "discount": discount} | arrivals, f"buffer/2021T{number}_4.npz")
    assert totals(imported(cli, Path("buffer"), *flags)) == (3, 12, 2)
    assert column("action") == [seen / 1024 for seen, _ in moves()]


def test_constant_discount_leaves_the_done_flags_as_they_are(cli):
    flat = end_to_end(three("not", terminated="done"))
    assert totals(imported(cli, npz(flat | {"discount": np.full(12, 0.99)}))) == (3, 11, 2)


def rllib_batches():
    flat = end_to_end(three("next", (3, 4, 5), next_obs="new_obs")) | {"eps_id": np.repeat([71, 8, 930], (3, 4, 5))}
    batches = as_lists({key: array[start : start + 6] for key, array in flat.items()} for start in (0, 6))
    return json_lines({"type": "SampleBatch", "infos": [{}] * 6} | batch for batch in batches)


def test_rllibs_episode_may_span_its_batches(cli):
    assert totals(imported(cli, rllib_batches())) == (3, 12, 2)


@pytest.mark.parametrize("version", [2, 3])
def test_diffusion_policys_zarr_is_read(cli, version):
    episodes = three("not", obs="state", terminated=None, truncated=None)
    assert totals(imported(cli, zarr_store(IN_ARRAYS["ends"](episodes), version))) == (3, 9, 0)


def test_zarr_array_with_a_pickle_codec_is_never_read(cli):
    path = zarr_store(end_to_end(three("not")), 2)
    header = json.loads((path / "obs/.zarray").read_text())
    (path / "obs/.zarray").write_text(json.dumps(header | {"filters": [{"id": "pickle", "protocol": 2}]}))
    imported(cli, path).refused("pickle")


@pytest.mark.parametrize("version", ["5", "7.3"])
@pytest.mark.parametrize("form", ["rows", "columns", "a struct for each step"])
def test_matlabs_steps_may_lie_either_way(cli, version, form):
    flat = {key: array.reshape(12, -1) for key, array in end_to_end(three("next")).items()}
    variables = {
        "rows": {"log": flat, "Ts": np.array([[0.1]])},
        "columns": {key: array.T for key, array in flat.items()},
        "a struct for each step": {"experiences": struct_array(steps_of(flat))},
    }
    assert totals(imported(cli, matlab(variables[form], version))) == (3, 12, 2)
    assert column("observation") == flat["obs"].tolist()


def test_matrix_may_have_its_columns_named(cli):
    flat = end_to_end(three("not"))
    path = matlab({"data": np.column_stack(list(flat.values()))}, "5")
    imported(cli, path).refused("--columns")
    assert totals(imported(cli, path, "--columns", "obs_0,obs_1,action,reward,terminated,truncated")) == (3, 11, 2)


def test_sqlite_table_is_read_in_the_order_of_its_rows(cli):
    steps = steps_of(as_lists([end_to_end(three("not"))])[0])
    with sqlite3.connect("log.db") as database:
        database.execute("CREATE TABLE steps (obs, action, reward, terminated, truncated)")
        database.execute("CREATE INDEX backwards ON steps (reward DESC, obs, action, terminated, truncated)")
        database.executemany(
            "INSERT INTO steps VALUES (?, ?, ?, ?, ?)", [[*map(json.dumps, s.values())] for s in steps]
        )
    assert totals(imported(cli, Path("log.db"))) == (3, 11, 2)
    assert moves() == sorted(moves())
    with database:
        database.execute("CREATE TABLE notes (text)")
    database.close()
    imported(cli, Path("log.db")).refused("steps, notes", "--sheet")


def test_arrow_file_is_read(cli):
    pa.feather.write_feather(pa.table(as_lists([end_to_end(three("next"))])[0]), "log.feather")
    assert totals(imported(cli, Path("log.feather"))) == (3, 12, 2)


def test_pictures_that_are_still_files_are_not_read_as_numbers(cli):
    flat = end_to_end(three("not"))
    files = np.tile(np.frombuffer(b"\xff\xd8\xff" + bytes(200), np.uint8), (12, 1))
    imported(cli, hdf5(flat | {"obs": files})).refused("'obs' holds binary data")


@pytest.mark.parametrize("template", ["{key}_memory", "Hopper-v3_0_{key}"])
def test_words_that_all_names_share_hide_no_role(cli, template):
    assert totals(imported(cli, npy_folder(named([end_to_end(three("next"))], template)))) == (3, 12, 2)


def test_trailing_underscore_marks_the_next_observation(cli):
    assert totals(imported(cli, npz(end_to_end(three("next", obs="state", next_obs="state_"))))) == (3, 12, 2)
    assert stored().manifest.observations[0].shape == (2,)


def test_sb3s_arrays_alone_lose_their_axis_of_one_environment(cli):
    arrays = {key: padded(array, 20) for key, array in sb3(end_to_end(three("next"))).items()}
    assert totals(imported(cli, npz(arrays))) == (3, 12, 2)
    assert stored().manifest.observations[0].shape == (2,)


@pytest.mark.parametrize("orient", ["columns", "index", "split", "values"])
def test_json_that_pandas_wrote_has_a_step_for_each_row(cli, orient):
    frame = pd.DataFrame(as_lists([end_to_end(three("next"))])[0])
    frame.to_json("log.json", orient=orient)
    flags = ("--columns", ",".join(frame)) if orient == "values" else ()
    assert totals(imported(cli, Path("log.json"), *flags)) == (3, 12, 2)
    assert moves() == sorted(moves())
