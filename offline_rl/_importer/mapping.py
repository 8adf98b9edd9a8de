"""Which column is what: by the usual names, or as the user says."""

import contextlib
import dataclasses
import fnmatch
import re
from collections.abc import Mapping, Sequence

import numpy as np

from offline_rl._core.errors import did_you_mean
from offline_rl._importer.formula import Formula
from offline_rl._importer.options import Names, Options
from offline_rl._importer.readers.table import Table, by_number, listed, plain_name
from offline_rl._store.source import BadData

_OBSERVATION = "obs|ob|observations?|states?|s|o"
_VECTORS = {"observation": _OBSERVATION, "action": "actions?|acts?|acs|a|u"}
_MASK = r"((possible|legal|valid)_)?actions?_masks?(_.+|\d+)?|avail_actions(_\d+)?"
_SCALARS = {
    "reward": "rewards?|rews?|r",
    "terminated": "terminateds?|terminals?|terminations?|is_terminal|is_terminated",
    "truncated": "truncateds?|truncations?|timeouts?|time_outs?|is_truncated|time_limit_truncated",
    "done": "dones?|is_done",
    "episode": "(episode|eps?|traj|trajectory|rollout)s?(_?(ids?|idx|index|num|number|no))?",
    "time": "t|time|time_?steps?|steps?(_(id|idx|index|num|number))?|time_?stamp|frame_index",
    "start": "episode_starts?|is_first",
    "end": "episode_terminals|episode_ends?",
}
# These count only where the names above give no column.
_FALLBACKS = {
    "episode": "mdp_id",
    "done": "dones_float",
    "end": "is_last",
    "propensity": "propensity(_score)?|pscore|(action|behaviou?r)_prob(ability|s)?|all_action_probabilities",
}
COUNTER_NAMES = "day|week|month|year|visit|bloc|period|tick|frame|seq|sequence_number|time_?points?|elapsed(_.+)?"
_DATE_NAMES = "date|date_?time|ts|.*time(_?stamp)?|.+_(date|at)|(t|time|timestamp|date|date_?time)_.+|seconds"
_ORDER = ("observation", "next_observation", "action", "action_mask", "next_action_mask", *_SCALARS)
FLAG_ROLES = ("terminated", "truncated", "done", "start", "end", "continues")


@dataclasses.dataclass
class Columns:
    roles: dict[str, list[str]]
    formulas: dict[str, Formula]
    categorical: list[str]
    names: list[str]
    time_is_guess: bool
    """Whether only its values can show that the time column is one."""

    @property
    def unused(self) -> list[str]:
        used = {name for columns in self.roles.values() for name in columns}
        return [name for name in self.names if name not in used]

    @property
    def marks_episodes(self) -> bool:
        return bool(self.roles.keys() & {"episode", *FLAG_ROLES})

    def lines(self) -> list[str]:
        rows = self.roles | {role: [formula.text] for role, formula in self.formulas.items()}
        rows["not used"] = self.unused
        return [f"  {role.replace('_', ' '):<17}{listed(names)}" for role, names in rows.items() if names]


def map_columns(table: Table, options: Options) -> Columns:
    names = table.names
    roles: dict[str, list[str]] = {}
    formulas: dict[str, Formula] = {}
    for role in (*_ORDER, "propensity"):
        if (given := getattr(options, role, None)) is None:
            continue
        if role in ("reward", "propensity") and (formula := _formula(given, names)):
            formulas[role], roles[role] = formula, formula.columns
        else:
            roles[role] = _named(role, given, names)
    _require_apart(roles)
    taken = {name for role, columns in roles.items() if role not in formulas for name in columns}
    roles = {role: [n for n in columns if n not in taken] for role, columns in table.roles.items()} | roles
    taken |= {name for role in table.roles for name in roles[role]}
    free = {name: _plain(name) for name in names if name not in taken}

    for role, later in (("action_mask", False), ("next_action_mask", True)):
        if role not in roles:
            found = [n for n, plain in free.items() if _is_next(plain) == later and re.fullmatch(_MASK, _now(plain))]
            roles[role] = sorted(found, key=by_number) if not later or roles["action_mask"] else []
    if roles["action_mask"] and not roles["next_action_mask"] and options.next_action_mask is None:
        roles["next_action_mask"] = _successors(roles["action_mask"], free, lenient=True)
    for role, stems in _VECTORS.items():
        if role not in roles:
            others = f"{_MASK}|{_FALLBACKS['propensity']}|action_(logp|log_probs?|dist_inputs)"
            open_names = {n: p for n, p in free.items() if not _is_next(p) and not re.fullmatch(others, p)}
            roles[role] = _vector(role, stems, open_names)
    if "next_observation" not in roles:
        roles["next_observation"] = _successors(roles["observation"], free)
    for role, pattern in _SCALARS.items():
        if role not in roles:
            roles[role] = _scalar(role, _matching(f"(next_)?({pattern})", free))
    for role, pattern in _FALLBACKS.items():
        if not roles.get(role) and getattr(options, role, None) is None and role not in table.roles:
            roles[role] = _matching(pattern, free)[:1]
    if options.terminated is None and table.typed and (masks := _continuation(table, _matching("masks", free))):
        # JAX code bases write 0 where the task ended, and their `terminals` or `dones` where a trajectory did.
        roles |= {"continues": masks, "end": roles["end"] or roles["terminated"] or roles["done"]}
        roles |= {"terminated": [], "done": []}
    is_guess = options.time is None and _add_times(roles, free, table.dated)
    roles["info"] = [name for name in free if options.infos and name.lower().startswith("info")]

    _require_enough(roles, table, options, formulas)
    categorical = _named("categorical", options.categorical or "none", names)
    if stray := [name for name in categorical if name not in (*roles["observation"], *roles["action"])]:
        raise BadData(f"--categorical names {stray[0]!r}, which is no observation or action", "Name it there too.")
    kept = {role: roles[role] for role in (*_ORDER, "continues", "clock", "propensity", "info") if roles.get(role)}
    shown = names if table.file_count == 1 else [name for name in names if name != "file"]
    return Columns(kept, formulas, categorical, shown, is_guess)


