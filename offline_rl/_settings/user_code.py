"""A user's algorithm: which code it is, loading it, and whether this user has agreed to run it."""

import contextlib
import functools
import hashlib
import importlib
import importlib.abc
import importlib.machinery
import importlib.util
import json
import os
import subprocess
import sys
import traceback
import types
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from offline_rl._core.console import warn
from offline_rl._core.errors import OfflineRLError, did_you_mean, first_line
from offline_rl._core.files import write_atomically
from offline_rl._core.paths import home
from offline_rl._schema.manifest import Record
from offline_rl._settings.source_files import bytecode_of, defined_by, imported_sources

ALLOW_VARIABLE = "OFFLINE_RL_ALLOW_ALGORITHM"
Sources = Mapping[str, bytes]
_SourceName = Annotated[str, Field(pattern=r"^([^/.][^/]*/)*[^/]+\.py$")]
_importing: list[str] = []


class Code(Record):
    kind: Literal["file", "module", "memory"]
    """`memory` is a class with no file, as in a notebook."""
    location: str
    """A file's path, or a module's name."""
    class_name: str
    files: dict[_SourceName, str]
    """The SHA-256 of each source file. The class's own comes first."""
    root: str | None = None
    """The folder that a module was imported from."""
    git_commit: str | None = None
    git_dirty: bool | None = None
    """Whether these files differed from that commit."""

    @property
    def digest(self) -> str:
        identity = [self.kind, self.location if self.kind == "module" else "", self.class_name, [*self.files.items()]]
        return hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:16]

    @property
    def reference(self) -> str:
        return f"{self.location}:{self.class_name}"


def of_reference(reference: str) -> tuple[Code, Sources]:
    location, _, class_name = reference.rpartition(":")
    if not location or not all(part.isidentifier() for part in class_name.split(".")):
        raise OfflineRLError(f"{reference} names no class. Write FILE.py:Class or package.module:Class.")
    if not location.endswith(".py"):
        return _of_module(location, class_name)
    if not (path := Path(location).expanduser().resolve()).is_file():
        raise OfflineRLError(f"There is no file {location}. Check the path.")
    return _described("file", str(path), class_name, path.parent, imported_sources(path, path.parent))


def of_class(algorithm: type) -> tuple[Code, Sources]:
    module, name = sys.modules.get(algorithm.__module__), algorithm.__qualname__
    path = Path(file).resolve() if (file := getattr(module, "__file__", None)) else None
    if not path or "<locals>" in name or not defined_by(algorithm, path):
        files = _hashes({"bytecode.py": bytecode_of(algorithm)})
        return Code(kind="memory", location=algorithm.__module__, class_name=name, files=files), {}
    in_package = getattr(module, "__package__", None) and algorithm.__module__ != "__main__"
    return of_reference(f"{algorithm.__module__ if in_package or 'site-packages' in path.parts else path}:{name}")


def _of_module(name: str, class_name: str, folder: str | None = None) -> tuple[Code, Sources]:
    parts = name.split(".")
    spec = _top_level(parts[0], folder or str(Path.cwd())) if all(map(str.isidentifier, parts)) else None
    places = spec and (spec.submodule_search_locations or [spec.origin or ""])
    for root in (Path(place).parent for place in places or () if place):
        for path in (root.joinpath(*parts, "__init__.py"), Path(f"{root.joinpath(*parts)}.py")):
            if path.is_file():
                return _described("module", name, class_name, root, imported_sources(path, root, parts[0]))
    raise OfflineRLError(f"There is no module {name} here. Install it, or name its file as FILE.py:{class_name}.")


def _top_level(name: str, folder: str) -> importlib.machinery.ModuleSpec | None:
    """An installed module, or else one in the folder, which later imports then search too."""
    importlib.invalidate_caches()
    with contextlib.suppress(ValueError):
        if spec := importlib.util.find_spec(name):
            return spec
    if spec := importlib.machinery.PathFinder.find_spec(name, [folder]):
        sys.path.append(folder)
    return spec


def _described(kind: Any, location: str, class_name: str, root: Path, sources: Sources) -> tuple[Code, Sources]:
    tracked = _git(root, "ls-files", "--", *sources)
    commit = _git(root, "rev-parse", "HEAD") if tracked else None
    code = Code(
        kind=kind,
        location=location,
        class_name=class_name,
        files=_hashes(sources),
        root=str(root) if kind == "module" else None,
        git_commit=commit,
        git_dirty=bool(_git(root, "status", "--porcelain", "--", *sources)) if commit else None,
    )
    return code, sources


def _hashes(sources: Sources) -> dict[str, str]:
    return {name: hashlib.sha256(content).hexdigest() for name, content in sources.items()}


def _git(folder: Path, *words: str) -> str | None:
    try:
        result = subprocess.run(["git", "-C", folder, *words], capture_output=True, text=True, timeout=20)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return None if result.returncode else result.stdout.strip()


def _consent_marker(code: Code) -> Path:
    return home() / "trusted" / code.digest


