"""Arithmetic on columns, such as `-abs(next(room) - 21) - 0.1 * power`. It is parsed, and never run as Python."""

import ast
import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from offline_rl._core.errors import did_you_mean
from offline_rl._importer.readers.table import listed, plain_name
from offline_rl._schema.codec import code_key
from offline_rl._store.source import BadData

MAX_CHARACTERS = 2000
MAX_DEPTH = 100

_ARITHMETIC: dict[type, Any] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.Pow: np.power,
    ast.Mod: np.mod,
    ast.USub: np.negative,
    ast.UAdd: np.positive,
}
_TESTS: dict[type, Any] = {
    ast.Lt: np.less,
    ast.LtE: np.less_equal,
    ast.Gt: np.greater,
    ast.GtE: np.greater_equal,
    ast.Eq: np.equal,
    ast.NotEq: np.not_equal,
    ast.And: np.logical_and,
    ast.Or: np.logical_or,
    ast.Not: np.logical_not,
}
_FUNCTIONS: dict[str, tuple[int, Any]] = {
    "abs": (1, np.abs),
    "sqrt": (1, np.sqrt),
    "exp": (1, np.exp),
    "log": (1, np.log),
    "min": (2, np.minimum),
    "max": (2, np.maximum),
    "clip": (3, np.clip),
    "where": (3, lambda test, yes, no: np.where(np.isnan(test), np.nan, np.where(test, yes, no))),
}
_HINT = (
    f"A formula has columns, numbers, + - * / ** %, comparisons, and, or, not, next(COLUMN) and "
    f"{', '.join(_FUNCTIONS)}. Put a name with spaces or signs between backticks."
)

Values = Callable[[str, bool, Callable[[np.ndarray], np.ndarray]], np.ndarray]
"""Gives a column, or its values one step later, after passing its logged values through a function."""
Term = Callable[[Values], Any]


