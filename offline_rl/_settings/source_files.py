"""Which source a user's algorithm is made of, found without running it."""

import ast
import contextlib
import inspect
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from offline_rl._core.errors import OfflineRLError

MAX_FILES = 2000
MAX_BYTES = 2**26


def imported_sources(main: Path, root: Path, package: str | None = None) -> dict[str, bytes]:
    """`main`, then the files below `root` that it imports, directly or not. With `package`, only those in it."""
    sources: dict[str, bytes] = {}
    waiting = [main]
    while waiting:
        path = waiting.pop(0)
        if (name := path.relative_to(root).as_posix()) in sources:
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


def _imports(source: bytes, here: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    with contextlib.suppress(SyntaxError, ValueError):  # Importing it will say what is wrong.
        for node in ast.walk(ast.parse(source)):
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


def defined_by(algorithm: type, path: Path) -> bool:
    """Whether the file, as it is now, holds the class's methods. It may have been edited since it was imported."""
    try:
        compiled = list(_nested(compile(path.read_bytes(), path, "exec", dont_inherit=True)))
    except (OSError, SyntaxError, ValueError):
        return False
    methods = [method.__code__ for method in _functions(algorithm)]
    return all(code in compiled for code in methods if Path(code.co_filename).resolve() == path)


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested(constant)


def _functions(owner: type) -> list[types.FunctionType]:
    members = (getattr(member, "fget", getattr(member, "__func__", member)) for member in vars(owner).values())
    return [inspect.unwrap(member) for member in members if isinstance(member, types.FunctionType)]


def bytecode_of(algorithm: type) -> bytes:
    """What stands for the source of a class with no file: its bytecode, and that of what it uses in its module."""
    seen: set[int] = set()

    def described(value: Any) -> Any:
        if isinstance(value, tuple | list):
            return list(map(described, value))
        if isinstance(value, dict):
            return {str(key): described(item) for key, item in value.items()}
        if isinstance(value, int | float | str | None):
            return value
        value = getattr(value, "fget", getattr(value, "__func__", value))
        if not isinstance(value, type | types.FunctionType):
            return type(value).__name__ if type(value).__repr__ is object.__repr__ else repr(value)
        if value.__module__ != algorithm.__module__ or id(value) in seen:
            return value.__qualname__
        seen.add(id(value))
        if isinstance(value, type):
            members = {name: one for name, one in vars(value).items() if name == "__init__" or name[:2] != "__"}
            return described([value.__bases__, members, inspect.get_annotations(value).get("settings")])
        codes = list(_nested((function := inspect.unwrap(value)).__code__))
        constants = [one for code in codes for one in code.co_consts if not isinstance(one, types.CodeType)]
        used = {name: function.__globals__.get(name) for code in codes for name in code.co_names}
        closure = [cell.cell_contents for cell in function.__closure__ or ()]
        return described([[code.co_code.hex() for code in codes], constants, used, closure, function.__defaults__])

    return repr(described(algorithm)).encode()
