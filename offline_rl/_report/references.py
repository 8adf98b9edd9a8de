"""Numbers from outside the runs: reference returns and published scores, and the CSV files that users give them in."""

import csv
import dataclasses
import io
import itertools
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from offline_rl._core.console import warn
from offline_rl._core.errors import OfflineRLError, did_you_mean, first_line
from offline_rl._core.files import read_text
from offline_rl._core.lists import abbreviated
from offline_rl._core.paths import bundled
from offline_rl._core.yaml_files import normal_key
from offline_rl._report.results import Results, Scale, Task
from offline_rl._sources import d4rl

MAX_BYTES = 2**20
RANGE_MEANING = (
    "0 is the lowest and 100 the highest return among the dataset's episodes and these runs, so such a score holds "
    "only within this report"
)
_NUMBER_COLUMNS = ("low", "high", "score", "return", "std")
# For each decimal mark, a number that may have its thousands grouped by the other mark, a space or an apostrophe.
_NUMBERS = {
    mark: re.compile(
        rf"[+-]?(?=[{mark}]?\d)(\d*|[1-9]\d{{0,2}}([{other} ']\d{{3}})+)([{mark}]\d*)?([eE][+-]?\d{{1,2}})?"
    )
    for mark, other in (".,", ",.")
}


def set_scales(results: Results, references: Path | None) -> None:
    """Give each task the user's reference, or else its dataset's, or else the range of the returns seen."""
    given = _read_references(references, results.dataset_ids) if references else {}
    for task in results.tasks:
        candidates = (given.get(task.dataset.dataset_id), _dataset_scale(task), _range_seen(results, task))
        task.scale = next((scale for scale in candidates if scale and scale.high > scale.low), None)


def _dataset_scale(task: Task) -> Scale | None:
    reference = task.dataset.reference
    return Scale(reference.low, reference.high, reference.name) if reference else None


def _range_seen(results: Results, task: Task) -> Scale:
    """Unlike a share of the data's mean, a range keeps its sense for negative returns, and stays within 0 and 100."""
    seen = [float(score) for cell in results.cells_of(task) for score in cell.scores()]
    if task.data_return is not None:
        # Of episodes that are longer than an evaluation, only the mean is known over the evaluation's horizon.
        seen += [task.data_return] if task.horizon else [task.dataset.returns.min, task.dataset.returns.max]
    return Scale(min(seen, default=0), max(seen, default=0), None)


def _read_references(path: Path, dataset_ids: list[str]) -> dict[str, Scale]:
    scales: dict[str, Scale] = {}
    for where, row in _read_csv(path, ["dataset", "low", "high"], ["source"]).items():
        if row["dataset"] in scales:
            raise OfflineRLError(f"{where}: {row['dataset']} is given twice. Keep one.")
        if row["high"] <= row["low"]:
            raise OfflineRLError(f"{where}: high must be above low. They are the returns that score 100 and 0.")
        scales[row["dataset"]] = Scale(row["low"], row["high"], row.get("source", path.name))
    unused = [name for name in scales if name not in dataset_ids]
    if unused:
        fault = f"{path} names {abbreviated(unused)}, which no run here used.{did_you_mean(unused[0], dataset_ids)}"
        if len(unused) == len(scales):
            raise OfflineRLError(f"{fault} Name datasets by their IDs: {abbreviated(dataset_ids)}.")
        warn(fault)
    return scales


class PublishedScore(NamedTuple):
    dataset: str
    method: str
    source: str
    mean: float
    std: float | None
    normalised: bool
    fingerprint: str

    @property
    def label(self) -> str:
        return f"{self.method} (published, {self.source})"


@dataclasses.dataclass
class Published:
    comparable: dict[str, dict[Task, PublishedScore]] = dataclasses.field(default_factory=dict)
    """By label. They are returns, whatever unit they were published in."""
    others: dict[PublishedScore, str] = dataclasses.field(default_factory=dict)
    """With the reason that each cannot be compared."""


