"""Which column has which role: by the usual names, or as the user says."""

import contextlib
import dataclasses
import fnmatch
import functools
import re
from collections.abc import Mapping, Sequence

import numpy as np

from offline_rl._core.lists import abbreviated
from offline_rl._importer.cells import ValueColumn, as_cells, read_cells
from offline_rl._importer.formula import Formula
from offline_rl._importer.options import ImportOptions, flag, measure_of, split_names
from offline_rl._importer.readers.table import Table, by_number, listed, no_such, plain_name
from offline_rl._store.source import BadData

Roles = dict[str, list[str]]
"""The names of each role's columns."""

FILE_COLUMN = "file"
"""Any table has this column, which holds the name of the row's file."""
FLAG_ROLES = ("terminated", "truncated", "done", "start", "end", "continues")
MASK_ROLES = ("action_mask", "next_action_mask")
TIME_ROLES = ("time", "clock")
LABEL_ROLES = ("episode", *TIME_ROLES)
COUNTER_NAMES = "day|week|month|year|visit|bloc|period|tick|frame|seq|sequence_number|time_?points?|elapsed(_.+)?"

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
    "continues": "not_?dones?|non_?terminals?",
    "propensity": "propensity(_score)?|pscore|(action|behaviou?r)_prob(ability|s)?|all_action_probabilities",
}
_NO_VECTOR = f"{_MASK}|{_FALLBACKS['propensity']}|action_(logp|log_probs?|dist_inputs)"
_OTHER_NEXT = rf"new_({_OBSERVATION})(?=_|\d|$)|^sp(?=_?\d|$)|^({_OBSERVATION})_(prime|tp1)"
_DATE_NAMES = "date|date_?time|ts|.*time(_?stamp)?|.+_(date|at)|(t|time|timestamp|date|date_?time)_.+|seconds"
_ROLES = (
    "observation",
    "next_observation",
    "action",
    *MASK_ROLES,
    *_SCALARS,
    "continues",
    "clock",
    "propensity",
    "info",
    "operand",
)
_MOST_COLUMNS = dict.fromkeys(_SCALARS, 1) | {"time": 2, "episode": 8, "propensity": 1}
_OPTION_OF = {"done": "terminated", "start": "episode", "end": "episode"}
_VALIDITY_NAMES = "(is_)?(valids?|pad|padded|padding|filled)|(valid|train|training|loss|padding)_mask|mask"
_SERIES_NAMES = "(env|agent|worker|robot|machine|device|asset)_?(id|idx|index)"


@dataclasses.dataclass(frozen=True)
class Columns:
    roles: Roles
    """The reward's and the propensity's formula have the columns that they read. A flag's formula is a column of its
    own, named by its text. The columns that it or a measure reads have the role `operand`."""
    formulas: Mapping[str, Formula]
    categorical: Sequence[str]
    unused: Sequence[str]
    time_is_guess: bool
    """Whether only its values can show that the time column is one."""
    doubts: Sequence[str] = ()
    """What may be lost by leaving a column unused."""

    def lines(self) -> list[str]:
        shown = self.roles | {role: [formula.text] for role, formula in self.formulas.items()}
        shown |= {"operand": [], "not used": list(self.unused)}
        return [f"  {role.replace('_', ' '):<16} {listed(names)}" for role, names in shown.items() if names]


class NameRoles:
    """The role that a name alone suggests. Readers use it to find how the steps lie, before there is a table."""

    def __init__(self, options: ImportOptions) -> None:
        self.options = options
        self._given = {role: split_names(getattr(options, role, None)) for role in _ROLES}
        self._wanted = [wanted for names in self._given.values() for wanted in names]
        self.of = functools.cache(self._role)

    def _role(self, name: str) -> str | None:
        for role, given in self._given.items():
            if any(name in expand(wanted, [name]) for wanted in given):
                return role
        plain = plain_name(name)
        current = re.sub("^new_", "", _without_next(plain))
        for role in _VECTORS:
            if not self._given[role] and _vector_family(role, current):
                return role if current == plain else f"next_{role}"
        for role, pattern in _SCALARS.items():
            if re.fullmatch(pattern, current) and "[" not in str(self._given[role]):  # As in `--reward 'r[0]'`.
                return role
        return None

    def within(self, path: str) -> str | None:
        """The role of a path, whatever groups lie above it."""
        words = path.split("/")
        return next(filter(None, (self.of("/".join(words[depth:])) for depth in range(len(words)))), None)

    def is_action(self, name: str) -> bool:
        """Whether it is the whole action, and no column or summary of it."""
        if self.options.action:
            return (
                any(wanted.partition("/")[0] == name for wanted in self._given["action"]) or self.of(name) == "action"
            )
        return re.fullmatch(_VECTORS["action"], plain_name(name)) is not None

    def is_named_exactly(self, path: str) -> bool:
        return path in self._wanted

    def is_named_under(self, prefix: str, path: str) -> bool:
        return any(prefix in wanted and (path in wanted or path in expand(wanted, [path])) for wanted in self._wanted)