def is_clock(name: str) -> bool:
    return re.search("time(_?stamp)?$", plain_name(name)) is not None


def is_usual_name(name: str) -> bool:
    """Single letters do not count, since units are written so too."""
    plain, stems = plain_name(name), "|".join(_VECTORS.values())
    pattern = rf"({stems})(_.+|\d+)?|{'|'.join(_SCALARS.values())}|date"
    return len(plain) > 1 and re.fullmatch(pattern, plain) is not None


def _flag(role: str) -> str:
    return {"done": "--terminated", "start": "--episode", "end": "--episode"}.get(role, f"--{role.replace('_', '-')}")


def _plain(name: str) -> str:
    return f"next_{plain_name(name)}" if name.strip().endswith("'") else plain_name(name)


def _matching(pattern: str, free: Mapping[str, str]) -> list[str]:
    return [name for name, plain in free.items() if re.fullmatch(pattern, plain)]


def _matches(wanted: str, names: Sequence[str]) -> list[str]:
    return [name for name in names if name == wanted] or sorted(
        (n for n in names if fnmatch.fnmatchcase(n.lower(), wanted.lower()) or plain_name(n) == wanted.lower()),
        key=by_number,
    )


def _formula(text: str, names: Sequence[str]) -> Formula | None:
    """None if the text names a column. `a*b` is a product where both are columns, and otherwise a wildcard."""
    if text in names or text.lower() == "none" or (_matches(text, names) and "*" not in text):
        return None
    try:
        return Formula(text, names)
    except BadData:
        if _matches(text, names):
            return None
        raise


def _named(role: str, given: Names, names: Sequence[str]) -> list[str]:
    if isinstance(given, str):
        given = (
            () if given.lower() == "none" else (given,) if given in names else tuple(map(str.strip, given.split(",")))
        )
    found: list[str] = []
    for wanted in given or ():
        if not (matches := _matches(wanted, names)):
            raise BadData(
                f"it has no column {wanted!r}", f"{did_you_mean(wanted, names)} It has {listed(names)}.".strip()
            )
        found += matches
    most = {"time": 2, "episode": 8, "propensity": 1}.get(role, 1 if role in _SCALARS else len(found))
    if len(found) > most:
        raise BadData(f"{_flag(role)} matches {listed(found)}", "Name one column.")
    if len(set(found)) < len(found):
        raise BadData(f"{_flag(role)} names {next(n for n in found if found.count(n) > 1)!r} twice", "Name it once.")
    return found


def _require_apart(roles: Mapping[str, Sequence[str]]) -> None:
    """A column may have two roles, as a time that is also observed; but not these."""
    for one, other in (("observation", "action"), ("observation", "next_observation"), ("terminated", "truncated")):
        if twice := [name for name in roles.get(one, ()) if name in roles.get(other, ())]:
            raise BadData(f"the flags give {twice[0]!r} two roles, {_flag(one)} and {_flag(other)}", "Give it one.")


