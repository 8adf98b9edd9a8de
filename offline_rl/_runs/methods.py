"""The name that a study gave to a run's method. Runs that no study made have none."""

from collections.abc import Collection
from typing import Annotated, Any

from pydantic import Field

from offline_rl._core.files import write_json
from offline_rl._runs.run import Run
from offline_rl._schema.manifest import Record
from offline_rl._schema.records import read_record

FORMAT_VERSION = 1
FILE_NAME = "method.json"
_FIX = "Delete it, and submit the study again to write it anew."


class NamedMethod(Record):
    name: Annotated[str, Field(min_length=1)]
    tuned: dict[str, Any] = Field(default_factory=dict)
    """The settings that the study set for this run's dataset alone, with their values."""
    position: int | None = None
    """The method's place in the study's file, which reports keep."""
    dataset_position: int | None = None


def read_method(run: Run) -> NamedMethod | None:
    path = run.path / FILE_NAME
    return read_record(path, NamedMethod, FORMAT_VERSION, _FIX, limit=2**20) if path.exists() else None


def write_method(run: Run, method: NamedMethod) -> None:
    write_json(run.path / FILE_NAME, {"format_version": FORMAT_VERSION} | method.model_dump())


def finetuned_method(named: NamedMethod, given: Collection[str]) -> NamedMethod:
    """`given` are the settings that fine-tuning does not inherit."""
    tuned = {key: value for key, value in named.tuned.items() if key not in given}
    tuned |= {f"start.{key}": value for key, value in named.tuned.items()}
    return named.model_copy(update={"name": f"{named.name}+finetune", "tuned": tuned})


def forget_method(run: Run) -> None:
    (run.path / FILE_NAME).unlink(missing_ok=True)
