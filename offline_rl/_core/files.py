"""Writing files so that a crash leaves the old content or the new, locking, and reading text as people save it."""

import codecs
import contextlib
import errno
import fcntl
import glob
import hashlib
import json
import os
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from offline_rl._core.console import warn
from offline_rl._core.errors import OfflineRLError, first_line
from offline_rl._core.process import unwinding_on_termination

if TYPE_CHECKING:
    from filelock import FileLock

NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
_LOCAL_LOCK_OPTIONS = {"localflock", "nolock", "local_lock=all", "local_lock=flock"}
_MOUNT_FIX = "Use a folder on another file system, or have this one mounted with `flock` (Lustre) or `lock` (NFS)."


def write_atomically(path: Path, content: bytes | str) -> None:
    partial = _beside(path, "partial")
    try:
        with _blaming(path), partial.open("wb") as file:
            _write_to_disk(file, content)
        with _blaming(path):
            partial.replace(path)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
    sync_folder(path.parent)


def write_all(files: Mapping[Path, bytes | str | None]) -> None:
    """Write every file, making its folder, or leave all as it was. None in place of content removes that file.

    All content is on the disk before the first rename. A kill leaves hidden files, which the next call removes.
    """
    with unwinding_on_termination(finish=True), contextlib.ExitStack() as held, contextlib.ExitStack() as undo:
        for path, content in files.items():
            with _blaming(path):
                if path.is_dir():
                    raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR))
                if content is None:
                    continue
                held.enter_context(new_folders(path.parent))
                _remove_abandoned(path, "partial")
                undo.callback(_remove_quietly, _beside(path, "partial"))
                file = held.enter_context(_beside(path, "partial").open("wb", buffering=0))
                with contextlib.suppress(OSError):
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # Tells another writer that it is in use.
                _write_to_disk(file, content)
        for path, content in files.items():
            with _blaming(path):
                if os.path.lexists(path):
                    undo.callback(_put_back, _beside(path, "old"), path)
                    _keep_as(path, _beside(path, "old"))
                else:
                    undo.callback(_remove_quietly, path)
                if content is None:
                    path.unlink(missing_ok=True)
                else:
                    _beside(path, "partial").replace(path)
        undo.pop_all()
        for path in files:
            _remove_quietly(_beside(path, "old"))
            _remove_abandoned(path, "old")
    for folder in {path.parent for path in files if path.parent.is_dir()}:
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


def _beside(path: Path, suffix: str) -> Path:
    return path.with_name(f".{path.name}.{os.getpid()}.{suffix}")


@contextlib.contextmanager
def _blaming(path: Path) -> Iterator[None]:
    """Errors name the file that the user asked for, not our scratch."""
    try:
        yield
    except OSError as error:
        error.filename = str(path)
        raise


def _write_to_disk(file: IO[bytes], content: bytes | str) -> None:
    rest = memoryview(content.encode() if isinstance(content, str) else content)
    while rest:  # An unbuffered write may be short.
        rest = rest[file.write(rest) :]
    file.flush()
    os.fsync(file.fileno())


def _keep_as(path: Path, kept: Path) -> None:
    try:
        os.link(path, kept, follow_symlinks=False)  # Unlike a rename, it never leaves readers without the file.
    except OSError:
        path.replace(kept)


def _put_back(kept: Path, path: Path) -> None:
    with contextlib.suppress(OSError):
        kept.replace(path)
        kept.unlink()  # Renaming one link of a file over another leaves both.


def _remove_quietly(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()


def _remove_abandoned(path: Path, suffix: str) -> None:
    for found in path.parent.glob(f".{glob.escape(path.name)}.*.{suffix}"):
        if found.name[len(path.name) + 2 : -len(suffix) - 1].isdecimal():
            with contextlib.suppress(OSError), found.open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                found.unlink()


def write_json(path: Path, value: Any) -> None:
    write_atomically(path, json.dumps(value, indent=2) + "\n")


def sync_folder(folder: Path) -> None:
    """Make a rename inside the folder survive a power cut."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        pass  # Some network file systems cannot sync a folder.
    finally:
        os.close(descriptor)


def file_lock(path: Path) -> "FileLock":
    """A lock that the system frees when its process dies, not yet taken. Makes the folder that holds it."""
    from filelock import FileLock

    path.parent.mkdir(parents=True, exist_ok=True)
    # filelock would fall back on a marker file, which outlives a killed job and blocks its restart from another node.
    if fault := _missing_flock(path.parent):
        raise OfflineRLError(fault)
    return FileLock(path)


def is_locked(path: Path) -> bool:
    """Whether some process holds this `file_lock`. Needs no write access."""
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in NO_FLOCK:
            warn(f"{_mount_of(path)[0]} has no file locks here, so live runs on it look stopped. {_MOUNT_FIX}")
        return isinstance(error, BlockingIOError)
    return False


def lock_fault(folder: Path) -> str | None:
    """What is wrong with locks in a folder, which need not exist yet, and how to mend it; None if nothing is."""
    existing = next(level for level in (folder.absolute(), *folder.absolute().parents) if level.exists())
    if fault := _missing_flock(existing):
        return fault
    mount, options = _mount_of(existing)
    if local := sorted(options & _LOCAL_LOCK_OPTIONS):
        return f"{mount} is mounted with `{local[0]}`, so one machine does not see another's locks. {_MOUNT_FIX}"
    return None


def _missing_flock(folder: Path) -> str | None:
    try:
        with tempfile.TemporaryFile(dir=folder, prefix=".lock-") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in NO_FLOCK:
            return f"{folder} is on a file system without file locks (flock: {error.strerror}). {_MOUNT_FIX}"
    return None


def _mount_of(path: Path) -> tuple[Path, set[str]]:
    """Where a path's file system is mounted, and on Linux with which options."""
    mount = next(level for level in (path.resolve(), *path.resolve().parents) if os.path.ismount(level))
    options: set[str] = set()
    with contextlib.suppress(OSError):
        for line in os.fsdecode(Path("/proc/self/mounts").read_bytes()).splitlines():
            _, where, _, listed, *_ = line.split(" ")
            if where.replace("\\040", " ") == str(mount):
                options = set(listed.split(","))
    return mount, options


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def encoding_of(start: bytes) -> str:
    """The encoding that a file's byte-order mark declares; UTF-8 if it has none."""
    return "utf-16" if start[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig"


def read_text(path: Path, limit: int) -> str:
    """A text file of at most `limit` bytes, in UTF-8, UTF-16 or Windows-1252."""
    try:
        with path.open("rb") as file:
            content = file.read(limit + 1)
    except OSError as error:
        raise OfflineRLError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    if len(content) > limit:
        raise OfflineRLError(f"{path} is over the limit of {limit // 2**20} MiB. Check that it is the right file.")
    try:
        return content.decode(encoding_of(content))
    except UnicodeDecodeError:
        return content.decode("cp1252", errors="replace")


def read_json(path: Path, fix: str, limit: int = 2**26) -> dict[str, Any]:
    """A JSON object. `fix` tells the user what to do if the file is not one."""
    try:
        value = json.loads(read_text(path, limit))
    except (ValueError, RecursionError) as error:
        raise OfflineRLError(f"{path} is not valid JSON ({first_line(error)}). {fix}") from None
    if not isinstance(value, dict):
        raise OfflineRLError(f"{path} does not hold a JSON object. {fix}")
    return value
