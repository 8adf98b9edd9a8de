"""From what a user calls an algorithm to its class. Algorithms, and so torch, are imported only on demand."""

import dataclasses
import functools
import importlib
import importlib.metadata
import inspect
import sys
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, create_model

from offline_rl._core.errors import OfflineRLError, did_you_mean
from offline_rl._settings import BUILT_IN, user_code
from offline_rl._settings.schema import OfflineSettings, OnlineSettings, ScratchSettings, Settings
from offline_rl._settings.user_code import Code, LoadedCode

ENTRY_POINT_GROUP = "offline_rl.algorithms"


@dataclasses.dataclass(frozen=True, eq=False)
class RegisteredAlgorithm:
    name: str
    algorithm: Any
    """Its class."""
    settings_class: type[Settings]
    loaded: LoadedCode | None = None
    """None for a built-in algorithm."""

    @property
    def code(self) -> Code | None:
        return self.loaded.code if self.loaded else None

    @property
    def reference(self) -> str:
        """What a user types to name it."""
        return self.code.reference if self.code else self.name

    @property
    def family(self) -> str | None:
        """The built-in algorithm that it is or inherits from, and whose section of each preset it reads."""
        return next(filter(None, map(_built_in_name, self.algorithm.__mro__)), None)

    @property
    def sections(self) -> list[str]:
        """The sections of config files that it reads. A subclass of IQL reads `iql:` and then its own."""
        return list(dict.fromkeys(filter(None, [self.family, self.name.lower()])))


_loaded: dict[tuple[str, str], RegisteredAlgorithm] = {}
"""Users' algorithms, by name and digest."""


def find_algorithm(given: str | type | RegisteredAlgorithm) -> RegisteredAlgorithm:
    """By a built-in name, `FILE.py:Class`, `package.module:Class`, an entry point's name, or the class itself."""
    if isinstance(given, RegisteredAlgorithm):
        return given
    if not isinstance(given, str):
        _require_algorithm(given, repr(given))
        name = _built_in_name(given)
        return _built_in(name) if name else _register(given.__name__, user_code.of_class(given))
    if given.lower() in BUILT_IN:
        return _built_in(given.lower())
    if ":" in given or given.endswith(".py"):
        return _from_reference(given.rpartition(":")[2].rpartition(".")[2], given)
    points = {point.name.lower(): point for point in importlib.metadata.entry_points(group=ENTRY_POINT_GROUP)}
    if given.lower() in points:
        return _from_reference(points[given.lower()].name, points[given.lower()].value)
    names = [*BUILT_IN, *points]
    raise OfflineRLError(
        f"There is no algorithm {given!r}.{did_you_mean(given.lower(), names)} Choose from {', '.join(names)}, or name "
        "your own as FILE.py:Class."
    )


def entry_of(settings: Settings) -> RegisteredAlgorithm:
    """The algorithm that settings were resolved for in this process."""
    digest = dict(settings).get("code")
    return _loaded[settings.algorithm, digest] if digest else _built_in(settings.algorithm)


def known_settings_class(settings: Settings) -> type[Settings] | None:
    """That of a built-in algorithm, or of a user's that this process has already loaded."""
    try:
        return entry_of(settings).settings_class
    except KeyError:
        return None


def recorded_algorithm(name: str, code: Code | None, copy: Path) -> RegisteredAlgorithm:
    """The algorithm that a run names. `copy` is the folder in which it keeps the files of a user's."""
    if not code:
        if name not in BUILT_IN:
            raise OfflineRLError(f"{copy.parent} is a run of {name!r}, which this offline-rl lacks. Upgrade it.")
        return _built_in(name)
    return _still_loaded(name, code) or _register(name, user_code.load_recorded(code, copy))


@functools.cache
def _built_in(name: str) -> RegisteredAlgorithm:
    algorithm = getattr(importlib.import_module("offline_rl.algorithms"), BUILT_IN[name])
    return RegisteredAlgorithm(name, algorithm, declared_settings(algorithm))


def _built_in_name(algorithm: type) -> str | None:
    name = algorithm.__name__.lower()
    return name if name in BUILT_IN and _built_in(name).algorithm is algorithm else None


def _from_reference(name: str, reference: str) -> RegisteredAlgorithm:
    loaded = user_code.of_reference(reference)
    _require_algorithm(loaded.algorithm, reference)
    built_in = _built_in_name(loaded.algorithm)
    if built_in:
        return _built_in(built_in)
    known = _still_loaded(name, loaded.code)
    return known if known and known.code == loaded.code else _register(name, loaded)


def _still_loaded(name: str, code: Code) -> RegisteredAlgorithm | None:
    known = _loaded.get((name, code.digest))
    return known if known and known.loaded and known.loaded.is_unchanged() else None


def _register(name: str, loaded: LoadedCode) -> RegisteredAlgorithm:
    known = _loaded.get((name, loaded.code.digest))
    if known and known.algorithm is loaded.algorithm and known.code == loaded.code:
        return known
    declared = declared_settings(loaded.algorithm)
    if not issubclass(declared, OfflineSettings | ScratchSettings):
        raise OfflineRLError(
            f"{name} does not say which settings it has. Give the class a line such as `settings: MySettings`, where "
            "MySettings is a subclass of OfflineSettings."
        )
    for key in declared.model_fields:
        if key != key.lower() or key == "code":
            raise OfflineRLError(f"{name} has a setting {key!r}. Give it a lower-case name other than `code`.")
    fields: dict[str, Any] = {"code": (str, Field("", description="Hash of the algorithm's source. It cannot be set."))}
    # A built-in algorithm makes a constant of a shared setting that it never reads. A subclass of it may read that one.
    for key in sorted(declared.__class_vars__ & OnlineSettings.model_fields.keys()):
        field = OnlineSettings.model_fields[key]
        fields[key] = (Annotated[field.annotation, field], declared.DEFAULTS.get(key, field.default))
    with warnings.catch_warnings(action="ignore"):  # Pydantic warns that these hide the constants.
        settings_class = create_model(declared.__name__, __base__=declared, **fields)
    entry = RegisteredAlgorithm(name, loaded.algorithm, settings_class, loaded)
    _loaded[name, loaded.code.digest] = entry
    return entry


def _require_algorithm(value: Any, reference: str) -> None:
    if not (isinstance(value, type) and issubclass(value, importlib.import_module("offline_rl.algorithms").Algorithm)):
        raise OfflineRLError(f"{reference} is not a subclass of offline_rl.algorithms.Algorithm. Name one that is.")


def declared_settings(algorithm: type) -> type[Settings]:
    """The class that the nearest `settings: ...` annotation names."""
    owner = next(parent for parent in algorithm.__mro__ if "settings" in inspect.get_annotations(parent))
    declared = inspect.get_annotations(owner)["settings"]
    if isinstance(declared, str):  # Under `from __future__ import annotations`.
        declared = getattr(owner, declared, None) or getattr(sys.modules[owner.__module__], declared, None)
    return declared if isinstance(declared, type) else Settings


class _BuiltInSettings(Mapping[str, type[Settings]]):
    def __getitem__(self, name: str) -> type[Settings]:
        return _built_in(name).settings_class

    def __iter__(self) -> Iterator[str]:
        return iter(BUILT_IN)

    def __len__(self) -> int:
        return len(BUILT_IN)


SETTINGS = _BuiltInSettings()
"""The settings class of each built-in algorithm."""