def record_consent(code: Code) -> None:
    """Naming code in order to train it is consent to running exactly that code again."""
    try:
        _consent_marker(code).parent.mkdir(parents=True, exist_ok=True)
        write_atomically(_consent_marker(code), code.root or "")
    except OSError as error:
        warn(f"Cannot write to {home()} ({error.strerror}). To resume this run, set {ALLOW_VARIABLE}={code.digest}.")


def has_consent(code: Code) -> bool:
    return code.digest in os.environ.get(ALLOW_VARIABLE, "").replace(",", " ").split() or _consent_marker(code).exists()


def require_consent(code: Code, run: Path) -> None:
    if code.kind != "memory" and not has_consent(code):
        where = f"It is in {run / 'code'}." if code.kind == "file" else f"It is the module {code.location}."
        raise OfflineRLError(
            f"{run} needs the code of {code.class_name}, which you have not trained with here, so it is not run. "
            f"{where} If you trust it, set {ALLOW_VARIABLE}={code.digest}."
        )


def load_recorded(code: Code, copy: Path) -> tuple[type, Sources]:
    """The very code that a run began with."""
    if code.kind == "memory":
        raise OfflineRLError(
            f"{copy.parent} was trained with {code.class_name}, a class with no file. Define it again in Python, and "
            "pass it as `algorithm=` to `offline_rl.resume` or `offline_rl.load_policy`."
        )
    if code.kind == "module":
        # The folder that this user trained from, rather than one that somebody else's run names.
        root = marker.read_text() if (marker := _consent_marker(code)).exists() else code.root
        found, sources = _of_module(code.location, code.class_name, root)
        if found.digest != code.digest:
            commit = f"git commit {code.git_commit[:12]}" if code.git_commit else "the version that it began with"
            raise OfflineRLError(
                f"{code.location} has changed since {copy.parent} began. Go back to {commit}, or start a new run."
            )
        return load(code, sources, copy), sources
    original = Path(code.location).parent
    for folder in (original, copy):
        with contextlib.suppress(OSError):
            sources = {name: (folder / name).read_bytes() for name in code.files if (folder / name).is_file()}
            if _hashes(sources) == code.files:
                if folder == copy and Path(code.location).exists():
                    warn(f"{code.location} has changed since {copy.parent} began. The run uses its own copy.")
                return load(code, sources, folder), sources
    raise OfflineRLError(f"The code in {copy} is missing or was edited. Restore it from a copy, or start a new run.")


def load(code: Code, sources: Sources, folder: Path) -> Any:
    with _user_errors(code.location):
        if code.kind == "module":
            module = importlib.import_module(code.location)
        else:
            module = _SourceImporter.install(code, sources, folder)
    try:
        return functools.reduce(getattr, code.class_name.split("."), module)
    except AttributeError:
        classes = [name for name, value in vars(module).items() if isinstance(value, type)]
        hint = did_you_mean(code.class_name, classes) or " Check the name."
        raise OfflineRLError(f"{code.location} has no class {code.class_name}.{hint}") from None


def require_not_importing() -> None:
    if _importing:
        raise OfflineRLError(
            f"{_importing[-1]} starts a run when it is imported. Put that call under `if __name__ == '__main__':`."
        )


@contextlib.contextmanager
def _user_errors(location: str) -> Iterator[None]:
    _importing.append(location)
    try:
        yield
    except OfflineRLError:
        raise
    except (Exception, SystemExit) as error:
        frames = [one for one in traceback.extract_tb(error.__traceback__) if one.name == "<module>"]
        line = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
        raise OfflineRLError(
            f"Cannot import {location}: {type(error).__name__}: {first_line(error)}{line}. Put that right first."
        ) from error
    finally:
        _importing.pop()


class _SourceImporter(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Serves a file and its neighbours from the bytes that were hashed, so that nothing else in their folder runs."""

    def __init__(self, code: Code, sources: Sources, folder: Path) -> None:
        self.main = f"_offline_rl_algorithm_{code.digest}"
        modules = {name.removesuffix(".py").removesuffix("/__init__").replace("/", "."): name for name in sources}
        self.files = modules | {self.main: next(iter(sources))}
        self.sources, self.folder = sources, folder

    @classmethod
    def install(cls, code: Code, sources: Sources, folder: Path) -> types.ModuleType:
        for earlier in [finder for finder in sys.meta_path if isinstance(finder, cls)]:
            sys.meta_path.remove(earlier)
            for name in earlier.files.keys() - {earlier.main}:
                if getattr(sys.modules.get(name), "__loader__", None) is earlier:
                    del sys.modules[name]
        sys.meta_path.insert(0, importer := cls(code, sources, folder))
        return importlib.import_module(importer.main)

    def find_spec(self, name: str, *_: Any) -> importlib.machinery.ModuleSpec | None:
        is_package = any(other.startswith(f"{name}.") for other in self.files)
        if name not in self.files and not is_package:
            return None
        is_package = is_package or self.files[name].endswith("/__init__.py")
        return importlib.machinery.ModuleSpec(name, self, is_package=is_package)

    def exec_module(self, module: types.ModuleType) -> None:
        if name := self.files.get(module.__name__):
            module.__file__ = str(self.folder / name)
            exec(compile(self.sources[name], module.__file__, "exec", dont_inherit=True), vars(module))
