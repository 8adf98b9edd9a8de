"""LeRobot's folders, versions 2 and 3: Parquet files of steps, and a video for each camera."""

import contextlib
import io
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from offline_rl._core.errors import first_line
from offline_rl._core.files import read_json
from offline_rl._importer.readers.frames import from_arrow
from offline_rl._importer.readers.table import Chunk, Table, by_number, rows_per_chunk
from offline_rl._schema.codec import resized
from offline_rl._sources import arrow
from offline_rl._store.source import BadData

INFO = "meta/info.json"
MAX_PIXELS = 4096**2
_PLACEHOLDER = re.compile(r"\{(\w+)(?::(\d{0,2}d))?\}")


class LeRobotTable(Table):
    episodic = True

    def __init__(self, folder: Path, image_size: tuple[int, int] | None) -> None:
        self.folder = folder
        self.image_size = image_size
        self.info = read_json(folder / INFO, "Get the dataset again.")
        version = str(self.info.get("codebase_version"))
        if not re.match(r"v[23]\.", version):
            raise BadData(f"it is a LeRobot dataset of version {version}", "Convert it to v2.1 or v3.0 with LeRobot.")
        try:
            self.kinds = {name: feature["dtype"] for name, feature in self.info["features"].items()}
            self.frame_seconds = 1 / float(self.info["fps"])
            self.expected_rows = int(self.info["total_frames"])
        except (KeyError, TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
            raise BadData(f"its {INFO} cannot be read ({error!r})") from None
        self.format = f"LeRobot {version}"
        self.names = list(self.kinds)
        self.cameras = [name for name, kind in self.kinds.items() if kind in ("video", "image")]
        self.resized = self.cameras if image_size else ()
        self.is_packed = version.startswith("v3")
        roles: dict[str, list[str]] = {
            "observation": sorted((name for name in self.names if name.startswith("observation.")), key=by_number),
            "reward": [name for name in self.names if name in ("next.reward", "reward")][:1],
            "done": [],  # `next.done` marks the end of a recording, not of the task.
            "next_observation": [],
        }
        named = {"action": "action", "terminated": "next.success"}
        self.roles = roles | {role: [name] for role, name in named.items() if name in self.names}

    def chunks(self, names: Sequence[str], labels: Collection[str]) -> Iterator[Chunk]:
        filmed = [name for name in names if self.kinds[name] == "video"]
        places = self._video_places() if self.is_packed and filmed else {}
        stored = [name for name in names if name not in filmed]
        height, width = self.image_size or (480, 640)
        size = rows_per_chunk(8 * len(names) + 3 * height * width * sum(name in self.cameras for name in names))
        row = 0
        with contextlib.ExitStack() as stack:
            videos = {name: stack.enter_context(contextlib.closing(_Video(self.frame_seconds))) for name in filmed}
            for batch in self._batches(list({"episode_index", "timestamp", *stored}), size):
                columns = {name: self._stored_column(batch, name) for name in stored}
                episodes = self._stored_column(batch, "episode_index").ravel().tolist()
                times = self._stored_column(batch, "timestamp").ravel().tolist()
                for name, video in videos.items():
                    moments = zip(episodes, times, strict=True)
                    frames = (video.frame(*self._frame_of(name, *moment, places)) for moment in moments)
                    columns[name] = self._stack(name, frames)
                yield Chunk(np.arange(row, row + len(batch)), columns)
                row += len(batch)
        if row != self.expected_rows:
            fault = f"its {INFO} lists {self.expected_rows:,} frames, and its data holds {row:,}"
            raise BadData(fault, "Get it again.")

    def _batches(self, columns: list[str], size: int) -> Iterator[Any]:
        for path in sorted((self.folder / "data").rglob("*.parquet"), key=lambda path: by_number(str(path))):
            with arrow.parquet_file(self._inside(str(path.relative_to(self.folder)))) as file:
                yield from file.iter_batches(size, columns=columns, use_threads=False)

    def _stored_column(self, batch: Any, name: str) -> Any:
        column = arrow.leaf(batch, [name])
        if name in self.cameras:
            return self._stack(name, map(self._picture, column.to_pylist()))
        return from_arrow(column, name)

    def _video_places(self) -> dict[int, dict[str, Any]]:
        """In version 3 a video holds many episodes, and this table says where each begins and ends."""
        places: dict[int, dict[str, Any]] = {}
        for path in (self.folder / "meta/episodes").rglob("*.parquet"):
            with arrow.parquet_file(path) as file:
                keys = [key for key in file.schema_arrow.names if key.startswith(("episode_index", "videos/"))]
                places |= {row["episode_index"]: row for row in file.read(keys).to_pylist()}
        return places

    def _frame_of(self, name: str, episode: int, time: float, places: Mapping[int, Any]) -> tuple[Path, float]:
        """The video file that has the episode's picture for this time, and the second at which it has it."""
        try:
            if self.is_packed:
                values = {key.removeprefix(f"videos/{name}/"): value for key, value in places[episode].items()}
            else:
                chunk = episode // self.info.get("chunks_size", 1000)
                values = {"episode_index": episode, "episode_chunk": chunk, "from_timestamp": 0.0}
            values["video_key"] = name
            # Not `str.format`, which would let the dataset's own template reach into objects.
            path = _PLACEHOLDER.sub(lambda match: format(values[match[1]], match[2] or ""), self.info["video_path"])
            second = float(values["from_timestamp"]) + time
            end = float(values.get("to_timestamp", np.inf))
        except (KeyError, TypeError, ValueError, ZeroDivisionError):
            raise BadData(f"its metadata does not say where episode {episode}'s {name} video is") from None
        if second > end - self.frame_seconds / 2:
            raise BadData(
                f"episode {episode} has a row at {second:.4g} s of {name}, whose to_timestamp is {end:.4g} s",
                "Get it again, or leave that camera out with --observation.",
            )
        return self._inside(path), second

    def _inside(self, relative: str) -> Path:
        # The hub's cache links each file to a blob elsewhere, so only the written path is checked.
        if Path(relative).is_absolute() or ".." in Path(relative).parts:
            raise BadData(f"it names {relative}, which is outside its folder")
        if not (self.folder / relative).is_file():
            raise BadData(f"{relative} is missing", "Get it, or leave that camera out with --observation.")
        return self.folder / relative

    def _picture(self, cell: Any) -> np.ndarray:
        try:
            source = io.BytesIO(cell["bytes"]) if cell.get("bytes") else self._inside(cell["path"])
            return np.asarray(Image.open(source, formats=["PNG", "JPEG"]).convert("RGB"))
        except (OSError, KeyError, TypeError, AttributeError, Image.DecompressionBombError) as error:
            raise BadData(f"one of its pictures cannot be read ({first_line(error)})") from None

    def _stack(self, name: str, frames: Iterable[np.ndarray]) -> np.ndarray:
        pictures = [resized(frame, self.image_size) if self.image_size else frame for frame in frames]
        if len({picture.shape for picture in pictures}) > 1:
            raise BadData(f"the pictures of {name} differ in size", "Give them one with --image-size.")
        return np.stack(pictures)


class _Video:
    """Decodes forwards, and starts again only to go back or to change files."""

    def __init__(self, frame_seconds: float) -> None:
        try:
            import av
        except ImportError:
            fix = "Install the decoder with `pip install 'offline-rl[lerobot]'`, or leave them out with --observation."
            raise BadData("its cameras are videos", fix) from None
        self.av = av
        self.tolerance = frame_seconds / 2
        self.path: Path | None = None
        self.opened = contextlib.ExitStack()
        self.frames: Iterator[Any] = iter(())
        self.current: Any = None

    def frame(self, path: Path, time: float) -> np.ndarray:
        try:
            if path != self.path or time < self.current.time - self.tolerance:
                self.close()
                # Naming the container keeps FFmpeg from following a playlist to other files or hosts.
                video = self.opened.enter_context(self.av.open(self.opened.enter_context(path.open("rb")), "r", "mp4"))
                self.path = path
                self.frames = video.decode(video=0)
                self.current = next(self.frames, None)
            while self.current is not None and self.current.time < time - self.tolerance:
                self.current = next(self.frames, None)
            if self.current is None or abs(self.current.time - time) > self.tolerance:
                raise BadData(f"{path.name} in {path.parent} has no frame at {time:.3f} s", "Get it again.")
            if self.current.width * self.current.height > MAX_PIXELS:
                raise BadData(f"{path.name} is over the limit of {MAX_PIXELS:,} pixels a frame")
            return self.current.to_ndarray(format="rgb24")
        except (self.av.FFmpegError, IndexError) as error:
            fix = "Get it again; after `git clone`, run `git lfs pull`."
            raise BadData(f"{path.name} in {path.parent} cannot be decoded ({first_line(error)})", fix) from None

    def close(self) -> None:
        self.opened.close()
