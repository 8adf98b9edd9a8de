"""What a user's algorithm is made of: its source files, and the functions and values that its class uses."""

import argparse
import ast
import contextlib
import hashlib
import inspect
import sys
import types
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

from offline_rl._core.errors import OfflineRLError
from offline_rl._settings.schema import Settings

MAX_FILES = 2000
MAX_BYTES = 2**26
MAX_LITERAL_CHARACTERS = 1000
HASHED = "sha256:"
Sources = Mapping[str, bytes]
"""The content of each file, by its path below the algorithm's folder. The class's own file comes first."""


def imported_sources(main: Path, root: Path, package: str | None = None) -> dict[str, bytes]:
    """`main`, then the files below `root` that it imports, directly or not. With `package`, only those in it."""
    sources: dict[str, bytes] = {}
    waiting = [main]
    while waiting:
        path = waiting.pop(0)
        name = path.relative_to(root).as_posix()
        if name in sources:
            continue
        if len(sources) >= MAX_FILES or sum(map(len, sources.values())) + path.stat().st_size > MAX_BYTES:
            raise OfflineRLError(
                f"{main} and its imports are over the limit of {MAX_FILES:,} files or {MAX_BYTES // 2**20} MiB. Move "
                "the algorithm to a folder of its own."
            )
        sources[name] = path.read_bytes()
        here = path.relative_to(root).parent.parts
        for module in [here, *_imports(sources[name], here)]:
            if module and module[0] != "offline_rl" and package in (None, module[0]):
                waiting += _files_of(root, module)
    return sources


def _nodes(source: bytes) -> Iterator[ast.AST]:
    with contextlib.suppress(SyntaxError, ValueError):  # Importing it will say what is wrong.
        yield from ast.walk(ast.parse(source))