def assign_roles(table: Table, options: ImportOptions) -> Columns:
    given, formulas = _given_roles(table.names, options)
    taken = {name for role, names in given.items() if role not in (*formulas, "operand") for name in names}
    roles = {role: [name for name in names if name not in taken] for role, names in table.roles.items()} | given
    taken.update(name for role in table.roles for name in roles[role])
    plain_names = _plain_names(table, given.get("action", ()))
    free = {name: plain for name, plain in plain_names.items() if name not in taken}

    roles = _with_usual_names(roles, free, plain_names)
    if table.label:
        roles["episode"] = [table.label, *roles["episode"]]
    if options.terminated is not None:
        roles["continues"] = []
    elif table.typed and "continues" not in table.roles:
        roles |= _continuation_roles(table, roles, free)
    time_is_guess = options.time is None and not roles["time"]
    if options.time is None:
        roles |= _time_roles(roles, free, table.dated)
    if options.infos:
        roles["info"] = [name for name in free if name.lower().startswith("info")]
    _require_enough(roles, table, options, formulas)

    categorical = _named("categorical", options.categorical or "none", table.names)
    for name in categorical:
        if name not in (*roles["observation"], *roles["action"]):
            raise BadData(f"--categorical names {name!r}, which is no observation or action", "Name it there too.")
    used = {name for names in roles.values() for name in names}
    unused = [name for name in table.names if name not in used and name not in table.inferred]
    in_order = {role: roles[role] for role in _ROLES if roles.get(role)}
    doubts = (_doubt(table, name, in_order, options) for name in unused)
    return Columns(in_order, formulas, categorical, unused, time_is_guess, list(filter(None, doubts)))


def _plain_names(table: Table, actions: Sequence[str]) -> dict[str, str]:
    """Each column's plain name, less the words that all share (`obs_buf`, `act_buf`) and the action's group."""
    group = re.match(rf"(.+/)({_VECTORS['action']})$", actions[0]) if actions else None
    words = {name: plain_name(name.removeprefix(group[1]) if group else name).split("_") for name in table.names}
    logged = [parts for name, parts in words.items() if name != table.label and name not in table.inferred]
    for end in (0, -1):
        while len(logged) > 2 and all(len(parts) > 1 and parts[end] == logged[0][end] for parts in logged):
            if is_usual_name(logged[0][end]):
                break
            for parts in logged:
                del parts[end]
    plain = {name: "_".join(parts) for name, parts in words.items()}
    plain |= {name: f"next_{plain[source]}" for name, source in table.inferred.items()}
    for name in table.names:  # The next value is also written s' or s_.
        if name.strip().endswith("'") or (name.endswith("_") and name[:-1] in plain):
            plain[name] = f"next_{plain[name]}"
    return plain


def time_columns(table: Table, options: ImportOptions) -> list[str]:
    """The time of a table that has no other roles yet."""
    if options.time is not None:
        return _named("time", options.time, table.names)
    free = {name: plain_name(name) for name in table.names}
    roles = {"time": _scalar("time", _matching(_SCALARS["time"], free)), "action": [], "observation": []}
    return (roles | _time_roles(roles, free, table.dated))["time"]


def label_columns(table: Table, options: ImportOptions) -> list[str]:
    """The columns of an episode's label that the table has."""
    if options.episode is None:
        return _matching(_SCALARS["episode"], {name: plain_name(name) for name in table.names})[:1]
    return [name for wanted in split_names(options.episode) for name in expand(wanted, table.names)]


def is_identifier(name: str) -> bool:
    return re.search(r"(^|_)(id|ids|uuid|sku|code|zip|postcode)$", plain_name(name)) is not None


def columns_of(roles: Roles, *wanted: str) -> list[str]:
    """The columns of all of these roles, each once."""
    return list(dict.fromkeys(name for role in wanted for name in roles.get(role, ())))


