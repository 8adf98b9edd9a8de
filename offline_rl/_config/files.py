"""Writing files so that a crash leaves the old content or the new, and reading text as people save it."""

import codecs
import fcntl
import hashlib
import json
import os
from pathlib import Path
from typing import Any

from offline_rl._config.errors import OfflineRLError, first_line


def write_atomically(path: Path, content: bytes | str) -> None:
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        error.filename = str(path)
        raise
    finally:
        partial.unlink(missing_ok=True)
    sync_folder(path.parent)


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


def is_locked(path: Path) -> bool:
    """Whether some process holds this `FileLock`. Needs no write access."""
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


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