def read_published(sources: Sequence[str], results: Results) -> Published:
    """Each source is the name of a bundled file, or a path."""
    published = Published()
    seen = set()
    for source in dict.fromkeys(sources):
        for score, task in _related_scores(source, results):
            if (score.label, score.dataset, task) in seen:
                raise OfflineRLError(f"{source} gives {score.label} on {score.dataset} twice. Keep one.")
            seen.add((score.label, score.dataset, task))
            reason = _why_not_comparable(score, task, results)
            if reason:
                published.others[score] = reason
            else:
                published.comparable.setdefault(score.label, {})[task] = _as_return(score, task)
    return published


def _related_scores(source: str, results: Results) -> list[tuple[PublishedScore, Task]]:
    """The scores that are on a task's data, or on data that one might take for it."""
    bundled_files = {path.stem: path for path in (bundled("configs") / "published").glob("*.csv")}
    bundled_file = bundled_files.get(source.lower())
    if bundled_file and results.scoring.best:
        raise OfflineRLError(f"{source}'s scores are those of last policies, so --best would flatter ours. Drop one.")
    scores = _read_scores(bundled_file or Path(source))
    related = [(score, task) for score in scores for task in results.tasks if _is_about(score, task)]
    matched = {score.dataset for score, _ in related}
    unused = [name for name in dict.fromkeys(score.dataset for score in scores) if name not in matched]
    if not related:
        raise OfflineRLError(
            f"{source} has no scores for {abbreviated(results.dataset_ids)}. It has {abbreviated(unused)}. "
            "Name datasets by their IDs or D4RL names, or leave out --published."
        )
    if bundled_file:  # It has too many methods for one table.
        ours = {_letters(name) for method in results.methods for name in (method.algorithm, method.label)}
        return [(score, task) for score, task in related if _letters(score.method) in ours] or related
    if unused:
        warn(f"{source} names {abbreviated(unused)}, which no run here used.")
    return related


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def _read_scores(path: Path) -> list[PublishedScore]:
    scores = []
    for where, row in _read_csv(
        path, ["dataset", "method"], ["score", "return", "std", "source", "fingerprint"]
    ).items():
        normalised = "score" in row
        fingerprint = row.get("fingerprint", "").lower()
        if normalised == ("return" in row):
            raise OfflineRLError(f"{where}: give either `score`, normalised so that 100 is best, or `return`.")
        if row.get("std", 0) < 0:
            raise OfflineRLError(f"{where}: std is negative. Give a standard deviation, or none.")
        if fingerprint and not re.fullmatch("[0-9a-f]{8,64}", fingerprint):
            raise OfflineRLError(f"{where}: that is no fingerprint. Give its first 8 digits or more.")
        mean = row["score"] if normalised else row["return"]
        source = row.get("source", path.stem)
        scores.append(
            PublishedScore(row["dataset"], row["method"], source, mean, row.get("std"), normalised, fingerprint)
        )
    return scores


def _is_about(score: PublishedScore, task: Task) -> bool:
    d4rl_dataset = d4rl.entries().get(score.dataset.lower())
    successor = d4rl_dataset.successor if d4rl_dataset else None
    return task.dataset.dataset_id in (score.dataset, successor) or _is_d4rls_file(score, task)


def _is_d4rls_file(score: PublishedScore, task: Task) -> bool:
    return task.dataset.source.get("d4rl") == score.dataset.lower()


def _their_scale(score: PublishedScore, task: Task) -> Scale | None:
    """Whatever reference the user gave, papers on D4RL's files use D4RL's."""
    return (_dataset_scale(task) if _is_d4rls_file(score, task) else None) or task.reference


def _why_not_comparable(score: PublishedScore, task: Task, results: Results) -> str | None:
    name = task.dataset.dataset_id
    contents = {other.dataset.fingerprint for other in results.tasks if other.dataset.dataset_id == name}
    if score.dataset.lower() in d4rl.entries() and not _is_d4rls_file(score, task):
        return "They come from D4RL's own files, and ours from other data, such as Minari's."
    if not task.dataset.fingerprint.startswith(score.fingerprint):
        return f"Their {name} has another fingerprint."
    if len(contents) > 1 and not score.fingerprint and not _is_d4rls_file(score, task):
        return f"Our runs have several contents of {name}, and no fingerprint says which is theirs."
    if score.normalised and not _their_scale(score, task):
        return f"Theirs are normalised, and {name} has no reference returns here."
    return None


