"""A search's file, `tune.json`: what was asked for, and every trial. The runs beside it hold the rest."""

from pathlib import Path
from typing import Any

from offline_rl._core.errors import OfflineRLError
from offline_rl._core.files import write_json
from offline_rl._runs.run import is_unused
from offline_rl._schema.manifest import Record
from offline_rl._schema.records import read_record

FORMAT_VERSION = 1
FILE_NAME = "tune.json"
LOCK_NAME = ".lock"
_FIX = "Restore it from a copy, or choose another --out."


class Trial(Record):
    parameters: dict[str, Any]
    scored: bool = False
    score: float | None = None
    """Of its short run; None if that diverged."""


class Journal(Record):
    format_version: int = FORMAT_VERSION
    question: dict[str, Any]
    """All that must stay the same when the search goes on."""
    trials: list[Trial]

    def save(self, folder: Path) -> None:
        write_json(folder / FILE_NAME, self.model_dump())


def require_usable(folder: Path) -> None:
    if not ((folder / FILE_NAME).is_file() or is_unused(folder)):
        raise OfflineRLError(f"{folder} exists, and holds no search. Choose another --out.")


def open_journal(folder: Path, question: dict[str, Any]) -> Journal:
    if not (path := folder / FILE_NAME).exists():
        (journal := Journal(question=question, trials=[])).save(folder)
        return journal
    journal = read_record(path, Journal, FORMAT_VERSION, _FIX)
    if changed := [key for key in question if not _agrees(question[key], journal.question.get(key))]:
        raise OfflineRLError(
            f"{folder} holds a search with other {changed[0]}. Repeat the command that began it, with more --trials "
            "if you wish, or choose another --out."
        )
    return journal


def _agrees(asked: Any, recorded: Any) -> bool:
    """A setting that a later release added is not in the record, and is no change."""
    if isinstance(asked, dict) and isinstance(recorded, dict):
        return all(key in asked and _agrees(asked[key], value) for key, value in recorded.items())
    return asked == recorded
