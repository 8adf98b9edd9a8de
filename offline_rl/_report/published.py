"""Scores that others published. They stand beside ours only if they come from the same data."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from offline_rl._core.console import warn
from offline_rl._core.errors import OfflineRLError
from offline_rl._core.paths import bundled
from offline_rl._report.blocks import Table, Value
from offline_rl._report.printing import NOTHING, as_precise_as, number, rounded, some
from offline_rl._report.scales import Scale
from offline_rl._report.small_tables import read_table
from offline_rl._report.study import Study, Task
from offline_rl._sources import d4rl

SHORTEST_FINGERPRINT = 8


class Entry(NamedTuple):
    """One line of a file of published scores."""

    dataset: str
    method: str
    source: str
    value: float
    std: float | None
    normalised: bool
    fingerprint: str

    @property
    def label(self) -> str:
        return f"{self.method} (published, {self.source})"


class Return(NamedTuple):
    mean: float
    std: float | None


@dataclasses.dataclass
class Published:
    comparable: dict[str, dict[Task, Return]] = dataclasses.field(default_factory=dict)
    """By label, as returns, whatever unit they were published in."""
    others: dict[Entry, str] = dataclasses.field(default_factory=dict)
    """With the reason that each cannot be compared."""

    def table_of_others(self) -> Table | None:
        if not self.others:
            return None
        labels = list(dict.fromkeys(entry.label for entry in self.others))
        rows: dict[str, dict[str, Value]] = {}
        for entry in self.others:
            text = rounded(entry.value, 1) if entry.normalised else number(entry.value)
            spread = "" if entry.std is None else f"± {as_precise_as(text, entry.std)}"
            name = f"{entry.dataset} ({'normalised' if entry.normalised else 'return'})"
            rows.setdefault(name, {})[entry.label] = Value(text, spread, italic=True)
        return Table(
            ["Dataset", *labels],
            [[name, *(values.get(label, NOTHING) for label in labels)] for name, values in rows.items()],
            numbers=range(1, len(labels) + 1),
            caption=" ".join(
                ["These published scores cannot be compared with ours.", *dict.fromkeys(self.others.values())]
            ),
        )


def read_published(sources: Sequence[str], study: Study, scales: Mapping[Task, Scale]) -> Published:
    """Each source is the name of a bundled file, or a path."""
    published, seen = Published(), set()
    for source in dict.fromkeys(sources):
        included = {path.stem: path for path in (bundled("configs") / "published").glob("*.csv")}.get(source.lower())
        if included and study.choice != "final":
            raise OfflineRLError(
                f"{source}'s scores are those of last policies, so --best would flatter ours. Drop one."
            )
        entries = _read(included or Path(source))
        related = [(entry, task) for entry in entries for task in study.tasks if _is_about(entry, task)]
        if not related:
            ours = sorted({task.dataset.dataset_id for task in study.tasks})
            theirs = list(dict.fromkeys(entry.dataset for entry in entries))
            raise OfflineRLError(
                f"{source} has no scores for {some(ours)}. It has {some(theirs)}. "
                "Name datasets by their IDs or D4RL names, or leave out --published."
            )
        if included:
            related = _of_our_algorithms(related, study)
        elif unused := sorted({entry.dataset for entry in entries} - {entry.dataset for entry, _ in related}):
            warn(f"{source} names {some(unused)}, which no run here used.")
        for entry, task in related:
            if (entry.label, entry.dataset, task) in seen:
                raise OfflineRLError(f"{source} gives {entry.label} on {entry.dataset} twice. Keep one.")
            seen.add((entry.label, entry.dataset, task))
            _place(published, entry, task, study, scales.get(task))
    return published


def _read(path: Path) -> list[Entry]:
    numeric, entries = ["score", "return", "std"], []
    for line, row in read_table(path, ["dataset", "method"], [*numeric, "source", "fingerprint"], numeric).items():
        if ("score" in row) == ("return" in row):
            raise OfflineRLError(
                f"{path}, line {line}: give either `score`, normalised so that 100 is best, or `return`."
            )
        if row.get("std", 0) < 0:
            raise OfflineRLError(f"{path}, line {line}: std is negative. Give a standard deviation, or none.")
        if not re.fullmatch(
            rf"([0-9a-f]{{{SHORTEST_FINGERPRINT},64}})?", content := row.get("fingerprint", "").lower()
        ):
            raise OfflineRLError(
                f"{path}, line {line}: that is no fingerprint. Give its first {SHORTEST_FINGERPRINT} digits or more."
            )
        source, value = row.get("source", path.stem), row["score" if "score" in row else "return"]
        entries.append(Entry(row["dataset"], row["method"], source, value, row.get("std"), "score" in row, content))
    return entries


def _is_about(entry: Entry, task: Task) -> bool:
    """Whether it is on the task's data, or on data that one might take for it."""
    known = d4rl.entries().get(entry.dataset.lower())
    return task.dataset.dataset_id in (entry.dataset, known and known.successor) or _is_d4rls_file(entry, task)


def _is_d4rls_file(entry: Entry, task: Task) -> bool:
    return task.dataset.source.get("d4rl") == entry.dataset.lower()


def _of_our_algorithms(related: list[tuple[Entry, Task]], study: Study) -> list[tuple[Entry, Task]]:
    """A bundled file has too many methods for one table. Keep those that were run here, or all if none was."""

    def plain(name: str) -> str:
        return re.sub(r"[\W_]", "", name.lower())

    ours = {plain(name) for method in study.methods for name in (method.values["algorithm"], method.label)}
    return [pair for pair in related if plain(pair[0].method) in ours] or related


def _place(published: Published, entry: Entry, task: Task, study: Study, scale: Scale | None) -> None:
    name = task.dataset.dataset_id
    contents = {other.dataset.fingerprint for other in study.tasks if other.dataset.dataset_id == name}
    if _is_d4rls_file(entry, task) and (own := task.dataset.reference):
        scale = Scale(own.low, own.high, own.name)  # Whatever reference the user gave, papers use D4RL's.

    if entry.dataset.lower() in d4rl.entries() and not _is_d4rls_file(entry, task):
        published.others[entry] = "They come from D4RL's own files, and ours from other data, such as Minari's."
    elif not task.dataset.fingerprint.startswith(entry.fingerprint):
        published.others[entry] = f"Their {name} has another fingerprint."
    elif len(contents) > 1 and not entry.fingerprint and not _is_d4rls_file(entry, task):
        published.others[entry] = f"Our runs have several contents of {name}, and no fingerprint says which is theirs."
    elif not entry.normalised:
        published.comparable.setdefault(entry.label, {})[task] = Return(entry.value, entry.std)
    elif scale and scale.reference:
        std = None if entry.std is None else scale.return_of(entry.std) - scale.low
        published.comparable.setdefault(entry.label, {})[task] = Return(scale.return_of(entry.value), std)
    else:
        published.others[entry] = f"Theirs are normalised, and {name} has no reference returns here."
