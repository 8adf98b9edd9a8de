"""Arithmetic on columns, such as `-abs(next(room) - 21) - 0.1 * power`. It is parsed, and never run as Python."""

import ast
import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from offline_rl._core.errors import did_you_mean
from offline_rl._importer.cells import is_code
from offline_rl._importer.readers.table import no_such, plain_name
from offline_rl._store.source import BadData

MAX_DEPTH = 100

Convert = Callable[[np.ndarray], np.ndarray]
Lookup = Callable[[str, bool, Convert], np.ndarray]
"""Gives a column, or its values one step later, after passing its logged values through a function."""
Term = Callable[[Lookup], Any]


def _as_number(test: Any) -> Callable[..., np.ndarray]:
    """Make a test give 1 or 0, or NaN where an operand is missing."""
    return lambda *parts: np.where(functools.reduce(np.logical_or, map(np.isnan, parts)), np.nan, test(*parts))


_OPERATORS: dict[type, Any] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.Pow: np.power,
    ast.Mod: np.mod,
    ast.USub: np.negative,
    ast.UAdd: np.positive,
    ast.Lt: _as_number(np.less),
    ast.LtE: _as_number(np.less_equal),
    ast.Gt: _as_number(np.greater),
    ast.GtE: _as_number(np.greater_equal),
    ast.Eq: _as_number(np.equal),
    ast.NotEq: _as_number(np.not_equal),
    ast.And: _as_number(np.logical_and),
    ast.Or: _as_number(np.logical_or),
    ast.Not: _as_number(np.logical_not),
}
_FUNCTIONS: dict[tuple[str, int], Any] = {
    ("abs", 1): np.abs,
    ("sqrt", 1): np.sqrt,
    ("exp", 1): np.exp,
    ("log", 1): np.log,
    ("min", 2): np.minimum,
    ("max", 2): np.maximum,
    ("clip", 3): np.clip,
    ("where", 3): lambda test, yes, no: np.where(np.isnan(test), np.nan, np.where(test, yes, no)),
}
_HINT = (
    "A formula has columns, numbers, + - * / ** %, comparisons, and, or, not, next(COLUMN) and "
    f"{', '.join(name for name, _ in _FUNCTIONS)}. Put a name with spaces or signs between backticks."
)


