"""From what a user calls an algorithm to its class. An algorithm's file, and so torch, is imported only on demand."""

import dataclasses
import functools
import importlib.metadata
import inspect
import pkgutil
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import Field, create_model

from offline_rl._core.errors import OfflineRLError, did_you_mean
from offline_rl._settings import user_code
from offline_rl._settings.schema import OfflineSettings, ScratchSettings, Settings
from offline_rl._settings.user_code import Code

ENTRY_POINT_GROUP = "offline_rl.algorithms"


@dataclasses.dataclass(frozen=True, eq=False)
class Entry:
    name: str
    algorithm: Any
    """Its class."""
    settings_class: type[Settings]
    code: Code | None = None
    """None for a built-in algorithm."""
    sources: Mapping[str, bytes] = dataclasses.field(default_factory=dict)
    """The content of its files, for a run to keep."""

    @property
    def reference(self) -> str:
        """What a user types to name it."""
        return self.code.reference if self.code else self.name

    @property
    def sections(self) -> list[str]:
        """The sections of presets and config files that it reads. A subclass of IQL reads `iql:` and then its own."""
        parents = (_built_in_name(parent) for parent in self.algorithm.__mro__ if self.code)
        return list(dict.fromkeys(filter(None, [next(filter(None, parents), None), self.name.lower()])))

    @property
    def preset_sections(self) -> list[str]:
        """A user's class does not get the values of a later built-in one that merely has its name."""
        inherited = [_built_in_name(parent) for parent in self.algorithm.__mro__]
        return [name for name in self.sections if name not in LATER_NAMES or name in inherited]


_loaded: dict[tuple[str, str], Entry] = {}


def find_algorithm(given: "str | type | Entry") -> Entry:
    """By a built-in name, `FILE.py:Class`, `package.module:Class`, an entry point's name, or the class itself."""
    if isinstance(given, Entry):
        return given
    if not isinstance(given, str):
        _require_algorithm(given, repr(given))
        name = _built_in_name(given)
        return _built_in(name) if name else _register(given.__name__, given, *user_code.of_class(given))
    if given.lower() in BUILT_IN and not (given.lower() in LATER_NAMES and given.lower() in _entry_points()):
        return _built_in(given.lower())
    if ":" in given or given.endswith(".py"):
        return _from_reference(None, given)
    points = _entry_points()
    if given.lower() in points:
        return _from_reference(points[given.lower()].name, points[given.lower()].value)
    names = [*BUILT_IN, *points]
    raise OfflineRLError(
        f"There is no algorithm {given!r}.{did_you_mean(given.lower(), names)} Choose from {', '.join(names)}, or name "
        "your own as FILE.py:Class."
    )


def _entry_points() -> dict[str, importlib.metadata.EntryPoint]:
    return {point.name.lower(): point for point in importlib.metadata.entry_points(group=ENTRY_POINT_GROUP)}


def entry_of(settings: Settings) -> Entry:
    """The algorithm that settings were resolved for in this process."""
    digest = getattr(settings, "code", None)
    return _loaded[settings.algorithm, digest] if digest else _built_in(settings.algorithm)


def known_settings_class(settings: Settings) -> type[Settings] | None:
    """That of a built-in algorithm, or of a user's that this process has already loaded."""
    try:
        return entry_of(settings).settings_class
    except KeyError:
        return None


def recorded_algorithm(name: str, code: Code | None, copy: Path) -> Entry:
    """The algorithm that a run names. `copy` is the folder in which it keeps the files of a user's."""
    if not code:
        if name not in BUILT_IN:
            raise OfflineRLError(f"{copy.parent} is a run of {name!r}, which this offline-rl lacks. Upgrade it.")
        return _built_in(name)
    if (name, code.digest) in _loaded:
        return _loaded[name, code.digest]
    user_code.require_consent(code, copy.parent)
    algorithm, sources = user_code.load_recorded(code, copy)
    return _register(name, algorithm, code, sources)


@functools.cache
def _built_in(name: str) -> Entry:
    algorithm = pkgutil.resolve_name(BUILT_IN[name])
    return Entry(name, algorithm, _declared_settings(algorithm))


def _built_in_name(algorithm: type) -> str | None:
    reference = f"{algorithm.__module__}:{algorithm.__qualname__}"
    return next((name for name, known in BUILT_IN.items() if known == reference), None)


