"""Arithmetic on the model's weights, which a graph leaves to the start of each call.

The rules never see a weight's values. They work with a `Vector`, which only says how to get them.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx

from .aliasing import Aliasing
from .notes import device_of, dtype_of, floats, is_plain_value, is_steady, notes, shape_of
from .op_table import CONVERSIONS, is_number, name_of, read

# These give their elements in the same order.
_RESHAPING = {"view", "view_as", "reshape", "reshape_as", "flatten", "unsqueeze", "squeeze"}
# None of these is random, or much larger than the weights that it reads.
# fmt: off
_STEADY_CALLS = _RESHAPING | CONVERSIONS | {
    "add", "sub", "rsub", "mul", "div", "truediv", "rdiv", "neg", "pow", "sqrt", "rsqrt", "exp",
    "abs", "clamp", "relu", "sigmoid", "tanh", "softmax", "sum", "mean", "var", "std", "getitem",
    "permute", "transpose", "contiguous",
}
# fmt: on
_MOST_STEPS = 32  # of the model's own arithmetic, in one vector


def _method(kind: str, reflects: bool = False) -> Callable[..., "Vector"]:
    return lambda *operands: _step(kind, *operands[:: -1 if reflects else 1])


@dataclass(frozen=True)
class Vector:
    """A tensor with at most one dimension of several elements. Its arithmetic is in float64."""

    # ("load", node), ("number", value), or a kind of step followed by its operands' formulas.
    formula: tuple[Any, ...]
    shape: tuple[int, ...]
    steps: int = 1  # at most; equal parts are computed once

    @property
    def length(self) -> int:
        return math.prod(self.shape)

    @property
    def axis(self) -> int | None:
        """The dimension along which it lies, counted from the end."""
        return self.shape.index(self.length) - len(self.shape) if self.length > 1 else None

    @property
    def source(self) -> fx.Node | None:
        """The node that has these very values, if there is one."""
        return self.formula[1] if self.formula[0] == "load" else None

    def __mul__(self, other: "Factor") -> "Vector":
        return self if other == 1 else _step("multiply", self, other)

    def rounded(self, dtype: torch.dtype) -> "Vector":
        formula = "round", self.formula, dtype
        return self if dtype == torch.double else Vector(formula, self.shape, self.steps + 1)

    __add__, __sub__, __truediv__ = _method("add"), _method("subtract"), _method("divide")
    __rsub__, __rtruediv__ = _method("subtract", reflects=True), _method("divide", reflects=True)
    __abs__, root = _method("magnitude"), _method("root")
    __radd__, __rmul__ = __add__, __mul__


Factor = Vector | float
# A choice of the rules holds only while no magnitude of the vector exceeds the number.
Limit = tuple[Vector, float]


def as_vector(factor: Factor) -> Vector:
    return factor if isinstance(factor, Vector) else Vector(("number", float(factor)), ())


def _step(kind: str, *operands: Factor) -> Vector:
    vectors = [as_vector(x) for x in operands]
    longest = max(vectors, key=lambda x: x.length)
    ones = (1,) * (max(len(x.shape) for x in vectors) - len(longest.shape))
    formula = kind, *(x.formula for x in vectors)
    return Vector(formula, ones + longest.shape, 1 + sum(x.steps for x in vectors))


def lie_alike(*factors: object) -> bool:
    """Whether arithmetic on the vectors among these gives a vector again."""
    return len({(x.axis, x.length) for x in factors if isinstance(x, Vector) and x.axis}) < 2


def note_steady_calls(graph: fx.Graph, aliasing: Aliasing) -> None:
    """The front end has noted which weights are steady."""
    for node in graph.nodes:
        if notes(node).switches_mode:  # A later call might not do the same at the graph's start.
            return
        if node.all_input_nodes and all(map(is_steady, node.all_input_nodes)):
            is_tensor = floats(node) and name_of(node) in _STEADY_CALLS
            is_size = is_plain_value(node) and name_of(node) != "requires_grad"
            notes(node).is_steady = is_size or bool(is_tensor and not aliasing.is_written(node))


def vector_of(node: Any, with_arithmetic: bool = True) -> Vector | None:
    """If the node is a steady vector. The last bit of its arithmetic may differ from PyTorch's."""
    shape = tuple(shape_of(node)) if is_steady(node) and floats(node) else (0,)
    if math.prod(shape) == 0 or sum(size > 1 for size in shape) > 1:
        return None
    return _read_formula(node, _MOST_STEPS if with_arithmetic else 0)


def _read_formula(node: Any, room: int) -> Vector:
    """Each of the model's steps is rounded as there, so that equal values still cancel."""
    if is_number(node):
        return as_vector(node)
    shape, dtype = tuple(shape_of(node)), dtype_of(node)
    if source := _source_of_view(node):
        vector = replace(_read_formula(source, room - 1), shape=shape)
        is_exact = torch.promote_types(dtype_of(source), dtype) == dtype
        return vector if is_exact else vector.rounded(dtype)
    op = read(node, "add", "mul", "div", "sqrt", "rsqrt", "abs") if room > 5 else None
    if op is None or not all(is_number(x) or _is_beside(x, node) for x in op.operands):
        return Vector(("load", node), shape)
    left = _read_formula(op.operands[0], room - 5)
    if len(op.operands) == 1:
        result = {"abs": abs(left), "sqrt": left.root(), "rsqrt": 1 / left.root()}[op.kind]
    else:
        right = _read_formula(op.operands[1], room - 4 - left.steps)
        added = left + right * float(op.options.get("alpha", 1))
        result = {"add": added, "mul": left * right, "div": left / right}[op.kind]
    return result.rounded(dtype)


def _is_beside(operand: Any, node: fx.Node) -> bool:
    return floats(operand) is not None and device_of(operand) == device_of(node)


def _source_of_view(node: fx.Node) -> fx.Node | None:
    """The vector that the node only reshapes or converts."""
    source: Any = node.args[0] if node.args and node.op != "placeholder" else None
    if not _is_beside(source, node) or sum(size > 1 for size in shape_of(source)) > 1:
        return None
    if getitem := read(node, "getitem"):
        index = getitem.options["index"]
        parts = index if isinstance(index, tuple) else (index,)
        return source if all(x in (None, ..., slice(None)) for x in parts) else None
    # `view` may also read the same bits as another type.
    is_reshaped = name_of(node) in _RESHAPING and dtype_of(source) == dtype_of(node)
    return source if is_reshaped or name_of(node) in CONVERSIONS else None
