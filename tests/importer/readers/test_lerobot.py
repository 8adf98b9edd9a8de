"""LeRobot's folders."""

import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from tests.support.logs import column, counts, imported, stored

LENGTHS = (4, 6)
FPS = 10
CAMERA = "observation.images.top"


def picture(number):
    return np.full((32, 48, 3), 20 * number + 10, np.uint8)


def png(number):
    saved = io.BytesIO()
    Image.fromarray(picture(number)).save(saved, "PNG")
    return saved.getvalue()


def write_video(path, numbers):
    import av

    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as video:
        stream = video.add_stream("libx264", FPS, width=48, height=32, pix_fmt="yuv420p")
        for frame in (*(av.VideoFrame.from_ndarray(picture(n), "rgb24") for n in numbers), None):
            video.mux(stream.encode(frame))


def write_lerobot(version, kind, first_video_ends=LENGTHS[0] / FPS, **columns):
    """Frame n of the dataset has the state [n, -n], and a picture of one grey that tells n."""
    root = Path("robot")
    numbers = np.arange(sum(LENGTHS))
    frame = pd.DataFrame({"episode_index": np.repeat([0, 1], LENGTHS), "frame_index": np.r_[:4, :6]})
    frame["timestamp"] = (frame["frame_index"] / FPS).astype(np.float32)
    frame["next.done"] = np.isin(numbers, (2, 3, 8, 9))
    frame["observation.state"] = [[n, -n] for n in 1.0 * numbers]
    frame["action"] = [[n / 10, 0.5] for n in numbers]
    frame = frame.assign(**columns)
    features = {name: {"dtype": "float32"} for name in frame} | {CAMERA: {"dtype": kind}}
    if kind == "image":
        frame[CAMERA] = [{"bytes": png(number), "path": None} for number in numbers]
    for folder in ("data/chunk-000", "meta/episodes/chunk-000"):
        (root / folder).mkdir(parents=True)
    if version == "v3.0":
        template = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
        frame.to_parquet(root / "data/chunk-000/file-000.parquet")
        write_video(root / template.format(video_key=CAMERA, chunk_index=0, file_index=0), numbers)
        places = {"chunk_index": 0, "file_index": 0, "from_timestamp": [0, LENGTHS[0] / FPS]}
        places["to_timestamp"] = [first_video_ends, sum(LENGTHS) / FPS]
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

    store = stored()
    numbers = np.array([0, 1, 2, 4, 5, 6, 7, 8])
    camera, state = (store.next_observations(field, np.arange(8)) for field in store.manifest.observations)
    assert camera.shape == (8, 8, 12, 3)
    assert state[:, 0].tolist() == (numbers + 1).tolist()
    np.testing.assert_allclose(camera.mean(axis=(1, 2, 3)), 20 * (numbers + 1) + 10, atol=4)
    assert not store.manifest.has_rewards
    assert not any(column("next/terminated"))


def test_lerobot_folder_that_lacks_a_part_is_refused(cli):
    root = write_lerobot("v2.1", "video")
    video = next(root.rglob("episode_000001.mp4"))
    write_video(video, range(3))
    imported(cli, root).refused("has no frame at 0.300 s")
    video.unlink()
    imported(cli, root).refused("episode_000001.mp4 is missing")
    next(root.rglob("episode_000001.parquet")).unlink()
    imported(cli, root).refused("lists 10 frames, and its data holds 4")


def test_row_past_the_end_of_its_video_does_not_get_the_next_episodes_picture(cli):
    imported(cli, write_lerobot("v3.0", "video", first_video_ends=0.3)).refused("episode 0", "to_timestamp is 0.3 s")


def test_lerobots_success_is_a_termination(cli):
    won = np.arange(10) == 3
    result = imported(cli, write_lerobot("v2.1", "image", **{"next.success": won, "next.reward": 1.0 * won}))
    assert counts(result) == (2, 9)
    assert column("next/terminated") == column("next/reward") == won[:9].tolist()