def _from_reference(name: str | None, reference: str) -> Entry:
    code, sources = user_code.of_reference(reference)
    name = name or code.class_name.rpartition(".")[2]
    if (name, code.digest) in _loaded:
        return _register(name, _loaded[name, code.digest].algorithm, code, sources)
    _require_algorithm(algorithm := user_code.load(code, sources, Path(code.location).parent), reference)
    built_in = _built_in_name(algorithm)
    return _built_in(built_in) if built_in else _register(name, algorithm, code, sources)


def _register(name: str, algorithm: type, code: Code, sources: Mapping[str, bytes]) -> Entry:
    if (known := _loaded.get((name, code.digest))) and known.algorithm is algorithm and known.code == code:
        return known
    declared = _declared_settings(algorithm)
    if not issubclass(declared, OfflineSettings | ScratchSettings):
        raise OfflineRLError(
            f"{name} does not say which settings it has. Give the class a line such as `settings: MySettings`, where "
            "MySettings is a subclass of OfflineSettings."
        )
    if unusable := [key for key in declared.model_fields if key != key.lower() or key == "code"]:
        raise OfflineRLError(f"{name} has a setting {unusable[0]!r}. Give it a lower-case name other than `code`.")
    field = Field("", description="Hash of the algorithm's source. It cannot be set.")
    settings_class = create_model(declared.__name__, __base__=declared, code=(str, field))
    _loaded[name, code.digest] = entry = Entry(name, algorithm, settings_class, code, sources)
    return entry


def _require_algorithm(value: Any, reference: str) -> None:
    if not (isinstance(value, type) and issubclass(value, pkgutil.resolve_name("offline_rl.algorithms:Algorithm"))):
        raise OfflineRLError(f"{reference} is not a subclass of offline_rl.algorithms.Algorithm. Name one that is.")


def _declared_settings(algorithm: type) -> type[Settings]:
    """The class that the nearest `settings: ...` annotation names."""
    owner = next(parent for parent in algorithm.__mro__ if "settings" in inspect.get_annotations(parent))
    declared = inspect.get_annotations(owner)["settings"]
    if isinstance(declared, str):  # Under `from __future__ import annotations`.
        declared = getattr(owner, declared, None) or getattr(sys.modules[owner.__module__], declared, None)
    return declared if isinstance(declared, type) else Settings


class _BuiltInSettings(Mapping[str, type[Settings]]):
    def __getitem__(self, name: str) -> type[Settings]:
        return _built_in(name).settings_class

    def __contains__(self, name: object) -> bool:
        return name in BUILT_IN

    def __iter__(self) -> Iterator[str]:
        return iter(BUILT_IN)

    def __len__(self) -> int:
        return len(BUILT_IN)


SETTINGS = _BuiltInSettings()


BUILT_IN = {
    "cql": "offline_rl.algorithms.cql:CQL",
    "iql": "offline_rl.algorithms.iql:IQL",
    "bc": "offline_rl.algorithms.bc:BC",
    "td3bc": "offline_rl.algorithms.td3bc:TD3BC",
    "rebrac": "offline_rl.algorithms.rebrac:ReBRAC",
    "calql": "offline_rl.algorithms.calql:CalQL",
    "sac": "offline_rl.algorithms.sac:SAC",
    "dqn": "offline_rl.algorithms.dqn:DQN",
    "sacn": "offline_rl.algorithms.sacn:SACN",
    "edac": "offline_rl.algorithms.sacn:EDAC",
    "dt": "offline_rl.algorithms.dt:DT",
    "fql": "offline_rl.algorithms.fql:FQL",
    "gcbc": "offline_rl.algorithms.goals:GCBC",
    "gciql": "offline_rl.algorithms.goals:GCIQL",
    "dreamer": "offline_rl.algorithms.dreamer.learning:Dreamer",
    "efficientzero": "offline_rl.algorithms.efficientzero.learning:EfficientZero",
}
LATER_NAMES = ("sacn", "edac", "dt", "fql", "gcbc", "gciql", "dreamer", "efficientzero")
"""An earlier release left these to users, whose own algorithms of such a name keep their meaning."""
WITHOUT_AUTO = frozenset({"sacn", "edac", "dt", "gcbc", "gciql", "dreamer", "efficientzero"})
"""The preset `auto` has no rules for these, although they can learn from a dataset."""