def _imports(source: bytes, here: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    for node in _nodes(source):
        if isinstance(node, ast.Import):
            yield from (tuple(alias.name.split(".")) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            start = here[: len(here) + 1 - node.level] if node.level else ()
            base = (*start, *(node.module.split(".") if node.module else ()))
            yield from ((*base, alias.name) for alias in node.names)


def _files_of(root: Path, module: tuple[str, ...]) -> list[Path]:
    """A module's file and those of the packages above it."""
    stems = [root.joinpath(*module[:count]) for count in range(1, len(module) + 1)]
    return [path for stem in stems for path in (stem / "__init__.py", Path(f"{stem}.py")) if path.is_file()]


class Usage:
    """The functions and the global or class-level values that a loaded class reaches within its own files."""

    def __init__(self, algorithm: type, sources: Sources, root: Path) -> None:
        self.sources = sources
        self.root = root
        self.functions: dict[types.FunctionType, str] = {}
        """With the name of the file of each."""
        self.places: dict[str, tuple[Any, str]] = {}
        """For each value's label, the object that holds it and the attribute's name."""
        self._visited: set[tuple[int, str, tuple[str, ...]]] = set()
        self._follow(algorithm, "", ())

    def _file_of(self, value: Any) -> str | None:
        module = value if isinstance(value, types.ModuleType) else sys.modules.get(value.__module__)
        path = Path(getattr(module, "__file__", None) or "").resolve()
        return next((name for name in self.sources if path == (self.root / name).resolve()), None)

    def _follow(self, value: Any, label: str, names: Sequence[str]) -> None:
        """`names` are those that the function in which the value appears can look up."""
        value = _unwrapped(value)
        if isinstance(value, types.FunctionType):
            self._follow_function(inspect.unwrap(value))
        elif isinstance(value, type) and not issubclass(value, Settings):
            for parent in filter(self._file_of, value.__mro__):
                members = [name for name, member in vars(parent).items() if name[:2] != "__" or callable(member)]
                self._look_up(parent, parent.__qualname__, members)
        elif isinstance(value, types.ModuleType) and self._file_of(value):
            self._look_up(value, str(self._file_of(value)).removesuffix(".py"), names)
        elif isinstance(value, argparse.Namespace | types.SimpleNamespace) or self._file_of(type(value)):
            self._look_up(value, label, names)

    def _follow_function(self, function: types.FunctionType) -> None:
        file = self._file_of(function)
        if not file or Path(function.__code__.co_filename).name != Path(file).name:
            return
        self.functions[function] = file
        names = [name for code in _nested(function.__code__) for name in code.co_names]
        self._follow(sys.modules[function.__module__], "", names)
        for name in names:
            if f"{name}.py" in self.sources:  # The function may import it when it runs.
                with contextlib.suppress(ImportError):
                    self._follow(cast(Any, function).__builtins__["__import__"](name), "", names)

    def _look_up(self, owner: Any, prefix: str, names: Sequence[str]) -> None:
        for name in names:
            label = f"{prefix}.{name}"
            visit = (id(owner), name, tuple(names))
            if name in getattr(owner, "__dict__", ()) and visit not in self._visited:
                self._visited.add(visit)
                self.places[label] = (owner, name)
                self._follow(vars(owner)[name], label, names)

    def edited_functions(self) -> list[types.FunctionType]:
        """Those that their files no longer hold, because these were edited after they were imported."""
        compiled: list[types.CodeType] = []
        for file in set(self.functions.values()):
            with contextlib.suppress(SyntaxError, ValueError):
                compiled += _nested(compile(self.sources[file], file, "exec", dont_inherit=True))
        return [function for function in self.functions if function.__code__ not in compiled]

    def values(self) -> dict[str, str]:
        """The values that the source does not spell out, such as one read from a data file, as text."""
        spelled_out = set(_literal_assignments(self.sources))
        values = {}
        for label, (owner, name) in sorted(self.places.items()):
            value = vars(owner)[name]
            text = _value_text(value, self.root)
            # A list that begins empty collects results, and decides nothing.
            if text and (name, "[]") not in spelled_out and (name, repr(value)) not in spelled_out:
                values[label] = text
        return values

    def restore(self, recorded: Mapping[str, str]) -> list[str]:
        """Put recorded numbers back. Returns the labels of the other values that differ."""
        for label, text in recorded.items():
            if label in self.places and not text.startswith(HASHED):
                setattr(*self.places[label], ast.literal_eval(text))
        now = self.values()
        return [label for label, text in recorded.items() if now.get(label) != text]


def _literal_assignments(sources: Sources) -> Iterator[tuple[str, str]]:
    for node in (node for source in sources.values() for node in _nodes(source)):
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            with contextlib.suppress(ValueError, TypeError):
                yield ast.unparse(target), repr(ast.literal_eval(node.value))


def _value_text(value: Any, root: Path) -> str | None:
    """Numbers as they would be typed, and a hash of text, which may be secret, or of arrays. None for other things."""
    is_array = hasattr(value, "tolist") and not isinstance(value, type)
    if not (is_array or isinstance(value, int | float | str | list | tuple | dict)):
        return None
    text = repr(value.tolist() if is_array else value)
    if " at 0x" in text or text.startswith(("'cpu", "'cuda")):  # These differ between processes or machines.
        return None
    with contextlib.suppress(ValueError, SyntaxError):
        numbers = list(value.values()) if isinstance(value, dict) else value
        is_numeric = not is_array and len(text) <= MAX_LITERAL_CHARACTERS and not {"'", '"'} & set(repr(numbers))
        if is_numeric and ast.literal_eval(text) == value:
            return text
    return HASHED + hashlib.sha256(text.replace(str(root), "").encode()).hexdigest()


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested(constant)


def _unwrapped(member: Any) -> Any:
    """The function behind a property, a class method or a static method."""
    return getattr(member, "fget", getattr(member, "__func__", member))


def bytecode_of(algorithm: type | types.FunctionType) -> bytes:
    """What stands for the source of a class with no file: its bytecode, and that of what it uses in its module."""
    seen: set[int] = set()

    def described(value: Any) -> Any:
        if isinstance(value, tuple | list):
            return list(map(described, value))
        if isinstance(value, dict):
            return {str(key): described(item) for key, item in value.items()}
        if isinstance(value, int | float | str | None):
            return value
        value = _unwrapped(value)
        if not isinstance(value, type | types.FunctionType):
            return type(value).__name__ if type(value).__repr__ is object.__repr__ else repr(value)
        if value.__module__ != algorithm.__module__ or id(value) in seen:
            return value.__qualname__
        seen.add(id(value))
        if isinstance(value, type):
            members = {name: item for name, item in vars(value).items() if name == "__init__" or name[:2] != "__"}
            return described([value.__bases__, members, inspect.get_annotations(value).get("settings")])
        function = inspect.unwrap(value)
        codes = list(_nested(function.__code__))
        constants = [item for code in codes for item in code.co_consts if not isinstance(item, types.CodeType)]
        used = {name: function.__globals__.get(name) for code in codes for name in code.co_names}
        closure = [cell.cell_contents for cell in function.__closure__ or ()]
        return described([[code.co_code.hex() for code in codes], constants, used, closure, function.__defaults__])

    return repr(described(algorithm)).encode()
