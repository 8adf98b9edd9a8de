"""Several files, appending, saved choices, and formats other than CSV."""

import io
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import offline_rl
from offline_rl._importer.readers import csv as delimited
from tests.support.logs import LOGS, NAME, as_logged, column, counts, imported, moves, stored

DAYS = sorted((LOGS / "daily").iterdir())


def fingerprint(result):
    return result.json()["fingerprint"]


def test_folder_wildcard_list_and_frame_give_the_store_of_one_joined_file(cli):
    whole = pd.concat(map(pd.read_csv, DAYS))
    expected = fingerprint(imported(cli, whole.to_csv(index=False)))
    assert stored().manifest.transitions == 17

    assert fingerprint(imported(cli, LOGS / "daily")) == fingerprint(imported(cli, LOGS / "daily/*.csv")) == expected
    assert fingerprint(imported(cli, DAYS[2], DAYS[0], DAYS[1])) == expected
    frame = whole.set_index(pd.to_datetime(whole.pop("timestamp")).rename(None))[::-1]
    assert offline_rl.import_log("lab/frame", frame)["fingerprint"] == expected
    with pytest.raises(offline_rl.OfflineRLError, match="Did you mean 'observation'"):
        offline_rl.import_log("lab/other", frame, observations="obs_temp")


def test_episodes_of_different_files_stay_apart_and_a_fault_names_its_file(cli):
    Path("runs").mkdir()
    for n in (2, 10):
        Path(f"runs/{n}.csv").write_text(f"episode,obs,action,reward\n0,{n},.5,1\n0,{n + 1},.6,1\n")
    Path("runs/notes.md").write_text("Two runs.")
    assert "not read: notes.md" in imported(cli, Path("runs")).ok().err
    assert moves() == [(2, 3), (10, 11)]

    Path("runs/11.csv").write_text("episode,obs,action,reward\n0,1,.5,1\n0,2,.6,x\n")
    imported(cli, Path("runs")).refused("line 3 of 11.csv")
    Path("runs/11.csv").write_text("episode,obs,action\n0,1,.5\n")
    imported(cli, Path("runs")).refused("in 11.csv, it has no column 'reward'")


def test_json_lines_and_a_spreadsheet_read_like_other_formats(cli):
    expected = fingerprint(imported(cli, LOGS / "rllib-columns.parquet"))
    assert fingerprint(imported(cli, LOGS / "steps.jsonl")) == expected
    rows = [json.loads(line) for line in (LOGS / "steps.jsonl").read_text().splitlines()]
    assert fingerprint(imported(cli, json.dumps(rows, indent=1))) == expected
    imported(cli, (LOGS / "steps.jsonl").read_text()[:-9]).refused("line 12 is not valid JSON")

    assert fingerprint(imported(cli, LOGS / "log.xlsx")) == fingerprint(imported(cli, DAYS[2]))
    imported(cli, LOGS / "log.xlsx", "--sheet", "March").refused("no sheet 'March'", "Sheet1")


def test_line_of_units_is_skipped_with_a_note(cli):
    log = "Boiler 3, north wing, March\nroom,power,terminated\ndegC,kW,\n20,1.5,0\n21,2.5,1\n"
    said = imported(cli, log, "--observation", "room", "--action", "power", "--reward=-power").ok().err
    assert "line 3 holds units" in said and moves() == [(20, 21), (21, 21)]


def test_blocks_that_arrow_cannot_parse_keep_their_values_and_line_numbers(cli, monkeypatch):
    header, rows = "ep,obs,action,reward,remark", [f"0,{n},.5,1,fine" for n in range(60)]
    rows[20], rows[30], rows[40] = '0,20,.5,1,"two\nlines"', f"\n{header}\n{rows[30]}", '0,40,.5,1,a 5" pipe'
    for size in (25, 60, 500):
        monkeypatch.setattr(delimited, "BLOCK_CHARACTERS", size)
        imported(cli, "\n".join([header, *rows])).ok()
        assert column("observation") == list(range(59))
        imported(cli, "\n".join([header, *rows, "0,,.5,1,"])).refused("line 65, column 'obs' is empty")


def test_saved_choices_repeat_an_import(cli):
    first = imported(cli, LOGS / "daily", "--cut", "day", "--reward=-abs(obs_temp - 21)", "--missing", "n.a.,-99")
    saved = shutil.copy(stored().path / "import.yaml", "choices.yaml")
    cli("remove", NAME, "--yes").ok()
    assert fingerprint(cli("import", "--config", saved, "--json")) == fingerprint(first)
    assert counts(cli("import", DAYS[0], "--config", saved, "--name", "lab/one", "--cut", 2, "--json")) == (3, 5)

    Path(saved).write_text("fill-foward: 3")
    imported(cli, DAYS[0], "--config", saved).refused("choices.yaml", "Did you mean 'fill_forward'")


