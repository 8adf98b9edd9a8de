"""Dataset IDs, which become folder names and so must never lead anywhere else."""

import re

from offline_rl._core.errors import OfflineRLError

EMBEDDED_ID = "builtin/hopper/medium-v0"
RESERVED_GROUPS = ("builtin", "mujoco", "D4RL", "minigrid", "atari", "metaworld", "webagents")
MAX_LENGTH = 200
_PART = r"[A-Za-z0-9_](?:[A-Za-z0-9_.-]*[A-Za-z0-9_])?"


def is_id(text: str) -> bool:
    return len(text) <= MAX_LENGTH and re.fullmatch(rf"{_PART}(?:/{_PART})*", text) is not None


def checked_id(text: str) -> str:
    if not is_id(text):
        raise OfflineRLError(
            f"{text[:MAX_LENGTH]!r} is not a dataset ID. An ID looks like {EMBEDDED_ID}: letters, digits, "
            f"'_', '-' and '.' in parts joined by '/', {MAX_LENGTH} characters at most."
        )
    return text


def folder_name(dataset_id: str) -> str:
    """One flat name, so that no dataset's folder lies inside another's."""
    return checked_id(dataset_id).replace("/", "+")


def id_of_folder(name: str) -> str:
    return name.replace("+", "/")


def require_own_name(dataset_id: str) -> None:
    """A user's data under an official ID would pass for the official data in every run and report."""
    group, _, rest = checked_id(dataset_id).partition("/")
    if rest and group in RESERVED_GROUPS:
        raise OfflineRLError(f"IDs that start with {group}/ are kept for published datasets. Choose another name.")
