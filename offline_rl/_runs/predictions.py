"""What a run's model predicted of one episode, beside what happened."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from offline_rl._core.files import write_json
from offline_rl._runs.run import Run
from offline_rl._schema.manifest import Record
from offline_rl._schema.records import read_record

FORMAT_VERSION = 1
FILE_NAME = "predictions.json"
MOST_BYTES = 2**26
Shade = Annotated[int, Field(ge=0, le=255)]


class Series(Record):
    predicted: list[float | None]
    real: list[float | None]


class Frames(Record):
    """Each frame is rows of grey levels."""

    steps: Annotated[list[int], Field(min_length=1)]
    predicted: list[list[list[Shade]]]
    real: list[list[list[Shade]]]

    @model_validator(mode="after")
    def _alike(self) -> Self:
        frames = self.predicted + self.real
        shapes = {(len(frame), len(row)) for frame in frames for row in frame}
        if len(shapes) != 1 or not len(self.steps) == len(self.predicted) == len(self.real) or not all(frames):
            raise ValueError("its frames differ in size or number")
        return self


class Predictions(Record):
    format_version: int = FORMAT_VERSION
    step: int
    episode: str
    """Which episode it is, in words."""
    series: dict[str, Series]
    frames: dict[str, Frames]


def write_predictions(run: Run, predictions: Predictions) -> None:
    write_json(run.path / FILE_NAME, predictions.model_dump(mode="json"))


def read_predictions(run: Run) -> Predictions | None:
    path = run.path / FILE_NAME
    return read_record(path, Predictions, FORMAT_VERSION, "Delete it.", limit=MOST_BYTES) if path.exists() else None