def is_clock(name: str) -> bool:
    return re.search("time(_?stamp)?$", plain_name(name)) is not None


def is_usual_name(name: str) -> bool:
    """Single letters do not count, since units are written so too."""
    pattern = rf"({'|'.join(_VECTORS.values())})(_.+|\d+)?|{'|'.join(_SCALARS.values())}|date"
    return len(plain_name(name)) > 1 and re.fullmatch(pattern, plain_name(name)) is not None


def _given_roles(names: Sequence[str], options: ImportOptions) -> tuple[Roles, dict[str, Formula]]:
    roles: Roles = {}
    formulas: dict[str, Formula] = {}
    for role in _ROLES:
        given = getattr(options, role, None)
        if given is None:
            continue
        formula = _formula(given, names) if role in ("reward", "propensity", "terminated", "truncated") else None
        if formula:
            formulas[role] = formula
        roles[role] = formula.columns if formula else _named(role, given, names)
        if formula and role in FLAG_ROLES:
            if formula.looks_ahead:
                raise BadData(f"{flag(role)} cannot hold next()", "Flag the row whose action ended the episode.")
            roles["operand"] = [*roles.get("operand", ()), *formula.columns]
            roles[role] = [formula.text]
    for name, text in map(measure_of, options.measure):
        formula = Formula(f"`{text}`" if text in names else text, names)
        formulas[measure_role(name)] = formula
        roles["operand"] = list(dict.fromkeys([*roles.get("operand", ()), *formula.columns]))
    # A column may have two roles, as a time that is also observed; but not these.
    for first, second in (("observation", "action"), ("observation", "next_observation"), ("terminated", "truncated")):
        for name in roles.get(first, ()):
            if name in roles.get(second, ()):
                raise BadData(f"the flags give {name!r} two roles, {flag(first)} and {flag(second)}", "Give it one.")
    return roles, formulas


def measure_role(name: str) -> str:
    """The key of a measure's formula."""
    return f"measure {name}"


def _formula(text: str, names: Sequence[str]) -> Formula | None:
    """None if the text names a column. `a*b` is a product where both are columns, and otherwise a wildcard."""
    matches = expand(text, names)
    if text in names or text.lower() == "none" or (matches and "*" not in text):
        return None
    try:
        return Formula(text, [*names, FILE_COLUMN] if FILE_COLUMN in text else names)
    except BadData:
        if matches:
            return None
        raise


def expand(wanted: str, names: Sequence[str]) -> list[str]:
    """The columns that a name or a wildcard stands for."""
    if wanted in names:
        return [wanted]
    lower = wanted.lower()
    matches = [name for name in names if fnmatch.fnmatchcase(name.lower(), lower) or plain_name(name) == lower]
    if not matches and lower == FILE_COLUMN:
        return [FILE_COLUMN]
    return sorted(matches, key=by_number)


def _named(role: str, given: str | Sequence[str], names: Sequence[str]) -> list[str]:
    if isinstance(given, str) and given.lower() == "none":
        return []
    columns: list[str] = []
    for wanted in [str(given)] if given in names else split_names(given):
        matches = expand(wanted, names)
        if not matches:
            raise no_such("column", wanted, names)
        repeated = set(matches).intersection(columns)
        if repeated:
            raise BadData(f"{flag(role)} names {min(repeated)!r} twice", "Name it once.")
        columns += matches
    if len(columns) > _MOST_COLUMNS.get(role, len(columns)):
        raise BadData(f"{flag(role)} matches {listed(columns)}", "Name one column.")
    return columns


def _with_usual_names(settled: Roles, free: Mapping[str, str], plain_names: Mapping[str, str]) -> Roles:
    """Give each role that is not yet settled the free columns that have its usual names."""
    roles = dict(settled)
    current = {name: plain for name, plain in free.items() if "next" not in plain.split("_")}
    upcoming = {name: _without_next(plain) for name, plain in free.items() if name not in current}
    roles.setdefault("action_mask", sorted(_matching(_MASK, current), key=by_number))
    if roles["action_mask"] and "next_action_mask" not in roles:
        next_masks = sorted(_matching(_MASK, upcoming), key=by_number)
        paired = _pair_up(roles["action_mask"], upcoming, plain_names)
        roles["next_action_mask"] = next_masks or (paired if all(paired) else [])
    for role in _VECTORS:
        if role not in roles:
            roles[role] = _vector(role, current)
    if "next_observation" not in roles:
        roles["next_observation"] = _next_observations(roles["observation"], upcoming, free, plain_names)
    for role, pattern in _SCALARS.items():
        if role not in roles:
            roles[role] = _scalar(role, _matching(f"(next_)?({pattern})", free))
    for role, pattern in _FALLBACKS.items():
        if role not in settled and not roles.get(role):
            roles[role] = _matching(pattern, free)[:1]
    return roles


