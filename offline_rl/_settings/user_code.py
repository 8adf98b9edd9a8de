"""A user's algorithm: which code it is, loading it, and whether this user has agreed to run it."""

import builtins
import contextlib
import dataclasses
import functools
import hashlib
import importlib
import importlib.abc
import importlib.machinery
import importlib.util
import json
import os
import secrets
import subprocess
import sys
import traceback
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from offline_rl._core.console import warn
from offline_rl._core.errors import OfflineRLError, did_you_mean, first_line
from offline_rl._core.files import write_atomically
from offline_rl._core.paths import home
from offline_rl._schema.manifest import Record
from offline_rl._settings.source_files import Sources, Usage, bytecode_of, imported_sources

ALLOW_VARIABLE = "OFFLINE_RL_ALLOW_ALGORITHM"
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
    values: dict[str, str] = Field(default_factory=dict)
    """The values that the class uses and its source does not spell out."""
    root: str | None = None
    """The folder that a module was imported from."""
    git_commit: str | None = None
    git_dirty: bool | None = None
    """Whether these files differed from that commit."""

    @property
    def digest(self) -> str:
        identity = [self.kind, self.location if self.kind == "module" else "", self.class_name, [*self.files.items()]]
        identity += self.values.items()
        return hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:16]

    @property
    def reference(self) -> str:
        return f"{self.location}:{self.class_name}"


@dataclasses.dataclass(frozen=True)
class LoadedCode:
    algorithm: Any
    code: Code
    usage: Usage | None = None
    """None for a class with no file."""

    def is_unchanged(self) -> bool:
        """Whether the values that it uses are still those that were recorded. A script may loop over a global."""
        return not self.usage or self.code.values.items() <= self.usage.values().items()


def of_reference(reference: str) -> LoadedCode:
    location, _, class_name = reference.rpartition(":")
    if not location or not all(part.isidentifier() for part in class_name.split(".")):
        raise OfflineRLError(f"{reference} names no class. Write FILE.py:Class or package.module:Class.")
    code, sources, root = _locate(location, class_name)
    algorithm, usage = _load(code, sources, root)
    return LoadedCode(algorithm, code.model_copy(update={"values": usage.values()}), usage)


def load_function(reference: str) -> Any:
    """What `FILE.py:name` names."""
    location, _, name = reference.rpartition(":")
    _, sources, root = _locate(location, name)
    with _import_errors(location):
        module = _Importer(sources, root).run()
    names = [key for key, value in vars(module).items() if callable(value)]
    if name not in names:
        raise OfflineRLError(f"{location} has no function {name}.{did_you_mean(name, names) or ' Check the name.'}")
    return getattr(module, name)


def of_class(algorithm: type) -> LoadedCode:
    """Its files stand for it only if they still hold the code that this process runs."""
    module = sys.modules.get(algorithm.__module__)
    path = Path(getattr(module, "__file__", None) or "").resolve()
    bytecode = {"bytecode.py": bytecode_of(algorithm)}
    if path.suffix == ".py" and path.is_file() and "<locals>" not in algorithm.__qualname__:
        in_package = getattr(module, "__package__", None) and algorithm.__module__ != "__main__"
        location = algorithm.__module__ if in_package or "site-packages" in path.parts else str(path)
        code, sources, root = _locate(location, algorithm.__qualname__)
        usage = Usage(algorithm, sources, root)
        if not usage.edited_functions():
            return LoadedCode(algorithm, code.model_copy(update={"values": usage.values()}), usage)
        bytecode["edited.py"] = b"".join(map(bytecode_of, usage.edited_functions()))
    code = Code(
        kind="memory", location=algorithm.__module__, class_name=algorithm.__qualname__, files=_hashes(bytecode)
    )
    return LoadedCode(algorithm, code)


def load_recorded(code: Code, copy: Path) -> LoadedCode:
    """The very code that a run began with. `copy` is the folder in which the run keeps its files."""
    run = copy.parent
    if code.kind == "memory":
        raise OfflineRLError(
            f"{run} was trained with {code.class_name}, a class with no file. Define it again in Python, and "
            "pass it as `algorithm=` to `offline_rl.resume` or `offline_rl.load_policy`."
        )
    if not has_consent(code):
        where = f"It is in {copy}." if code.kind == "file" else f"It is the module {code.location}."
        raise OfflineRLError(
            f"{run} needs the code of {code.class_name}, which you have not trained with here, so it is not run. "
            f"{where} If you trust it, set {ALLOW_VARIABLE}={code.digest}."
        )
    sources, root = _recorded_module(code, run) if code.kind == "module" else _recorded_files(code, copy)
    algorithm, usage = _load(code, sources, root)
    changed = usage.restore(code.values)
    if changed:
        raise OfflineRLError(
            f"{changed[0]} now has another value than when {run} began. Put back the file or the variable that it "
            "comes from, or start a new run."
        )
    return LoadedCode(algorithm, code, usage)


def _recorded_module(code: Code, run: Path) -> tuple[Sources, Path]:
    # The folder that this user trained from, rather than one that somebody else's run names.
    marker = _consent_marker(code)
    now, sources, root = _locate(code.location, code.class_name, marker.read_text() if marker.exists() else code.root)
    if now.files != code.files:
        version = f"git commit {code.git_commit[:12]}" if code.git_commit else "the version that it began with"
        raise OfflineRLError(
            f"{code.location} has changed since {run} began. Go back to {version}, or start a new run."
        )
    return sources, root


