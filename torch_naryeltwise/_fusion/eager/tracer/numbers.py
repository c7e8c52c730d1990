"""Stand-ins for sizes and numeric arguments, which let one graph serve all of their values.

Arithmetic on a stand-in becomes nodes. Whatever would hand its value to Python, such as a
comparison, `int()`, `range()` or a hash, also leaves a guard: a node that stops the graph in a call
where the answer is another one. The classes derive from PyTorch's symbolic numbers only because its
argument parser accepts those without reading them.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from ...graph.nodes import add_guard, add_value
from ...graph.notes import notes


class _StandIn:
    value: Any
    source: fx.Node

    def __init__(self, source: fx.Node) -> None:
        self.value, self.source = notes(source).value, source

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance(size, int)` must hold."""
        return type(self.value)

    def pinned(self) -> Any:
        add_guard(self.source)
        return self.value

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(self.value, name)
        self.pinned()
        return attribute

    def __hash__(self) -> int:
        return hash(self.pinned())

    def __repr__(self) -> str:
        return repr(self.pinned())

    def __format__(self, specification: str) -> str:
        return format(self.pinned(), specification)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    __str__ = __repr__


class _Int(_StandIn, torch.SymInt):
    pass


class _Float(_StandIn, torch.SymFloat):
    pass


STAND_INS = (_Int, _Float)


def stand_in_for(node: fx.Node) -> Any:
    """For a node that gives a number or a shape. Any other value is pinned."""
    value = notes(node).value
    if type(value) is torch.Size:
        sizes = (add_value(node.graph, operator.getitem, node, dim) for dim in range(len(value)))
        return torch.Size([stand_in_for(size) for size in sizes])
    if type(value) in (int, float):
        return (_Int if type(value) is int else _Float)(node)
    add_guard(node)
    return value


def _method(function: Callable[..., Any], *, reflects: bool = False, pins: bool = False) -> Any:
    def method(self: _StandIn, *others: Any) -> Any:
        if not all(isinstance(other, (int, float)) for other in others):
            return NotImplemented
        operands = [x.source if type(x) in STAND_INS else x for x in (self, *others)]
        node = add_value(self.source.graph, function, *operands[:: -1 if reflects else 1])
        result = stand_in_for(node)
        return result.pinned() if pins and type(result) in STAND_INS else result

    return method


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
    setattr(_StandIn, f"__{_name}__", _method(getattr(operator, _name)))
    setattr(_StandIn, f"__r{_name}__", _method(getattr(operator, _name), reflects=True))
for _name in ("neg", "pos", "abs", "eq", "ne", "lt", "le", "gt", "ge"):
    setattr(_StandIn, f"__{_name}__", _method(getattr(operator, _name)))
for _function in (math.floor, math.ceil, math.trunc, round):
    setattr(_StandIn, f"__{_function.__name__}__", _method(_function))
for _conversion in (bool, int, float, operator.index):
    setattr(_StandIn, f"__{_conversion.__name__}__", _method(_conversion, pins=True))
