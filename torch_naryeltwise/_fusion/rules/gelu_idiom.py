"""Finds GELU where a model spells it with `tanh` or `erf`, and leaves one node for it.

The spellings differ in the order of their factors and in what they multiply out. So the calls are
read as polynomials, in `x` and in the one `tanh` or `erf`, and only the coefficients are compared.
"""

import math
from collections import defaultdict
from functools import reduce
from itertools import product
from typing import Any

import torch.nn.functional as F
from torch import fx

from ..analysis.node_metadata import floats
from ..analysis.nodes import condense, is_sole_use
from ..analysis.op_table import is_number, name_of, read
from .activation_idioms import can_condense
from .fusion_plan import FusionPlan

# The coefficient for each pair of powers: that of x, and that of the curve.
Polynomial = dict[tuple[int, int], float]

_OUTSIDE: Polynomial = {(1, 0): 0.5, (1, 1): 0.5}
_INSIDE: dict[str, Polynomial] = {
    "tanh": {(1, 0): math.sqrt(2 / math.pi), (3, 0): 0.044715 * math.sqrt(2 / math.pi)},
    "erf": {(1, 0): math.sqrt(0.5)},
}
# Models write these constants with eight digits or more, which is float32's own rounding.
_TOLERANCE = 2e-7
_MOST_CALLS, _MOST_CALLS_AFTER_THE_CURVE = 16, 4


def recognize_gelu(plan: FusionPlan) -> None:
    for curve in [node for node in plan.graph.nodes if floats(node) and name_of(node) in _INSIDE]:
        last = curve
        for _ in range(_MOST_CALLS_AFTER_THE_CURVE):
            if len(last.users) != 1:
                break
            (last,) = last.users
            if _condense_if_gelu(plan, curve, last):
                break


def _condense_if_gelu(plan: FusionPlan, curve: fx.Node, last: fx.Node) -> bool:
    reading, name = _Reading(curve), name_of(curve)
    if len(curve.args) != 1 or curve.kwargs or not _is_close(reading.of_call(last), _OUTSIDE):
        return False
    if not _is_close(reading.of_operand(curve.args[0], curve), _INSIDE[name]):
        return False
    nodes = sorted([curve, *reading.calls], key=plan.aliasing.place.__getitem__)
    x, *others = reading.variables
    if others or not can_condense(plan, x, nodes):
        return False
    condense(nodes, F.gelu, x)
    last.kwargs = {"approximate": "tanh" if name == "tanh" else "none"}
    return True


class _Reading:
    """A value that is no arithmetic, or that has a second reader, counts as `x`."""

    def __init__(self, curve: fx.Node) -> None:
        self.curve = curve
        self.calls: list[fx.Node] = []
        self.variables: set[fx.Node] = set()

    def of_operand(self, operand: Any, user: fx.Node) -> Polynomial:
        if is_number(operand):
            return {(0, 0): float(operand)}
        if operand is self.curve and is_sole_use(operand, user):
            return {(0, 1): 1.0}
        if is_sole_use(operand, user) and (polynomial := self.of_call(operand)):
            return polynomial
        self.variables.add(operand)
        return {(1, 0): 1.0}

    def of_call(self, node: fx.Node) -> Polynomial | None:
        op = read(node, "add", "mul", "div")
        is_power = name_of(node) == "pow" and node.args[1:] in ((2,), (3,))
        operands: Any = op.operands if op else node.args
        if not (op or is_power) or not floats(node) or len(self.calls) >= _MOST_CALLS:
            return None
        if not all(is_number(x) or floats(x) for x in operands):
            return None
        if op and op.kind == "div" and not (is_number(operands[1]) and operands[1]):
            return None
        self.calls.append(node)
        left, right = (self.of_operand(x, node) for x in operands)
        if op is None:
            return reduce(_times, [left] * int(operands[1]))
        if op.in_place and operands[0] in self.variables:
            return None
        if op.kind == "add":
            right = _times(right, {(0, 0): op.options["alpha"]})
            return {key: left.get(key, 0) + right.get(key, 0) for key in left | right}
        return _times(left, right if op.kind == "mul" else {(0, 0): 1 / operands[1]})


def _times(left: Polynomial, right: Polynomial) -> Polynomial:
    result: Polynomial = defaultdict(float)
    for (i, j), (k, m) in product(left, right):
        result[i + k, j + m] += left[i, j] * right[k, m]
    return result


def _is_close(found: Polynomial | None, expected: Polynomial) -> bool:
    return (
        found is not None
        and found.keys() == expected.keys()
        and all(math.isclose(found[key], expected[key], rel_tol=_TOLERANCE) for key in expected)
    )