def _matching(pattern: str, plain_names: Mapping[str, str]) -> list[str]:
    return [name for name, plain in plain_names.items() if re.fullmatch(pattern, plain)]


def _without_next(plain: str) -> str:
    return "_".join(word for word in plain.split("_") if word != "next")


def _vector(role: str, free: Mapping[str, str]) -> list[str]:
    """The one family of columns, such as obs_0 and obs_1, that has a usual name of the role."""
    families: dict[tuple[str, str | None], list[str]] = {}
    for name, plain in free.items():
        family = _vector_family(role, plain)
        if family:
            families.setdefault(family, []).append(name)
    if len(families) > 1:
        candidates = " or ".join(f"[{abbreviated(family, 4)}]" for family in families.values())
        raise BadData(f"the {role} could be {candidates}", f"Name its columns with {flag(role)}.")
    return sorted(next(iter(families.values()), []), key=by_number)


def _vector_family(role: str, plain: str) -> tuple[str, str | None] | None:
    match = re.fullmatch(rf"({_VECTORS[role]})(?:_?(?P<numbered>\d+)|_(?P<named>.+))?", plain)
    if not match or re.fullmatch(_NO_VECTOR, plain):
        return None
    if match["named"] and (len(match[1]) == 1 or re.match("prime|tp1", match["named"])):
        return None
    return match[1], match.lastgroup


def _scalar(role: str, matches: list[str]) -> list[str]:
    if role == "time":  # A step counter beside a clock: both give the same order, and the counter shows gaps too.
        matches = [name for name in matches if not is_clock(name)] or matches
    if len(matches) > 1:
        fix = f"Name it with {flag(_OPTION_OF.get(role, role))}."
        raise BadData(f"the {role} column could be {' or '.join(matches)}", fix)
    return matches


def _pair_up(names: Sequence[str], candidates: Mapping[str, str], plain_names: Mapping[str, str]) -> list[str]:
    """For each name, the candidate with the same ending, as `next_obs_2` for `obs_2`; or "" if it has none."""

    def ending(plain: str) -> str:
        return re.sub(rf"^({_OBSERVATION})(?=_|\d|$)", "", plain).strip("_")

    by_ending = {ending(plain): name for name, plain in candidates.items()}
    return [by_ending.get(ending(plain_names.get(name) or plain_name(name)), "") for name in names]


def _next_observations(
    observations: Sequence[str], upcoming: Mapping[str, str], free: Mapping[str, str], plain_names: Mapping[str, str]
) -> list[str]:
    paired = _pair_up(observations, upcoming, plain_names)
    if all(paired):
        return paired
    if any(paired):
        raise BadData(
            f"{observations[paired.index('')]!r} has no next-observation column, and others have",
            "Name them with --next-observation, or pass `--next-observation none` to use the following row.",
        )
    others = {name: re.sub(_OTHER_NEXT, "", plain) for name, plain in free.items() if re.match(_OTHER_NEXT, plain)}
    paired = _pair_up(observations, others, plain_names)
    if not all(paired):
        return []
    # `sp` is a set-point, unless the observation is `s`.
    if any(free[name].startswith("sp") for name in paired) and not re.match(r"s(_?\d|$)", plain_name(observations[0])):
        return []
    return paired


def _first_values(table: Table, name: str) -> np.ndarray:
    """The numbers in the first rows of a column, if it has one a row."""
    with contextlib.suppress(BadData, StopIteration, IndexError):
        chunk = next(table.chunks([name], []))
        values, _ = read_cells(ValueColumn(), name, as_cells(chunk.columns[name], name, None), chunk.decimal, str)
        if values.size == len(values):
            return values.ravel()
    return np.zeros(0)


def _is_mostly_on(values: np.ndarray) -> bool:
    """Whether they are 0 or one value near 1, and mostly that value, as a mask's or a discount's are."""
    on = values[values != 0]
    return len(on) > 0 and 2 * len(on) >= len(values) and bool(0.9 <= on[0] <= 1 and (on == on[0]).all())