class Formula:
    """A missing value in a column makes the result missing."""

    def __init__(self, text: str, names: Sequence[str]) -> None:
        self.text, self._names = text, names
        self.columns: list[str] = []
        self.text_columns: list[str] = []
        self.looks_ahead = False
        self._quoted = re.findall(r"`([^`]*)`", text)
        source = re.sub(r"`([^`]*)`", lambda match: f" _quoted_{self._quoted.index(match[1])} ", text)
        if len(text) > MAX_CHARACTERS:
            raise BadData(f"the formula is over the limit of {MAX_CHARACTERS:,} characters", "Shorten it.")
        try:
            tree = ast.parse(source.replace("\u2212", "-").strip(), mode="eval")
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            raise BadData(
                f"{text!r} is neither a column nor a formula", f"{did_you_mean(text, names)} {_HINT}".strip()
            ) from None
        self._term = self._compiled(tree.body, MAX_DEPTH, later=False)

    def __call__(self, values: Values, rows: int) -> np.ndarray:
        with np.errstate(all="ignore"):
            return np.broadcast_to(self._term(values), rows).astype(np.float64)

    def _compiled(self, node: ast.expr, depth: int, later: bool) -> Term:
        if not depth:
            raise BadData(f"the formula is over the limit of {MAX_DEPTH} levels", "Shorten it.")

        def applied(function: Any, *operands: ast.expr) -> Term:
            terms = [self._compiled(operand, depth - 1, later) for operand in operands]
            return lambda values: function(*(term(values) for term in terms))

        match node:
            case ast.Constant(int() | float() as number) if abs(number) < 1e300:
                return lambda _: np.float64(number)
            case ast.Name() | ast.Attribute():
                return self._column(node, later, _single)
            case ast.Subscript(ast.Name() | ast.Attribute() as column, ast.Constant(int() as at)):
                if (whole := self._find(ast.unparse(node))) is not None:
                    return self._column(whole, later, _single)
                return self._column(column, later, functools.partial(_element, at))
            case ast.BinOp(left, op, right) if type(op) in _ARITHMETIC:
                return applied(_ARITHMETIC[type(op)], left, right)
            case ast.UnaryOp(op, operand) if type(op) in _ARITHMETIC | _TESTS:
                return applied(_ARITHMETIC.get(type(op)) or _tested(np.logical_not), operand)
            case ast.BoolOp(op, operands):
                return applied(lambda *parts: functools.reduce(_tested(_TESTS[type(op)]), parts), *operands)
            case ast.Compare(left, [ast.Eq() | ast.NotEq() as op], [ast.Constant(str() as word)]):
                return self._is_word(left, word, isinstance(op, ast.Eq), later)
            case ast.Compare(left, ops, others) if all(type(op) in _TESTS for op in ops):
                tests = [_tested(_TESTS[type(op)]) for op in ops]
                return applied(
                    lambda *parts: functools.reduce(np.multiply, (t(*parts[n : n + 2]) for n, t in enumerate(tests))),
                    left,
                    *others,
                )
            case ast.Call(ast.Name("next"), [operand], []) if not later:
                self.looks_ahead = True
                return self._compiled(operand, depth - 1, later=True)
            case ast.Call(ast.Name(name), operands, []) if _FUNCTIONS.get(name, (-1,))[0] == len(operands):
                return applied(_FUNCTIONS[name][1], *operands)
        power = "Write a power as **. " if isinstance(getattr(node, "op", None), ast.BitXor) else ""
        raise BadData(f"the formula {self.text!r} cannot hold `{ast.unparse(node)}`", power + _HINT)

    def _is_word(self, node: ast.expr, word: str, equal: bool, later: bool) -> Term:
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "next" and len(node.args) == 1 and not later:
            node, later, self.looks_ahead = node.args[0], True, True

        def matches(name: str, logged: np.ndarray) -> np.ndarray:
            found = np.array([np.nan if one != one else code_key(one) == code_key(word) for one in logged.ravel()])
            if not np.nansum(found):
                raise BadData(f"the formula looks for {word!r}, which {name!r} never holds", "Check its spelling.")
            return found if equal else 1.0 - found

        term = self._column(node, later, matches)
        self.text_columns.append(self._name(node))
        return term

    def _column(self, node: ast.expr | str, later: bool, convert: Callable[[str, np.ndarray], np.ndarray]) -> Term:
        name = node if isinstance(node, str) else self._name(node)
        if name not in self.columns:
            self.columns.append(name)
        return lambda values: values(name, later, functools.partial(convert, name))

    def _name(self, node: ast.expr) -> str:
        wanted = ast.unparse(node)
        if quoted := re.fullmatch(r"_quoted_(\d+)", wanted):
            wanted = dict(enumerate(self._quoted)).get(int(quoted[1]), wanted)
        if (name := self._find(wanted)) is None:
            fix = f"{did_you_mean(wanted, self._names)} It has {listed(self._names)}."
            raise BadData(f"it has no column {wanted!r}", fix.strip())
        return name

    def _find(self, wanted: str) -> str | None:
        if wanted in self._names:
            return wanted
        is_name = re.fullmatch(r"[\w .\[\]]+", wanted)
        matches = [name for name in self._names if is_name and plain_name(name) == plain_name(wanted)]
        if len(matches) > 1:
            raise BadData(f"{wanted!r} could be {' or '.join(matches)}", "Put the exact name between backticks.")
        return matches[0] if matches else None


def _tested(test: Any) -> Callable[..., np.ndarray]:
    return lambda *parts: np.where(functools.reduce(np.logical_or, map(np.isnan, parts)), np.nan, test(*parts))


def _single(name: str, logged: np.ndarray) -> np.ndarray:
    if logged.size != len(logged):
        raise BadData(f"{name!r} has several values a row", f"In the formula, pick one, as in {name}[0].")
    return _element(0, name, logged)


def _element(at: int, name: str, logged: np.ndarray) -> np.ndarray:
    flat = logged.reshape(len(logged), -1)
    if logged.dtype == object:
        raise BadData(f"{name!r} holds words", f"In the formula, compare it with one, as in {name} == '{logged[0]}'.")
    if at >= flat.shape[1]:
        raise BadData(f"the formula reads {name}[{at}], and {name!r} has {flat.shape[1]} values a row", "Count from 0.")
    return flat[:, at].astype(np.float64)
