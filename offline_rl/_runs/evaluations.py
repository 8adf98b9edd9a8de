"""The scores that `eval --name` keeps in a run, for reports."""

import re
from collections.abc import Sequence

from offline_rl._core.console import note
from offline_rl._core.errors import OfflineRLError
from offline_rl._core.files import write_json
from offline_rl._runs.run import Run
from offline_rl._schema.manifest import Record
from offline_rl._schema.records import read_record

FORMAT_VERSION = 1
FOLDER = "evaluations"
_FIX = "Run `offline-rl eval --name` again, which writes it anew."


class StoredScore(Record):
    policy: str
    step: int
    seed: int
    settings: dict[str, str]
    environment: str | None
    """None for the dataset's own."""
    arguments: dict[str, str]
    returns: tuple[float, ...]


class Evaluation(Record):
    run_step: int
    """How far the run had trained. If it goes on, its last and best policies become others."""
    scores: tuple[StoredScore, ...]


def require_valid_name(name: str) -> None:
    """It becomes a file's name."""
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}", name):
        raise OfflineRLError(f"{name!r} cannot name an evaluation. Use up to 64 letters, digits and ._-, as in windy.")


def write_evaluation(run: Run, name: str, run_step: int, scores: Sequence[StoredScore]) -> None:
    path = run.path / FOLDER / f"{name}.json"
    if path.exists():
        note(f"Replacing the evaluation {name} of {run.path}.")
    path.parent.mkdir(exist_ok=True)
    evaluation = Evaluation(run_step=run_step, scores=tuple(scores))
    write_json(path, {"format_version": FORMAT_VERSION} | evaluation.model_dump())


def read_evaluations(run: Run) -> dict[str, Evaluation]:
    paths = sorted((run.path / FOLDER).glob("*.json"))
    return {path.stem: read_record(path, Evaluation, FORMAT_VERSION, _FIX) for path in paths}
