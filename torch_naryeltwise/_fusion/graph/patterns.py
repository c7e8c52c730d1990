"""A small matcher for the idioms. `x * sigmoid(x)` is `product("x", act("sigmoid", "x"))`.

A pattern is a number; a name, which must meet the same value wherever it stands; or a function that
yields each way in which it fits a value.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import permutations
from typing import Any, NamedTuple

from torch import fx

from ..._activations import Activation
from .nodes import sole_user
from .notes import floats
from .op_table import is_number, name_of, read

# Models write their constants with eight digits or more, which is float32's own rounding.
_TOLERANCE = 2e-7


class Match(NamedTuple):
    values: dict[str, Any]  # by their names
    calls: frozenset[fx.Node] = frozenset()  # that the pattern spells out

    def with_calls(self, *calls: fx.Node) -> "Match":
        return Match(self.values, self.calls.union(calls))


Matcher = Callable[[Any, Match], Iterator[Match]]
Pattern = Matcher | str | float


def matches(patterns: Sequence[Pattern], values: Sequence[Any], found: Match) -> Iterator[Match]:
    """The ways in which each pattern fits its value."""
    if len(patterns) != len(values) or not patterns:
        yield from [found] * (len(patterns) == len(values))
        return
    pattern, value = patterns[0], values[0]
    if callable(pattern):
        firsts = list(pattern(value, found))
    elif isinstance(pattern, str):
        is_same = found.values.get(pattern, value) is value
        firsts = [Match({**found.values, pattern: value}, found.calls)] * is_same
    else:
        firsts = [found] * (is_number(value) and value == pattern)
    for first in firsts:
        yield from matches(patterns[1:], values[1:], first)


def call(kind: str, *operands: Pattern, **options: Any) -> Matcher:
    """An operation of the op table. A product's or a plain sum's operands may be swapped."""
    is_commutative = kind == "mul" or (kind == "add" and options.setdefault("alpha", 1) == 1)

    def match(node: Any, found: Match) -> Iterator[Match]:
        op = read(node, kind)
        if op and floats(node) and all(op.options.get(k) == x for k, x in options.items()):
            for values in (op.operands, op.operands[::-1])[: 1 + is_commutative]:
                yield from matches(operands, values, found.with_calls(node))

    return match


def act(name: str, operand: Pattern) -> Matcher:
    return call("activation", operand, activation=Activation(name))


def product(*factors: Pattern, by: float = 1) -> Matcher:
    """In any order and grouping, with squares and cubes. Its numbers together must give `by`."""

    def match(node: Any, found: Match) -> Iterator[Match]:
        calls: list[fx.Node] = []
        values = _factors_of(node, calls)
        tensors = [x for x in values if not is_number(x)]
        is_close = math.isclose(math.prod(filter(is_number, values)), by, rel_tol=_TOLERANCE)
        if is_close and len(tensors) == len(factors):
            for order in dict.fromkeys(permutations(tensors)):
                yield from matches(factors, order, found.with_calls(*calls))

    return match


def _factors_of(node: Any, calls: list[fx.Node]) -> list[Any]:
    """A product with a second reader is one factor, and so is one that lies too deep."""
    op = read(node, "mul", "div", "pow") if floats(node) and len(calls) < 6 else None
    if op is None or (calls and not sole_user(node)):
        return [node]
    left, right = op.operands
    is_plain = is_number(right) and right and (op.kind == "div" or right in (2, 3))
    if op.kind != "mul" and not is_plain:
        return [node]
    calls.append(node)
    if op.kind == "pow":
        return [left] * int(right)
    return _factors_of(left, calls) + _factors_of(right if op.kind == "mul" else 1 / right, calls)


def either(*patterns: Pattern) -> Matcher:
    return lambda value, found: (x for p in patterns for x in matches([p], [value], found))


def named(name: str, pattern: Pattern) -> Matcher:
    return lambda value, found: matches([pattern, name], [value, value], found)


def through(methods: tuple[str, ...], pattern: Pattern) -> Matcher:
    """The pattern, behind any number of calls of these methods. The most are tried first."""

    def match(node: Any, found: Match) -> Iterator[Match]:
        if floats(node) and node.op == "call_method" and name_of(node) in methods:
            yield from match(node.args[0], found.with_calls(node))
        yield from matches([pattern], [node], found)

    return match