def _recorded_files(code: Code, copy: Path) -> tuple[Sources, Path]:
    for folder in (Path(code.location).parent, copy.absolute()):
        with contextlib.suppress(OSError):
            sources = {name: (folder / name).read_bytes() for name in code.files if (folder / name).is_file()}
            if _hashes(sources) == code.files:
                if folder == copy.absolute() and Path(code.location).exists():
                    warn(f"{code.location} has changed since {copy.parent} began. The run uses its own copy.")
                return sources, folder
    raise OfflineRLError(f"The code in {copy} is missing or was edited. Restore it from a copy, or start a new run.")


def _locate(location: str, class_name: str, folder: str | None = None) -> tuple[Code, Sources, Path]:
    """Read a file or a module and what it imports, without running it. Also gives the folder that they are in."""
    is_file = location.endswith(".py")
    if is_file:
        path = Path(location).expanduser().resolve()
        if not path.is_file():
            raise OfflineRLError(f"There is no file {location}. Check the path.")
        root = path.parent
    else:
        path, root = _find_module(location, class_name, folder or str(Path.cwd()))
    sources = imported_sources(path, root, None if is_file else location.partition(".")[0])
    commit = _git(root, "ls-files", "--", *sources) and _git(root, "rev-parse", "HEAD")
    code = Code(
        kind="file" if is_file else "module",
        location=str(path) if is_file else location,
        class_name=class_name,
        files=_hashes(sources),
        root=None if is_file else str(root),
        git_commit=commit or None,
        git_dirty=bool(_git(root, "status", "--porcelain", "--", *sources)) if commit else None,
    )
    return code, sources, root


def _find_module(name: str, class_name: str, folder: str) -> tuple[Path, Path]:
    """The file of an installed module, or else of one in the folder, which later imports then search too."""
    parts = name.split(".")
    spec = None
    if all(map(str.isidentifier, parts)):
        importlib.invalidate_caches()
        with contextlib.suppress(ValueError):
            spec = importlib.util.find_spec(parts[0])
        if not spec:
            spec = importlib.machinery.PathFinder.find_spec(parts[0], [folder])
            sys.path += [folder] if spec else []
    places = (spec.submodule_search_locations or [spec.origin or ""]) if spec else []
    for place in filter(None, places):
        root = Path(place).parent
        for path in (root.joinpath(*parts, "__init__.py"), Path(f"{root.joinpath(*parts)}.py")):
            if path.is_file():
                return path, root
    raise OfflineRLError(f"There is no module {name} here. Install it, or name its file as FILE.py:{class_name}.")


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


def require_not_importing() -> None:
    if _importing:
        raise OfflineRLError(
            f"{_importing[-1]} starts a run when it is imported. Put that call under `if __name__ == '__main__':`."
        )


def _load(code: Code, sources: Sources, root: Path) -> tuple[Any, Usage]:
    with _import_errors(code.location):
        module = importlib.import_module(code.location) if code.kind == "module" else _Importer(sources, root).run()
        try:
            algorithm: Any = functools.reduce(getattr, code.class_name.split("."), module)
        except AttributeError:
            classes = [name for name, value in vars(module).items() if isinstance(value, type)]
            hint = did_you_mean(code.class_name, classes) or " Check the name."
            raise OfflineRLError(f"{code.location} has no class {code.class_name}.{hint}") from None
        usage = Usage(algorithm, sources, root)
    if code.kind == "module" and usage.edited_functions():
        raise OfflineRLError(
            f"{code.location} was edited after this process imported it. Restart Python, or reload it."
        )
    return algorithm, usage


@contextlib.contextmanager
def _import_errors(location: str) -> Iterator[None]:
    _importing.append(location)
    try:
        yield
    except OfflineRLError:
        raise
    except (Exception, SystemExit) as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
        line = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
        raise OfflineRLError(
            f"Cannot import {location}: {type(error).__name__}: {first_line(error)}{line}. Put that right first."
        ) from error
    finally:
        _importing.pop()


class _Importer(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Runs a file and its neighbours from the bytes that were hashed, as a package of their own.

    Their `import helper` then never gets a module that was imported before an edit, or another algorithm's helper.
    """

    def __init__(self, sources: Sources, folder: Path) -> None:
        self.sources = sources
        self.folder = folder
        self.package = f"_offline_rl_algorithm_{secrets.token_hex(4)}"
        modules = [name.removesuffix(".py").removesuffix("/__init__").replace(".", "_") for name in sources]
        self.files = {
            f"{self.package}.{name.replace('/', '.')}": file for name, file in zip(modules, sources, strict=True)
        }
        self.top_names = {module.partition("/")[0] for module in modules[1:]}

    def run(self) -> types.ModuleType:
        sys.meta_path.insert(0, self)
        return importlib.import_module(next(iter(self.files)))

    def find_spec(self, name: str, *_: Any) -> importlib.machinery.ModuleSpec | None:
        has_modules = any(other.startswith(f"{name}.") for other in self.files)
        if name not in self.files and not has_modules:
            return None
        is_package = has_modules or self.files[name].endswith("/__init__.py")
        return importlib.machinery.ModuleSpec(name, self, is_package=is_package)

    def exec_module(self, module: types.ModuleType) -> None:
        file = self.files.get(module.__name__)
        if file:
            module.__file__ = str(self.folder / file)
            vars(module)["__builtins__"] = vars(builtins) | {"__import__": self._import}
            exec(compile(self.sources[file], module.__file__, "exec", dont_inherit=True), vars(module))

    def _import(self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        if level == 0 and name.partition(".")[0] in self.top_names:
            return builtins.__import__(name, {"__package__": self.package}, None, fromlist, 1)
        return builtins.__import__(name, globals, locals, fromlist, level)
