"""The error that users are meant to read, and helpers for wording it."""

import difflib
import errno
from collections.abc import Iterable


class OfflineRLError(Exception):
    """A problem that the user can fix. The message names the cause and the fix."""


def did_you_mean(word: str, known: Iterable[str], count: int = 1) -> str:
    """A sentence, with a leading space, that offers the nearest known words; empty if none is near."""
    nearest = difflib.get_close_matches(word, list(known), n=count, cutoff=0.55)
    return f" Did you mean {' or '.join(map(repr, nearest))}?" if nearest else ""


def first_line(error: BaseException) -> str:
    """Another library's error, short enough to quote."""
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return lines[0][:300].rstrip(".")


def check_format_version(what: object, version: object, newest: int) -> None:
    """Refuse what a later release wrote. The version may be text, as YAML gives it."""
    if str(version).isdecimal() and int(str(version)) > newest:
        raise OfflineRLError(
            f"{what} has format version {version}, and this offline-rl reads up to {newest}. Upgrade offline-rl."
        )


def disk_fix(error: OSError) -> str:
    """What to do about a failed write, as the start of a sentence."""
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return "Free some space"
    if error.errno in (errno.EROFS, errno.EACCES, errno.EPERM):
        return "The folder is read-only for you: get write access"
    if error.errno == errno.ENOLCK:
        return "Have the file system mounted with `lock`"
    return "Check the folder"


def explained(error: BaseException) -> str | None:
    """A message for the user; None for a bug of ours, whose traceback is worth seeing."""
    if isinstance(error, OfflineRLError):
        return str(error)
    if isinstance(error, OSError):
        where = f"{error.filename}: " if error.filename else ""
        return f"{where}{error.strerror or error}. Check the path, its permissions and the free space, then try again."
    if isinstance(error, MemoryError) or any(text in str(error) for text in ("allocate memory", "out of memory")):
        return "Out of memory. Lower batch_size, hidden_width or proposals, or use a larger machine."
    return None
