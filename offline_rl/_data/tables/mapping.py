"""Which column is what: by the usual names, or as the user says."""

import collections
import dataclasses
import fnmatch
import re
from collections.abc import Mapping, Sequence

from offline_rl._config.errors import did_you_mean
from offline_rl._data.episodes import BadData
from offline_rl._data.tables.table import plain_name

_OBSERVATION = "obs|ob|observations?|states?|s|o"
_VECTORS = {"observation": _OBSERVATION, "action": "actions?|acts?|acs|a|u"}
_SCALARS = {
    "reward": "rewards?|rews?|r",
    "terminated": "terminated|terminals?|terminations?|is_terminal|is_terminated",
    "truncated": "truncated|truncations?|timeouts?|time_outs?|is_truncated|time_limit_truncated",
    "done": "dones?|is_done",
    "episode": "(episode|ep|traj|trajectory|rollout)s?(_?(ids?|idx|index|num|number|no))?",
    "time": "t|time|time_?steps?|steps?(_(id|idx|index|num|number))?|time_?stamp|frame_index",
    "start": "episode_starts?|is_first",
    "end": "episode_terminals|episode_ends?",
}
LABEL_ROLES = ("episode", "time")


@dataclasses.dataclass(frozen=True)
class Columns:
    roles: dict[str, list[str]]
    unused: list[str]

    def lines(self) -> list[str]:
        rows = {role.replace("_", " "): names for role, names in self.roles.items()} | {"not used": self.unused}
        return [f"  {role:<17}{listed(names)}" for role, names in rows.items() if names]


def listed(names: Sequence[str], most: int = 16) -> str:
    return ", ".join(names) if len(names) <= most else f"{', '.join(names[: most - 2])} ... {names[-1]} ({len(names)})"


def map_columns(names: Sequence[str], given: Mapping[str, str | None]) -> Columns:
    """`given` has, for some roles, names or wildcards joined by commas, or `none`."""
    roles = {role: _named(role, text, names) for role, text in given.items() if text is not None}
    counts = collections.Counter(name for columns in roles.values() for name in columns)
    if twice := [name for name, count in counts.items() if count > 1]:
        raise BadData(f"the flags give {twice[0]!r} two roles", "Give it one.")
    free = {name: plain_name(name) for name in names if name not in counts}

    for role, stems in _VECTORS.items():
        if role not in roles:
            roles[role] = _vector(role, stems, {n: plain for n, plain in free.items() if not _is_next(plain)})
    if "next_observation" not in roles:
        roles["next_observation"] = _successors(roles["observation"], free)
    for role, pattern in _SCALARS.items():
        if role not in roles:
            roles[role] = _scalar(role, [n for n, plain in free.items() if re.fullmatch(f"(next_)?({pattern})", plain)])

    for role in ("observation", "action", "reward"):
        if not roles[role]:
            raise BadData(
                f"none of its columns ({listed(names)}) is clearly the {role}", f"Name it with {_flag(role)}."
            )
    if roles["next_observation"] and len(roles["next_observation"]) != len(roles["observation"]):
        raise BadData("its next observations have other columns than its observations", "Check --next-observation.")
    says_none = any(given.get(role) for role in ("terminated", "episode"))
    if not says_none and not any(
        roles[role] for role in ("terminated", "truncated", "done", "episode", "start", "end")
    ):
        raise BadData(
            f"none of its columns ({listed(names)}) says where episodes end",
            "Name one with --episode, --terminated or --truncated, or pass `--terminated none` if it is one episode.",
        )
    order = ("observation", "next_observation", "action", *_SCALARS)
    used = {name for columns in roles.values() for name in columns}
    return Columns({role: roles[role] for role in order if roles[role]}, [name for name in names if name not in used])


def is_clock(name: str) -> bool:
    return re.search("time(_?stamp)?$", plain_name(name)) is not None


def _flag(role: str) -> str:
    return {"done": "--terminated", "start": "--episode", "end": "--episode"}.get(role, f"--{role.replace('_', '-')}")


def _named(role: str, text: str, names: Sequence[str]) -> list[str]:
    if text.lower() == "none":
        return []
    found: list[str] = []
    for wanted in [text] if text in names else map(str.strip, text.split(",")):
        matches = [name for name in names if name == wanted] or sorted(
            (n for n in names if fnmatch.fnmatchcase(n.lower(), wanted.lower()) or plain_name(n) == wanted.lower()),
            key=_by_number,
        )
        if not matches:
            raise BadData(
                f"it has no column {wanted!r}", f"{did_you_mean(wanted, names)} It has {listed(names)}.".strip()
            )
        found += matches
    if role in _SCALARS and len(found) > 1:
        raise BadData(f"{_flag(role)} matches {listed(found)}", "Name one column.")
    return found


def _by_number(name: str) -> list[str | int]:
    """Sorts obs_2 before obs_10, so that the order of a file's columns does not matter."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", plain_name(name)))]


def _is_next(plain: str) -> bool:
    return "next" in plain.split("_")


def _vector(role: str, stems: str, free: Mapping[str, str]) -> list[str]:
    families: dict[tuple[str, str], list[str]] = {}
    for name, plain in free.items():
        match = re.fullmatch(rf"({stems})(?:_?(?P<numbered>\d+)|_(?P<named>.+))?", plain)
        if match and not (match["named"] and len(match[1]) == 1):
            families.setdefault((match[1], match.lastgroup or "whole"), []).append(name)
    if len(families) > 1:
        options = " or ".join(f"[{listed(family, 4)}]" for family in families.values())
        raise BadData(f"the {role} could be {options}", f"Name its columns with {_flag(role)}.")
    return sorted(next(iter(families.values()), []), key=_by_number)


def _successors(observations: Sequence[str], free: Mapping[str, str]) -> list[str]:
    def key(plain: str) -> str:
        return re.sub(rf"^({_OBSERVATION})(?=_|\d|$)", "", "_".join(p for p in plain.split("_") if p != "next")).strip(
            "_"
        )

    following = {key(plain): name for name, plain in free.items() if _is_next(plain)}
    found = [following.get(key(plain_name(name))) for name in observations]
    if any(found) and not all(found):
        raise BadData(
            f"{observations[found.index(None)]!r} has no next-observation column, and others have",
            "Name them with --next-observation, or pass `--next-observation none` to use the following row.",
        )
    return [name for name in found if name]


def _scalar(role: str, matches: list[str]) -> list[str]:
    if role == "time":  # A step counter beside a clock: both give the same order, and the counter shows gaps too.
        matches = [name for name in matches if not is_clock(name)] or matches
    if len(matches) > 1:
        raise BadData(f"the {role} column could be {' or '.join(matches)}", f"Name it with {_flag(role)}.")
    return matches
