"""Matching the runs that a sweep asks for to those that a folder already holds. Nothing here writes."""

import collections
import contextlib
import dataclasses
import hashlib
import itertools
from collections.abc import Iterable, Sequence
from pathlib import Path

from offline_rl._core.errors import OfflineRLError
from offline_rl._launch.grid import RunSpec, identity
from offline_rl._launch.status import states_of
from offline_rl._runs.methods import read_method
from offline_rl._runs.run import Run, is_run, is_unused
from offline_rl._settings.registry import known_settings_class
from offline_rl._settings.schema import OPERATIONAL, Settings


@dataclasses.dataclass(frozen=True)
class PlannedRun:
    path: Path
    spec: RunSpec
    existing: Run | None = None
    state: str = "new"

    @property
    def active(self) -> bool:
        return self.state in ("queued", "running")

    @property
    def falls_short(self) -> bool:
        return self.existing is not None and self.existing.settings.steps < self.spec.settings.steps

    @property
    def extends_from(self) -> int | None:
        return self.existing.settings.steps if self.existing and self.falls_short and not self.active else None

    @property
    def to_start(self) -> bool:
        return not self.active and (self.state != "finished" or self.falls_short)


def runs_in(folder: Path, finetuned: bool = False) -> list[Run]:
    """Those that were fine-tuned, or the others. A fine-tuned run is not the run that its settings alone would give."""
    if is_run(folder) or folder.is_file():
        raise OfflineRLError(f"{folder} is a single run or a file, not a sweep's folder. Choose another --out.")
    runs = [Run.open(path) for path in sorted(folder.glob("*")) if is_run(path)]
    return [run for run in runs if bool(run.record.parent) == finetuned]


def current_settings(run: Run) -> Settings:
    """A run's settings, with any that were added since it was made. No code that it names is imported."""
    settings_class = known_settings_class(run.settings)
    return run.settings_as(settings_class) if settings_class else run.settings


def make_plan(specs: Sequence[RunSpec], folder: Path, existing: Sequence[Run]) -> list[PlannedRun]:
    """Give each spec the run that has its settings, or a shorter one to extend, or a new folder."""
    specs = _with_earlier_choices(specs, existing)
    states = {state.run: state.state for state in states_of(existing, need_queue=True)}
    planned = []
    taken = set()
    for spec, run in zip(specs, _matches(specs, existing), strict=True):
        group = spec.settings.wandb_group or folder.resolve().name
        spec = spec._replace(settings=spec.settings.model_copy(update={"wandb_group": group}))
        if run:
            planned.append(PlannedRun(run.path, spec, run, states[run]))
            continue
        names = itertools.chain([spec.name], (f"{spec.name}-{number}" for number in itertools.count(2)))
        # Some file systems do not tell `IQL` from `iql`.
        name = next(name for name in names if name.lower() not in taken and is_unused(folder / name))
        taken.add(name.lower())
        planned.append(PlannedRun(folder / name, spec))
    return planned


def _with_earlier_choices(specs: Sequence[RunSpec], runs: Sequence[Run]) -> list[RunSpec]:
    """A sweep keeps the values that `auto` chose for its earlier runs, although a later release may choose others."""
    earlier = collections.defaultdict(list)
    for run in {identity(run.settings, ["seed"]): run for run in runs if run.record.automatic}.values():
        values = current_settings(run).model_dump()
        added_since = values.keys() - dict(run.settings).keys()
        earlier[run.settings.algorithm, run.settings.source].append((values, added_since | set(run.record.automatic)))
    kept = []
    for spec in specs:
        asked = spec.settings.model_dump(exclude={*OPERATIONAL, "seed", "steps"})
        for values, not_given in earlier[spec.settings.algorithm, spec.settings.source]:
            chosen = {key: values[key] for key in spec.automatic if key in not_given}
            if all(key in chosen or values.get(key) == asked[key] for key in asked):
                spec = spec._replace(settings=spec.settings.model_copy(update=chosen))
                break
        kept.append(spec)
    return kept


