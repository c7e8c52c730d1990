"""Questions about a graph's nodes that several rules ask, and their one shared edit."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import torch
from torch import Tensor, fx

from .facts import floats
from .spellings import is_number, name_of

# What a result's type is promoted from: nodes, and constants.
TypeSources = tuple[fx.Node | Tensor, ...]


def constant_of(value: object) -> Any:
    """The tensor of a parameter, a buffer or a node that gives one; a number as a float."""
    if isinstance(value, fx.Node):
        return value.meta.get("constant")
    return float(value) if is_number(value) else value  # type: ignore[arg-type]


def is_map(constant: object) -> bool:
    """Whether it is a tensor that varies along several dimensions."""
    return isinstance(constant, Tensor) and sum(size > 1 for size in constant.shape) > 1


def calls_of(node: fx.Node) -> list[str]:
    """The model's calls that the node stands for."""
    calls: list[str] = node.meta.get("calls", [name_of(node)])
    return calls


def condense(nodes: list[fx.Node], function: Callable[..., Any], argument: Any) -> None:
    """The last node becomes function(argument), and the others go."""
    last = nodes[-1]
    last.meta = {
        "scope": last.meta["scope"],
        "floats": last.meta["floats"],
        "calls": [call for node in nodes for call in calls_of(node)],
    }
    last.op, last.target, last.args, last.kwargs = "call_function", function, (argument,), {}
    for node in reversed(nodes[:-1]):
        last.graph.erase_node(node)


def is_sole_use(node: fx.Node, user: fx.Node) -> bool:
    uses: list[fx.Node] = []
    fx.map_arg((user.args, user.kwargs), uses.append)
    return len(node.users) == 1 and uses.count(node) == 1


def type_sources(operand: Any) -> TypeSources:
    """Numbers and 0-D tensors take no part in a tensor's type."""
    facts = floats(operand)
    if facts is None or not facts.shape:
        return ()
    return (operand.meta.get("constant", operand),)


def site_types(sources: TypeSources, operands: list[fx.Node]) -> tuple[list[int], Tensor | None]:
    """The arguments of `Site`."""
    constants = [source for source in sources if isinstance(source, Tensor)]
    indices = [operands.index(source) for source in sources if isinstance(source, fx.Node)]
    if not constants:
        return indices, None
    dtype = reduce(torch.promote_types, (constant.dtype for constant in constants))
    return indices, constants[0].new_empty(0, dtype=dtype)
