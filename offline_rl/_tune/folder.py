"""A search's folder: its journal, `tune.json`, and a sweep for each stage. Repeating a search reuses all of them."""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from filelock import Timeout

from offline_rl._auto.preset import Resolved
from offline_rl._core.console import note
from offline_rl._core.errors import OfflineRLError
from offline_rl._core.files import new_folders, write_json
from offline_rl._core.locks import file_lock
from offline_rl._core.process import visible_gpus
from offline_rl._launch import local, slurm
from offline_rl._launch.grid import RunSpec, identity, run_name
from offline_rl._launch.plan import make_plan, runs_in
from offline_rl._launch.profile import Profile
from offline_rl._launch.status import states_of
from offline_rl._runs.methods import NamedMethod
from offline_rl._runs.run import DIVERGED, Run, is_unused
from offline_rl._schema.manifest import Record
from offline_rl._schema.records import read_record
from offline_rl._settings.engines import engine_for
from offline_rl._settings.registry import entry_of
from offline_rl._settings.resolve import resolve
from offline_rl._settings.schema import Settings
from offline_rl._sources.fetch import fetch
from offline_rl._tune.space import Space

FORMAT_VERSION = 1
JOURNAL_NAME = "tune.json"


class Trial(Record):
    parameters: dict[str, Any]
    """Its `algorithm`, and its values as `ALGORITHM.key`."""
    scored: bool = False
    score: float | None = None
    """Of its short run; None if that diverged."""


class Journal(Record):
    format_version: int = FORMAT_VERSION
    question: dict[str, Any]
    """All that must stay the same when the search goes on."""
    trials: list[Trial]