def _continuation_roles(table: Table, roles: Roles, free: Mapping[str, str]) -> Roles:
    """JAX and DeepMind code bases write 0 where the task ended, and `terminals` or `dones` where a trajectory did."""
    for name in _matching("masks|discounts?", free):
        values = _first_values(table, name)
        has_other_flag = roles["terminated"] or (roles["done"] and (values != 1).all())
        if _is_mostly_on(values) and (free[name] == "masks" or not (has_other_flag and values.all())):
            end = roles["end"] or roles["terminated"] or roles["done"]
            return {"continues": [name], "end": end, "terminated": [], "done": []}
    return {}


def _doubt(table: Table, name: str, roles: Roles, options: ImportOptions) -> str | None:
    """Whether a column that is not used looks as if it changed the meaning of the rows."""
    plain = _without_next(plain_name(name))
    unused = f"{name!r} is not used; if"
    has_endings = roles.keys() & {"terminated", "done", "continues"} or options.terminated or options.ends
    if re.fullmatch("(infos?_)?(is_)?success(ful)?", plain) and not has_endings:
        return (
            f"{unused} the task ends there, import again with `--terminated '{name}'`, and if not, `--terminated none`"
        )
    if re.fullmatch("masks|discounts?", plain) and not options.terminated:
        values = _first_values(table, name)
        if _is_mostly_on(values) and not values.all():
            return f"{unused} its 0 marks the task's end, import again with `--terminated '{name} == 0'`"
    if re.fullmatch(_VALIDITY_NAMES, plain) and set(_first_values(table, name).tolist()) == {0, 1}:
        return f"{unused} it marks rows that are no steps, or are not for training, remove those rows"
    if re.fullmatch(_SERIES_NAMES, plain) and "episode" not in roles and len(set(_first_values(table, name))) > 1:
        return f"{unused} it tells series apart, import again with `--episode '{name}'`"
    return None


def _time_roles(roles: Roles, free: Mapping[str, str], dated: Sequence[str]) -> Roles:
    """Find a date beside a time of day, a clock beside a step counter, or a time with a less usual name."""
    for name in roles["time"]:
        if plain_name(name) == "time":
            return {"time": [*_matching("date", free)[:1], name]}
        return {} if is_clock(name) else {"clock": _matching("time|time_?stamp|date_?time", free)[:1]}
    unused = {name: plain for name, plain in free.items() if name not in roles["action"]}
    observed = {name: plain_name(name) for name in roles["observation"]}
    candidates = (
        _matching(_SCALARS["time"], observed)
        or _matching("date|date_?time", unused)
        or _matching(COUNTER_NAMES, unused | observed)
        or [name for name in unused if name in dated]
        or _matching(_DATE_NAMES, unused)
    )
    return {"time": candidates[:1]}


def _require_enough(roles: Roles, table: Table, options: ImportOptions, formulas: Mapping[str, Formula]) -> None:
    names = [name for name in table.names if name != table.label and name not in table.inferred]
    unclear = f"none of its columns ({listed(names)}) is clearly the"
    for role in ("observation", "action"):
        if not roles[role]:
            by_place = "; or name a matrix's columns in turn with --columns" * (table.typed and len(names) == 1)
            raise BadData(f"{unclear} {role}", f"Name it with {flag(role)}{by_place}.")
    if not roles["reward"] and options.reward is None and "reward" not in table.roles:
        fix = "Name it with --reward, give a formula such as `--reward='-abs(room - 21)'`, or `--reward none` to clone."
        successes = [name for name in names if plain_name(name).endswith("success")]
        raise BadData(
            f"{unclear} reward", fix + "".join(f" `--reward {name}` rewards success." for name in successes[:1])
        )
    for role, what in (("observation", "observations"), ("action_mask", "action masks")):
        if roles.get(f"next_{role}") and len(roles[f"next_{role}"]) != len(roles[role]):
            raise BadData(f"its next {what} have other columns than its {what}", f"Check {flag(f'next_{role}')}.")
    looks_ahead = roles["next_observation"] or any(formula.looks_ahead for formula in formulas.values())
    if (options.row_layout or table.row_layout) == "arrival" and looks_ahead:
        fix = "Pass `--next-observation none`, and write the reward without next()."
        raise BadData("with `--row-layout arrival` a row's own observation is what followed its action", fix)