def _require_enough(
    roles: Mapping[str, Sequence[str]], table: Table, options: Options, formulas: Mapping[str, Formula]
) -> None:
    unclear = f"none of its columns ({listed(table.names)}) is clearly the"
    for role in ("observation", "action"):
        if not roles[role]:
            raise BadData(f"{unclear} {role}", f"Name it with {_flag(role)}.")
    if not roles["reward"] and options.reward is None and "reward" not in table.roles:
        fix = "Name it with --reward, give a formula such as `--reward='-abs(room - 21)'`, or `--reward none` to clone."
        raise BadData(f"{unclear} reward", fix)
    for role, what in (("observation", "observations"), ("action_mask", "action masks")):
        if roles[f"next_{role}"] and len(roles[f"next_{role}"]) != len(roles[role]):
            raise BadData(f"its next {what} have other columns than its {what}", f"Check {_flag(f'next_{role}')}.")
    if options.row_layout == "arrival" and (roles["next_observation"] or any(f.looks_ahead for f in formulas.values())):
        fix = "Pass `--next-observation none`, and write the reward without next()."
        raise BadData("with `--row-layout arrival` a row's own observation is what followed its action", fix)


def _is_next(plain: str) -> bool:
    return "next" in plain.split("_")


def _now(plain: str) -> str:
    return "_".join(part for part in plain.split("_") if part != "next")


def _vector(role: str, stems: str, free: Mapping[str, str]) -> list[str]:
    families: dict[tuple[str, str], list[str]] = {}
    for name, plain in free.items():
        match = re.fullmatch(rf"({stems})(?:_?(?P<numbered>\d+)|_(?P<named>.+))?", plain)
        if match and not (match["named"] and (len(match[1]) == 1 or re.match("prime|tp1", match["named"]))):
            families.setdefault((match[1], match.lastgroup or "whole"), []).append(name)
    if len(families) > 1:
        options = " or ".join(f"[{listed(family, 4)}]" for family in families.values())
        raise BadData(f"the {role} could be {options}", f"Name its columns with {_flag(role)}.")
    return sorted(next(iter(families.values()), []), key=by_number)


def _successors(observations: Sequence[str], free: Mapping[str, str], lenient: bool = False) -> list[str]:
    def key(plain: str) -> str:
        return re.sub(rf"^({_OBSERVATION})(?=_|\d|$)", "", plain).strip("_")

    following = {key(_now(plain)): name for name, plain in free.items() if _is_next(plain)}
    found = [following.get(key(plain_name(name))) for name in observations]
    if any(found) and not all(found) and not lenient:
        raise BadData(
            f"{observations[found.index(None)]!r} has no next-observation column, and others have",
            "Name them with --next-observation, or pass `--next-observation none` to use the following row.",
        )
    if not all(found):
        other_words = rf"new_({_OBSERVATION})(?=_|\d|$)|^sp(?=_?\d|$)|^({_OBSERVATION})_(prime|tp1)"
        following = {re.sub(other_words, "", p).strip("_"): n for n, p in free.items() if re.match(other_words, p)}
        found = [following.get(key(plain_name(name))) for name in observations]
        # `sp` is a set-point, unless the observation is `s`.
        if any(n and free[n].startswith("sp") for n in found) and not re.match(
            r"s(_?\d|$)", plain_name(observations[0])
        ):
            return []
    return [name for name in found if name] if all(found) else []


def _scalar(role: str, matches: list[str]) -> list[str]:
    if role == "time":  # A step counter beside a clock: both give the same order, and the counter shows gaps too.
        matches = [name for name in matches if not is_clock(name)] or matches
    if len(matches) > 1:
        raise BadData(f"the {role} column could be {' or '.join(matches)}", f"Name it with {_flag(role)}.")
    return matches


def _continuation(table: Table, names: list[str]) -> list[str]:
    """The column, if it holds one 0 or 1 a row, mostly 1."""
    if len(names) == 1:
        with contextlib.suppress(BadData, StopIteration):
            values = next(table.chunks(names, [])).columns[names[0]]
            if isinstance(values, np.ndarray) and values.size == len(values) and np.isin(values, (0, 1)).all():
                return names if values.mean() >= 0.5 else []
    return []


def _add_times(roles: dict[str, list[str]], free: Mapping[str, str], dated: Sequence[str]) -> bool:
    """Find a date beside a time, a clock beside a counter, or a less usual name. Returns whether it is a guess."""
    if roles["time"]:
        if plain_name(roles["time"][0]) == "time":
            roles["time"] = _matching("date", free)[:1] + roles["time"]
        elif not is_clock(roles["time"][0]):
            roles["clock"] = _matching("time|time_?stamp|date_?time", free)[:1]
        return False
    unused = {name: plain for name, plain in free.items() if name not in roles["action"]}
    observed = {name: plain_name(name) for name in roles["observation"]}
    for pattern, among in (
        (_SCALARS["time"], observed),
        ("date|date_?time", unused),
        (COUNTER_NAMES, unused | observed),
        (".*", {name: plain for name, plain in unused.items() if name in dated}),
        (_DATE_NAMES, unused),
    ):
        if found := _matching(pattern, among):
            roles["time"] = found[:1]
            return True
    return False