@dataclasses.dataclass
class SearchFolder:
    path: Path
    profile: Profile | None
    """None is this machine."""
    parallel: int

    def read_journal(self) -> Journal | None:
        if (self.path / JOURNAL_NAME).is_file():
            return read_record(
                self.path / JOURNAL_NAME, Journal, FORMAT_VERSION, "Restore it, or choose another --out."
            )
        if not is_unused(self.path):
            raise OfflineRLError(f"{self.path} exists, and holds no search. Choose another --out.")
        return None

    def has_legacy_split(self) -> bool:
        """Whether it holds runs that set episodes aside as release 0.1.0 did. New runs set others aside."""
        runs = runs_in(self.path / "trials")
        return any(run.record.legacy_preprocessing and not run.settings.eval_episodes for run in runs)

    def save(self, journal: Journal) -> None:
        write_json(self.path / JOURNAL_NAME, journal.model_dump())

    def with_earlier_choices(self, space: Space) -> Space:
        """A search keeps the values that `auto` chose when it began, although a later release may choose others."""
        journal = self.read_journal()
        question = journal.question if journal else {}
        recorded = question.get("settings", {}).get(space.name)
        if not recorded:
            return space
        settings, automatic = space.start
        earlier = space.entry.settings_class.default_values() | recorded
        were_automatic = question.get("automatic", {}).get(space.name, automatic)
        kept = {key: earlier[key] for key in automatic if key in were_automatic or key not in recorded}
        return dataclasses.replace(space, start=Resolved(settings.model_copy(update=kept), automatic))

    def earlier_episodes(self) -> dict[str, int]:
        """A search goes on scoring its trials on as many episodes as it began with."""
        journal = self.read_journal()
        episodes = journal and journal.question.get("scoring", {}).get("eval_episodes")
        return {"eval_episodes": episodes} if episodes else {}

    @contextlib.contextmanager
    def opened(self, question: dict[str, Any], automatic: dict[str, Any]) -> Iterator[Journal]:
        """Keep other searches out. A new search that is refused before its first run leaves nothing behind."""
        with new_folders(self.path), contextlib.ExitStack() as held:
            try:
                held.enter_context(file_lock(self.path / ".lock").acquire(timeout=1))
            except Timeout:
                raise OfflineRLError(f"Another process is tuning in {self.path}. Wait for it, or stop it.") from None
            journal = self.read_journal()
            if not journal:
                held.callback(self._remove_if_unused)
                journal = Journal(question=question | {"automatic": automatic}, trials=[])
                self.save(journal)
            for key in question:
                if not _agrees(question[key], journal.question.get(key)):
                    raise OfflineRLError(
                        f"{self.path} holds a search with other {key}. Repeat the command that began it, with more "
                        "--trials if you wish, or choose another --out."
                    )
            yield journal

    def _remove_if_unused(self) -> None:
        if not any(path.is_dir() for path in self.path.iterdir()):
            (self.path / JOURNAL_NAME).unlink(missing_ok=True)
            (self.path / ".lock").unlink(missing_ok=True)

    @functools.cached_property
    def _has_gpus(self) -> bool:
        return bool(self.profile.gpus if self.profile else visible_gpus())

    def trial_engine(self, full_length: Settings) -> str:
        """Alone, a short trial would not repay compiling. But it shares its compiled code with the full run."""
        on_gpu = self._has_gpus and full_length.device != "cpu"
        is_compiled = engine_for(full_length, fetch(full_length.source).manifest, on_gpu) == "compiled"
        return "compiled" if is_compiled else full_length.engine

    def train(self, specs: Sequence[RunSpec], stage: str) -> list[Run]:
        """A run for each spec, which has finished or diverged. Specs with equal settings share one."""
        folder = self.path / stage
        distinct: dict[str, RunSpec] = {}
        for spec in specs:
            distinct.setdefault(identity(spec.settings), spec)
        plan = make_plan(list(distinct.values()), folder, runs_in(folder))
        missing = [planned.spec for planned in plan if not (planned.existing and _has_result(planned.existing))]
        if not all(planned.existing for planned in plan) and self.has_legacy_split():
            raise OfflineRLError(
                f"Release 0.1.0 began the search in {self.path}, and new runs would train on the episodes that it kept "
                "for the verdict. Choose another --out."
            )
        if missing:
            self._train(missing, folder)
            plan = make_plan(list(distinct.values()), folder, runs_in(folder))
        runs = {key: Run.open(planned.path) for key, planned in zip(distinct, plan, strict=True)}
        for state in states_of([run for run in runs.values() if not _has_result(run)]):
            reason = f" ({state.reason})" if state.reason else ""
            raise OfflineRLError(f"{state.run.path} is {state.state}{reason}. Repeat this command to go on from there.")
        return [runs[identity(spec.settings)] for spec in specs]

    def _train(self, specs: Sequence[RunSpec], folder: Path) -> None:
        if self.profile:
            plan, _ = slurm.submit(specs, folder, self.profile)
            note(f"Waiting for {len(plan)} runs on SLURM. If this command ends, they go on, and it can be repeated.")
            runs = [Run.open(planned.path) for planned in plan]
            pause = 2.0
            while any(state.active for state in states_of(runs, need_queue=True)):
                time.sleep(pause)
                pause = min(pause * 1.1, 30)
        elif self.parallel > 1:
            local.train_in_workers(specs, folder, self.parallel)
        else:
            # A population would need a compilation of its own.
            is_compiled = any(spec.settings.engine == "compiled" for spec in specs)
            for group in [[spec] for spec in specs] if is_compiled else [specs]:
                try:
                    local.train_here(group, folder)
                except OfflineRLError as error:
                    if DIVERGED not in str(error):
                        raise


def run_spec(name: str, candidate: Resolved, changes: dict[str, Any], is_method: bool = False) -> RunSpec:
    """With `is_method`, a report shows the run under that name."""
    changes = changes | {"keep_policies": 1}
    settings = resolve(entry_of(candidate.settings), changes, base=candidate.settings.model_dump())
    automatic = tuple(key for key in candidate.automatic if key not in changes)
    method = NamedMethod(name=name) if is_method else None
    folder_name = run_name(name.replace(",", "").replace(" ", "-"), settings)
    return RunSpec(folder_name, settings, method, automatic, may_extend=False)


def _has_result(run: Run) -> bool:
    """Diverging is a result too. Any other failure says nothing of the settings."""
    status = run.status()
    return status.state == "finished" or (status.state == "failed" and (status.reason or "").startswith(DIVERGED))


def _agrees(asked: Any, recorded: Any) -> bool:
    """A setting that a later release added or removed is no change."""
    if isinstance(asked, dict) and isinstance(recorded, dict):
        return all(_agrees(asked[key], recorded[key]) for key in asked.keys() & recorded.keys())
    return asked == recorded