def test_append_repeats_the_choices_and_keeps_the_meaning_of_codes(cli):
    def week(number, *actions):
        rows = "".join(f"w{number},{9e7 + 10 * number + n},{action},{n}\n" for n, action in enumerate(actions))
        Path(f"weeks/{number}.csv").write_text(f"batch,obs,valve,cost\n{rows}")

    Path("weeks").mkdir()
    week(1, "shut", "open", "shut")
    imported(cli, Path("weeks"), "--episode", "batch", "--action", "valve", "--reward=-cost", "--ends", "terminal").ok()
    week(2, "half", "shut")

    assert counts(cli("import", "weeks", "--name", NAME, "--append", "--json")) == (2, 5)

    assert np.ravel(as_logged("action")).tolist() == ["shut", "open", "shut", "half", "shut"]
    assert (np.ravel(as_logged("observation")) - 9e7).tolist() == [10, 11, 12, 20, 21]
    assert column("next/reward") == [0, -1, -2, 0, -1]
    cli("import", "weeks", "--name", NAME, "--append").refused("already holds")
    cli("import", "weeks", "--name", NAME, "--append", "--reward", "cost").refused("with --reward -cost")
    assert counts(cli("import", "--config", stored().path / "import.yaml", "--force", "--json")) == (2, 5)


def test_append_refuses_times_that_are_already_stored(cli):
    before = fingerprint(imported(cli, DAYS[0], DAYS[1]))
    pd.concat(map(pd.read_csv, DAYS[1:]))[3:].to_csv("overlap.csv", index=False)
    cli("import", "overlap.csv", "--name", NAME, "--append").refused("overlap those already stored")
    assert stored().manifest.fingerprint == before
    assert counts(cli("import", DAYS[2], "--name", NAME, "--append", "--json")) == (2, 16)


LENGTHS, FPS, CAMERA = (4, 6), 10, "observation.images.top"


def picture(number):
    return np.full((32, 48, 3), 20 * number + 10, np.uint8)


def write_video(path, numbers):
    import av

    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as video:
        stream = video.add_stream("libx264", FPS, width=48, height=32, pix_fmt="yuv420p")
        for frame in (*(av.VideoFrame.from_ndarray(picture(n), "rgb24") for n in numbers), None):
            video.mux(stream.encode(frame))


def write_lerobot(version, kind):
    """Frame n of the dataset has the state [n, -n], and a picture of one grey that tells n."""
    root, numbers = Path("robot"), np.arange(sum(LENGTHS))
    frame = pd.DataFrame({"episode_index": np.repeat([0, 1], LENGTHS), "frame_index": np.r_[:4, :6]})
    frame["timestamp"], frame["next.done"] = (
        (frame["frame_index"] / FPS).astype(np.float32),
        np.isin(numbers, (2, 3, 8, 9)),
    )
    frame["observation.state"], frame["action"] = [[n, -n] for n in 1.0 * numbers], [[n / 10, 0.5] for n in numbers]
    features = {name: {"dtype": "float32"} for name in frame} | {CAMERA: {"dtype": kind}}
    if kind == "image":
        frame[CAMERA] = [
            {
                "bytes": (Image.fromarray(picture(n)).save(saved := io.BytesIO(), "PNG"), saved.getvalue())[1],
                "path": None,
            }
            for n in numbers
        ]
    for folder in ("data/chunk-000", "meta/episodes/chunk-000"):
        (root / folder).mkdir(parents=True)
    if version == "v3.0":
        template = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
        frame.to_parquet(root / "data/chunk-000/file-000.parquet")
        write_video(root / template.format(video_key=CAMERA, chunk_index=0, file_index=0), numbers)
        places = {"chunk_index": 0, "file_index": 0, "from_timestamp": [0, LENGTHS[0] / FPS]}
        episodes = pd.DataFrame({"episode_index": [0, 1]} | {f"videos/{CAMERA}/{k}": v for k, v in places.items()})
        episodes.to_parquet(root / "meta/episodes/chunk-000/file-000.parquet")
    else:
        template = "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"
        for number, part in frame.groupby("episode_index"):
            part.to_parquet(root / f"data/chunk-000/episode_{number:06d}.parquet", index=False)
            write_video(root / template.format(video_key=CAMERA, episode_chunk=0, episode_index=number), part.index)
    info = {"codebase_version": version, "fps": FPS, "total_frames": len(frame), "chunks_size": 1000}
    (root / "meta/info.json").write_text(json.dumps(info | {"video_path": template, "features": features}))
    return root


@pytest.mark.parametrize(("version", "kind"), [("v2.1", "video"), ("v3.0", "video"), ("v2.1", "image")])
def test_lerobot_frames_stay_beside_their_steps(cli, version, kind):
    assert counts(imported(cli, write_lerobot(version, kind), "--image-size", "8x12")) == (2, 8)

    store, numbers = stored(), np.array([0, 1, 2, 4, 5, 6, 7, 8])
    camera, state = (store.next_observations(field, np.arange(8)) for field in store.manifest.observations)
    assert camera.shape == (8, 8, 12, 3) and state[:, 0].tolist() == (numbers + 1).tolist()
    np.testing.assert_allclose(camera.mean(axis=(1, 2, 3)), 20 * (numbers + 1) + 10, atol=4)
    assert not store.manifest.has_rewards and not any(column("next/terminated"))


def test_lerobot_folder_that_lacks_a_part_is_refused(cli):
    root = write_lerobot("v2.1", "video")
    video = next(root.rglob("episode_000001.mp4"))
    write_video(video, range(3))
    imported(cli, root).refused("has no frame at 0.300 s")
    video.unlink()
    imported(cli, root).refused("episode_000001.mp4 is missing")
    next(root.rglob("episode_000001.parquet")).unlink()
    imported(cli, root).refused("lists 10 frames, and its data holds 4")