def _as_return(score: PublishedScore, task: Task) -> PublishedScore:
    scale = _their_scale(score, task)
    if not (score.normalised and scale):
        return score
    point = (scale.high - scale.low) / 100
    std = None if score.std is None else score.std * point
    return score._replace(mean=scale.low + score.mean * point, std=std, normalised=False)


def _read_csv(path: Path, required: Sequence[str], optional: Sequence[str]) -> dict[str, dict[str, Any]]:
    """Each row without its empty cells, under the words that name its line in a message."""
    header, lines = _header_and_lines(path, required)
    known = [*required, *optional]
    for name in filter(None, header):
        if name not in known:
            warn(f"The column {name!r} of {path} is not used.{did_you_mean(name, known)}")
        elif header.count(name) > 1:
            raise OfflineRLError(f"{path} has two columns named {name!r}. Keep one.")
    if not lines:
        raise OfflineRLError(f"{path} has no rows below its header. Add some, or leave the file out.")
    rows: dict[str, dict[str, Any]] = {}
    for where, cells in lines.items():
        rows[where] = {name: cell for name, cell in itertools.zip_longest(header, cells, fillvalue="") if cell}
        if "" in rows[where]:
            raise OfflineRLError(f"{where}: a cell has no column name above it. Quote text that has a comma in it.")
        for name in required:
            if name not in rows[where]:
                raise OfflineRLError(f"{where}: {name} is empty. Fill it in, or remove the line.")
    _parse_numbers(rows, [name for name in known if name in _NUMBER_COLUMNS])
    return rows


def _header_and_lines(path: Path, required: Sequence[str]) -> tuple[list[str], dict[str, list[str]]]:
    """The header is the first line that names the required columns. Comments and repeated headers are passed over."""
    text = read_text(path, MAX_BYTES).rstrip("\x1a")
    for separator in ",;\t|":
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
        try:
            lines = {f"{path}, line {reader.line_num}": [" ".join(cell.split()) for cell in cells] for cells in reader}
        except csv.Error as error:
            raise OfflineRLError(f"{path} is not a table ({first_line(error)}). Save it as CSV.") from None
        header = None
        below = {}
        for where, cells in lines.items():
            if not header and set(required) <= set(map(normal_key, cells)):
                header = cells
            elif header and any(cells) and cells != header and not cells[0].startswith("#"):
                below[where] = cells
        if header:
            return list(map(normal_key, header)), below
    raise OfflineRLError(f"{path} has no header with the columns {', '.join(required)}. Save it as CSV, with one.")


def _parse_numbers(rows: dict[str, dict[str, Any]], columns: Sequence[str]) -> None:
    """A file has one decimal mark: the one that all of its numbers fit. `3,234` alone fits both, and is not guessed."""
    texts = {
        (where, name): unicodedata.normalize("NFKC", row[name]).replace("\u2212", "-").replace("\u2019", "'")
        for where, row in rows.items()
        for name in columns
        if name in row
    }
    marks = list(_NUMBERS)
    for (where, name), text in texts.items():
        marks = [mark for mark in marks if _NUMBERS[mark].fullmatch(text)]
        if not marks:
            raise OfflineRLError(f"{where}: {name} is {text[:40]!r}. Write every number in the form 1234.5.")
    for (where, name), text in texts.items():
        if len(marks) > 1 and "," in text:
            raise OfflineRLError(f"{where}: the comma in {text!r} may mark decimals or thousands. Write it as 1234.5.")
        ungrouped = re.sub(rf"[^\d{marks[0]}eE+-]", "", text)
        rows[where][name] = float(ungrouped.replace(",", "."))
