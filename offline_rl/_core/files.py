"""Writing files so that a crash leaves the old content or the new, and reading small text files."""

import contextlib
import errno
import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from offline_rl._core.errors import OfflineRLError, first_line
from offline_rl._core.locks import scratch_folder
from offline_rl._core.signals import unwinding_on_termination


def write_atomically(path: Path, content: bytes | str) -> None:
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with _errors_naming(path):
            _write_to_disk(partial, content)
            partial.replace(path)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
    sync_folder(path.parent)


def write_json(path: Path, value: Any) -> None:
    write_atomically(path, json.dumps(value, indent=2) + "\n")


def write_all(files: Mapping[Path, bytes | str | None]) -> None:
    """Write every file, making its folder, or leave all as it was. None in place of content removes that file.

    All old files leave, last first, before the first new one arrives. So even `kill -9` cannot leave old beside new.
    """
    files = {path: content for path, content in files.items() if content is not None or os.path.lexists(path)}
    with unwinding_on_termination(finish=True), contextlib.ExitStack() as held, contextlib.ExitStack() as undo:
        scratch: dict[Path, Path] = {}
        departures = []
        arrivals = []
        for number, (path, content) in enumerate(files.items()):
            with _errors_naming(path):
                if path.is_dir():
                    raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR))
                if path.parent not in scratch:
                    held.enter_context(new_folders(path.parent))
                    scratch[path.parent] = held.enter_context(scratch_folder(path.parent, ".offline-rl-writing-"))
                staged = scratch[path.parent] / str(number)
                if content is not None:
                    _write_to_disk(staged, content)
                    arrivals.append((path, staged, path))
            # A file that is written alone needs no departure: its one rename is atomic.
            if os.path.lexists(path) and (len(files) > 1 or content is None):
                departures.append((path, path, staged.with_suffix(".old")))
        for path, source, target in [*reversed(departures), *arrivals]:
            with _errors_naming(path):
                source.replace(target)
                undo.callback(target.replace, source)
        undo.pop_all()
    for folder in scratch:
        sync_folder(folder)


@contextlib.contextmanager
def new_folders(folder: Path) -> Iterator[None]:
    """Make a folder and its parents. If the block fails, remove those that it made and left empty."""
    missing = [level for level in (folder, *folder.parents) if not level.exists()]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    except BaseException:
        for level in missing:
            with contextlib.suppress(OSError):
                level.rmdir()
        raise


def sync_folder(folder: Path) -> None:
    """Make a rename inside the folder survive a power cut."""
    descriptor = os.open(folder, os.O_RDONLY)
    with contextlib.suppress(OSError):  # Some network file systems cannot sync a folder.
        os.fsync(descriptor)
    os.close(descriptor)


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read_text(path: Path, limit: int, fix: str = "") -> str:
    """A UTF-8 file of at most `limit` bytes, with or without a byte-order mark. `fix` is for a damaged one."""
    try:
        with path.open("rb") as file:
            content = file.read(limit + 1)
    except OSError as error:
        raise OfflineRLError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    if len(content) > limit:
        raise OfflineRLError(f"{path} is over the limit of {limit // 2**20} MiB. Check that it is the right file.")
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise OfflineRLError(f"{path}, line {line}, is not UTF-8 text. {fix or 'Save it as UTF-8.'}") from None


def read_json(path: Path, fix: str, limit: int = 2**26) -> dict[str, Any]:
    """A JSON object. `fix` tells the user what to do if the file is not one."""
    try:
        value = json.loads(read_text(path, limit, fix))
    except (ValueError, RecursionError) as error:
        raise OfflineRLError(f"{path} is not valid JSON ({first_line(error)}). {fix}") from None
    if not isinstance(value, dict):
        raise OfflineRLError(f"{path} does not hold a JSON object. {fix}")
    return value


def _write_to_disk(path: Path, content: bytes | str) -> None:
    with path.open("wb") as file:
        file.write(content.encode() if isinstance(content, str) else content)
        file.flush()
        os.fsync(file.fileno())


@contextlib.contextmanager
def _errors_naming(path: Path) -> Iterator[None]:
    """Errors name the file that the user asked for, not our scratch."""
    try:
        yield
    except OSError as error:
        error.filename = str(path)
        raise
