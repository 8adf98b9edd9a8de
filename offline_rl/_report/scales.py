"""The returns that a normalised score maps to 0 and 100, for every dataset."""

from pathlib import Path
from typing import Any, NamedTuple

from offline_rl._core.console import warn
from offline_rl._core.errors import OfflineRLError, did_you_mean
from offline_rl._report.printing import some
from offline_rl._report.small_tables import read_table
from offline_rl._report.study import Study, Task

RANGE_MEANING = (
    "0 is the lowest and 100 the highest return among the dataset's episodes and these runs, so such a score holds "
    "only within this report"
)


class Scale(NamedTuple):
    low: float
    high: float
    reference: str | None
    """Where the two come from. None if there is no reference, and they are the range of the returns seen."""

    def score(self, returns: Any) -> Any:
        return 100 * (returns - self.low) / (self.high - self.low)

    def return_of(self, score: float) -> float:
        return self.low + score * (self.high - self.low) / 100


def scales_of(study: Study, references: Path | None) -> dict[Task, Scale]:
    """The user's reference, else the dataset's, else the range seen. A task whose returns are all equal has none."""
    given = _read_references(references, study) if references else {}
    scales = {}
    for task in study.tasks:
        own = task.dataset.reference
        scale = given.get(task.dataset.dataset_id) or (own and Scale(own.low, own.high, own.name))
        if not scale or scale.high <= scale.low:
            scale = _range_seen(study, task)
        if scale.high > scale.low:
            scales[task] = scale
    return scales


def _range_seen(study: Study, task: Task) -> Scale:
    """Unlike a share of the data's mean, a range keeps its sense for negative returns, and stays within 0 and 100."""
    seen = [float(score) for cell in study.cells_of(task) for score in cell.scores(study.choice)]
    if task.data_return is not None:
        # Of episodes that are longer than an evaluation, only the mean is known over the evaluation's horizon.
        seen += [task.data_return] if task.horizon else [task.dataset.returns.min, task.dataset.returns.max]
    return Scale(min(seen, default=0), max(seen, default=0), None)


def _read_references(path: Path, study: Study) -> dict[str, Scale]:
    given: dict[str, Scale] = {}
    for line, row in read_table(path, ["dataset", "low", "high"], ["source"], numeric=["low", "high"]).items():
        if row["dataset"] in given:
            raise OfflineRLError(f"{path}, line {line}: {row['dataset']} is given twice. Keep one.")
        if row["high"] <= row["low"]:
            raise OfflineRLError(
                f"{path}, line {line}: high must be above low. They are the returns that score 100 and 0."
            )
        given[row["dataset"]] = Scale(row["low"], row["high"], row.get("source", path.name))
    ours = sorted({task.dataset.dataset_id for task in study.tasks})
    if unused := [name for name in given if name not in ours]:
        fault = f"{path} names {some(unused)}, which no run here used.{did_you_mean(unused[0], ours)}"
        if len(unused) == len(given):
            raise OfflineRLError(f"{fault} Name datasets by their IDs: {some(ours)}.")
        warn(fault)
    return given
