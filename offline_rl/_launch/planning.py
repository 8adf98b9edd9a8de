"""Matching what a sweep asks for to the runs that a folder already holds. Nothing here writes."""

import collections
import dataclasses
import hashlib
import itertools
from collections.abc import Iterable, Sequence
from pathlib import Path

from offline_rl._core.errors import OfflineRLError
from offline_rl._launch.grid import Point, current_settings, identity
from offline_rl._launch.states import states_of
from offline_rl._runs.methods import NamedMethod, read_method
from offline_rl._runs.run import Run, is_run, is_unused
from offline_rl._settings.schema import Settings


@dataclasses.dataclass(frozen=True)
class Planned:
    path: Path
    settings: Settings
    method: NamedMethod | None
    run: Run | None = None
    state: str = "new"
    automatic: tuple[str, ...] = ()

    @property
    def active(self) -> bool:
        return self.state in ("queued", "running")

    @property
    def falls_short(self) -> bool:
        """Whether the run that was found has fewer steps than the sweep asks for."""
        return self.run is not None and self.run.settings.steps < self.settings.steps

    @property
    def extends_from(self) -> int | None:
        return self.run.settings.steps if self.run and self.falls_short and not self.active else None

    @property
    def to_start(self) -> bool:
        return not self.active and (self.state != "finished" or self.falls_short)


def runs_in(folder: Path) -> list[Run]:
    """A fine-tuned run is left out: it is not the run that its settings would give."""
    if is_run(folder) or (folder.exists() and not folder.is_dir()):
        raise OfflineRLError(f"{folder} is a single run or a file, not a sweep's folder. Choose another --out.")
    runs = [Run.open(path) for path in sorted(folder.glob("*")) if is_run(path)]
    return [run for run in runs if not run.record.parent]


def plan(points: Sequence[Point], folder: Path, existing: Sequence[Run]) -> list[Planned]:
    """Give each point the run that has its settings, or a shorter one to extend, or a new folder."""
    states = {state.run.path: state.state for state in states_of(existing, need_queue=True)}
    planned: dict[Path, Planned] = {}
    for (name, settings, method, automatic), run in zip(points, _matches(points, existing), strict=True):
        settings = settings.model_copy(update={"wandb_group": settings.wandb_group or folder.resolve().name})
        if run:
            planned[run.path] = Planned(run.path, settings, method, run, states[run.path])
        else:
            paths = (folder / (f"{name}-{number}" if number > 1 else name) for number in itertools.count(1))
            path = next(path for path in paths if path not in planned and is_unused(path))
            planned[path] = Planned(path, settings, method, automatic=automatic)
    return list(planned.values())


def _matches(points: Sequence[Point], runs: Sequence[Run]) -> list[Run | None]:
    names = [point.method and point.method.name for point in points]
    keys = [identity(point.settings, ignoring=["steps"]) for point in points]
    wanted_names, lengths = set(names), collections.Counter(zip(names, keys, strict=True))
    free: dict[str, list[tuple[str | None, Run]]] = collections.defaultdict(list)
    for run in sorted(runs, key=lambda run: (-run.settings.steps, not run.is_finished())):
        method = read_method(run)
        free[identity(current_settings(run), ignoring=["steps"])].append((method.name if method else None, run))

    found: list[Run | None] = [None] * len(points)
    # A method's own runs come first. It may then take over those that no other method of the study claims.
    for own, extending in itertools.product((True, False), (False, True)):
        for index, (point, name, key) in enumerate(zip(points, names, keys, strict=True)):
            # A grid over `steps` compares lengths, so each length is trained from the start.
            if found[index] or (extending and lengths[name, key] > 1):
                continue
            for place, (label, run) in enumerate(free[key]):
                fits = (
                    run.settings.steps < point.settings.steps
                    if extending
                    else run.settings.steps == point.settings.steps
                )
                if fits and (label == name if own else label is None or label not in wanted_names):
                    found[index] = free[key].pop(place)[1]
                    break
    return found


def outdated(planned: Sequence[Planned], existing: Sequence[Run]) -> list[Run]:
    """Runs that bear a method's name, although the study now gives that method other settings on their dataset."""
    current = {(p.method.name, p.settings.source): identity(p.settings, ignoring=["seed"]) for p in planned if p.method}
    taken = {entry.path for entry in planned}
    return [
        run
        for run in existing
        if run.path not in taken
        and (method := read_method(run))
        and current.get((method.name, run.settings.source))
        not in (None, identity(current_settings(run), ignoring=["seed"]))
    ]


def default_folder(points: Sequence[Point]) -> Path:
    """The folder that an earlier submission of this grid made, whatever its seeds; otherwise a new one.

    The hash in its name changes when a release adds a setting, so a folder is known by the runs that it holds.
    """
    stem = "-".join(["sweep", *sorted({point.settings.algorithm for point in points})])
    wanted = _lengths(point.settings for point in points)
    whole, shorter = [], []
    for folder in sorted(Path("runs").glob(f"{stem}-{'[0-9a-f]' * 8}")):
        held = _lengths(_readable_settings(folder))
        if all(lengths <= held.get(key, set()) for key, lengths in wanted.items()):
            whole.append((sum(map(len, held.values())), folder))
        elif held.keys() == wanted.keys() and all(max(held[key]) <= max(wanted[key]) for key in held):
            shorter.append((-sum(map(max, held.values())), folder))
    if whole or shorter:
        return min(whole or shorter)[1]
    configurations = sorted({identity(point.settings, ignoring=["seed"]) for point in points})
    return Path("runs") / f"{stem}-{hashlib.sha256(''.join(configurations).encode()).hexdigest()[:8]}"


def _lengths(grid: Iterable[Settings]) -> dict[str, set[int]]:
    """The values of `steps` that each configuration has."""
    lengths = collections.defaultdict(set)
    for settings in grid:
        lengths[identity(settings, ignoring=["seed", "steps"])].add(settings.steps)
    return dict(lengths)


def _readable_settings(folder: Path) -> Iterable[Settings]:
    """Damage in one sweep must not block another. If this folder is chosen, `plan` names the damage."""
    for path in folder.glob("*"):
        try:
            yield current_settings(Run.open(path))
        except OfflineRLError:
            continue