def _matches(specs: Sequence[RunSpec], runs: Sequence[Run]) -> list[Run | None]:
    names = [spec.method.name if spec.method else None for spec in specs]
    starts = [(spec.parent.record.id, spec.parent.settings.steps) if spec.parent else None for spec in specs]
    keys = [(identity(spec.settings, ignoring=["steps"]), start) for spec, start in zip(specs, starts, strict=True)]
    length_counts = collections.Counter(zip(names, keys, strict=True))
    run_names = {run: method_name(run) for run in runs}
    wanted_names = set(names) - {None}
    free = collections.defaultdict(list)
    for run in sorted(runs, key=lambda run: (-run.settings.steps, not run.is_finished())):
        start = (run.record.parent.id, run.record.parent.step) if run.record.parent else None
        free[identity(current_settings(run), ignoring=["steps"]), start].append(run)

    matches: list[Run | None] = [None] * len(specs)
    # A method's own runs come first. It may then take over those that no other method of the study claims.
    for same_name, extending in itertools.product((True, False), (False, True)):
        for index, (spec, name, key) in enumerate(zip(specs, names, keys, strict=True)):
            # A grid over `steps` compares lengths, so each length is trained from the start.
            if matches[index] or (extending and (length_counts[name, key] > 1 or not spec.may_extend)):
                continue
            for run in free[key]:
                shortfall = spec.settings.steps - run.settings.steps
                fits = shortfall > 0 if extending else shortfall == 0
                may_take = run_names[run] == name if same_name else run_names[run] not in wanted_names
                if fits and may_take:
                    matches[index] = run
                    free[key].remove(run)
                    break
    return matches


def method_name(run: Run) -> str | None:
    method = read_method(run)
    return method.name if method else None


def outdated_runs(plan: Sequence[PlannedRun], existing: Sequence[Run]) -> list[Run]:
    """Runs that bear a method's name, although the study now gives that method other settings on their dataset."""
    specs = [planned.spec for planned in plan]
    current = {(spec.method.name, spec.settings.source): spec.settings for spec in specs if spec.method}
    taken = {planned.path for planned in plan}
    outdated = []
    for run in existing:
        settings = current.get((method_name(run) or "", run.settings.source))
        if settings and identity(settings, ["seed"]) != identity(current_settings(run), ["seed"]):
            outdated.append(run)
    return [run for run in outdated if run.path not in taken]


def default_folder(specs: Sequence[RunSpec]) -> Path:
    """The folder that an earlier submission of this grid made, whatever its seeds; otherwise a new one.

    The hash in its name changes when a release adds a setting, so a folder is known by the runs that it holds.
    """
    stem = "-".join(["sweep", *sorted({spec.settings.algorithm for spec in specs})])
    complete = []
    shorter = []
    for folder in sorted(Path("runs").glob(f"{stem}-{'[0-9a-f]' * 8}")):
        runs = _readable_runs(folder)
        held = _lengths(map(current_settings, runs))
        wanted = _lengths(spec.settings for spec in _with_earlier_choices(specs, runs))
        if all(wanted[key] <= held.get(key, set()) for key in wanted):
            complete.append((sum(map(len, held.values())), folder))
        elif held.keys() == wanted.keys() and all(max(held[key]) <= max(wanted[key]) for key in held):
            shorter.append((-sum(map(max, held.values())), folder))
    if complete or shorter:  # The smallest that holds them all, or else the one that has come furthest.
        return min(complete or shorter)[1]
    configurations = "".join(sorted({identity(spec.settings, ignoring=["seed"]) for spec in specs}))
    return Path("runs") / f"{stem}-{hashlib.sha256(configurations.encode()).hexdigest()[:8]}"


def _lengths(grid: Iterable[Settings]) -> dict[str, set[int]]:
    """The values of `steps` that each configuration has."""
    lengths: dict[str, set[int]] = {}
    for settings in grid:
        lengths.setdefault(identity(settings, ignoring=["seed", "steps"]), set()).add(settings.steps)
    return lengths


def _readable_runs(folder: Path) -> list[Run]:
    """Damage in one sweep must not block another. If this folder is chosen, planning names the damage."""
    runs = []
    for path in folder.glob("*"):
        with contextlib.suppress(OfflineRLError):
            run = Run.open(path)
            current_settings(run)
            runs.append(run)
    return runs