class Formula:
    """A missing value in a column makes the result missing."""

    def __init__(self, text: str, names: Sequence[str]) -> None:
        self.text = text
        self.columns: list[str] = []
        self.words: list[tuple[str, str]] = []
        """Each column that is compared with a word, and that word."""
        self.looks_ahead = False
        self._names = list(dict.fromkeys(names))
        self._quoted = {f"_quoted_{n}": name for n, name in enumerate(re.findall(r"`([^`]*)`", text))}
        source = text
        for placeholder, name in self._quoted.items():
            source = source.replace(f"`{name}`", f" {placeholder} ", 1)
        try:
            tree = ast.parse(source.replace("\u2212", "-").strip(), mode="eval")
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            fix = f"{did_you_mean(text, names)} {_HINT}".strip()
            raise BadData(f"{text!r} is neither a column nor a formula", fix) from None
        self._term = self._compile(tree.body, MAX_DEPTH, is_next=False)

    def evaluate(self, lookup: Lookup, row_count: int) -> np.ndarray:
        with np.errstate(all="ignore"):
            return np.broadcast_to(self._term(lookup), row_count).astype(np.float64)

    def _compile(self, node: ast.expr, depth: int, is_next: bool) -> Term:
        if not depth:
            raise BadData(f"the formula is over the limit of {MAX_DEPTH} levels", "Shorten it.")

        def apply(function: Any, *operands: ast.expr) -> Term:
            terms = [self._compile(operand, depth - 1, is_next) for operand in operands]
            return lambda lookup: function(*(term(lookup) for term in terms))

        match node:
            case ast.Constant(int() | float() as number) if abs(number) < 1e300:
                return lambda _: np.float64(number)
            case ast.Name() | ast.Attribute():
                return self._column(self._name(node), is_next, _element)
            case ast.Subscript(ast.Name() | ast.Attribute() as column, ast.Constant(int() as index)):
                whole_name = self._find(ast.unparse(node))
                if whole_name:
                    return self._column(whole_name, is_next, _element)
                return self._column(self._name(column), is_next, functools.partial(_element, index=index))
            case ast.BinOp(left, operator, right) if type(operator) in _OPERATORS:
                return apply(_OPERATORS[type(operator)], left, right)
            case ast.UnaryOp(operator, operand) if type(operator) in _OPERATORS:
                return apply(_OPERATORS[type(operator)], operand)
            case ast.BoolOp(operator, operands):
                return apply(lambda *parts: functools.reduce(_OPERATORS[type(operator)], parts), *operands)
            case ast.Compare(left, [ast.Eq() | ast.NotEq() as operator], [ast.Constant(str() as word)]):
                return self._compare_with_word(left, word, isinstance(operator, ast.Eq), is_next)
            case ast.Compare(left, operators, others) if all(type(test) in _OPERATORS for test in operators):
                return apply(functools.partial(_chain, operators), left, *others)
            case ast.Call(ast.Name("next"), [operand], []) if not is_next:
                self.looks_ahead = True
                return self._compile(operand, depth - 1, is_next=True)
            case ast.Call(ast.Name(name), operands, []) if (name, len(operands)) in _FUNCTIONS:
                return apply(_FUNCTIONS[name, len(operands)], *operands)
        power = "Write a power as **. " if isinstance(getattr(node, "op", None), ast.BitXor) else ""
        raise BadData(f"the formula {self.text!r} cannot hold `{ast.unparse(node)}`", power + _HINT)

    def _compare_with_word(self, node: ast.expr, word: str, equal: bool, is_next: bool) -> Term:
        match node:
            case ast.Call(ast.Name("next"), [operand], []) if not is_next:
                self.looks_ahead = True
                return self._compare_with_word(operand, word, equal, is_next=True)

        def compare(name: str, logged: np.ndarray) -> np.ndarray:
            return np.array([np.nan if code != code else is_code(word, code) == equal for code in logged.ravel()])

        self.words.append((self._name(node), word))
        return self._column(self._name(node), is_next, compare)

    def _column(self, name: str, is_next: bool, convert: Callable[[str, np.ndarray], np.ndarray]) -> Term:
        if name not in self.columns:
            self.columns.append(name)
        return lambda lookup: lookup(name, is_next, functools.partial(convert, name))

    def _name(self, node: ast.expr) -> str:
        wanted = self._quoted.get(ast.unparse(node), ast.unparse(node))
        name = self._find(wanted)
        if name is None:
            raise no_such("column", wanted, self._names)
        return name

    def _find(self, wanted: str) -> str | None:
        if wanted in self._names:
            return wanted
        is_name = re.fullmatch(r"[\w .\[\]]+", wanted)
        matches = [name for name in self._names if is_name and plain_name(name) == plain_name(wanted)]
        if len(matches) > 1:
            raise BadData(f"{wanted!r} could be {' or '.join(matches)}", "Put the exact name between backticks.")
        return matches[0] if matches else None


def _chain(operators: Sequence[ast.cmpop], *parts: np.ndarray) -> np.ndarray:
    """`a < b <= c` holds where each of its comparisons does."""
    results = [_OPERATORS[type(operator)](parts[n], parts[n + 1]) for n, operator in enumerate(operators)]
    return functools.reduce(np.multiply, results)


def _element(name: str, logged: np.ndarray, index: int | None = None) -> np.ndarray:
    flat = logged.reshape(len(logged), -1)
    size = flat.shape[1]
    if logged.dtype == object:
        raise BadData(f"{name!r} holds words", f"In the formula, compare it with one, as in {name} == '{logged[0]}'.")
    if index is None and size > 1:
        raise BadData(f"{name!r} has several values a row", f"In the formula, pick one, as in {name}[0].")
    if (index or 0) >= size:
        raise BadData(f"the formula reads {name}[{index}], and {name!r} has {size} values a row", "Count from 0.")
    return flat[:, index or 0].astype(np.float64)
